"""Grad-CAM++, uncertainty and bit 32."""

import dataclasses

import numpy as np
import pytest
from helpers import CORRUPTIONS, elixer_folds, elixer_scores, hooked_grad_cam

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
    # Near 0 or 1 the scores have long tails. Near 0.5, 1,000 of them give their scatter to 2%.
    row = int(np.abs(hetdex_cnn.score(batch)["cnn_score"] - 0.5).argmin())
    image, off_line = batch.images[row], np.abs(np.arange(100) - 50) >= 8
    noise = np.random.default_rng(0).standard_normal((1000, 9, 100)) * image[:, off_line].std(axis=1)[:, None]
    expected = elixer_scores(image + noise, hetdex_cnn.load_model("synthetic").folder).std()
    found = hetdex_cnn.score(batch[[row]], add="uncertainty")["cnn_score_err"][0]
    assert found == pytest.approx(expected, rel=0.12)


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


@pytest.mark.parametrize("kind", ["ordinary", *CORRUPTIONS])
def test_bit_32_marks_corrupted_cutouts_and_warns_of_drift(batch, caplog, kind):
    images = CORRUPTIONS.get(kind, np.copy)(batch.images)
    share = np.mean(hetdex_cnn.score(dataclasses.replace(batch, images=images))["cnn_status"] & 32 > 0)
    assert share <= 0.01 if kind == "ordinary" else share >= 0.9
    assert ("has drifted" in caplog.text) == (kind != "ordinary")
