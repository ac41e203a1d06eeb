"""The bits of ``cnn_status``."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array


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
