"""Metrics against scikit-learn, their errors against the scatter between samples, and `evaluate`."""

import json

import numpy as np
import pytest
import toy_sky
from astropy.table import MaskedColumn, vstack
from helpers import write_checkpoints
from sklearn import metrics as oracle

import hetdex_cnn
from hetdex_cnn.training.metrics import auc_error, measure, sampling_intervals


def labelled_scores(rng, n=300):
    real = rng.random(n) < 0.4
    return real, (1 / (1 + np.exp(-rng.normal(real - 0.5)))).astype("f4")


@pytest.mark.parametrize("decimals", [1, 7])
def test_metrics_are_scikit_learns_with_and_without_ties(decimals):
    real, score = labelled_scores(np.random.default_rng(0))
    score = score.round(decimals)
    row = measure(real, score)
    passed = score >= np.float32(row["threshold"])
    precision, recall, _ = oracle.precision_recall_curve(real, score)
    expected = {
        "auc": oracle.roc_auc_score(real, score),
        "auprc": oracle.average_precision_score(real, score),
        "f1": np.max(2 * precision * recall / (precision + recall + 1e-30)),
        "precision": oracle.precision_score(real, passed),
        "recall": oracle.recall_score(real, passed),
        "balanced_accuracy": oracle.balanced_accuracy_score(real, passed),
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_intervals_hold_the_truth_and_errors_match_the_scatter():
    rng = np.random.default_rng(1)
    truth = measure(*labelled_scores(rng, 300_000), 0.5)
    samples = [labelled_scores(rng) for _ in range(200)]
    intervals = [sampling_intervals(real, score, 0.5) for real, score in samples]
    for name in intervals[0]:
        assert 0.88 <= np.mean([one[name][0] <= truth[name] <= one[name][1] for one in intervals]) < 1, name
    noisier = [score + rng.normal(0, 0.1, len(score)) for _, score in samples]
    gains = [
        measure(r, s)["auc"] - measure(r, other)["auc"]
        for (r, s), other in zip(samples, noisier, strict=True)
    ]
    errors = [auc_error(r, s, other) for (r, s), other in zip(samples, noisier, strict=True)]
    assert np.mean(errors) == pytest.approx(np.std(gains), rel=0.2)


def test_published_scores_are_held_against_a_follow_up(run, tmp_path):
    """A score of exactly 1 is the catalog's placeholder, and few of the follow-up's sources are bright."""
    catalog = toy_sky.draw(600)
    catalog["p_cnn"][:10] = 1
    followed = catalog[(catalog["sn"] <= 5.5) | (np.arange(600) < 25)]
    catalog["detectid", "sn", "p_cnn"].write(tmp_path / "public.fits")
    followed["detectid", "label"].write(tmp_path / "labels.csv")
    catalog[catalog["label"] == 1]["detectid",].write(tmp_path / "desi.csv")
    words = ["--scores", tmp_path / "public.fits", "--labels", tmp_path / "labels.csv", "--threshold", 0.5]
    said = run("evaluate", *words, "--confirmed", tmp_path / "desi.csv", "-o", tmp_path / "out").err
    assert "10 labelled rows have no score" in said

    metrics, scored = json.loads((tmp_path / "out/metrics.json").read_text()), followed[10:]
    assert metrics["combined"]["auc"] == pytest.approx(oracle.roc_auc_score(scored["label"], scored["p_cnn"]))
    confirmed = catalog[10:][catalog["label"][10:] == 1]
    assert metrics["recovery"]["combined"]["recovered"] == pytest.approx(np.mean(confirmed["p_cnn"] >= 0.5))
    page, (low, high) = (tmp_path / "out/report.html").read_text(), metrics["errors"]["low"]["recall"]
    assert (
        f"<td>recall</td><td>too few rows</td><td>{metrics['low']['recall']:.3f} ({low:.3f} to {high:.3f})"
        in page
    )


def test_scores_and_pixels_give_the_same_metrics(batch, truth):
    labels, scores = truth["detectid", "label", "sn"][:150], hetdex_cnn.score(batch[:150])
    finished = hetdex_cnn.evaluate(None, labels, scores=scores, model="synthetic")
    pixels = hetdex_cnn.evaluate(batch[:150], labels)
    assert finished["low"] == pixels["low"] and finished["model_sha256"] == pixels["model_sha256"]
    assert finished["calibration"] == pixels["calibration"] and finished["calibration_error"] < 0.2
    with pytest.raises(hetdex_cnn.InputError, match="need pixels"):
        hetdex_cnn.evaluate(None, labels, scores=scores, add="uncertainty")


def test_masked_unknown_and_repeated_labels_and_undefined_metrics(batch, truth, caplog):
    labels = truth[(truth["label"] == 1) | (truth["sn"] <= 5.5)][:100]
    labels["label"] = MaskedColumn(labels["label"], mask=np.arange(100) < 5)
    labels["detectid"][5] = 42
    metrics = hetdex_cnn.evaluate(batch, vstack([labels, labels[-2:]]))
    assert metrics["combined"]["n"] == 94 and "2 repeated rows" in caplog.text
    assert metrics["high"]["auc"] is None and "one class only" in metrics["high"]["undefined"]


def test_the_report_compares_models_and_says_what_is_unknown(run, stored, truth, tmp_path):
    theirs, folder = write_checkpoints(tmp_path / "<b>theirs"), tmp_path / "report"
    truth[:400].write(tmp_path / "labels.fits")
    words = ["--labels", tmp_path / "labels.fits", "--model", "synthetic-fibers", "--model", theirs]
    words += ["--catalog", stored / "source_catalog.fits", "--confirmed", stored / "confirmed.txt"]
    run("evaluate", stored / "cutouts.h5", *words, "--threshold", 0.4, "-o", folder)
    metrics, page = json.loads((folder / "metrics.json").read_text()), (folder / "report.html").read_text()
    baselines = ["S/N alone", "ELiXer", "random forest"]
    assert list(metrics["comparison"]) == ["synthetic-fibers", "<b>theirs", *baselines]
    assert not metrics["training_rows_known"] and "trained on are unknown" in page and "<b>theirs" not in page
    assert metrics["low"]["threshold"] == 0.4 and metrics["recovery"]["combined"]["recovered"] > 0.6
    assert page.count('src="data:image') == page.count("<img") == len(list(folder.glob("figures/*.pdf"))) > 8
