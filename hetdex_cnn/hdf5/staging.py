"""Let HDF5 change a file without touching its old bytes until the change is complete and checked."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py

from hetdex_cnn.hdf5.checked_file import Patch
from hetdex_cnn.hdf5.journal import Transaction, overlay
from hetdex_cnn.util.files import read_into

#: An ordinary change holds about a kilobyte.
MOST_HELD = 64 << 20


class StagedFile(io.RawIOBase):
    """The file as it will be after `commit`. Writes beyond the old end pass through; the rest are held.

    HDF5 cannot be trusted to survive a failed read or write, so a failure is kept for `raise_failure`,
    and HDF5 goes on against memory.
    """

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._position = 0
        self._failure: BaseException | None = None
        self._size = transaction.original_size
        self._held: list[Patch] = []

    @contextmanager
    def open(self, mode: str) -> Iterator[h5py.File]:
        """The staged file in h5py. A failure that was kept is raised in place of whatever it led to."""
        try:
            with h5py.File(self, mode, rdcc_nbytes=0) as h5:
                yield h5
        finally:
            self.raise_failure()

    def raise_failure(self) -> None:
        """Call this between blocks of work, so that a failure does not fill the memory."""
        if self._failure:
            raise self._failure
        if sum(len(data) for _, data in self._held) > MOST_HELD:
            raise OSError(errno.EFBIG, "HDF5 wants to reuse space inside the file; repack it with ptrepack")

    def sync(self) -> None:
        """Have what was appended stored, so that a check reads it from the disk."""
        self._transaction.file.sync_from(self._transaction.original_size)

    def commit(self) -> None:
        self._transaction.commit(self._held, self._size)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        count = 0
        try:
            count = read_into(self._transaction.file.fd, view, self._position)
        except BaseException as error:  # a signal's, too
            self._failure = self._failure or error
        view[count:] = bytes(len(view) - count)
        overlay(view, self._position, self._held)
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        start = self._position
        inside = max(0, self._transaction.original_size - start)
        if inside < len(view) and not self._failure:
            try:
                self._transaction.append(start + inside, view[inside:])
            except BaseException as error:
                self._failure = error
        held = view if self._failure else view[:inside]
        if len(held):
            self._held.append((start, bytes(held)))
        self._position += len(view)
        self._size = max(self._size, self._position)
        return len(view)
