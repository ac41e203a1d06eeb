"""Releases: the selection, the files, and what is promised of them."""

import json
import logging
import re
import shutil
import subprocess

import numpy as np
import pytest
import toy_sky
from astropy import units
from astropy.table import Table, join, vstack
from helpers import score_table

import hetdex_cnn

UPSTREAM = "CNN_Score_2D_Spectra"


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes most of a small release's time."""
    monkeypatch.setattr("hetdex_cnn.release.release.write_survey_report", lambda *arguments: None)


def read(folder):
    return Table.read(folder / "catalog.fits", mask_invalid=False)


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
    keep &= (np.abs(c["z_hetdex"].round(2) - 2.7) < 0.825) & (c["flag_best"] == 1) & (c["agn_flag"] == -1)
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
    lae, oii = (Table.read(release / name, format="ascii") for name in ("cnn_lae.txt", "cnn_oii.txt"))
    assert lae.colnames == oii.colnames == ["detectid", UPSTREAM]
    assert oii["detectid"].tolist() == sorted(catalog["detectid"][catalog["source_type"] == "oii"])
    joined = join(catalog, vstack([lae, oii]), join_type="left")
    p_cnn, spared = (
        np.asarray(joined[UPSTREAM].filled(1.0)),
        np.isin(joined["source_type"], [b"star", b"agn"]),
    )
    assert len(joined) == len(catalog) and np.array_equal(p_cnn == 1, spared)
    given = dict(scores.iterrows("detectid", "cnn_score"))
    expected = np.nan_to_num([given.get(i, 0) for i in joined["detectid"][~spared]])
    np.testing.assert_allclose(p_cnn[~spared], expected, atol=1e-7)


def test_only_an_unscored_line_gets_0_and_no_agn_is_listed(no_report, tmp_path):
    rows = {
        "detectid": 5 * 10**9 + np.arange(4),
        "cnn_score": [0, np.nan, 0.7, 0.1],
        "agn_flag": [-1, -1, -1, 0],
    }
    hetdex_cnn.make_release({**rows, "source_type": ["lae"] * 4}, tmp_path / "out")
    listed = Table.read(tmp_path / "out/cnn_lae.txt", format="ascii")[UPSTREAM]
    assert len(listed) == 3 and 0 < listed[0] < 1e-6 and listed[1] == 0
    assert "exactly 0 means unscored" in (tmp_path / "out/README.txt").read_text()
    hetdex_cnn.make_release(
        {"detectid": rows["detectid"]}, tmp_path / "back", scores=tmp_path / "out/cnn_lae.txt"
    )
    assert np.isnan(read(tmp_path / "back")["p_cnn"]).tolist() == [False, True, False, True]


def test_each_cut_takes_its_own_row_at_its_own_edge(no_report, tmp_path):
    good = {
        "source_type": "lae",
        "selected_det": 1,
        "sn": 4.8,
        "chi2": 2.49,
        "z_hetdex": 3.49,
        "flag_best": 1,
    }
    good |= {"agn_flag": -1, "det_type": "line", "cnn_score": 0.7, "dee_mean": 0.2, "p_conf": 0.5}
    dropped = [{"det_type": "cont"}, {"source_type": "oii"}, {"selected_det": 0}, {"sn": 4.79}, {"chi2": 2.5}]
    dropped += [{"z_hetdex": 3.53}, {"z_hetdex": 1.87}, {"flag_best": 0}, {"agn_flag": 0}]
    failing = [{"cnn_score": 0.69}, {"dee_mean": 0.19}, {"p_conf": 0.49}, {"cnn_score": np.nan}]
    rows = Table([good | change for change in [{}, {"dee_mean": -1}, {"p_conf": -1}, *failing, *dropped]])
    rows["detectid"] = 5 * 10**9 + np.arange(len(rows))
    limits = {"threshold": 0.7, "min_dee_mean": 0.2, "min_p_conf": 0.5}
    made = hetdex_cnn.make_release(vstack([rows, rows[:1]]), tmp_path / "out", **limits)
    assert read(tmp_path / "out")["flag_pass"].tolist() == [1, 1, 1, 0, 0, 0, 0]
    assert [cut["rows"] for cut in made["cuts"]] == [17, 16, 15, 14, 13, 12, 10, 9, 8, 7]


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({"dee_mean": np.nan}, {"min_dee_mean": 0.2}, "No selected row has a dee_mean"),
        ({"p_conf": -999.0}, {"min_p_conf": 0.5}, "No selected row has a p_conf"),
        ({"p_conf": 80.0}, {"min_p_conf": 0.5}, "percent"),
        ({"dee_mean_x": 0.1}, {"min_dee_mean": 0.2}, "dee_mean_x"),
        ({"flag_best_1": 0, "flag_best_2": 0}, {}, "flag_best_1"),
        ({}, {"where": "apcor > 0.4"}, "no column apcor"),
        ({}, {"keep": "flux_lya"}, "no column flux_lya"),
        ({}, {"purity": 0.9}, "do not record their model"),
        ({}, {"each_slice": True}, "needs a goal"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, columns, options, cause):
    rows = Table([{"detectid": 5 * 10**9 + i, "cnn_score": 0.9, **columns} for i in range(3)])
    with pytest.raises(hetdex_cnn.HetdexCnnError, match=cause):
        hetdex_cnn.make_release(rows, tmp_path / "out", **options)


