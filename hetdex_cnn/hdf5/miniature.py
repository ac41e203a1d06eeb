"""How PyTables sees a table that it cannot open yet.

A staged table is not on disk as a whole, and PyTables reads through no Python file object. So it is given a
miniature: a file in memory, with the table's row type, its attributes and its first rows.
"""

from __future__ import annotations

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.hdf5.raw import Attribute, RawTable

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
