"""Where in its file each row of an unfiltered table lies."""

from __future__ import annotations

import contextlib
import io
from typing import Any

import h5py
import numpy as np

from hetdex_cnn.aliases import Array

#: Finding one chunk takes as long as listing this many.
_LOOKUP_COST = 30


class ProbedFile(io.FileIO):
    """A file for h5py to read through, which can tell where HDF5 looks for a chunk.

    Asked for a chunk's offset, HDF5 walks its whole index: a megabyte in 400 reads for ``/Data/Fibers``.
    Asked for the chunk itself, it searches. So we ask for that, and note the read instead of doing it.
    """

    _target: Array | None = None

    def readinto(self, buffer: Any) -> int:
        target = self._target
        if target is not None and len(buffer) == len(target) and np.may_share_memory(buffer, target):
            self._found = self.tell()
            return len(buffer)
        return super().readinto(buffer)

    def find(self, dataset: h5py.h5d.DatasetID, first_row: int, size: int) -> int:
        """The offset of a chunk of ``size`` bytes; -1 if it was never written, or is read in another way."""
        self._target, self._found = np.empty(size, np.uint8), -1
        try:
            with contextlib.suppress(RuntimeError, OSError, ValueError):
                dataset.read_direct_chunk((first_row,), out=self._target)
        finally:
            self._target = None
        return self._found


class RowOffsets:
    """The file offset of each row of a table that is stored as it lies in memory."""

    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype, file: ProbedFile | None) -> None:
        self._id, self.dtype, self._file = dataset.id, dtype, file
        self._chunk_rows = dataset.chunks[0] if dataset.chunks else max(1, len(dataset))
        self._chunks = np.full(-(-len(dataset) // self._chunk_rows), -1, np.int64)
        self._mapped = dataset.chunks is None
        if self._mapped:
            self._chunks[:] = self._id.get_offset() or -1

    @classmethod
    def of(cls, dataset: h5py.Dataset, file: ProbedFile | None = None) -> RowOffsets | None:
        """None for a table whose bytes in the file may not be its rows. h5py reads through ``file``."""
        settings, stored = dataset.id.get_create_plist(), dataset.id.get_type()
        try:
            dtype = dataset.dtype
        except (TypeError, ValueError):
            return None
        plain = (
            settings.get_layout() in (h5py.h5d.CHUNKED, h5py.h5d.CONTIGUOUS)
            and settings.get_nfilters() == settings.get_external_count() == 0
            # Releases of HDF5 disagree on whether chunk offsets count the user block.
            and dataset.file.userblock_size == 0
            and dataset.ndim == 1
            and dtype.names is not None
            and not dtype.hasobject
            and dtype.itemsize == stored.get_size()
            and all(stored.get_member_type(i).get_size() == dtype[i].itemsize for i in range(len(dtype)))
        )
        return cls(dataset, dtype, file) if plain else None

    def __call__(self, rows: Array) -> Array | None:
        """The offsets, or None if one of the rows lies in a chunk that was never written."""
        chunk, within = np.divmod(rows, self._chunk_rows)
        starts = self._chunks[chunk]
        if not self._mapped and (starts < 0).any():
            self._look_up(np.unique(chunk[starts < 0]))
            starts = self._chunks[chunk]
        return None if (starts < 0).any() else starts + within * self.dtype.itemsize

    def _look_up(self, chunks: Array) -> None:
        whole = self._chunk_rows * self.dtype.itemsize
        if self._file and len(chunks) <= len(self._chunks) // _LOOKUP_COST:
            found = [self._file.find(self._id, chunk * self._chunk_rows, whole) for chunk in chunks.tolist()]
            self._chunks[chunks] = found
            if min(found) >= 0:
                return
        # Plain numbers: keeping each record would set off the garbage collector, at twice the cost.
        listed: list[int] = []
        self._id.chunk_iter(
            lambda chunk: listed.extend((chunk.chunk_offset[0], chunk.byte_offset, chunk.size))
        )
        first_rows, offsets, sizes = np.array(listed, np.int64).reshape(-1, 3).T
        self._chunks[first_rows // self._chunk_rows] = np.where(sizes == whole, offsets, -1)
        self._mapped = True
