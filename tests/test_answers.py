"""What a newcomer is told: the answer of `check`, and the vetting page's examples. And that a card fits."""

import re

import matplotlib
import numpy as np
import pytest
import tables

import hetdex_cnn
from hetdex_cnn.synthetic.sources import NAMES
from hetdex_cnn.vetting.card import Card
from hetdex_cnn.vetting.examples import EXAMPLES, FILE

HALF_A_LAPTOP, UPRIGHT_TABLET = (680, 720), (768, 1024)


@pytest.fixture(scope="module")
def line(original):
    with tables.open_file(original) as h5:
        return h5.root.Detections[7]


def test_check_begins_with_the_probability_and_the_flux(run, survey, line):
    first = run("check", line["detectid"], "--root", survey).err.splitlines()[0]
    percent, flux, error = re.search(r"is real is \D*(\d+)%.*\((\S+) \+/- (\S+)\) x 10\^-17", first).groups()
    (probability,) = hetdex_cnn.score([line["detectid"]], root=survey, add="prob")["cnn_prob"]
    assert int(percent) == pytest.approx(100 * probability, abs=1)
    assert [float(flux), float(error)] == pytest.approx([line["flux"], line["flux_err"]], abs=0.051)
    assert "1-sigma error" in first and "simulated" in first and first.isascii()

    (card,) = hetdex_cnn.check(line["detectid"], root=survey)
    drawn = " ".join(text.get_text() for text in card.figure().findobj(matplotlib.text.Text))
    assert first.removeprefix(f"{card.name}: ") in drawn


def test_blank_sky_gets_the_limit_of_a_fit_that_stays_in_place(survey, line):
    places = {"ra": [line["ra"]] * 6, "dec": [line["dec"]] * 6, "wave": np.linspace(3700, 5300, 6)}
    fixed = hetdex_cnn.score(places, root=survey, shotid=line["shotid"], refine=False)
    for row in np.argsort(np.abs(fixed["sn"]))[:2]:
        at = [values[row] for values in places.values()]
        (card,) = hetdex_cnn.check(at=at, root=survey, shotid=line["shotid"])
        limit = max(fixed["flux"][row], 0) + 3 * fixed["flux_err"][row]
        assert card.flux_limit == pytest.approx(limit, rel=1e-4)
        assert f"below {card.flux_limit:.1f} x" in card.answer() and "3-sigma upper limit" in card.answer()


@pytest.mark.parametrize(
    ("known", "words"),
    [
        ({"cnn_score": 0.9}, "no calibrated probability for this line. Its score is 0.900"),
        ({"cnn_prob": 0.9999, "calibration": "some"}, "is real is over 99%"),
        ({"cnn_prob": 0.4, "calibration": "some", "real_means": "labelled real"}, "is labelled real is 40%"),
        ({"stored_prob": 0.001}, "own calibration gives this line a probability of under 1%"),
        ({"flux": 8.04}, "flux is 8.0 x 10^-17 erg/s/cm^2; the input gives no error"),
        ({"flux": 1234.5, "flux_err": 45.6}, "(1234 +/- 46)"),
        ({"status": "not in a.fits"}, "No probability or flux can be given (not in a.fits)"),
    ],
)
def test_an_answer_claims_no_more_than_is_known(known, words):
    assert words in Card(1, **known).answer()


def test_a_table_that_answers_alone_warns_of_nothing(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hetdex_cnn.survey.paths.SITE_ROOTS", ())
    (tmp_path / "public.csv").write_text("detectid,p_cnn,flux,flux_err\n3000000001,0.75,8.5,1.5\n")
    said = run("check", "public.csv", 3000000001).err
    assert "published score is 0.750" in said and "(8.5 +/- 1.5)" in said and "warning" not in said


def test_every_simulated_kind_has_an_example_that_is_of_that_kind():
    with np.load(FILE) as stored:
        assert stored["family"].tolist() == [example.family for example in EXAMPLES]
    assert {example.family for example in EXAMPLES} == set(NAMES)


_CUT_OFF = """[...document.querySelectorAll('#card canvas, #card .frame, #units, #legend, footer button')]
  .filter((part) => {
    const box = part.getBoundingClientRect(), room = part.closest('main, footer').getBoundingClientRect();
    return box.height < (part.matches('.frame') ? 50 : 12) || box.top < room.top
      || box.bottom > Math.min(room.bottom, innerHeight) || box.right > innerWidth;
  }).map((part) => part.outerHTML.slice(0, 40))"""


def test_a_newcomer_sees_examples_and_a_whole_card(chromium, original, tmp_path):
    options = {"n": 2, "pick": "random", "reviewer": "ada", "maps": True, "show_scores": True, "jobs": 1}
    page = hetdex_cnn.review(original, tmp_path / "page.html", **options)
    chromium.open(page.path)
    assert all(words in chromium.text("#glance") for words in ("Faint line", "Noise", "Simulated"))
    for size in (HALF_A_LAPTOP, UPRIGHT_TABLET):
        chromium.resize(*size)
        assert chromium.evaluate(_CUT_OFF) == [], size

    chromium.click("see all kinds")
    assert chromium.text("#examples").count("simulated, S/N") == len(EXAMPLES)
    pictures = chromium.evaluate(
        "[...document.querySelectorAll('#examples canvas')].map((c) => c.toDataURL())"
    )
    assert len(set(pictures)) == 6 * len(EXAMPLES)
    chromium.press("1")
    chromium.click("Close")
    assert chromium.text("#count").startswith("0 of 2")

    chromium.press("1")
    assert not chromium.element("#glance").is_displayed()
    chromium.click("Help")
    chromium.click("See examples")
    assert "Cosmic ray" in chromium.text("#examples") and chromium.errors() == []
