"""A release's probabilities, and what they say of its purity, completeness and weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError, ModelError
from hetdex_cnn.model.locate import model_behind
from hetdex_cnn.release.passing import P_CNN, Criteria, Passing
from hetdex_cnn.release.selection import Candidates
from hetdex_cnn.scores.probability import calibration_for, describe
from hetdex_cnn.stats.calibration import KINDS
from hetdex_cnn.stats.estimate import Estimate, NoMixtureError, Pin
from hetdex_cnn.stats.metrics import FEWEST_FOR_A_RATE
from hetdex_cnn.stats.purity import SLICES, Expectations
from hetdex_cnn.stats.weights import best_cut, effective_density
from hetdex_cnn.summary import Note

if TYPE_CHECKING:
    from hetdex_cnn.model.ensemble import ModelLike

#: A goal counts as met only if the 95% interval reaches no farther than this below it.
GOAL_MARGIN = 0.05


@dataclass
class Probabilities:
    """The estimate for a release's rows, and the probabilities from each other set of templates."""

    model_name: str
    estimate: Estimate
    alternatives: dict[str, Array]
    notes: list[Note]

    @property
    def measures(self) -> str:
        """What the mean probability of the passing rows is: "purity", or "agreement with" someone."""
        return KINDS[self.estimate.record["kind"]][1]

    @property
    def key(self) -> str:
        """That, as a key of ``release.json``."""
        return self.measures.split()[0]

    @property
    def real_means(self) -> str:
        """What the probability is of: that a line is "real", or "kept by a volunteer", say."""
        return KINDS[self.estimate.record["kind"]][0]

    def caveats(self, criteria: Criteria) -> list[Note]:
        """What these probabilities cannot promise of the criteria. What they cannot do at all is refused."""
        if criteria.each_slice and not self.by_wavelength:
            raise InputError(
                "`each_slice=True` needs wavelengths, in the catalog and in a calibration of version 2."
            )
        notes = []
        if criteria.purity is not None and self.key != "purity":
            notes.append(
                Note.warning(f"with this calibration the goal is one of {self.measures}, not of real lines")
            )
        if self.key == "purity" and len(self.estimate.record["classes"]) == 2:
            notes.append(
                Note(
                    "the calibration has one false class, so the intervals assume its mix of noise peaks "
                    "and artifacts. Labels with a column family let that mix be fitted"
                )
            )
        if criteria.further_limits:
            names = " and ".join(criteria.further_limits)
            notes.append(
                Note(f"the {self.measures} leaves out what {names} may add, so it errs on the low side")
            )
        return notes

    @property
    def by_wavelength(self) -> bool:
        """Whether the probabilities follow the wavelength, and so hold in bins of redshift."""
        return "wave" in self.estimate.record["measurements"]


def estimate_probabilities(
    columns: Mapping[str, Array],
    candidates: Candidates,
    made_by: Mapping[str, Any],
    name: ModelLike | None,
    pin: Pin | None,
) -> Probabilities:
    """Probabilities for the release's own selection, or an error that says why there can be none.

    ``made_by`` is the scores' provenance, and ``name`` the model that the user named, if any.
    """
    model = model_behind(made_by, name, made_by["simulated"])
    calibration = calibration_for(model, made_by)
    if "sn" not in columns or np.isnan(columns["sn"]).all():
        raise InputError("Probabilities need each row's sn, and the catalog has none.")
    score, cuts = columns[P_CNN], candidates.cuts_to_follow(calibration.cuts)
    estimate = calibration.estimate(score, columns, pin, cuts)
    if (outside := np.count_nonzero(np.isnan(estimate.probability) & ~np.isnan(score))) > 0.01 * len(score):
        raise ModelError(
            f"The calibration of {model.name} does not reach the S/N or wavelength of {outside:,} rows."
        )
    notes, alternatives = describe(estimate, calibration.simulated, made_by["simulated"]), {}
    for variant, other in calibration.alternatives().items() if pin is None else ():
        try:
            alternatives[variant] = other.estimate(score, columns, None, cuts).probability
        except NoMixtureError:
            notes.append(Note(f"the scores rule out the templates {variant!r}, which the range leaves out"))
    return Probabilities(model.name, estimate, alternatives, notes)


def expect(
    probabilities: Probabilities, columns: Mapping[str, Array], passing: Passing, criteria: Criteria
) -> dict[str, Any]:
    """The part of ``release.json`` that holds purity and completeness, for all rows and for subsets."""
    estimate, key = probabilities.estimate, probabilities.key
    z = columns.get("z_hetdex", np.full(len(passing.mask), np.nan))
    cells = Expectations(estimate, columns["sn"], z, passing.mask, list(probabilities.alternatives.values()))
    by_regime = {name: cells.of(regime=name, word=key) for name in ("low", "high")}
    by_regime = {name: row for name, row in by_regime.items() if row["candidates"]}
    subsets = {"all": cells.of(word=key), **{f"{name} S/N": row for name, row in by_regime.items()}}
    for name, bins in SLICES.items():
        subsets[name] = cells.of(bins, word=key, withheld=not probabilities.by_wavelength)
    expected = [{"subset": name, **row} for name, row in subsets.items()]
    return {
        "measures": probabilities.measures,
        "calibration": probabilities.model_name,
        "made_of": estimate.record["made_of"],
        "templates": list(probabilities.alternatives),
        "goal": criteria.purity,
        "threshold": passing.threshold,
        "real_share": estimate.real_share,
        "real_share_error": estimate.real_share_error,
        "real_fraction": {name: row["mean_weight"] for name, row in by_regime.items()},
        "expected": expected,
        "by_redshift": cells.by_redshift(key) if probabilities.by_wavelength else [],
    }


def doubts_of_goal(expectation: Mapping[str, Any], key: str, passing: Passing) -> list[Note]:
    """A warning for the catalog, or for each slice with a threshold, whose interval leaves the goal open.

    ``expectation`` is the result of `expect` for a release with a goal, and ``key`` is the purity's.
    """
    goal, doubts = expectation["goal"], []
    for row in expectation["expected"]:
        interval = row[f"{key}_interval"]
        if row["subset"] in (passing.slice_thresholds or ["all"]) and interval[0] < goal - GOAL_MARGIN:
            place = f" at {row['subset']}" if passing.slice_thresholds else ""
            doubts.append(
                Note.warning(
                    f"the goal of {goal:g} is not known to be met{place}: the {expectation['measures']} may "
                    f"be anywhere from {interval[0]:.2f} to {interval[1]:.2f}. Quote that range, not the goal"
                )
            )
    return doubts


def compare_choices(probability: Array, score: Array, passes: Array) -> dict[str, Any] | None:
    """The expected effective density of each way to use the release, and the best cut on the score."""
    known = np.isfinite(probability)
    chance = probability[known]
    if len(chance) < FEWEST_FOR_A_RATE:
        return None
    threshold, density = best_cut(score[known], chance)
    densities = {
        "no cut": effective_density(np.ones(len(chance)), chance),
        "flag_pass": effective_density(passes[known], chance),
        "best cut on p_cnn": density,
        "cnn_prob as the weight": effective_density(chance, chance),
    }
    return {"effective_density": densities, "best_threshold": threshold}
