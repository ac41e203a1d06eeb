"""Cards, `check`, and which candidates `review` picks. The page itself is in test_review_page.py."""

import io
import shutil
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
import tables
from astropy.table import Table
from helpers import elixer_folds, hooked_grad_cam, write_checkpoints

import hetdex_cnn


@pytest.fixture(scope="module")
def detections(original):
    with tables.open_file(original) as h5:
        return h5.root.Detections.read()


@pytest.fixture(scope="module")
def scored(plain_scores):
    return plain_scores["detectid", "cnn_score"][np.isfinite(plain_scores["cnn_score"])]


def words_on(figure):
    return "\n".join(text.get_text() for text in figure.findobj(matplotlib.text.Text))


def picked(page):
    return [card.detectid for card in page.cards]


def test_a_card_holds_what_the_surveys_files_say(survey, original, detections, plain_scores):
    line = detections[7]
    (card,) = hetdex_cnn.check(line["detectid"], root=survey, maps=True)
    with tables.open_file(original) as h5:
        spectrum = h5.root.Spectra[7]
        weights = np.sort(h5.root.Fibers.read_where(f"detectid == {line['detectid']}")["weight"])[::-1]
    with tables.open_file(survey / f"hdr3/reduction/data/{card.shot}.h5") as h5:
        assert card.seeing == pytest.approx(h5.root.Shot[0]["fwhm_virus"])
    for name in ("ra", "dec", "wave", "linewidth", "flux", "shotid"):
        assert getattr(card, name) == pytest.approx(line[name], rel=1e-7)
    assert card.cnn_score == pytest.approx(plain_scores["cnn_score"][7], abs=1e-5)
    np.testing.assert_allclose(card.weights, weights[:4] / weights.sum(), rtol=1e-5)
    np.testing.assert_allclose(
        [card.spectrum, card.spectrum_err], [spectrum["spec1d"] / 2, spectrum["spec1d_err"] / 2]
    )
    image = hetdex_cnn.get_cutouts(original, [line["detectid"]]).images[0]
    np.testing.assert_array_equal(card.image, image[:, 30:70])
    folds = [fold.double() for fold in elixer_folds(hetdex_cnn.load_model("synthetic").folder)]
    np.testing.assert_allclose(card.maps, hooked_grad_cam(image, folds), atol=2e-3)

    figure = card.figure()
    for text in (f"{line['wave']:.1f} Å", f"{line['wave'] / 1215.67 - 1:.3f}", "dark is bright", "simulated"):
        assert text in words_on(figure)
    wave, fit = figure.axes[1].lines[-1].get_data()
    assert wave[fit.argmax()] == pytest.approx(line["wave"], abs=0.3)
    assert (fit - fit.min()).sum() * (wave[1] - wave[0]) == pytest.approx(line["flux"], rel=0.01)


def test_check_prints_a_line_an_id_and_names_where_it_looked(run, survey, detections, plain_scores, tmp_path):
    ids = detections["detectid"][[9, 2]]
    outcome = run("check", f"{ids[0]},", 42, ids[1], "--root", survey, "-o", tmp_path / "cards", status=3)
    first, unknown, last = outcome.out.splitlines()
    assert first.startswith(f"{ids[0]}  score {plain_scores['cnn_score'][9]:.3f}") and first.isascii()
    assert last.startswith(f"{ids[1]}  score {plain_scores['cnn_score'][2]:.3f}")
    alone = run("check", 42, "--root", survey, status=1).err
    for message in (unknown, alone):
        assert all(word in message for word in ("42", "hdr3", "hdr4", "hdr5"))
    assert {path.name for path in (tmp_path / "cards").iterdir()} >= {f"card_{one}.png" for one in ids}


