"""The public calls for cutouts: in memory, in a file, and as hetdex_api's scripts ask for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import numpy as np

from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Progress, no_progress
from hetdex_cnn.core.errors import InputError, OutputError
from hetdex_cnn.core.outputs import new_file
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.status import Status, Summary, summarised
from hetdex_cnn.cutouts.batch import HEIGHT, TOP_FIBERS, WIDTH, Cutouts, Request
from hetdex_cnn.cutouts.extract import MOST_FIBERS, cut
from hetdex_cnn.cutouts.inputs import Rows, Selection, select
from hetdex_cnn.cutouts.stream import RunOptions, Stream, gather, nearest_request
from hetdex_cnn.cutouts.tasks import Step, require_pixels
from hetdex_cnn.cutouts.writer import STORED_COLUMNS, write_stream
from hetdex_cnn.hdf5.files import new_hdf5
from hetdex_cnn.survey.detections import FIBER_COLUMNS, DetectionFile
from hetdex_cnn.survey.shots import Fibers, ShotFile
from hetdex_cnn.tableio.cells import as_ids
from hetdex_cnn.tableio.overwrite import check_output

if TYPE_CHECKING:
    from astropy.table import Table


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


def _fibers_of(detectid: int, detects: Any, *, all_columns: bool = False) -> dict[str, Array]:
    """A detection's rows of ``/Fibers``, in the file's order."""
    ids = as_ids(np.reshape(detectid, 1), "detectid")
    file = _reader(detects, DetectionFile)
    _, rows = file.fiber_finder.find(ids)
    if len(rows) > MOST_FIBERS:
        raise InputError(f"Detection {ids[0]} has more than the limit of {MOST_FIBERS:,} rows in /Fibers.")
    return file.fiber_table.read(rows, *(file.fiber_table.names if all_columns else FIBER_COLUMNS))


def _cut_one(detectid: int, rows: Fibers, fibers: Any, request: Request) -> Cutouts:
    """The cutout of one detection from some of its ``rows``, all of which must be in the shot."""
    ids, count = as_ids(np.reshape(detectid, 1), "detectid"), len(rows["weight"])
    shot = _reader(fibers, ShotFile)
    cutouts = cut(shot, ids, np.array([count]), rows, request)
    if count and cutouts.status[0] & Status.MISSING.value:
        raise InputError(
            f"A fibre or image of detection {ids[0]} is not in {shot.path}. Is it the right shot?"
        )
    return cutouts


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
    cutouts = _cut_one(detectid, _fibers_of(detectid, detects), fibers, Request(height, width))
    return cutouts.images[0].astype(np.float64)


def get_2Dimage_array(
    detectid_obj: int, detects: Any, fibers: Any, width: int = 100, height: int = 50
) -> tuple[Array, Table]:
    """The four fibres of highest weight: a drop-in for ``hetdex_tools.get_spec2D.get_2Dimage_array``.

    If one of the four is not in the shot, it raises `InputError`, as `get_2Dimage` does.

    Parameters
    ----------
    detectid_obj
        The detection.
    detects, fibers
        hetdex_api's ``Detections`` and ``Fibers``, or their files open in PyTables. They stay as they are.
    width, height
        The columns (along wavelength) and rows of each image.

    Returns
    -------
    numpy.ndarray
        The unweighted images: float64, of shape (4, height, width). With fewer fibres, the rest are zero.
    astropy.table.Table
        All the detection's rows of ``/Fibers``, by falling weight. The first four are those of the images.

    Examples
    --------
    >>> import tables
    >>> with (
    ...     tables.open_file("demo/hdr3/detect/detect_hdr3.h5") as detects,
    ...     tables.open_file("demo/hdr3/reduction/data/20200101v001.h5") as fibers,
    ... ):
    ...     images, fiber_table = hetdex_cnn.get_2Dimage_array(3000000007, detects, fibers, height=9)
    >>> images.shape
    (4, 9, 100)
    """
    from astropy.table import Table

    table = Table(_fibers_of(detectid_obj, detects, all_columns=True))
    table = table[table.argsort("weight", reverse=True)]
    # Of equal weights `cut` puts the later first, so reversed rows come out in the table's order.
    heaviest = table.as_array()[:TOP_FIBERS][::-1]
    cutouts = _cut_one(detectid_obj, heaviest, fibers, Request(height, width, fiber_width=width))
    return np.asarray(cutouts.fibers, np.float64)[0], table


def get_2Dimage_wave(
    detectid_obj: int, detects: Any, fibers: Any, width: int = 100, height: int = 50
) -> Array:
    """The wavelength of each column: a drop-in for ``hetdex_tools.get_spec2D.get_2Dimage_wave``.

    They are those of the fibre of highest weight. Where upstream fails, this raises `InputError`: if there
    is no such fibre, if it is not in the shot, or if the line lies beyond its last wavelength.

    Parameters
    ----------
    detectid_obj
        The detection.
    detects, fibers
        hetdex_api's ``Detections`` and ``Fibers``, or their files open in PyTables. They stay as they are.
    width
        The columns of the image.
    height
        Has no effect, as upstream.

    Returns
    -------
    numpy.ndarray
        Å: float64, of shape (width,). A column that is off the detector has 0.

    Examples
    --------
    >>> import tables
    >>> with (
    ...     tables.open_file("demo/hdr3/detect/detect_hdr3.h5") as detects,
    ...     tables.open_file("demo/hdr3/reduction/data/20200101v001.h5") as fibers,
    ... ):
    ...     hetdex_cnn.get_2Dimage_wave(3000000007, detects, fibers, width=40).shape
    (40,)
    """
    rows = _fibers_of(detectid_obj, detects)
    if len(rows["weight"]) == 0:
        raise InputError(f"Detection {detectid_obj} has no row in /Fibers, and so no wavelengths.")
    heaviest = {name: values[[rows["weight"].argmax()]] for name, values in rows.items()}
    cutouts = _cut_one(detectid_obj, heaviest, fibers, Request(width=width, wave=True))
    wave = np.asarray(cutouts.wave, np.float64)[0]
    if not wave.any():
        raise InputError(
            f"Detection {detectid_obj}, at {heaviest['wavein'][0]:g} Å, lies beyond its fibre's last "
            "wavelength."
        )
    return wave
