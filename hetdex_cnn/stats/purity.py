"""The threshold that meets a purity goal, and what to expect of the rows that pass a cut."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.stats.estimate import DRAWS, Estimate, thinned
from hetdex_cnn.stats.metrics import FEWEST_FOR_A_RATE, interval_of_share, ratio
from hetdex_cnn.survey.constants import LYMAN_ALPHA, regimes
from hetdex_cnn.util.arrays import groups

#: Bins of 0.025 in redshift, as in the paper's figure 1, and four slices of 0.4 that each hold 16 of them.
REDSHIFT_EDGES = np.linspace(1.9, 3.5, 65)
_BINS = len(REDSHIFT_EDGES) - 1
SLICES = {
    f"z {REDSHIFT_EDGES[first]:.1f} to {REDSHIFT_EDGES[last]:.1f}": slice(first, last)
    for first, last in itertools.pairwise(range(0, _BINS + 1, 16))
}
#: The errors of a cell's sum are taken from at most this many of its rows.
_MOST_REDRAWN = 100


def redshift_bin(z: Array) -> Array:
    """Each row's bin of `REDSHIFT_EDGES`. A row in none of them gets the number after the last."""
    position = np.floor((z - REDSHIFT_EDGES[0]) / (REDSHIFT_EDGES[1] - REDSHIFT_EDGES[0]))
    return np.where((position >= 0) & (position < _BINS), position, _BINS).astype(np.int16)


def running_purity(ranked_by: Array, probability: Array) -> tuple[Array, Array, Array]:
    """Each threshold on ``ranked_by``, falling; how many rows reach it; and their expected purity.

    Thresholds that only a handful of rows reach are left out.
    """
    order = np.argsort(ranked_by)[::-1]
    ranked = ranked_by[order]
    last = np.flatnonzero(np.r_[ranked[1:] < ranked[:-1], True])
    last = last[last + 1 >= FEWEST_FOR_A_RATE]
    return ranked[last], last + 1, np.cumsum(probability[order], dtype=float)[last] / (last + 1)


def lowest_threshold(ranked_by: Array, probability: Array, goal: float) -> tuple[float | None, float]:
    """The lowest threshold whose rows reach the goal, None if none does; and the highest purity of any."""
    thresholds, _, purity = running_purity(ranked_by, probability)
    reached = thresholds[purity >= goal]
    return float(reached[-1]) if len(reached) else None, float(purity.max(initial=0))


class Expectations:
    """Sums of the probabilities over cells: redshift bin, by S/N regime, by whether a row passes.

    Any subset made of whole cells then has its purity and completeness at once. Their 95% intervals cover
    the calibration's sample, the catalog's shares and the rows' own chance. ``alternatives`` are the
    probabilities from other sets of templates, whose range is added to the intervals.
    """

    def __init__(
        self, estimate: Estimate, sn: Array, z: Array, passes: Array, alternatives: Sequence[Array] = ()
    ) -> None:
        rows = np.flatnonzero(np.isfinite(estimate.probability))
        cell = ((redshift_bin(z) * 2 + regimes(sn)["high"]) * 2 + passes)[rows].astype(np.int16)
        chance, shape = estimate.probability[rows], (_BINS + 1, 2, 2)

        def total(values: Array | None) -> Array:
            return np.bincount(cell, values, np.prod(shape)).reshape(shape)

        self._rows = total(None)
        self._real = total(chance)
        self._squares = total(chance**2)
        self._alternatives = [
            total(np.where(np.isnan(other[rows]), chance, other[rows])) for other in alternatives
        ]
        changes = np.zeros((np.prod(shape), DRAWS))
        for members in groups(cell):
            some = thinned(members, _MOST_REDRAWN)
            changes[cell[some[0]]] = (estimate.redraw(rows[some]) - chance[some]).mean(axis=1) * len(members)
        self._drawn = self._real[..., None] + changes.reshape(*shape, DRAWS)

    def of(
        self,
        bins: slice = slice(None),
        regime: str | None = None,
        word: str = "purity",
        withheld: bool = False,
    ) -> dict[str, Any]:
        """What to expect in some redshift bins, and in one regime or both. ``word`` is the purity's key.

        A rate that would rest on a handful of rows is None, and its interval is empty. So is every
        rate that is ``withheld``.
        """
        by_regime = {None: slice(None), "low": slice(0, 1), "high": slice(1, 2)}[regime]

        def split(cells: Array) -> Array:
            """Sums over the failing, and over the passing rows."""
            return cells[bins, by_regime].sum(axis=(0, 1))

        rows, real, squares = split(self._rows), split(self._real), split(self._squares)
        chance_variance = np.maximum(real - squares, 0)
        expected: dict[str, Any] = {"candidates": int(rows.sum()), "selected": int(rows[1])}
        for key in (word, "completeness"):
            expected |= {key: None, f"{key}_interval": []}
        expected |= {"mean_weight": None, "mean_weight_of_real": None}
        if withheld or rows.sum() < FEWEST_FOR_A_RATE:
            return expected
        expected["mean_weight"] = ratio(real.sum(), rows.sum())
        expected["mean_weight_of_real"] = ratio(squares.sum(), real.sum())
        if rows[1] >= FEWEST_FOR_A_RATE:
            expected |= self._rate(
                word, lambda cells: split(cells)[1] / rows[1], chance_variance[1] / rows[1] ** 2
            )
        if real.sum() >= FEWEST_FOR_A_RATE:
            variance = chance_variance @ real[::-1] ** 2 / real.sum() ** 4
            expected |= self._rate(
                "completeness", lambda cells: split(cells)[1] / split(cells).sum(axis=0), variance
            )
        return expected

    def _rate(self, key: str, rate: Callable[[Array], Array], chance_variance: float) -> dict[str, Any]:
        value = float(rate(self._real))
        error = np.sqrt(np.mean((rate(self._drawn) - value) ** 2) + chance_variance)
        values = [value, *(float(rate(other)) for other in self._alternatives)]
        interval = [interval_of_share(min(values), error)[0], interval_of_share(max(values), error)[1]]
        span = {f"{key}_range": [min(values), max(values)]} if self._alternatives else {}
        return {key: value, f"{key}_interval": interval, **span}

    def by_redshift(self, word: str = "purity") -> list[dict[str, Any]]:
        """`of` each redshift bin, with the contamination, and the wavelength of Lyman-alpha at its centre."""
        table = []
        for number, (low, high) in enumerate(itertools.pairwise(REDSHIFT_EDGES.round(3).tolist())):
            row = self.of(slice(number, number + 1), word=word)
            row["contamination"] = None if row[word] is None else 1 - row[word]
            row["contamination_interval"] = [1 - end for end in reversed(row[f"{word}_interval"])]
            table.append({"z": [low, high], "wave": round(LYMAN_ALPHA * (1 + (low + high) / 2), 1), **row})
        return table
