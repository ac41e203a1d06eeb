"""The odds of each class in a calibration's sample: given everything, and given some measurements only.

The ratio of the two is what the score, and any other measurements, tell of a row. It carries over to any
catalog whose classes are like the sample's at the same given measurements, whatever their shares.

Coefficients are of the false classes' log odds against the real class: (false classes, columns). An
*error* is a matrix that turns standard normal numbers into a change of the flattened coefficients.
Errors that are correlated use the same numbers in their first columns.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.stats.design import Design, Points
from hetdex_cnn.stats.logistic import Prior, chances, fit_logistic, response, root

#: How far the baseline's narrow terms are expected to depart from the curve's, as a share of their size.
_CORRECTION = 0.25


@dataclass(frozen=True, eq=False)
class Curve:
    """The odds given the score and all the measurements, with the sample's rows and their chances."""

    design: Design
    coefficients: Array
    error: Array
    points: Points
    matrix: Array
    chance: Array


@dataclass(frozen=True)
class Baseline:
    """The odds given only the measurements behind some ``columns`` of the design."""

    columns: Array
    coefficients: Array
    error: Array


def log_odds(coefficients: Array, matrix: Array) -> Array:
    """The log odds of each class, for each row of a design matrix."""
    return coefficients.astype(np.float32) @ matrix.T


def fit_curve(score: Array, measured: Mapping[str, Array], membership: Array) -> Curve:
    """``membership`` is (classes, rows), with the real class first, and may be soft."""
    design = Design.for_sample(score, measured)
    points = design.place(score, measured)
    matrix = design.matrix(points)
    fit = fit_logistic(matrix, membership[1:], design.prior)
    chance = chances(log_odds(fit.coefficients, matrix))
    return Curve(design, fit.coefficients, root(fit.covariance), points, matrix, chance)


@functools.lru_cache(maxsize=2)
def fit_baseline(curve: Curve, given: tuple[str, ...]) -> Baseline:
    """The mean of the curve's chances at each value of the ``given`` measurements.

    Fitting it to those chances, not to the labels, keeps the two consistent and leaves the labels' noise out.
    """
    columns, prior = curve.design.columns_of(given), curve.design.prior
    matrix = curve.matrix.take(columns, axis=1)
    # The sky's features change how common a class is far more than how it scores. So the curve's narrow
    # terms are taken over, and only corrected, while the smooth ones are fitted anew.
    narrow = curve.design.is_narrow[columns]
    start = curve.coefficients[:, columns] * narrow
    offset = log_odds(start, matrix)
    correction = Prior(prior.group[columns], prior.width[columns] * np.where(narrow, _CORRECTION, 1))

    # Chances scatter less than labels do, so each is worth several. A first fit, to a part, tells how many.
    part = slice(None, None, len(matrix) // 3000 + 1)
    rough = fit_logistic(matrix[part], curve.chance[:, part], correction, offset[:, part], 4)
    mean = chances(offset + log_odds(rough.coefficients, matrix))
    worth = float(np.sum(mean * (1 - mean)) / (np.sum((curve.chance - mean) ** 2) + 1e-3 * len(matrix)))
    fit = fit_logistic(matrix, curve.chance, correction, offset, worth)
    mean = chances(offset + log_odds(fit.coefficients, matrix))

    # An error in the curve moves the baseline too: through its offset, and through its target.
    offset_error = curve.error.reshape(*curve.coefficients.shape, -1)[:, columns] * narrow[:, None]
    offset_error = offset_error.reshape(start.size, -1)
    pull = response(matrix, curve.chance, curve.matrix) @ curve.error
    pull -= response(matrix, mean, matrix) @ offset_error
    inherited = offset_error + worth * fit.covariance @ pull
    return Baseline(columns, start + fit.coefficients, np.hstack([inherited, root(fit.covariance)]))
