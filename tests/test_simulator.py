"""The simulator against the instrument's facts and the real cutouts."""

import numpy as np
import pytest
from astropy.table import Table
from helpers import digest
from pictures import as_pictures, geometry, real_pictures
from sklearn.metrics import roc_auc_score

import hetdex_cnn


@pytest.fixture(scope="module")
def pictures(batch):
    return as_pictures(batch.images[..., 30:70])


def test_real_lines_look_like_the_real_cutouts(real, pictures, truth):
    theirs = geometry(real_pictures(real))
    ours = geometry(pictures[(truth["label"] == 1) & (truth["sn"] > 5.5) & (truth["sn"] < 20)])
    for name, (value, tolerance) in theirs.items():
        np.testing.assert_allclose(ours[name][0], value, atol=tolerance, err_msg=name)


def test_both_classes_pass_one_fit_and_brightness_is_no_shortcut(batch, pictures, truth):
    core, real = pictures[:, 1:6, 18:23].sum(axis=(1, 2)) / 5, truth["label"] == 1
    assert truth["sn"].min() >= np.float32(4.8) and len(set(truth["family"])) == 15
    assert 0.7 < np.median((core / truth["sn"])[real & (truth["sn"] < 9)]) < 1.3
    low = truth["sn"] <= 5.5
    assert roc_auc_score(real[low], core[low]) < 0.75
    four = np.einsum("nk,nkij->nij", batch.weights, batch.fibers)
    assert 0.85 < np.median(1 - (batch.images - four).var(axis=(1, 2)) / batch.images.var(axis=(1, 2))) < 0.99


def test_noise_peaks_bunch_at_the_skys_blue_dips(truth):
    near = np.abs(np.asarray(truth["wave"])[:, None] - [3608, 3681, 3767, 3887, 3935, 3969]).min(axis=1) < 10
    assert near[truth["family"] == "noise"].mean() > 1.5 * near[truth["family"] == "lae"].mean()


def test_shot_files_and_stored_cutouts_share_their_physics(survey, pictures, truth):
    known = Table.read(survey / "truth.fits")
    images = hetdex_cnn.get_cutouts(known[known["label"] == 1], root=survey, width=40).images
    ours, stored = geometry(as_pictures(images)), geometry(pictures[truth["label"] == 1])
    for name, (value, tolerance) in stored.items():
        np.testing.assert_allclose(ours[name][0], value, atol=tolerance, err_msg=name)
    assert sum(path.stat().st_size for path in survey.rglob("*")) < 1e9


@pytest.mark.parametrize("model", ["synthetic", "synthetic-fibers"])
def test_the_bundled_models_reject_most_false_candidates(batch, truth, model):
    passed = hetdex_cnn.score_cutouts(batch, model) >= 0.5
    assert passed[truth["label"] == 0].mean() < 0.4 < 0.7 < passed[truth["label"] == 1].mean()


def test_the_bundled_model_keeps_the_real_objects(real):
    for name in ("cutouts_9x40.npz", "ml_cutouts_9x100.npz"):
        stored = np.load(real / name)
        scores = hetdex_cnn.score_cutouts(stored["image"][stored["label"] == "real"], "synthetic")
        assert len(scores) >= 2 and np.count_nonzero(~(scores >= 0.5)) <= 1


def test_a_seed_fixes_the_survey_whatever_the_cores(tmp_path):
    roots = [
        hetdex_cnn.simulate(tmp_path / f"{s}-{j}", seed=s, cutouts=210, jobs=j).root
        for s, j in ((1, 1), (1, 2), (2, 2))
    ]
    a, b, c = (hetdex_cnn.get_cutouts(root / "cutouts.h5").images for root in roots)
    assert np.array_equal(a, b) and not np.array_equal(a, c)


def test_the_simulator_never_replaces_real_files(run, tmp_path):
    (precious := tmp_path / "hdr3/detect/detect_hdr3.h5").parent.mkdir(parents=True)
    precious.write_text("real")
    before = digest(precious)
    for name in ("simulate", "demo"):
        assert "did not write" in run(name, tmp_path, "--overwrite", status=1).err
    assert digest(precious) == before
