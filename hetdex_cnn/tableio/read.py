"""The one way in for users' tables. A file's format is told from its content."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from hetdex_cnn.core.aliases import PathLike, TableLike
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import is_path, require_file, user_path
from hetdex_cnn.hdf5.files import is_hdf5
from hetdex_cnn.tableio import formats
from hetdex_cnn.tableio.cells import plain
from hetdex_cnn.tableio.delimited import read_text
from hetdex_cnn.tableio.formats import Entry
from hetdex_cnn.tableio.memory import from_memory
from hetdex_cnn.tableio.table import UserTable
from hetdex_cnn.tableio.text import TextFile, open_bytes

__all__ = ["UserTable", "each_table", "read_table", "split_name"]


def read_table(
    source: TableLike,
    keys: Sequence[str] = ("detectid",),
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
        table = from_memory(source, keys)
    table.choose({ours: theirs for ours, theirs in columns.items() if table.find(theirs)} | insisted)
    return table


def each_table(given: TableLike | Sequence[TableLike] | None) -> list[TableLike]:
    """None, one table or a list of tables, as a list. A list of ids is one table."""
    if given is None:
        return []
    if isinstance(given, list) and not any(isinstance(item, Real) for item in given[:1]):
        return given
    return [given]


class Address(NamedTuple):
    """What ``FILE[TABLE,OURS=THEIRS]`` says. Each part in the brackets is optional."""

    path: Path
    #: The name or number of one of the file's tables.
    table: str | None
    #: For a column that we ask for, the name that it has in this table.
    columns: dict[str, str]


def parse_address(source: PathLike) -> Address:
    """Split off a path's brackets, unless a file has just that name."""
    text = str(user_path(source))
    match = re.fullmatch(r"(.+?)\[([^\[\]]+)\]", text)
    if match is None or os.path.exists(text):
        return Address(Path(text), None, {})
    parts = [part.strip() for part in match[2].split(",")]
    pairs = [part.split("=", 1) for part in parts if "=" in part]
    table = ",".join(part for part in parts if "=" not in part)
    return Address(Path(match[1]), table or None, {ours.strip(): theirs.strip() for ours, theirs in pairs})


def split_name(source: PathLike) -> tuple[Path, str | None]:
    """The file that ``FILE[NAME]`` names, and the table's name, or None."""
    return parse_address(source)[:2]


def _read_file(address: Address, keys: Sequence[str], prefer: Sequence[str]) -> UserTable:
    path = address.path
    require_file(path)
    if is_hdf5(path):
        return _pick(formats.hdf5_entries(path), address, keys, prefer)
    with open_bytes(path) as file:
        start = file.read(4096)
    if start.startswith(b"SIMPLE  ="):
        return _pick(formats.fits_entries(path, keys), address, keys, prefer)
    if b"<VOTABLE" in start and start.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<"):
        return _pick(formats.votable_entries(path), address, keys, prefer)
    if address.table is not None:
        raise InputError(f"{path} holds one table, which has no name. Leave out [{address.table}].")
    if start.startswith(b"PAR1"):
        return formats.read_parquet(path)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a spreadsheet or an archive, not a table. Save it as CSV (UTF-8).")
    text = TextFile(path)
    text.require_within_limit(path.stat().st_size)
    if kind := formats.declared_format(text.first_lines):
        return formats.read_declared(text, kind)
    return read_text(text, keys)


def _pick(entries: list[Entry], address: Address, keys: Collection[str], prefer: Sequence[str]) -> UserTable:
    """The table that the user named; else the only one that has a key, or the one to ``prefer``."""
    path, wanted = address.path, {plain(key) for key in keys}
    if not entries:
        raise InputError(f"{path} holds no table.")
    if address.table is not None:
        choices = _called(entries, [address.table])
        problem = f"has {len(choices) or 'no'} tables called {address.table}"
    else:
        keyed = [entry for entry in entries if wanted & set(map(plain, entry.columns))]
        choices = entries if len(entries) == 1 else _called(keyed, prefer) or keyed
        problem = f"has {len(choices) or 'no'} tables with a column {next(iter(keys))}"
    if len(choices) == 1:
        table = choices[0].read()
        table.place = choices[0].names[0]
        return table
    names = [entry.names[0] for entry in entries]
    names = names if len(set(names)) == len(names) else [entry.names[-1] for entry in entries]
    example = names[entries.index(choices[0])] if choices else names[0]
    raise InputError(
        f"{path} {problem}. Its tables are {first_few(names, 20)}. Name one, as in '{path}[{example}]'."
    )


def _called(entries: list[Entry], names: Sequence[str]) -> list[Entry]:
    wanted = {name.lower().strip("/") for name in names}
    return [entry for entry in entries if wanted & {name.lower().strip("/") for name in entry.names}]
