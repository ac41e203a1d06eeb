"""Writing a table in the format that its name asks for."""

from __future__ import annotations

import gzip
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import OutputError
from hetdex_cnn.core.outputs import guarded_file, new_file
from hetdex_cnn.core.provenance import FITS_KEYWORDS, SIMULATED_MARK
from hetdex_cnn.tableio.cells import as_text

_FORMATS = {
    **dict.fromkeys((".fits", ".fit", ".fits.gz"), "fits"),
    **dict.fromkeys((".h5", ".hdf5"), "hdf5"),
    **dict.fromkeys((".txt", ".dat", ".tab"), "text"),
    ".ecsv": "ecsv",
    ".csv": "csv",
    ".tsv": "tsv",
}
_SEPARATORS = {"text": " ", "csv": ",", "tsv": "\t"}
#: A spreadsheet would run text that begins like this. We put an apostrophe before it, and remove that
#: again on reading.
FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NEEDS_QUOTES = re.compile(r'[\s,;|"#]|^$')
_ROWS_AT_ONCE = 100_000
_BLOCK, _CARD = 2880, 80
_FITS_FORMS = {"u1": "B", "i2": "I", "i4": "J", "i8": "K", "f4": "E", "f8": "D"}
#: What a card has room for, after its keyword, two quotes and an ampersand.
_LONGEST_PIECE = 67


def format_of(path: PathLike) -> str:
    """The format that a file's name asks for: fits, hdf5, ecsv, csv, tsv or text."""
    for suffix, name in _FORMATS.items():
        if os.fspath(path).lower().endswith(suffix):
            return name
    raise OutputError(f"{path}: a table's name must end in one of {', '.join(_FORMATS)}.")


def tables_in(folder: Path) -> list[Path]:
    """A folder's tables, without its hidden files and job logs."""
    return sorted(p for p in folder.glob("[!.]*") if p.is_file() and p.name.lower().endswith(tuple(_FORMATS)))


def write_table(table: Any, path: Path, meta: Mapping[str, Any] | None = None) -> None:
    """Write a table in the format of its extension, whole or not at all.

    ``table`` is an astropy Table or a dict of arrays; a dict of plain numbers goes to FITS, and any dict to
    CSV or text, without importing astropy. ``meta`` is the provenance, by default the Table's own. CSV and
    text have no place for it, so there simulated data get a last column, ``hetdex_cnn_simulated``.
    """
    kind = format_of(path)
    meta = dict(getattr(table, "meta", {}) if meta is None else meta)
    columns = {name: table[name] for name in table.keys()}  # noqa: SIM118 (a Table iterates over rows)
    with new_file(path) as partial:
        if kind in _SEPARATORS:
            _write_text(partial, columns, _SEPARATORS[kind], simulated=bool(meta.get("simulated")))
        elif kind == "fits":
            _write_fits(partial, columns, meta)
        elif kind == "hdf5":
            _write_hdf5(partial, columns, meta)
        else:
            _astropy_table(columns, meta).write(partial, format="ascii.ecsv")


def _astropy_table(columns: Mapping[str, Array], meta: Mapping[str, Any]) -> Any:
    from astropy.table import Table

    return Table(dict(columns), meta=dict(meta), copy=False)


def _write_fits(path: Path, columns: Mapping[str, Array], meta: Mapping[str, Any]) -> None:
    cards = {FITS_KEYWORDS.get(key, key): _printable(value) for key, value in meta.items()}
    if _is_plain(columns, cards) and path.suffix.lower() != ".gz":
        _write_plain_fits(path, columns, cards)
        return
    table = _astropy_table(columns, cards)
    for name in table.colnames:
        if table[name].dtype == np.int8:  # which astropy would write as logicals
            table[name] = table[name].astype(np.int16)
        if table[name].dtype.kind in "SU" and not _is_ascii(table[name]):  # FITS holds only ASCII
            text = np.char.decode(as_text(table[name]), "utf-8", "replace")
            table[name] = np.char.encode(text, "ascii", "backslashreplace")
        elif table[name].dtype.kind in "biu" and np.ma.is_masked(table[name]):
            table[name] = _with_null(table[name])
    with guarded_file(path) as file:
        if path.suffix.lower() == ".gz":
            with gzip.GzipFile("", "wb", 6, file) as compressed:
                table.write(compressed, format="fits")
        else:
            table.write(file, format="fits")


def _with_null(column: Any) -> Any:
    """A masked column that keeps its mask in FITS. astropy's own null may be a value, or not fit the type."""
    column = column.copy()
    if (
        column.dtype.kind == "i"
        and column.dtype.itemsize > 1
        and not np.any(column == np.iinfo(column.dtype).min)
    ):
        column.fill_value = np.iinfo(column.dtype).min
    else:
        column.info.serialize_method["fits"] = "data_mask"
    return column


def _is_ascii(text: Array) -> bool:
    return bool(
        np.ascontiguousarray(text).view(np.uint8 if text.dtype.kind == "S" else np.uint32).max(initial=0)
        < 128
    )


def _printable(value: Any) -> Any:
    """A header's value, with escapes for the characters that FITS forbids."""
    if isinstance(value, str) and not (value.isascii() and value.isprintable()):
        value = value.encode("unicode_escape").decode()
    if isinstance(value, str) and value.startswith(("{", "[")):
        # astropy may split a quote between two cards, and ends a string at '/. So JSON escapes it.
        return value.replace("'", r"\u0027")
    return value


