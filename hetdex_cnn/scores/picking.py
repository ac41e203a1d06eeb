"""Which candidates a person should look at."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.errors import InputError

WAYS = ("doubtful", "range", "list", "random")
#: About an hour's work.
USUAL_NUMBER = 300
#: A page of this many takes about 70 MB.
MOST_CANDIDATES = 5000
#: In a condition, the columns that say how a candidate looks to a model or to people.
_OPINIONS = re.compile(r"cnn|dee_|p_conf|plya|vis_class|\blabel\b", re.IGNORECASE)


@dataclass(frozen=True)
class Picking:
    """One of the `WAYS` to pick, with its settings."""

    way: str
    n: int | None
    between: tuple[float, float] | None
    threshold: float

    def __post_init__(self) -> None:
        if self.way not in WAYS:
            raise InputError(f"`pick=` is one of {', '.join(WAYS)}, not {self.way!r}.")
        if self.n is not None and not (
            isinstance(self.n, int | np.integer) and 1 <= self.n <= MOST_CANDIDATES
        ):
            raise InputError(f"A page holds 1 to {MOST_CANDIDATES:,} candidates, not {self.n}. Make several.")
        if (self.way == "range") != (self.between is not None):
            raise InputError('`between=` and `pick="range"` go together, and with no other way to pick.')
        if self.between is not None and not (
            len(self.between) == 2 and 0 <= self.between[0] <= self.between[1] <= 1
        ):
            raise InputError(f"`between=` takes a lowest and a highest score of 0 to 1, not {self.between}.")
        if not 0 <= self.threshold <= 1:
            raise InputError(f"`threshold=` is a score of 0 to 1, not {self.threshold}.")

    @property
    def needs_scores(self) -> bool:
        return self.way in ("doubtful", "range")

    def by_score(self, score: Array, rng: np.random.Generator) -> Array:
        """Rows with the most doubtful first; or, for a range, a random sample of it by rising score."""
        rows = np.flatnonzero(np.isfinite(score))
        if len(rows) == 0:
            raise InputError(f"None of the {len(score):,} candidates has a score to be picked by.")
        if self.between is None:
            return rows[
                np.argsort(np.abs(score[rows] - self.threshold), kind="stable")[: self.n or USUAL_NUMBER]
            ]
        low, high = np.array(self.between, np.float32)  # the scores' own precision
        rows = rows[(score[rows].astype(np.float32) >= low) & (score[rows].astype(np.float32) <= high)]
        if len(rows) == 0:
            raise InputError(f"None of the {len(score):,} candidates has a score of {low:g} to {high:g}.")
        rows = rows[self._sample(len(rows), rng)]
        return rows[np.argsort(score[rows], kind="stable")]

    def without_scores(self, candidates: int, rng: np.random.Generator) -> Array:
        """The rows of a list or of a random sample, in the input's order."""
        if self.way == "random":
            return self._sample(candidates, rng)
        if self.n is None and candidates > MOST_CANDIDATES:
            raise InputError(
                f"The list has {candidates:,} candidates, and a page holds {MOST_CANDIDATES:,}. Split it."
            )
        return np.arange(min(candidates, self.n or candidates))

    def _sample(self, candidates: int, rng: np.random.Generator) -> Array:
        return np.sort(rng.choice(candidates, min(candidates, self.n or USUAL_NUMBER), replace=False))

    def recorded_as(self, selection: Selection, is_list: bool) -> str:
        """What the labels say of how their rows were picked.

        Only "random" labels may calibrate. So a random sample of somebody's list, or of rows chosen by
        their score, is recorded as the list or the range that it comes from.
        """
        if self.way != "random":
            return self.way
        if is_list:
            return "list"
        return "range" if _OPINIONS.search(selection.where or "") else "random"

    def describe(self, picked: int, candidates: int) -> str:
        """A sentence for the reviewer."""
        of_all = f"{picked:,} of {candidates:,} candidates"
        if self.between is not None:
            return f"{of_all}, with scores of {self.between[0]:g} to {self.between[1]:g}."
        return {
            "doubtful": f"The most doubtful {of_all}: those whose scores lie nearest {self.threshold:g}.",
            "list": f"{of_all} in a list.",
            "random": f"{of_all}, drawn at random.",
        }[self.way]
