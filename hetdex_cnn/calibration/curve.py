"""The probability that a line is real: a logistic regression on smooth functions of what is known of it.

This module is the whole of the statistics, on plain arrays. Each row of a sample brings *evidence* q, from
0 to 1: its likelihood if it is real, over the sum of its likelihoods if it is real and if it is false. A
row with the probability p then has the likelihood p q + (1 - p)(1 - q). A sure label is q = 1 or q = 0.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import InputError

#: The standard deviations of the coefficients' Gaussian priors, in log odds.
PRIORS = {"constant": 5.0, "slope": 2.0, "bump": 0.4, "pair": 0.1, "sky": 0.25}
#: Each variable has this many broad bumps. The sky's dips and lines need narrow ones, this many Å apart.
BUMPS, SKY_STEP = 6, 25.0
#: How many refits the bootstrap makes.
REFITS = 100
#: Bumps are tabulated at this many steps of their variable's range.
_STEPS = 1024


@dataclass(frozen=True)
class Axis:
    """Where a sample lies along one variable."""

    mean: float
    deviation: float
    #: A row beyond these is unlike the sample, and gets no probability.
    lowest: float
    highest: float
    #: The 1st and 99th percentiles, between which the bumps lie.
    first: float
    last: float

    @classmethod
    def of(cls, values: Array) -> Axis:
        """The range reaches past each extreme by its distance from the nearest percentile.

        So a thin tail is allowed to go on, and an edge at which the sample was cut is not.
        """
        least, first, last, most = np.percentile(values, [0, 1, 99, 100]).tolist()
        return cls(
            float(values.mean()), float(values.std()) or 1.0, 2 * least - first, 2 * most - last, first, last
        )

    def step_of(self, values: Array) -> Array:
        scale = _STEPS / max(self.highest - self.lowest, 1e-9)
        return np.clip((values - self.lowest) * scale, 0, _STEPS - 1).astype(np.intp)

    def bumps(self, count: int) -> Array:
        """(steps, ``count``): evenly spaced Gaussians, each as wide at half height as two spacings."""
        centres = np.linspace(self.first, self.last, count)
        grid = self.lowest + (np.arange(_STEPS) + 0.5) / _STEPS * (self.highest - self.lowest)
        spacing = max(centres[1] - centres[0], 1e-9)
        return np.exp2(-np.minimum(((grid[:, None] - centres) / spacing) ** 2, 40)).astype(np.float32)


class Terms:
    """The functions whose weighted sum is the log odds.

    They are a constant; for each variable a slope and some bumps; and the product of each pair of variables.
    """

    def __init__(self, axes: Mapping[str, Axis]) -> None:
        self.axes = axes
        self._bumps = [(name, "bump", axis.bumps(BUMPS)) for name, axis in axes.items()]
        if wave := axes.get("wave"):
            self._bumps.append(("wave", "sky", wave.bumps(2 + int((wave.last - wave.first) / SKY_STEP))))
        n = len(axes)
        kinds = ["constant"] + ["slope"] * n + ["pair"] * (n * (n - 1) // 2)
        kinds += [kind for _, kind, table in self._bumps for _ in table.T]
        self.prior = np.array([PRIORS[kind] for kind in kinds])

    def _slopes_and_pairs(self, variables: Mapping[str, Array]) -> Iterator[Array]:
        standard = [(variables[name] - axis.mean) / axis.deviation for name, axis in self.axes.items()]
        yield np.ones_like(standard[0])
        yield from standard
        # Far out, a product would outweigh the slopes, with no rows to check it.
        bounded = [np.tanh(values / 3) * 3 for values in standard]
        yield from (one * other for one, other in itertools.combinations(bounded, 2))

    def matrix(self, variables: Mapping[str, Array]) -> Array:
        """Every function at every row: (rows, functions)."""
        bumps = [table[self.axes[name].step_of(variables[name])] for name, _, table in self._bumps]
        return np.hstack([np.array(list(self._slopes_and_pairs(variables))).T, *bumps])

    def log_odds(self, variables: Mapping[str, Array], coefficients: Array) -> Array:
        """``matrix(variables) @ coefficients``, without the matrix."""
        remaining = iter(coefficients.astype(np.float32))
        total: Any = sum(values * next(remaining) for values in self._slopes_and_pairs(variables))
        for name, _, table in self._bumps:
            summed = table @ np.fromiter(remaining, np.float32, table.shape[1])
            total += summed[self.axes[name].step_of(variables[name])]
        return total

    def cover(self, variables: Mapping[str, Array]) -> Array:
        """The mask of the rows that lie within the sample's range of every variable."""
        within = [
            (variables[name] >= a.lowest) & (variables[name] <= a.highest) for name, a in self.axes.items()
        ]
        return np.logical_and.reduce(within)


