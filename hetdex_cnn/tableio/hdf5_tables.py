"""The tables of an HDF5 file, as astropy, PyTables and h5py write them."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import WholeReader
from hetdex_cnn.core.provenance import FITS_KEYWORDS
from hetdex_cnn.hdf5.files import is_simulated, open_hdf5, read_rows
from hetdex_cnn.tableio.containers import Entry, parsing
from hetdex_cnn.tableio.memory import from_astropy, with_nulls
from hetdex_cnn.tableio.table import UserTable

#: Where astropy keeps a table's masks and units.
_ASTROPY_META = "__table_column_meta__"


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    """The file in h5py, which, unlike PyTables, reads LZF and astropy's strings."""
    import h5py

    with parsing(path, "HDF5"), WholeReader(path) as file, h5py.File(file, "r") as h5:
        yield h5


def hdf5_entries(path: Path) -> list[Entry]:
    """Each table by its path and by its name. A group of arrays of one length counts as a table."""
    with open_hdf5(path) as checked:  # for the locks and the state of the file
        simulated = is_simulated(checked)
    with _open(path) as h5:
        return [
            Entry(
                [where, posixpath.basename(where)],
                names,
                functools.partial(_read, path, where, names, simulated),
            )
            for where, names in _walk(h5, path)
        ]


def _walk(group: Any, path: Path) -> Iterator[tuple[str, list[str]]]:
    """The path and the columns of each table in a group and below it."""
    import h5py

    if "pandas_type" in group.attrs:
        packed = "table" not in group or any("values_block" in name for name in group["table"].dtype.names)
        if packed:
            raise InputError(
                f"{path} was written by pandas, which packs columns into blocks (values_block) that only it "
                "can name. Save the frame as CSV or Parquet, or pass the DataFrame itself."
            )
    lengths = {}
    for name in group:
        if name.startswith("_i_") or not isinstance(group.get(name, getlink=True), h5py.HardLink):
            continue  # PyTables' indexes, and links
        node = group[name]
        if isinstance(node, h5py.Group):
            yield from _walk(node, path)
        elif isinstance(node, h5py.Dataset) and node.ndim == 1 and not name.endswith(_ASTROPY_META):
            if node.dtype.names:
                yield node.name, list(node.dtype.names)
            else:
                lengths[name] = len(node)
    if len(set(lengths.values())) == 1:
        yield group.name, list(lengths)


def _read(path: Path, where: str, names: list[str], simulated: bool) -> UserTable:
    with _open(path) as h5:
        attributes = h5[where].attrs
        meta = {
            "simulated": simulated,
            **{key: attributes[key] for key in FITS_KEYWORDS if key in attributes},
        }
        if f"{where}.{_ASTROPY_META}" in h5 or _ASTROPY_META in attributes:
            from astropy.table import Table

            table = Table.read(h5, format="hdf5", path=where)
            table.meta = {**meta, **table.meta}
            return from_astropy(str(path), table)
        by_pytables = attributes.get("CLASS") == b"TABLE"

    def column(i: int) -> Array:
        if by_pytables:  # which alone has Blosc, and knows its own logicals
            with open_hdf5(path) as h5:
                node = h5.get_node(where)
                return with_nulls(read_rows(node, np.arange(node.nrows), [names[i]])[names[i]], False)
        with _open(path) as h5:
            return with_nulls(h5[where][names[i]][:], False)

    return UserTable(str(path), names, column, meta)