def test_a_cut_on_an_empty_column_is_not_claimed(no_report, tmp_path):
    rows = {"detectid": [5 * 10**9], "cnn_score": [0.9], "agn_flag": [-999], "chi2": [np.nan], "sn": [6]}
    made = hetdex_cnn.make_release(rows, tmp_path / "out")
    applied = [cut["cut"] for cut in made["cuts"] if cut["applied"]]
    assert applied == ["input rows", "line detection", "sn >= 4.8", "each detectid once"]


def test_the_cosmology_sample_with_its_gains_and_losses(no_report, run, tmp_path):
    public = Table({"detectid": 5 * 10**9 + np.arange(6), "p_cnn": [0.9, 0.9, 0.1, 1.0, 0.1, 0.9]})
    public["apcor"], public["RA"], public["RA_det"] = [0.5] * 5 + [0.3], np.arange(6.0), np.arange(6) + 0.5
    public["flux_lya"], public["lum_lya"] = np.full(6, 1e-16) * units.Unit("erg / (s cm2)"), np.full(6, 3e42)
    public["name"], public["ew"] = list("abcdef"), np.ma.masked_equal(np.arange(6), 1)
    public["ew"].unit = "Angstrom"
    public.write(tmp_path / "public.fits")
    Table({"detectid": public["detectid"], "cnn_score": [0.8, 0.2, 0.8, 0.2, 0.2, 0.8]}).write(
        tmp_path / "new.fits"
    )
    words = [
        "--scores",
        tmp_path / "new.fits",
        "--where",
        "apcor >= 0.4",
        "--keep",
        "name",
        "ew",
        "RA",
        "apcor",
    ]
    assert "1 gained, 2 lost" in run("release", tmp_path / "public.fits", *words, "-o", tmp_path / "out").err
    rows = Table.read(tmp_path / "out/catalog.fits")
    assert rows["pass_change"].tolist() == [0, -1, 1, -1, 0] and rows["p_cnn_previous"][3] == 1
    assert rows["name"].tolist() == list("abcde") and rows["ew"].tolist() == [0, None, 2, 3, 4]
    assert rows["ew"].unit == "Angstrom" and (rows["ra"][0], rows["RA_input"][0]) == (0.5, 0)
    assert (rows["flux_lya"][0], rows["lum_lya"][0]) == pytest.approx(
        (10, 3e42)
    ) and "apcor_input" not in rows.colnames
    options = json.loads(json.loads((tmp_path / "out/release.json").read_text())["options"])
    assert options["scores"] == [str(tmp_path / "new.fits")] and options["where"] == "apcor >= 0.4"


def test_a_detection_file_gives_line_candidates_with_corrected_sn(no_report, run, det, survey, tmp_path):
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
    assert [path.name for path in tmp_path.glob("out/cnn_*")] == ["cnn_pass.txt", "cnn_scores.txt"]


def test_the_public_table_is_already_cut_and_its_ones_are_unscored(no_report, tmp_path):
    public = {"detectid": 5 * 10**9 + np.arange(3), "source_type": ["lae"] * 3, "p_cnn": [0.6, 1.0, 0.9]}
    made = hetdex_cnn.make_release(public, tmp_path / "out")
    assert made["passed"] == 2 and "detinfo" in made["notes"][0]


