"""Where in its file each row of an unfiltered table lies."""

from __future__ import annotations

import functools
from collections.abc import Callable

import h5py
import numpy as np

from hetdex_cnn.aliases import Array

#: Given some rows, it lists at least their chunks, as `chunk_tree.search` does; or it declines with None.
ChunkSearch = Callable[[Array], Array | None]
_LISTED = np.dtype([("row", "i8"), ("address", "i8"), ("size", "i8")])


@functools.lru_cache(maxsize=64)
def _row_type(encoded: bytes) -> np.dtype | None:
    """An encoded HDF5 type as NumPy's, byte for byte; None if there is none. Every shot has the same."""
    stored = h5py.h5t.decode(encoded)
    try:
        dtype = stored.dtype
    except (TypeError, ValueError):
        return None
    if dtype.names is None or dtype.hasobject or dtype.itemsize != stored.get_size():
        return None
    members = [stored.get_member_type(i) for i in range(len(dtype.names))]
    if any(member.get_size() != dtype[i].itemsize for i, member in enumerate(members)):
        return None
    # PyTables stores a bool as a field of eight bits, which h5py takes for a number.
    is_bool = [member.get_class() == h5py.h5t.BITFIELD and member.get_size() == 1 for member in members]
    if not any(is_bool):
        return dtype
    formats = [np.dtype(bool) if flag else dtype[i] for i, flag in enumerate(is_bool)]
    offsets = [stored.get_member_offset(i) for i in range(len(members))]
    return np.dtype(
        {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
    )


class RowOffsets:
    """The file offset of each row of a table that is stored as it lies in memory."""

    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype, search: ChunkSearch | None) -> None:
        self.dtype = dtype
        self._id, self._search = dataset.id, search
        self.is_chunked = dataset.chunks is not None
        self.chunk_rows = dataset.chunks[0] if self.is_chunked else max(1, len(dataset))
        self._chunks = np.full(-(-len(dataset) // self.chunk_rows), -1, np.int64)
        if not self.is_chunked:
            self._chunks[:] = self._id.get_offset() or -1
        self._all_listed = not self.is_chunked

    @classmethod
    def of(cls, dataset: h5py.Dataset, search: ChunkSearch | None = None) -> RowOffsets | None:
        """None for a table whose bytes in the file may not be its rows."""
        settings, dtype = dataset.id.get_create_plist(), _row_type(dataset.id.get_type().encode())
        is_plain = (
            settings.get_layout() in (h5py.h5d.CHUNKED, h5py.h5d.CONTIGUOUS)
            and settings.get_nfilters() == settings.get_external_count() == 0
            # Releases of HDF5 disagree on whether chunk offsets count the user block.
            and dataset.file.userblock_size == 0
            and dataset.ndim == 1
        )
        return cls(dataset, dtype, search) if is_plain and dtype is not None else None

    def __call__(self, rows: Array) -> Array | None:
        """The offsets, or None if one of the rows lies in a chunk that was never written."""
        chunk, within = np.divmod(rows, self.chunk_rows)
        starts = self._chunks[chunk]
        if not self._all_listed and (starts < 0).any():
            self._look_up(np.unique(chunk[starts < 0]) * self.chunk_rows)
            starts = self._chunks[chunk]
        return None if (starts < 0).any() else starts + within * self.dtype.itemsize

    def _look_up(self, first_rows: Array) -> None:
        listed = self._search(first_rows) if self._search else None
        if listed is None:
            listed = self._ask_hdf5(first_rows)
        chunk = listed["row"] // self.chunk_rows
        is_whole = listed["size"] == self.chunk_rows * self.dtype.itemsize
        is_whole &= (chunk >= 0) & (chunk < len(self._chunks))
        self._chunks[chunk[is_whole]] = listed["address"][is_whole]

    def _ask_hdf5(self, first_rows: Array) -> Array:
        numbers: list[int] = []  # keeping each record instead would set off the garbage collector

        def note(chunk: h5py.h5d.StoreInfo) -> None:
            if chunk.size:
                numbers.extend((chunk.chunk_offset[0], chunk.byte_offset, chunk.size))

        if hasattr(self._id, "chunk_iter"):
            self._id.chunk_iter(note)
            self._all_listed = True
        else:  # h5py on HDF5 before 1.10.10, or on 1.12.0 to 1.12.2
            for row in first_rows.tolist():
                note(self._id.get_chunk_info_by_coord((row,)))
        return np.array(numbers, np.int64).view(_LISTED)
