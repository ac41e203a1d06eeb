"""The one writer of columns in ``/Detections``.

A change to the set of columns writes a new table at the end of the file and swaps it in, all or
nothing. Columns that exist are updated where they lie, row by row, and the file does not grow.
"""

from __future__ import annotations

import json
import logging
import mmap
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hetdex_cnn.aliases import Array, PathLike
from hetdex_cnn.errors import FileInUseError, OutputError
from hetdex_cnn.hdf5 import locks
from hetdex_cnn.hdf5.files import BLOCK_BYTES, require_whole
from hetdex_cnn.hdf5.journal import Patch, Transaction, recover
from hetdex_cnn.hdf5.offsets import RowOffsets
from hetdex_cnn.hdf5.rewrite import copy_table, require_copyable
from hetdex_cnn.hdf5.staging import staged_change
from hetdex_cnn.hdf5.superblock import find_superblock
from hetdex_cnn.provenance import FORMAT_VERSION, RECORD
from hetdex_cnn.util.arrays import blocks
from hetdex_cnn.util.files import require_file

log = logging.getLogger(__name__)

#: The record has a fixed size, so that rewriting it takes no new space.
RECORD_BYTES = 32_000
#: How long finished scores wait for a reader that opened the file while they were computed.
PATIENCE = 5.0
_TABLE, _SPARE_NAME = "Detections", "_hetdex_cnn_new_table"

Record = Mapping[str, Mapping[str, Any]]


@dataclass
class NewColumn:
    """A whole column, and the value that stands for "none" in it."""

    values: Array
    fill: np.generic
    #: Empty the stored column first, so that it never holds old and new values together.
    clear: bool = False


class ColumnWriter:
    """Holds a detection file from before the slow work until its columns are written.

    Entering refuses a file that is in use and repairs one that a killed run left. From then on
    other programs may read the file but not write to it; `write` shuts the readers out as well.
    """

    def __init__(self, path: PathLike, *, lock: bool = True) -> None:
        self.path, self._locking = Path(path), lock
        self.recovered = False

    def __enter__(self) -> ColumnWriter:
        require_file(self.path)
        # Root may write to anything, but a file with no write bit was meant to stay as it is.
        if not (os.access(self.path, os.W_OK) and self.path.stat().st_mode & 0o222):
            raise OutputError(f"{self.path} is read-only. `hetdex-cnn score` writes the scores to a table.")
        self._fd = os.open(self.path, os.O_RDWR)
        try:
            self._lock(exclusive=True)
            self.recovered = recover(self._fd)
            if self.recovered:
                log.warning("%s: cleared what an interrupted run left behind", self.path)
            require_whole(self._fd, self.path)
            self._lock(exclusive=False)
            self._state = self._stamp()
        except BaseException:
            os.close(self._fd)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._fd)

    def _lock(self, *, exclusive: bool, patience: float = 0) -> None:
        locks.require_only_handle(self._fd, self.path)
        if self._locking:
            locks.lock(self._fd, self.path, exclusive=exclusive, patience=patience)

    def _stamp(self) -> tuple[int, ...]:
        now = self.path.stat() if self.path.exists() else None
        return (now.st_ino, now.st_size, now.st_mtime_ns) if now else ()

    @contextmanager
    def _table(self) -> Iterator[h5py.Dataset]:
        with open(self._fd, "rb", buffering=0, closefd=False) as file, h5py.File(file, "r") as h5:
            yield h5[_TABLE]

    def check(self) -> None:
        """Refuse now what `write` would have to refuse after the slow work."""
        with self._table() as table:
            require_copyable(table)
            if not isinstance(table.file.get(_TABLE, getlink=True), h5py.HardLink):
                raise OutputError(f"{self.path}: /Detections is a link. Annotate the table's own file.")
        superblock = find_superblock(self._fd)
        if superblock and os.fstat(self._fd).st_size > superblock.end + (1 << 20):
            raise OutputError(
                f"{self.path} holds data past HDF5's own end, as a crashed writer leaves. Look into that "
                "first; `h5clear --increment` makes it part of the file."
            )

    def write(self, columns: Mapping[str, NewColumn], record: Record, remove: Collection[str] = ()) -> None:
        """Store ``columns``, take out those in ``remove``, and store ``record`` as their provenance."""
        self._lock(exclusive=True, patience=PATIENCE)
        if self._stamp() != self._state:
            raise FileInUseError(f"{self.path} was changed or replaced by another program. Run again.")
        with self._table() as table:
            stored, offsets = table.dtype, RowOffsets.of(table)
            rows = offsets(np.arange(0, len(table), table.chunks[0])) if offsets else None
            layout = None if rows is None else _Layout(stored, len(table), table.chunks[0], rows)
        fitting = {n for n, c in columns.items() if n in stored.names and stored[n] == c.values.dtype}
        try:
            if layout and fitting == set(columns) and not remove:
                self._update(layout, columns, record)
            else:
                self._rewrite(columns, record, {*remove, *(set(columns) - fitting)})
        except OSError as error:
            raise OutputError(
                f"{self.path} could not be written: {error.strerror or error}. Its survey data are "
                "unchanged; put that right and run again."
            ) from error
        self._state = self._stamp()

    def _rewrite(self, columns: Mapping[str, NewColumn], record: Record, drop: Collection[str]) -> None:
        values = {name: column.values for name, column in columns.items()}
        fills = {name: column.fill for name, column in columns.items()}
        with staged_change(self._fd) as (h5, staged):
            new = copy_table(h5[_TABLE], _SPARE_NAME, drop, values, fills, staged.check)
            _store_record(new, record)
            _retire_indexes(h5, stale=columns, gone=drop)
            # Until the new table is wholly placed, the old one's space must not be offered for reuse.
            h5.flush()
            del h5[_TABLE]
            h5.move(_SPARE_NAME, _TABLE)

    def _update(self, layout: _Layout, columns: Mapping[str, NewColumn], record: Record) -> None:
        cleared = {n: np.broadcast_to(c.fill, layout.nrows) for n, c in columns.items() if c.clear}
        if cleared:
            with staged_change(self._fd) as (h5, _):
                _retire_indexes(h5, stale=columns)
            _fill(self._fd, layout, cleared)
        with staged_change(self._fd) as (h5, _):
            _store_record(h5[_TABLE], record)
            _retire_indexes(h5, stale=columns)
        _fill(self._fd, layout, {name: column.values for name, column in columns.items()})


