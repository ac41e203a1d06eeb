"""The names of columns and of tables, as users spell them."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hetdex_cnn.core.aliases import PathLike
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import user_path

_BRACKETED = re.compile(r"\s*[(\[（](.*)[)\]）]\s*$")


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without its case, spaces, punctuation or bracketed unit."""
    return re.sub(r"[\W_]+", "", _BRACKETED.sub("", name).lower())


def bracketed(name: str) -> str | None:
    """What a name such as ``wave [nm]`` has in brackets at its end."""
    match = _BRACKETED.search(name)
    return match[1].strip() if match else None


def find_name(wanted: str, names: Sequence[str], origin: str) -> str | None:
    """The one of ``names`` that spells ``wanted``: exactly, else in another case, else as `plain` has it."""
    for spelling in (str, str.lower, plain):
        matches = [name for name in names if spelling(name) == spelling(wanted)]
        if len(matches) > 1:
            raise InputError(f"{origin} has more than one column {wanted}: {first_few(matches)}.")
        if matches:
            return matches[0]
    return None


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
