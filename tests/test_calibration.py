"""Probabilities, against Bayes' rule on toy catalogs, and through the commands on simulated ones."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import toy_sky
from astropy.table import Table, vstack
from helpers import detections, record, write_checkpoints
from scipy.special import expit, log_expit, logit
from sklearn.linear_model import LogisticRegression

import hetdex_cnn
from hetdex_cnn.stats.calibration import Calibration, calibration_of
from hetdex_cnn.stats.estimate import NoMixtureError

STORED = Path(__file__).parent / "stored"


def calibrated(sample):
    return Calibration.from_labels(sample["p_cnn"].data, sample["label"].data, dict(sample), made_of="toys")


def estimate(calibration, catalog, **options):
    return calibration.estimate(catalog["p_cnn"].data, dict(catalog), **options)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.fixture(scope="module")
def calibration():
    return calibrated(toy_sky.draw(12_000, 0.5, seed=1))


@pytest.fixture(scope="module")
def sparse():
    return toy_sky.draw(30_000, 0.25, seed=2)


def test_probabilities_are_those_of_bayes_rule_at_another_real_share(calibration, sparse):
    fitted, unfitted = estimate(calibration, sparse), estimate(calibration, sparse, shares="calibration")
    assert rms(fitted.probability - sparse["truth"]) < 0.04
    assert rms(unfitted.probability - sparse["truth"]) > 0.1
    assert fitted.real_share == pytest.approx(0.25, abs=0.025) and 0.002 < fitted.real_share_error < 0.012
    told = estimate(calibration, sparse, shares=0.25)
    assert rms(told.probability - sparse["truth"]) < 0.04 and told.record["pinned"]


@pytest.mark.parametrize(
    ("column", "low", "high"),
    [
        ("sn", 5.5, 6),
        ("sn", 0, 5.1),
        ("wave", 0, 4000),
        ("wave", 4800, 6000),
        ("linewidth", 3.5, 99),
        ("continuum", -0.03, 9),
    ],
)
def test_a_selection_on_a_measurement_brings_no_bias(calibration, sparse, column, low, high):
    chosen = sparse[(sparse[column] > low) & (sparse[column] < high)]
    fitted = estimate(calibration, chosen)
    assert fitted.real_share == pytest.approx(chosen["label"].mean(), abs=0.05)
    assert ("continuum_sn" in fitted.record["given"]) == (column == "continuum")


def in_varied_seeing(catalog, seed):
    """Good seeing puts more light in the top fibre, and raises every score."""
    rng = np.random.default_rng(seed)
    sharpness = rng.normal(size=len(catalog))
    catalog["seeing"] = 1.8 * np.exp(-0.24 * sharpness)
    catalog["apcor"] = rng.uniform(0.4, 0.95, len(catalog))
    catalog["weight"] = catalog["apcor"] * 0.29 * np.exp(rng.normal(0.27 * sharpness, 0.05))
    catalog["p_cnn"] = expit(logit(catalog["p_cnn"]) + 0.6 * sharpness)
    return catalog["sn", "weight", "apcor", "seeing", "p_cnn", "label"]


def test_a_selection_by_seeing_brings_no_bias_and_rows_that_do_not_show_it_are_told():
    calibration = calibrated(in_varied_seeing(toy_sky.draw(12_000, seed=4), 5))
    catalog = in_varied_seeing(toy_sky.draw(12_000, 0.4, seed=6), 7)
    for chosen in (catalog[catalog["seeing"] < 1.6], catalog[catalog["seeing"] > 2]):
        fitted = estimate(calibration, chosen)
        assert fitted.real_share == pytest.approx(chosen["label"].mean(), abs=0.06)
    catalog.remove_column("apcor")
    blind = estimate(calibration, catalog)
    assert blind.real_share == pytest.approx(0.4, abs=0.06) and "weight and apcor" in blind.notes[-1]
    with pytest.raises(hetdex_cnn.InputError, match="used weight over apcor"):
        estimate(calibration, catalog, shares=fitted.record)


@pytest.mark.parametrize("name", ["synthetic", "synthetic-fibers"])
def test_the_bundled_calibrations_know_the_seeing(name):
    assert "fiber_share" in calibration_of(hetdex_cnn.load_model(name)).measured


def test_the_stated_error_is_the_scatter_between_calibrations_and_catalogs():
    deviations = []
    for seed in range(24):
        catalog = toy_sky.draw(3000, 0.3 + 0.4 * (seed % 2), seed=100 + seed)["sn", "p_cnn", "label"]
        fitted = estimate(calibrated(toy_sky.draw(1000, seed=200 + seed)), catalog)
        deviations.append((fitted.real_share - catalog["label"].mean()) / fitted.real_share_error)
    assert 0.5 < rms(deviations) < 1.6


def test_a_small_catalogs_error_includes_that_of_its_fitted_shares(calibration, sparse):
    fitted, told = (estimate(calibration, sparse[:300], shares=shares) for shares in (None, 0.25))
    scatter = [one.redraw(np.arange(300)).mean(axis=1).std() for one in (fitted, told)]
    assert scatter[0] > 2 * scatter[1]


def test_the_result_does_not_depend_on_the_order_or_on_a_few_missing_measurements(
    calibration, sparse, monkeypatch
):
    monkeypatch.setattr("hetdex_cnn.stats.estimation._MOST_FITTED", 8000)
    catalog = sparse.copy()
    catalog["linewidth"][::50], catalog["sn"][0], catalog["p_cnn"][1] = -999, 4.5, np.nan
    forward, backward = estimate(calibration, catalog), estimate(calibration, catalog[::-1])
    np.testing.assert_allclose(forward.probability, backward.probability[::-1], atol=2e-3)
    assert (
        np.isnan(forward.probability).nonzero()[0].tolist() == [0, 1]
        and "1 scored rows lie outside" in forward.notes[0]
    )
    assert rms((forward.probability - sparse["truth"])[2:]) < 0.05


def test_a_few_rows_keep_the_calibrations_shares_and_are_told(calibration, sparse):
    own = estimate(calibration, sparse[:150], shares="calibration").probability
    for rows in (1, 150):
        few = estimate(calibration, sparse[:rows])
        assert few.probability == pytest.approx(own[:rows], abs=1e-6) and "cannot tell" in few.notes[0]


def test_wavelengths_that_the_sample_lacks_get_no_probability(sparse):
    sample = toy_sky.draw(3000, seed=3)
    fitted = estimate(calibrated(sample[sample["wave"] < 4400]), sparse[:3000])
    assert np.isnan(fitted.probability[sparse["wave"][:3000] > 4600]).all()
    assert np.isfinite(fitted.probability[sparse["wave"][:3000] < 4400]).all()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rows: rows[rows["p_cnn"] >= 0.5],
        lambda rows: rows[rows["p_cnn"] >= 0.04],
        lambda rows: rows[rows["p_cnn"] < 0.8],
        lambda rows: rows[(rows["p_cnn"] >= 0.5) | (rows["detectid"] % 10 == 0)],
        lambda rows: rows[np.abs(rows["p_cnn"] - 0.5) > 0.2],
        lambda rows: rows[rows["p_cnn"] >= 0.5][:100],
    ],
    ids=["at 0.5", "slightly", "from above", "with exceptions", "without the doubtful", "a hundred rows"],
)
def test_scores_that_were_cut_are_refused_unless_the_shares_are_pinned(calibration, sparse, spoil):
    cut = spoil(sparse[:8000])
    with pytest.raises(NoMixtureError, match="not a mixture"):
        estimate(calibration, cut)
    assert rms(estimate(calibration, cut, shares=0.25).probability - cut["truth"]) < 0.06


def test_a_fit_that_does_not_settle_is_refused(calibration, sparse):
    assert estimate(calibration, sparse[:300]).record["shares"] == "fitted"
    with pytest.raises(NoMixtureError, match="not a mixture"):
        estimate(calibration, sparse[np.arange(30_000) % 300])
    with mock.patch("hetdex_cnn.stats.shares.MOST_STEPS", 1), pytest.raises(NoMixtureError, match="settle"):
        estimate(calibration, sparse)


def test_another_mix_of_artifacts_widens_the_error(calibration):
    usual, other = (toy_sky.draw(20_000, 0.3, seed=4, artifact_share=share) for share in (0.25, 0.45))
    fitted = estimate(calibration, other)
    assert "widened" in fitted.notes[0]
    assert fitted.real_share_error > 1.3 * estimate(calibration, usual).real_share_error


def test_three_classes_come_from_templates_in_roughly_the_right_proportions(sparse):
    templates = toy_sky.draw(8000, 0.32, seed=5, artifact_share=0.3)
    calibration = Calibration.from_templates(
        templates["p_cnn"].data, templates["member"].data, dict(templates), classes="abc", made_of="templates"
    )
    fitted = estimate(calibration, sparse[:15_000])
    assert fitted.real_share == pytest.approx(0.25, abs=0.025)
    assert rms(fitted.probability - sparse["truth"][:15_000]) < 0.05
    with pytest.raises(hetdex_cnn.ModelError, match="needs 200 rows"):
        estimate(calibration, sparse[:5])


def test_one_row_gets_the_calibrations_shares_or_those_of_its_catalog(run, stored, truth, tmp_path):
    cutouts, ids = stored / "cutouts.h5", tmp_path / "ids.txt"
    sparse_ids = truth["detectid"][(truth["label"] == 0) | (np.arange(len(truth)) % 4 == 0)]
    np.savetxt(ids, sparse_ids, "%d")
    said = run("score", cutouts, "--dets", ids, "--add", "prob", "-o", tmp_path / "all.fits").err
    assert "Fitted to these" in said and "±" in said and "simulated rows" in said
    whole = Table.read(tmp_path / "all.fits")
    one = whole[np.argmin(np.abs(whole["cnn_prob"] - 0.4))]

    ids.write_text(f"{one['detectid']}\n")
    assert (
        "cannot tell"
        in run("score", cutouts, "--dets", ids, "--add", "prob", "-o", tmp_path / "one.fits").err
    )
    alone = Table.read(tmp_path / "one.fits")["cnn_prob"][0]
    own = hetdex_cnn.score(cutouts, detectid=[one["detectid"]], add="prob", shares="calibration")["cnn_prob"][
        0
    ]
    pinned = hetdex_cnn.score(cutouts, detectid=[one["detectid"]], add="prob", shares=tmp_path / "all.fits")
    assert alone == own > one["cnn_prob"] + 0.1
    assert pinned["cnn_prob"][0] == pytest.approx(one["cnn_prob"], abs=1e-4)

    with pytest.raises(hetdex_cnn.InputError, match="another calibration"):
        hetdex_cnn.score(cutouts, "synthetic-fibers", add="prob", shares=tmp_path / "all.fits")
    with pytest.raises(hetdex_cnn.InputError, match="holds no fit"):
        hetdex_cnn.score(cutouts, add="prob", shares=stored / "truth.fits")
    with pytest.raises(hetdex_cnn.InputError, match="not a mixture"):
        hetdex_cnn.score(cutouts, detectid=whole["detectid"][whole["cnn_score"] > 0.5], add="prob")


def test_a_file_has_one_estimate_however_many_runs_filled_it(det, original):
    first, second = np.unique(detections(det)["shotid"])
    hetdex_cnn.annotate(det, shotid=first, add="prob")
    hetdex_cnn.annotate(det, shotid=second)
    at_once = hetdex_cnn.score(original, add="prob")
    np.testing.assert_allclose(detections(det)["cnn_prob"], at_once["cnn_prob"], atol=1e-3)
    assert (
        json.loads(record(det)["cnn_prob"]["cnn_prob_fit"])["rows"] == np.isfinite(at_once["cnn_prob"]).sum()
    )
    again = hetdex_cnn.score(original, shotid=first, add="prob", shares=det)
    np.testing.assert_allclose(again["cnn_prob"], detections(det)["cnn_prob"][: len(again)], atol=1e-4)


def test_finished_scores_are_calibrated_without_pixels_or_weights(run, det, plain_scores, survey, tmp_path):
    """The scores name no model, as the published ones do not."""
    published, folder = tmp_path / "published.csv", tmp_path / "calibration"
    hetdex_cnn.write_scores(survey / "source_catalog.fits", published, root=survey)
    labels = survey / "truth.fits"
    run("calibrate", survey / "source_catalog.fits", "--scores", published, "--labels", labels, "-o", folder)
    assert not list(folder.glob("*.pth")) and (folder / "reliability.png").exists()
    assert "no weights" in run("score", det, "--model", folder, "-o", tmp_path / "x.fits", status=1).err

    refusal = run(
        "annotate", det, "--scores", published, "--model", "synthetic", "--add", "prob", status=1
    ).err
    assert "calibrated on simulated data" in refusal and "unknown model" in refusal
    run("annotate", det, "--scores", published, "--model", folder, "--add", "prob", "--overwrite")
    rows = detections(det)
    assert np.corrcoef(rows["cnn_prob"][rows["sn"] > 5.2], rows["cnn_score"][rows["sn"] > 5.2])[0, 1] > 0.6


def test_any_model_is_calibrated_on_soft_votes_but_not_on_labels_chosen_by_eye(run, stored, batch, tmp_path):
    theirs, cutouts = write_checkpoints(tmp_path / "theirs"), stored / "cutouts.h5"
    votes, labels = tmp_path / "votes.fits", tmp_path / "labels.csv"
    with pytest.raises(hetdex_cnn.ModelError, match="follow-up sample, injected sources, or all voted"):
        hetdex_cnn.score(batch, theirs, add="prob")
    run("votes", stored / "classifications.csv", "-o", votes)
    run("label", stored / "source_catalog.fits", "--votes", votes, "-o", labels)
    assert (
        "chosen by eye" in run("calibrate", cutouts, "--labels", labels, "-o", tmp_path / "m", status=1).err
    )
    run("calibrate", cutouts, "--labels", votes, "--model", theirs, "-o", tmp_path / "m")
    model = hetdex_cnn.load_model(tmp_path / "m")
    assert model.card["calibration"]["soft_labels"] and model.sha256 == hetdex_cnn.load_model(theirs).sha256
    said = run("score", cutouts, "--model", tmp_path / "m", "--add", "prob", "-o", tmp_path / "p.fits").err
    assert "is kept by a volunteer" in said


def test_a_calibration_of_version_2_gives_what_it_gave(tmp_path):
    folder = shutil.copytree(STORED / "v2/calibration", tmp_path / "calibration")
    catalog = Table.read(folder / "catalog.fits")
    calibration = calibration_of(hetdex_cnn.load_model(folder))
    np.testing.assert_allclose(estimate(calibration, catalog).probability, catalog["cnn_prob"], atol=5e-3)
    pinned = estimate(calibration, catalog[:3], shares=json.loads(catalog.meta["PROBFIT"]))
    np.testing.assert_allclose(pinned.probability, catalog["cnn_prob"][:3], atol=2e-3)

    with np.load(folder / "calibration.npz") as arrays:
        np.savez(folder / "calibration.npz", **{**arrays, "score": arrays["score"][::-1]})
    with pytest.raises(hetdex_cnn.ModelError, match="not the calibration"):
        calibration_of(hetdex_cnn.load_model(folder))
    (folder / "calibration.npz").write_bytes(b"PK")
    with pytest.raises(hetdex_cnn.ModelError, match="damaged"):
        calibration_of(hetdex_cnn.load_model(folder))


@pytest.fixture(scope="module")
def version_1():
    """Histograms as that format holds them, of a toy sample; and the calibration that they open as."""
    sample, centres, histograms = toy_sky.draw(10_000, seed=7), np.linspace(-12, 12, 241), {}
    edges = np.r_[0, expit((centres[1:] + centres[:-1]) / 2), 1]
    for regime, rows in (("low", sample["sn"] <= 5.5), ("high", sample["sn"] > 5.5)):
        real, false = (sample["p_cnn"][rows & (sample["label"] == label)] for label in (1, 0))
        histograms[regime] = {"real": np.histogram(real, edges)[0], "false": np.histogram(false, edges)[0]}
    card = {"calibration": {"soft_labels": False, **histograms}}
    return histograms, calibration_of(hetdex_cnn.Model("old", [], card))


def test_a_calibration_of_version_1_serves_a_whole_catalog_and_a_few_rows(version_1, sparse):
    histograms, calibration = version_1
    assert estimate(calibration, sparse).real_share == pytest.approx(0.25, abs=0.03)

    def features(logits):
        return np.column_stack([log_expit(logits), -log_expit(-logits)])

    few, grid = sparse[sparse["sn"] > 5.5][:20], features(np.linspace(-12, 12, 241))
    counts = np.r_[histograms["high"]["real"], histograms["high"]["false"]]
    fit = LogisticRegression(C=10, tol=1e-8).fit(np.vstack([grid, grid]), np.repeat([1, 0], 241), counts)
    expected = fit.predict_proba(features(logit(few["p_cnn"])))[:, 1]
    np.testing.assert_allclose(estimate(calibration, few).probability, expected, atol=2e-3)
    stored = hetdex_cnn.score(STORED / "v1/cutouts.h5", STORED / "v1/paper", add="prob")
    assert np.isfinite(stored["cnn_prob"]).all()


def test_a_calibration_of_version_1_refuses_what_it_would_get_wrong(version_1, sparse):
    calibration = version_1[1]
    for column, rows in {
        "sn": sparse[(sparse["sn"] > 5.5) & (sparse["sn"] < 6)],
        "wave": sparse[sparse["wave"] < 4300],
        "linewidth": vstack([sparse[sparse["linewidth"] > 3], sparse[:3]]),
    }.items():
        with pytest.raises(hetdex_cnn.ModelError, match=f"version 1.*selected on {column}"):
            estimate(calibration, rows)
    with pytest.raises(NoMixtureError):
        estimate(calibration, sparse[sparse["p_cnn"] > 0.1])
    with pytest.raises(hetdex_cnn.ModelError, match="version 1.*flag_best"):
        estimate(calibration, sparse, cuts=["flag_best"])
