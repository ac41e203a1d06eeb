"""Grad-CAM++, uncertainty, calibration, purity and bit 32."""

import dataclasses

import numpy as np
import pytest
from astropy.table import Table
from helpers import CORRUPTIONS, elixer_folds, elixer_scores, hooked_grad_cam, write_checkpoints
from sklearn.calibration import calibration_curve

import hetdex_cnn


def test_grad_cam_follows_the_papers_equations(run, stored, batch, tmp_path):
    (tmp_path / "ids.txt").write_text(f"{batch.detectid[3]}\n42\n{batch.detectid[1]}\n")
    assert (
        "empty: 42"
        in run("explain", stored / "cutouts.h5", "--dets", tmp_path / "ids.txt", "-o", tmp_path / "out").err
    )
    maps, folds = (
        np.load(tmp_path / "out/gradcam.npz"),
        elixer_folds(hetdex_cnn.load_model("synthetic").folder),
    )
    for row, source in ((0, 3), (2, 1)):
        expected = hooked_grad_cam(batch.images[source], [fold.double() for fold in folds])
        np.testing.assert_allclose([maps["conv1"][row], maps["conv2"][row]], expected, atol=2e-3)
    assert maps["empty"].all(axis=1).tolist() == [False, True, False] and not maps["conv2"][1].any()
    assert len(list(tmp_path.glob("out/*.png"))) == 4


def test_uncertainty_is_the_scatter_under_the_cutouts_own_noise(batch):
    image, off_line = batch.images[0], np.abs(np.arange(100) - 50) >= 8
    noise = np.random.default_rng(0).standard_normal((1000, 9, 100)) * image[:, off_line].std(axis=1)[:, None]
    expected = elixer_scores(image + noise, hetdex_cnn.load_model("synthetic").folder).std()
    assert hetdex_cnn.score(batch[:1], add="uncertainty")["cnn_score_err"][0] == pytest.approx(
        expected, rel=0.1
    )


@pytest.mark.parametrize("model", ["synthetic", "synthetic-fibers"])
def test_uncertainty_does_not_depend_on_the_batch(batch, model):
    whole, part = (
        hetdex_cnn.score(batch[rows], model, add="uncertainty", jobs=j)
        for rows, j in (([0, 1, 2], 2), ([2], 1))
    )
    assert whole["cnn_score_err"][2] == part["cnn_score_err"][0] > 0


def test_uncertainty_of_a_large_input_asks_for_a_selection(batch):
    with pytest.raises(hetdex_cnn.InputError, match="takes about .* Choose the rows"):
        hetdex_cnn.score(batch[np.arange(6000) % 10], add="uncertainty")


@pytest.fixture(scope="module")
def sparse(truth):
    """Rows of which 30% are real, where the bundled models saw 50%."""
    return np.flatnonzero((truth["label"] == 0) | (np.arange(len(truth)) % 5 < 2))


def test_probabilities_follow_the_catalogs_own_real_fraction(batch, truth, sparse):
    found, real = hetdex_cnn.score(batch[sparse], add="prob"), truth["label"][sparse]
    assert abs(found["cnn_prob"].mean() - real.mean()) < 0.04 < abs(found["cnn_score"].mean() - real.mean())
    np.testing.assert_allclose(
        *calibration_curve(real, found["cnn_prob"], n_bins=4, strategy="quantile"), atol=0.06
    )


def test_a_purity_goal_is_met_or_refused(batch, truth, sparse, tmp_path):
    catalog, real = truth["detectid", "sn", "wave"][sparse], truth["label"][sparse] == 1
    scores = hetdex_cnn.score(batch[sparse])
    made = hetdex_cnn.make_release(catalog, tmp_path / "out", scores=scores, purity=0.9)
    passed, expected = scores["cnn_score"] >= made["threshold"], made["purity"]["expected"][0]
    assert real[passed].mean() == pytest.approx(0.9, abs=0.04) and expected["purity"] == pytest.approx(
        0.9, abs=0.01
    )
    assert expected["completeness"] == pytest.approx(passed[real].mean(), abs=0.06)
    with pytest.raises(hetdex_cnn.InputError, match="not a mixture"):
        hetdex_cnn.make_release(
            catalog[scores["cnn_score"] > 0.5], tmp_path / "cut", scores=scores, purity=0.9
        )
    with pytest.raises(hetdex_cnn.InputError, match="The most is 0"):
        hetdex_cnn.make_release(catalog[catalog["sn"] < 5.5], tmp_path / "low", scores=scores, purity=0.9999)


def test_each_redshift_slice_has_its_own_expectations(batch, truth, tmp_path):
    scores, z = hetdex_cnn.score(batch), truth["wave"] / 1215.67 - 1
    made = hetdex_cnn.make_release(
        truth["detectid", "sn", "wave"], tmp_path / "out", scores=scores, purity=0.8
    )
    passed, real = scores["cnn_score"] >= made["threshold"], truth["label"] == 1
    for row, low in zip(made["purity"]["expected"][3:], (1.9, 2.3, 2.7, 3.1), strict=True):
        here = (z >= low) & (z < low + 0.4)
        assert row["completeness"] == pytest.approx(passed[real & here].mean(), abs=0.07)
        assert row["purity"] == pytest.approx(real[passed & here].mean(), abs=0.07)


def test_any_model_is_calibrated_on_soft_votes_but_not_on_labels_chosen_by_eye(run, stored, batch, tmp_path):
    theirs, cutouts = write_checkpoints(tmp_path / "theirs"), stored / "cutouts.h5"
    votes, labels = tmp_path / "votes.fits", tmp_path / "labels.csv"
    with pytest.raises(hetdex_cnn.ModelError, match="follow-up sample, injected sources, or all voted"):
        hetdex_cnn.score(batch, theirs, add="prob")
    run("votes", stored / "classifications.csv", "-o", votes)
    run("label", stored / "source_catalog.fits", "--votes", votes, "-o", labels)
    assert (
        "comes from `label`"
        in run("calibrate", cutouts, "--labels", labels, "-o", tmp_path / "m", status=1).err
    )
    assert hetdex_cnn.train(batch, labels, tmp_path / "eye", max_epochs=1).card["calibration"] is None
    run("calibrate", cutouts, "--labels", votes, "--model", theirs, "-o", tmp_path / "m")
    model = hetdex_cnn.load_model(tmp_path / "m")
    assert model.card["calibration"]["soft_labels"] and model.sha256 == hetdex_cnn.load_model(theirs).sha256
    assert (tmp_path / "m/reliability.png").exists()
    assert np.isfinite(hetdex_cnn.score(cutouts, model, Table.read(votes), add="prob")["cnn_prob"]).all()


@pytest.mark.parametrize("kind", ["ordinary", *CORRUPTIONS])
def test_bit_32_marks_corrupted_cutouts_and_warns_of_drift(batch, caplog, kind):
    images = CORRUPTIONS.get(kind, np.copy)(batch.images)
    share = np.mean(hetdex_cnn.score(dataclasses.replace(batch, images=images))["cnn_status"] & 32 > 0)
    assert share <= 0.01 if kind == "ordinary" else share >= 0.9
    assert ("has drifted" in caplog.text) == (kind != "ordinary")
