"""The public calls for cutouts: in memory, in a file, and as hetdex_api's scripts ask for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, Unpack

import numpy as np

from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Progress, no_progress
from hetdex_cnn.core.errors import InputError, OutputError
from hetdex_cnn.core.outputs import new_file
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.status import Status, Summary, summarised
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Cutouts, Request
from hetdex_cnn.cutouts.extract import MOST_FIBERS, cut
from hetdex_cnn.cutouts.inputs import Rows, Selection, select
from hetdex_cnn.cutouts.stream import RunOptions, Stream, gather, nearest_request
from hetdex_cnn.cutouts.tasks import Step, require_pixels
from hetdex_cnn.cutouts.writer import STORED_COLUMNS, write_stream
from hetdex_cnn.hdf5.files import new_hdf5
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.shots import ShotFile
from hetdex_cnn.tableio.cells import as_ids
from hetdex_cnn.tableio.overwrite import check_output


def get_cutouts(
    source: Input,
    detectid: Ids = None,
    width: int = WIDTH,
    height: int = HEIGHT,
    *,
    wave: bool = False,
    fibers: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Cutouts:
    """Cut out the selected detections.

    From shot files, the images equal those of hetdex_api's ``get_2Dimage`` to float32 rounding. Stored
    cutouts are cropped about their centre, and keep their own size where that is the smaller.

    Parameters
    ----------
    source
        A detection file (a path, or open in PyTables), stored cutouts, a catalog, ids, or hetdex_api's
        ``Detections``, whose current selection is taken.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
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
    selection = Selection.of(detectid, rows)
    request = Request(height, width, wave, fiber_width=width if fibers else 0)
    with select(source, selection) as targets:
        return gather(targets, request, jobs, scheduler, progress)


def write_cutouts(
    source: Input,
    output: PathLike,
    *,
    detectid: Ids = None,
    width: int = WIDTH,
    height: int = HEIGHT,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Summary:
    """Write ``/FiberImages`` and ``/Spec1D`` as get_spec2D does, in bounded memory.

    Parameters
    ----------
    source
        A detection file (a path, or open in PyTables), stored cutouts, a catalog, ids, or hetdex_api's
        ``Detections``, whose current selection is taken.
    output
        The HDF5 file to write. A row that fails stays zero there.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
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
    selection = Selection.of(detectid, rows)
    request = Request(height, width, wave=True, fiber_width=width)
    path = check_output(output, overwrite, inputs=[source, selection])
    if path.suffix.lower() not in (".h5", ".hdf5"):
        raise OutputError(f"{output}: cutouts are written as HDF5, so the name must end in .h5.")
    with summarised() as summary, select(source, selection, STORED_COLUMNS, spectra=True) as targets:
        require_pixels(targets, request)
        stream = Stream(
            targets, nearest_request(targets, request), Step(), RunOptions(None, jobs, scheduler, progress)
        )
        record = provenance({"source": source, **vars(selection)}, **targets.origin, stored_as="cutouts")
        with new_file(path) as partial, new_hdf5(partial, record) as h5:
            write_stream(h5, stream, summary)
    return summary


Reader = TypeVar("Reader")

#: What has been learnt about each of the caller's open files, so that a loop pays for it once.
_readers: dict[tuple[Any, Callable], Any] = {}


def release_closed_files() -> None:
    """Close our own readers of the files that the caller has closed. PyTables does not tell us when."""
    for key in [key for key in _readers if not key[0].isopen]:
        _readers.pop(key).close()


def _reader(owner: Any, kind: Callable[[Any], Reader]) -> Reader:
    release_closed_files()
    handle = getattr(owner, "hdfile", owner)
    if not getattr(handle, "isopen", False):
        raise InputError(f"Expected an open Detections or Fibers of hetdex_api, not {owner!r:.80}.")
    if (handle, kind) not in _readers:
        _readers[handle, kind] = kind(handle)
    return _readers[handle, kind]


def get_2Dimage(detectid: int, detects: Any, fibers: Any, width: int = 100, height: int = 50) -> Array:
    """The weighted sum of a detection's fibres: a drop-in for ``hetdex_tools.get_spec2D.get_2Dimage``.

    A fibre that is not in the shot raises `InputError`, even where upstream would have cut the same
    amplifier of the wrong shot.

    Parameters
    ----------
    detectid
        The detection.
    detects, fibers
        hetdex_api's ``Detections`` and ``Fibers``, or their files open in PyTables. They stay as they are.
    width, height
        The columns (along wavelength) and rows of the image.

    Returns
    -------
    numpy.ndarray
        float64, of shape (height, width). As upstream, a detection with no fibre rows gives zeros.

    Examples
    --------
    >>> import tables
    >>> with (
    ...     tables.open_file("demo/hdr3/detect/detect_hdr3.h5") as detects,
    ...     tables.open_file("demo/hdr3/reduction/data/20200101v001.h5") as fibers,
    ... ):
    ...     hetdex_cnn.get_2Dimage(3000000007, detects, fibers, width=100, height=9).shape
    (9, 100)
    """
    ids = as_ids(np.reshape(detectid, 1), "detectid")
    counts, rows = _reader(detects, DetectionFile).fibers(ids)
    if counts[0] > MOST_FIBERS:
        raise InputError(f"Detection {ids[0]} has more than the limit of {MOST_FIBERS:,} rows in /Fibers.")
    shot = _reader(fibers, ShotFile)
    cutouts = cut(shot, ids, counts, rows, Request(height, width))
    if counts[0] and cutouts.status[0] & Status.MISSING.value:
        raise InputError(
            f"A fibre or image of detection {ids[0]} is not in {shot.path}. Is it the right shot?"
        )
    return cutouts.images[0].astype(np.float64)
