"""Tables in CSV and plain text, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import re
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError

#: What stands in a cell that has no value.
BLANKS = frozenset(["", "nan", "na", "n/a", "#n/a", "null", "none", "--", "-"])
SEPARATORS = (",", ";", "\t", "|", " ")
#: The header must be within this many lines of the top.
HEADER_LINES = 500
_NUMBER = re.compile(r"[\s'=\"]*[-+]?[\d.,_' \u00a0\u202f]*\d[\d.,]*([eE][-+]?\d+)?[\s\"]*")
_NOTHING = r"[-=+:,;|\"\t \u00a0]*"  # an empty row or a rule
_SKIPPED = re.compile(rf"^(?:{_NOTHING}|[ \t]*#.*)\n", re.MULTILINE)


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """A column's name without its case, spaces, punctuation or bracketed unit."""
    return re.sub(r"\s*[(\[].*[)\]]\s*$|[\W_]+", "", name.lower())


def split(line: str, separator: str) -> list[str]:
    line = line.strip("\n").lstrip("#")
    if separator == " ":
        line = line.replace("\t", " ").strip()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def find_header(lines: list[str], keys: Collection[str]) -> tuple[int, str] | None:
    """The number and separator of the line that names one of ``keys`` as a column.

    A title may name it too, so the header is the last such line before a row with a number there.
    """
    found: list[tuple[int, str, int]] = []
    for number, line in enumerate(lines):
        if len(line) > csv.field_size_limit():
            break
        for header, separator, column in reversed(found):
            cells = split(line, separator)
            if not line.startswith("#") and column < len(cells) and _NUMBER.fullmatch(cells[column]):
                return header, separator
        options = []
        for separator in SEPARATORS:
            names = [plain(cell) for cell in split(line, separator)]
            options += [(number, separator, i) for i, name in enumerate(names) if name in keys][:1]
        several = [option for option in options if len(split(line, option[1])) > 1]
        found += (several or [(n, ";", i) for n, _, i in options])[:1]
    return found[-1][:2] if found else None


def read_text(path: Path, keys: Collection[str], *, bare_list: str | None) -> list[tuple[str, Array]]:
    """The named columns of a text table. ``keys`` are the plain names, one of which the header must have.

    With ``bare_list``, a file of numbers alone, in one column or on one line, is that column.
    """
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a FITS, HDF5 or UTF-8 text table. Save it as CSV (UTF-8).")
    stream = io.StringIO(text)
    lines = list(itertools.islice(stream, HEADER_LINES))
    header = find_header(lines, keys)
    if header is None:
        ids = _bare_list(text) if bare_list else None
        if bare_list and ids is not None:
            return [(bare_list, ids)]
        raise InputError(f"{path} has no header that names a column {bare_list or min(keys)}.")
    number, separator = header
    names = split(lines[number], separator)
    body = _SKIPPED.sub("", text[sum(map(len, lines[: number + 1])) :] + "\n")
    return _parse(path, body, names, separator, keys)


def _parse(
    path: Path, body: str, names: list[str], separator: str, keys: Collection[str]
) -> list[tuple[str, Array]]:
    import pandas

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pandas.errors.ParserWarning)
            frame = pandas.read_csv(
                io.StringIO(body),
                sep=r"\s+" if separator == " " else separator,
                names=range(len(names)),
                index_col=False,
                dtype={i: object for i, name in enumerate(names) if plain(name) in keys},
                skipinitialspace=True,
                keep_default_na=separator != " ",
                low_memory=False,
            )
    except (pandas.errors.ParserError, pandas.errors.ParserWarning) as error:
        raise InputError(
            f"{path}: a row has more cells than the header, or an open quote ({error})."
        ) from error
    if separator == " " and len(names) > 1 and (frame[len(names) - 1] == "").any():
        row = int((frame[len(names) - 1] == "").argmax()) + 1
        raise InputError(f"{path}: row {row} has fewer cells than the header. Write nan for a missing value.")
    return [(name, frame[i].to_numpy()) for i, name in enumerate(names) if name]


def _bare_list(text: str) -> Array | None:
    lines = [line.partition("#")[0].strip(",; \t") for line in _SKIPPED.sub("", text + "\n").splitlines()]
    rows = list(itertools.dropwhile(lambda line: re.search("[a-df-z]", line, re.IGNORECASE), lines))
    if len(rows) == 1 and not re.fullmatch(r'"?\d{1,3}(,\d{3})+"?', rows[0]):
        rows = re.split(r"[,;\s]+", rows[0])
    if not rows or re.search(r"\d{4}[,;|\s]+[-+]?\d", rows[0]):
        return None  # several columns, and nothing says which holds the ids
    return np.array([row.strip('"') for row in rows], object)
