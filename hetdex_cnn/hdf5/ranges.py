"""Parts of rows from tables whose rows are too large to read whole.

A row of ``/Data/Images`` is 12.8 MB and a cutout needs 33 kB of it. Without filters a chunk is the
raw rows, so `ByteRanges` reads them at their file offsets. Any other table is served by
`LibraryRanges`, through PyTables, with the same interface.

From the page cache a read takes microseconds, and a plain loop is quickest. A cold local disk is best
told of all the reads at once. A network file system may ignore such hints, and takes a millisecond for
each read, however many are under way: there, threads do the reading. `Reader` tries the three in that
order, and goes by the clock.

Files are never mapped into memory. A page fault on a network file system waits alone, and a failed one
kills the process.
"""

from __future__ import annotations

import enum
import errno
import functools
import json
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, groups
from hetdex_cnn.core.errors import HetdexCnnError, InputError
from hetdex_cnn.core.files import WholeReader, read_into, require_file
from hetdex_cnn.core.provenance import RECORD, SIMULATED_MARK, settings_of
from hetdex_cnn.core.threads import overlapped
from hetdex_cnn.hdf5 import offsets
from hetdex_cnn.hdf5.files import (
    BLOCK_BYTES,
    open_hdf5,
    read_rows,
    require_columns,
    require_table,
    require_whole,
)
from hetdex_cnn.hdf5.offsets import ChunkSearch, RowOffsets

#: A read has waited if it took longer than this, plus its size over this many bytes a second.
_WAIT, _CACHE_RATE = 1e-4, 1e9

#: The offset in the file, the size, and the place in the buffer.
Piece = tuple[int, int, int]


class _Way(enum.IntEnum):
    IN_TURN = 0
    WITH_HINTS = 1
    IN_THREADS = 2


#: So many reads in a row must wait before the next way is tried. Hints that work make the disk answer in
#: bursts, so they are given longer.
_PATIENCE = {_Way.IN_TURN: 2, _Way.WITH_HINTS: 8}


def advise(fd: int, offset: int, size: int, advice: str) -> None:
    """`os.posix_fadvise`, where there is one."""
    if hasattr(os, advice):
        os.posix_fadvise(fd, offset, size, getattr(os, advice))


