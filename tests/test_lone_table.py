"""`check` with a public catalog, and no detection or shot file."""

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import Table

import hetdex_cnn

AT = (0.0001, 51.0, 4500.0)
FARTHER, NEAREST, OFF_POSITION, OFF_WAVE, UNSCORED = range(3_000_000_001, 3_000_000_006)
STAR = 3_090_000_001


@pytest.fixture
def public(tmp_path, monkeypatch):
    """Lines about `AT`, on both sides of RA 0. As in the public catalog, RA and DEC are the source's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hetdex_cnn.survey.paths.SITE_ROOTS", ())
    centre = SkyCoord(*AT[:2], unit="deg")
    lines = centre.directional_offset_by(270 * u.deg, [1.4, 0.3, 4, 0, 60, 90] * u.arcsec)
    columns = {
        "detectid": [FARTHER, NEAREST, OFF_POSITION, OFF_WAVE, UNSCORED, STAR],
        "shotid": [20200101001, 20200101002, *[20200101001] * 4],
        "RA": np.full(6, AT[0]),
        "DEC": np.full(6, AT[1]),
        "RA_det": lines.ra.deg,
        "DEC_det": lines.dec.deg,
        "wave": [4501, 4500, 4500, 4520, 4500, 0.0],
        "p_cnn": [0.25, 0.75, 0.5, 0.5, 1, 1],
    }
    Table(columns).write("public.fits")
    return "public.fits"


def test_a_position_gets_the_tables_lines_nearest_first(run, public, tmp_path):
    nearest, farther = run("check", public, "--at", *AT, "-o", "cards").out.splitlines()
    assert nearest.startswith(f"{NEAREST}  published score 0.750") and "from the table alone" in nearest
    assert farther.startswith(f"{FARTHER}  published score 0.250")
    assert {path.name for path in tmp_path.glob("cards/*")} == {f"card_{NEAREST}.png", f"card_{FARTHER}.png"}
    (card,) = hetdex_cnn.check(public, at=AT, shotid="20200101v001")
    assert (card.detectid, card.wave, card.from_table) == (FARTHER, 4501, True)


def test_that_the_table_has_no_line_there_is_an_answer(run, public):
    out = run("check", public, "--at", *AT[:2], "z=3").out
    assert out.startswith("position") and "public.fits has no line within" in out and out.isascii()
    assert "no line in the chosen shots" in run("check", public, "--at", *AT, "--shotid", 20200101003).out


def test_only_an_id_that_the_table_lacks_is_a_failure(run, public):
    outcome = run("check", public, NEAREST, UNSCORED, STAR)
    scored, unscored, star = outcome.out.splitlines()
    assert "published score 0.750" in scored and "table has no score" in unscored and "not a line" in star
    assert "missing" not in outcome.out and "model" not in outcome.err
    assert "synthetic is not used" in run("check", public, NEAREST, "--model", "synthetic").err
    assert "42  (not in public.fits)" in run("check", public, NEAREST, 42, status=3).out
    run("check", public, 42, status=1)


def test_a_survey_that_is_named_and_absent_is_still_a_failure(run, public, monkeypatch):
    run("check", public, NEAREST, "--root", "typo", status=3)
    assert "typo" in run("check", public, "--at", *AT, "--root", "typo", status=1).err
    monkeypatch.setenv("HETDEX_ROOT", "typo")
    run("check", public, NEAREST, status=3)


def test_a_survey_that_is_found_is_used(survey, public, monkeypatch):
    monkeypatch.chdir(survey)
    (card,) = hetdex_cnn.check({"detectid": [NEAREST], "p_cnn": [0.25]})
    assert 0 < card.cnn_score < 1 and not card.from_table


def test_a_table_that_cannot_answer_is_a_failure(run, public):
    table = Table.read(public)
    table["detectid", "RA", "DEC", "wave"].write("unscored.fits")
    run("check", "unscored.fits", NEAREST, status=3)
    assert "--root" in run("check", "unscored.fits", "--at", *AT, status=1).err
    table["detectid", "RA", "DEC", "p_cnn"].write("no_lines.fits")
    assert "wave" in run("check", "no_lines.fits", "--at", *AT, status=1).err
