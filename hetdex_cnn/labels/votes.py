"""Dark Energy Explorers' words, and ``dee_prob`` from users' tables."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.util.arrays import match, take

if TYPE_CHECKING:
    from hetdex_cnn.tableio.table import UserTable

log = logging.getLogger(__name__)

WORKFLOW = "Fishing for Signal in a Sea of Noise"
KEEP, THROWBACK = "Keep this Galaxy", "Throwback"
FEWEST_VOTES = 10
#: The share of "keep" votes, under the names that the collaboration's files give it.
DEE_PROB_NAMES = ("dee_prob", "rf_number", "prob")


def read_dee_prob(table: UserTable, detectid: Array) -> tuple[Array, int]:
    """``dee_prob`` for each id, NaN where it has none; and how many voted ids are not among them.

    -1 and blanks mean no votes. Upstream's files repeat ids, and the mean of their values is taken.
    """
    ids = table.ids()
    values = table.measured(*DEE_PROB_NAMES)
    voted = ~(np.isnan(values) | (values == -1))
    wrong = voted & ~((values >= 0) & (values <= 1))
    if wrong.any():
        row = wrong.argmax()
        raise InputError(
            f"{table.origin}: dee_prob is {values[row]:g} for detectid {ids[row]}; expected 0 to 1, or -1."
        )
    distinct, group, count = np.unique(ids[voted], return_inverse=True, return_counts=True)
    if len(distinct) < voted.sum():
        log.warning(
            "%s: %s ids are repeated, and get the mean of their votes", table.origin, (count > 1).sum()
        )
    means = (np.bincount(group, values[voted], len(distinct)) / count).astype(np.float32)
    return take(means, match(detectid, distinct)), int(np.count_nonzero(match(distinct, detectid) < 0))
