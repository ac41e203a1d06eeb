"""Models score without torch, and what stands in for their modules is never out of date."""

import copy
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import elixer_scores, write_checkpoints

import hetdex_cnn

IMAGES = np.random.default_rng(0).normal(size=(4, 9, 100)).astype("f4")


@pytest.fixture
def checkpoints(tmp_path):
    return write_checkpoints(tmp_path / "weights")


def assert_scores_as_torch_does(model, folder):
    np.testing.assert_allclose(
        hetdex_cnn.score_cutouts(IMAGES, model), elixer_scores(IMAGES, folder), atol=1e-5
    )


def test_a_shot_is_scored_without_any_heavy_library(original, checkpoints, tmp_path):
    hetdex_cnn.load_model(checkpoints)  # the first load needs torch, and fills the cache
    script = """
import sys
from hetdex_cnn.cli.main import main
for model in sys.argv[3:]:
    try:
        main(["score", sys.argv[1], "-s", "20200101v001", "-o", sys.argv[2], "--model", model, "--overwrite"])
    except SystemExit as stop:
        assert stop.code == 0
heavy = {"torch", "astropy", "pandas", "tables", "scipy", "matplotlib"} & set(sys.modules)
assert not heavy, heavy
"""
    arguments = [original, tmp_path / "out.fits", "synthetic", "synthetic-fibers", checkpoints]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("rows scored") == 3, done.stderr


@pytest.mark.parametrize("name", ["synthetic", "synthetic-fibers"])
def test_the_bundled_arrays_are_those_of_the_bundled_modules(name, batch):
    from_modules = hetdex_cnn.Model(name, hetdex_cnn.load_model(name).networks[:])
    np.testing.assert_allclose(
        hetdex_cnn.score_cutouts(batch[:20], name),
        hetdex_cnn.score_cutouts(batch[:20], from_modules),
        atol=1e-6,
    )


def test_a_damaged_cache_is_mended(checkpoints, tmp_path):
    hetdex_cnn.load_model(checkpoints)
    (cached,) = (tmp_path / "cache/derived").iterdir()
    whole = cached.read_bytes()
    header, directory = whole.index(b"{'descr'"), whole.index(b"PK\x01\x02")
    damaged = [b"", whole[: len(whole) // 2]]
    for at in (header + 3, len(whole) // 2, directory + 10):  # the last is the method of compression
        damaged.append(whole[:at] + b"(" + whole[at + 1 :])
    for number, content in enumerate(damaged):
        cached.write_bytes(content)
        assert_scores_as_torch_does(shutil.copytree(checkpoints, tmp_path / f"copy{number}"), checkpoints)
        assert cached.read_bytes() != content and list(cached.parent.iterdir()) == [cached]


def test_arrays_derived_from_other_weights_are_not_used(checkpoints, tmp_path):
    hetdex_cnn.load_model(checkpoints)
    (stale,) = (tmp_path / "cache/derived").iterdir()
    other = write_checkpoints(tmp_path / "other", seed=1)
    shutil.copyfile(stale, other / "derived.npz")
    assert_scores_as_torch_does(other, other)
    shutil.copytree(other, checkpoints, dirs_exist_ok=True)
    assert_scores_as_torch_does(checkpoints, other)


def test_a_cache_that_cannot_be_written_costs_nothing(checkpoints, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert_scores_as_torch_does(checkpoints, checkpoints)


def _renamed(weights, prefix):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: _renamed(weights, "module._orig_mod."),
        lambda weights: {"n_averaged": torch.tensor(4), **_renamed(weights, "module.")},
        lambda weights: {"epoch": 3, "model_state_dict": weights, "optimizer": {"state": {}}},
        lambda weights: {"state_dict": {**_renamed(weights, "net."), "loss.weight": torch.ones(1)}},
    ],
)
def test_wrapped_checkpoints_are_the_same_model(checkpoints, tmp_path, wrap):
    (wrapped := tmp_path / "wrapped").mkdir()
    for path in checkpoints.iterdir():
        torch.save(wrap(torch.load(path)), wrapped / path.name)
    assert hetdex_cnn.load_model(wrapped).sha256 == hetdex_cnn.load_model(checkpoints).sha256


def test_mps_is_refused_by_name():
    """Where it exists, it has no float64."""
    with pytest.raises(hetdex_cnn.ModelError, match='`device="mps"` cannot be used here, but the CPU can'):
        hetdex_cnn.load_model("synthetic", device="mps")


@pytest.mark.parametrize("take", [lambda networks: networks, copy.deepcopy])
def test_changed_networks_change_the_scores_and_reach_no_later_load(checkpoints, take):
    model = hetdex_cnn.load_model(checkpoints)
    weights, networks = model.sha256, take(model.networks)
    for network in networks:
        network.classifier[2].bias.data += 50
    changed = hetdex_cnn.Model("changed", networks)
    assert changed.sha256 != weights and hetdex_cnn.score_cutouts(IMAGES, changed).min() > 0.999
    assert model.sha256 == hetdex_cnn.Model("", model.modules()).sha256 == weights
    assert_scores_as_torch_does(model, checkpoints)
    assert_scores_as_torch_does(
        hetdex_cnn.Model("", hetdex_cnn.load_model(checkpoints).networks[:]), checkpoints
    )


def test_networks_outlive_their_files(checkpoints, tmp_path):
    model, copied = hetdex_cnn.load_model(checkpoints), shutil.copytree(checkpoints, tmp_path / "copy")
    os.remove(min(checkpoints.iterdir()))
    networks = list(model.networks)
    assert_scores_as_torch_does(hetdex_cnn.Model("twice", networks + networks), copied)
    networks.append(networks.pop(0))
    del networks[0]
    assert len(networks) == len(hetdex_cnn.Model("two", networks).derived.folds) == 2
