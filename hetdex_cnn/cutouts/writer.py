"""Writing ``/FiberImages`` as get_spec2D does, with ``/CutoutInfo`` beside it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.common import Array
from hetdex_cnn.cutouts.batch import TOP_FIBERS, Cutouts, Request
from hetdex_cnn.cutouts.stored_hdf5 import CUTOUT_INFO, FIBER_IMAGES
from hetdex_cnn.errors import InputError, OutputError
from hetdex_cnn.provenance import SIMULATED_MARK
from hetdex_cnn.status import Status
from hetdex_cnn.survey.arrays import run_starts
from hetdex_cnn.survey.detections import RECORD
from hetdex_cnn.survey.hdf5 import require_whole


@contextmanager
def new_hdf5(path: Path, facts: Mapping[str, Any]) -> Iterator[Any]:
    """A new PyTables file with its provenance. A write that fails is an error, even at the close."""
    import tables

    try:
        # With the default cache, PyTables can keep a file that has several indexes locked past close().
        with tables.open_file(path, "w", node_cache_slots=1024) as h5:
            h5.root._v_attrs[RECORD] = np.bytes_(json.dumps(facts))
            if facts["simulated"]:
                h5.root._v_attrs[SIMULATED_MARK] = np.int8(1)  # h5py cannot read a PyTables bool
            yield h5
        with open(path, "rb") as file:
            try:
                require_whole(file.fileno(), path)
            except InputError as error:
                raise tables.HDF5ExtError from error
    except tables.HDF5ExtError as error:
        raise OutputError(f"HDF5 could not write in {path.parent}. Is the disk or the quota full?") from error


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
