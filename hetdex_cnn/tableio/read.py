"""The one way in for users' tables. A file's format is told from its content."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real

from hetdex_cnn.core.aliases import TableLike
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import is_path, require_file
from hetdex_cnn.hdf5.files import is_hdf5
from hetdex_cnn.tableio import other_formats
from hetdex_cnn.tableio.containers import pick
from hetdex_cnn.tableio.fits_tables import fits_entries
from hetdex_cnn.tableio.hdf5_tables import hdf5_entries
from hetdex_cnn.tableio.header import first_lines, open_bytes
from hetdex_cnn.tableio.memory import from_memory
from hetdex_cnn.tableio.names import Address, parse_address, plain, split_name
from hetdex_cnn.tableio.rows import LARGEST_TEXT, too_large
from hetdex_cnn.tableio.table import UserTable
from hetdex_cnn.tableio.text import read_text

__all__ = ["UserTable", "each_table", "read_table", "split_name"]

_ID = "detectid"


def read_table(
    source: TableLike,
    keys: Sequence[str] = (_ID,),
    *,
    prefer: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
) -> UserTable:
    """A table from a path, an astropy Table, a DataFrame, a structured array, a dict, or a list of ids.

    Parameters
    ----------
    source
        A path may end in ``[NAME]``, for one of a file's tables, or ``[OURS=THEIRS]``, for a column.
    keys
        The table has one of these columns. They tell its header from a title, and it from other tables.
    prefer
        The names of the tables to take where a file has several with a key.
    columns
        For a column that we ask for, another name that it has, if the table has one of that name.
    """
    columns, insisted = dict(columns or {}), {}
    if isinstance(source, UserTable):
        table = source
    elif is_path(source):
        address = parse_address(source)
        insisted = address.columns
        wanted = set(map(plain, keys))
        other_keys = [theirs for ours, theirs in (columns | insisted).items() if plain(ours) in wanted]
        table = _read_file(address, [*keys, *other_keys], prefer)
    else:
        table = from_memory(source, _ID)
    table.choose({ours: theirs for ours, theirs in columns.items() if table.find(theirs)} | insisted)
    return table


def each_table(given: TableLike | Sequence[TableLike] | None) -> list[TableLike]:
    """None, one table or a list of tables, as a list. A list of ids is one table."""
    if given is None:
        return []
    if isinstance(given, list) and not any(isinstance(item, Real) for item in given[:1]):
        return given
    return [given]


def _read_file(address: Address, keys: Sequence[str], prefer: Sequence[str]) -> UserTable:
    path = address.path
    require_file(path)
    if is_hdf5(path):
        return pick(hdf5_entries(path), address, keys, prefer)
    with open_bytes(path) as file:
        start = file.read(4096)
    if start.startswith(b"SIMPLE  ="):
        return pick(fits_entries(path), address, keys, prefer)
    if b"<VOTABLE" in start and start.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<"):
        return pick(other_formats.votable_entries(path), address, keys, prefer)
    if address.table is not None:
        raise InputError(f"{path} holds one table, which has no name. Leave out [{address.table}].")
    if start.startswith(b"PAR1"):
        return other_formats.read_parquet(path)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a spreadsheet or an archive, not a table. Save it as CSV (UTF-8).")
    lines = first_lines(path)
    if path.stat().st_size > LARGEST_TEXT:
        raise too_large(path)
    if any("# %ECSV" in line for line in lines[:5]):
        return other_formats.read_ecsv(path)
    if kind := other_formats.archive_format(lines):
        return other_formats.read_with_astropy(path, kind)
    return read_text(path, lines, keys, bare_list=_ID if _ID in keys else None)
