"""The paper's Table 6. A metric that a subset does not define is None, with the reason beside it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.survey.constants import regimes

METRICS = ("threshold", "f1", "precision", "recall", "accuracy", "balanced_accuracy", "auc", "auprc")
#: The low-S/N recall in the paper's Table 6, at which models are compared.
PAPER_RECALL = 0.844

#: No rate is shown that rests on fewer rows than this.
FEWEST_FOR_A_RATE = 20

Metrics = dict[str, Any]


def ratio(part: float, whole: float) -> float | None:
    """``part / whole``, or None where there is no whole."""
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


class Ranking(NamedTuple):
    """Each distinct score, falling, with the counts of real and of false rows that reach it."""

    threshold: Array
    real: Array
    false: Array

    @property
    def precision(self) -> Array:
        return self.real / (self.real + self.false)

    @property
    def recall(self) -> Array:
        return self.real / self.real[-1]

    @property
    def false_rate(self) -> Array:
        return self.false / self.false[-1]


def ranking(real: Array, score: Array) -> Ranking:
    """What every threshold would pass. There must be a row."""
    order = np.argsort(-score)
    ranked = score[order]
    last = np.flatnonzero(np.r_[ranked[1:] != ranked[:-1], True])
    hits = np.cumsum(real[order], dtype=float)[last]
    return Ranking(ranked[last], hits, last + 1 - hits)


def _placements(real: Array, score: Array) -> tuple[Array, Array]:
    """The share of the false rows that each real row beats, and of the real rows that beat each false one."""

    def below(values: Array, others: Array) -> Array:
        ranked = np.sort(others)
        return (ranked.searchsorted(values, "left") + ranked.searchsorted(values, "right")) / 2 / len(ranked)

    return below(score[real], score[~real]), 1 - below(score[~real], score[real])


def auc_error(real: Array, score: Array, baseline: Array | None = None) -> float | None:
    """The standard error of the AUC (DeLong et al. 1988); None unless each class has two rows.

    With the ``baseline`` scores of the same rows, that of the difference between the two AUCs.
    """
    if min(real.sum(), (~real).sum()) < 2:
        return None
    own = _placements(real, score)
    other = (0, 0) if baseline is None else _placements(real, baseline)
    return float(np.sqrt(sum(np.var(a - b, ddof=1) / len(a) for a, b in zip(own, other, strict=True))))


def measure(real: Array, score: Array, threshold: float | None = None) -> Metrics:
    """One row of Table 6, at ``threshold`` or else at the one with the best F1."""
    n, n_real = len(real), int(real.sum())
    row: Metrics = {**dict.fromkeys(METRICS), "n": n, "n_real": n_real}
    if 0 < n_real < n:
        ranks = ranking(real, score)
        recall = np.r_[0, ranks.recall]
        row["auc"] = float(np.diff(ranks.false_rate, prepend=0) @ (recall[1:] + recall[:-1]) / 2)
        row["auprc"] = float(np.diff(recall) @ ranks.precision)
        if threshold is None:
            f1 = 2 * ranks.real / (ranks.real + ranks.false + n_real)
            threshold = float(ranks.threshold[f1 == f1.max()][-1])
    if threshold is not None:
        row |= _at_threshold(real, score, threshold)
    row["n_passing"] = 0 if threshold is None else int(np.sum(score >= np.float32(threshold)))
    row["n_at_0.5"] = int(np.sum(score >= 0.5))
    row["precision_at_0.5"] = _at_threshold(real, score, 0.5)["precision"]
    row["naive_accuracy"] = ratio(max(n_real, n - n_real), n)
    if undefined := [name for name in METRICS if row[name] is None]:
        cause = (
            "no rows" if n == 0 else "one class only" if n_real in (0, n) else "no row passes the threshold"
        )
        row["undefined"] = f"{', '.join(undefined)}: {cause}"
    return row


def table6(real: Array, score: Array, sn: Array, threshold: float | None = None) -> dict[str, Metrics]:
    """The metrics of the paper's Table 6, for each regime of S/N."""
    return {name: measure(real[rows], score[rows], threshold) for name, rows in regimes(sn).items()}


def sampling_intervals(real: Array, score: Array, threshold: float | None) -> dict[str, list[float]]:
    """The 95% interval of each metric that `measure` defines, from the finite number of rows.

    Those at the threshold come from the posterior of the four outcomes' shares under Jeffreys' prior, the
    AUC's from DeLong's error, and the AUPRC's from the binomial rule of Boyd et al. (2013).
    """
    values, intervals = measure(real, score, threshold), {}
    if threshold is not None:
        counts = np.array([mask.sum() for mask in confusion(real, score, threshold).values()])
        tp, fp, fn, tn = np.random.default_rng(0).dirichlet(counts + 0.5, 4000).T
        draws = {
            "f1": 2 * tp / (2 * tp + fp + fn),
            "precision": tp / (tp + fp),
            "recall": tp / (tp + fn),
            "accuracy": tp + tn,
            "balanced_accuracy": (tp / (tp + fn) + tn / (tn + fp)) / 2,
        }
        for name, drawn in draws.items():
            if values[name] is not None:
                low, high = np.percentile(drawn, [2.5, 97.5]).tolist()
                intervals[name] = [min(low, values[name]), max(high, values[name])]
    if (error := auc_error(real, score)) is not None:
        intervals["auc"] = interval_of_share(values["auc"], error)
        auprc = values["auprc"]
        intervals["auprc"] = interval_of_share(auprc, np.sqrt(max(auprc * (1 - auprc), 0) / real.sum()))
    return intervals


def wilson_interval(share: Any, rows: Any) -> tuple[Any, Any]:
    """The 95% interval of a share that was counted among some rows; for numbers or arrays."""
    pull = 1.96**2 / rows
    half = np.sqrt(pull * np.maximum(share * (1 - share), 0) + pull**2 / 4)
    return (share + pull / 2 - half) / (1 + pull), (share + pull / 2 + half) / (1 + pull)


def interval_of_share(share: float, error: float) -> list[float]:
    """The 95% interval of a number between 0 and 1 with this standard error. It is even in log odds."""
    if not 1e-6 < share < 1 - 1e-6:
        return [max(0.0, float(share - 1.96 * error)), min(1.0, float(share + 1.96 * error))]
    factor = np.exp(min(1.96 * error / (share * (1 - share)), 50))
    return [float(share / (share + (1 - share) * change)) for change in (factor, 1 / factor)]


def reliability(probability: Array, label: Array, bins: int = 10) -> tuple[Array, Array, Array, float]:
    """For each bin that has rows: mean probability, mean label and count; and the calibration error."""
    group = np.minimum(probability * bins, bins - 1).astype(int)
    count, expected, observed = (np.bincount(group, values, bins) for values in (None, probability, label))
    used, error = count > 0, float(np.abs(expected - observed).sum() / len(label))
    return expected[used] / count[used], observed[used] / count[used], count[used], error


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
    table = {}
    for name, rows in regimes(sn).items():
        cut, n = thresholds[name], int(rows.sum())
        recovered = None if cut is None else ratio(int(np.sum(score[rows] >= np.float32(cut))), n)
        interval = None if recovered is None else [float(end) for end in wilson_interval(recovered, n)]
        table[name] = {"n": n, "threshold": cut, "recovered": recovered, "interval": interval}
    return table
