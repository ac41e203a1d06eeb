"""Metrics against scikit-learn, their errors against the scatter between samples, and `evaluate`."""

import html
import json

import numpy as np
import pytest
import toy_sky
from astropy.table import MaskedColumn, vstack
from helpers import write_checkpoints
from sklearn import metrics as oracle
from toy_repeats import toy_repeats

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
    said = run("evaluate", stored / "cutouts.h5", *words, "--threshold", 0.4, "-o", folder).err
    metrics, page = json.loads((folder / "metrics.json").read_text()), (folder / "report.html").read_text()
    baselines = ["S/N alone", "ELiXer", "random forest"]
    assert list(metrics["comparison"]) == ["synthetic-fibers", "<b>theirs", *baselines]
    assert not metrics["training_rows_known"] and "trained on are unknown" in page and "<b>theirs" not in page
    assert metrics["low"]["threshold"] == 0.4 and metrics["recovery"]["combined"]["recovered"] > 0.6
    assert page.count('src="data:image') == page.count("<img") == len(list(folder.glob("figures/*.pdf"))) > 8
    assert metrics["answer"].startswith("synthetic-fibers is better than <b>theirs on 400 simulated rows")
    assert metrics["answer"] in said and f'"answer">{metrics["answer"]}<' in html.unescape(page)
    recovered = [table["recovery"]["combined"]["recovered"] for table in metrics["models"].values()]
    assert recovered[0] != recovered[1]


def test_the_better_model_is_named_with_its_paired_error(batch, truth):
    rows, real, names = batch[:600], np.asarray(truth["label"][:600]), ["synthetic", "synthetic-fibers"]
    metrics = hetdex_cnn.evaluate(rows, truth["detectid", "label", "sn"][:600], model=names)
    worse, better = (hetdex_cnn.load_model(name).predict(rows)[0] for name in names)

    def gain(some):
        return oracle.roc_auc_score(real[some], better[some]) - oracle.roc_auc_score(real[some], worse[some])

    lead, error = metrics["lead"]["synthetic"]["combined"]
    assert lead == pytest.approx(gain(slice(None)))
    redrawn = [gain(some) for some in np.random.default_rng(0).integers(600, size=(200, 600))]
    assert error == pytest.approx(np.std(redrawn), rel=0.2)
    assert metrics["answer"].startswith("synthetic-fibers is better than synthetic")
    assert f"{lead:.3f} ± {error:.3f} (paired standard error)" in metrics["answer"]


def test_no_model_is_better_than_itself(batch, truth):
    metrics = hetdex_cnn.evaluate(
        batch[:100], truth["detectid", "label", "sn"][:100], model=["synthetic"] * 2
    )
    assert "do not tell synthetic (1) from synthetic (2)" in metrics["answer"]
    assert metrics["lead"]["synthetic (2)"]["combined"] == [0, 0]  # only a paired error vanishes


def test_repeats_tell_a_trained_model_from_an_untrained_one(stored, batch, tmp_path):
    models = [write_checkpoints(tmp_path / "untrained"), "synthetic"]
    metrics = hetdex_cnn.evaluate(batch[:800], toy_repeats(stored)[:800], model=models)
    assert metrics["answer"].startswith("synthetic is better than untrained on 800 simulated rows")
    half = metrics["purity"]["synthetic"][4]
    assert f"the best {half['kept']} of" in metrics["answer"] and f"{half['purity']:.1%}" in metrics["answer"]


@pytest.mark.parametrize(("threshold", "used"), [(None, 0.5), (0.3, 0.5), (0.7, 0.7)])
def test_a_table_that_was_cut_on_the_score_gives_only_a_precision(threshold, used, tmp_path):
    catalog = toy_sky.draw(1500)
    public, folder = catalog[catalog["p_cnn"] >= 0.5], None if threshold else tmp_path / "out"
    confirmed = public[public["label"] == 1]
    metrics = hetdex_cnn.evaluate(
        None, public, folder, scores=public, threshold=threshold, confirmed=confirmed
    )
    row = metrics["combined"]
    assert row["precision"] == pytest.approx(catalog["label"][catalog["p_cnn"] >= used].mean())
    assert {row[name] for name in ("recall", "f1", "accuracy", "balanced_accuracy", "auc", "auprc")} == {None}
    assert row["threshold"] == used and list(metrics["errors"]["combined"]) == ["precision"]
    assert metrics["recovery"]["combined"]["recovered"] is None and not metrics["comparison"]
    if folder:
        assert "Warning:</strong> none of the" in (folder / "report.html").read_text()
        assert not (folder / "figures/confusion.pdf").exists()


def test_a_catalogs_own_cut_is_seen_with_pixels_and_a_weak_model_is_no_cut(batch, truth):
    table = truth["detectid", "label", "sn"][:200]
    table["p_cnn"] = np.linspace(0.5, 0.99, 200)
    assert hetdex_cnn.evaluate(batch[:200], table, catalog=table)["combined"]["recall"] is None
    table["p_cnn"] = np.linspace(0.4, 0.6, 200)
    assert hetdex_cnn.evaluate(None, table, scores=table)["combined"]["recall"] is not None
