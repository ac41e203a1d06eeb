"""What repeats can say of scores, though they label no single row: a loss, and purity by the rows kept."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hetdex_cnn.calibration.labelled import Sample, Scored
from hetdex_cnn.calibration.probability import fit_repeats, labelled_calibration
from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE, Expectations
from hetdex_cnn.calibration.repeats import floor
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.labels.tables import REPEAT_SN
from hetdex_cnn.survey.constants import regimes

#: The shares of the rows whose purity is given.
_KEPT = np.arange(1, 11) / 10
#: With fewer visit groups, the error of a loss is itself too uncertain to quote.
_FEWEST_GROUPS = 5


def _row_losses(score: Array, evidence: Array) -> Array:
    """Each row's loss, after the shift and stretch of the score's log odds that suit these rows best.

    Otherwise a model would beat its equal just by knowing what share of this catalog is real.
    """
    from scipy.optimize import minimize
    from scipy.special import expit, logit

    log_odds = logit(np.clip(score.astype(float), 1e-7, 1 - 1e-7))

    def losses(line: Array) -> Array:
        real = expit(line[0] + line[1] * log_odds)
        return -np.log(real * evidence + (1 - real) * (1 - evidence) + 1e-12)

    return losses(minimize(lambda line: losses(line).sum(), [0, 0], bounds=[(-10, 10), (0, None)]).x)


def _mean_and_error(values: Array, member_of: Array) -> list[float]:
    """The rows of one group may err together. ``member_of`` numbers the groups from 0."""
    sums = np.bincount(member_of, values - values.mean())
    return [float(values.mean()), float(np.sqrt(sums.var(ddof=1) * len(sums)) / len(values))]


def compare_losses(scores: Mapping[str, Array], evidence: Array, test: Sample) -> dict[str, dict[str, Any]]:
    """For each regime of S/N, the losses of two named scores, and the ``change`` from first to second.

    Each is a mean and its standard error, or None if there are too few rows.
    """
    losses = {name: _row_losses(score, evidence) for name, score in scores.items()}
    first, second = losses.values()
    losses["change"] = second - first
    table = {}
    for regime, rows in regimes(test.sn).items():
        groups, member_of = np.unique(test.visit_group[rows], return_inverse=True)
        enough = len(groups) >= _FEWEST_GROUPS and rows.sum() >= FEWEST_FOR_A_RATE
        table[regime] = {"n": int(rows.sum())} | {
            name: _mean_and_error(values[rows], member_of) if enough else None
            for name, values in losses.items()
        }
    return table


def loss_leads(scored: Scored) -> dict[str, Any]:
    """The ``best`` model by its loss, and its ``lead`` over each other one in each regime of S/N.

    A lead is a difference and its paired standard error, or None if there are too few rows.
    """
    assert scored.cutouts is not None  # several models are compared only on pixels
    test = Sample(scored.cutouts, scored.labels, scored.index[scored.held_out], scored.held_out_columns, {})
    scores, counted = {name: seeds[0] for name, seeds in scored.scores.items()}, regimes(test.sn)["combined"]
    evidence = fit_repeats(test.labels, test.index, test.columns).evidence  # of no score, so it favours none
    best = min(scores, key=lambda name: _row_losses(scores[name], evidence)[counted].sum())
    lead = {}
    for other in [name for name in scores if name != best]:
        table = compare_losses({"best": scores[best], "other": scores[other]}, evidence, test)
        lead[other] = {regime: row["change"] for regime, row in table.items()}
    return {"best": best, "lead": lead}


def purity_by_model(scored: Scored) -> dict[str, list[dict[str, Any]]]:
    """For each model's first seed, the purity and its floor at thresholds that keep ever more rows.

    The purity is what a calibration of that model on these rows expects.
    """
    labels, index, columns = scored.labels, scored.index[scored.held_out], scored.held_out_columns
    repeat_sn, every_row = labels.column(REPEAT_SN)[index], np.arange(len(index))
    purity: dict[str, list[dict[str, Any]]] = {name: [] for name in scored.scores}
    for name, (score, *_) in scored.scores.items():
        calibration = labelled_calibration(score, labels, index, columns, scored.made_by)
        probabilities = calibration.probabilities(score, columns)
        for threshold in np.unique(np.quantile(score, 1 - _KEPT, method="higher"))[::-1]:
            kept = score >= threshold
            expected = Expectations(probabilities, kept, columns.get("shotid")).of(every_row)
            least, error = floor(repeat_sn[kept])
            cut = {"kept": int(kept.sum()), "threshold": float(threshold)}
            cut |= {key: expected[key] for key in ("purity", "purity_interval")}
            purity[name].append(cut | {"floor": least, "floor_error": error})
    return purity
