"""Parts of rows from tables whose rows are too large to read whole.

A row of ``/Data/Images`` is 12.8 MB and a cutout needs 33 kB of it. Without filters a chunk is the
raw rows, so `ByteRanges` reads them at their file offsets. Any other table is served by
`LibraryRanges`, through PyTables, with the same interface.
"""

from __future__ import annotations

import functools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import h5py
import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.files import (
    BLOCK_BYTES,
    open_hdf5,
    read_rows,
    require_columns,
    require_table,
    require_whole,
)
from hetdex_cnn.hdf5.offsets import ProbedFile, RowOffsets
from hetdex_cnn.provenance import SIMULATED_MARK
from hetdex_cnn.util.arrays import blocks, groups
from hetdex_cnn.util.files import require_file

#: Ranges closer than this share one system call.
_MERGE_GAP = 4096


class Ranges(ABC):
    """Byte ranges of a table's rows."""

    dtype: np.dtype
    nrows: int
    #: Whether a part of a row costs less than the whole.
    is_raw = False

    @abstractmethod
    def fetch(
        self, rows: Array, start: Array | int, length: Array | int, margin: int = 0
    ) -> tuple[Array, Array]:
        """Bytes ``start`` to ``start + length`` of each row: a buffer, and where each range begins in it.

        The buffer has ``margin`` spare bytes at each end, and lasts until the next call.
        """

    def expect(self, rows: Array) -> None:  # noqa: B027
        """Announce all the rows that the next calls will ask for."""

    def offset(self, name: str) -> int:
        assert self.dtype.fields is not None
        return int(self.dtype.fields[name][1])

    def span(self, names: Iterable[str]) -> tuple[int, int]:
        """The start and length of the shortest range that holds these columns."""
        places = [(self.offset(name), self.dtype[name].itemsize) for name in names]
        start = min(offset for offset, _ in places)
        return start, max(offset + size for offset, size in places) - start

    def read(self, rows: Array, *names: str) -> dict[str, Array]:
        """Whole columns of some rows. The columns should lie close together."""
        start, length = self.span(names)
        out = {name: np.empty(len(rows), self.dtype[name]) for name in names}
        self.expect(rows)
        for block in blocks(len(rows), max(1, BLOCK_BYTES // length)):
            buffer, at = self.fetch(rows[block], start, length)
            for name in names:
                out[name][block] = at_every_byte(buffer, self.dtype[name])[at + self.offset(name) - start]
        return out


def at_every_byte(buffer: Array, dtype: np.dtype) -> Array:
    """A view whose element ``i`` is the value of type ``dtype`` that begins at byte ``i``."""
    return np.ndarray((len(buffer) - dtype.itemsize + 1,), dtype, buffer.data, strides=(1,))


class ByteRanges(Ranges):
    is_raw = True

    def __init__(self, file: RangeFile, where: str, dataset: h5py.Dataset, offsets: RowOffsets) -> None:
        self.dtype, self.nrows = offsets.dtype, len(dataset)
        self._file, self._where, self._offsets = file, where, offsets

    def expect(self, rows: Array) -> None:
        self._offsets(rows)

    def fetch(
        self, rows: Array, start: Array | int, length: Array | int, margin: int = 0
    ) -> tuple[Array, Array]:
        offsets = self._offsets(rows)
        if offsets is None:
            return LibraryRanges(self._file.library_table(self._where), self.dtype).fetch(
                rows, start, length, margin
            )
        return self._file.read(offsets + start, offsets + start + length, margin)


class LibraryRanges(Ranges):
    """The library's own read. Large rows are kept for a while, as one IFU has twelve images."""

    def __init__(self, table: Any, dtype: np.dtype | None = None) -> None:
        self.dtype, self.nrows = table.dtype if dtype is None else dtype, int(table.nrows)
        self._table = table
        self._large_row = functools.lru_cache(maxsize=12)(lambda row: self._rows(np.array([row]))[0])

    def _rows(self, rows: Array) -> Array:
        values = read_rows(self._table, rows).astype(self.dtype, copy=False)
        return values.view(np.uint8).reshape(len(rows), self.dtype.itemsize)

    def fetch(
        self, rows: Array, start: Array | int, length: Array | int, margin: int = 0
    ) -> tuple[Array, Array]:
        starts, lengths = np.broadcast_to(start, rows.shape), np.broadcast_to(length, rows.shape)
        at = margin + np.cumsum(lengths) - lengths
        buffer = np.empty(int(lengths.sum()) + 2 * margin, np.uint8)
        same_row = groups(rows)
        per_read = max(1, (1 << 20) // self.dtype.itemsize)
        for block in blocks(len(same_row), per_read):
            numbers = rows[[group[0] for group in same_row[block]]]
            contents = [self._large_row(int(numbers[0]))] if per_read == 1 else self._rows(numbers)
            for row, group in zip(contents, same_row[block], strict=True):
                for i in group:
                    buffer[at[i] : at[i] + lengths[i]] = row[starts[i] : starts[i] + lengths[i]]
        return buffer, at


class RangeFile(ExitStack):
    """An HDF5 file opened for `Ranges`. ``source`` is its path, or a PyTables file that stays as it is."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.path = path = getattr(source, "filename", source)
        require_file(path)
        if getattr(source, "isopen", False) and source.mode != "r":
            source.flush()
        self._source = source
        self._buffer = np.empty(0, np.uint8)
        self._cold = False
        with ExitStack() as opening:
            self._file = file = opening.enter_context(ProbedFile(path))
            self._fd = file.fileno()
            self._advise(0, 0, "POSIX_FADV_RANDOM")
            require_whole(self._fd, path)
            try:
                self.h5 = opening.enter_context(h5py.File(file, "r"))
            except OSError as error:
                raise InputError(f"{path} is damaged: {error}") from error
            self.push(opening.pop_all())

    @functools.cached_property
    def _library(self) -> Any:
        return self.enter_context(open_hdf5(self._source))

    @property
    def simulated(self) -> bool:
        return bool(self.h5.attrs.get(SIMULATED_MARK, False))

    def library_table(self, where: str) -> Any:
        return require_table(self._library, where)

    def table(self, where: str, columns: Iterable[str] = ()) -> Ranges:
        dataset = self.h5.get(where)
        if not isinstance(dataset, h5py.Dataset):
            raise InputError(f"{self.path} has no {where} table.")
        offsets = RowOffsets.of(dataset, self._file)
        ranges = (
            ByteRanges(self, where, dataset, offsets) if offsets else LibraryRanges(self.library_table(where))
        )
        require_columns(ranges.dtype.names or (), columns, f"{self.path}: {where}")
        return ranges

    def _advise(self, offset: int, length: int, advice: str) -> None:
        if hasattr(os, advice):
            os.posix_fadvise(self._fd, offset, length, getattr(os, advice))

    def read(self, starts: Array, stops: Array, margin: int) -> tuple[Array, Array]:
        """The file's bytes between each start and stop, as `Ranges.fetch` returns them."""
        order = np.argsort(starts)
        low, high = starts[order], np.maximum.accumulate(stops[order])
        opens = np.ones(len(low), bool)
        opens[1:] = low[1:] > high[:-1] + _MERGE_GAP
        offsets = low[opens]
        sizes = high[np.roll(opens, -1)] - offsets
        places = margin + np.cumsum(sizes) - sizes
        total = int(sizes.sum()) + 2 * margin
        if total > len(self._buffer):
            self._buffer = np.empty(2 * total, np.uint8)
        self._read_into(offsets.tolist(), sizes.tolist(), places.tolist())
        at = np.empty(len(low), np.int64)
        at[order] = low + (places - offsets)[np.cumsum(opens) - 1]
        return self._buffer[:total], at

    def _read_into(self, offsets: list[int], sizes: list[int], places: list[int]) -> None:
        view, fd, preadv = self._buffer.data, self._fd, os.preadv
        clock = time.perf_counter()
        if self._cold:
            # Announcing the reads lets the disk work on them together. From the page cache it is waste.
            for offset, size in zip(offsets, sizes, strict=True):
                self._advise(offset, size, "POSIX_FADV_WILLNEED")
        for offset, size, place in zip(offsets, sizes, places, strict=True):
            if preadv(fd, [view[place : place + size]], offset) != size:
                raise InputError(f"{self.path} is truncated: it ends before byte {offset + size:,}.")
        self._cold = time.perf_counter() - clock > 5e-6 * len(sizes) + sum(sizes) / 3e9
