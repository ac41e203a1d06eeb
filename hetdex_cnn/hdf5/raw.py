"""A table's rows and attributes as raw bytes, in the file's own types; and how PyTables sees them.

h5py's ordinary read and write convert types. They drop the last character of a full string on the way,
and fail on types that numpy lacks, such as PyTables' times.

A staged table is not on disk as a whole, and PyTables reads through no Python file object. So it is given a
miniature: a file in memory, with the table's row type, its attributes and its first rows.
"""

from __future__ import annotations

import io
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5s, h5t

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks

#: Rows are moved and compared in blocks of about this size, which the processor's cache holds.
BLOCK_BYTES = 2 << 20


class Member(NamedTuple):
    """A top-level column: where it begins in a row, its size in bytes, and its HDF5 type."""

    offset: int
    size: int
    type: h5t.TypeID


class RawTable:
    """A one-dimensional compound dataset. Rows are arrays of bytes, of shape (n, `row_bytes`)."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.dataset = dataset
        self.type = dataset.id.get_type()
        self.row_bytes: int = self.type.get_size()
        self.nrows: int = dataset.id.shape[0]
        #: By name, in the order of their offsets, which is the order that PyTables shows.
        self.members: dict[str, Member] = {}
        for index in sorted(range(self.type.get_nmembers()), key=self.type.get_member_offset):
            kind = self.type.get_member_type(index)
            name = self.type.get_member_name(index).decode()
            self.members[name] = Member(self.type.get_member_offset(index), kind.get_size(), kind)

    def blocks(self, size: int) -> Iterator[slice]:
        """All the rows, in blocks of whole chunks that take about ``size`` bytes."""
        chunk_rows = self.dataset.chunks[0]
        return iter(blocks(self.nrows, chunk_rows * max(1, size // (chunk_rows * self.row_bytes))))

    def _spaces(self, start: int, count: int) -> tuple[h5s.SpaceID, h5s.SpaceID]:
        stored = self.dataset.id.get_space()
        stored.select_hyperslab((start,), (count,))
        return h5s.create_simple((count,)), stored

    def read(self, block: slice) -> Array:
        rows = np.empty((block.stop - block.start, self.row_bytes), np.uint8)
        if len(rows):
            self.dataset.id.read(*self._spaces(block.start, len(rows)), rows, self.type)
        return rows

    def write(self, start: int, rows: Array) -> None:
        if len(rows):
            self.dataset.id.write(*self._spaces(start, len(rows)), rows, self.type)

    def column(self, rows: Array, name: str) -> Array:
        """A view of one numeric column of ``rows``, of shape (n,)."""
        member = self.members[name]
        return rows[:, member.offset : member.offset + member.size].view(member.type.dtype)[:, 0]

    def holds(self, name: str, dtype: np.dtype) -> bool:
        """Whether it has that column, in exactly that type."""
        return name in self.members and self.members[name].type == h5t.py_create(dtype)


def shared_bytes(old: RawTable, new: RawTable, names: Iterable[str]) -> list[tuple[slice, slice]]:
    """Where the named columns lie in a row of each table. Neighbours on both sides are joined."""
    pairs: list[tuple[slice, slice]] = []
    for name in names:
        source, target = old.members[name], new.members[name]
        source_start, target_start = source.offset, target.offset
        if pairs and (pairs[-1][0].stop, pairs[-1][1].stop) == (source_start, target_start):
            source_start, target_start = (side.start for side in pairs.pop())
        pairs.append(
            (
                slice(source_start, source.offset + source.size),
                slice(target_start, target.offset + target.size),
            )
        )
    return pairs


def holds_pointers(kind: h5t.TypeID) -> bool:
    """Whether values of an HDF5 type point elsewhere in their file, so that bytes alone do not copy them."""
    if isinstance(kind, h5t.TypeCompoundID):
        return any(holds_pointers(kind.get_member_type(i)) for i in range(kind.get_nmembers()))
    if isinstance(kind, h5t.TypeArrayID):
        return holds_pointers(kind.get_super())
    if isinstance(kind, h5t.TypeStringID):
        return bool(kind.is_variable_str())
    return kind.get_class() in (h5t.VLEN, h5t.REFERENCE)


class Attribute:
    """An attribute of an HDF5 object, read whole."""

    def __init__(self, owner: h5py.HLObject, name: str) -> None:
        stored = h5a.open(owner.id, name.encode())
        self._type = stored.get_type().copy()
        self._space = stored.get_space()
        self._memory_type = None if holds_pointers(self._type) else self._type
        self._value = None
        if stored.shape is not None:
            dtype = stored.dtype if self._memory_type is None else f"V{self._type.get_size()}"
            self._value = np.empty(stored.shape, dtype)
            stored.read(self._value, mtype=self._memory_type)

    def store(self, owner: h5py.HLObject, name: str) -> None:
        target = h5a.create(owner.id, name.encode(), self._type, self._space)
        if self._value is not None:
            target.write(self._value, mtype=self._memory_type)

    def same_as(self, other: Attribute) -> bool:
        if self._type != other._type or self._value is None or other._value is None:
            return self._type == other._type and self._value is other._value
        return repr(self._value.tolist()) == repr(other._value.tolist())


_ROWS = 8
#: The attributes that PyTables reads as it opens a table.
_SYSTEM_ATTRIBUTE = re.compile(r"CLASS|VERSION|TITLE|NROWS|FLAVOR|FIELD_\d+_(NAME|FILL)")


@dataclass
class Leaf:
    """A column that has no columns inside it: its first values, and what an appended row gets."""

    values: Array
    default: Any


@contextmanager
def miniature(table: RawTable) -> Iterator[RawTable]:
    """The table's likeness, alone in a file in memory, with the same chunks, filters and fill value."""
    rows = table.read(slice(0, min(_ROWS, table.nrows)))
    settings = table.dataset.id.get_create_plist()
    settings.set_chunk((_ROWS,))
    space = h5s.create_simple((len(rows),), (h5s.UNLIMITED,))
    with h5py.File(io.BytesIO(), "w") as h5:
        small = RawTable(h5py.Dataset(h5d.create(h5.id, b"table", table.type.copy(), space, settings)))
        small.write(0, rows)
        for name in filter(_SYSTEM_ATTRIBUTE.fullmatch, table.dataset.attrs):
            Attribute(table.dataset, name).store(small.dataset, name)
        if "PYTABLES_FORMAT_VERSION" in table.dataset.file.attrs:  # PyTables is stricter with other files
            Attribute(table.dataset.file, "PYTABLES_FORMAT_VERSION").store(h5, "PYTABLES_FORMAT_VERSION")
        yield small


def seen_by_pytables(table: RawTable) -> dict[str, Leaf]:
    """The leaf columns by their paths, in the order in which PyTables numbers their defaults.

    Raises `ValueError`, with PyTables' reason, if it cannot read the table.
    """
    import tables

    with miniature(table) as small:
        small.dataset.file.flush()
        image = small.dataset.file.id.get_file_image()
    in_memory = {"driver": "H5FD_CORE", "driver_core_image": image, "driver_core_backing_store": 0}
    with (
        warnings.catch_warnings(record=True) as complaints,
        tables.open_file(os.urandom(8).hex(), **in_memory) as h5,
    ):
        warnings.simplefilter("always")
        node = h5.root.table
        if not isinstance(node, tables.Table):
            reason = " ".join(str(complaints[-1].message).split()) if complaints else "it is not a table"
            raise ValueError(reason)
        rows = node.read()
        return {
            column._v_pathname: Leaf(_field(rows, column._v_pathname), np.asarray(column.dflt))
            for column in node.description._f_walk("Col")
        }


def _field(rows: Array, path: str) -> Array:
    for name in path.split("/"):
        rows = rows[name]
    return rows
