"""Copy a PyTables table to one with other columns, byte for byte.

h5py's ordinary read and write convert types, and drop the last character of a full string on the
way. So rows and attributes are moved as raw bytes, in the file's own types.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping

import h5py
import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import OutputError
from hetdex_cnn.hdf5.files import BLOCK_BYTES
from hetdex_cnn.util.arrays import blocks

_FIELD_ATTRIBUTE = re.compile(r"FIELD_(\d+)_(\w+)")


def require_copyable(table: h5py.Dataset) -> None:
    """Refuse a table that `copy_table` could not carry over whole."""
    settings = table.id.get_create_plist()
    filters = [settings.get_filter(i) for i in range(settings.get_nfilters())]
    lacking = [name.decode() for code, _, _, name in filters if not h5py.h5z.filter_avail(code)]
    if lacking or table.dtype.hasobject or table.chunks is None:
        cause = (
            f"is compressed with {lacking[0]}" if lacking else "is not laid out as PyTables lays out tables"
        )
        raise OutputError(f"{table.name} {cause}, so columns cannot be added to it. Use `score`.")


def copy_table(
    old: h5py.Dataset,
    name: str,
    drop: Collection[str],
    values: Mapping[str, Array],
    fills: Mapping[str, np.generic],
    after_block: Callable[[], None],
) -> h5py.Dataset:
    """A sibling of ``old`` without the columns in ``drop``, and with ``values`` set or appended."""
    old_type = old.id.get_type()
    old_names = [old_type.get_member_name(i).decode() for i in range(old_type.get_nmembers())]
    kept = [i for i, column in enumerate(old_names) if column not in drop]
    members = {old_names[i]: old_type.get_member_type(i) for i in kept}
    added = [column for column in values if column not in members]
    members |= {column: h5py.h5t.py_create(values[column].dtype) for column in added}
    sizes = [member.get_size() for member in members.values()]
    offsets = dict(zip(members, np.cumsum([0, *sizes[:-1]]).tolist(), strict=True))
    new_type = h5py.h5t.create(h5py.h5t.COMPOUND, sum(sizes))
    for column, member in members.items():
        new_type.insert(column.encode(), offsets[column], member)
    new = h5py.Dataset(
        h5py.h5d.create(old.parent.id, name.encode(), new_type, old.id.get_space(), _like(old))
    )

    moves = _merged(
        [(old_type.get_member_offset(i), offsets[old_names[i]], sizes[k]) for k, i in enumerate(kept)]
    )
    step = old.chunks[0] * max(1, BLOCK_BYTES // 4 // (old.chunks[0] * old_type.get_size()))
    source = np.empty((min(step, len(old)), old_type.get_size()), np.uint8)
    target = np.empty((len(source), new_type.get_size()), np.uint8)
    for block in blocks(len(old), step):
        n = block.stop - block.start
        memory, stored = h5py.h5s.create_simple((n,)), old.id.get_space()
        stored.select_hyperslab((block.start,), (n,))
        old.id.read(memory, stored, source, old_type)
        for start, to, size in moves:
            target[:n, to : to + size] = source[:n, start : start + size]
        for column, full in values.items():
            kind = members[column].dtype
            np.ndarray(n, kind, target.data, offsets[column], target.strides[:1])[:] = full[block]
        new.id.write(memory, stored, target, new_type)
        after_block()

    _copy_attributes(old, new, {i: k for k, i in enumerate(kept)})
    for k, column in enumerate(added, start=len(kept)):
        new.attrs[f"FIELD_{k}_NAME"] = np.bytes_(column.encode())
        if "FIELD_0_FILL" in old.attrs:
            new.attrs[f"FIELD_{k}_FILL"] = fills[column]
    return new


def _like(old: h5py.Dataset) -> h5py.h5p.PropDCID:
    """The old table's chunks and filters. Its fill value is of the old type, so it stays behind."""
    before, settings = old.id.get_create_plist(), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk(old.chunks)
    for i in range(before.get_nfilters()):
        settings.set_filter(*before.get_filter(i)[:3])
    return settings


def _merged(moves: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Join moves (from, to, size) that follow each other on both sides."""
    out = moves[:1]
    for start, to, size in moves[1:]:
        last_start, last_to, last_size = out[-1]
        if (start, to) == (last_start + last_size, last_to + last_size):
            out[-1] = (last_start, last_to, last_size + size)
        else:
            out.append((start, to, size))
    return out


def _copy_attributes(old: h5py.Dataset, new: h5py.Dataset, renumbered: Mapping[int, int]) -> None:
    for name in old.attrs:
        new_name, field = name, _FIELD_ATTRIBUTE.fullmatch(name)
        if field:
            if int(field[1]) not in renumbered:
                continue
            new_name = f"FIELD_{renumbered[int(field[1])]}_{field[2]}"
        source = h5py.h5a.open(old.id, name.encode())
        kind, space = source.get_type(), source.get_space()
        target = h5py.h5a.create(new.id, new_name.encode(), kind, space)
        if source.shape is not None:
            by_pointer = source.dtype.hasobject
            buffer = np.empty(source.shape, source.dtype if by_pointer else f"V{kind.get_size()}")
            source.read(buffer, mtype=None if by_pointer else kind)
            target.write(buffer, mtype=None if by_pointer else kind)
