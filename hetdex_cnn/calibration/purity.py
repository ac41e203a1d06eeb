"""What probabilities say of a catalog: the threshold for a goal, purity and completeness, and weights."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from hetdex_cnn.calibration.repeats import UNSEEN
from hetdex_cnn.calibration.sample import Probabilities
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import thinned
from hetdex_cnn.survey.constants import in_redshift_range

#: No rate is shown that rests on fewer rows than this.
FEWEST_FOR_A_RATE = 20


#: Bins of 0.025 in redshift, as in the paper's figure 1, and four slices of 0.4 that each hold 16 of them.
#: The outermost also take the ends of the survey's range, which the paper rounds off.
REDSHIFT_EDGES = np.linspace(1.9, 3.5, 65)
_BINS = len(REDSHIFT_EDGES) - 1
SLICES = {
    f"z {REDSHIFT_EDGES[first]:.1f} to {REDSHIFT_EDGES[last]:.1f}": slice(first, last)
    for first, last in itertools.pairwise(range(0, _BINS + 1, 16))
}
#: The bootstrap's refits are applied to at most this many of the passing rows, and of the others.
_MOST_REDRAWN = 10_000
#: No rate is given for rows of which more than this share has no probability.
_MOST_UNKNOWN = 0.05


def interval_of_share(share: float, error: float) -> list[float]:
    """The 95% interval of a number between 0 and 1 with this standard error. It is even in log odds."""
    if not 1e-6 < share < 1 - 1e-6:
        return [max(0.0, float(share - 1.96 * error)), min(1.0, float(share + 1.96 * error))]
    factor = np.exp(min(1.96 * error / (share * (1 - share)), 50))
    return [float(share / (share + (1 - share) * change)) for change in (factor, 1 / factor)]


def reliability(probability: Array, label: Array, bins: int = 10) -> tuple[Array, Array, Array, float]:
    """For each bin that has rows: mean probability, mean label and count; and the calibration error."""
    group = np.minimum(probability * bins, bins - 1).astype(int)
    count, expected, observed = (np.bincount(group, values, bins) for values in (None, probability, label))
    used, error = count > 0, float(np.abs(expected - observed).sum() / len(label))
    return expected[used] / count[used], observed[used] / count[used], count[used], error


def redshift_bin(z: Array) -> Array:
    """Each row's bin of `REDSHIFT_EDGES`. A row beyond the survey's range gets the number after the last."""
    position = np.floor((z - REDSHIFT_EDGES[0]) / (REDSHIFT_EDGES[1] - REDSHIFT_EDGES[0]))
    return np.where(in_redshift_range(z), position.clip(0, _BINS - 1), _BINS).astype(np.int16)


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


def effective_density(weight: Array, real: Array) -> float:
    """(Σ weight over real rows)² / (Σ weight² × the number of real rows).

    It is the density of a perfect catalog with the same shot noise, as a share of that of all the real
    rows. ``real`` is each row's label, or its probability. A cut is a weight of 0 or 1.
    """
    weight, real = np.asarray(weight, float), np.asarray(real, float)
    noise = (weight @ weight) * real.sum()
    return float((weight @ real) ** 2 / noise) if noise else 0.0


def best_cut(ranked_by: Array, real: Array) -> tuple[float, float]:
    """The threshold on ``ranked_by`` with the highest `effective_density`, and that density."""
    thresholds, count, purity = running_purity(ranked_by, real)
    density = count * purity**2 / max(real.sum(dtype=float), 1e-30)
    best = int(np.argmax(density))
    return float(thresholds[best]), float(density[best])


class Expectations:
    """The rates to expect in any subset of a catalog's rows, of which some pass a cut.

    Every rate is a function of the sum Σ c y, where y is 1 for a real row. So one method, `error`, gives all
    their errors.
    """

    def __init__(self, probabilities: Probabilities, passes: Array, shotid: Array | None) -> None:
        from scipy.special import stdtrit

        self._chance, self._passes = probabilities.values, passes
        self._scored, self._known = np.isfinite(probabilities.variables["score"]), np.isfinite(self._chance)
        self._unseen = UNSEEN if probabilities.calibration.kind == "repeats" else 0
        self._shot = None if shotid is None else np.unique(shotid, return_inverse=True)[1].astype(np.int32)
        # A few rows stand for all in the bootstrap. `_redrawn` is each row's place among them, or -1.
        kinds = [np.flatnonzero(self._known & (passes == passing)) for passing in (True, False)]
        few = [thinned(rows, _MOST_REDRAWN) for rows in kinds]
        self._redrawn = np.full(len(passes), -1, np.int32)
        self._redrawn[np.concatenate(few)] = np.arange(sum(map(len, few)))
        self._changes = probabilities.changes(np.concatenate(few))
        fit = max(probabilities.fits, key=probabilities.fits.__getitem__)
        self._shot_variance, groups = fit.shot_variance, max(fit.groups, 2)
        # A bootstrap of n shots has (n - 1) / n of the true variance, and is itself as uncertain as
        # Student's t.
        self._unbiased, self._over_normal = groups / (groups - 1), stdtrit(groups - 1, 0.975) / 1.96

    def error(self, rows: Array, factors: Array) -> float:
        """The standard error with which Σ ``factors`` × probability over some rows estimates the true sum.

        Its parts are the calibration's sample, the rows' own chance, and what the rows of a shot share.
        """
        redrawn, change = self._redrawn[rows], np.zeros(self._changes.shape[1])
        for kind in (self._passes[rows], ~self._passes[rows]):
            few = np.flatnonzero(kind & (redrawn >= 0))
            if total := np.abs(factors[few]).sum():
                change += factors[few] @ self._changes[redrawn[few]] * (np.abs(factors[kind]).sum() / total)
        spread = factors * self._chance[rows] * (1 - self._chance[rows])
        variance = self._unbiased * change.var() + spread @ factors
        if self._shot is not None:
            variance += self._shot_variance * np.sum(np.bincount(self._shot[rows], spread) ** 2)
        return float(np.sqrt(variance))

    def _with_interval(self, key: str, value: float, error: float) -> dict[str, Any]:
        low, high = interval_of_share(value, error * self._over_normal)
        # Real lines that a second night cannot see add to the purity. They seldom pass, so they take from
        # the completeness.
        if key == "completeness":
            low *= 1 - self._unseen
        else:
            high = min(1.0, high * (1 + self._unseen))
        return {key: value, f"{key}_interval": [low, high]}

    def real_share(self, *, weighted: bool = False) -> tuple[float, float]:
        """The real rows' share of all rows, or of their summed probability; and its standard error."""
        rows = np.flatnonzero(self._known)
        weight = self._chance[rows] if weighted else np.ones(len(rows), np.float32)
        weight = weight / weight.sum(dtype=float)
        return float(weight @ self._chance[rows]), self.error(rows, weight)

    def of(self, rows: Array, word: str = "purity") -> dict[str, Any]:
        """What to expect of some rows, with 95% intervals. ``word`` is the purity's key.

        A rate is None if it would rest on a handful of rows, or if too many of its rows have no probability.
        """
        rows = rows[self._scored[rows]]
        candidates, selected = len(rows), int(np.count_nonzero(self._passes[rows]))
        expected: dict[str, Any] = {"candidates": candidates, "selected": selected}
        for key in (word, "completeness"):
            expected |= {key: None, f"{key}_interval": []}
        expected |= {"mean_weight": None, "mean_weight_of_real": None}
        rows = rows[self._known[rows]]
        chance, passes = self._chance[rows].astype(float), self._passes[rows]
        real, real_passing, passing = chance.sum(), chance[passes].sum(), np.count_nonzero(passes)
        if passing >= max(FEWEST_FOR_A_RATE, (1 - _MOST_UNKNOWN) * selected):
            error = self.error(rows[passes], np.full(passing, 1 / passing))
            expected |= self._with_interval(word, float(real_passing / passing), error)
        if len(rows) >= max(FEWEST_FOR_A_RATE, (1 - _MOST_UNKNOWN) * candidates):
            expected["mean_weight"] = float(real / candidates)
            expected["mean_weight_of_real"] = float(chance @ chance / real)
            if real >= FEWEST_FOR_A_RATE:
                completeness = float(real_passing / real)
                error = self.error(rows, (passes - completeness) / real)
                expected |= self._with_interval("completeness", completeness, error)
        return expected
