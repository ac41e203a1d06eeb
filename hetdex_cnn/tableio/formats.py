"""The formats whose columns have types: FITS, HDF5, VOTable, Parquet, ECSV and the archives' text.

astropy's ``Table.read`` does the work wherever a file has to be parsed whole. A FITS, HDF5 or Parquet
catalog may be larger than the memory, so unless astropy has put its own notes in it, each of its columns is
read when it is asked for.
"""

from __future__ import annotations

import functools
import itertools
import posixpath
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import HetdexCnnError, InputError
from hetdex_cnn.core.files import WholeReader
from hetdex_cnn.core.provenance import FITS_KEYWORDS
from hetdex_cnn.hdf5.files import is_simulated, open_hdf5, read_rows
from hetdex_cnn.tableio.memory import as_array, from_astropy, unfold, with_nulls
from hetdex_cnn.tableio.sky import Frame
from hetdex_cnn.tableio.table import UserTable
from hetdex_cnn.tableio.text import TextFile, open_bytes

#: The keywords that describe a table's layout, and not its content.
_LAYOUT = re.compile(r"XTENSION|BITPIX|NAXIS\d*|[PG]COUNT|TFIELDS|THEAP|T[A-Z]{3,4}\d+|COMMENT|HISTORY|")
_FRAME_KEYWORDS = ("RADESYS", "RADECSYS", "EQUINOX")
#: Where astropy keeps a table's masks and units.
_ASTROPY_META = "__table_column_meta__"


class Entry(NamedTuple):
    """One of a file's tables, before it is read."""

    #: What ``FILE[NAME]`` may call it. The first is for messages.
    names: Sequence[str]
    columns: Sequence[str]
    read: Callable[[], UserTable]


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Silence a library's warnings about ``path``, and turn its errors, of many types, into one message."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (HetdexCnnError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{path} cannot be read as {kind}, and may be truncated or damaged: {cause}"
        ) from error


# FITS


def fits_entries(path: Path, keys: Sequence[str]) -> list[Entry]:
    """Each table by its EXTNAME and by its number."""
    from astropy.io import fits

    with parsing(path, "FITS"), fits.open(path, character_as_bytes=True) as units:
        require_whole(units, path)
        return [
            Entry(
                [unit.name or str(number), str(number)],
                unit.columns.names,
                functools.partial(_read_fits, path, number, keys),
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


def _read_fits(path: Path, number: int, keys: Sequence[str]) -> UserTable:
    from astropy.io import fits

    # The data are mapped into memory, and stay valid after the file is closed.
    with parsing(path, "FITS"), fits.open(path, character_as_bytes=True) as units:
        unit = units[number]
        header, data, is_ascii = unit.header, unit.data, isinstance(unit, fits.TableHDU)
        if any("SERIALIZED-COLUMNS" in line for line in header.get("COMMENT", ())):
            return _with_mixins(path, unit)
        columns = list(data.columns)
        meta = {key: value for key, value in units[0].header.items() if key in _FRAME_KEYWORDS}
        meta |= {key: value for key, value in header.items() if not _LAYOUT.fullmatch(key)}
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
    table = UserTable(str(path), names, column, meta, declared_units, comments)
    if len(data) == 1:
        unfold(table, keys)
    return table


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


# HDF5


@contextmanager
def _in_h5py(path: Path) -> Iterator[Any]:
    """The file in h5py, which, unlike PyTables, reads LZF and astropy's strings."""
    import h5py

    with parsing(path, "HDF5"), WholeReader(path) as file, h5py.File(file, "r") as h5:
        yield h5


def hdf5_entries(path: Path) -> list[Entry]:
    """Each table by its path and by its name. A group of arrays of one length counts as a table."""
    with open_hdf5(path) as checked:  # for the locks and the state of the file
        simulated = is_simulated(checked)
    with _in_h5py(path) as h5:
        return [
            Entry(
                [where, posixpath.basename(where)],
                names,
                functools.partial(_read_hdf5, path, where, names, simulated),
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


def _read_hdf5(path: Path, where: str, names: list[str], simulated: bool) -> UserTable:
    with _in_h5py(path) as h5:
        attributes = h5[where].attrs
        meta = {
            "simulated": simulated,
            **{key: attributes[key] for key in (*FITS_KEYWORDS, *_FRAME_KEYWORDS) if key in attributes},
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
        with _in_h5py(path) as h5:
            return with_nulls(h5[where][names[i]][:], False)

    return UserTable(str(path), names, column, meta)


# VOTable and Parquet


def votable_entries(path: Path) -> list[Entry]:
    """Each table of a VOTable, by its name and by its number from 1."""
    from astropy.io import votable

    def read(table: Any) -> UserTable:
        with parsing(path, "a VOTable"):
            result = from_astropy(str(path), table.to_table(use_names_over_ids=True))
        # A field refers to its frame. Many files declare just one, and leave that out.
        only = next(iter(frames.values())) if len(set(frames.values())) == 1 else Frame()
        result.frames = {field.name: frames.get(field.ref, only) for field in table.fields}
        return result

    with open_bytes(path) as file, parsing(path, "a VOTable"):
        document = votable.parse(file.read, verify="ignore", filename=str(path))
        tables = list(document.iter_tables())
        frames = {c.ID: Frame(c.system or "", str(c.equinox or "")) for c in document.iter_coosys()}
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
        # pandas keeps an index of consecutive numbers in the metadata alone.
        indexes = (schema.pandas_metadata or {}).get("index_columns", [])
        ranges = {index["name"]: index for index in indexes if isinstance(index, dict) and index["name"]}
    names = [*schema.names, *(name for name in ranges if name not in schema.names)]

    def column(i: int) -> Array:
        import pandas

        if names[i] not in schema.names:
            index = ranges[names[i]]
            return np.arange(index["start"], index["stop"], index["step"])
        with parsing(path, "Parquet"), parquet.ParquetFile(path) as file:
            return as_array(file.read([names[i]]).column(0).to_pandas(types_mapper=pandas.ArrowDtype))

    units = {field.name: (field.metadata or {}).get(b"unit", b"").decode() for field in schema}
    return UserTable(str(path), names, column, {}, units)


# Text that declares its columns


def declared_format(lines: list[str]) -> str | None:
    """astropy's name for the format of a text file, if it is ECSV, IPAC's, a journal's or SExtractor's."""
    if any("# %ECSV" in line for line in lines[:5]):
        return "ecsv"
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


def read_declared(text: TextFile, kind: str) -> UserTable:
    """A text table in the format that `declared_format` has named."""
    from astropy.table import Table

    # TOPCAT and Gaia's archive write null for a missing number.
    options = {"fill_values": [("", "0"), ("null", "0")]} if kind == "ecsv" else {}
    with text.open() as file, parsing(text.path, kind.upper()):
        lines = file.read().rstrip("\n").split("\n")
        return from_astropy(str(text.path), Table.read(lines, format=f"ascii.{kind}", guess=False, **options))
