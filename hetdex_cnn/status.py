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

#: Upstream's catalogs read a score of exactly 1.0 as "unscored", so ours stop one float32 short of it.
HIGHEST_SCORE = np.nextafter(np.float32(1), np.float32(0))


#: The bits that forbid a score.
UNSCORED = Status.EDGE.value - 1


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
