"""Several classifiers on the same rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.stats.metrics import measure, passes_at_recall, spread
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.util.workers import allowed_cores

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


def forest_features(columns: Mapping[str, Array]) -> Array:
    return np.column_stack([columns[name] for name in FOREST_COLUMNS if name in columns]).clip(-1e30, 1e30)


def forest(seed: int = 0, jobs: int | None = None) -> Any:
    from sklearn.ensemble import RandomForestClassifier

    return RandomForestClassifier(200, min_samples_leaf=5, random_state=seed, n_jobs=allowed_cores(jobs))


def compare(real: Array, sn: Array, scores: Sequence[Array], family: Array | None = None) -> dict[str, Any]:
    """One classifier's figures, each as its `spread` over the seeds whose ``scores`` are given.

    ``false_rate`` is the share of the false low-S/N rows that pass at the paper's recall; ``families``
    splits it by the kind of false candidate.
    """
    masks = regimes(sn)
    out: dict[str, Any] = {"seeds": len(scores), "false_rate": None, "precision": None, "families": {}}
    out["auc"] = {
        name: spread([measure(real[rows], s[rows])["auc"] for s in scores]) for name, rows in masks.items()
    }
    low = masks["low"]
    real = real[low]
    if real.any() and not real.all():
        passed = [passes_at_recall(real, score[low]) for score in scores]
        out["false_rate"] = spread([p[~real].mean() for p in passed])
        out["precision"] = spread([real[p].mean() for p in passed])
        for name in [] if family is None else np.unique(family[low][~real]):
            rows = ~real & (np.asarray(family)[low] == name)
            out["families"][name.decode()] = {
                "rows": int(rows.sum()),
                "false_rate": spread([p[rows].mean() for p in passed]),
            }
    return out
