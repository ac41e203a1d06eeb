"""Labelled cutouts: a label table, checked and joined to its pixels."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, Progress, no_progress
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.cutouts.gather import gather
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.source import Targets
from hetdex_cnn.errors import InputError
from hetdex_cnn.labels.tables import Labels
from hetdex_cnn.status import MEANINGS, UNSCORED, count_bits, usable
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.util.arrays import first_few, match

log = logging.getLogger(__name__)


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
def labelled_candidates(source: Any, labels: Labels, selection: Selection) -> Iterator[Targets]:
    wanted = selection.ids()
    detectid = labels.detectid if wanted is None else np.intersect1d(labels.detectid, wanted)
    with select(source, dataclasses.replace(selection, detectid=detectid)) as candidates:
        if len(candidates) == 0:
            raise InputError("No labelled row is in the selection.")
        candidates.check(Request())
        yield candidates


def load_sample(
    candidates: Targets,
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
            first_few(cutouts.detectid[~good]),
        )
    if unknown := np.count_nonzero(np.isnan(sn[good])):
        log.warning("%s labelled rows have no S/N, so they belong to neither regime", f"{unknown:,}")
    sample = Sample(cutouts, labels.label[at], sn, labels.row[at], dropped)
    return sample if good.all() else sample[good]
