import functools
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import matplotlib
import numpy as np
import pytest
import threadpoolctl
import torch
from helpers import elixer_scores, write_checkpoints

import hetdex_cnn
from hetdex_cnn.model.inputs import Inputs, Shape
from hetdex_cnn.model.networks import PlainFolds, build, runnable
from hetdex_cnn.training.fast import training_logits


@pytest.fixture
def checkpoints(tmp_path):
    return write_checkpoints(tmp_path / "weights")


def test_the_collaborations_checkpoints_score_as_in_elixer(checkpoints, batch):
    expected = elixer_scores(batch.images[:300], checkpoints)
    assert expected.std() > 0.002
    np.testing.assert_allclose(hetdex_cnn.score_cutouts(batch.images[:300], checkpoints), expected, atol=1e-5)


@pytest.mark.parametrize("arch", ["paper", "fibers"])
@pytest.mark.parametrize("kernels", [(3, 7), (1, 9), (5, 1), (3, 5)])
def test_the_fast_paths_agree_with_the_modules(arch, kernels):
    fast, plain = (build(arch, Shape(5, *kernels, 8, 0.2, 0.0)).train() for _ in range(2))
    rng = np.random.default_rng(0)
    inputs = Inputs(
        rng.standard_normal((37, 1, 9, 40), np.float32), rng.standard_normal((37, fast.extras), np.float32)
    )
    for logits in (training_logits(fast, *inputs), plain(*map(torch.tensor, inputs))):
        logits.square().sum().backward()
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3 * theirs.grad.abs().max(), rtol=0)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    np.testing.assert_allclose(
        runnable([fast], torch.device("cpu"))(inputs),
        PlainFolds([plain], torch.device("cpu"))(inputs),
        atol=1e-5,
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_scores(batch):
    np.testing.assert_allclose(
        hetdex_cnn.score_cutouts(batch, device="cuda"), hetdex_cnn.score_cutouts(batch), atol=1e-5
    )


def _edit(folder, change):
    for path in folder.glob("*.pth"):
        weights = torch.load(path)
        torch.save(change(weights) or weights, path)


def test_a_saturated_score_stays_below_one_and_has_finite_maps(checkpoints, batch):
    _edit(checkpoints, lambda weights: weights.update({"classifier.2.bias": torch.tensor([500.0])}))
    found = hetdex_cnn.explain(batch[:3], model=checkpoints)
    assert np.all((found.cnn_score < 1) & (found.cnn_score > 0.9999))
    assert np.isfinite(found.conv1).all() and found.conv2.max() > 0.3


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda f: _edit(f, lambda w: {k: v for k, v in w.items() if k != "block2.0.weight"}),
            "lacks the layer block2.0.weight",
        ),
        (lambda f: _edit(f, lambda w: w.update({"classifier.0.bias": torch.ones(3)})), "does not fit"),
        (
            lambda f: _edit(f, lambda w: w.update({"classifier.2.bias": torch.tensor([np.nan])})),
            "no training gives",
        ),
        (lambda f: _edit(f, lambda w: Runs(f / "ran")), "plain weights"),
        (lambda f: next(f.iterdir()).write_text("<html>"), "damaged"),
        (lambda f: next(f.iterdir()).unlink(), "2 .pth files"),
    ],
)
def test_bad_checkpoints_are_named(checkpoints, spoil, message):
    spoil(checkpoints)
    with pytest.raises(hetdex_cnn.ModelError, match=message):
        hetdex_cnn.load_model(checkpoints)
    assert not (checkpoints / "ran").exists()


def test_a_folder_whose_card_does_not_fit_is_refused(tmp_path):
    folder = shutil.copytree(hetdex_cnn.load_model("synthetic").folder, tmp_path / "copy")
    shutil.copyfile(folder / "fold1.pth", folder / "fold2.pth")
    with pytest.raises(hetdex_cnn.ModelError, match="not those"):
        hetdex_cnn.load_model(folder)
    (folder / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(hetdex_cnn.HetdexCnnError, match="Upgrade"):
        hetdex_cnn.load_model(folder)


@pytest.fixture
def mirror(checkpoints):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=checkpoints)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_default_model_is_found_in_order(run, mirror, checkpoints, tmp_path, monkeypatch):
    with pytest.raises(hetdex_cnn.ModelError, match="fetch-model.*synthetic"):
        hetdex_cnn.load_model()
    run("fetch-model", "--url", mirror)
    assert hetdex_cnn.load_model().sha256 == hetdex_cnn.load_model(checkpoints).sha256

    inside = write_checkpoints(tmp_path / "site/elixer/cnn/model", seed=1)
    (tmp_path / "site/elixer/__init__.py").write_text("raise SystemExit('ELiXer was imported')")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert hetdex_cnn.load_model().folder == inside
    monkeypatch.setenv("HETDEX_CNN_MODEL", str(checkpoints))
    assert hetdex_cnn.load_model().folder == checkpoints
    assert hetdex_cnn.load_model(simulated=True).name == "synthetic"


@pytest.mark.parametrize("content", [None, "<html>sign in</html>"])
def test_a_failed_download_leaves_no_model(run, mirror, checkpoints, content):
    last = max(checkpoints.iterdir())
    last.write_text(content) if content else last.unlink()
    assert last.name in run("fetch-model", "--url", mirror, status=1).err
    with pytest.raises(hetdex_cnn.ModelError, match="fetch-model"):
        hetdex_cnn.load_model()


def test_the_callers_settings_are_as_we_found_them(batch, truth, tmp_path):
    def settings():
        pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        style = dict.copy(matplotlib.rcParams)
        return torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled(), pools, style

    model = hetdex_cnn.load_model("synthetic")
    scores, weights = hetdex_cnn.score_cutouts(batch[:600]), hetdex_cnn.Model("", model.networks).sha256
    with torch.no_grad():
        before = settings()
        hetdex_cnn.score(batch[:2], add=["uncertainty", "prob"])
        hetdex_cnn.plot(batch, batch.detectid[0]).savefig(tmp_path / "card.png")
        hetdex_cnn.train(batch, truth[:60], tmp_path / "model", max_epochs=1, init=model)
        after = settings()
    before[3].update({name: n for name, n in after[3].items() if name not in before[3]})  # loaded since
    assert after == before
    assert hetdex_cnn.Model("", model.networks).sha256 == weights
    np.testing.assert_array_equal(hetdex_cnn.score_cutouts(batch[:600]), scores)


def test_import_and_help_load_nothing_heavy():
    script = """
import sys
from hetdex_cnn.cli.main import main
try:
    main(["--help"])
finally:
    assert not {"torch", "matplotlib", "numpy"} & set(sys.modules)
"""
    assert (
        "annotate"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(hetdex_cnn, name).__doc__ for name in hetdex_cnn.__all__)
