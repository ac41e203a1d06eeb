"""The one writer of columns in a table of a large, irreplaceable HDF5 file.

A change to the set of columns writes a new table at the end of the file, checks it against the old one, and
swaps it in, all or nothing. Columns that exist are updated where they lie, and the file does not grow.
"""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import h5py
import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.errors import FileInUseError, HetdexCnnError, InputError, OutputError
from hetdex_cnn.core.files import WholeReader, require_file, user_path
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.provenance import FORMAT_VERSIONS, RECORD
from hetdex_cnn.core.resume import file_stamp
from hetdex_cnn.hdf5 import journal, locks, rewrite
from hetdex_cnn.hdf5.files import require_whole
from hetdex_cnn.hdf5.journal import CheckedFile, Transaction, check_failed, find_superblock
from hetdex_cnn.hdf5.locks import Lease, NoRoomForLeaseError
from hetdex_cnn.hdf5.raw import RawTable, seen_by_pytables
from hetdex_cnn.hdf5.rewrite import (
    LIBRARY_ERRORS,
    Change,
    NewColumn,
    StagedFile,
    copy_table,
    require_same,
    why_not_copyable,
)

__all__ = ["ColumnWriter", "HeldFile", "NewColumn"]


#: The record has a fixed size, so that rewriting it takes no new space.
RECORD_BYTES = 32_000
#: How many seconds finished columns wait for a reader, or for another run's lease.
PATIENCE = 5.0
#: The table of the collaboration's catalog in HDF5.
SOURCE_CATALOG = "SourceCatalog"
_SPARE_NAME = "_hetdex_cnn_new_table"

#: The provenance of each of our columns.
Record = Mapping[str, Mapping[str, Any]]


class HeldFile(ABC):
    """Holds a file from before the slow work until the columns of one of its tables are written.

    Entering refuses a file that is in use and repairs one that a killed run left. From then on other
    programs on this node may read the file but not write to it; `write` shuts the readers out as well, and
    holds a `Lease` against other nodes. ``recover`` lets it break the lease of a dead run on another host.
    Without ``lock`` it takes no ``flock``, and goes on where no lease can be made.
    """

    #: Whether the file must not be open anywhere else in this program.
    _needs_only_handle = True

    def __init__(self, path: PathLike, *, lock: bool = True, recover: bool = False) -> None:
        self.path = user_path(path)
        #: Whether entering cleared what an interrupted run had left.
        self.recovered = False
        self._locking = lock
        self._may_break_lease = recover

    def __enter__(self) -> Self:
        require_file(self.path)
        # Root may write to anything, but a file with no write bit was meant to stay as it is.
        if not (os.access(self.path, os.W_OK) and self.path.stat().st_mode & 0o222):
            raise OutputError(f"{self.path} is read-only. `hetdex-cnn score` writes the scores to a table.")
        self._fd = os.open(self.path, os.O_RDWR)
        try:
            with self._changing(patience=0) as file:
                if self._repair(file):
                    self.recovered = True
                    warn(f"{self.path}: cleared what an interrupted run left behind")
                self._state = self._stamp()
            self._lock(exclusive=False)
        except BaseException:
            os.close(self._fd)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._fd)

    @abstractmethod
    def _repair(self, file: CheckedFile) -> bool:
        """Clear what a killed run left, and say whether there was any."""

    @abstractmethod
    def check(self) -> None:
        """Refuse now what `write` would have to refuse after the slow work."""

    @abstractmethod
    def write(self, columns: Mapping[str, NewColumn], record: Record, remove: Collection[str] = ()) -> None:
        """Store ``columns``, take out those in ``remove``, and store ``record`` as their provenance."""

    @contextmanager
    def _changing(self, patience: float) -> Iterator[CheckedFile]:
        """The file, under the exclusive lock and the lease. A failure in the block is an `OutputError`."""
        self._lock(exclusive=True, patience=patience)
        try:
            with ExitStack() as stack:
                try:
                    lease = Lease(self.path, recover=self._may_break_lease, patience=patience)
                    file = CheckedFile(self._fd, stack.enter_context(lease).require_held)
                    self.recovered |= lease.took_over
                except NoRoomForLeaseError:
                    if self._locking:
                        raise
                    file = CheckedFile(self._fd, lambda: None)
                yield file
        except HetdexCnnError:
            raise
        except LIBRARY_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            raise OutputError(
                f"{self.path} could not be written: {cause}. Its survey data are unchanged; put that right "
                "and run again."
            ) from error

    def _lock(self, *, exclusive: bool, patience: float = 0) -> None:
        if self._needs_only_handle:
            locks.require_only_handle(self._fd, self.path)
        if self._locking:
            locks.lock(self._fd, self.path, exclusive=exclusive, patience=patience)

    def _require_unchanged(self) -> None:
        if self._stamp() != self._state:
            raise FileInUseError(f"{self.path} was changed or replaced by another program. Run again.")

    def _stamp(self) -> tuple[Any, ...]:
        """What changes when the file does."""
        return file_stamp(self.path)


