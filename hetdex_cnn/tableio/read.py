"""The one reader of users' tables, and the one writer of ours: FITS, ECSV, CSV, text and HDF5."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.files import is_hdf5, is_simulated, open_hdf5, read_rows
from hetdex_cnn.provenance import FITS_KEYWORDS, SIMULATED_MARK, require_known_format
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.tableio.cells import as_ids, as_numbers, as_text, without_blanks
from hetdex_cnn.tableio.text import plain, read_text
from hetdex_cnn.tableio.where import Condition
from hetdex_cnn.util.arrays import first_few
from hetdex_cnn.util.files import require_file

log = logging.getLogger(__name__)

MISSING = -999
#: Text is parsed in memory. Fourteen million scores take 0.4 GB.
LARGEST_TEXT = 8 << 30


class UserTable:
    """Columns by name, whatever their case, spaces and underscores, each read when it is asked for."""

    def __init__(
        self, origin: str, names: Iterable[str], column: Callable[[int], Array], meta: Mapping
    ) -> None:
        self.origin, self.names, self.column = origin, list(names), column
        #: The units that the table declares, by column.
        self.units: dict[str, Any] = {}
        long_names = {keyword: name for name, keyword in FITS_KEYWORDS.items()}
        self.meta = {long_names.get(key, key): _python(value) for key, value in meta.items()}
        self.meta = {key: value for key, value in self.meta.items() if not str(key).startswith("TCOMM")}
        if SIMULATED_MARK in self.names:
            self.meta["simulated"] = True
        if "package_version" in self.meta:
            require_known_format(self.meta, origin)

    def find(self, *aliases: str) -> str | None:
        """The table's own spelling of the first alias that it has."""
        for alias in aliases:
            found = [name for name in self.names if plain(name) == plain(alias)]
            if len(found) > 1 and found.count(alias) != 1:
                raise InputError(f"{self.origin} has more than one column {alias}: {first_few(found)}.")
            if found:
                return alias if alias in found else found[0]
        return None

    def _get(self, aliases: Sequence[str]) -> tuple[Array, str]:
        name = self.find(*aliases)
        if name is None:
            raise InputError(
                f"{self.origin} has no column {' or '.join(aliases)}; it has {first_few(self.names, 12)}."
            )
        return self.column(self.names.index(name)), f"{self.origin}: {name}"

    def ids(self, name: str = "detectid", *, required: bool = True) -> Array:
        """Exact integers. Unless they are ``required``, a blank gives the catalogs' -999."""
        values, origin = self._get([name])
        return as_ids(values if required else without_blanks(values, MISSING), origin)

    def numbers(self, *aliases: str, dtype: type = np.float32) -> Array:
        return as_numbers(*self._get(aliases), dtype)

    def measured(self, *aliases: str, dtype: type = np.float32, unit: str | None = None) -> Array:
        """`numbers`, with NaN for the catalogs' -999, and in ``unit`` if the table declares another."""
        values = self.numbers(*aliases, dtype=dtype)
        values[values == MISSING] = np.nan
        name = self.find(*aliases) or ""
        if unit is None or (declared := self.units.get(name)) is None:
            return values
        if declared.is_equivalent(unit):
            converted = declared.to(unit, values.astype(float))
            # Fluxes in 1e-17 are often labelled as plain cgs.
            if np.count_nonzero(converted > 1e12) <= np.count_nonzero(converted <= 1e12):
                return converted.astype(dtype)
        log.warning("%s: %s cannot be in %s, and is taken to be in %s", self.origin, name, declared, unit)
        return values

    def optional(self, *aliases: str, **how: Any) -> Array | None:
        """`measured`; or None if there is no such column."""
        return self.measured(*aliases, **how) if self.find(*aliases) else None

    def text(self, *aliases: str, lower: bool = False) -> Array:
        values = as_text(self._get(aliases)[0])
        return np.frombuffer(values.tobytes().lower(), values.dtype) if lower else values

    def meets(self, where: str) -> Array:
        """The mask of the rows that meet a ``--where`` condition."""

        def column(name: str) -> Array:
            values = self._get([name])[0]
            if plain(name) in ("detectid", "shotid"):
                return self.ids(name)
            if values.dtype.kind in "ib" and not np.ma.is_masked(values):
                return np.asarray(values).astype(values.dtype.newbyteorder("="))
            try:
                return self.numbers(name)
            except InputError:
                return self.text(name)

        return Condition(where, self.names)(column)


