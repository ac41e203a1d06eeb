"""``get_2Dimage``, for scripts that were written against hetdex_api."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import Request
from hetdex_cnn.cutouts.extract import cut
from hetdex_cnn.errors import InputError
from hetdex_cnn.status import Status
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.shots import ShotFile
from hetdex_cnn.tableio.cells import as_ids

Reader = TypeVar("Reader")

#: What has been learnt about each of the caller's open files, so that a loop pays for it once.
_readers: dict[tuple[Any, Callable], Any] = {}


def _reader(owner: Any, kind: Callable[[Any], Reader]) -> Reader:
    for key in [key for key in _readers if not key[0].isopen]:
        getattr(_readers.pop(key), "close", lambda: None)()
    handle = getattr(owner, "hdfile", owner)
    if not getattr(handle, "isopen", False):
        raise InputError(f"Expected an open Detections or Fibers of hetdex_api, not {owner!r:.80}.")
    if (handle, kind) not in _readers:
        _readers[handle, kind] = kind(handle)
    return _readers[handle, kind]


def get_2Dimage(detectid: int, detects: Any, fibers: Any, width: int = 100, height: int = 50) -> Array:
    """A drop-in for ``hetdex_tools.get_spec2D.get_2Dimage``: the weighted sum of a detection's fibres.

    ``detects`` and ``fibers`` are hetdex_api's ``Detections`` and ``Fibers``, which stay as they are.
    The result is a float64 array of shape (height, width). As upstream, a detection with no fibre rows
    gives zeros. A fibre that is not in the shot raises `InputError`, even where upstream would have
    cut the same amplifier of the wrong shot.
    """
    ids = as_ids(np.reshape(detectid, 1), "detectid")
    counts, rows = _reader(detects, DetectionFile).fibers(ids)
    shot = _reader(fibers, ShotFile)
    found = cut(shot, ids, counts, rows, Request(height, width))
    if counts[0] and found.status[0] & Status.MISSING.value:
        raise InputError(
            f"A fibre or image of detection {ids[0]} is not in {shot.path}. Is it the right shot?"
        )
    return found.images[0].astype(np.float64)
