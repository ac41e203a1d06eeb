"""Labelled cutouts: a label table, checked and joined to its pixels."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.common import Array, Progress, no_progress
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.cutouts.gather import gather
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.source import Candidates, Selection
from hetdex_cnn.errors import InputError
from hetdex_cnn.status import MEANINGS, UNSCORED, count_bits, usable
from hetdex_cnn.survey.arrays import match, some
from hetdex_cnn.survey.layout import redshift
from hetdex_cnn.survey.tables import UserTable, read_table
from hetdex_cnn.survey.votes import read_dee_prob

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
        raise InputError(f"{table.origin} has conflicting labels for {len(clash):,} ids: {some(clash)}.")
    if len(distinct) == 0:
        raise InputError(f"{table.origin} has no labelled rows.")
    if len(distinct) < len(known):
        log.warning(
            "%s: %s repeated rows agree, and are used once", table.origin, f"{len(known) - len(row):,}"
        )
    return Labels(table, distinct, label[row], row)


@dataclass
class Sample:
    """Usable cutouts, with their labels and their rows of the label table."""

    cutouts: Cutouts
    label: Array
    sn: Array
    row: Array
    #: How many labelled rows had no usable cutout, by cause.
    dropped: dict[str, int]

    @property
    def redshift(self) -> Array:
        """That of Lyman-alpha at the cutouts' centre; NaN if they come without wavelengths."""
        wave = self.cutouts.wave
        return np.full(len(self.sn), np.nan) if wave is None else redshift(wave[:, wave.shape[1] // 2])

    def __getitem__(self, rows: Any) -> Sample:
        return Sample(self.cutouts[rows], self.label[rows], self.sn[rows], self.row[rows], self.dropped)


@contextmanager
def labelled_candidates(source: Any, labels: Labels, selection: Selection) -> Iterator[Candidates]:
    wanted = selection.ids()
    detectid = labels.detectid if wanted is None else np.intersect1d(labels.detectid, wanted)
    with select(source, dataclasses.replace(selection, detectid=detectid)) as candidates:
        if len(candidates) == 0:
            raise InputError("No labelled row is in the selection.")
        candidates.check(Request())
        yield candidates


def load_sample(
    candidates: Candidates,
    labels: Labels,
    request: Request,
    jobs: int | None,
    progress: Progress = no_progress,
) -> Sample:
    cutouts, at = (
        gather(candidates, dataclasses.replace(request, wave=True), jobs, None, progress),
        match(candidates.detectid, labels.detectid),
    )
    own = labels.table.optional("sn")
    cutouts.sn = sn = (
        candidates.sn
        if own is None
        else np.where(np.isnan(own[labels.row[at]]), candidates.sn, own[labels.row[at]])
    )
    good = usable(cutouts.status)
    dropped = {MEANINGS[bit]: n for bit, n in count_bits(cutouts.status[~good] & UNSCORED).items()}
    if dropped:
        causes = "; ".join(f"{n:,} {cause}" for cause, n in dropped.items())
        if not good.any():
            raise InputError(f"No labelled row has a usable cutout: {causes}.")
        log.warning(
            "labelled rows without a usable cutout are left out (%s): %s",
            causes,
            some(cutouts.detectid[~good]),
        )
    if unknown := np.count_nonzero(np.isnan(sn[good])):
        log.warning("%s labelled rows have no S/N, so they belong to neither regime", f"{unknown:,}")
    sample = Sample(cutouts, labels.label[at], sn, labels.row[at], dropped)
    return sample if good.all() else sample[good]
