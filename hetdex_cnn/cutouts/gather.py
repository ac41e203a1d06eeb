"""Cutouts for a selection, in memory or in a file."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hetdex_cnn.common import Array, PathLike, Progress, no_progress
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Cutouts, Request
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.pool import Workers
from hetdex_cnn.cutouts.source import Candidates, Selection
from hetdex_cnn.cutouts.stored import ROWS_PER_TASK
from hetdex_cnn.cutouts.writer import CutoutWriter, new_hdf5
from hetdex_cnn.errors import InputError, OutputError
from hetdex_cnn.provenance import provenance
from hetdex_cnn.status import Status, count_bits, usable
from hetdex_cnn.survey.arrays import blocks
from hetdex_cnn.survey.outputs import check_output, new_file

#: The most that is returned as one batch in memory: 1.6 million cutouts with their fibres take 30 GB.
LARGEST_BATCH = 64 << 30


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
    seconds : float
    model : str or None
    reused : int
        Rows that an earlier run had finished.
    missing : list of str
        Input files that were missing or unreadable, or shots with no score table.
    notes : list of str
    """

    rows: int = 0
    good: int = 0
    counts: dict[Status, int] = field(default_factory=dict)
    seconds: float = 0.0
    model: str | None = None
    reused: int = 0
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def tally(self, status: Array) -> None:
        self.rows, self.good = len(status), int(np.count_nonzero(usable(status)))
        self.counts = count_bits(status)

    @property
    def complete(self) -> bool:
        """False if some input file was missing or unreadable."""
        return not self.missing and Status.NO_SHOT not in self.counts


def _batches(candidates: Candidates, request: Request, workers: Workers, progress: Progress) -> Iterator[Any]:
    """Positions and their cutouts, for every candidate."""
    absent = np.flatnonzero(candidates.rows < 0)
    done = len(absent)
    for part in blocks(len(absent), ROWS_PER_TASK):
        yield absent[part], Cutouts.empty(candidates.detectid[absent[part]], request, Status.MISSING)
    for task, batch in workers.run(candidates.tasks(request), request):
        batch.detectid = candidates.detectid[task.positions]
        yield task.positions, batch
        done += len(batch)
        progress(done, len(candidates))


def gather(
    candidates: Candidates,
    request: Request,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Cutouts:
    """All the candidates' cutouts as one batch."""
    candidates.check(request)
    request = candidates.pixels.fit(request)
    size = 4 * len(candidates) * request.height * (request.width + 4 * request.fiber_width)
    if size > LARGEST_BATCH:
        raise InputError(
            f"These cutouts would take {size >> 30} GB of memory. Select fewer, or write them to a file."
        )
    out = Cutouts.empty(candidates.detectid, request)
    out.sn, out.simulated = candidates.sn, candidates.simulated
    with Workers(candidates, jobs, scheduler) as workers:
        for positions, batch in _batches(candidates, request, workers, progress):
            for name, values in batch.arrays().items():
                if name != "detectid":
                    getattr(out, name)[positions] = values
    if out.weights is not None and usable(out.status).any() and not out.weights.any():
        out.weights = None
    return out


def get_cutouts(
    source: Any,
    detectid: Any = None,
    width: int = WIDTH,
    height: int = HEIGHT,
    *,
    wave: bool = False,
    fibers: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **selection: Any,
) -> Cutouts:
    """Cutouts of the selected detections, in the order given.

    From shot files they equal those of hetdex_api's ``get_2Dimage`` to float32 rounding. Stored
    cutouts are cropped about their centre, and keep their own size where that is the smaller.

    Parameters
    ----------
    source
        A detection file, stored cutouts, a catalog, ids, or hetdex_api's ``Detections``.
    detectid, **selection
        The fields of `Selection`.
    wave, fibers
        Also give the wavelengths; the four brightest fibres and their weights.
    """
    request = Request(height, width, wave, width * fibers)
    with select(source, Selection(detectid, **selection)) as candidates:
        return gather(candidates, request, jobs, scheduler, progress)


def write_cutouts(
    source: Any,
    output: PathLike,
    *,
    width: int = WIDTH,
    height: int = HEIGHT,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **selection: Any,
) -> Summary:
    """Write ``/FiberImages`` as get_spec2D does, in bounded memory. A row that fails stays zero."""
    start, request = time.monotonic(), Request(height, width, True, width)
    path = check_output(output, overwrite, inputs=[source, *selection.values()])
    if path.suffix.lower() not in (".h5", ".hdf5"):
        raise OutputError(f"{output}: cutouts are written as HDF5, so the name must end in .h5.")
    with select(source, Selection(**selection)) as candidates:
        candidates.check(request)
        request = candidates.pixels.fit(request)
        facts = provenance({"source": source, **selection}, simulated=candidates.simulated)
        with (
            Workers(candidates, jobs, scheduler) as workers,
            new_file(path) as partial,
            new_hdf5(partial, facts) as h5,
        ):
            writer = CutoutWriter(h5, len(candidates), request)
            for positions, batch in _batches(candidates, request, workers, progress):
                batch.sn = candidates.sn[positions]
                writer.put(positions, batch, candidates.shotid[positions])
            summary = Summary(missing=list(workers.failures))
            summary.tally(writer.finish(len(candidates)))
    summary.seconds = time.monotonic() - start
    return summary
