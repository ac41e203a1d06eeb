"""Tables that are in memory: astropy's, pandas', Arrow's, structured arrays, dicts and lists of ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.tableio.cells import plain
from hetdex_cnn.tableio.sky import Frame
from hetdex_cnn.tableio.table import UserTable


def from_memory(source: Any, keys: Sequence[str]) -> UserTable:
    """Any table in memory, which has one of ``keys``. A bare list, or one number, is of detectids."""
    if hasattr(source, "transform_to"):
        source = {"coord": source}
    if hasattr(source, "as_void"):  # one row of an astropy Table
        source = source.table[[source.index]]
    if hasattr(source, "colnames") and hasattr(source, "meta"):
        table = from_astropy("the table", source)
        if len(source) == 1:
            unfold(table, keys)
        return table
    if hasattr(source, "to_pandas"):  # Arrow and polars
        source = source.to_pandas()
    if hasattr(source, "columns") and hasattr(source, "iloc"):
        frame = source.reset_index() if set(source.index.names) - {None, *source.columns} else source
        return from_columns("the table", [(name, frame.iloc[:, i]) for i, name in enumerate(frame.columns)])
    names = (
        list(source)
        if isinstance(source, Mapping)
        else getattr(getattr(source, "dtype", None), "names", None)
    )
    if names is not None:
        return from_columns("the table", [(name, source[name]) for name in names])
    return from_columns("the list", [("detectid", sorted(source) if isinstance(source, set) else source)])


def from_astropy(origin: str, table: Any) -> UserTable:
    """A Table or a QTable, with its masks, units and descriptions."""
    result = from_columns(origin, list(table.columns.items()), table.meta)
    descriptions = {name: table[name].info.description for name in table.colnames}
    result.descriptions = {name: text for name, text in descriptions.items() if text}
    return result


def from_columns(
    origin: str, columns: list[tuple[Any, Any]], meta: Mapping[str, Any] | None = None
) -> UserTable:
    """Named columns of any kind. A single value holds for every row.

    A SkyCoord becomes two columns, ``NAME.ra`` and ``NAME.dec``, in the ICRS.
    """
    names, values, frames = [], [], {}
    for name, given in columns:
        column = _gathered(given)
        if hasattr(column, "transform_to"):
            icrs = column.icrs.spherical
            names += [f"{name}.ra", f"{name}.dec"]
            values += [icrs.lon, icrs.lat]
            frames[f"{name}.ra"] = Frame("icrs")
        else:
            names.append(str(name))
            values.append(column)
    lengths = {name: len(column) for name, column in zip(names, values, strict=True) if _is_sequence(column)}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns of {origin} differ in length: {lengths}.")
    units = {name: getattr(column, "unit", None) for name, column in zip(names, values, strict=True)}
    n_rows = max(lengths.values(), default=1)

    def read(i: int) -> Array:
        return as_array(values[i]) if _is_sequence(values[i]) else as_array(values[i]).repeat(n_rows)

    table = UserTable(origin, names, read, meta or {}, units)
    table.frames = frames
    return table


def _gathered(column: Any) -> Any:
    """An iterator, such as a dict's keys, as a list; a list of quantities or of SkyCoords as one of them."""
    is_iterator = hasattr(column, "__iter__") and not hasattr(column, "__getitem__")
    if is_iterator or isinstance(column, range):
        column = list(column)
    first = column[0] if isinstance(column, list | tuple) and column else None
    if hasattr(first, "transform_to"):
        from astropy.coordinates import SkyCoord

        return SkyCoord([place.icrs for place in column])
    if hasattr(first, "unit"):
        from astropy.units import Quantity

        return Quantity(column)
    return column


def unfold(table: UserTable, keys: Sequence[str]) -> None:
    """If a table's one row has an array of keys, as IDL saves a structure, give each element a row."""
    key = next((name for name in table.names if plain(name) in map(plain, keys)), None)
    if key is None or table.raw(key).ndim != 2:
        return
    folded, n_rows = table.column, table.raw(key).shape[1]

    def column(i: int) -> Array:
        values = folded(i)
        return values[0] if values.shape[1:2] == (n_rows,) else values.repeat(n_rows, axis=0)

    table.column = column


def _is_sequence(column: Any) -> bool:
    return isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0


def as_array(column: Any) -> Array:
    """A column of any library as a plain array, masked if it has nulls."""
    if hasattr(column, "isna") and not isinstance(column.dtype, np.dtype):  # pandas' types with nulls
        mask, stored = np.asarray(column.isna()), getattr(column.dtype, "numpy_dtype", np.dtype(object))
        is_number = stored.kind in "biuf"
        values = column.to_numpy(stored, na_value=stored.type(0)) if is_number else column.to_numpy(object)
    elif hasattr(column, "unmasked") and hasattr(column, "dtype"):  # astropy's masked quantities
        mask, values = np.asarray(column.mask), np.asarray(column.unmasked)
    else:
        column = column if isinstance(column, np.ndarray) else np.ma.asanyarray(column)
        mask, values = np.ma.getmask(column), np.asarray(column)
    return with_nulls(np.atleast_1d(values), mask)


def with_nulls(values: Array, mask: Any) -> Array:
    """``values``, masked if ``mask`` is set anywhere. A vector of one element counts as that element."""
    if np.any(mask):
        values = np.ma.MaskedArray(values, mask)
    return values[:, 0] if values.shape[1:] == (1,) else values
