"""The paper's Table 6, and several classifiers on the same rows. An undefined metric is None."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.calibration.labelled import FOREST_COLUMNS
from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE, interval_of_share
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import wilson_interval
from hetdex_cnn.core.threads import in_threads
from hetdex_cnn.survey.constants import regimes

METRICS = ("threshold", "f1", "precision", "recall", "accuracy", "balanced_accuracy", "auc", "auprc")
#: The low-S/N recall in the paper's Table 6, at which models are compared.
PAPER_RECALL = 0.844
#: A difference counts once it exceeds so many of its errors.
ERRORS_TO_COUNT = 2
#: A score below the first rejects a row, and one above the second is sure of it.
_REJECTING, _SURE = 0.2, 0.9
_FEWEST_TO_SEE_A_CUT = 30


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


def cut_at(score: Array) -> float | None:
    """The score, to two decimals, at which these rows seem to have been cut; None if they seem whole.

    No table records such a cut. But a model that is sure of some rows also rejects some, unless they
    have been taken away. A weak model has neither kind of score.
    """
    if len(score) < _FEWEST_TO_SEE_A_CUT or score.min() < _REJECTING or score.max() < _SURE:
        return None
    return float(np.floor(100 * float(score.min()) + 1e-4) / 100)


def above_a_cut(row: Metrics, cut: float) -> Metrics:
    """A row of Table 6, less all that depends on the rows below the ``cut``."""
    row = row | dict.fromkeys(name for name in METRICS if name not in ("threshold", "precision"))
    if cut > 0.5:
        row["precision_at_0.5"] = None
    row["undefined"] = f"{', '.join(name for name in METRICS if row[name] is None)}: cut on the score"
    return row


def auc_leads(real: Array, scores: Mapping[str, Array], sn: Array) -> dict[str, Any]:
    """The ``best`` of the named scores by AUC, and its ``lead`` over each other one in each regime of S/N.

    A lead is a difference and its paired standard error, or None if a class has too few rows.
    """

    def auc(name: str, rows: Array) -> float:
        return measure(real[rows], scores[name][rows])["auc"] or 0

    def lead(other: str, rows: Array) -> list[Any] | None:
        if min(real[rows].sum(), (~real[rows]).sum()) < FEWEST_FOR_A_RATE:
            return None
        error = auc_error(real[rows], scores[best][rows], scores[other][rows])
        return [auc(best, rows) - auc(other, rows), error]

    masks = regimes(sn)
    best = max(scores, key=lambda name: auc(name, masks["combined"]))
    others = [name for name in scores if name != best]
    return {
        "best": best,
        "lead": {other: {regime: lead(other, rows) for regime, rows in masks.items()} for other in others},
    }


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


#: The forest's trees, and how many of them one thread grows at a time.
_TREES, _GROVE = 200, 25


def forest_features(columns: Mapping[str, Array]) -> Array:
    return np.column_stack([columns[name] for name in FOREST_COLUMNS if name in columns]).clip(-1e30, 1e30)


def forest_scores(
    features: Array, real: Array, asked: Array, seed: int = 0, jobs: int | None = None
) -> Array:
    """The scores that a random forest, fitted to some rows, gives to the features ``asked``."""
    from sklearn.ensemble import RandomForestClassifier

    def grove(trees: slice) -> Array:
        some = RandomForestClassifier(_GROVE, min_samples_leaf=5, random_state=seed * _TREES + trees.start)
        return some.fit(features, real).predict_proba(asked)[:, 1]

    return np.mean(in_threads(grove, _TREES, _GROVE, jobs), axis=0)


def baselines(columns: Mapping[str, Array], real: Array, test: Array, jobs: int | None) -> dict[str, Array]:
    """Scores (1, test rows) that need no pixels: S/N, ELiXer's confidence, and a random forest's.

    The forest learns from the other rows, as the models did; or, if those are too few, fold by fold.
    """
    names = {"S/N alone": "sn", "ELiXer": "plya_classification"}
    scores = {name: np.nan_to_num(columns[key][test]) for name, key in names.items() if key in columns}
    features = forest_features(columns)
    if features.shape[1] > 2 and min(real.sum(), (~real).sum()) >= 10:
        from sklearn.model_selection import StratifiedKFold

        if min(real[~test].sum(), (~real[~test]).sum()) >= 10 and (~test).sum() >= test.sum():
            chance = forest_scores(features[~test], real[~test], features[test], jobs=jobs)
        else:
            chance = np.empty(len(real))
            for seen, asked in StratifiedKFold(3).split(features, real):
                chance[asked] = forest_scores(features[seen], real[seen], features[asked], jobs=jobs)
            chance = chance[test]
        scores["random forest"] = chance
    return {name: score[None] for name, score in scores.items()}


def compare(real: Array, sn: Array, scores: Sequence[Array], family: Array | None = None) -> dict[str, Any]:
    """One classifier's figures, each as its `spread` over the seeds whose ``scores`` are given.

    ``false_rate`` is the share of the false low-S/N rows that pass at the paper's recall; ``families``
    splits it by the kind of false candidate. ``errors`` holds standard errors from the finite number of
    rows, for the first seed.
    """
    masks = regimes(sn)
    low = masks["low"]
    figures: dict[str, Any] = {
        "seeds": len(scores),
        "false_rate": None,
        "precision": None,
        "families": {},
        "auc": {
            name: spread([measure(real[rows], s[rows])["auc"] for s in scores])
            for name, rows in masks.items()
        },
        "errors": {"auc": {name: auc_error(real[rows], scores[0][rows]) for name, rows in masks.items()}},
    }
    real = real[low]
    if real.all() or not real.any():
        return figures
    passed = [passes_at_recall(real, score[low]) for score in scores]
    figures["false_rate"] = spread([rows[~real].mean() for rows in passed])
    figures["precision"] = spread([real[rows].mean() for rows in passed])
    figures["errors"] |= _errors_at_recall(real, scores[0][low])
    for name in [] if family is None else np.unique(family[low][~real]):
        members = ~real & (np.asarray(family)[low] == name)
        rate = spread([rows[members].mean() for rows in passed])
        figures["families"][name.decode()] = {"rows": int(members.sum()), "false_rate": rate}
    return figures


def _errors_at_recall(real: Array, score: Array) -> dict[str, float]:
    """Standard errors of the false rate and the precision, with that of the threshold included."""
    rng, n_real, false = np.random.default_rng(0), int(real.sum()), np.sort(score[~real])
    kept = round(PAPER_RECALL * n_real)
    thresholds = np.quantile(score[real], rng.beta(n_real - kept + 1, max(kept, 1), 1000))
    passing = rng.binomial(len(false), 1 - false.searchsorted(thresholds) / len(false))
    return {
        "false_rate": float(passing.std() / len(false)),
        "precision": float(np.std(kept / (kept + passing))),
    }
