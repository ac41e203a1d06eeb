"""Calibrations in model folders of format version 1.

Such a calibration is two histograms for each S/N regime: the scores of real and of false detections.
It knows nothing of how scores run with S/N, wavelength or width. So it serves only rows that span those
as a whole catalog does, and refuses others.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import ModelError
from hetdex_cnn.stats.estimate import (
    DRAWS,
    FEWEST_TO_FIT,
    FEWEST_TO_TEST,
    FITTED,
    MOST_MISFIT,
    OWN_SHARES,
    PINNED,
    TOO_FEW,
    Estimate,
    NoMixtureError,
    Pin,
    too_few_note,
    uncovered_notes,
)
from hetdex_cnn.stats.measurements import measurements_from
from hetdex_cnn.survey.constants import regimes

#: The centres of the histograms' bins, as logits.
LOGITS = np.linspace(-12, 12, 241)
_GROUPS = 10
_FRACTIONS = np.linspace(0.0005, 0.9995, 1000)
#: Ranges in which a whole catalog has at least `_LEAST_IN_RANGE` of a regime's rows.
_RANGES: dict[str, dict[str, list[tuple[float, float]]]] = {
    "low": {"sn": [(4.8, 4.9), (5.3, 5.5)]},
    "high": {"sn": [(5.5, 5.7), (9, np.inf)]},
    "both": {
        "wave": [(0, 3800), (3800, 4300), (4300, 4800), (5100, np.inf)],
        "linewidth": [(0, 2.5), (4, np.inf)],
    },
}
_LEAST_IN_RANGE = 0.01


def _expit(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _logit(chance: Any) -> Array:
    with np.errstate(divide="ignore"):
        return np.log(chance) - np.log1p(-chance)


def _histogram(score: Array) -> Array:
    edges = _expit((LOGITS[1:] + LOGITS[:-1]) / 2)
    return np.bincount(np.searchsorted(edges, score), minlength=len(LOGITS)).astype(float)


@dataclass(frozen=True)
class Classes:
    """The histograms of one regime."""

    real: Array
    false: Array

    def resampled(self, rng: np.random.Generator) -> Classes:
        """The histograms as another sample of the same size might have given them."""
        return Classes(rng.gamma(self.real), rng.gamma(self.false))

    @functools.cached_property
    def log_ratio(self) -> Array:
        """The log of the likelihood ratio at `LOGITS`: a beta calibration, which never falls."""
        features = np.column_stack([-np.logaddexp(0, -LOGITS), np.logaddexp(0, LOGITS), np.ones(len(LOGITS))])
        total, penalty, coefficients = self.real + self.false, np.diag([0.1, 0.1, 0]), np.zeros(3)
        for _ in range(25):  # Newton's method for a logistic regression
            chance = _expit(features @ coefficients)
            curvature = features.T * (total * chance * (1 - chance)) @ features + penalty
            step = np.linalg.solve(
                curvature, (self.real - total * chance) @ features - penalty @ coefficients
            )
            coefficients += step
            if np.abs(step).max() < 1e-6:
                break
        curve = features @ coefficients - np.log(self.real.sum() / self.false.sum())
        middle = len(LOGITS) // 2
        return np.r_[np.minimum.accumulate(curve[middle::-1])[:0:-1], np.maximum.accumulate(curve[middle:])]

    def _grouped(self, catalog: Array) -> Array:
        """Real, false and catalog counts in a few groups of bins, each with a like share of the sample."""
        mass = self.real / self.real.sum() + self.false / self.false.sum()
        group = np.minimum((np.cumsum(mass) - mass / 2) * _GROUPS / 2, _GROUPS - 1).astype(int)
        counts = np.array(
            [np.bincount(group, values, _GROUPS) for values in (self.real, self.false, catalog)]
        )
        counts[:2] = (counts[:2] + 0.1) / (counts[:2] + 0.1).sum(axis=1, keepdims=True)
        return counts

    def fraction(self, catalog: Array, rng: np.random.Generator | None = None) -> float:
        """The real share of a catalog's histogram: the mean of its posterior, or with ``rng`` a draw."""
        real, false, counts = self._grouped(catalog)
        likelihood = np.log(np.outer(_FRACTIONS, real) + np.outer(1 - _FRACTIONS, false)) @ counts
        posterior = np.exp(likelihood - likelihood.max())
        posterior /= posterior.sum()
        return float(posterior @ _FRACTIONS if rng is None else rng.choice(_FRACTIONS, p=posterior))

    def misfit(self, catalog: Array) -> float:
        """The share of a catalog that the best mixture of the two classes puts at the wrong score."""
        (real, false, counts), fraction = self._grouped(catalog), self.fraction(catalog)
        return float(np.abs(counts / counts.sum() - fraction * real - (1 - fraction) * false).sum() / 2)

    def require_mixture(self, catalog: Array, rng: np.random.Generator) -> None:
        """Refuse a histogram whose `misfit` is well beyond that of mixtures drawn from these classes."""
        fraction, by_chance = self.fraction(catalog), []
        for _ in range(100):
            drawn = self.resampled(rng)
            mixture = (
                fraction * drawn.real / drawn.real.sum() + (1 - fraction) * drawn.false / drawn.false.sum()
            )
            by_chance.append(self.misfit(rng.multinomial(int(catalog.sum()), mixture)))
        misfit, allowed = self.misfit(catalog), MOST_MISFIT + np.quantile(by_chance, 0.99)
        if misfit > allowed:
            raise NoMixtureError(f"{misfit:.0%} of them lie elsewhere, where {allowed:.0%} may")
        first = int(np.flatnonzero(catalog)[0])
        below = fraction * self.real[:first].sum() / self.real.sum()
        below += (1 - fraction) * self.false[:first].sum() / self.false.sum()
        if below > 0.01 + 12 / min(catalog.sum(), self.false.sum()):
            raise NoMixtureError(f"a mixture has {below:.0%} of its rows below the lowest of them")

    def probability(self, score: Array, fraction: float) -> Array:
        """The chance that a line with this score is real, where ``fraction`` of all are."""
        return _expit(np.interp(_logit(score), LOGITS, self.log_ratio) + _logit(fraction))