class Reader:
    """Fills buffers from one open file."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._way = _Way.IN_TURN
        self._waits = 0

    @property
    def needs_threads(self) -> bool:
        """Whether each read has turned out to wait, whatever the hints."""
        return self._way is _Way.IN_THREADS

    def use_threads(self) -> None:
        """Skip the other ways, as when another file of the same storage has needed threads."""
        self._way = _Way.IN_THREADS

    def fill(self, buffer: memoryview, pieces: list[Piece]) -> None:
        """Read each piece, whole. A file that ends before one does is an `OSError`."""
        while pieces:
            way = self._way
            if way is _Way.IN_THREADS:
                overlapped(functools.partial(self._read, buffer), pieces)
                return
            if way is _Way.WITH_HINTS:
                for offset, size, _ in pieces:
                    advise(self._fd, offset, size, "POSIX_FADV_WILLNEED")
            pieces = self._until_slow(buffer, pieces, way)

    def _until_slow(self, buffer: memoryview, pieces: list[Piece], way: _Way) -> list[Piece]:
        """Read in turn. If reads keep waiting, move on to the next way, and return the unread pieces."""
        fd, preadv, clock = self._fd, os.preadv, time.perf_counter
        remaining, before = iter(pieces), clock()
        for offset, size, place in remaining:
            # This loop is the hottest of a warm run, so it makes the first call itself.
            if preadv(fd, [buffer[place : place + size]], offset) != size:
                self._read(buffer, (offset, size, place))
            now = clock()
            if now - before < _WAIT + size / _CACHE_RATE:
                self._waits = 0
            else:
                self._waits += 1
                if self._waits >= _PATIENCE[way]:
                    self._way, self._waits = _Way(way + 1), 0
                    break
            before = now
        return list(remaining)

    def _read(self, buffer: memoryview, piece: Piece) -> None:
        offset, size, place = piece
        if read_into(self._fd, buffer[place : place + size], offset) < size:
            raise OSError(errno.EIO, f"it is truncated, and ends before byte {offset + size:,}")


class BlockReader(WholeReader):
    """A file for h5py to read through. It serves HDF5's many small reads from a few larger ones."""

    _BLOCK, _MOST_BLOCKS = 32 << 10, 256

    def __init__(self, path: Any) -> None:
        super().__init__(path)
        self._blocks: dict[int, bytearray] = {}

    def block(self, number: int) -> bytearray:
        """The bytes of one block, with zeros past the end of the file."""
        if number not in self._blocks:
            if len(self._blocks) >= self._MOST_BLOCKS:
                self._blocks.clear()
            data = bytearray(self._BLOCK)
            read_into(self.fileno(), data, number * self._BLOCK)
            self._blocks[number] = data
        return self._blocks[number]

    def bytes_at(self, offset: int, size: int) -> bytes:
        first, skip = divmod(offset, self._BLOCK)
        numbers = range(first, (offset + size - 1) // self._BLOCK + 1)
        return b"".join(map(self.block, numbers))[skip : skip + size]

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self.tell()
        if len(view) > self._BLOCK:
            return super().readinto(buffer)
        view[:] = self.bytes_at(start, len(view))
        self.seek(start + len(view))
        return len(view)


#: Ranges closer than this share one system call.
_MERGE_GAP = 4096
#: Where each read waits, some do so across this gap, which spans the rest of a row of ``/Data/Fibers``.
_SLOW_MERGE_GAP = 56 << 10
#: Errors that say something of this process, and nothing of the file.
_NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
#: PyTables may be used by only one thread at a time.
_pytables_lock = threading.RLock()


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

    @property
    def names(self) -> tuple[str, ...]:
        return self.dtype.names or ()

    def scan(self, *names: str) -> Iterator[tuple[slice, dict[str, Array]]]:
        """Some columns of the whole table, block by block."""
        for block in blocks(self.nrows, max(1, BLOCK_BYTES // min(self.dtype.itemsize, _MERGE_GAP))):
            yield block, self.read(np.arange(block.start, block.stop), *names)

    def offset(self, name: str) -> int:
        """How many bytes into a row the named column begins."""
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
        columns = {name: np.empty(len(rows), self.dtype[name]) for name in names}
        self.expect(rows)
        bytes_a_row = min(self.dtype.itemsize, length + _MERGE_GAP)
        for block in blocks(len(rows), max(1, BLOCK_BYTES // bytes_a_row)):
            buffer, at = self.fetch(rows[block], start, length)
            for name, column in columns.items():
                column[block] = at_every_byte(buffer, self.dtype[name])[at + (self.offset(name) - start)]
        return columns


def at_every_byte(buffer: Array, dtype: np.dtype) -> Array:
    """A view whose element ``i`` is the value of type ``dtype`` that begins at byte ``i``."""
    return np.ndarray((len(buffer) - dtype.itemsize + 1,), dtype, buffer.data, strides=(1,))


class ByteRanges(Ranges):
    """Reads at the rows' own offsets in the file."""

    is_raw = True

    def __init__(self, file: RangeFile, where: str, dataset: h5py.Dataset, offsets: RowOffsets) -> None:
        self.dtype, self.nrows = offsets.dtype, len(dataset)
        self._file, self._where, self._offsets = file, where, offsets

    def _find(self, rows: Array) -> Array | None:
        with self._file.reading():
            return self._offsets(rows)

    def expect(self, rows: Array) -> None:
        self._find(rows)

    def scan(self, *names: str) -> Iterator[tuple[slice, dict[str, Array]]]:
        """A table of short rows is read a chunk at a time, not row by row."""
        size, step = self.dtype.itemsize, self._offsets.chunk_rows
        suits_chunks = self._offsets.is_chunked and size <= _MERGE_GAP and step * size <= BLOCK_BYTES
        if not suits_chunks or self._find(np.arange(0, self.nrows, step)) is None:
            yield from super().scan(*names)
            return
        for block in blocks(self.nrows, BLOCK_BYTES // (step * size) * step):
            firsts = np.arange(block.start, block.stop, step)
            counts = np.minimum(step, block.stop - firsts)
            buffer, places = self.fetch(firsts, 0, counts * size)
            chunks = [
                np.ndarray(n, self.dtype, buffer.data, at) for n, at in zip(counts, places, strict=True)
            ]
            yield block, {name: np.concatenate([chunk[name] for chunk in chunks]) for name in names}

    def fetch(
        self, rows: Array, start: Array | int, length: Array | int, margin: int = 0
    ) -> tuple[Array, Array]:
        offsets = self._find(rows)
        if offsets is None:
            return LibraryRanges(self._file.library_table(self._where), self.dtype).fetch(
                rows, start, length, margin
            )
        return self._file.read_ranges(offsets + start, offsets + start + length, margin)


class LibraryRanges(Ranges):
    """The library's own read. Large rows are kept for a while, as one IFU has twelve images."""

    def __init__(self, table: Any, dtype: np.dtype | None = None) -> None:
        self.dtype, self.nrows = table.dtype if dtype is None else dtype, int(table.nrows)
        self._table = table
        self._large_row = functools.lru_cache(maxsize=12)(lambda row: self._rows(np.array([row]))[0])

    def _rows(self, rows: Array) -> Array:
        with _pytables_lock:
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
    """An HDF5 file opened for `Ranges`. ``source`` is its path, or a PyTables file that stays as it is.

    Whatever is wrong with the file is an `InputError`. Several threads may read from it.
    """

    #: The most ranges that share reads across `_SLOW_MERGE_GAP`. Without a limit, one narrow column of a wide
    #: table would cost the whole table.
    most_merged: float = 64

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.path: Path = require_file(getattr(source, "filename", source))
        if getattr(source, "isopen", False) and source.mode != "r":
            source.flush()
        self._source = source
        self._buffers = threading.local()
        with ExitStack() as opening, self.reading():
            self._file = opening.enter_context(BlockReader(self.path))
            self.fd = self._file.fileno()
            self.reader = Reader(self.fd)
            advise(self.fd, 0, 0, "POSIX_FADV_RANDOM")
            self._before_reading()
            require_whole(self.fd, self.path)
            self._file.block(0)  # here, other threads need not wait for it under h5py's lock
            self.h5 = opening.enter_context(h5py.File(self._file, "r"))
            self._open_tables()
            self.push(opening.pop_all())

    def _before_reading(self) -> None:
        """For a subclass that locks the file."""

    def _open_tables(self) -> None:
        """For a subclass. If it fails, the file is closed."""

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn the complaints of h5py and of the system about this file into our error."""
        try:
            yield
        except HetdexCnnError:
            raise
        except (OSError, KeyError, RuntimeError) as error:  # h5py raises all three on damage
            if getattr(error, "errno", None) in _NOT_THE_FILES_FAULT:
                raise
            cause = getattr(error, "strerror", None) or str(error).strip("'")
            raise InputError(f"{self.path} is damaged, or cannot be read: {cause}") from error

    def __contains__(self, where: str) -> bool:
        with self.reading():
            return where in self.h5

    def attribute(self, where: str, name: str) -> Any:
        """An attribute of a node, or None."""
        with self.reading():
            return self.h5[where].attrs.get(name)

    @functools.cached_property
    def simulated(self) -> bool:
        """Whether it bears the simulator's mark. That is read as bytes: h5py cannot read PyTables' True."""
        with self.reading():
            if SIMULATED_MARK not in self.h5.attrs:
                return False
            mark = self.h5.attrs.get_id(SIMULATED_MARK)
            stored = np.zeros(mark.shape, f"V{mark.get_type().get_size()}")
            mark.read(stored, mtype=mark.get_type())
        return any(stored.tobytes())

    @property
    def simulation(self) -> str | None:
        """The settings with which it was simulated, if it says."""
        return settings_of(json.loads(self.attribute("/", RECORD) or "{}")) if self.simulated else None

    @functools.cached_property
    def _library(self) -> Any:
        opened = ExitStack()

        @self.callback
        def close() -> None:
            with _pytables_lock:
                opened.close()

        return opened.enter_context(open_hdf5(self._source))

    def library_table(self, where: str) -> Any:
        """A table as PyTables opens it."""
        with _pytables_lock:
            return require_table(self._library, where)

    def table(self, where: str, columns: Iterable[str] = ()) -> Ranges:
        """The table at ``where``, once it is known to have ``columns``."""
        with self.reading():
            dataset = self.h5[where] if where in self else None  # `get` would hide damage
            if not isinstance(dataset, h5py.Dataset):
                raise InputError(f"{self.path} has no {where} table.")
            offsets = RowOffsets.of(dataset, self._chunk_search(dataset))
        ranges: Ranges
        if offsets:
            ranges = ByteRanges(self, where, dataset, offsets)
        else:
            ranges = LibraryRanges(self.library_table(where))
        require_columns(ranges.names, columns, f"{self.path}: {where}")
        return ranges

    def _chunk_search(self, dataset: h5py.Dataset) -> ChunkSearch | None:
        if self.h5.id.get_create_plist().get_sizes() != (8, 8) or self.h5.userblock_size:
            return None
        root = offsets.find_root(self._file.bytes_at, h5py.h5g.get_objinfo(dataset.id).objno[0])
        return None if root is None else functools.partial(offsets.search, self._read_nodes, root)

    def _read_nodes(self, addresses: Array) -> Array:
        size = offsets.NODE.itemsize
        buffer, at = self.read_ranges(addresses, addresses + size, 0)
        return at_every_byte(buffer, np.dtype((np.void, size)))[at].view(offsets.NODE)

    def read_ranges(self, starts: Array, stops: Array, margin: int) -> tuple[Array, Array]:
        """The file's bytes between each start and stop, as `Ranges.fetch` returns them."""
        order = np.argsort(starts, kind="stable")
        low, high = starts[order], np.maximum.accumulate(stops[order])
        opens_a_read = np.ones(len(low), bool)
        gap = _SLOW_MERGE_GAP if self.reader.needs_threads and len(low) <= self.most_merged else _MERGE_GAP
        opens_a_read[1:] = low[1:] > high[:-1] + gap
        offsets = low[opens_a_read]
        sizes = high[np.append(opens_a_read[1:], opens_a_read[:1])] - offsets
        places = margin + np.cumsum(sizes) - sizes
        buffer = self._buffer(int(sizes.sum()) + 2 * margin)
        with self.reading():
            self.reader.fill(
                buffer.data, list(zip(offsets.tolist(), sizes.tolist(), places.tolist(), strict=True))
            )
        at = np.empty(len(low), np.int64)
        at[order] = low + (places - offsets)[np.cumsum(opens_a_read) - 1]
        return buffer, at

    def _buffer(self, size: int) -> Array:
        """This thread's buffer, which is used again and again, since fresh memory is slow."""
        if size >= len(getattr(self._buffers, "bytes", ())):
            self._buffers.bytes = np.empty(2 * size + 1, np.uint8)
        return self._buffers.bytes[:size]