def _write_hdf5(path: Path, columns: Mapping[str, Array], meta: Mapping[str, Any]) -> None:
    import h5py

    with guarded_file(path) as file, h5py.File(file, "w") as h5:
        _astropy_table(columns, meta).write(h5, format="hdf5", path="Table", serialize_meta=True)
        h5["Table"].attrs.update({key: meta[key] for key in FITS_KEYWORDS if key in meta})


def _write_text(path: Path, columns: Mapping[str, Array], separator: str, *, simulated: bool) -> None:
    n_rows = len(next(iter(columns.values())))
    if simulated:
        columns = {**columns, SIMULATED_MARK: np.ones(n_rows, np.int8)}
    for name, values in columns.items():
        if values.ndim != 1:
            raise OutputError(f"{name} holds an array in each row, which text cannot. Write .fits or .ecsv.")
    with open(path, "w", encoding="utf-8", newline="") as file:
        file.write(separator.join(map(_text_cell, columns)) + "\n")
        for block in blocks(n_rows, _ROWS_AT_ONCE):
            cells = [_cells(values[block]) for values in columns.values()]
            file.write("\n".join(map(separator.join, zip(*cells, strict=True))) + "\n")


def _cells(column: Array) -> list[str]:
    """A column as text. A float32 keeps its own digits: 0.7 widened to 0.699999988 would fail a cut."""
    missing, values = np.ma.getmaskarray(column), np.asarray(column)
    if values.dtype.kind in "biuf":
        return np.where(missing, "nan", values.astype(str)).tolist()
    texts = (
        cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell) for cell in values.tolist()
    )
    return [_text_cell("" if absent else text) for text, absent in zip(texts, missing, strict=True)]


def _text_cell(text: str) -> str:
    if FORMULA.match(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


# FITS without astropy, whose import takes longer than scoring a shot. The commands that write only numbers
# come this way. The layout is that of the FITS standard 4.0, sections 4.2 and 7.3.


def _is_plain(columns: Mapping[str, Array], cards: Mapping[str, Any]) -> bool:
    """Whether `_write_plain_fits` can write these columns and header cards."""
    numbers = all(
        type(values) is np.ndarray and values.ndim == 1 and values.dtype.str[1:] in _FITS_FORMS
        for values in columns.values()
    )
    short_names = all(re.fullmatch(r"\w{1,33}", name, re.ASCII) for name in columns)
    standard_cards = all(
        re.fullmatch(r"[A-Z0-9_-]{1,8}", key) and isinstance(value, str | int) for key, value in cards.items()
    )
    return numbers and short_names and standard_cards


def _write_plain_fits(path: Path, columns: Mapping[str, Array], cards: Mapping[str, Any]) -> None:
    """Write an empty primary unit, and a table of ``columns`` whose header ends with ``cards``."""
    row = np.dtype([(name, values.dtype.newbyteorder(">")) for name, values in columns.items()])
    n_rows = len(next(iter(columns.values())))
    layout = {"XTENSION": "BINTABLE", "BITPIX": 8, "NAXIS": 2, "NAXIS1": row.itemsize, "NAXIS2": n_rows}
    layout |= {"PCOUNT": 0, "GCOUNT": 1, "TFIELDS": len(columns)}
    for number, (name, values) in enumerate(columns.items(), start=1):
        layout |= {f"TTYPE{number}": name, f"TFORM{number}": _FITS_FORMS[values.dtype.str[1:]]}
    with open(path, "wb") as file:
        file.write(_header({"SIMPLE": True, "BITPIX": 8, "NAXIS": 0, "EXTEND": True}))
        file.write(_header({**layout, **cards}))
        for block in blocks(n_rows, _ROWS_AT_ONCE):
            rows = np.empty(block.stop - block.start, row)
            for name, values in columns.items():
                rows[name] = values[block]
            file.write(rows.tobytes())
        file.write(bytes(-file.tell() % _BLOCK))


def _header(cards: Mapping[str, Any]) -> bytes:
    lines = [line for key, value in cards.items() for line in _lines(key, value)]
    text = "".join(line.ljust(_CARD) for line in [*lines, "END"])
    return (text + " " * (-len(text) % _BLOCK)).encode("ascii")


def _lines(key: str, value: str | int) -> list[str]:
    """One keyword's cards. A long string runs on over CONTINUE cards, each but the last ending in &.

    The last must not be empty, or CFITSIO keeps the & before it.
    """
    if isinstance(value, bool):
        return [f"{key:<8}= {'T' if value else 'F':>20}"]
    if isinstance(value, int):
        return [f"{key:<8}= {value:>20}"]
    pieces = [""]
    for character in value:
        written = "''" if character == "'" else character
        if len(pieces[-1]) + len(written) > _LONGEST_PIECE:
            pieces.append("")
        pieces[-1] += written
    if len(pieces) == 1:
        return [f"{key:<8}= '{pieces[0]:<8}'"]
    strings = [f"'{piece}&'" for piece in pieces[:-1]] + [f"'{pieces[-1]}'"]
    return [f"{key:<8}= {strings[0]}", *(f"CONTINUE  {string}" for string in strings[1:])]
