"""The binary and ASCII tables of a FITS file, read a column at a time."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.tableio.containers import Entry, parsing
from hetdex_cnn.tableio.memory import from_astropy, with_nulls
from hetdex_cnn.tableio.table import UserTable

#: The keywords that describe a table's layout, and not its content.
_LAYOUT = re.compile(r"XTENSION|BITPIX|NAXIS\d*|[PG]COUNT|TFIELDS|THEAP|T[A-Z]{3,4}\d+|COMMENT|HISTORY|")


def fits_entries(path: Path) -> list[Entry]:
    """Each table by its EXTNAME and by its number."""
    from astropy.io import fits

    with parsing(path, "FITS"), fits.open(path, character_as_bytes=True) as units:
        require_whole(units, path)
        return [
            Entry(
                [unit.name or str(number), str(number)],
                unit.columns.names,
                functools.partial(_read, path, number),
            )
            for number, unit in enumerate(units)
            if type(unit) in (fits.BinTableHDU, fits.TableHDU)
        ]


def require_whole(units: Any, path: Path) -> None:
    """Refuse an open FITS file that ends before its last header says it does."""
    last = units[len(units) - 1]
    where = last.fileinfo()
    if where["file"].compression is None and where["datLoc"] + last.size > path.stat().st_size:
        raise InputError(f"{path} is truncated: its last header promises more data. Copy it again.")


def _read(path: Path, number: int) -> UserTable:
    from astropy.io import fits

    # The data are mapped into memory, and stay valid after the file is closed.
    with parsing(path, "FITS"), fits.open(path, character_as_bytes=True) as units:
        unit = units[number]
        header, data, is_ascii = unit.header, unit.data, isinstance(unit, fits.TableHDU)
        if any("SERIALIZED-COLUMNS" in line for line in header.get("COMMENT", ())):
            return _with_mixins(path, unit)
        columns = list(data.columns)
        meta = {key: value for key, value in header.items() if not _LAYOUT.fullmatch(key)}
        # Closing the file would copy each column that these descriptions still point to.
        descriptions = [(column.name, column.unit, column.null, str(column.format)) for column in columns]
        del columns, unit.data

    def column(i: int) -> Array:
        _, _, null, form = descriptions[i]
        with parsing(path, "FITS"):
            stored = _stored(data, i)
            if is_ascii:
                nulls = np.isin(np.char.strip(stored), [b"", str(null or "").strip().encode()])
            elif form.endswith("L"):
                nulls = _null_logicals(stored)
            else:
                nulls = np.zeros(stored.shape, bool) if null in (None, "") else stored == null
            return with_nulls(np.asarray(data.field(i)), nulls)

    names = [name for name, *_ in descriptions]
    declared_units = {name: declared for name, declared, *_ in descriptions}
    comments = {name: header.get(f"TCOMM{i}") for i, name in enumerate(names, start=1)}
    return UserTable(str(path), names, column, meta, declared_units, comments)


def _stored(data: Any, i: int) -> Array:
    """A column's bytes as the file has them, before astropy scales or converts them."""
    rows = data.view(np.ndarray)
    return rows[rows.dtype.names[i]]


def _null_logicals(stored: Array) -> Array:
    """astropy reads a logical that is neither T nor F as false."""
    return (stored != ord("T")) & (stored != ord("F"))


def _with_mixins(path: Path, unit: Any) -> UserTable:
    """A table in whose comments astropy has described masks, quantities or a SkyCoord."""
    from astropy.table import MaskedColumn, Table

    logicals = [(i, c.name) for i, c in enumerate(unit.columns) if str(c.format).endswith("L")]
    nulls = {name: _null_logicals(_stored(unit.data, i)) for i, name in logicals}
    table = Table.read(unit, mask_invalid=False, unit_parse_strict="silent")
    for name in set(nulls) & set(table.colnames):
        table[name] = MaskedColumn(table[name], mask=np.ma.getmaskarray(table[name]) | nulls[name])
    return from_astropy(str(path), table)
