import contextlib
import resource
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import torch
from astropy.table import Table, vstack
from helpers import elixer_scores, write_checkpoints
from sklearn import metrics

import hetdex_cnn
from hetdex_cnn.model.inputs import Shape
from hetdex_cnn.model.networks import build
from hetdex_cnn.training.fast import training_logits
from hetdex_cnn.training.fitting import _Adam, repeatable

TINY = {"channels": 1, "kernel1": 1, "kernel2": 1}


@pytest.fixture(scope="module")
def model(batch, truth, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "model"
    return hetdex_cnn.train(batch, truth[:900], folder, recipe="tuned", max_epochs=4, seeds=2, jobs=1)


def test_the_papers_labels_split_as_in_its_table_5(tmp_path):
    sizes, rng = [1805, 2301, 461, 3914], np.random.default_rng(0)
    labels = {
        "detectid": np.arange(8481),
        "label": np.repeat([1, 1, 0, 0], sizes),
        "sn": np.repeat([6, 5, 6, 5], sizes),
    }
    images = rng.standard_normal((8481, 9, 100), np.float32)
    split = hetdex_cnn.train(
        images, labels, tmp_path / "m", settings={**TINY, "batch_size": 512}, max_epochs=1
    ).card["split"]
    np.testing.assert_allclose(list(split["test"].values()), [361, 461, 92, 783], atol=1)
    expected = {
        "train": [962, 1226, 246, 2088],
        "validation": [482, 614, 123, 1043],
        "augmented": [962, 2088, 492, 2088],
    }
    for fold in split["folds"]:
        for name, counts in expected.items():
            np.testing.assert_allclose(list(fold[name].values()), counts, atol=1)


def test_a_trained_model_has_learnt_and_loads_in_elixers_network(model, batch, truth):
    scores = hetdex_cnn.score_cutouts(batch[900:], model)
    assert metrics.roc_auc_score(truth["label"][900:], scores) > 0.62  # 0.754 ± 0.021 over 30 seeds
    np.testing.assert_allclose(scores[:50], elixer_scores(batch.images[900:950], model.folder), atol=1e-5)
    low, middle, high = model.card["intervals"]["low"]["auc"]
    assert low < middle < high and len(Table.read(model.folder / "seed_scatter.fits")) == 180


def test_seeded_runs_repeat_on_any_cores_and_across_a_kill(batch, truth, tmp_path, caplog):
    def train(name, **how):
        return hetdex_cnn.train(
            batch, truth[:120], tmp_path / name, max_epochs=2, seeds=2, **{"jobs": 1, **how}
        )

    def stop(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("killed", progress=stop)
    assert not (tmp_path / "killed").exists()
    with caplog.at_level("INFO", "hetdex_cnn"):
        resumed = train("killed")
    assert "4 of 6 folds were finished" in caplog.text
    shared = train("shared", jobs=2)
    assert resumed.sha256 == shared.sha256 != train("other", seed=1).sha256
    assert resumed.card["intervals"] == shared.card["intervals"]


def test_the_schedule_halves_the_rate_and_stops_early(batch, truth, tmp_path):
    labels = truth["detectid", "label"][:100]
    labels["label"] = np.arange(100) % 2  # nothing to learn
    settings = {"learning_rate": 0.01, "plateau_epochs": 2, "patience": 5, "channels": 4, "batch_size": 52}
    card = hetdex_cnn.train(batch, labels, tmp_path / "m", settings={**settings, "augment": "none"}).card
    assert sum(card["split"]["folds"][0]["augmented"].values()) == 53  # so the last batch is of one
    for curves in card["curves"]:
        losses, rates = curves["validation_loss"], curves["learning_rate"]
        assert losses[-6] == min(losses) and rates[-1] == pytest.approx(rates[-6] / 4, rel=1e-3)


def test_training_can_start_from_the_collaborations_weights(run, stored, batch, truth, tmp_path):
    start = write_checkpoints(tmp_path / "start")
    truth[:60].write(tmp_path / "labels.fits")
    options = ["--init", start, "--set", "learning_rate=1e-9", "--set", "dropout=0", "--max-epochs", 1]
    run("train", stored / "cutouts.h5", "--labels", tmp_path / "labels.fits", "-o", tmp_path / "m", *options)
    old, new = (hetdex_cnn.load_model(path).networks[2] for path in (start, tmp_path / "m"))
    np.testing.assert_allclose(new.block2[0].weight.detach(), old.block2[0].weight.detach(), atol=1e-6)
    assert new.block1[3].p == 0


@pytest.mark.parametrize(
    ("flipped", "rate", "verdict"),
    [
        (0, 1, "warning: the tuned model is worse"),
        (4, 0.01, "is better than synthetic"),
        (1, 0.01, "its AUC"),
    ],
)
def test_tuning_is_compared_with_its_start(flipped, rate, verdict, run, stored, batch, tmp_path):
    """The labels are the start's own verdicts, of which so many in four are turned over.

    With none, tuning can only lose, and with all it can only gain. With some, both models have an error.
    """
    batch = batch[:500]
    label = (hetdex_cnn.score_cutouts(batch, "synthetic") > 0.5) ^ (np.arange(500) % 4 < flipped)
    labels = {"detectid": batch.detectid, "label": label.astype(int), "picked_by": ["doubtful"] * 500}
    Table(labels).write(tmp_path / "labels.fits")
    options = ["--labels", tmp_path / "labels.fits", "--init", "synthetic", "-o", tmp_path / "m", "-j", 1]
    settings = ["--set", f"learning_rate={rate}", "--set", f"weight_decay={rate}", "--set", "folds=2"]
    said = run("train", stored / "cutouts.h5", *options, *settings, "--max-epochs", 2).err
    assert verdict in said and "500 were picked as doubtful" in said

    tuned, split = hetdex_cnn.load_model(tmp_path / "m"), np.load(tmp_path / "m/split.npz")
    assert tuned.card["calibration"] is None
    test = np.isin(batch.detectid, split["detectid"][split["fold"] == 0])
    real = label[test]
    scores = np.array([hetdex_cnn.score_cutouts(batch[test], model) for model in ("synthetic", tuned)])
    start, end = (metrics.roc_auc_score(real, score) for score in scores)
    # The bootstrap, on the matrices of which real row outranks which false one.
    wins = (1 + np.sign(scores[:, real, None] - scores[:, None, ~real])) / 2
    rng = np.random.default_rng(0)
    draws = [rng.multinomial(n, np.full(n, 1 / n), 2000) / n for n in wins.shape[1:]]
    resampled = ((draws[0] @ wins) * draws[1]).sum(axis=-1)
    expected = {"start": (start, resampled[0]), "tuned": (end, resampled[1])}
    expected["change"] = end - start, resampled[1] - resampled[0]
    for name, (value, spread) in expected.items():
        auc, error = tuned.card["tuning"]["auc"]["combined"][name]
        assert auc == pytest.approx(value) and error == pytest.approx(spread.std(), rel=0.15, abs=1e-6)
        assert f"{auc:.3f} +/- {error:.3f}" in said


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@repeatable(torch.device("cpu"))
def test_both_blocks_drop_their_share_of_channels(dropout):
    """For one cutout, a dropped channel is one whose weights in the next layer get no gradient."""
    network = build("paper", Shape(dropout=dropout, kernel2=1)).train()
    pixels = np.random.default_rng(0).standard_normal((1, 1, 9, 40), np.float32)
    dropped = []
    for _ in range(150):
        logit = training_logits(network, pixels, np.empty((1, 0), np.float32))
        gradients = torch.autograd.grad(logit.sum(), [network.block2[0].weight, network.classifier[0].weight])
        dropped.append([(gradient.abs().sum(dim=0) == 0).float().mean() for gradient in gradients])
    np.testing.assert_allclose(np.mean(dropped, axis=0), dropout, atol=0.06)  # over six binomial errors


def test_the_optimizer_is_torchs_adam():
    ours, theirs = (build("paper", Shape(channels=2)) for _ in range(2))
    pixels, extras = torch.ones(2, 1, 9, 40).cumsum(-1).sin(), torch.empty(2, 0)
    our_adam = _Adam(ours, weight_decay=0.1)
    their_adam = torch.optim.Adam(theirs.parameters(), 0.01, weight_decay=0.1)
    for _ in range(5):
        our_adam.descend(ours(pixels, extras).sum(), 0.01)
        their_adam.zero_grad()
        theirs(pixels, extras).sum().backward()
        their_adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@contextlib.contextmanager
def _set_globally(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


TORCH_SETTINGS = {
    "float64": lambda: _set_globally(torch.set_default_dtype, torch.float64, torch.float32),
    "default device": lambda: _set_globally(torch.set_default_device, "meta", None),
    "deterministic": lambda: _set_globally(torch.use_deterministic_algorithms, True, False),
    "inference mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


@pytest.mark.parametrize("setting", TORCH_SETTINGS)
def test_a_scripts_torch_settings_change_no_weight_and_are_kept(setting, batch, truth, tmp_path):
    def train(name):
        recipe = hetdex_cnn.Recipe(max_epochs=1, folds=2)
        return hetdex_cnn.train(batch, truth[:100], tmp_path / name, arch="fibers", recipe=recipe, jobs=1)

    def settings():
        made = torch.ones(1, 1) @ torch.ones(1, 1)
        return made.dtype, made.device, made.is_inference(), torch.are_deterministic_algorithms_enabled()

    with TORCH_SETTINGS[setting]():
        before = settings()
        trained = train("under")
        assert settings() == before
    assert trained.sha256 == train("plain").sha256 and len(trained.networks) == 2


#: As on a node that allows no more processes. At its exit, it lists the libraries that it has loaded.
_WITHOUT_PROCESSES = """
import atexit, subprocess, sys

def refuse(*arguments, **options):
    raise BlockingIOError(11, "Resource temporarily unavailable")

subprocess._fork_exec = refuse
atexit.register(lambda: print(*sys.modules))
from hetdex_cnn.cli.main import main
main()
"""


def test_the_command_needs_neither_workers_nor_slow_imports(stored, truth, tmp_path):
    truth[:100].write(tmp_path / "labels.fits")
    words = ["train", stored / "cutouts.h5", "--labels", "labels.fits", "-o", "m", "--max-epochs", "1", "-j2"]
    line = [sys.executable, "-c", _WITHOUT_PROCESSES, *words]
    outcome = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert outcome.returncode == 0 and "cannot start" in outcome.stderr, outcome.stderr
    assert not {"sklearn", "torch._dynamo", "matplotlib"} & set(outcome.stdout.split())


def test_a_full_disk_ends_in_a_message_and_leaves_no_model(batch, truth, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        _set_globally(
            lambda limit: resource.setrlimit(resource.RLIMIT_FSIZE, limit), (30_000, usual[1]), usual
        ),
        pytest.raises(hetdex_cnn.OutputError, match="could not be written"),
    ):
        hetdex_cnn.train(batch, truth[:60], tmp_path / "m", max_epochs=1, jobs=2)
    assert "one core does the work" in caplog.text and not (tmp_path / "m").exists()


def test_a_device_that_cannot_train_is_refused(batch, truth, tmp_path):
    with pytest.raises(hetdex_cnn.ModelError, match="mps.* cannot be used here, but the CPU can"):
        hetdex_cnn.train(batch, truth, tmp_path / "m", device="mps")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t[t["label"] == 1], "one class only"),
        (lambda t: t[:7], "need at least"),
        (
            lambda t: vstack([t, Table({"detectid": t["detectid"][:1], "label": 1 - t["label"][:1]})]),
            "conflicting",
        ),
        (lambda t: {"detectid": t["detectid"] + 10**6, "label": t["label"]}, "None of the"),
        (lambda t: {"detectid": t["detectid"], "label": t["label"] * 2}, "expected 0 or 1"),
        (lambda t: t["detectid", "sn"], "no column label"),
    ],
)
def test_bad_labels_are_named(batch, truth, tmp_path, spoil, message):
    with pytest.raises(hetdex_cnn.InputError, match=message):
        hetdex_cnn.train(batch, spoil(truth[:100]), tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_table_6_is_scikit_learns_on_the_rows_not_trained_on(model, batch, truth):
    found, split = hetdex_cnn.evaluate(batch, truth, model=model), np.load(model.folder / "split.npz")
    fresh = ~np.isin(batch.detectid, split["detectid"][split["fold"] > 0])
    assert found["left_out"] == 720 and found["training_rows_known"]
    scores = hetdex_cnn.score_cutouts(batch, model)
    for name, rows in {"high": batch.sn > 5.5, "low": batch.sn <= 5.5, "combined": batch.sn > 0}.items():
        real, score, row = truth["label"][fresh & rows], scores[fresh & rows], found[name]
        for key in ("f1", "precision", "recall", "accuracy", "balanced_accuracy"):
            assert row[key] == pytest.approx(
                getattr(metrics, f"{key}_score")(real, score >= row["threshold"]), abs=2e-3
            )
        assert row["auc"] == pytest.approx(metrics.roc_auc_score(real, score), abs=1e-4)
        assert row["auprc"] == pytest.approx(metrics.average_precision_score(real, score), abs=1e-4)
        assert row["f1"] >= max(
            metrics.f1_score(real, score >= cut) for cut in np.quantile(score, np.arange(10) / 10)
        )
