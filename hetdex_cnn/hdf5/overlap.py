"""Many reads of one file, overlapped if its storage makes them wait.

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
import os
import time
from typing import Any

from hetdex_cnn.core.files import WholeReader, read_into
from hetdex_cnn.core.threads import overlapped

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