class ColumnWriter(HeldFile):
    """Writes the columns of an HDF5 file's ``table``: by default ``/Detections``, else ``/SourceCatalog``."""

    def __init__(
        self, path: PathLike, *, lock: bool = True, recover: bool = False, table: str | None = None
    ) -> None:
        super().__init__(path, lock=lock, recover=recover)
        self.table = table or "Detections"
        self._may_choose = table is None

    def _repair(self, file: CheckedFile) -> bool:
        repaired = journal.recover(file)
        require_whole(self._fd, self.path)
        if self._may_choose:  # only now: a file that a killed run left cannot be looked into
            with suppress(*LIBRARY_ERRORS), self._stored() as h5:  # `check` says what is wrong with the file
                if self.table not in h5 and SOURCE_CATALOG in h5:
                    self.table = SOURCE_CATALOG
        return repaired

    def check(self) -> None:
        """Refuse now what `write` would have to refuse after the slow work."""
        try:
            self._require_writable_table()
        except HetdexCnnError:
            self._require_unchanged()  # another node's write, seen half done, is no fault of the file
            raise

    def _require_writable_table(self) -> None:
        try:
            with self._stored() as h5:
                obstacle = self._obstacle(h5)
        except HetdexCnnError:
            raise
        except LIBRARY_ERRORS as error:
            raise InputError(f"{self.path} is damaged, or cannot be read: {error}") from error
        if obstacle:
            raise OutputError(
                f"{self.path}: /{self.table} {obstacle}, so columns cannot be added to it. Use `score`."
            )
        superblock = find_superblock(self._fd)
        if superblock and os.fstat(self._fd).st_size > superblock.end + (1 << 20):
            raise OutputError(
                f"{self.path} holds data past HDF5's own end, as a crashed writer leaves. Look into that "
                "first; `h5clear --increment` makes it part of the file."
            )

    def _obstacle(self, h5: h5py.File) -> str | None:
        link = h5.get(self.table, getlink=True)
        if link is not None and not isinstance(link, h5py.HardLink):
            raise OutputError(f"{self.path}: /{self.table} is a link. Annotate the table's own file.")
        node: Any = None if link is None else h5[self.table]
        is_list = isinstance(node, h5py.Dataset) and node.ndim == 1
        if not (is_list and node.id.get_type().get_class() == h5py.h5t.COMPOUND):
            raise InputError(f"{self.path} has no /{self.table} table.")
        return why_not_copyable(RawTable(node))

    def write(self, columns: Mapping[str, NewColumn], record: Record, remove: Collection[str] = ()) -> None:
        """Store ``columns``, take out those in ``remove``, and store ``record`` as their provenance."""
        with self._changing(PATIENCE) as file:
            self._require_unchanged()
            with self._stored() as h5:
                table = RawTable(h5[self.table])
                misfits = [name for name, new in columns.items() if not table.holds(name, new.values.dtype)]
                change = Change(columns, drop={*remove, *misfits})
                offsets = None if change.drop else rewrite.chunk_offsets(table)
            if offsets is None:
                self._rewrite(file, change, record)
            else:
                self._update(file, offsets, change, record)
            self._state = self._stamp()

    def _stamp(self) -> tuple[Any, ...]:
        """What changes when the file does. Times can be coarse or cached, so our record is part of it."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return ()
        try:
            with self._stored() as h5:
                record = h5[self.table].attrs.get(RECORD)
        except LIBRARY_ERRORS as error:
            if getattr(error, "errno", None):
                raise
            record = None  # `check` says what is wrong with the file
        return status.st_ino, status.st_size, status.st_mtime_ns, repr(record)

    @contextmanager
    def _stored(self) -> Iterator[h5py.File]:
        """The file as it is on disk, for reading."""
        with WholeReader(self._fd, closefd=False) as file, h5py.File(file, "r", rdcc_nbytes=0) as h5:
            yield h5

    def _rewrite(self, file: CheckedFile, change: Change, record: Record) -> None:
        with Transaction(file) as transaction:
            staged = StagedFile(transaction)
            with staged.open("r+") as h5:
                old = RawTable(h5[self.table])
                leaves = seen_by_pytables(old)
                new = copy_table(old, leaves, _SPARE_NAME, change, staged.raise_failure)
                _store_record(new.dataset, record)
                self._retire_indexes(h5, change)
                # Until the new table is wholly placed, the old one's space must not be offered for reuse.
                h5.flush()
                del h5[self.table]
                h5.move(_SPARE_NAME, self.table)
            with self._reading_back(staged, record) as (old, new):
                require_same(old, leaves, new, change)
            staged.commit()

    def _update(self, file: CheckedFile, offsets: Array, change: Change, record: Record) -> None:
        """Change the values in place, in an order by which the record is always true of them."""
        columns = change.columns
        cleared = {name: np.broadcast_to(c.fill, len(c.values)) for name, c in columns.items() if c.clear}
        if cleared:
            self._relabel(file, change, None)
            self._overwrite(file, offsets, cleared)
        self._relabel(file, change, record)
        self._overwrite(file, offsets, {name: column.values for name, column in columns.items()})

    def _overwrite(self, file: CheckedFile, offsets: Array, values: Mapping[str, Array]) -> None:
        with Transaction(file) as transaction, self._stored() as h5:
            rewrite.overwrite_columns(transaction, RawTable(h5[self.table]), offsets, values)

    def _relabel(self, file: CheckedFile, change: Change, record: Record | None) -> None:
        """Retire the indexes that the change outdates, and store ``record`` if there is one."""
        with Transaction(file) as transaction:
            staged = StagedFile(transaction)
            with staged.open("r+") as h5:
                if record is not None:
                    _store_record(h5[self.table], record)
                self._retire_indexes(h5, change)
            if record is None:  # find out that the disk is full now, and not once the old values are gone
                transaction.append(file.size, bytes(4 * RECORD_BYTES))
            with self._reading_back(staged, record) as (_, new):
                seen_by_pytables(new)
            staged.commit()

    @contextmanager
    def _reading_back(self, staged: StagedFile, record: Record | None) -> Iterator[tuple[RawTable, RawTable]]:
        """The table as it is and as it will be, both opened anew, once the file around it is checked."""
        staged.sync()
        with self._stored() as before, staged.open("r") as after:
            if set(before) != set(after):
                raise check_failed("the file would not keep its other tables")
            if record is not None and _read_record(after[self.table]) != json.loads(json.dumps(record)):
                raise check_failed("the columns' provenance was not stored")
            yield RawTable(before[self.table]), RawTable(after[self.table])

    def _retire_indexes(self, h5: h5py.File, change: Change) -> None:
        """Keep PyTables from answering queries from an index that a user built on one of our columns."""
        indexes = h5.get(f"_i_{self.table}", {})
        for name in list(indexes):
            if name in change.drop:
                del indexes[name]
            elif name in change.columns:
                indexes[name].attrs.modify("DIRTY", np.int32(1))


def record_text(record: Record) -> str:
    """The provenance of our columns, as a file stores it."""
    return json.dumps({"format_version": FORMAT_VERSIONS["annotation"], "columns": record})


def _read_record(table: h5py.Dataset) -> Record:
    return json.loads(table.attrs[RECORD])["columns"] if RECORD in table.attrs else {}


def _store_record(table: h5py.Dataset, record: Record) -> None:
    if not record:
        table.attrs.pop(RECORD, None)
        return
    text = record_text(record)
    if len(text) >= RECORD_BYTES:
        table.attrs[RECORD] = text  # of variable length, which has no limit
        return
    fixed = np.dtype(f"S{RECORD_BYTES}")
    if RECORD in table.attrs and table.attrs.get_id(RECORD).dtype != fixed:
        del table.attrs[RECORD]  # a copy by PyTables has shrunk it, and a longer text would be cut off
    table.attrs.modify(RECORD, np.array(text, fixed))
