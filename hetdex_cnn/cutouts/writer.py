"""Writing ``/FiberImages`` as get_spec2D does, with ``/CutoutInfo`` beside it."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import TOP_FIBERS, Cutouts, Request
from hetdex_cnn.cutouts.stored_hdf5 import CUTOUT_INFO, FIBER_IMAGES
from hetdex_cnn.status import Status
from hetdex_cnn.util.arrays import run_starts


class CutoutWriter:
    """Takes ``n`` rows in any order. `finish` indexes them."""

    def __init__(self, h5: Any, n: int, request: Request) -> None:
        image = (request.height, request.width)
        columns: list[Any] = [("detectid", "<i8"), ("im_wave", "<f4", image[1:]), ("im_sum", "<f4", image)]
        columns += [("im_array", "<f4", (TOP_FIBERS, *image))] * bool(request.fiber_width)
        self._h5, self._weighed = h5, False
        self._table = h5.create_table("/", FIBER_IMAGES, np.dtype(columns), expectedrows=max(n, 1))
        self._table.truncate(n)
        kinds = [("detectid", "<i8"), ("shotid", "<i8"), ("status", "<i4"), ("sn", "<f4")]
        self._info = np.zeros(n, [*kinds, ("weights", "<f4", (TOP_FIBERS,))])
        self._info["status"] = Status.MISSING

    def put(self, positions: Array, cutouts: Cutouts, shotid: Array) -> None:
        order = np.argsort(positions)
        rows = np.zeros(len(order), self._table.dtype)
        stored = {"detectid": cutouts.detectid, "im_sum": cutouts.images}
        for name, values in {**stored, "im_wave": cutouts.wave, "im_array": cutouts.fibers}.items():
            if values is not None:
                rows[name] = values if np.all(np.diff(order) == 1) else values[order]
        ranked = positions[order]
        edges = [*run_starts(ranked - np.arange(len(ranked))).tolist(), len(ranked)]
        for low, high in zip(edges, edges[1:], strict=False):
            self._table.modify_rows(int(ranked[low]), int(ranked[low]) + high - low, rows=rows[low:high])
        for name, values in {**cutouts.arrays(), "shotid": shotid}.items():
            if name in (self._info.dtype.names or ()):
                self._info[name][positions] = values
        self._weighed |= bool(cutouts.weights is not None and cutouts.weights.any())

    def finish(self, n: int) -> Array:
        """Keep the first ``n`` rows, and return their status."""
        from numpy.lib.recfunctions import repack_fields

        self._table.truncate(n)
        self._info = self._info[:n]
        names = [name for name in self._info.dtype.names or () if name != "weights" or self._weighed]
        self._h5.create_table("/", CUTOUT_INFO, obj=repack_fields(self._info[names]))
        self._table.cols.detectid.create_csindex()
        return self._info["status"]
