"""Which of a release's rows pass: the threshold, given or chosen for a goal, and the cuts beside it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE, SLICES, lowest_threshold, redshift_bin
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import tell
from hetdex_cnn.core.status import DEE_MEAN, PROBABILITY

#: The release's name for the score.
P_CNN = "p_cnn"
#: The threshold that the public catalog recommends.
PUBLIC_THRESHOLD = 0.5


@dataclass(frozen=True)
class Criteria:
    """What the user asks of the passing rows. The fields are `make_release`'s parameters."""

    threshold: float | None = None
    purity: float | None = None
    each_slice: bool = False
    cut_on: str = P_CNN
    min_dee_mean: float | None = None
    min_p_conf: float | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and self.purity is not None:
            raise InputError("Give `threshold=` or `purity=`, not both.")
        for name in ("threshold", "min_dee_mean", "min_p_conf"):
            if (value := getattr(self, name)) is not None and not 0 <= value <= 1:
                raise InputError(f"`{name}=` must be 0 to 1, not {value}.")
        if self.purity is not None and not 0 < self.purity < 1:
            raise InputError(f"`purity=` must lie between 0 and 1, such as 0.9, not {self.purity}.")
        if self.each_slice and self.purity is None:
            raise InputError("`each_slice=True` needs a goal in `purity=`.")
        if self.cut_on not in (P_CNN, PROBABILITY):
            raise InputError(f"`cut_on=` must be {P_CNN} or {PROBABILITY}, not {self.cut_on}.")

    @property
    def needs_probabilities(self) -> bool:
        return self.purity is not None or self.cut_on == PROBABILITY

    @property
    def further_limits(self) -> dict[str, float]:
        """The lowest passing value of each other statistic that is cut on."""
        limits = {DEE_MEAN: self.min_dee_mean, "p_conf": self.min_p_conf}
        return {name: limit for name, limit in limits.items() if limit is not None}


@dataclass
class Passing:
    mask: Array
    #: The one threshold; or None, and one for each redshift slice.
    threshold: float | None
    slice_thresholds: dict[str, float] = field(default_factory=dict)
    #: The whole rule in words.
    rule: str = ""


def _further_cuts(columns: Mapping[str, Array], limits: Mapping[str, float]) -> Array:
    """The rows that pass the other statistics. Those only reject, so a row with no value passes."""
    eligible = np.ones(len(columns[P_CNN]), bool)
    for name, limit in limits.items():
        if name not in columns:
            raise InputError(f"There is no {name} to cut on, in the catalog or in `scores=`.")
        values = columns[name]
        if np.any(values > 1):
            raise InputError(
                f"{name} runs up to {np.nanmax(values):g}. It must be 0 to 1, and not in percent."
            )
        if not np.any(values >= 0):
            raise InputError(f"No selected row has a {name}, so `min_{name}=` has nothing to cut on.")
        eligible &= ~((values >= 0) & (values < np.float32(limit)))
    return eligible


def _meet_goal(columns: Mapping[str, Array], rows: Array, criteria: Criteria, place: str, word: str) -> float:
    assert criteria.purity is not None
    probability = columns[PROBABILITY][rows]
    if len(probability) < FEWEST_FOR_A_RATE:
        raise InputError(
            f"Only {len(probability)} rows of {place} could pass, which is too few to reach a {word}."
        )
    threshold, most = lowest_threshold(columns[criteria.cut_on][rows], probability, criteria.purity)
    if threshold is None:
        hint = (
            f' A threshold with `cut_on="{PROBABILITY}"` may reach more.' if criteria.cut_on == P_CNN else ""
        )
        raise InputError(
            f"No threshold gives {place} an expected {word} of {criteria.purity:g}. The most is "
            f"{np.floor(most * 1000) / 1000:g}.{hint}"
        )
    return threshold


def _by_slice(columns: Mapping[str, Array], eligible: Array, criteria: Criteria, word: str) -> Passing:
    bins = redshift_bin(columns["z_hetdex"])
    passing = Passing(np.zeros(len(eligible), bool), None)
    for name, span in SLICES.items():
        rows = eligible & (bins >= span.start) & (bins < span.stop)
        if rows.any():
            passing.slice_thresholds[name] = _meet_goal(columns, rows, criteria, name, word)
            passing.mask |= rows & (columns[criteria.cut_on] >= np.float32(passing.slice_thresholds[name]))
    return passing


def choose_passing(columns: Mapping[str, Array], criteria: Criteria, word: str = "purity") -> Passing:
    """Apply the criteria to a release's columns. ``word`` is what messages call the goal."""
    eligible = _further_cuts(columns, criteria.further_limits)
    for name in criteria.further_limits:
        if lacking := np.count_nonzero(~(columns[name] >= 0)):
            tell(f"{lacking:,} selected rows have no {name}, and are not cut by it")
    eligible &= ~np.isnan(columns[PROBABILITY if criteria.needs_probabilities else P_CNN])
    if criteria.purity is not None and not eligible.any():
        raise InputError(f"No row with a probability passes the other cuts, so there is no {word} to reach.")
    if criteria.each_slice:
        passing = _by_slice(columns, eligible, criteria, word)
        limits = ", ".join(f"{value:.7g} at {name}" for name, value in passing.slice_thresholds.items())
    else:
        threshold = PUBLIC_THRESHOLD if criteria.threshold is None else criteria.threshold
        if criteria.purity is not None:
            threshold = _meet_goal(columns, eligible, criteria, "this catalog", word)
        passing = Passing(eligible & (columns[criteria.cut_on] >= np.float32(threshold)), threshold)
        limits = f"{threshold:.7g}"
    further = [f"{name} is not below {limit:g}" for name, limit in criteria.further_limits.items()]
    passing.rule = " and ".join([f"{criteria.cut_on} is at least {limits}", *further])
    return passing


def changes(columns: Mapping[str, Array], previous: Array, passes: Array, criteria: Criteria) -> Array:
    """+1 for a row that is gained over the public cut on its ``previous`` score, -1 for one lost, else 0.

    The cuts on the other statistics are made on both sides, so that only the score and its threshold count.
    """
    passed = _further_cuts(columns, criteria.further_limits) & (previous >= PUBLIC_THRESHOLD)
    return passes.astype(np.int16) - passed
