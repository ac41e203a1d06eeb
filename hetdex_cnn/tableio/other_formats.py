"""ECSV, VOTable, Parquet, and the text formats of archives."""

from __future__ import annotations

import functools
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.tableio.cells import as_ids, as_numbers, is_missing, is_text
from hetdex_cnn.tableio.containers import Entry, parsing
from hetdex_cnn.tableio.header import Header, open_bytes, open_text, split
from hetdex_cnn.tableio.memory import as_array, from_astropy, with_nulls
from hetdex_cnn.tableio.rows import Rows
from hetdex_cnn.tableio.table import UserTable


def archive_format(lines: list[str]) -> str | None:
    """astropy's name for the format of a text file, if it is IPAC's, a journal's, or SExtractor's."""
    if any(line.startswith("Byte-by-byte Description") for line in lines):
        return "mrt" if lines[0].startswith("Title:") else "cds"
    if (
        lines
        and re.match(r"#\s+1 [A-Z]\w*\s", lines[0] + " ")
        and re.match(r"#\s+\d+ [A-Z]", "".join(lines[1:2]))
    ):
        return "sextractor"
    # IPAC has bars around its names and types, and none in its rows.
    content = [line for line in lines if line.strip() and not line.startswith("\\")]
    barred = list(itertools.takewhile(lambda line: line.startswith("|"), content))
    has_types = len(barred) > 1 and re.match(
        r"\|[- ]*(int|long|double|float|real|char|date|[ildfrc])\b", barred[1]
    )
    return "ipac" if barred and (has_types or len(barred) == 1 < len(content)) else None


def read_with_astropy(path: Path, kind: str) -> UserTable:
    """A text table in one of the formats of ``astropy.io.ascii``."""
    from astropy.io import ascii

    with open_text(path) as file, parsing(path, kind.upper()):
        return from_astropy(str(path), ascii.read(file.read().splitlines(), format=kind, guess=False))


def read_ecsv(path: Path) -> UserTable:
    """astropy reads the header, and pandas the rows, in a fraction of the time and memory."""
    from astropy.table.meta import get_header_from_yaml

    comments, names_line = [], ""
    with open_text(path) as file:
        for line in file:
            if line.strip() and not line.startswith("#"):
                names_line = line.rstrip("\n")
                break
            comments.append(line.rstrip("\n"))
    with parsing(path, "ECSV"):
        described = get_header_from_yaml([line[2:] for line in comments if line.startswith("# ")][1:])
        columns, meta = described["datatype"], dict(described.get("meta", {}))
        names = [str(column["name"]) for column in columns]
    mixins = meta.pop("__serialized_columns__", {}).values()
    is_flat = all(re.search("Quantity|MaskedColumn", mixin["__class__"]) for mixin in mixins)
    if not is_flat or any("subtype" in column for column in columns):
        return read_with_astropy(path, "ecsv")
    separator = described.get("delimiter", " ")
    if split(names_line, separator) != [name.strip() for name in names]:
        raise InputError(f"{path}: the ECSV header describes {', '.join(names)}, but the rows are of others.")
    key = next((i for i, column in enumerate(columns) if column["datatype"] not in ("string", "bool")), 0)
    rows = Rows(path, Header(len(comments), names_line, separator, names, key), len(comments) + 1, [])
    shown = [name for name in names if not (name.endswith(".mask") and name.removesuffix(".mask") in names)]

    def typed(name: str) -> Array:
        i = names.index(name)
        return _declared_type(rows, i, columns[i]["datatype"], f"{path}: {name}")

    def column(i: int) -> Array:
        values = typed(shown[i])
        return with_nulls(values, typed(f"{shown[i]}.mask") if f"{shown[i]}.mask" in names else False)

    units, descriptions = ({c["name"]: c.get(key) for c in columns} for key in ("unit", "description"))
    return UserTable(str(path), shown, column, meta, units, descriptions)


def _declared_type(rows: Rows, i: int, datatype: str, origin: str) -> Array:
    if not re.fullmatch(r"bool|u?int\d+|float\d+", datatype):
        text = rows.as_written(i)
        return with_nulls(text, text == b"")
    values = rows.column(i)
    if datatype.startswith("float"):
        return as_numbers(values, origin, np.dtype(datatype).type)
    if datatype == "bool":
        numbers = as_numbers(values, origin)
        return with_nulls(numbers == 1, np.isnan(numbers))
    if values.dtype.kind == "f":
        values = rows.as_written(i)
    nulls = is_missing(values) if is_text(values) else np.ma.getmaskarray(values)
    return with_nulls(as_ids(values, origin, required=False), nulls)


def votable_entries(path: Path) -> list[Entry]:
    """Each table of a VOTable, by its name and by its number from 1."""
    from astropy.io import votable

    def read(table: Any) -> UserTable:
        with parsing(path, "a VOTable"):
            return from_astropy(str(path), table.to_table(use_names_over_ids=True))

    with open_bytes(path) as file, parsing(path, "a VOTable"):
        tables = list(votable.parse(file.read, verify="ignore", filename=str(path)).iter_tables())
    return [
        Entry(
            [table.name or table.ID or str(number), str(number)],
            [field.name for field in table.fields],
            functools.partial(read, table),
        )
        for number, table in enumerate(tables, start=1)
    ]


def read_parquet(path: Path) -> UserTable:
    """A Parquet file, a column at a time; or whole, if astropy has put masks and units in it."""
    try:
        from pyarrow import parquet
    except ImportError as error:
        raise InputError(f"{path} is a Parquet file. To read it, run: pip install pyarrow") from error
    with parsing(path, "Parquet"):
        schema = parquet.read_schema(path)
        if b"table_meta_yaml" in (schema.metadata or {}):
            from astropy.table import Table

            return from_astropy(str(path), Table.read(path, format="parquet"))

    def column(i: int) -> Array:
        import pandas

        with parsing(path, "Parquet"), parquet.ParquetFile(path) as file:
            return as_array(file.read([schema.names[i]]).column(0).to_pandas(types_mapper=pandas.ArrowDtype))

    units = {field.name: (field.metadata or {}).get(b"unit", b"").decode() for field in schema}
    return UserTable(str(path), schema.names, column, {}, units)
