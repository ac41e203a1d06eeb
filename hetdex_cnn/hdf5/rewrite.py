"""Copy a table to one with other columns, byte for byte, in a form that PyTables reads as its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import h5py
import numpy as np
from h5py import h5d, h5p, h5t

from hetdex_cnn.aliases import Array
from hetdex_cnn.hdf5 import raw
from hetdex_cnn.hdf5.miniature import Leaf
from hetdex_cnn.hdf5.raw import Attribute, RawTable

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
