"""Cutouts for a selection, in memory or in a file."""

from __future__ import annotations

import time

from hetdex_cnn.aliases import Ids, Input, PathLike, Progress, Shots, no_progress
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Cutouts, Request
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.stream import Step, Stream, gather
from hetdex_cnn.cutouts.writer import write_stream
from hetdex_cnn.errors import OutputError
from hetdex_cnn.hdf5.new_file import new_hdf5
from hetdex_cnn.provenance import provenance
from hetdex_cnn.summary import Summary
from hetdex_cnn.util.outputs import new_file
from hetdex_cnn.workflows.outputs import check_output


def get_cutouts(
    source: Input,
    detectid: Ids = None,
    width: int = WIDTH,
    height: int = HEIGHT,
    *,
    shotid: Shots | None = None,
    where: str | None = None,
    root: PathLike | None = None,
    shots: PathLike | None = None,
    cutouts: Input = None,
    selection: Selection | None = None,
    wave: bool = False,
    fibers: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Cutouts:
    """Cut out the selected detections.

    From shot files, the images equal those of hetdex_api's ``get_2Dimage`` to float32 rounding. Stored
    cutouts are cropped about their centre, and keep their own size where that is the smaller.

    Parameters
    ----------
    source
        A detection file (a path, or open in PyTables), stored cutouts, a catalog, ids, or hetdex_api's
        ``Detections``, whose current selection is taken.
    detectid, shotid, where, root, shots, cutouts, selection
        Which rows to take, and where their pixels lie: see `Selection`.
    width, height
        The columns (along wavelength) and rows of each image.
    wave
        Also give each column's wavelength.
    fibers
        Also give the four brightest fibres, and their weights.
    jobs
        The cores to use. The default is all that the allocation allows.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
    progress
        Called with the rows done and the total.

    Returns
    -------
    Cutouts
        In the order of the selection. One that could not be made is zero, and its status says why.

    Examples
    --------
    >>> hetdex_cnn.get_cutouts([3000000007, 5000000003], root="demo", fibers=True).fibers.shape
    (2, 4, 9, 100)
    """
    selection = Selection.of(
        selection, detectid=detectid, shotid=shotid, where=where, root=root, shots=shots, cutouts=cutouts
    )
    request = Request(height, width, wave, fiber_width=width if fibers else 0)
    with select(source, selection) as targets:
        return gather(targets, request, jobs, scheduler, progress)


def write_cutouts(
    source: Input,
    output: PathLike,
    *,
    detectid: Ids = None,
    shotid: Shots | None = None,
    where: str | None = None,
    root: PathLike | None = None,
    shots: PathLike | None = None,
    cutouts: Input = None,
    selection: Selection | None = None,
    width: int = WIDTH,
    height: int = HEIGHT,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Summary:
    """Write ``/FiberImages`` and ``/Spec1D`` as get_spec2D does, in bounded memory.

    Parameters
    ----------
    source
        A detection file (a path, or open in PyTables), stored cutouts, a catalog, ids, or hetdex_api's
        ``Detections``, whose current selection is taken.
    output
        The HDF5 file to write. A row that fails stays zero there.
    detectid, shotid, where, root, shots, cutouts, selection
        Which rows to take, and where their pixels lie: see `Selection`.
    width, height
        The columns (along wavelength) and rows of each image.
    overwrite
        Replace ``output`` if it exists.
    jobs
        The cores to use. The default is all that the allocation allows.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
    progress
        Called with the rows done and the total.

    Returns
    -------
    Summary
        Counts of the selected rows, and notes on the run.

    Examples
    --------
    >>> hetdex_cnn.write_cutouts([3000000007, 5000000003], "two_cutouts.h5", root="demo").good
    2
    """
    start = time.monotonic()
    selection = Selection.of(
        selection, detectid=detectid, shotid=shotid, where=where, root=root, shots=shots, cutouts=cutouts
    )
    request = Request(height, width, wave=True, fiber_width=width)
    path = check_output(output, overwrite, inputs=[source, selection])
    if path.suffix.lower() not in (".h5", ".hdf5"):
        raise OutputError(f"{output}: cutouts are written as HDF5, so the name must end in .h5.")
    with select(source, selection) as targets:
        targets.check(request)
        stream = Stream(targets, targets.pixels.fit(request), Step(), jobs, scheduler, progress)
        record = provenance({"source": source, **vars(selection)}, **targets.origin, stored_as="cutouts")
        with new_file(path) as partial, new_hdf5(partial, record) as h5:
            summary = write_stream(h5, stream)
    summary.seconds = time.monotonic() - start
    return summary
