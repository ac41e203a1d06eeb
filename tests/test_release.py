import json
import shutil
import subprocess

import numpy as np
import pytest
from astropy import units
from astropy.table import Table, join, vstack
from helpers import score_table

import hetdex_cnn

UPSTREAM = "CNN_Score_2D_Spectra"


@pytest.fixture(scope="module")
def catalog(survey):
    return Table.read(survey / "source_catalog.fits")


@pytest.fixture(scope="module")
def scores(survey):
    """Of every row, stars too; but every tenth is absent."""
    found = hetdex_cnn.score(survey / "source_catalog.fits", root=survey)
    return found[np.arange(len(found)) % 10 > 0]


@pytest.fixture(scope="module")
def release(survey, catalog, scores, tmp_path_factory):
    folder, dee = tmp_path_factory.mktemp("release") / "out", catalog[["detectid"]][::2]
    dee["dee_mean"] = np.arange(len(dee)) % 10 / 10
    hetdex_cnn.make_release(
        survey / "source_catalog.fits", folder, scores=[scores, dee], min_dee_mean=0.2, n_ifu=400
    )
    return folder


def test_the_catalog_is_the_papers_selection(release, catalog):
    c, found = catalog, Table.read(release / "catalog.fits", mask_invalid=False)
    keep = (c["source_type"] == "lae") & c["selected_det"] & (c["sn"] >= np.float32(4.8)) & (c["chi2"] < 2.5)
    keep &= (c["z_hetdex"] > 1.9) & (c["z_hetdex"] < 3.5) & (c["flag_best"] == 1) & (c["agn_flag"] == -1)
    assert found["detectid"].tolist() == c["detectid"][keep].tolist() and found["wave"].unit == "Angstrom"
    assert np.array_equal(
        found["flag_pass"] == 1, (found["p_cnn"] >= 0.5) & ~(found["dee_mean"] < np.float32(0.2))
    )
    facts = json.loads((release / "release.json").read_text())
    assert facts["cuts"][-1]["rows"] == keep.sum() and facts["per_ifu"] == found["flag_pass"].sum() / 400
    assert all(name in (release / "README.txt").read_text() for name in found.colnames)
    assert any("of cnn_oii.txt are unscored" in note for note in facts["notes"])
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=release, check=True)


def test_the_collaborations_join_gives_no_line_a_free_pass(release, catalog, scores):
    """Steps 4 and 5 of its pipeline: stack, left-join on every shared name, fill with 1.0, cut at 0.5."""
    parts = vstack([Table.read(release / name, format="ascii") for name in ("cnn_lae.txt", "cnn_oii.txt")])
    assert parts.colnames == ["detectid", UPSTREAM]
    joined = join(catalog, parts, join_type="left")
    p_cnn = np.asarray(joined[UPSTREAM].filled(1.0))
    p_cnn[p_cnn < 0] = 1.0
    assert len(joined) == len(catalog) and np.array_equal(p_cnn == 1, joined["source_type"] == "star")
    known, lines = dict(scores.iterrows("detectid", "cnn_score")), joined["source_type"] != "star"
    np.testing.assert_allclose(
        p_cnn[lines], [known.get(i, np.nan) for i in joined["detectid"][lines]], atol=1e-7
    )


def test_a_detection_file_gives_line_candidates_with_corrected_sn(run, det, survey, tmp_path):
    assert "has no scores" in run("release", det, "-o", tmp_path / "out", status=1).err
    run("annotate", det)
    assert "line candidates, not LAEs" in run("release", det, "-o", tmp_path / "out").err
    both = join(
        Table.read(tmp_path / "out/catalog.fits"),
        Table.read(survey / "truth.fits"),
        "detectid",
        metadata_conflicts="silent",
    )
    np.testing.assert_allclose(both["sn_1"], both["sn_2"], rtol=1e-6)
    assert [path.name for path in tmp_path.glob("out/cnn_*")] == ["cnn_scores.txt"]


