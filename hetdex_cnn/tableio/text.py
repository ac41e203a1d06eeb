"""Tables in CSV and plain text, as people and spreadsheets save them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.tableio.header import (
    HEADER_LINES,
    NUMBER,
    SPREADSHEET_ERROR,
    Header,
    find_header,
    is_comment,
    open_text,
    split,
)
from hetdex_cnn.tableio.names import plain
from hetdex_cnn.tableio.rows import NOTHING, Rows
from hetdex_cnn.tableio.table import UserTable

#: What a row of units or of types may have under the column by which the header was found.
_UNIT_OF_KEY = re.compile(r"-*|[(\[].*[)\]]|N|n/a|none|units?|id|u?int\d*|long|deg\w*|hours?|h.?m.?s|°", re.I)
#: An id has no fraction, though it may have been saved as a float, or with its digits in groups.
_ONE_ID = re.compile(r"[\"'=]*(\d+([.,]0*)?|\d{1,3}([,.' \u00a0\u202f]\d{3})+|\d[.,]\d+[eE]\+?\d+)\"?")
_BEGINS_AS_ID = re.compile(rf"{_ONE_ID.pattern}([,;|\s][^a-df-zA-DF-Z]*)?$")
_ROW_OF_NUMBERS = re.compile(r"([-+]?\d[-+\d.:eE]*[,;|\s]+){2,}[-+]?\d[-+\d.:eE]*")
_OTHER_IDS = re.compile(r"(shot|source|target|obs|subject)id")


class TextTable(UserTable):
    """A table whose columns' types were inferred from their text."""

    def __init__(self, rows: Rows, meta: Mapping[str, Any], units: Mapping[str, Any]) -> None:
        self._rows = rows
        self._places = [i for i, name in enumerate(rows.header.names) if name]
        names = [rows.header.names[i] for i in self._places]
        super().__init__(str(rows.path), names, lambda i: rows.column(self._places[i]), meta, units)
        self.decimal_commas = rows.decimal_commas

    def as_written(self, *aliases: str) -> Array:
        return self._rows.as_written(self._places[self.names.index(self.require(*aliases))])


def read_text(path: Path, lines: list[str], keys: Collection[str], bare_list: str | None) -> UserTable:
    """A text table whose header has one of ``keys``. ``lines`` are its first.

    With ``bare_list``, a file of numbers alone, in one column or on one line, is a column of that name.
    """
    header = find_header(lines, {plain(key) for key in keys})
    below = [] if header is None else _row_lines(lines[header.number + 1 :])
    if bare_list and (header is None or _is_title(header, below)):
        ids = _bare_list(path, lines)
        if ids is not None:
            return UserTable(str(path), [bare_list], lambda _: ids, {})
    if header is None:
        raise _no_header(path, lines, next(iter(keys)))
    remarks = [line for line in below[:2] if _is_remark(split(line, header.separator), header)]
    remarks = remarks if below[: len(remarks)] == remarks else []
    units = dict(zip(header.names, split(remarks[0], header.separator), strict=False)) if remarks else {}
    first_row = lines.index(remarks[-1], header.number + 1) + 1 if remarks else header.number + 1
    sample = [split(line, header.separator) for line in below[len(remarks) :]]
    if _has_unnamed_index(header, sample):
        header = header._replace(names=["", *header.names], key=header.key + 1)
    units = {name: unit.strip("()[]") for name, unit in units.items()}
    return TextTable(Rows(path, header, first_row, sample), {}, units)


def _row_lines(lines: list[str]) -> list[str]:
    return [line for line in lines if not is_comment(line) and not NOTHING.fullmatch(line)]


def _is_title(header: Header, below: list[str]) -> bool:
    """Whether the supposed header is a few words, such as "list of detectid values", above one column."""
    is_words = header.separator == " " or is_comment(header.line)
    return (
        is_words and bool(below) and len(header.names) > 1 == len(split(_content(below[0]), header.separator))
    )


def _is_remark(cells: list[str], header: Header) -> bool:
    """Whether a row under the header gives units or types."""
    if len(header.names) == 1 or any(NUMBER.fullmatch(cell) for cell in cells):
        return False
    return header.key >= len(cells) or bool(_UNIT_OF_KEY.fullmatch(cells[header.key]))


def _has_unnamed_index(header: Header, sample: list[list[str]]) -> bool:
    """Whether each row begins with its number, which pandas and R write without a name.

    Between commas, such a cell could as well be the first half of a number with a decimal comma.
    """
    if header.separator not in " \t" or not sample:
        return False
    numbered = all(
        len(cells) == len(header.names) + 1 and re.fullmatch(r"\d{1,8}", cells[0]) for cells in sample
    )
    return (
        numbered
        and all(cells[-1] for cells in sample[:1])
        and len({cells[0] for cells in sample}) == len(sample)
    )


def _bare_list(path: Path, lines: list[str]) -> Array | None:
    """The cells of a file that has only ids, in one column under any titles or on one line; else None."""
    start = next((n for n, line in enumerate(lines) if _begins_list(_content(line))), None)
    if start is None:
        return None
    titles = _row_lines(lines[:start])
    # Nothing says which of several columns holds the ids, and a column such as shotid holds others.
    if any(re.match(r"\W*\d{8}", line) or _OTHER_IDS.fullmatch(plain(line)) for line in titles):
        return None
    if any(_ROW_OF_NUMBERS.fullmatch(_content(line)) for line in titles):
        return None  # a table, in which some later row happens to hold one whole number
    with open_text(path) as file:
        cells = map(_content, itertools.islice(file, start, None))
        rows = [cell for cell in cells if not NOTHING.fullmatch(cell)]
    first = [rows[0]] if _ONE_ID.fullmatch(rows[0]) else re.split(r"[,;|\s]+", rows[0])
    if len(rows) == 1 and not titles and len(set(map(len, first))) == 1:
        rows = first
    elif len(first) > 1:
        return None
    return np.array([row.strip('"').encode() for row in rows], "S")


def _begins_list(line: str) -> bool:
    return bool(_BEGINS_AS_ID.match(line) or SPREADSHEET_ERROR.match(line))


def _content(line: str) -> str:
    """A line of a list, without a comment at its end or the separators of empty columns."""
    return re.sub(r"(^|\s)#(?!N/A|[A-Z/0]+[!?]).*", "", line).strip(",; \t\n")


def _no_header(path: Path, lines: list[str], key: str) -> InputError:
    rows = _row_lines(lines[:HEADER_LINES])
    if not rows and len(lines) > HEADER_LINES:
        return InputError(f"{path} has no header in its first {HEADER_LINES} lines, which is the limit.")
    where = f" in its first {HEADER_LINES} lines" if len(lines) > HEADER_LINES else ""
    begins = f" It begins {first_few([repr(row[:80]) for row in rows[:1]])}." if rows else ""
    return InputError(
        f"{path} has no column {key}: no header{where} names one.{begins} If it goes by another name, add "
        f"[{key}=ITS_NAME] to the file's name."
    )
