"""The columns that we write, the bits of ``cnn_status``, and the summary of a run."""

from __future__ import annotations

import enum
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.notes import Note, collecting

SCORE, STATUS, DEE_MEAN = "cnn_score", "cnn_status", "dee_mean"
PROBABILITY, SCATTER = "cnn_prob", "cnn_score_err"
UPSTREAM_SCORE = "CNN_Score_2D_Spectra"


def from_model(name: str) -> bool:
    """Whether a column comes from the CNN, and so stands or falls with ``cnn_score``."""
    return name.startswith("cnn_")


class Status(enum.IntFlag):
    """Why a row has no score (bits below 16), or why its score needs care. 0 is good."""

    NO_SHOT = 1
    MISSING = 2
    BLANK = 4
    UNSELECTED = 8
    EDGE = 16
    UNFAMILIAR = 32
    NARROW = 64


MEANINGS = {
    Status.NO_SHOT: "shot file missing or unreadable",
    Status.MISSING: "detection, fibre, image or stored cutout missing",
    Status.BLANK: "blank or non-finite pixels",
    Status.UNSELECTED: "never selected",
    Status.EDGE: "scored, at the detector's edge",
    Status.UNFAMILIAR: "scored, unlike the training data",
    Status.NARROW: "scored, from a narrow cutout",
}

#: Said in place of the meaning of `Status.MISSING`, of rows that could never have had a cutout.
NOT_LINES = "not lines, but stars or other continuum sources"

#: Upstream's catalogs read a score of exactly 1.0 as "unscored", so ours stop one float32 short of it.
HIGHEST_SCORE = np.nextafter(np.float32(1), np.float32(0))


#: The bits that forbid a score.
UNSCORED = Status.EDGE.value - 1

WHY_NOT_ROUGH = (
    "A cutout narrower than 100 columns gives only a rough score, which `score` and `check` show, but which "
    "enters no detection file, calibration or release. Score the shot files, or cutouts of the full width."
)


def is_rough(status: Array) -> Array:
    """True where the score comes from a narrow cutout. From 49 columns, one in six crosses 0.5."""
    return (status & Status.NARROW.value) != 0


def usable(status: Array) -> Array:
    """True where no bit that forbids a score is set."""
    return (status & UNSCORED) == 0


def flag(status: Array, where: Any, bit: Status) -> None:
    """Set ``bit`` in ``status[where]``."""
    status[where] |= np.int32(bit.value)


def count_bits(status: Array) -> dict[Status, int]:
    """How many rows carry each bit; bits that no row carries are left out."""
    counts = {bit: int(np.count_nonzero(status & bit.value)) for bit in Status}
    return {bit: n for bit, n in counts.items() if n}


@dataclass
class Summary:
    """What a run did.

    Attributes
    ----------
    rows : int
        The selected rows.
    good : int
        Those that have a score, or a usable cutout.
    counts : dict
        Rows by `Status` bit.
    not_lines : int
        Of the rows with `Status.MISSING`, the continuum sources, which have no line to score.
    seconds : float
    model : str or None
    reused : int
        Rows that an earlier run had finished.
    missing : list of str
        Input files that were missing or unreadable, or shots with no score table.
    notes : list of Note
    """

    rows: int = 0
    good: int = 0
    counts: dict[Status, int] = field(default_factory=dict)
    seconds: float = 0.0
    model: str | None = None
    reused: int = 0
    missing: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    not_lines: int = 0

    def tally(self, status: Array) -> None:
        """Count the rows, the scored ones, and those with each status bit."""
        self.rows, self.good = len(status), int(np.count_nonzero(usable(status)))
        self.counts = count_bits(status)

    @property
    def complete(self) -> bool:
        """False if some input file was missing or unreadable."""
        return not self.missing and Status.NO_SHOT not in self.counts


@contextmanager
def summarised() -> Iterator[Summary]:
    """A `Summary` of the block, whose notes and seconds fill themselves in."""
    start = time.monotonic()
    with collecting() as notes:
        yield (summary := Summary(notes=notes))
    summary.seconds = time.monotonic() - start
