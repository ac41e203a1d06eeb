"""What a run did."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import printable
from hetdex_cnn.status import Status, count_bits, usable


class Note(str):
    """A remark on a run. It is its own text, and has a level.

    Attributes
    ----------
    level : int
        ``logging.INFO``, or ``logging.WARNING`` for what the user should act on.
    """

    level: int

    def __new__(cls, text: str, level: int = logging.INFO) -> Note:
        note = super().__new__(cls, printable(text))
        note.level = level
        return note

    @classmethod
    def warning(cls, text: str) -> Note:
        """A note of the level ``logging.WARNING``."""
        return cls(text, logging.WARNING)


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
