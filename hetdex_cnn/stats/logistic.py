"""Logistic regression for any number of classes, with priors whose widths the data choose.

Class 0 is the reference. Log odds are (classes - 1, rows), against it; coefficients are
(classes - 1, columns), and matrices over them run class by class.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array

MOST_STEPS = 40
#: A fit has converged when a step changes the log odds by less than this, root mean square.
_CONVERGED = 0.01
#: Newton's method overshoots far from the answer, so no step changes any by more than this.
_LONGEST_STEP = 6


class Prior(NamedTuple):
    """Each column's group, and the standard deviation that is expected of its coefficient."""

    group: Array
    width: Array

    def for_classes(self, n: int) -> Prior:
        """The same for ``n`` rows of coefficients, each with groups of its own."""
        groups = self.group + (self.group.max() + 1) * np.arange(n)[:, None]
        return Prior(groups.ravel(), np.tile(self.width, n))


class Fit(NamedTuple):
    """Coefficients, their covariance, and the precision of each one's prior."""

    coefficients: Array
    covariance: Array
    precision: Array


def chances(log_odds: Array) -> Array:
    """The probability of each class but the reference."""
    odds = np.exp(np.minimum(log_odds, 60))
    return odds / (1 + odds.sum(axis=0))


def reference_chance(log_odds: Array) -> Array:
    """The probability of the reference class."""
    return 1 / (1 + np.exp(np.minimum(log_odds, 60)).sum(axis=0))


def response(left: Array, chance: Array, right: Array) -> Array:
    """The derivative of ``chance @ left`` by the coefficients of ``right``; both are (rows, columns)."""
    classes = range(len(chance))
    blocks = {}
    for k, m in itertools.combinations_with_replacement(classes, 2):
        weight = (chance[k] * ((k == m) - chance[m])).astype(np.float32)[:, None]
        if left is right and k == m:
            scaled = left * np.sqrt(weight)  # a matrix times itself costs half
            blocks[k, k] = scaled.T @ scaled
        else:
            blocks[k, m] = blocks[m, k] = (left * weight).T @ right
    return np.block([[blocks[k, m] for m in classes] for k in classes]).astype(float)


def posterior(information: Array, pull: Array, prior: Prior, precision: Array | None = None) -> Fit:
    """The posterior for the log likelihood ``pull @ b - b @ information @ b / 2``, with flat ``b``.

    Each group's width moves towards that of the highest evidence (MacKay 1992), from ``precision`` if
    given. The expected width counts as one more coefficient, so that few data leave it alone.
    """
    precision = prior.width**-2.0 if precision is None else precision
    for _ in range(3):
        covariance = np.linalg.inv(information + np.diag(precision))
        mean, used = covariance @ pull, precision
        determined = np.bincount(prior.group, 1 - precision * np.diag(covariance))[prior.group]
        squares = np.bincount(prior.group, mean**2)[prior.group]
        precision = (1 + np.maximum(determined, 0)) / (prior.width**2 + squares)
    return Fit(mean, covariance, used)


class Steps:
    """Keeps Newton's method from overshooting: steps are of limited length, and shrink if they turn back."""

    def __init__(self) -> None:
        self.converged = False
        self._share = 1.0
        self._previous: Array | None = None

    def share_of(self, change: Array) -> float:
        """How much to take of a step that would change the rows' log odds by ``change``."""
        if self._previous is not None:
            turns_back = np.vdot(change, self._previous) < -0.5 * np.vdot(self._previous, self._previous)
            self._share = self._share / 2 if turns_back else min(1.0, self._share * 1.5)
        self._previous = change
        self.converged = float(np.sqrt(np.mean(change**2))) < _CONVERGED
        return min(self._share, _LONGEST_STEP / (float(np.abs(change).max()) + 1e-30))


def fit_logistic(
    design: Array, target: Array, prior: Prior, offset: Array | None = None, weight: float = 1
) -> Fit:
    """Fit ``target`` (classes - 1, rows), which may be soft, as ``offset + coefficients @ design.T``.

    ``weight`` is the number of hard labels that one row is worth.
    """
    shape = (len(target), design.shape[1])
    prior, precision = prior.for_classes(len(target)), None
    coefficients = np.zeros(shape)
    log_odds = np.zeros(target.shape, np.float32) if offset is None else offset.astype(np.float32)
    steps = Steps()
    for _ in range(MOST_STEPS):
        chance = chances(log_odds)
        information = weight * response(design, chance, design)
        gradient = weight * ((target - chance).astype(np.float32) @ design).ravel()
        fit = posterior(information, information @ coefficients.ravel() + gradient, prior, precision)
        step, precision = fit.coefficients.reshape(shape) - coefficients, fit.precision
        change = step.astype(np.float32) @ design.T
        share = steps.share_of(change)
        coefficients += share * step
        log_odds += share * change
        if steps.converged:
            break
    return Fit(coefficients, fit.covariance, fit.precision)


def root(covariance: Array) -> Array:
    """A matrix that turns standard normal numbers into ones of this covariance."""
    variances, axes = np.linalg.eigh(covariance)
    return axes * np.sqrt(np.maximum(variances, 0))
