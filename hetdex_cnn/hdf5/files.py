"""Opening HDF5 files, with errors that name the cause; and making new ones that carry their provenance."""

from __future__ import annotations

import ctypes
import errno
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import FileInUseError, HetdexCnnError, InputError
from hetdex_cnn.core.files import is_path, require_file, user_path
from hetdex_cnn.core.outputs import CUT_SHORT, guarded_file, hdf5_errno
from hetdex_cnn.core.provenance import LONGEST_ATTRIBUTE, RECORD, SIMULATED_MARK
from hetdex_cnn.hdf5.journal import find_superblock, needs_recovery

if TYPE_CHECKING:
    import tables

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
BLOCK_BYTES = 8 << 20
#: Reading through a gap this small is cheaper than another call to the library.
_GAP_BYTES = 32 << 10


def is_hdf5(source: object) -> bool:
    """Whether ``source`` is the path of a file that is HDF5, or is named as if it were."""
    if not is_path(source):
        return False
    source = user_path(source)
    if os.path.isdir(source):
        return False
    if os.fspath(source).lower().endswith(HDF5_SUFFIXES):
        return True
    if not (os.path.isfile(source) and os.access(source, os.R_OK)):
        return False
    with open(source, "rb", buffering=0) as file:
        return find_superblock(file.fileno()) is not None


def require_whole(fd: int, path: PathLike) -> None:
    """Refuse a file that is not HDF5, is cut short, or is in the middle of one of our writes."""
    superblock, size = find_superblock(fd), os.fstat(fd).st_size
    if superblock is None:
        raise InputError(f"{path} is not an HDF5 file.")
    if needs_recovery(fd):
        raise InputError(
            f"{path} is in the middle of a write by hetdex-cnn. If that run is gone, nothing is lost: "
            f"run `hetdex-cnn annotate --recover {shlex.quote(str(path))}`."
        )
    if size < superblock.end:
        raise InputError(f"{path} is truncated: HDF5 expects more than its {size:,} bytes. Copy it again.")


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn PyTables' complaints about ``path`` into our errors."""
    import tables

    try:
        yield
    except tables.HDF5ExtError as error:
        raise _explain(error, path) from error


def _explain(error: Any, path: PathLike) -> HetdexCnnError:
    """Tell a refused lock, a failing disk and a damaged file apart, by HDF5's innermost complaint."""
    complaint = error.h5backtrace[-1][-1] if error.h5backtrace else str(error).strip().splitlines()[-1]
    number = hdf5_errno(error)
    if not complaint.startswith("unable to lock file"):
        if number:
            return InputError(f"{path} cannot be read: {os.strerror(number)}.")
        return InputError(f"{path} is damaged: {complaint}.")
    if number == errno.EWOULDBLOCK:
        return FileInUseError(f"{path} is locked: another program is writing to it. Run again when it ends.")
    return InputError(
        f"{path} lies on a file system without locks ({os.strerror(number)}). Start with "
        "HDF5_USE_FILE_LOCKING=FALSE in the environment."
    )


@contextmanager
def open_hdf5(source: Any) -> Iterator[Any]:
    """A PyTables file for reading. One that the caller opened is used as it is, and left open."""
    import tables

    if isinstance(source, tables.File):
        if not source.isopen:
            raise InputError(f"{source.filename} has been closed.")
        yield source
        return
    source = require_file(source)
    with open(source, "rb", buffering=0) as file:
        require_whole(file.fileno(), source)
    with reading(source):
        try:
            h5 = tables.open_file(os.fspath(source), "r")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            if "is already opened" not in str(error):
                raise InputError(f"{source} is damaged: {error}") from error
            raise FileInUseError(
                f"{source} is open for writing here. Close it, or pass the handle."
            ) from error
    with h5:
        yield h5


def is_simulated(h5: Any) -> bool:
    """Whether a PyTables file has the simulator's mark."""
    return bool(getattr(h5.root._v_attrs, SIMULATED_MARK, False))


