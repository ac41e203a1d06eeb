"""Several classifiers on the same rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.stats.metrics import PAPER_RECALL, auc_error, measure, passes_at_recall, spread
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.util.threads import in_threads

#: What the detection pipeline measures of a line, and a random forest may use.
FOREST_COLUMNS = (
    "sn",
    "chi2",
    "chi2fib",
    "wave",
    "flux",
    "flux_noise_1sigma",
    "linewidth",
    "continuum",
    "apcor",
    "weight",
)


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
