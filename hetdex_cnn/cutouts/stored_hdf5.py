"""Stored cutouts in HDF5: get_spec2D's ``/FiberImages`` and ELiXer's ``/Fiber2DCutouts``."""

from __future__ import annotations

import functools
import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import match, take
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.provenance import RECORD, require_known_format
from hetdex_cnn.core.resume import file_stamp
from hetdex_cnn.cutouts.stored import Joined, StoredCutouts
from hetdex_cnn.hdf5.files import is_hdf5
from hetdex_cnn.hdf5.lookup import RowFinder
from hetdex_cnn.hdf5.ranges import RangeFile

FIBER_IMAGES = "FiberImages"
#: Our own table, row for row beside ``/FiberImages``: what get_spec2D does not store.
CUTOUT_INFO = "CutoutInfo"
#: Each table's names for the arrays of `Cutouts`.
_LAYOUTS = {
    FIBER_IMAGES: {"images": "im_sum", "wave": "im_wave", "fibers": "im_array"},
    "Fiber2DCutouts": {"images": "img_sum", "wave": "wavelength", "fibers": "img_arr", "weights": "weight"},
}


def is_hdf5_input(source: Any) -> bool:
    """Whether ``source`` is an open PyTables file or the path of an HDF5 file."""
    return hasattr(source, "get_node") or is_hdf5(source)


class Hdf5Cutouts(StoredCutouts):
    """One of the `_LAYOUTS` in one file, given by its path or open in PyTables."""

    def __init__(self, source: Any, table: str) -> None:
        self._source, self._where = source, table
        self.name = str(getattr(source, "filename", source))
        self._stamp: object = None

    def _require_unchanged(self) -> None:
        """Its ids are read once, and would not be those of another version's rows."""
        stamp = file_stamp(self.name)
        self._stamp = self._stamp or stamp
        if stamp != self._stamp:
            raise InputError(f"{self.name} was changed or replaced while it was read. Run again.")

    def open(self, stack: ExitStack) -> None:
        self._file = file = stack.enter_context(RangeFile(self._source))
        self._require_unchanged()
        require_known_format(json.loads(file.attribute("/", RECORD) or "{}"), self.name, "cutouts")
        layout = _LAYOUTS[self._where]
        self._table = table = file.table(f"/{self._where}", ["detectid", layout["images"]])
        self._columns = {ours: theirs for ours, theirs in layout.items() if theirs in table.names}
        self.shape, self.simulated = table.dtype[layout["images"]].shape, file.simulated
        self.simulation = file.simulation
        if len(self.shape) != 2:
            raise InputError(f"{self.name}: {layout['images']} has shape {self.shape}, not that of an image.")
        self._info = None
        if CUTOUT_INFO in file and len(file.h5[CUTOUT_INFO]) == table.nrows:
            self._info = file.table(f"/{CUTOUT_INFO}", ["detectid", "status", "sn", "shotid"])
        self.holds = frozenset(self._columns) - {"images"}
        if self._info is not None and "weights" in self._info.names:
            self.holds |= {"weights"}

    @functools.cached_property
    def detectid(self) -> Array:  # type: ignore[override]
        return self._table.read(np.arange(self._table.nrows), "detectid")["detectid"].astype(np.int64)

    def ids_of(self, rows: Array) -> Array:
        if "detectid" in vars(self):  # they have all been read
            return self.detectid[rows]
        return self._table.read(rows, "detectid")["detectid"].astype(np.int64)

    def rows_of(self, detectid: Array) -> Array:
        finder = RowFinder(self._file, f"/{self._where}", self._table, "detectid")
        return finder.first(detectid) if finder.is_indexed else super().rows_of(detectid)

    def files_of(self, rows: Array) -> list[tuple[Any, Array, Array]]:
        return [(self._source, np.flatnonzero(rows >= 0), rows[rows >= 0])]

    def _read_info(self, rows: Array, *names: str) -> dict[str, Array]:
        assert self._info is not None
        info = self._info.read(rows, "detectid", *names)
        if not np.array_equal(info.pop("detectid"), self.ids_of(rows)):
            raise InputError(
                f"{self.name}: /{CUTOUT_INFO} no longer matches /{self._where} row for row. Remove it."
            )
        return info

    def facts(self, rows: Array) -> dict[str, Array]:
        if self._info is not None:
            not_measured = ("detectid", "status", "weights")
            return self._read_info(rows, *(name for name in self._info.names if name not in not_measured))
        if "Detections" in self._file:
            table = self._file.table("/Detections", ["detectid"])
            names = [name for name in ("sn", "shotid") if name in table.names]
            listed = table.read(np.arange(table.nrows), "detectid", *names)
            at = match(self.ids_of(rows), listed["detectid"])
            return {name: take(listed[name], at, np.nan if name == "sn" else 0) for name in names}
        return {}

    def stamp(self, rows: Array) -> object:
        return self._stamp

    def read(self, rows: Array, wanted: frozenset[str]) -> dict[str, Array]:
        names = {ours: theirs for ours, theirs in self._columns.items() if ours == "images" or ours in wanted}
        stored = self._table.read(rows, *names.values())
        arrays = {ours: stored[theirs] for ours, theirs in names.items()}
        if self._info is not None:
            arrays |= self._read_info(rows, "status", *(wanted & {"weights"}))
        self._require_unchanged()
        return arrays


def open_hdf5_cutouts(source: Any) -> StoredCutouts | None:
    """The cutouts of an HDF5 file, or of a folder of ``im2D_*.h5`` or ``ssr_*.h5`` files."""
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        paths = sorted(path for pattern in ("im2D*.h5", "ssr_*.h5") for path in Path(source).glob(pattern))
        parts = [part for part in map(open_hdf5_cutouts, paths) if part is not None]
        return Joined(str(source), parts) if parts else None
    if not is_hdf5_input(source):
        return None
    with RangeFile(source) as file:
        table = next((name for name in _LAYOUTS if name in file), None)
    return None if table is None else Hdf5Cutouts(source, table)
