"""From scores to probabilities.

A calibration is two histograms for each S/N regime: the scores of real and of false detections that
the model never trained on. A catalog is taken to be a mixture of the two, in shares of its own.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, log_expit, logit

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import ModelError
from hetdex_cnn.survey.constants import regimes

#: The centres of the histograms' bins, as logits. They are part of the model folder's format.
LOGITS = np.linspace(-12, 12, 241)
REGIMES = ("low", "high")
#: A regime with fewer of either class is not calibrated.
FEWEST = 20
_REDSHIFTS = (1.9, 2.3, 2.7, 3.1, 3.5)
_GROUPS = 10
_FRACTIONS = np.linspace(0.0005, 0.9995, 1000)


def histogram(score: Array, weights: Array | None = None) -> Array:
    edges = expit((LOGITS[1:] + LOGITS[:-1]) / 2)
    return np.bincount(np.searchsorted(edges, score), weights, len(LOGITS)).astype(float)


@dataclass(frozen=True)
class Classes:
    """The histograms of one regime."""

    real: Array
    false: Array
    #: The same for each of the `redshift_slices` that has enough rows. The noise depends on wavelength,
    #: so each class scores differently in each.
    slices: Mapping[str, Classes] = field(default_factory=dict)

    def resampled(self, rng: np.random.Generator) -> Classes:
        return Classes(rng.gamma(self.real), rng.gamma(self.false))

    @functools.cached_property
    def log_ratio(self) -> Array:
        """The log of the likelihood ratio at `LOGITS`: a beta calibration, which never falls."""
        from sklearn.linear_model import LogisticRegression

        features = np.column_stack([log_expit(LOGITS), -log_expit(-LOGITS)])
        fit = LogisticRegression(C=10, solver="newton-cholesky").fit(
            np.vstack([features, features]), np.repeat([1, 0], len(LOGITS)), np.r_[self.real, self.false]
        )
        curve, middle = (
            fit.decision_function(features) - np.log(self.real.sum() / self.false.sum()),
            len(LOGITS) // 2,
        )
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

    def probability(self, score: Array, fraction: float) -> Array:
        return expit(np.interp(logit(score), LOGITS, self.log_ratio) + logit(fraction))


def redshift_slices(z: Array) -> dict[str, Array]:
    return {f"z {low} to {high}": (z >= low) & (z < high) for low, high in itertools.pairwise(_REDSHIFTS)}


def _counted(score: Array, label: Array, rows: Array) -> dict[str, Any] | None:
    counts = {"real": histogram(score[rows], label[rows]), "false": histogram(score[rows], 1 - label[rows])}
    enough = min(values.sum() for values in counts.values()) >= FEWEST
    return {kind: values.round(2).tolist() for kind, values in counts.items()} if enough else None


def fit_calibration(score: Array, label: Array, sn: Array, z: Array) -> dict[str, Any] | None:
    """A calibration as a model's card holds it; None if no regime has enough rows. Labels may be soft."""
    out = {}
    for name in REGIMES:
        rows = regimes(sn)[name] & np.isfinite(score)
        if whole := _counted(score, label, rows):
            slices = {key: _counted(score, label, rows & at) for key, at in redshift_slices(z).items()}
            out[name] = {**whole, "slices": {key: counts for key, counts in slices.items() if counts}}
    return {"soft_labels": bool(np.any((label > 0) & (label < 1))), **out} if out else None


def _classes(stored: Mapping[str, Any]) -> Classes:
    slices = {name: _classes(counts) for name, counts in stored.get("slices", {}).items()}
    return Classes(np.array(stored["real"]), np.array(stored["false"]), slices)


def calibration_of(card: Mapping[str, Any], name: str) -> dict[str, Classes]:
    stored = card.get("calibration")
    if not stored:
        raise ModelError(
            f"The model {name} has no calibration, so it gives no probabilities. Run `hetdex-cnn "
            "calibrate` on a sample that was not chosen by eye: a follow-up sample, injected sources, or all "
            "voted sources with their dee_prob."
        )
    return {regime: _classes(stored[regime]) for regime in REGIMES if regime in stored}


def probabilities(
    calibration: Mapping[str, Classes], score: Array, sn: Array
) -> tuple[Array, dict[str, float]]:
    """Each row's probability of being real, NaN where uncalibrated; and each regime's real share."""
    out, fractions = np.full(len(score), np.nan, np.float32), {}
    for name, classes in calibration.items():
        rows = regimes(sn)[name] & np.isfinite(score)
        if rows.any():
            fractions[name] = classes.fraction(histogram(score[rows]))
            out[rows] = classes.probability(score[rows], fractions[name])
    return out, fractions


def reliability(probability: Array, label: Array, bins: int = 10) -> tuple[Array, Array, Array, float]:
    """For each bin that has rows: mean probability, mean label and count; and the calibration error."""
    group = np.minimum(probability * bins, bins - 1).astype(int)
    count, expected, found = (np.bincount(group, values, bins) for values in (None, probability, label))
    used, error = count > 0, float(np.abs(expected - found).sum() / len(label))
    return expected[used] / count[used], found[used] / count[used], count[used], error
