"""A release in one command, the next one from it, and what the collaboration's script makes of them."""

import json
import os
import shutil

import numpy as np
import pytest
from astropy.table import Table, join, vstack

import hetdex_cnn
from hetdex_cnn import InputError, ModelError

CATALOG = "source_catalog.fits"


@pytest.fixture(scope="module", autouse=True)
def _no_report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hetdex_cnn.release.release.write_survey_report", lambda *arguments: None)
        yield


def passing(folder):
    rows = Table.read(folder / "catalog.fits")
    return set(rows["detectid"][rows["flag_pass"] == 1].tolist())


@pytest.fixture(scope="module")
def catalog(survey):
    return Table.read(survey / CATALOG)


@pytest.fixture(scope="module")
def first(survey, catalog, tmp_path_factory):
    """The release of all but the last shot."""
    folder, rows = (
        tmp_path_factory.mktemp("first") / "release",
        catalog[catalog["shotid"] < catalog["shotid"].max()],
    )
    hetdex_cnn.make_release(rows, folder, root=survey, labels=survey / "truth.fits", purity=0.9, jobs=1)
    return folder


@pytest.fixture
def last_shot(survey, catalog, tmp_path):
    """A folder that holds no other shot."""
    (tmp_path / "shots").mkdir()
    path = max(survey.glob("*/reduction/data/*.h5"), key=lambda path: path.name)
    os.symlink(path, tmp_path / "shots" / path.name)
    return tmp_path / "shots"


def test_one_command_gives_what_three_do(survey, catalog, first, tmp_path):
    rows = catalog[catalog["shotid"] < catalog["shotid"].max()]
    scores = hetdex_cnn.score(rows, root=survey, jobs=1)[rows["agn_flag"] == -1]
    model = hetdex_cnn.calibrate(rows, survey / "truth.fits", tmp_path / "model", scores=scores, root=survey)
    hetdex_cnn.make_release(rows, tmp_path / "release", scores=scores, model=model, purity=0.9)
    assert passing(first) == passing(tmp_path / "release")


def test_the_collaborations_join_and_cut_give_the_stated_rows(catalog, first):
    stated = json.loads((first / "release.json").read_text())["purity"]
    joined = catalog["detectid", "source_type"]
    scores = vstack([Table.read(first / f"cnn_{kind}.txt", format="ascii") for kind in ("lae", "oii")])
    for table in (scores, Table.read(first / "cnn_pass.txt", format="ascii")):
        joined = join(joined, table, join_type="left")
    assert len(joined) == len(catalog)
    assert set(joined["detectid"][joined["flag_pass"].filled(0) == 1].tolist()) == passing(first)
    selected = joined[np.isin(joined["detectid"], Table.read(first / "catalog.fits")["detectid"])]
    theirs = selected[selected["CNN_Score_2D_Spectra"].filled(1.0) >= 0.5]
    assert stated["public_cut"]["selected"] == len(theirs)
    assert stated["public_cut"]["purity"] == pytest.approx(
        theirs["cnn_prob"][theirs["cnn_prob"] > 0].mean(), abs=1e-4
    )
    assert f"{stated['public_cut']['purity']:.3f}" in (first / "README.txt").read_text()


def test_a_new_month_reads_only_its_own_shots(survey, catalog, first, last_shot, tmp_path):
    threshold = json.loads((first / "release.json").read_text())["threshold"]
    gone = min(passing(first))
    made = hetdex_cnn.make_release(
        catalog[catalog["detectid"] != gone],
        tmp_path / "next",
        root=survey,
        shots=last_shot,
        previous=first,
        threshold=threshold,
        cut_on="cnn_prob",
    )
    gained = passing(tmp_path / "next") - passing(first)
    assert made["missing"] == []
    assert made["changes"]["reasons"] == {"gained": {"new row": len(gained)}, "lost": {"row removed": 1}}
    assert set(Table.read(tmp_path / "next/changes.fits")["detectid"].tolist()) == gained | {gone}


@pytest.mark.parametrize("old_format", [False, True])
def test_a_release_of_the_same_rows_changes_only_by_its_rule(catalog, first, tmp_path, old_format):
    before, rows = (
        shutil.copytree(first, tmp_path / "before"),
        catalog[catalog["shotid"] < catalog["shotid"].max()],
    )
    if old_format:
        (before / "scores.fits").unlink()
    same = hetdex_cnn.make_release(rows, tmp_path / "same", previous=before, purity=0.9)["changes"]
    assert (same["gained"], same["lost"], same["kept"]) == (0, 0, len(passing(first)))
    purer = hetdex_cnn.make_release(rows, tmp_path / "purer", previous=before, purity=0.95)["changes"]
    assert purer["reasons"] == {
        "gained": {},
        "lost": {"new rule": len(passing(first) - passing(tmp_path / "purer"))},
    }
    again = hetdex_cnn.make_release(
        before / "catalog.fits", tmp_path / "again", model=before / "model", purity=0.9
    )
    assert again["changes"] is None


def test_a_new_model_or_a_renumbered_id_is_scored_again(survey, catalog, first, last_shot, tmp_path, run):
    catalog.write(tmp_path / CATALOG)
    words = ["release", tmp_path / CATALOG, "--root", survey, "--shots", last_shot, "--previous", first, "-o"]
    said = run(*words, tmp_path / "other", "--model", "synthetic-fibers", status=3).err
    assert "are not reused" in said and "inputs were missing" in said
    assert Table.read(tmp_path / "other/changes.fits")["reason"].tolist().count("new score") == len(
        passing(first)
    )

    moved = catalog.copy()
    moved["wave"][moved["detectid"] == min(passing(first))] += 1
    moved.write(tmp_path / CATALOG, overwrite=True)
    run(*words, tmp_path / "moved", status=3)


def test_a_refusal_after_the_scoring_does_not_lose_it(survey, catalog, tmp_path):
    rows = catalog[catalog["shotid"] == catalog["shotid"].min()]
    with pytest.raises(InputError, match="No threshold gives"):
        hetdex_cnn.make_release(rows, tmp_path / "release", root=survey, purity=0.99999)
    notes = hetdex_cnn.make_release(rows, tmp_path / "release", root=survey)["notes"]
    assert any("by an earlier run" in note for note in notes)
    assert [path.name for path in tmp_path.iterdir()] == ["release"]


def test_each_refusal_names_the_missing_step(survey, catalog, plain_scores, tmp_path):
    def refused(cause, **options):
        with pytest.raises((InputError, ModelError), match=cause):
            hetdex_cnn.make_release(catalog, tmp_path / "release", purity=0.9, **options)

    (tmp_path / "bare").mkdir()
    for path in hetdex_cnn.load_model("synthetic").folder.glob("*.pth"):
        shutil.copy(path, tmp_path / "bare")
    nameless = Table(plain_scores["detectid", "cnn_score"], meta={"simulated": True})
    refused("has no scores. Give the survey's folder with `root=`")
    refused("has no calibration.*Or give `labels=`", root=survey, model=tmp_path / "bare")
    refused("synthetic-fibers has other weights", scores=plain_scores, model="synthetic-fibers")
    refused("do not record their model.*Or give `labels=`", scores=nameless)
    refused("records no model, so no new scores can join it", scores=nameless, root=survey)
    refused("is no release", previous=tmp_path / "bare")
    assert not list(tmp_path.glob("*release*"))