def test_a_shot_with_low_scores_stands_out(no_report, tmp_path):
    ids = 5 * 10**9 + np.arange(4000)
    scores = score_table(ids)
    scores["cnn_score"][:100] *= 0.3
    catalog = {"detectid": ids, "shotid": 20240101001 + np.arange(4000) // 100}
    made = hetdex_cnn.make_release(catalog, tmp_path / "out", scores=scores)
    assert [row["shotid"] for row in made["standing_out"]["shots"]] == [20240101001]
    assert any(
        "20240101001 may be faulty" in note and note.level == logging.WARNING for note in made["notes"]
    )
    assert made["answer"].endswith("Their purity is unknown, for want of a calibration.")


@pytest.mark.parametrize(("lower_by", "listed"), [(0.01, []), (0.1, [20240101001])])
def test_a_slight_gap_is_no_fault_however_many_rows_show_it(no_report, tmp_path, lower_by, listed):
    shot, ids = np.arange(20_000) // 2000, 3_000_000_000 + np.arange(20_000)
    scores = {"detectid": ids, "cnn_score": np.resize([0.45, 0.55], len(ids)) - lower_by * (shot == 0)}
    catalog = {"detectid": ids, "shotid": 20240101001 + shot}
    made = hetdex_cnn.make_release(catalog, tmp_path / "out", scores=scores)
    assert [row["shotid"] for row in made["standing_out"]["shots"]] == listed


@pytest.mark.parametrize(
    ("goal", "verdict"), [(0.7, "falls short of"), (0.9, "may or may not meet"), (0.97, "meets")]
)
def test_the_answer_holds_the_purity_against_the_surveys_need(
    no_report, toy, toy_model, tmp_path, goal, verdict
):
    made = hetdex_cnn.make_release(toy[:1000], tmp_path / "out", model=toy_model, purity=goal)
    assert (
        f"{made['passed']} of " in made["answer"] and f"which {verdict} the survey's need" in made["answer"]
    )
    fine, wide = (
        np.mean([row["purity"] is not None for row in made["purity"][key]])
        for key in ("by_redshift", "by_wide_redshift")
    )
    assert fine < 0.2 and wide > 0.7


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


def test_overwrite_spares_the_input_and_the_users_own_files(no_report, release, survey, scores, tmp_path):
    folder = shutil.copytree(release, tmp_path / "out")
    (folder / "figures/mine.pdf").write_text("mine")
    assert (folder / "figures/purity.pdf").exists()
    with pytest.raises(hetdex_cnn.OutputError, match="is an input"):
        hetdex_cnn.make_release(folder / "catalog.fits", folder, scores=scores, overwrite=True)
    hetdex_cnn.make_release(survey / "source_catalog.fits", folder, scores=scores, overwrite=True)
    assert (folder / "figures/mine.pdf").read_text() == "mine" and not (
        folder / "figures/purity.pdf"
    ).exists()


def test_purity_never_borrows_the_calibration_of_a_copy(catalog, scores, tmp_path):
    theirs = scores.copy()
    theirs.meta["model"] = "recalibrated"
    with pytest.raises(hetdex_cnn.ModelError, match="recalibrated.*`model=`"):
        hetdex_cnn.make_release(catalog, tmp_path / "out", scores=theirs, purity=0.9)


def test_declared_units_blank_ids_and_the_detections_own_position(no_report, tmp_path):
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


def flagged(rows):
    """The toy catalog with a quality flag that takes most artifacts, and so changes the false class."""
    rows["flag_best"] = ((rows["member"] != toy_sky.ARTIFACT) | (rows["detectid"] % 3 == 0)).astype(int)
    return rows


@pytest.fixture(scope="module")
def toy_model(tmp_path_factory):
    sample = flagged(toy_sky.draw(12_000, 0.5, seed=1, artifact_share=0.5))
    return hetdex_cnn.calibrate(
        sample, sample, tmp_path_factory.mktemp("toy") / "model", scores=sample, complete=True
    )


@pytest.fixture(scope="module")
def toy():
    return flagged(toy_sky.draw(30_000, 0.5, seed=2, artifact_share=0.5))


def toy_release(catalog, model, folder, **options):
    """The summary, the rows with their labels, and the mask of those that pass."""
    made = hetdex_cnn.make_release(catalog, folder, model=model, keep="label", overwrite=True, **options)
    rows = read(folder)
    return made, rows, rows["flag_pass"] == 1


@pytest.mark.parametrize("where", [None, "wave < 4300", "sn < 6"])
def test_a_purity_goal_holds_for_the_releases_own_selection(no_report, toy, toy_model, tmp_path, where):
    made, rows, passed = toy_release(toy, toy_model, tmp_path, purity=0.9, where=where)
    expected, real = made["purity"]["expected"][0], rows["label"] == 1
    low, high = expected["purity_interval"]
    assert expected["purity"] == pytest.approx(0.9, abs=0.002) == rows["cnn_prob"][passed].mean()
    assert abs(real[passed].mean() - 0.9) < high - low < (0.04 if where is None else 0.08)
    assert expected["completeness"] == pytest.approx(passed[real].mean(), abs=0.04)
    assert np.array_equal(passed, rows["cnn_prob"] >= np.float32(made["threshold"]))
    assert json.loads(rows.meta["PROBFIT"])["cuts"] == ["flag_best"]


def test_every_release_gives_purity_contamination_and_weights(no_report, toy, toy_model, tmp_path):
    made, rows, passed = toy_release(toy, toy_model, tmp_path)
    real, weight = rows["label"] == 1, rows["cnn_prob"].astype(float)
    assert made["purity"]["expected"][0]["purity"] == pytest.approx(real[passed].mean(), abs=0.025)
    assert "12,000 rows of the table, with a complete follow-up" in (tmp_path / "README.txt").read_text()

    bins = {round(row["z"][0], 3): row for row in made["purity"]["by_redshift"]}
    spike, beside = bins[2.2], bins[2.3]
    assert len(bins) == 64 and spike["contamination_interval"][0] > beside["contamination_interval"][1] - 0.05
    here = (rows["z_hetdex"] >= 2.2) & (rows["z_hetdex"] < 2.225)
    assert spike["contamination"] == pytest.approx(1 - real[passed & here].mean(), abs=0.15)
    assert spike["mean_weight"] == pytest.approx(weight[here].mean(), abs=1e-3)
    assert spike["mean_weight_of_real"] == pytest.approx(weight[here & real].mean(), abs=0.12)

    densities = made["weights"]["effective_density"]
    for choice, w in {
        "no cut": np.ones(len(rows)),
        "flag_pass": passed,
        "cnn_prob as the weight": weight,
    }.items():
        assert densities[choice] == pytest.approx(
            w[real].sum() ** 2 / (w @ w.astype(float)) / real.sum(), abs=0.03
        )
    assert (
        densities["cnn_prob as the weight"]
        > 1.1 * densities["best cut on p_cnn"]
        >= 1.1 * densities["flag_pass"]
    )


def test_a_goal_in_each_slice_and_a_cut_on_the_probability(no_report, toy, toy_model, tmp_path):
    made, rows, passed = toy_release(toy, toy_model, tmp_path, purity=0.9, each_slice=True, cut_on="p_cnn")
    for row, low in zip(made["purity"]["expected"][3:], (1.9, 2.3, 2.7, 3.1), strict=True):
        here = passed & (rows["z_hetdex"] >= low) & (rows["z_hetdex"] < low + 0.4)
        assert (
            row["purity"]
            == pytest.approx(0.9, abs=0.002)
            == pytest.approx(rows["label"][here].mean(), abs=0.045)
        )
        assert rows["p_cnn"][here].min() == np.float32(made["slice_thresholds"][row["subset"]])
    better, rows, passed = toy_release(toy, toy_model, tmp_path, purity=0.9)
    assert rows["label"][passed].mean() == pytest.approx(0.9, abs=0.03) and better["passed"] > made["passed"]


def test_a_goal_is_not_called_met_if_its_interval_leaves_it_open(no_report, toy, toy_model, tmp_path):
    assert toy_release(toy, toy_model, tmp_path, purity=0.8)[0]["purity"]["goal_is_met"] is True
    made = toy_release(toy[:100], toy_model, tmp_path, purity=0.8)[0]
    low, high = made["purity"]["expected"][0]["purity_interval"]
    assert made["purity"]["goal_is_met"] is False
    assert f"anywhere from {low:.2f} to {high:.2f}" in (tmp_path / "README.txt").read_text()


def test_no_rate_rests_on_a_handful_of_rows(no_report, toy, toy_model, tmp_path):
    made = toy_release(toy[:400], toy_model, tmp_path)[0]
    assert all(row["contamination"] is None for row in made["purity"]["by_redshift"] if row["selected"] < 20)
    assert (
        toy_release(toy[:400], toy_model, tmp_path, threshold=0.97)[0]["purity"]["expected"][0]["purity"]
        is None
    )


def test_a_goal_out_of_reach_is_refused(no_report, toy, toy_model, tmp_path):
    with pytest.raises(hetdex_cnn.InputError, match="The most is 0.9"):
        toy_release(toy[:5000], toy_model, tmp_path, purity=0.9999, where="sn < 5")


def test_a_catalog_that_was_cut_on_the_score_keeps_its_probabilities(no_report, toy, toy_model, tmp_path):
    whole = toy_release(toy[:5000], toy_model, tmp_path)[1]
    cut = toy_release(toy[:5000], toy_model, tmp_path, where="p_cnn > 0.5")[1]
    np.testing.assert_allclose(cut["cnn_prob"], whole["cnn_prob"][whole["p_cnn"] > 0.5], atol=1e-6)


@pytest.mark.parametrize("options", [{"purity": 0.9}, {}])
def test_a_simulators_calibration_is_refused_for_scores_of_unknown_origin(toy, tmp_path, options):
    with pytest.raises(hetdex_cnn.ModelError, match="simulated data.*unknown model"):
        toy_release(toy[:500], "synthetic", tmp_path, **options)


def test_purity_and_weights_follow_the_depth(no_report, tmp_path):
    def with_depth(rows):
        """Real lines are rarer in shallow shots. The noise also runs with wavelength, which is not depth."""
        rng = np.random.default_rng(len(rows))
        shallowness = rng.random(len(rows))[rows["shotid"] - rows["shotid"][0]]
        rows["flux_noise_1sigma"] = (1 + shallowness) * (4500 / rows["wave"]) ** 4
        return rows[(rows["label"] == 0) | (rng.random(len(rows)) > 0.8 * shallowness)]

    sample, catalog = with_depth(toy_sky.draw(15_000, seed=5)), with_depth(toy_sky.draw(30_000, seed=6))
    model = hetdex_cnn.calibrate(sample, sample, tmp_path / "model", scores=sample, complete=True)
    made, rows, passed = toy_release(catalog, model, tmp_path / "out")
    real, depth = rows["label"] == 1, rows["flux_noise_1sigma"] * (rows["wave"] / 4500) ** 4
    quarter = np.digitize(depth, np.quantile(depth, [0.25, 0.5, 0.75]))
    stated = [row["purity"] for row in made["purity"]["by_depth"]]
    assert stated == pytest.approx([real[passed & (quarter == k)].mean() for k in range(4)], abs=0.05)
    assert stated[0] > stated[3] + 0.15

    shots, weight = Table.read(tmp_path / "out/shots.fits"), np.nan_to_num(rows["cnn_prob"])
    here = rows["shotid"] == shots["shotid"][7]
    assert shots["mean_weight"][7] == pytest.approx(weight[here].mean(), abs=1e-5)
    assert shots["purity"][7] == pytest.approx(weight[here & passed].mean(), abs=1e-5)
    assert np.corrcoef(shots["relative_noise"], shots["mean_weight_of_real"])[0, 1] < -0.5
    dilution, error = made["weights"]["dilution"], made["weights"]["dilution_error"]
    assert abs(dilution - weight[real].sum() / weight.sum()) < 4 * error < 0.04


def test_a_cut_that_the_calibration_cannot_follow_is_named(no_report, toy, toy_model, tmp_path):
    rows = toy[:2000].copy()
    rows["gmag"] = rows["detectid"] % 10
    for where, is_named in (("detectid % 10 > 0", False), ("gmag > 0", True)):
        notes = toy_release(rows, toy_model, tmp_path, where=where)[0]["notes"]
        assert any(where in note for note in notes) == is_named


def test_agreement_with_volunteers_is_not_called_purity(run, tmp_path):
    sample, catalog = toy_sky.draw(1000, seed=3), toy_sky.draw(1000, seed=4)
    votes = Table({"detectid": sample["detectid"], "dee_prob": sample["truth"]})
    hetdex_cnn.calibrate(sample, votes, tmp_path / "model", scores=sample)
    catalog["detectid", "sn", "p_cnn"].write(tmp_path / "catalog.fits")
    said = run(
        "release", tmp_path / "catalog.fits", "--model", tmp_path / "model", "-o", tmp_path / "out"
    ).err
    made = json.loads((tmp_path / "out/release.json").read_text())
    assert made["purity"] is None and 0.5 < made["agreement"]["expected"][0]["agreement"] < 1
    for text in (said, (tmp_path / "out/README.txt").read_text(), (tmp_path / "out/report.html").read_text()):
        words = re.sub(r"<img[^>]*>", "", text).lower()
        assert "agreement with volunteers" in words and "purity" not in words.replace(
            str(tmp_path).lower(), ""
        )
