"""Noticing that a library's write failed, whatever the library makes of it."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hetdex_cnn.util.files import read_into, write_at

CUT_SHORT = "a write was cut short, as it is when the disk or the quota is full"
#: What torch.save and numpy's tofile say, without the system's reason.
_NO_REASON = re.compile(r"PytorchStreamWriter|inline_container|iostream error|\d+ requested and \d+ written")


def hdf5_errno(error: BaseException) -> int:
    """The system's error number that HDF5 quotes in an error of PyTables or h5py, or 0."""
    quoted = re.search(r"errno = (\d+)", f"{error} {getattr(error, 'h5backtrace', '')}")
    return int(quoted[1]) if quoted else 0


def cause_of_failed_write(error: BaseException, folder: Path) -> str | None:
    """A few words on why a write under ``folder`` failed; None if ``error`` is about something else."""
    chain = list(_chain(error))
    for link in chain:
        if number := hdf5_errno(link):
            return os.strerror(number)
        if isinstance(link, OSError) and link.errno:
            return link.strerror if _concerns(link, folder) else None
    if any(_NO_REASON.search(str(link)) for link in chain):
        return CUT_SHORT
    return str(error).rstrip(".") if isinstance(error, OSError) else None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _concerns(error: OSError, folder: Path) -> bool:
    """False for an error that names some other file, such as an input."""
    if not isinstance(error.filename, str | os.PathLike):
        return True
    named, folder = Path(error.filename).absolute(), folder.absolute()
    return named.is_relative_to(folder) or folder.is_relative_to(named)


class _GuardedFile(io.RawIOBase):
    """A file that keeps its first failed write to itself, and drops all later writes.

    It has no ``fileno``, so a library cannot write past it.
    """

    mode = "wb+"

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._position = 0
        self._size = os.fstat(fd).st_size
        self.failure: OSError | None = None

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = read_into(self._fd, buffer, self._position)
        self._position += count
        return count

    def write(self, buffer: Any) -> int:
        view = memoryview(buffer)
        if view.nbytes and not self.failure:
            with self._keeping_failure():
                write_at(self._fd, view.cast("B"), self._position)
        self._position += view.nbytes
        self._size = max(self._size, self._position)
        return view.nbytes

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        with self._keeping_failure():
            os.ftruncate(self._fd, self._size)
        return self._size

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error


@contextmanager
def guarded_file(path: Path) -> Iterator[Any]:
    """``path``, open in binary for a library to write to. A failed write is raised as the block ends.

    Give it to h5py, which crashes once it has seen a write fail, and to astropy's FITS writer and
    `numpy.save`, which do not notice when the last bytes of an array are lost.
    """
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    file = _GuardedFile(fd)
    try:
        yield file
    except Exception:
        if not file.failure:
            raise
    finally:
        os.close(fd)
    if file.failure:
        raise file.failure
