import json

import numpy as np
import pytest
from astropy.table import MaskedColumn, Table, vstack
from helpers import elixer_scores, write_checkpoints
from sklearn import metrics

import hetdex_cnn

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
    assert metrics.roc_auc_score(truth["label"][900:], scores) > 0.6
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
        best, rates = np.argmin(curves["validation_loss"]), curves["learning_rate"]
        assert len(rates) == best + 6 and rates[-1] == pytest.approx(rates[best] / 4, rel=1e-3)


def test_training_can_start_from_the_collaborations_weights(run, stored, batch, truth, tmp_path):
    start = write_checkpoints(tmp_path / "start")
    truth[:60].write(tmp_path / "labels.fits")
    options = ["--init", start, "--set", "learning_rate=1e-9", "--set", "dropout=0", "--max-epochs", 1]
    run("train", stored / "cutouts.h5", "--labels", tmp_path / "labels.fits", "-o", tmp_path / "m", *options)
    old, new = (hetdex_cnn.load_model(path).networks[2] for path in (start, tmp_path / "m"))
    np.testing.assert_allclose(new.block2[0].weight.detach(), old.block2[0].weight.detach(), atol=1e-6)
    assert new.block1[3].p == 0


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


def test_masked_unknown_and_repeated_labels_and_undefined_metrics(batch, truth, caplog):
    labels = truth[(truth["label"] == 1) | (truth["sn"] <= 5.5)][:100]
    labels["label"] = MaskedColumn(labels["label"], mask=np.arange(100) < 5)
    labels["detectid"][5] = 42
    found = hetdex_cnn.evaluate(batch, vstack([labels, labels[-2:]]))
    assert found["combined"]["n"] == 94 and "2 repeated rows agree" in caplog.text
    assert found["high"]["auc"] is None and "one class only" in found["high"]["undefined"]


def test_the_report_compares_models_and_says_what_is_unknown(run, stored, truth, tmp_path):
    theirs, out = write_checkpoints(tmp_path / "<b>theirs"), tmp_path / "report"
    truth[:400].write(tmp_path / "labels.fits")
    options = [
        "--catalog",
        stored / "source_catalog.fits",
        "--confirmed",
        stored / "confirmed.txt",
        "--threshold",
        0.4,
    ]
    models = ["--model", "synthetic-fibers", "--model", theirs]
    run("evaluate", stored / "cutouts.h5", "--labels", tmp_path / "labels.fits", "-o", out, *models, *options)
    found, page = json.loads((out / "metrics.json").read_text()), (out / "report.html").read_text()
    assert list(found["comparison"]) == [
        "synthetic-fibers",
        "<b>theirs",
        "S/N alone",
        "ELiXer",
        "random forest",
    ]
    assert not found["training_rows_known"] and "trained on are unknown" in page and "<b>theirs" not in page
    assert found["low"]["threshold"] == 0.4 and found["recovery"]["combined"]["recovered"] > 0.6
    assert page.count('src="data:image') == page.count("<img") == len(list(out.glob("figures/*.pdf"))) > 8