@dataclass
class _Layout:
    dtype: np.dtype
    nrows: int
    chunk_rows: int
    chunk_offsets: Array


def _fill(fd: int, layout: _Layout, values: Mapping[str, Array]) -> None:
    """Write columns where they lie.

    A kill can stop a write at any page boundary. The few rows whose new values span a boundary are
    journalled, so every row ends up wholly old or wholly new.
    """
    assert layout.dtype.fields is not None
    size = layout.dtype.itemsize
    low = min(layout.dtype.fields[name][1] for name in values)
    high = max(layout.dtype.fields[name][1] + layout.dtype[name].itemsize for name in values)
    chunks = list(zip(blocks(layout.nrows, layout.chunk_rows), layout.chunk_offsets.tolist(), strict=True))
    with Transaction(fd) as transaction:
        for group in blocks(len(chunks), max(1, BLOCK_BYTES // (layout.chunk_rows * size))):
            patches: list[Patch] = []
            guarded: list[Patch] = []
            for rows, offset in chunks[group]:
                old = os.pread(fd, (rows.stop - rows.start) * size, offset)
                new = bytearray(old)
                for name, column in values.items():
                    np.frombuffer(new, layout.dtype)[name] = column[rows]
                if new != old:
                    starts = np.arange(low, len(old), size)
                    split = (offset + starts) % mmap.PAGESIZE + high - low > mmap.PAGESIZE
                    guarded += [(offset + at, old[at : at + high - low]) for at in starts[split].tolist()]
                    patches.append((offset, bytes(new)))
            if patches:
                transaction.overwrite(patches, guarded)
        os.fsync(fd)


def _store_record(table: h5py.Dataset, record: Record) -> None:
    if not record:
        table.attrs.pop(RECORD, None)
        return
    text = json.dumps({"format_version": FORMAT_VERSION, "columns": record}).encode()
    if len(text) >= RECORD_BYTES:
        raise OutputError(f"the columns' provenance is limited to {RECORD_BYTES:,} bytes")
    kind = np.dtype(f"S{RECORD_BYTES}")
    if RECORD in table.attrs and table.attrs.get_id(RECORD).dtype != kind:
        del table.attrs[RECORD]  # a copy by PyTables has shrunk it, and a longer text would be cut off
    table.attrs.modify(RECORD, np.array(text, kind))


def _retire_indexes(h5: h5py.File, stale: Collection[str], gone: Collection[str] = ()) -> None:
    """Keep PyTables from answering queries from an index that a user built on one of our columns."""
    indexes = h5.get(f"_i_{_TABLE}", {})
    for name in [name for name in indexes if name in stale or name in gone]:
        if name in gone:
            del indexes[name]
        else:
            indexes[name].attrs.modify("DIRTY", np.int32(1))
