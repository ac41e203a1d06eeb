"""The paper's Table 6. A metric that a subset does not define is None, with the reason beside it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.survey.constants import regimes

METRICS = ("threshold", "f1", "precision", "recall", "accuracy", "balanced_accuracy", "auc", "auprc")
#: The low-S/N recall in the paper's Table 6, at which models are compared.
PAPER_RECALL = 0.844

Metrics = dict[str, Any]


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def confusion(real: Array, score: Array, threshold: float) -> dict[str, Array]:
    """The masks of TP, FP, FN and TN. A score at the threshold passes."""
    passed = score >= np.float32(threshold)
    return {"TP": passed & real, "FP": passed & ~real, "FN": ~passed & real, "TN": ~passed & ~real}


def _at_threshold(real: Array, score: Array, threshold: float) -> Metrics:
    tp, fp, fn, tn = (int(mask.sum()) for mask in confusion(real, score, threshold).values())
    return {
        "threshold": threshold,
        "f1": ratio(2 * tp, 2 * tp + fp + fn) if tp + fn else None,
        "precision": ratio(tp, tp + fp),
        "recall": ratio(tp, tp + fn),
        "accuracy": ratio(tp + tn, len(real)),
        "balanced_accuracy": (tp / (tp + fn) + tn / (tn + fp)) / 2 if tp + fn and tn + fp else None,
    }


def measure(real: Array, score: Array, threshold: float | None = None) -> Metrics:
    """One row of Table 6, at ``threshold`` or else at the one with the best F1."""
    from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

    n, n_real = len(real), int(real.sum())
    out: Metrics = {**dict.fromkeys(METRICS), "n": n, "n_real": n_real}
    if 0 < n_real < n:
        out |= {
            "auc": float(roc_auc_score(real, score)),
            "auprc": float(average_precision_score(real, score)),
        }
        if threshold is None:
            precision, recall, cuts = precision_recall_curve(real, score)
            threshold = float(cuts[np.argmax((precision * recall / (precision + recall + 1e-30))[:-1])])
    if threshold is not None:
        out |= _at_threshold(real, score, threshold)
    out["precision_at_0.5"] = _at_threshold(real, score, 0.5)["precision"]
    out["naive_accuracy"] = ratio(max(n_real, n - n_real), n)
    if undefined := [name for name in METRICS if out[name] is None]:
        cause = (
            "no rows" if n == 0 else "one class only" if n_real in (0, n) else "no row passes the threshold"
        )
        out["undefined"] = f"{', '.join(undefined)}: {cause}"
    return out


def table6(real: Array, score: Array, sn: Array, threshold: float | None = None) -> dict[str, Metrics]:
    return {name: measure(real[rows], score[rows], threshold) for name, rows in regimes(sn).items()}


def spread(values: Sequence[float | None]) -> list[float] | None:
    """The 2.5th, 50th and 97.5th percentiles of the values that are defined."""
    known = [value for value in values if value is not None]
    return np.percentile(known, [2.5, 50, 97.5]).tolist() if known else None


def intervals(tables: Sequence[dict[str, Metrics]]) -> dict[str, Metrics]:
    """The `spread` of each metric over seeds."""
    return {
        regime: {name: spread([t[regime][name] for t in tables]) for name in METRICS} for regime in tables[0]
    }


def passes_at_recall(real: Array, score: Array, recall: float = PAPER_RECALL) -> Array:
    """The rows that pass the highest threshold at which ``recall`` is reached."""
    return score >= np.quantile(score[real], 1 - recall, method="lower")


def recovery(score: Array, sn: Array, thresholds: dict[str, float | None]) -> dict[str, Metrics]:
    """For a sample that is all real: the share of each regime that reaches its threshold."""
    out = {}
    for name, rows in regimes(sn).items():
        cut, n = thresholds[name], int(rows.sum())
        found = None if cut is None else ratio(int(np.sum(score[rows] >= np.float32(cut))), n)
        out[name] = {"n": n, "threshold": cut, "recovered": found}
    return out
