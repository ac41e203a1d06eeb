"""What is checked before a table is changed, and before a new table takes its place."""

from __future__ import annotations

from collections.abc import Mapping

import h5py
import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.provenance import RECORD
from hetdex_cnn.hdf5 import raw
from hetdex_cnn.hdf5.journal import check_failed
from hetdex_cnn.hdf5.miniature import Leaf, miniature, seen_by_pytables
from hetdex_cnn.hdf5.raw import Attribute, RawTable
from hetdex_cnn.hdf5.rewrite import FIELD_ATTRIBUTE, Change, NewColumn, copy_table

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