def test_check_at_a_position_finds_the_catalogs_line_or_says_why_not(run, survey, detections, tmp_path):
    line = detections[np.argmax(np.where(detections["chi2"] < 1.3, detections["sn"], 0))]
    at = [line["ra"], line["dec"], line["wave"]]
    catalog = {"detectid": [line["detectid"]], "p_cnn": [0.25]}
    (card,) = hetdex_cnn.check(catalog, tmp_path / "cards", at=at, root=survey, shotid=line["shotid"])
    assert (card.detectid, card.published_score) == (line["detectid"], 0.25) and 0 < card.cnn_score < 1
    assert card.wave == pytest.approx(line["wave"], abs=2) and card.fibers.shape == (4, 9, 40)
    assert (tmp_path / f"cards/card_at_{line['shotid']}.png").exists()
    assert "no fibre covers" in run("check", "--at", 10, -30, 4500, "--root", survey).out
    assert "3476 to 5534" in run("check", "--at", *at[:2], 450, "--root", survey, status=1).err


def test_check_hands_a_position_on_as_text(run, monkeypatch):
    calls = []
    monkeypatch.setattr(hetdex_cnn, "check", lambda *arguments, at, **others: calls.append(at) or [])
    run("check", "--at", "10:00:28.6", "-02:12:00", "z=2.5", "-q")
    assert calls == [("10:00:28.6", "-02:12:00", "z=2.5")]


def test_check_loads_no_heavy_library(survey, detections):
    code = (
        "import atexit, sys; from hetdex_cnn.cli.main import main;"
        "atexit.register(lambda: print(*{name.split('.')[0] for name in sys.modules})); main()"
    )
    words = ["check", str(detections["detectid"][0]), "--root", survey]
    out = subprocess.run(
        [sys.executable, "-c", code, *words], capture_output=True, text=True, check=True
    ).stdout
    assert "score" in out and not {"torch", "matplotlib", "pandas", "scipy", "sklearn"} & set(out.split())


def test_stored_and_published_scores_stand_beside_the_new_one(survey, detections):
    catalog = {
        "detectid": detections["detectid"][:3],
        "p_cnn": np.float32([0.25, 1, -999]),
        "cnn_score": np.float32([np.nan, 0.75, np.nan]),
        "cnn_prob": np.float32([np.nan, 0.625, np.nan]),
    }
    lines = [str(card) for card in hetdex_cnn.check(catalog, root=survey)]
    assert "published score 0.250" in lines[0] and "stored" not in lines[0]
    assert "stored score 0.750  stored probability 0.625" in lines[1] and "published score" not in lines[1]
    assert lines[2].count("score") == 1


def test_without_pixels_a_card_says_why_and_keeps_its_spectrum(original, detections, tmp_path):
    (tmp_path / "pdr1/detect").mkdir(parents=True)
    shutil.copy(original, tmp_path / "pdr1/detect")
    catalog = {"detectid": detections["detectid"][:2], "p_cnn": [0.25, 1]}
    published, unscored = hetdex_cnn.check(catalog, root=tmp_path)
    assert published.published_score == 0.25 and np.isnan(published.cnn_score) and published.image is None
    assert unscored.status.startswith("unscored: shot file missing")
    words = words_on(unscored.figure())
    assert "shot file missing" in words and "whole spectrum" in words and "fibre" not in words


def test_what_bare_images_lack_is_left_out(batch, tmp_path):
    images = batch.images[:3].copy()
    images[1] = 0
    plain, blank, _ = hetdex_cnn.check(images, model=write_checkpoints(tmp_path / "weights"))
    words = words_on(plain.figure())
    assert "sum, smoothed" in words and not any(word in words for word in ("nan", "fibre 1", "Å", "RA"))
    assert "unscored: blank" in words_on(blank.figure())
    (no_model,) = hetdex_cnn.check(images[:1])  # unmarked pixels count as real, and no weights are fetched
    assert no_model.image is not None and "no model" in no_model.status


@pytest.mark.parametrize("padded_rows", [0, 3])
def test_a_gallery_and_a_card_draw_a_cutout_alike(batch, padded_rows):
    from hetdex_cnn.model.gallery import gallery

    images = batch.images[:1].copy()
    images[:, :padded_rows] = 0
    sheet = gallery(hetdex_cnn.explain(images, model="synthetic"), {"one": np.arange(1)}, 1, maps=False)
    (card,) = hetdex_cnn.check(images, model="synthetic")
    in_gallery, on_card = (
        np.asarray(figure.axes[0].images[0].get_array(), int)[padded_rows:, :, 0]
        for figure in (sheet, card.figure())
    )
    # Standardising hides which pixels are padding, so with them the zero level may differ a little.
    assert np.ptp(on_card) > 100 and np.ptp(in_gallery - on_card) <= (25 if padded_rows else 2)
    brightest = np.argmax(images[0, padded_rows:, 30:70])
    assert on_card.flat[brightest] == on_card.min()