def test_the_public_table_is_already_cut_and_its_ones_are_unscored(tmp_path):
    public = {"detectid": 5 * 10**9 + np.arange(3), "source_type": ["lae"] * 3, "p_cnn": [0.6, 1.0, 0.9]}
    made = hetdex_cnn.make_release(public, tmp_path / "out")
    assert made["passed"] == 2 and "detinfo" in made["notes"][0]


def test_a_shot_with_low_scores_stands_out(tmp_path):
    ids = 5 * 10**9 + np.arange(4000)
    scores = score_table(ids)
    scores["cnn_score"][:100] *= 0.3
    catalog = {"detectid": ids, "shotid": 20240101001 + np.arange(4000) // 100}
    made = hetdex_cnn.make_release(catalog, tmp_path / "out", scores=scores)
    assert [row["shotid"] for row in made["standing_out"]["shots"]] == [20240101001]


def test_scores_that_would_make_the_catalog_wrong_leave_no_folder(catalog, tmp_path):
    ids = catalog["detectid"]
    for tables, message in [
        ([score_table(ids[:9]), score_table(ids[9:], model="b")], "2 models"),
        ([score_table(ids), score_table(ids[:4], seed=2)], "4 ids are repeated"),
        (score_table(ids + 10**10), "None of the"),
    ]:
        with pytest.raises(hetdex_cnn.InputError, match=message):
            hetdex_cnn.make_release(catalog, tmp_path / "out", scores=tables)
    assert not list(tmp_path.iterdir())


def test_overwrite_spares_the_input_and_the_users_own_files(run, survey, scores, tmp_path):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/mine.pdf").write_text("mine")
    source = shutil.copyfile(survey / "source_catalog.fits", tmp_path / "catalog.fits")
    with pytest.raises(hetdex_cnn.OutputError, match="is an input"):
        hetdex_cnn.make_release(source, tmp_path, scores=scores, overwrite=True)
    for purity in (0.8, None):
        hetdex_cnn.make_release(
            survey / "source_catalog.fits", tmp_path, scores=scores, purity=purity, overwrite=True
        )
        assert (tmp_path / "figures/purity.pdf").exists() == bool(purity)
    assert (tmp_path / "figures/mine.pdf").read_text() == "mine"


def test_purity_never_borrows_the_calibration_of_a_copy(catalog, scores, tmp_path):
    theirs = scores.copy()
    theirs.meta["model"] = "recalibrated"
    with pytest.raises(hetdex_cnn.ModelError, match="recalibrated.*--model"):
        hetdex_cnn.make_release(catalog, tmp_path / "out", scores=theirs, purity=0.9)


def test_declared_units_blank_ids_and_the_detections_own_position(tmp_path):
    public = Table({"detectid": [5 * 10**9], "p_cnn": [0.6], "RA": [1.0], "RA_det": [2.0], "shotid": [""]})
    public["wave"], public["flux"] = [450.0] * units.nm, [2e-16] * units.Unit("erg / (s cm2)")
    hetdex_cnn.make_release(public, tmp_path / "out")
    found = Table.read(tmp_path / "out/catalog.fits")[0]
    np.testing.assert_allclose(list(found["ra", "wave", "flux", "shotid"]), [2, 4500, 20, -999], rtol=1e-6)


def test_simulated_scores_never_join_a_real_catalog(catalog, scores, tmp_path):
    with pytest.raises(hetdex_cnn.InputError, match="simulated"):
        hetdex_cnn.make_release(catalog.as_array(), tmp_path / "out", scores=scores)


def test_a_release_that_fails_late_leaves_no_folder(catalog, scores, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", full)
    with pytest.raises(OSError, match="No space"):
        hetdex_cnn.make_release(catalog, tmp_path / "out", scores=scores)
    assert not list(tmp_path.iterdir())
