"""A FITS binary table of plain columns, written with numpy alone.

Importing astropy takes longer than scoring a shot or counting a small export of votes, so the commands
that write only numbers come this way. The layout is that of the FITS standard 4.0, sections 4.2 and 7.3.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks

_BLOCK, _CARD = 2880, 80
_FORMS = {"u1": "B", "i2": "I", "i4": "J", "i8": "K", "f4": "E", "f8": "D"}
_ROWS_AT_ONCE = 1 << 18
#: What a card has room for, after its keyword, two quotes and an ampersand.
_LONGEST_PIECE = 67


def is_plain(columns: Mapping[str, Array], cards: Mapping[str, Any]) -> bool:
    """Whether `write_plain_fits` can write these columns and header cards."""
    numbers = all(
        type(values) is np.ndarray and values.ndim == 1 and values.dtype.str[1:] in _FORMS
        for values in columns.values()
    )
    short_names = all(re.fullmatch(r"\w{1,33}", name, re.ASCII) for name in columns)
    standard_cards = all(
        re.fullmatch(r"[A-Z0-9_-]{1,8}", key) and isinstance(value, str | int) for key, value in cards.items()
    )
    return numbers and short_names and standard_cards


def write_plain_fits(path: Path, columns: Mapping[str, Array], cards: Mapping[str, Any]) -> None:
    """Write an empty primary unit, and a table of ``columns`` whose header ends with ``cards``."""
    row = np.dtype([(name, values.dtype.newbyteorder(">")) for name, values in columns.items()])
    n_rows = len(next(iter(columns.values())))
    layout = {"XTENSION": "BINTABLE", "BITPIX": 8, "NAXIS": 2, "NAXIS1": row.itemsize, "NAXIS2": n_rows}
    layout |= {"PCOUNT": 0, "GCOUNT": 1, "TFIELDS": len(columns)}
    for number, (name, values) in enumerate(columns.items(), start=1):
        layout |= {f"TTYPE{number}": name, f"TFORM{number}": _FORMS[values.dtype.str[1:]]}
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
