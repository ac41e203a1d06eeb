"""The two ways to change a table's columns, a held-back copy or in place, and the checks on a copy."""

from __future__ import annotations

import errno
import io
import mmap
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5t

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.files import read_at, read_into
from hetdex_cnn.core.provenance import RECORD
from hetdex_cnn.hdf5 import raw
from hetdex_cnn.hdf5.journal import Patch, Transaction, check_failed, overlay
from hetdex_cnn.hdf5.offsets import RowOffsets
from hetdex_cnn.hdf5.raw import Attribute, Leaf, RawTable, miniature, seen_by_pytables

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


#: The attributes in which PyTables describes the columns, by number.
FIELD_ATTRIBUTE = re.compile(r"FIELD_\d+_(NAME|FILL)")


@dataclass
class NewColumn:
    """A whole column, and the value that stands for "none" in it."""

    values: Array
    fill: np.generic
    #: Empty the stored column first, so that it never holds old and new values together.
    clear: bool = False


@dataclass
class Change:
    """Columns to set or add, and stored columns to take out. A name in both changes its type."""

    columns: Mapping[str, NewColumn]
    drop: Collection[str] = ()

    def touches(self, name: str) -> bool:
        """Whether the change writes or drops the named column."""
        return name in self.columns or name in self.drop

    def carried_over(self, old: RawTable) -> list[str]:
        """The columns of ``old`` that must come through unchanged."""
        return [name for name in old.members if not self.touches(name)]


def copy_table(
    old: RawTable,
    leaves: Mapping[str, Leaf],
    name: str,
    change: Change,
    after_block: Callable[[], None] = lambda: None,
) -> RawTable:
    """A sibling of ``old`` called ``name``, with the ``change`` made. ``leaves`` are those of ``old``."""
    types = {column: member.type for column, member in old.members.items() if column not in change.drop}
    types |= {column: h5t.py_create(new.values.dtype) for column, new in change.columns.items()}
    settings = _settings_like(old)
    settings.set_fill_value(_fill_row(old, types, change))
    space = old.dataset.id.get_space()
    new = RawTable(
        h5py.Dataset(h5d.create(old.dataset.parent.id, name.encode(), _packed(types), space, settings))
    )

    moves = raw.shared_bytes(old, new, change.carried_over(old))
    for block in old.blocks(raw.BLOCK_BYTES):
        source = old.read(block)
        target = np.empty((len(source), new.row_bytes), np.uint8)
        for source_bytes, target_bytes in moves:
            target[:, target_bytes] = source[:, source_bytes]
        for column_name, column in change.columns.items():
            new.column(target, column_name)[:] = column.values[block]
        new.write(block.start, target)
        after_block()

    for attribute in old.dataset.attrs:
        if not FIELD_ATTRIBUTE.fullmatch(attribute):
            Attribute(old.dataset, attribute).store(new.dataset, attribute)
    _describe_columns(old, leaves, new, change)
    return new


def _packed(types: Mapping[str, h5t.TypeID]) -> h5t.TypeCompoundID:
    row = h5t.create(h5t.COMPOUND, sum(kind.get_size() for kind in types.values()))
    offset = 0
    for name, kind in types.items():
        row.insert(name.encode(), offset, kind)
        offset += kind.get_size()
    return row


def _settings_like(old: RawTable) -> h5p.PropDCID:
    """The old table's chunks and filters."""
    before = old.dataset.id.get_create_plist()
    settings = h5p.create(h5p.DATASET_CREATE)
    settings.set_chunk(old.dataset.chunks)
    for index in range(before.get_nfilters()):
        settings.set_filter(*before.get_filter(index)[:3])
    return settings


def _fill_row(old: RawTable, types: Mapping[str, h5t.TypeID], change: Change) -> Array:
    """The row that HDF5 gives a table that is made longer: the old one, with "none" in the new columns.

    h5py sets it through numpy's types. HDF5 puts zeros in the columns that are left out.
    """
    fields = {name: kind.dtype for name, kind in types.items() if _is_convertible(kind)}
    row = np.zeros(1, list(fields.items()))
    before = old.dataset.id.get_create_plist()
    carried = [name for name in change.carried_over(old) if name in fields]
    if carried and before.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        old_row = np.zeros(1, [(name, fields[name]) for name in carried])
        before.get_fill_value(old_row)
        row[carried] = old_row
    for name, column in change.columns.items():
        row[name] = column.fill
    return row