def _cannot(what: str) -> ModelError:
    return ModelError(
        f"This model's calibration has format version 1, which cannot {what}. Run `hetdex-cnn calibrate` on "
        "the model again."
    )


def _require_whole(regime: str, measured: Mapping[str, Array], rows: Array) -> None:
    for name, ranges in (_RANGES[regime] | _RANGES["both"]).items():
        values = measured[name][rows] if name in measured else np.zeros(0)
        values = values[np.isfinite(values)]
        for low, high in ranges:
            if len(values) and np.mean((values >= low) & (values <= high)) < _LEAST_IN_RANGE:
                raise _cannot(f"serve rows that were selected on {name}, as these seem to be")


@dataclass(frozen=True)
class HistogramCalibration:
    """It has the attributes and methods of a `calibration.Calibration` that are needed to apply one."""

    by_regime: dict[str, Classes]
    kind: str
    made_of: str
    simulated: bool
    cuts: tuple[()] = ()

    @classmethod
    def from_card(cls, card: Mapping[str, Any]) -> HistogramCalibration:
        stored = card["calibration"]
        by_regime = {
            name: Classes(np.array(stored[name]["real"]), np.array(stored[name]["false"]))
            for name in ("low", "high")
            if name in stored
        }
        rows = round(sum(classes.real.sum() + classes.false.sum() for classes in by_regime.values()))
        simulated = bool(card.get("calibrated_on", card).get("simulated"))
        kind, labels = ("votes", "soft labels") if stored["soft_labels"] else ("truth", "labels")
        made_of = f"{rows:,} {'simulated ' if simulated else ''}rows with {labels}, in format version 1"
        return cls(by_regime, kind, made_of, simulated)

    def alternatives(self) -> dict[str, HistogramCalibration]:
        return {}

    def require_usable(self, shares: Pin | None) -> None:
        if shares not in (None, OWN_SHARES):
            raise _cannot("take the shares of another catalog")

    def estimate(
        self, score: Array, columns: Mapping[str, Array], shares: Pin | None = None, cuts: Sequence[str] = ()
    ) -> Estimate:
        """As `calibration.Calibration.estimate`, with one real share for each regime."""
        self.require_usable(shares)
        if cuts:
            raise _cannot(f"follow a release through its cuts ({', '.join(cuts)})")
        measured, rng = measurements_from(columns), np.random.default_rng(0)
        masks = {name: regimes(measured["sn"])[name] & np.isfinite(score) for name in self.by_regime}
        covered = sum(int(rows.sum()) for rows in masks.values())
        origin = PINNED if shares else FITTED if covered >= FEWEST_TO_FIT else TOO_FEW
        probability, counts = np.full(len(score), np.nan, np.float32), {}
        for name, rows in masks.items():
            classes, size = self.by_regime[name], np.count_nonzero(rows)
            if origin != PINNED and size >= FEWEST_TO_TEST:
                if size * _LEAST_IN_RANGE >= 1:
                    _require_whole(name, measured, rows)
                classes.require_mixture(_histogram(score[rows]), rng)
            # With no rows to count, a draw of the share may be anything.
            counts[name] = _histogram(score[rows] if origin == FITTED else score[:0])
            own = classes.real.sum() / (classes.real + classes.false).sum()
            probability[rows] = classes.probability(
                score[rows], classes.fraction(counts[name]) if origin == FITTED else own
            )

        @functools.cache
        def worlds(name: str) -> list[tuple[Classes, float]]:
            drawn = [self.by_regime[name].resampled(rng) for _ in range(DRAWS)]
            return [(classes, classes.fraction(counts[name], rng)) for classes in drawn]

        def redraw(rows: Array) -> Array:
            draws = np.empty((DRAWS, len(rows)), np.float32)
            for name, mask in masks.items():
                here = mask[rows]
                if here.any():
                    draws[:, here] = [
                        one.probability(score[rows[here]], share) for one, share in worlds(name)
                    ]
            return draws

        notes = uncovered_notes(int(np.isfinite(score).sum()) - covered)
        notes += [too_few_note(covered)] if origin == TOO_FEW and covered else []
        record = {
            "made_of": self.made_of,
            "kind": self.kind,
            "shares": origin,
            "classes": ["real", "false"],
            "measurements": [],
        }
        return Estimate.described(probability, redraw, record, notes)
