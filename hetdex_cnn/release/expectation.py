"""What a release's probabilities say of its purity, completeness and weights."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from hetdex_cnn.calibration.purity import (
    FEWEST_FOR_A_RATE,
    REDSHIFT_EDGES,
    SLICES,
    Expectations,
    best_cut,
    effective_density,
    redshift_bin,
)
from hetdex_cnn.calibration.sample import KINDS, Probabilities
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import groups
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import Note, tell, warn
from hetdex_cnn.release.passing import P_CNN, PUBLIC_THRESHOLD, Criteria, Passing
from hetdex_cnn.survey.constants import LYMAN_ALPHA, regimes
from hetdex_cnn.survey.selection import Candidates

#: A goal counts as met only if the 95% interval reaches no farther than this below it.
GOAL_MARGIN = 0.05
#: The report's bins of redshift are widened until they hold this many passing rows on average.
_PASSING_IN_A_BIN = 50
_DEPTHS = ("deepest quarter", "second quarter", "third quarter", "shallowest quarter")


def follows(probabilities: Probabilities, variable: str) -> bool:
    """Whether the probabilities allow for a variable, and so hold in bins of it."""
    return any(variable in fit.curve.terms.axes for fit in probabilities.fits)


def state_caveats(probabilities: Probabilities, criteria: Criteria, candidates: Candidates) -> None:
    """Say what these probabilities cannot promise of the criteria. What they cannot do at all is refused."""
    sample = probabilities.calibration
    for note in probabilities.notes:
        tell(note)
    measures = KINDS[sample.kind].measures
    if criteria.each_slice and not follows(probabilities, "wave"):
        raise InputError("`each_slice=True` needs wavelengths, in the catalog and in the calibration.")
    if criteria.purity is not None and measures != "purity":
        warn(f"with this calibration the goal is one of {measures}, not of real lines")
    if sample.shot is None:
        text = (
            "the calibration's sample has no shots, so its bootstrap is by rows, and the intervals are too "
            "narrow"
        )
        tell(text + " by whatever a shot's rows share")
    if unknown := [name for name, taken in candidates.shaping.items() if taken and name not in sample.cuts]:
        warn(
            f"the calibration's sample has not been through these cuts, so the {measures} leaves out "
            f"what they add or take: {', '.join(unknown)}. Calibrate on a catalog with the same "
            f"columns, and with the same `where=`"
        )
    if criteria.further_limits:
        names = " and ".join(criteria.further_limits)
        tell(f"the {measures} leaves out what {names} may add, so it errs on the low side")


class Expected:
    """The parts of a release that rest on probabilities."""

    def __init__(self, probabilities: Probabilities, columns: Mapping[str, Array], passing: Passing) -> None:
        self._probabilities, self._columns, self._passing = probabilities, columns, passing
        self.measures = KINDS[probabilities.calibration.kind].measures
        #: "purity" or "agreement", as a key of ``release.json``.
        self.key = self.measures.split()[0]
        self._rates = Expectations(probabilities, passing.mask, columns.get("shotid"))

    def _in_bins(self, number: Array | None, count: int) -> list[dict[str, Any]]:
        """The rates of the rows with each ``number`` below ``count``; empty ones, if there are no numbers."""
        members = {} if number is None else {int(number[rows[0]]): rows for rows in groups(number)}
        return [self._rates.of(members.get(k, np.zeros(0, int)), self.key) for k in range(count)]

    def summary(self, model_name: str, goal: float | None) -> dict[str, Any]:
        """Purity and completeness, for all rows and for subsets."""
        n = len(self._passing.mask)
        masks = regimes(self._columns.get("sn", np.full(n, np.nan)))
        by_regime = {name: self._rates.of(np.flatnonzero(masks[name]), self.key) for name in ("low", "high")}
        by_regime = {name: row for name, row in by_regime.items() if row["candidates"]}
        bins = redshift_bin(self._columns["z_hetdex"]) if follows(self._probabilities, "wave") else None
        subsets = {
            "all": self._rates.of(np.arange(n), self.key),
            **{f"{name} S/N": row for name, row in by_regime.items()},
            **dict(
                zip(SLICES, self._in_bins(None if bins is None else bins // 16, len(SLICES)), strict=True)
            ),
        }
        doubts = [] if goal is None else self._doubts(subsets, goal)
        for doubt in doubts:
            tell(doubt)
        fine, step = [] if bins is None else self._by_redshift(bins, 1), 1
        while step < 16 and self._passing.mask.sum() * step < _PASSING_IN_A_BIN * len(fine):
            step *= 2
        real_share, error = self._rates.real_share()
        return {
            "measures": self.measures,
            "calibration": model_name,
            "made_of": self._probabilities.calibration.made_of,
            "at_least": self._probabilities.calibration.kind == "repeats",
            "goal": goal,
            "goal_is_met": None if goal is None else not doubts,
            "threshold": self._passing.threshold,
            "real_share": real_share,
            "real_share_error": error,
            "real_fraction": {name: row["mean_weight"] for name, row in by_regime.items()},
            "expected": [{"subset": name, **row} for name, row in subsets.items()],
            "public_cut": self._public_cut(),
            "by_redshift": fine,
            "by_wide_redshift": fine if bins is None or step == 1 else self._by_redshift(bins, step),
            "by_depth": self._by_depth() if follows(self._probabilities, "noise") else [],
        }

    def _public_cut(self) -> dict[str, Any] | None:
        """The rates of the collaboration's own cut on the score, if that passes other rows than ours."""
        passes = self._columns[P_CNN] >= PUBLIC_THRESHOLD
        if np.array_equal(passes, self._passing.mask):
            return None
        rates = Expectations(self._probabilities, passes, self._columns.get("shotid"))
        return rates.of(np.arange(len(passes)), self.key)

    def _by_redshift(self, bins: Array, step: int) -> list[dict[str, Any]]:
        """In bins that each join ``step`` of the finest."""
        edges = REDSHIFT_EDGES[::step].round(3).tolist()
        table = self._in_bins(bins // step, len(edges) - 1)
        for row, (low, high) in zip(table, itertools.pairwise(edges), strict=True):
            row |= {"z": [low, high], "wave": round(LYMAN_ALPHA * (1 + (low + high) / 2), 1)}
            row["contamination"] = None if row[self.key] is None else 1 - row[self.key]
            row["contamination_interval"] = [1 - end for end in reversed(row[f"{self.key}_interval"])]
            if follows(self._probabilities, "noise"):
                row["typical_noise"] = float(
                    np.exp(self._probabilities.calibration.typical_noise(row["wave"]))
                )
        return table

    def _by_depth(self) -> list[dict[str, Any]]:
        """In quarters of the local noise, over the typical noise at the same wavelength."""
        noise = np.exp(self._probabilities.variables["noise"])
        edges = np.nanquantile(noise, np.linspace(0, 1, len(_DEPTHS) + 1)).tolist()
        quarter = np.where(np.isnan(noise), -1, np.digitize(noise, edges[1:-1])).astype(np.int8)
        rows = zip(_DEPTHS, itertools.pairwise(edges), self._in_bins(quarter, len(_DEPTHS)), strict=True)
        return [{"subset": name, "relative_noise": list(span), **row} for name, span, row in rows]

    def by_shot(self) -> dict[str, Array] | None:
        """The columns of ``shots.fits``; None unless the probabilities can tell one shot from another."""
        if "shotid" not in self._columns or not follows(self._probabilities, "noise"):
            return None
        shots, number = np.unique(self._columns["shotid"], return_inverse=True)
        chance, noise = (
            np.nan_to_num(self._probabilities.values),
            np.exp(self._probabilities.variables["noise"]),
        )
        passes, passes_known = self._passing.mask, self._passing.mask & (chance > 0)

        def total(values: Array) -> Array:
            return np.bincount(number, values)

        with np.errstate(all="ignore"):
            rates = {
                "relative_noise": total(np.nan_to_num(noise)) / total(np.isfinite(noise)),
                self.key: total(chance * passes) / total(passes_known),
                "completeness": total(chance * passes) / total(chance),
                "mean_weight": total(chance) / np.bincount(number),
                "mean_weight_of_real": total(chance**2) / total(chance),
            }
        counts = {
            "shotid": shots,
            "candidates": np.bincount(number),
            "selected": total(passes).astype(np.int64),
        }
        return counts | {name: values.astype(np.float32) for name, values in rates.items()}

    def _doubts(self, subsets: Mapping[str, Any], goal: float) -> list[Note]:
        """A warning for the catalog, or each slice with a threshold, whose interval leaves the goal open."""
        doubts = []
        for name in self._passing.slice_thresholds or ["all"]:
            low, high = subsets[name][f"{self.key}_interval"]
            if low < goal - GOAL_MARGIN:
                doubts.append(
                    Note.warning(
                        f"the goal of {goal:g} is not known to be "
                        f"met{'' if name == 'all' else f' at {name}'}: the {self.measures} may be anywhere "
                        f"from {low:.2f} to {high:.2f}. Quote that range, not the goal"
                    )
                )
        return doubts

    def weights(self) -> dict[str, Any] | None:
        """The effective density of each way to use the release, and how far weights dilute the clustering."""
        known = np.isfinite(self._probabilities.values)
        chance = self._probabilities.values[known]
        if len(chance) < FEWEST_FOR_A_RATE:
            return None
        threshold, density = best_cut(self._columns[P_CNN][known], chance)
        densities = {
            "no cut": effective_density(np.ones(len(chance)), chance),
            "flag_pass": effective_density(self._passing.mask[known], chance),
            "best cut on p_cnn": density,
            "cnn_prob as the weight": effective_density(chance, chance),
        }
        dilution, error = self._rates.real_share(weighted=True)
        return {
            "effective_density": densities,
            "best_threshold": threshold,
            "dilution": dilution,
            "dilution_error": error,
        }
