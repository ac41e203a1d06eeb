"""Let HDF5 change a file without touching its old bytes until the change is complete."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py

from hetdex_cnn.hdf5.journal import Patch, Transaction

#: An ordinary change holds about a kilobyte.
MOST_HELD = 64 << 20


class StagedFile(io.RawIOBase):
    """A file object that passes writes beyond the old end through, and holds those inside it.

    HDF5 cannot be trusted to survive a failed write, so a failure is kept for `check` to raise, and
    HDF5 goes on against memory.
    """

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._position = 0
        self._failure: OSError | None = None
        self.size = transaction.original_size
        self.held: list[Patch] = []

    def check(self) -> None:
        if self._failure:
            raise self._failure
        if sum(len(data) for _, data in self.held) > MOST_HELD:
            raise OSError(errno.EFBIG, "HDF5 wants to reuse space inside the file; repack it with ptrepack")

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        view[:] = os.pread(self._transaction.fd, len(view), start).ljust(len(view), b"\0")
        for offset, data in self.held:
            low, high = max(offset, start), min(offset + len(data), start + len(view))
            if low < high:
                view[low - start : high - start] = data[low - offset : high - offset]
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        kept = max(0, self._transaction.original_size - start)
        if kept < len(view) and not self._failure:
            try:
                self._transaction.append(start + kept, view[kept:])
            except OSError as error:
                self._failure = error
        if self._failure:
            kept = len(view)
        if kept:
            self.held.append((start, bytes(view[:kept])))
        self._position += len(view)
        self.size = max(self.size, self._position)
        return len(view)


@contextmanager
def staged_change(fd: int) -> Iterator[tuple[h5py.File, StagedFile]]:
    """The file open in h5py for writing. What is done to it takes effect, whole, as the block ends."""
    with Transaction(fd) as transaction:
        staged = StagedFile(transaction)
        with h5py.File(staged, "r+", rdcc_nbytes=0) as h5:
            yield h5, staged
        staged.check()
        transaction.commit(staged.held, staged.size)
