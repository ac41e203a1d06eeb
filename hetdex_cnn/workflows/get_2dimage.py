"""``get_2Dimage``, for scripts that were written against hetdex_api."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import Request
from hetdex_cnn.cutouts.extract import MOST_FIBERS, cut
from hetdex_cnn.errors import InputError
from hetdex_cnn.status import Status
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.shots import ShotFile
from hetdex_cnn.tableio.cells import as_ids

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
