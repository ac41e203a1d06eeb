"""A tuned model beside the one that it started from, on the same test rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.folder import trained_on
from hetdex_cnn.stats.metrics import auc_error, measure
from hetdex_cnn.summary import Note
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.training.sample import Sample

#: A change counts once it exceeds so many of its errors.
_ERRORS = 2
#: With fewer test rows of a class, the error of an AUC is itself too uncertain to quote.
_FEWEST = 5


def _one_regime(real: Array, start: Array, tuned: Array) -> dict[str, Any]:
    """``start``, ``tuned`` and ``change`` are each an AUC and its error; None if there are too few rows."""
    row: dict[str, Any] = {"n": len(real), "start": None, "tuned": None, "change": None}
    if min(real.sum(), (~real).sum()) >= _FEWEST:
        row["start"] = [measure(real, start)["auc"], auc_error(real, start)]
        row["tuned"] = [measure(real, tuned)["auc"], auc_error(real, tuned)]
        row["change"] = [row["tuned"][0] - row["start"][0], auc_error(real, tuned, baseline=start)]
    return row


def _verdict(overall: Mapping[str, Any], start_name: str) -> Note:
    """In a sentence, what the tuning did. Any loss is a warning."""
    if overall["change"] is None:
        return Note.warning(
            f"the tuned model cannot be compared with {start_name}: that needs {_FEWEST} test rows of each "
            f"class, and there are {overall['n']} in all"
        )
    change, error = overall["change"]
    figures = f"its AUC on {overall['n']:,} test rows changed by {change:+.3f} +/- {error:.3f}"
    if change < -_ERRORS * error:
        return Note.warning(f"the tuned model is worse than {start_name}: {figures}")
    if change < 0:
        return Note.warning(
            f"the tuned model is worse than {start_name}, though within the errors: {figures}"
        )
    if change <= _ERRORS * error:
        return Note(f"the tuned model is no better than {start_name}, within the errors: {figures}")
    return Note(f"the tuned model is better than {start_name}: {figures}")


def compare_with_start(start: Model, test: Sample, tuned_score: Array, jobs: int | None) -> dict[str, Any]:
    """The ``tuning`` of ``model.json``: both models' ``auc`` in each regime of S/N, and ``notes`` on it."""
    start_score = start.predict(test.cutouts, jobs)[0]
    real = test.label == 1
    auc = {
        name: _one_regime(real[rows], start_score[rows], tuned_score[rows])
        for name, rows in regimes(test.sn).items()
    }
    notes = [_verdict(auc["combined"], start.name)]
    if trained_on(start, test.cutouts) is None:
        notes.append(
            Note(f"the rows that {start.name} trained on are unknown; any in the test set flatter both")
        )
    if np.isin(test.labels.picked_by[test.index], ("doubtful", "range")).any():
        notes.append(
            Note(
                "test rows that were picked by their score overstate a gain, and can hide a loss on the "
                "others: compare the models on a random sample too, with `evaluate`"
            )
        )
    return {"auc": auc, "notes": notes}
