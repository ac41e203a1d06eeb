"""Whether a catalog is a mixture of a calibration's classes.

The calibration's sample is weighted until it has the catalog's given measurements and fitted shares. If
the catalog is such a mixture, the two then agree in everything else, such as the spread of their scores.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.stats.curves import Baseline, Curve, log_odds
from hetdex_cnn.stats.estimate import MOST_MISFIT
from hetdex_cnn.stats.logistic import reference_chance

_BINS = 8
#: Where the sample has almost none of a class, its few rows must not stand for any number.
_MOST_EXCESS = 50
#: The 99.9th percentile of chi-square for the 7 degrees of freedom of those bins.
_CHANCE_LIMIT = 24.3
#: A catalog has been cut if it stops short of this share of the rows expected, and of this many.
_LEAST_CUT_SHARE, _LEAST_CUT_ROWS = 0.01, 12


class Comparison(NamedTuple):
    """A catalog's values of one variable, against those expected."""

    #: The share of the rows that lie in the wrong bin, less chance's part; 0 if chance explains it all.
    misfit: float
    #: The share of the rows that is expected beyond the catalog's range; 0 if chance explains it.
    cut_away: float
    #: The share that chance usually puts in the wrong bin.
    by_chance: float = 0.0

    @property
    def is_far_off(self) -> bool:
        """Whether the misfit is over the limit, by more than its own noise."""
        return self.misfit > MOST_MISFIT + self.by_chance


def matching_weights(curve: Curve, baseline: Baseline, shift: Array, matrix: Array) -> Array:
    """Weights, of sum 1, that make the sample like the catalog whose rows have this `Design.matrix`.

    They are a regression estimator's, as in survey sampling, so a few may be negative.
    """
    catalog, sample = (rows.take(baseline.columns, axis=1) for rows in (matrix, curve.matrix))
    before, moved = log_odds(baseline.coefficients, catalog), log_odds(shift, catalog)
    # How much more common each class is in the catalog than in the sample, at each of the catalog's rows.
    excess = np.exp(np.vstack([np.zeros(len(catalog)), moved]).clip(max=20))
    excess *= reference_chance(before + moved) / reference_chance(before)
    excess = np.minimum(excess, _MOST_EXCESS)
    gram = sample.T @ sample + np.diag(curve.design.prior.width[baseline.columns] ** -2.0)
    by_class = log_odds(np.linalg.solve(gram, (excess.astype(np.float32) @ catalog).T).T, sample)
    weights = np.sum(by_class * np.vstack([1 - curve.chance.sum(axis=0), curve.chance]), axis=0, dtype=float)
    return weights / weights.sum()


def compare(catalog: Array, sample: Array, weights: Array) -> Comparison:
    """Set one variable's values in the catalog against those in the weighted sample."""
    n = len(catalog)
    edges = np.unique(np.quantile(catalog, np.arange(1, _BINS) / _BINS))
    observed = np.bincount(np.searchsorted(edges, catalog), minlength=_BINS) / n
    bins = np.searchsorted(edges, sample)
    expected, squares = (np.bincount(bins, w, _BINS) for w in (weights, weights**2))
    typical = (observed + np.maximum(expected, 0)) / 2
    variance = typical / n + np.maximum(squares, typical * squares.sum()) + 1e-12

    cut_away = 0.0
    for beyond in (weights[sample < catalog.min()], weights[sample > catalog.max()]):
        least = max(_LEAST_CUT_SHARE, _LEAST_CUT_ROWS / n) + 3 * np.linalg.norm(beyond)
        if beyond.sum() > least:
            cut_away += float(beyond.sum())
    if np.sum((observed - expected) ** 2 / variance) < _CHANCE_LIMIT:
        return Comparison(0.0, cut_away)
    misplaced, by_chance = np.abs(observed - expected).sum() / 2, np.sqrt(variance * 2 / np.pi).sum() / 2
    return Comparison(float(max(misplaced - by_chance, 0)), cut_away, float(by_chance))
