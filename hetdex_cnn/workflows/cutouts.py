"""Cutouts for a selection, in memory or in a file."""

from __future__ import annotations

import time
from typing import Any

from hetdex_cnn.aliases import PathLike, Progress, no_progress
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Cutouts, Request
from hetdex_cnn.cutouts.gather import _batches, gather
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.pool import Workers
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.writer import CutoutWriter
from hetdex_cnn.errors import OutputError
from hetdex_cnn.hdf5.new_file import new_hdf5
from hetdex_cnn.provenance import provenance
from hetdex_cnn.summary import Summary
from hetdex_cnn.util.outputs import new_file
from hetdex_cnn.workflows.outputs import check_output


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