def require_table(h5: Any, where: str, columns: Iterable[str] = ()) -> Any:
    """The PyTables table at ``where``, through soft links, once it is known to have ``columns``."""
    import tables

    with reading(h5.filename):
        node = h5.get_node(where) if where in h5 else None
        if isinstance(node, tables.link.SoftLink):
            node = None if node.is_dangling() else node.dereference()
    if isinstance(node, tables.UnImplemented):
        raise InputError(f"{h5.filename}: {where} is damaged, or has a type that PyTables cannot read.")
    if not isinstance(node, tables.Table):
        raise InputError(f"{h5.filename} has no {where} table.")
    require_columns(node.colnames, columns, f"{h5.filename}: {where}")
    return node


def require_columns(present: Iterable[str], wanted: Iterable[str], origin: str) -> None:
    """Refuse a table, which the message calls ``origin``, that lacks some of the ``wanted`` columns."""
    missing = [name for name in wanted if name not in present]
    if missing:
        raise InputError(f"{origin} has no column {', '.join(missing)}.")


def scan(table: Any) -> Iterator[tuple[slice, Array]]:
    """A whole PyTables table, block by block: the place of each block, and its rows."""
    for block in blocks(int(table.nrows), max(1, BLOCK_BYTES // int(table.rowsize))):
        with reading(table._v_file.filename):
            yield block, table.read(block.start, block.stop)


def read_rows(table: Any, rows: Array, columns: Iterable[str] | None = None) -> Array:
    """Some columns of some rows, in the order of ``rows``, in bounded memory."""
    names = list(table.colnames if columns is None else columns)
    values = np.empty(len(rows), [(name, table.dtype[name]) for name in names])
    if len(rows) == 0:
        return values
    order = np.argsort(rows, kind="stable")
    ranked = rows[order]
    size = int(table.rowsize)
    # A new read begins after a wide gap, and at each block's boundary.
    apart = (np.diff(ranked) > 1 + _GAP_BYTES // size) | (np.diff(ranked // max(1, BLOCK_BYTES // size)) > 0)
    edges = [0, *(np.flatnonzero(apart) + 1).tolist(), len(rows)]
    with reading(table._v_file.filename):
        for low, high in zip(edges, edges[1:], strict=False):
            first = int(ranked[low])
            block = table.read(first, int(ranked[high - 1]) + 1)
            for name in names:
                values[name][order[low:high]] = block[name][ranked[low:high] - first]
    return values


@contextmanager
def new_hdf5(path: Path, record: Mapping[str, Any]) -> Iterator[tables.File]:
    """A new PyTables file with the provenance ``record``. Use it inside `new_file` or `new_folder`.

    PyTables ignores what HDF5 reports when it flushes or closes. So rows are not cached, which makes a
    failed write of rows fail at once; and a failed write of anything else fails again at the close,
    where we ask HDF5 ourselves. Either is raised as an `OSError`. Store tables or chunked arrays: HDF5
    buffers a plain array, and can lose it unnoticed.
    """
    import tables

    text = json.dumps(record)
    try:
        # With the default node cache, PyTables can keep a file with several indexes locked past close().
        with tables.open_file(path, "w", node_cache_slots=1024, chunk_cache_size=0) as h5:
            if len(text) <= LONGEST_ATTRIBUTE:
                h5.root._v_attrs[RECORD] = np.bytes_(text)
            if record["simulated"]:
                h5.root._v_attrs[SIMULATED_MARK] = np.int8(1)  # h5py cannot read a PyTables bool
            yield h5
        outcome = tables.HDF5ExtError(h5bt=True)  # picks up the errors of HDF5's last call, the close
        if outcome.h5backtrace:
            raise outcome
    except tables.HDF5ExtError as error:
        _avoid_crash_at_exit(tables.hdf5_version)
        number = hdf5_errno(error)
        raise OSError(number or errno.EIO, os.strerror(number) if number else CUT_SHORT) from None
    if len(text) > LONGEST_ATTRIBUTE:
        import h5py

        with guarded_file(path) as file, h5py.File(file, "r+") as reopened:
            reopened.attrs[RECORD] = text  # of variable length, which PyTables can read but not write


def _avoid_crash_at_exit(hdf5_version: str) -> None:
    """After a failed close, HDF5 before 1.14.6 closes the file again at exit, and crashes.

    The C library runs its newest exit handler first. So we add one that ends the process there, with its
    own status, once Python has finished its own cleaning up.
    """
    libc = ctypes.CDLL(None)
    is_affected = [int(part) for part in re.findall(r"\d+", hdf5_version)[:3]] < [1, 14, 6]
    if is_affected and hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
