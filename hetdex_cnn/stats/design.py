"""The smooth functions of score and measurements from which a calibration's log odds are built.

The terms, and their order, are part of the format of a stored fit.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.stats.logistic import Prior
from hetdex_cnn.stats.measurements import LEVELS, level_of

#: The quantiles of the calibration's scores between which functions of the score are straight.
_KNOTS = (0.001, 0.005, 0.02, *np.linspace(0.05, 0.95, 19), 0.98, 0.995, 0.999)
#: Levels of 8 Å from one narrow bump in wavelength to the next. They follow the sky's dips and lines.
_BUMP_STEP = 3
_SCORE = "score"


class Term(NamedTuple):
    """All products of one function of each variable. ``functions`` are (levels or knots, functions)."""

    functions: dict[str, Array]
    #: The expected size of a coefficient, in log odds.
    width: float
    narrow: bool = False

    @property
    def size(self) -> int:
        return int(np.prod([table.shape[1] for table in self.functions.values()]))


class Points(NamedTuple):
    """Rows on the grid: each variable's level, and how far the score lies towards the next knot."""

    levels: dict[str, Array]
    beyond: Array
    score: Array


def _waves(steps: int, first: int, last: int) -> Array:
    """Cosines of ``first`` to ``last`` half periods. The finer are fainter, which favours smooth fits."""
    order = np.arange(first, last + 1)
    return (np.cos(np.outer(np.linspace(0, np.pi, steps), order)) * (first / order) ** 1.5).astype(np.float32)


def _bumps() -> Array:
    distance = np.abs(np.arange(LEVELS)[:, None] - np.arange(0, LEVELS, _BUMP_STEP)) / _BUMP_STEP
    return np.maximum(1 - distance, 0).astype(np.float32)


def _logit(score: Array) -> Array:
    score = np.clip(score, np.float32(1e-7), np.float32(1 - 1e-7))
    return np.log(score / (1 - score))


def _measurement_terms(names: Sequence[str]) -> list[Term]:
    slope = np.linspace(-1, 1, LEVELS, dtype=np.float32)[:, None]
    terms = [Term({"sn": np.ones((LEVELS, 1), np.float32)}, 3)]
    for name in names:
        terms += [Term({name: slope}, 1), Term({name: _waves(LEVELS, 2, 8)}, 0.3)]
    gentle = _waves(LEVELS, 1, 3)
    terms += [Term({a: gentle, b: gentle}, 0.3) for a, b in itertools.combinations(names, 2)]
    if "wave" in names:
        terms.append(Term({"wave": _bumps()}, 0.2, narrow=True))
    return terms


def _score_terms(names: Sequence[str], knots: Array) -> list[Term]:
    slope = ((knots - np.median(knots)) / knots.std()).astype(np.float32)[:, None]
    bends = _waves(len(knots), 1, 8)
    terms = [Term({_SCORE: slope}, 3), Term({_SCORE: bends}, 0.3)]
    for name in names:
        terms.append(Term({_SCORE: slope, name: _waves(LEVELS, 1, 5)}, 0.3))
        terms.append(Term({_SCORE: bends[:, 1:3], name: _waves(LEVELS, 1, 2)}, 0.1))
    return terms


@dataclass(frozen=True)
class Design:
    """The terms for some measurements, of which ``sn`` is always one."""

    #: Each measurement that is used, with the value that stands in for a missing one.
    typical: dict[str, float]
    #: Logits of the score.
    knots: Array

    @classmethod
    def for_sample(cls, score: Array, measured: Mapping[str, Array]) -> Design:
        """A design whose knots and typical values are this sample's."""
        knots = np.unique(np.quantile(_logit(score), _KNOTS).round(4))
        if len(knots) == 1:
            knots = np.r_[knots, knots + 1]
        return cls({name: float(np.nanmedian(values)) for name, values in measured.items()}, knots)

    @functools.cached_property
    def terms(self) -> list[Term]:
        return _measurement_terms(list(self.typical)) + _score_terms(list(self.typical), self.knots)

    def columns_of(self, names: Collection[str]) -> Array:
        """The indices of the columns that depend on these measurements alone, the constant first."""
        within = [True] + [set(term.functions) <= set(names) for term in self.terms[1:]]
        return np.flatnonzero(np.repeat(within, [term.size for term in self.terms]))

    @property
    def is_narrow(self) -> Array:
        """The mask of the columns that are narrow bumps in wavelength."""
        return np.repeat([term.narrow for term in self.terms], [term.size for term in self.terms])

    @property
    def prior(self) -> Prior:
        """The width of each coefficient's prior, and the term that it belongs to."""
        group = np.repeat(np.arange(len(self.terms)), [term.size for term in self.terms])
        return Prior(group, np.array([term.width for term in self.terms], float)[group])

    def place(self, score: Array, measured: Mapping[str, Array], rows: Array | slice = slice(None)) -> Points:
        """Where some rows lie among the levels of the score and of each measurement."""
        levels = {name: level_of(name, measured[name][rows], value) for name, value in self.typical.items()}
        position = np.interp(_logit(score[rows]), self.knots, np.arange(len(self.knots))).astype(np.float32)
        levels[_SCORE] = np.minimum(position, len(self.knots) - 2).astype(np.uint8)
        return Points(levels, position - levels[_SCORE], score[rows])

    def matrix(self, points: Points) -> Array:
        """Every function at every row: (rows, columns) float32."""
        n = len(points.beyond)
        blocks = []
        for term in self.terms:
            block = np.ones((n, 1), np.float32)
            for name, table in term.functions.items():
                values = table[points.levels[name]]
                if name == _SCORE:
                    values += np.diff(table, axis=0)[points.levels[name]] * points.beyond[:, None]
                block = (block[:, :, None] * values[:, None, :]).reshape(n, -1)
            blocks.append(block)
        return np.concatenate(blocks, axis=1)

    def tables(self, coefficients: Array) -> dict[tuple[str, ...], Array]:
        """One class's log odds as a sum of tables, each over one or two variables."""
        tables: dict[tuple[str, ...], Array] = {}
        ends = np.cumsum([term.size for term in self.terms])
        for term, own in zip(self.terms, np.split(coefficients, ends[:-1]), strict=True):
            first, *second = term.functions.values()
            table = first @ own.reshape(first.shape[1], -1) @ second[0].T if second else first @ own
            variables = tuple(term.functions)
            tables[variables] = (tables.get(variables, 0) + table).astype(np.float32)
        return tables


def look_up(tables: Mapping[tuple[str, ...], Array], points: Points) -> Array:
    """``matrix(points) @ coefficients`` from their `Design.tables`, at a tenth of the cost."""
    total = np.zeros(len(points.beyond), np.float32)
    rise = np.zeros_like(total)
    for variables, table in tables.items():
        at = points.levels[variables[0]].astype(np.intp)
        if len(variables) == 2:
            at = at * LEVELS + points.levels[variables[1]]
        total += table.take(at)
        if variables[0] == _SCORE:
            rise += np.diff(table, axis=0).take(at)
    return total + rise * points.beyond