def _python(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def read_table(source: Any, keys: Sequence[str] = ("detectid",)) -> UserTable:
    """A table from a path, an astropy Table, a DataFrame, a structured array, a dict, or a list of ids.

    ``keys`` are the names of which a text table's header must have one.
    """
    if isinstance(source, UserTable):
        return source
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), keys)
    names = getattr(source, "colnames", None) or getattr(getattr(source, "dtype", None), "names", None)
    if names is None and (isinstance(source, Mapping) or hasattr(source, "columns")):
        names = list(source)
    if names is None:
        ids = np.ma.atleast_1d(np.ma.asanyarray(sorted(source) if isinstance(source, set) else source))
        return UserTable("the list", ["detectid"], lambda _: ids, {})
    if hasattr(source, "colnames"):
        return _from_astropy("the table", source)
    return UserTable("the table", map(str, names), lambda i: _array(source[names[i]]), {})


def _from_astropy(origin: str, table: Any) -> UserTable:
    from astropy.units import UnrecognizedUnit

    out = UserTable(origin, table.colnames, lambda i: _array(table.columns[i]), table.meta)
    units = {name: getattr(table[name], "unit", None) for name in table.colnames}
    out.units = {
        name: unit for name, unit in units.items() if str(unit) and not isinstance(unit, UnrecognizedUnit)
    }
    return out


def _array(column: Any) -> Array:
    masked = isinstance(column, np.ma.MaskedArray)
    return np.ma.MaskedArray(np.asarray(column), np.ma.getmaskarray(column)) if masked else np.asarray(column)


def _read_file(path: Path, keys: Sequence[str]) -> UserTable:
    require_file(path)
    wanted = {plain(key) for key in keys}
    if is_hdf5(path):
        return _read_hdf5(path, wanted)
    with open(path, "rb") as file:
        head = file.read(16)
    kind = (
        "fits" if head.startswith((b"SIMPLE  =", b"\x1f\x8b")) else "ascii.ecsv" if b"%ECSV" in head else None
    )
    if kind != "fits" and path.stat().st_size > LARGEST_TEXT:
        raise InputError(f"{path} is over the limit of {LARGEST_TEXT >> 30} GB for text. Save it as FITS.")
    if kind is None:
        columns = read_text(path, wanted, bare_list="detectid" if "detectid" in wanted else None)
        return UserTable(str(path), [name for name, _ in columns], lambda i: columns[i][1], {})
    from astropy.table import Table

    # With mask_invalid astropy would hide NaN from isnan.
    options: dict[str, Any] = {"memmap": True, "mask_invalid": False, "unit_parse_strict": "silent"}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            table = Table.read(
                path, format=kind, **(options if kind == "fits" else {"encoding": "utf-8-sig"})
            )
    except Exception as error:  # astropy raises many types on a damaged file
        raise InputError(f"{path} cannot be read as a table, and may be truncated: {error}") from error
    return _from_astropy(str(path), table)


def _read_hdf5(path: Path, keys: set[str]) -> UserTable:
    with open_hdf5(path) as h5:
        found = [node for node in h5.walk_nodes("/", "Table") if keys & set(map(plain, node.colnames))]
        found = [node for node in found if node.name in ("SourceCatalog", "Detections")] or found
        if len(found) != 1:
            raise InputError(
                f"{path} has {len(found)} tables with a column {min(keys)}, where one is needed."
            )
        where, names = found[0]._v_pathname, list(found[0].colnames)
        is_ours = where == "/Detections" and "detectid" in names
        facts = DetectionFile(h5).facts if is_ours else {"simulated": is_simulated(h5)}
    import h5py

    with open(path, "rb") as file, h5py.File(file, "r") as raw:  # astropy's strings are beyond PyTables
        meta = {name: raw[where].attrs[name] for name in FITS_KEYWORDS if name in raw[where].attrs}

    def column(i: int) -> Array:
        with open_hdf5(path) as h5:
            if is_ours:
                return DetectionFile(h5).read([names[i]])[names[i]]
            table = h5.get_node(where)
            return read_rows(table, np.arange(table.nrows), [names[i]])[names[i]]

    return UserTable(str(path), names, column, {**facts, **meta})
