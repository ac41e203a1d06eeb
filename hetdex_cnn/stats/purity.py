"""The threshold that meets a purity goal, and what to expect of the catalog that it selects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError, ModelError
from hetdex_cnn.stats.calibration import LOGITS, REGIMES, Classes, histogram, probabilities, redshift_slices
from hetdex_cnn.stats.metrics import ratio, spread
from hetdex_cnn.survey.constants import regimes

#: The share of a regime that may lie at the wrong score, beyond what chance explains.
MOST_MISFIT = 0.05
#: A purity that fewer rows reach is not counted as reached.
FEWEST_SELECTED = 10
_DRAWS = 200


def _require_mixture(name: str, classes: Classes, catalog: Array, rng: np.random.Generator) -> None:
    fraction, by_chance = classes.fraction(catalog), []
    for _ in range(_DRAWS):
        drawn = classes.resampled(rng)
        shares = fraction * drawn.real / drawn.real.sum() + (1 - fraction) * drawn.false / drawn.false.sum()
        by_chance.append(classes.misfit(rng.multinomial(int(catalog.sum()), shares)))
    misfit, allowed = classes.misfit(catalog), MOST_MISFIT + np.quantile(by_chance, 0.99)
    if misfit > allowed:
        raise InputError(
            f"The {name}-S/N scores are not a mixture of the model's calibrated classes ({misfit:.0%} lie "
            f"elsewhere; {allowed:.0%} may), so no purity can be promised. Was the catalog cut on the score "
            "already? Calibrate on data like these, or give --threshold."
        )


def _threshold(score: Array, probability: Array, goal: float) -> float:
    order = np.argsort(-score)
    ranked, count = score[order], np.arange(1, len(score) + 1)
    purity = np.cumsum(probability[order], dtype=float) / count
    cuts = np.r_[ranked[1:] < ranked[:-1], True] & (count >= min(FEWEST_SELECTED, len(score)))
    if not (purity[cuts] >= goal).any():
        best = np.floor(purity[cuts].max() * 1000) / 1000
        raise InputError(f"No threshold gives a purity of {goal:g} in this catalog. The most is {best:g}.")
    return float(ranked[np.flatnonzero(cuts & (purity >= goal))[-1]])


def _expect(
    calibration: Mapping[str, Classes],
    cells: Mapping[str, tuple[Array, Array]],
    rng: np.random.Generator | None,
) -> tuple[float | None, float | None]:
    """Purity and completeness, from each regime's histograms of all its rows and of the selected ones."""
    found = real = selected = 0.0
    for name, (everything, passing) in cells.items():
        classes = calibration[name]
        chance = classes.probability(expit(LOGITS), classes.fraction(everything, rng))
        hits, misses = (
            counts @ chance if rng is None else rng.binomial(counts.astype(int), chance).sum()
            for counts in (passing, everything - passing)
        )
        found, real, selected = found + hits, real + hits + misses, selected + passing.sum()
    return ratio(found, selected), ratio(found, real)


def _row(
    subset: str,
    calibration: Mapping[str, Classes],
    masks: Mapping[str, Array],
    score: Array,
    passes: Array,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """What to expect of the rows in ``masks``. It is undefined unless all their regimes are calibrated."""
    row: dict[str, Any] = {"subset": subset, "selected": sum(int(passes[at].sum()) for at in masks.values())}
    known = masks if masks.keys() <= calibration.keys() else {}
    cells = {r: (histogram(score[rows]), histogram(score[rows & passes])) for r, rows in known.items()}
    draws = [_expect({r: calibration[r].resampled(rng) for r in cells}, cells, rng) for _ in range(_DRAWS)]
    for i, key in enumerate(("purity", "completeness")):
        row[key] = _expect(calibration, cells, None)[i]
        row[f"{key}_interval"] = (spread([draw[i] for draw in draws]) or [])[::2]
    return row


def choose_threshold(
    calibration: Mapping[str, Classes], score: Array, sn: Array, z: Array, goal: float, others: Array
) -> dict[str, Any]:
    """The lowest threshold whose rows have an expected purity of ``goal``, and a table of expectations.

    ``others`` marks the rows that pass any further cuts, which are taken to say nothing of the class.
    The 95% intervals cover the calibration sample, the real fraction and the rows' own chance.
    """
    if not 0 < goal < 1:
        raise InputError(f"--purity must lie between 0 and 1, such as 0.9, not {goal}.")
    masks, rng = regimes(sn), np.random.default_rng(0)
    masks = {name: masks[name] & np.isfinite(score) for name in REGIMES}
    masks = {name: rows for name, rows in masks.items() if rows.any()}
    for name, rows in masks.items():
        if name not in calibration:
            raise ModelError(f"The model is not calibrated at {name} S/N, where {rows.sum():,} rows lie.")
        _require_mixture(name, calibration[name], histogram(score[rows]), rng)
    probability, fractions = probabilities(calibration, score, sn)
    eligible = np.isfinite(probability) & others
    if not eligible.any():
        raise InputError("No selected row has both a score and an S/N, so there is no purity to estimate.")
    threshold = _threshold(score[eligible], probability[eligible], goal)
    passes = eligible & (score >= np.float32(threshold))

    table = [_row("all", calibration, masks, score, passes, rng)]
    table += [_row(f"{r} S/N", calibration, {r: rows}, score, passes, rng) for r, rows in masks.items()]
    for name, inside in redshift_slices(z).items():
        sliced = {r: classes.slices[name] for r, classes in calibration.items() if name in classes.slices}
        present = {r: rows & inside for r, rows in masks.items() if (rows & inside).any()}
        table.append(_row(name, sliced, present, score, passes, rng))
    return {"goal": goal, "threshold": threshold, "real_fraction": fractions, "expected": table}
