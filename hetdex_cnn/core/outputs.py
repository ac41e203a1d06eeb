"""Output files and folders, which appear whole or not at all, whatever a library makes of a failed write.

An output is built in a hidden folder, ``.partial-NAME/RUN``, and moved into place when it is whole. Each
output has its own hidden folder, so that what a killed run left is found without listing a folder that
thousands of tasks write to.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hetdex_cnn.core.errors import HetdexCnnError, OutputError
from hetdex_cnn.core.files import make_shared_folder, read_into, write_at
from hetdex_cnn.core.processes import Process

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


PARTIAL_PREFIX = ".partial-"
#: No batch job lasts this long, so another host's partial output of this age is a dead run's.
_ABANDONED_AFTER = 14 * 24 * 3600


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes ``path`` when the block ends well.

    A write that fails in the block is an `OutputError`, and an earlier ``path`` stays as it was.
    """
    with _workspace(path, path.parent) as workspace:
        partial = workspace / path.name
        yield partial
        _sync(partial)
        with contextlib.suppress(OSError):  # a private file stays private
            shutil.copymode(path, partial)
        partial.replace(path)


@contextmanager
def new_folder(
    path: Path, outdated: Iterable[Path] = (), guard: Callable[[Path], None] = lambda old: None
) -> Iterator[Path]:
    """A folder to fill, whose files go into ``path`` when the block ends well.

    The files that they replace go, and so do the ``outdated`` ones. ``guard`` is shown each of those first,
    and may refuse. All other files stay. After a failure ``path`` is as it was.
    """
    with _workspace(path, path if path.exists() else path.parent) as workspace:
        partial = workspace / path.name
        partial.mkdir()
        yield partial
        for entry in partial.rglob("*"):
            if entry.is_file():
                _sync(entry)
        if path.exists():
            _merge(partial, path, set(outdated), guard, aside=workspace / f"{path.name}.earlier")
        else:
            partial.rename(path)


@contextmanager
def _workspace(path: Path, home: Path) -> Iterator[Path]:
    """A folder under ``home`` for this run alone to build ``path`` in. It is removed afterwards."""
    runs = home / f"{PARTIAL_PREFIX}{path.name}"[:100]
    workspace = runs / Process.this().unique_name()
    try:
        _make_workspace(workspace)
        _clear_dead_runs(workspace)
        yield workspace
    except OutputError as error:  # of a file inside a new folder: name it as the user would find it
        error.args = (str(error.args[0]).replace(str(workspace), str(path.parent)),)
        raise
    except HetdexCnnError:
        raise
    except Exception as error:
        cause = cause_of_failed_write(error, home)
        if cause is None:
            raise
        raise OutputError(f"{path} could not be written: {cause}.") from error
    finally:
        shutil.rmtree(workspace, ignore_errors=True)
        with contextlib.suppress(OSError):
            runs.rmdir()


def _make_workspace(workspace: Path) -> None:
    workspace.parent.parent.mkdir(parents=True, exist_ok=True)
    try:
        make_shared_folder(workspace.parent)
        workspace.mkdir()
    except FileNotFoundError:  # a run that just ended removed the folder above it
        workspace.mkdir(parents=True, exist_ok=True)


def _clear_dead_runs(workspace: Path) -> None:
    """Remove the siblings of ``workspace`` whose runs are surely over."""
    for other in workspace.parent.iterdir():
        owner = Process.from_name(other.name)
        if other != workspace and owner and (owner.is_dead() or time.time() > owner.seen + _ABANDONED_AFTER):
            shutil.rmtree(other, ignore_errors=True)


def _sync(path: Path) -> None:
    """Wait for the disk. A network file system reports a full quota only now."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def _merge(
    partial: Path, path: Path, outdated: set[Path], guard: Callable[[Path], None], aside: Path
) -> None:
    """Move the contents of ``partial`` into ``path``, and undo every move if one fails.

    All earlier outputs leave before any new one comes, so not even a kill mixes two runs' files.
    """
    arrivals = list(_moves(partial, path))
    earlier = sorted(outdated | {target for _, target in arrivals if os.path.lexists(target)})
    for old in earlier:
        guard(old)
    aside.mkdir()
    done: list[tuple[Path, Path]] = []

    def move(pairs: Iterable[tuple[Path, Path]]) -> None:
        for source, target in pairs:
            done.append((source, target))
            source.rename(target)

    try:
        move((old, aside / str(number)) for number, old in enumerate(earlier))
        move(arrivals)
    except BaseException:
        for source, target in reversed(done):
            if not os.path.lexists(source):
                target.rename(source)
        raise
    for folder in {old.parent for old in outdated} - {path}:
        with contextlib.suppress(OSError):
            os.removedirs(folder)  # as far up as they are empty


def _moves(partial: Path, path: Path) -> Iterator[tuple[Path, Path]]:
    """The renames that put what is in ``partial`` into ``path``. A folder that both have is merged."""
    for entry in sorted(partial.iterdir()):
        target = path / entry.name
        if not target.is_dir():
            yield entry, target
        elif entry.is_dir():
            yield from _moves(entry, target)
        else:
            raise OutputError(f"{target} is a folder, so that file cannot be written. Move it away.")
