"""The only way by which a survey file is changed: under a lease, and with each write read back."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Sequence

from hetdex_cnn.util.files import read_at, write_at

#: An offset in the file, and the bytes that belong there.
Patch = tuple[int, bytes | bytearray | memoryview]


def check_failed(what: str) -> OSError:
    """The error for a file system that did not keep what it was given, or did not give what it keeps."""
    return OSError(errno.EIO, f"reading back showed that {what}")


class CheckedFile:
    """An open file. ``require_held`` is called before each change, and raises if we may make none."""

    def __init__(self, fd: int, require_held: Callable[[], None]) -> None:
        self.fd = fd
        self._require_held = require_held

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, size: int, offset: int) -> bytearray:
        """Bytes that a change will rest on. They are read twice, and must be the same."""
        data = read_at(self.fd, size, offset)
        if data != read_at(self.fd, size, offset):
            raise check_failed(f"two reads at byte {offset:,} differ")
        return data

    def write(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        """Write without a check, which the caller makes later."""
        self._require_held()
        write_at(self.fd, data, offset)

    def store(self, patches: Sequence[Patch]) -> None:
        """Write ``patches``, which do not overlap, wait for the disk, and read them back from it."""
        for offset, data in patches:
            self.write(data, offset)
        os.fsync(self.fd)
        for offset, data in patches:
            self._forget(offset, len(data))
        for offset, data in patches:
            if read_at(self.fd, len(data), offset) != data:
                raise check_failed(f"the write at byte {offset:,} was not stored")

    def sync_from(self, offset: int) -> None:
        """Wait for the disk, and have later reads from ``offset`` on come from it."""
        os.fsync(self.fd)
        self._forget(offset, self.size - offset)

    def truncate(self, size: int) -> None:
        self._require_held()
        os.ftruncate(self.fd, size)
        os.fsync(self.fd)

    def _forget(self, offset: int, size: int) -> None:
        """Drop a range from this node's cache."""
        if size > 0 and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fd, offset, size, os.POSIX_FADV_DONTNEED)
