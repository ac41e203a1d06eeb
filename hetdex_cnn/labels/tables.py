"""Tables of labels, as training, calibration and evaluation take them."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.labels.votes import read_dee_prob
from hetdex_cnn.tableio.read import UserTable, read_table
from hetdex_cnn.util.arrays import first_few

log = logging.getLogger(__name__)


#: The column with which `label` marks its tables. Unlike a header keyword, it survives CSV.
BY_EYE = "chosen_by_eye"


@dataclass
class Labels:
    """Distinct, rising ids, each with its label and its row of the table."""

    table: UserTable
    detectid: Array
    label: Array
    row: Array

    @property
    def by_eye(self) -> bool:
        return self.table.find(BY_EYE) is not None


def read_labels(source: Any, *, soft: bool = False) -> Labels:
    """``label`` is 1 or 0, and blank or -1 where there is none. With ``soft``, ``dee_prob`` may stand in."""
    table = read_table(source)
    ids = table.ids()
    label = read_dee_prob(table, ids)[0] if soft and not table.find("label") else table.numbers("label")
    known = np.flatnonzero(~np.isnan(label) & (label != -1))
    if len(known) < len(ids):
        log.warning("%s: %s rows have no label, and are left out", table.origin, f"{len(ids) - len(known):,}")
    wrong = known[~((label >= 0) & (label <= 1) if soft else (label == 0) | (label == 1))[known]]
    if len(wrong):
        raise InputError(
            f"{table.origin}: label is {label[wrong[0]]:g} for detectid {ids[wrong[0]]}; expected 0 or 1."
        )
    distinct, first, back = np.unique(ids[known], return_index=True, return_inverse=True)
    row = known[first]
    if len(clash := np.unique(ids[known][label[known] != label[row][back]])):
        raise InputError(f"{table.origin} has conflicting labels for {len(clash):,} ids: {first_few(clash)}.")
    if len(distinct) == 0:
        raise InputError(f"{table.origin} has no labelled rows.")
    if len(distinct) < len(known):
        log.warning(
            "%s: %s repeated rows agree, and are used once", table.origin, f"{len(known) - len(row):,}"
        )
    return Labels(table, distinct, label[row], row)
