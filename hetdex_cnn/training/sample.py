"""Labelled cutouts: a label table, joined to its pixels and measurements."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, Input, Progress, no_progress
from hetdex_cnn.calibration.sample import COLUMNS
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.places import CatalogRows
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.stream import gather
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.errors import InputError
from hetdex_cnn.labels.tables import Labels
from hetdex_cnn.status import MEANINGS, UNSCORED, count_bits, usable
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.util.arrays import first_few, match

log = logging.getLogger(__name__)


@dataclass
class Sample:
    """Usable cutouts, row for row with their labels. Index it as an array to get some of them."""

    cutouts: Cutouts
    labels: Labels
    #: For each cutout, its place in the arrays of ``labels``.
    index: Array
    #: The measurements that a calibration uses; NaN where unknown.
    columns: dict[str, Array]
    #: How many labelled rows had no usable cutout, by cause.
    dropped: dict[str, int]

    @property
    def label(self) -> Array:
        return self.labels.label[self.index]

    @property
    def row(self) -> Array:
        """Each cutout's row in the label table."""
        return self.labels.row[self.index]

    @property
    def sn(self) -> Array:
        return self.columns["sn"]

    @property
    def redshift(self) -> Array:
        """That of Lyman-alpha at the line's wavelength."""
        return redshift(self.columns["wave"])

    def __getitem__(self, rows: Any) -> Sample:
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Sample(self.cutouts[rows], self.labels, self.index[rows], columns, self.dropped)


@contextmanager
def labelled_candidates(source: Input, labels: Labels, selection: Selection) -> Iterator[Targets]:
    """The selected rows of an input that have a label. Their files are open until the block ends."""
    wanted = selection.ids()
    detectid = labels.detectid if wanted is None else np.intersect1d(labels.detectid, wanted)
    with select(source, dataclasses.replace(selection, detectid=detectid)) as targets:
        if len(targets) == 0:
            raise InputError("No labelled row is in the selection.")
        targets.check(Request())
        yield targets


def _measurements(targets: Targets, labels: Labels, index: Array) -> dict[str, Array]:
    """The label table's own values, and else the input's."""
    columns = targets.columns("shotid", *COLUMNS)
    for name, own in CatalogRows(labels.table).numbers(COLUMNS, labels.row[index]).items():
        columns[name] = np.where(np.isnan(own), columns[name], own)
    return columns


def _count_unusable(cutouts: Cutouts) -> dict[str, int]:
    """The rows without a usable cutout, by cause. They get a warning; or, if they are all, a refusal."""
    unusable = ~usable(cutouts.status)
    counts = {MEANINGS[bit]: n for bit, n in count_bits(cutouts.status[unusable] & UNSCORED).items()}
    causes = "; ".join(f"{n:,} {cause}" for cause, n in counts.items())
    if unusable.all():
        raise InputError(f"No labelled row has a usable cutout: {causes}.")
    if unusable.any():
        ids = first_few(cutouts.detectid[unusable])
        log.warning("labelled rows without a usable cutout are left out (%s): %s", causes, ids)
    return counts


def load_sample(
    targets: Targets, labels: Labels, request: Request, jobs: int | None, progress: Progress = no_progress
) -> Sample:
    """The cutouts of `labelled_candidates`, less those that are not usable."""
    index = match(targets.detectid, labels.detectid)
    columns = _measurements(targets, labels, index)
    cutouts = dataclasses.replace(gather(targets, request, jobs, None, progress), sn=columns["sn"])
    sample = Sample(cutouts, labels, index, columns, _count_unusable(cutouts))
    if sample.dropped:
        sample = sample[usable(cutouts.status)]
    if without_sn := np.count_nonzero(np.isnan(sample.sn)):
        log.warning("%s labelled rows have no S/N, so they belong to neither regime", f"{without_sn:,}")
    return sample