def _is_convertible(kind: h5t.TypeID) -> bool:
    """False for PyTables' times and bools, which HDF5 cannot convert to and from any type of numpy's."""
    try:
        in_numpy = h5t.py_create(kind.dtype)
    except (TypeError, ValueError):
        return False
    return bool(h5t.find(kind, in_numpy) and h5t.find(in_numpy, kind))


def _describe_columns(old: RawTable, leaves: Mapping[str, Leaf], new: RawTable, change: Change) -> None:
    """Write the names, and the defaults that PyTables gives a row that it appends.

    PyTables numbers the names by top-level column, but the defaults by leaf: level by level, so that
    all plain columns come before any nested one.
    """
    attributes = new.dataset.attrs
    for number, name in enumerate(new.members):
        attributes[f"FIELD_{number}_NAME"] = np.bytes_(name.encode())
    old_numbers = {path: number for number, path in enumerate(leaves)}
    plain = [name for name in new.members if name in change.columns or name in leaves]
    nested = [path for path in leaves if "/" in path and not change.touches(path.split("/")[0])]
    for number, path in enumerate(plain + nested):
        attribute = f"FIELD_{number}_FILL"
        if path in change.columns:
            attributes[attribute] = change.columns[path].fill
        elif (stored := f"FIELD_{old_numbers[path]}_FILL") in old.dataset.attrs:
            Attribute(old.dataset, stored).store(new.dataset, attribute)
        else:  # another program wrote the table, and PyTables takes either all defaults or none
            default = leaves[path].default
            attributes[attribute] = default.astype("i1") if default.dtype == bool else default


#: So many bytes of rows are written, synced and read back at a time.
BLOCK_BYTES = 16 << 20


def chunk_offsets(table: RawTable) -> Array | None:
    """Where in the file each chunk begins; None if the table cannot be updated in place."""
    offsets = RowOffsets.of(table.dataset)
    return offsets(np.arange(0, table.nrows, table.dataset.chunks[0])) if offsets else None


