"""What a calibration says of one catalog."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.summary import Note

#: How many plausible sets of probabilities `Estimate.redraw` gives.
DRAWS = 300
#: Fewer rows than this cannot tell their own shares.
FEWEST_TO_FIT = 200
#: With fewer than this, not even a cut on the score would show.
FEWEST_TO_TEST = 50
#: The share of a catalog that may lie at the wrong score, beyond what chance explains.
MOST_MISFIT = 0.05
#: The `Pin` that asks for the shares of the calibration's own sample.
OWN_SHARES = "calibration"
#: Where an estimate's shares come from, as its record says.
FITTED, PINNED, TOO_FEW = "fitted", "pinned", "too few rows"
#: Shares that are not to be fitted: `OWN_SHARES`, a real share, or an earlier `Estimate.record`.
Pin: TypeAlias = str | float | dict[str, Any]


class NoMixtureError(InputError):
    """A catalog's scores are not a mixture of a calibration's classes."""

    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"The scores are not a mixture of the calibration's classes: {evidence}. So they give no "
            "probabilities and no purity. If the rows were cut on the score, use the uncut catalog, or pin "
            "its fit with `shares=FILE`. Otherwise calibrate on data like these."
        )


@dataclass
class Estimate:
    """Probabilities for a catalog's rows.

    Attributes
    ----------
    probability
        float32, that each row is real. NaN for an unscored row, and outside the calibrated range.
    redraw
        Given the indices of some rows that have a probability, (`DRAWS`, rows) other values that the
        errors of the calibration and of the shares allow. Draw k is the same world in every call.
    record
        The fit, as plain JSON. It can be given back as a `Pin`.
    notes
        What the user should be told.
    """

    probability: Array
    redraw: Callable[[Array], Array]
    record: dict[str, Any]
    notes: list[Note]

    @classmethod
    def described(
        cls, probability: Array, redraw: Callable[[Array], Array], record: dict[str, Any], notes: list[Note]
    ) -> Estimate:
        """The estimate, with the rows' real share and its standard error added to the record."""
        rows = np.flatnonzero(np.isfinite(probability))
        record = {
            **record,
            "pinned": record.get("shares") == PINNED,
            "rows": len(rows),
            "real_share": None,
            "real_share_error": None,
        }
        if len(rows):
            some = thinned(rows, 5000)
            chance = probability[some]
            variance = np.mean((redraw(some).mean(axis=1) - chance.mean()) ** 2)
            variance += np.mean(chance * (1 - chance)) / len(rows)
            record["real_share"] = round(float(probability[rows].mean(dtype=float)), 4)
            record["real_share_error"] = round(float(np.sqrt(variance)), 4)
        return cls(probability, redraw, record, notes)

    @classmethod
    def empty(cls, rows: int, record: dict[str, Any], notes: list[Note]) -> Estimate:
        """That of a catalog of which no row gets a probability."""
        return cls.described(np.full(rows, np.nan, np.float32), lambda _: np.zeros((DRAWS, 0)), record, notes)

    @property
    def real_share(self) -> float | None:
        """The mean probability."""
        return self.record["real_share"]

    @property
    def real_share_error(self) -> float | None:
        """Its standard error, as an estimate of the share of these rows that is real."""
        return self.record["real_share_error"]


def thinned(rows: Array, most: int) -> Array:
    """At most ``most`` of the rows, evenly spread."""
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(int)]


def too_few_note(rows: int) -> Note:
    return Note.warning(
        f"fewer than {FEWEST_TO_FIT} rows ({rows}) cannot tell their own share of real lines, so cnn_prob "
        "takes the calibration's. `shares=FILE` takes that of a whole catalog instead"
    )


def uncovered_notes(rows: int) -> list[Note]:
    text = f"{rows:,} scored rows lie outside the calibrated S/N or wavelengths, and have no cnn_prob"
    return [Note.warning(text)] if rows else []