def chance(log_odds: Array) -> Array:
    """The probability that has these log odds."""
    return 1 / (1 + np.exp(-np.clip(log_odds, -30, 30)))


def loss(log_odds: Array, evidence: Array) -> tuple[Array, Array]:
    """Each row's -ln(p q + (1 - p)(1 - q)), and its derivative by the log odds.

    With the likelihood ratio L = q / (1 - q), that is -ln(p L + 1 - p) but for a constant.
    """
    odds = np.exp(np.clip(log_odds, -30, 30))
    if_real, prior = odds * evidence, odds / (1 + odds)
    either = if_real + (1 - evidence)
    return np.log((1 + odds) / either), prior - if_real / either


def _minimise(matrix: Array, prior: Array, evidence: Array, weights: Array, start: Array) -> Array:
    """The most probable coefficients (functions, fits) for each column of ``weights`` (rows, fits).

    ``evidence`` has one column, or as many.
    """
    # In units of their errors about `start`, the coefficients are found in a few steps.
    at_start = chance(matrix @ start.astype(np.float32))
    spread = matrix * np.sqrt(weights.mean(axis=1) * at_start * (1 - at_start))[:, None]
    unit = np.linalg.inv(np.linalg.cholesky(spread.T @ spread + np.diag(prior**-2.0))).T
    del spread

    def objective(flat: Array) -> tuple[float, Array]:
        coefficients = start[:, None] + unit @ flat.reshape(len(start), -1)
        gradient = coefficients / prior[:, None] ** 2
        total = float(np.sum(gradient * coefficients)) / 2
        for rows in blocks(len(matrix), 2048):
            losses, slopes = loss(matrix[rows] @ coefficients.astype(np.float32), evidence[rows])
            total += float(np.sum(losses * weights[rows], dtype=float))
            gradient += matrix[rows].T @ (slopes * weights[rows])
        return total, (unit.T @ gradient).ravel()

    flat = np.zeros(len(start) * weights.shape[1])
    options = {"gtol": 0.01 if weights.shape[1] == 1 else 0.1, "ftol": 0, "maxiter": 500}
    if weights.shape[1] == 1 and np.abs(objective(flat)[1]).max() < 0.05:
        return start[:, None]  # which spares one candidate's `check` the import of SciPy
    from scipy.optimize import minimize

    found = minimize(objective, flat, jac=True, method="L-BFGS-B", options=options)
    if not np.abs(found.jac).max() < 0.3:  # of an error
        raise InputError(f"The fit of the probabilities does not settle: {found.message}.")
    return start[:, None] + unit @ found.x.reshape(len(start), -1)


@dataclass(frozen=True, eq=False)
class Curve:
    """A fitted probability. A row's depends on that row's variables alone."""

    terms: Terms
    coefficients: Array

    @classmethod
    def fit(
        cls, variables: Mapping[str, Array], evidence: Array, weight: Array, guess: Array | None = None
    ) -> Curve:
        """Fit rows whose ``variables`` are all known, as float32. A row counts ``weight`` times."""
        terms = Terms({name: Axis.of(values) for name, values in variables.items()})
        start = guess if guess is not None and len(guess) == len(terms.prior) else np.zeros(len(terms.prior))
        return cls(
            terms,
            _minimise(terms.matrix(variables), terms.prior, evidence[:, None], weight[:, None], start)[:, 0],
        )

    def __call__(self, variables: Mapping[str, Array]) -> Array:
        """Each row's probability; NaN beyond the sample's range."""
        probability = np.empty(len(next(iter(variables.values()))), np.float32)
        for rows in blocks(len(probability), 1 << 14):
            some = {name: variables[name][rows] for name in self.terms.axes}
            fitted = chance(self.terms.log_odds(some, self.coefficients))
            probability[rows] = np.where(self.terms.cover(some), fitted, np.nan)
        return probability

    def bootstrap(
        self, variables: Mapping[str, Array], evidence: Array, weight: Array, group: Array
    ) -> Array:
        """The coefficients (functions, `REFITS`) of refits to the sample's groups, drawn with replacement.

        ``evidence`` has one column, or one for each refit.
        """
        number = np.unique(group, return_inverse=True)[1]
        n = number.max() + 1
        drawn = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), REFITS).T.astype(np.float32)
        weights = drawn[number] * weight[:, None]
        return _minimise(self.terms.matrix(variables), self.terms.prior, evidence, weights, self.coefficients)