def overwrite_columns(
    transaction: Transaction, table: RawTable, offsets: Array, values: Mapping[str, Array]
) -> None:
    """Set whole columns of ``table``, whose chunks begin at ``offsets``. Unchanged chunks are not written.

    Whenever the run is stopped, each row is wholly old or wholly new. A block that does not read back as
    it was written is put back.
    """
    chunk_rows = table.dataset.chunks[0]
    for block in table.blocks(BLOCK_BYTES):
        rows = table.read(block)
        chunks = [
            (int(offsets[(block.start + part.start) // chunk_rows]), rows[part].data.cast("B"))
            for part in blocks(len(rows), chunk_rows)
        ]
        # The survey's own bytes are about to be written back. HDF5 has read them by row number; reading
        # them again by offset shows that both reads, and the offsets, are right.
        stored = [read_at(transaction.file.fd, len(data), offset) for offset, data in chunks]
        if any(before != data for before, (_, data) in zip(stored, chunks, strict=True)):
            raise check_failed(f"two reads of rows {block.start:,} to {block.stop - 1:,} differ")
        for name, column in values.items():
            table.column(rows, name)[:] = column[block]  # the chunks are views of these rows
        old: list[Patch] = []
        new: list[Patch] = []
        guarded: list[Patch] = []
        for before, (offset, data) in zip(stored, chunks, strict=True):
            if before != data:
                old.append((offset, before))
                new.append((offset, data))
                guarded += _split_by_pages(table, values, offset, before)
        if new:
            transaction.overwrite(old, new, guarded)


def _split_by_pages(
    table: RawTable, values: Mapping[str, Array], offset: int, stored: bytearray
) -> Iterator[Patch]:
    """The old values of the rows whose new ones span two pages, between which a kill can come."""
    members = [table.members[name] for name in values]
    first = min(member.offset for member in members)
    length = max(member.offset + member.size for member in members) - first
    starts = np.arange(first, len(stored), table.row_bytes)
    is_split = (offset + starts) % mmap.PAGESIZE + length > mmap.PAGESIZE
    for start in starts[is_split].tolist():
        yield offset + start, stored[start : start + length]


#: How h5py and PyTables say that they cannot do a thing.
LIBRARY_ERRORS = (OSError, ValueError, TypeError, KeyError, RuntimeError)


def why_not_copyable(table: RawTable) -> str | None:
    """What keeps `copy_table` from carrying the table over whole, as the end of a sentence; or None."""
    settings = table.dataset.id.get_create_plist()
    for index in range(settings.get_nfilters()):
        code, _, _, name = settings.get_filter(index)
        if not h5py.h5z.filter_avail(code):
            return f"is compressed with {name.decode()}"
    if table.dataset.chunks is None:
        return "is not stored in chunks, as PyTables stores tables"
    for name, member in table.members.items():
        if raw.holds_pointers(member.type):
            return f"has the column {name}, of variable length or of references"
    with miniature(table) as small:
        try:
            _rehearse(small)
        except LIBRARY_ERRORS as error:
            return f"would not come through a copy whole ({getattr(error, 'strerror', None) or error})"
    return None


def _rehearse(small: RawTable) -> None:
    """Add a column to a miniature, and check the result as the real one will be checked."""
    change = Change({"rehearsal": NewColumn(np.ones(small.nrows, "f4"), np.float32("nan"))})
    leaves = seen_by_pytables(small)
    require_same(small, leaves, copy_table(small, leaves, "copy", change), change)


def require_same(old: RawTable, leaves: Mapping[str, Leaf], new: RawTable, change: Change) -> None:
    """Read both tables whole. ``new`` must be ``old``, whose ``leaves`` are given, with just the change."""
    carried = change.carried_over(old)
    if new.nrows != old.nrows or set(new.members) != {*carried, *change.columns}:
        raise check_failed("the new table has other rows or columns than it should")
    for name in carried:
        if new.members[name].type != old.members[name].type:
            raise check_failed(f"the column {name} changed its type")
    _require_same_rows(old, new, change)
    for name in old.dataset.attrs:
        if name != RECORD and not FIELD_ATTRIBUTE.fullmatch(name):
            is_there = name in new.dataset.attrs
            if not (is_there and Attribute(old.dataset, name).same_as(Attribute(new.dataset, name))):
                raise check_failed(f"the attribute {name} differs")
    _require_same_in_pytables(leaves, seen_by_pytables(new), change)


def _require_same_rows(old: RawTable, new: RawTable, change: Change) -> None:
    places = raw.shared_bytes(old, new, change.carried_over(old))
    for block in old.blocks(raw.BLOCK_BYTES):
        before, after = old.read(block), new.read(block)
        if not (
            all(np.array_equal(before[:, source], after[:, target]) for source, target in places)
            and all(_same_bits(new.column(after, n), c.values[block]) for n, c in change.columns.items())
        ):
            raise check_failed(f"rows {block.start:,} to {block.stop - 1:,} of the new table are wrong")


def _require_same_in_pytables(old: Mapping[str, Leaf], new: Mapping[str, Leaf], change: Change) -> None:
    expected = {path: leaf for path, leaf in old.items() if not change.touches(path.split("/")[0])}
    for name, column in change.columns.items():
        expected[name] = Leaf(column.values[: len(new[name].values)], np.asarray(column.fill))
    for path, leaf in expected.items():
        seen = new.get(path)
        if not (seen and _same_bits(seen.values, leaf.values) and _same_default(seen.default, leaf.default)):
            raise check_failed(f"PyTables would read the column {path} otherwise")


def _same_bits(first: Array, second: Array) -> bool:
    return first.dtype == second.dtype and first.tobytes() == second.tobytes()


def _same_default(first: Array, second: Array) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")