def test_plot_shows_in_a_notebook_whatever_the_scripts_settings(original, detections, monkeypatch, tmp_path):
    usual = hetdex_cnn.plot(original, detections["detectid"][0])._repr_png_()
    monkeypatch.setenv("PATH", str(tmp_path))  # no LaTeX
    settings = {"text.usetex": True, "image.origin": "lower", "font.size": 30, "savefig.facecolor": "red"}
    with matplotlib.rc_context(settings):
        figure = hetdex_cnn.plot(original, detections["detectid"][0])
        figure.canvas.print_figure(io.BytesIO(), bbox_inches="tight")  # as the inline back end does
        assert figure._repr_png_() == usual and usual.startswith(b"\x89PNG")
        assert {name: matplotlib.rcParams[name] for name in settings} == settings
    assert "Grad-CAM++" in words_on(figure)


@pytest.mark.parametrize("call", [hetdex_cnn.explain, hetdex_cnn.check])
def test_a_models_name_is_not_taken_for_a_folder(call, batch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hetdex_cnn.InputError, match='model="synthetic-fibers"'):
        call(batch[:1], "synthetic-fibers")
    assert not (tmp_path / "synthetic-fibers").exists()


def test_review_picks_the_doubtful_a_range_a_list_or_a_sample(survey, original, scored, tmp_path):
    def review(source, **options):
        return hetdex_cnn.review(source, tmp_path / "page.html", root=survey, overwrite=True, **options)

    ids, score = np.array(scored["detectid"]), np.array(scored["cnn_score"])
    nearest = ids[np.argsort(np.abs(score - 0.5))[:12]].tolist()
    doubtful = review(original, n=12)
    assert doubtful.picked_by == "doubtful" and set(picked(doubtful)) == set(nearest)
    assert picked(doubtful) not in (nearest, sorted(nearest))

    # A table's own scores serve, in their own precision, unless a model is named.
    own = Table({"detectid": ids[:5], "cnn_score": np.float32([0.9, 0.7, np.nan, 0.6, 0.2])})
    in_range = review(own, between=(0.7, 0.9), shuffle=False)
    assert (picked(in_range), in_range.picked_by) == ([ids[1], ids[0]], "range")
    assert picked(review(own, n=1, threshold=0.1)) == [ids[4]]
    assert picked(review(own, n=1, model="synthetic")) == [ids[np.abs(score[:5] - 0.5).argmin()]]

    listed = review([ids[8], 42, ids[3], ids[8]], shuffle=False)
    assert (picked(listed), listed.picked_by) == ([ids[8], ids[3]], "list")
    samples = [review(scored, pick="random", n=8, seed=seed) for seed in (1, 1, 2)]
    assert picked(samples[0]) == picked(samples[1]) and set(picked(samples[0])) != set(picked(samples[2]))
    assert samples[0].picked_by == "random"
    few = hetdex_cnn.get_cutouts(original, nearest)
    assert set(picked(review(scored, pick="random", cutouts=few))) == set(nearest)
    assert review(scored, pick="random", n=2, where="cnn_score > 0.5").picked_by == "range"
    assert review(scored, pick="random", n=2, detectid=nearest).picked_by == "list"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", 5001], "1 to 5,000"),
        (["-n", 0], "1 to 5,000"),
        (["--pick", "best"], "doubtful, range, list, random"),
        (["--pick", "range"], "--between"),
        (["--between", 0.9, 0.1], "lowest and a highest"),
        (["--between", 0, 0, "--where", "sn > 7"], "has a score of 0 to 0"),
        (["--where", "sn > 1e9"], "No candidate"),
        (["-o", "page.fits"], ".html"),
    ],
)
def test_review_refuses_what_it_cannot_do(run, original, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    assert message in run("review", original, "-o", "page.html", *words, status=1).err
    assert not list(tmp_path.glob("*page*"))
