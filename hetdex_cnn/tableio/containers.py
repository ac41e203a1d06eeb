"""What the formats that can hold several tables have in common."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import HetdexCnnError, InputError
from hetdex_cnn.tableio.names import Address, plain
from hetdex_cnn.tableio.table import UserTable


class Entry(NamedTuple):
    """One of a file's tables, before it is read."""

    #: What ``FILE[NAME]`` may call it. The first is for messages.
    names: Sequence[str]
    columns: Sequence[str]
    read: Callable[[], UserTable]


def pick(entries: list[Entry], address: Address, keys: Collection[str], prefer: Sequence[str]) -> UserTable:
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
