"""Tables in CSV and plain text, as people and spreadsheets save them. pandas parses the rows."""

from __future__ import annotations

import csv
import io
import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.tableio.cells import BLANKS, as_ids, marks_that_fit, plain, whole_number
from hetdex_cnn.tableio.table import UserTable
from hetdex_cnn.tableio.text import (
    HEADER_LINES,
    NUMBER,
    SPREADSHEET_ERROR,
    Header,
    TextFile,
    find_header,
    is_comment,
    split,
)
from hetdex_cnn.tableio.write import FORMULA

#: An empty row, or a rule.
NOTHING = re.compile(r"[-=+:,;|\"`\t \u00a0]*")
_BLOCK_CHARACTERS = 4 << 20
_BLANK_CELLS = sorted(
    {"NaN", *(form(blank) for blank in BLANKS for form in (str.lower, str.upper, str.title))}
)
_AS_TEXT = {"dtype": object, "na_filter": False}
#: What a row of units or of types may have under the column by which the header was found.
_UNIT_OF_KEY = re.compile(r"-*|[(\[].*[)\]]|N|n/a|none|units?|id|u?int\d*|long|deg\w*|hours?|h.?m.?s|°", re.I)
#: A list under one of these titles holds other ids than detectids.
_OTHER_IDS = ("shotid", "sourceid", "targetid", "obsid", "subjectid")


def read_text(text: TextFile, keys: Collection[str]) -> UserTable:
    """A text table whose header has one of ``keys``. If detectid is one, a list of ids needs no header."""
    path, lines = text.path, text.first_lines
    header = find_header(lines, {plain(key) for key in keys})
    below = [] if header is None else _row_lines(lines[header.number + 1 :])
    if "detectid" in keys and (header is None or _is_title(header, below)):
        ids = _bare_list(text)
        if ids is not None:
            return UserTable(str(path), ["detectid"], lambda _: ids, {})
    if header is None:
        raise _no_header(path, lines, next(iter(keys)))
    remarks = [line for line in below[:2] if _is_remark(line, header)]
    remarks = remarks if below[: len(remarks)] == remarks else []
    units = dict(zip(header.names, split(remarks[0], header.separator), strict=False)) if remarks else {}
    first_row = lines.index(remarks[-1], header.number + 1) + 1 if remarks else header.number + 1
    sample = [split(line, header.separator) for line in below[len(remarks) :]]
    if _has_unnamed_index(header, below[len(remarks) :]):
        header = header._replace(names=["", *header.names], key=header.key + 1)
    units = {name: unit.strip("()[]") for name, unit in units.items()}
    return TextTable(TextRows(text, header, first_row, sample), units)


def _row_lines(lines: list[str]) -> list[str]:
    return [line for line in lines if not is_comment(line) and not NOTHING.fullmatch(line)]


def _is_title(header: Header, below: list[str]) -> bool:
    """Whether the supposed header is a few words, such as "list of detectid values", above one column."""
    is_words = header.separator == " " or is_comment(header.line)
    return (
        is_words and bool(below) and len(header.names) > 1 == len(split(_content(below[0]), header.separator))
    )


def _is_remark(line: str, header: Header) -> bool:
    """Whether a row under the header gives units or types."""
    cells, runs_on = split(line, header.separator), line.count('"') % 2
    if len(header.names) == 1 or runs_on or any(NUMBER.fullmatch(cell) for cell in cells):
        return False
    return header.key >= len(cells) or bool(_UNIT_OF_KEY.fullmatch(cells[header.key]))


def _has_unnamed_index(header: Header, lines: list[str]) -> bool:
    """Whether each row begins with its number, for which pandas and R write no header.

    Between commas, a bare number could as well be the first half of one with a decimal comma. R quotes it.
    """
    sample = [split(line, header.separator) for line in lines]
    if not sample or not any(cells[-1] for cells in sample):
        return False
    if any(len(cells) != len(header.names) + 1 for cells in sample):
        return False
    are_numbers = all(cells[0].isdigit() and len(cells[0]) <= 8 for cells in sample)
    are_quoted = all(line.startswith('"') for line in lines)
    are_distinct = len({cells[0] for cells in sample}) == len(sample)
    return are_distinct and are_numbers and (are_quoted or header.separator != ",")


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


# Lists of ids


def _bare_list(text: TextFile) -> Array | None:
    """The cells of a list of ids; None if the file is no such list.

    A list has an id on each line, under any titles; or it is a single line of ids, all of one length.
    """
    lines = _contents(text.first_lines)
    if len(lines) == 1 and not _is_id(lines[0]):
        ids = _words(lines[0])
        is_list = all(map(_is_id, ids)) and len(set(map(len, ids))) == 1
        return _text_column(["\0".join(ids).encode()]) if is_list and len(_all_contents(text)) == 1 else None
    titles = list(itertools.takewhile(lambda line: not _is_id(line), lines))
    if len(titles) == len(lines) or not all(map(_may_be_title, titles)):
        return None
    return _text_column(["\0".join(_all_contents(text)[len(titles) :]).encode()])


def _is_id(cell: str) -> bool:
    """Whether a cell is an id, or a spreadsheet's error in place of one, which must not pass for a title."""
    return whole_number(cell) is not None or bool(SPREADSHEET_ERROR.match(cell))


def _may_be_title(line: str) -> bool:
    """Whether a line above the first id is neither a row of data nor the name of another kind of id."""
    words = _words(line) or [line]
    begins_with_id = len(words[0]) >= 8 and words[0][:8].isdigit()
    is_numbers = all(marks_that_fit(word) for word in words)
    return not (begins_with_id or is_numbers or plain(line) in _OTHER_IDS)


def _words(line: str) -> list[str]:
    return line.translate(str.maketrans(',;|"', "    ")).split()


def _content(line: str) -> str:
    """A line of a list, without a comment at its end or the separators of empty columns."""
    return line.replace("\t", " ").strip().partition(" #")[0].strip(",; ")


def _contents(lines: Iterable[str]) -> list[str]:
    cells = (_content(line).strip('"') for line in lines if not is_comment(line))
    return [cell for cell in cells if not NOTHING.fullmatch(cell)]


def _all_contents(text: TextFile) -> list[str]:
    with text.open() as file:
        return _contents(line.replace("\0", "\ufffd") for line in file)


# TextRows


def _read_csv(file: Any, separator: str, **options: Any) -> Any:
    """The one call of the parser."""
    import pandas

    sep = r"\s+" if separator == " " else separator
    return pandas.read_csv(file, sep=sep, index_col=False, skipinitialspace=True, **options)


def stream_columns(
    text: TextFile, header: Header, places: list[int], n_rows: int
) -> Iterator[list[list[str]]]:
    """The text of some columns, ``n_rows`` at a time, for a file that is too large to hold."""
    layout = {"names": range(max(places) + 1), "usecols": places, "chunksize": n_rows}
    with text.open(header.number + 1) as file:
        try:
            for frame in _read_csv(file, header.separator, **layout, **_AS_TEXT):
                yield [frame[place].tolist() for place in places]
        except ValueError as error:  # which pandas' ParserError is
            raise InputError(f"{text.path} is not well-formed CSV, and may be cut off: {error}") from error


class TextRows:
    """Every row from the line ``first_row`` on. ``sample`` holds the cells of the first few.

    A row that cannot be read is refused, never dropped. Comments, empty rows, rules and repeats of the
    header are no rows.
    """

    def __init__(self, text: TextFile, header: Header, first_row: int, sample: list[list[str]]) -> None:
        self.path = text.path
        self._text = text
        self.header = header
        self._first_row = first_row
        demanded = {frozenset(marks_that_fit(cell)) for cells in sample for cell in cells}
        #: Whether some of the first cells are numbers only with a decimal comma, and none only with a point.
        self.decimal_commas = frozenset(",") in demanded and frozenset(".") not in demanded
        self._not_a_row = re.compile(rf"\n(?:{NOTHING.pattern}|[ \t]*#.*|{re.escape(header.line)})(?=\n)")
        self._has_blank_rows = False
        #: For each column and block, its numbers, or its text as `_joined` gives it.
        self._pieces: list[list[Any]] = [[] for _ in header.names]
        for block in self._blocks():
            self._add(block)

    def column(self, i: int) -> Array:
        """A column as int64, float64 or bool if all its cells are such, and else as UTF-8 bytes."""
        pieces = self._pieces[i]
        kinds = {"text" if isinstance(piece, bytes) else piece.dtype.kind for piece in pieces}
        if kinds == {"text"}:
            pieces[:] = [_text_column(pieces)]
        elif len(kinds) > 1 and not kinds <= {"i", "f"}:
            pieces[:] = [self.as_written(i)]
        elif len(pieces) != 1:
            pieces[:] = [np.concatenate(pieces) if pieces else np.empty(0, np.int64)]
        return self._own_type(i, pieces[0]) if pieces[0].dtype.kind == "f" else pieces[0]

    def _own_type(self, i: int, values: Array) -> Array:
        """Floats, in the type that they had before they were printed."""
        if _were_float32(values[:1000], strictly=False) and _were_float32(values, strictly=True):
            return values.astype(np.float32)
        blank = np.isnan(values)
        if blank.any() and 2**53 <= np.abs(values[~blank]).max(initial=0) < 2**63:
            written = self.as_written(i)  # long integers, which a blank has made pandas round
            written[blank] = b"0"
            if np.char.isdigit(np.char.lstrip(written, b"-")).all():
                return np.ma.MaskedArray(as_ids(written, str(self.path)), blank)
        return values

    def as_written(self, i: int, blank_row: str = "") -> Array:
        """A column's cells as UTF-8 bytes, from another pass over the file."""
        frames = (self._frame(block, usecols=[i], **_AS_TEXT) for block in self._blocks(blank_row))
        return _text_column([_joined(frame[i]) for frame in frames if len(frame)])

    def row_numbers(self) -> Array:
        """Each row's place among the file's rows, of which those with only blank cells have been dropped."""
        if not self._has_blank_rows:
            return np.arange(len(self.column(0)))
        return np.flatnonzero(self.as_written(0, blank_row="\n\a") != b"\a")

    def _blocks(self, blank_row: str = "") -> Iterator[str]:
        """The file in pieces that end between rows, without the lines that are no rows.

        ``blank_row`` is put in place of each row of blank cells.
        """
        size = 0
        with self._text.open(self._first_row) as file:
            while block := file.read(_BLOCK_CHARACTERS) + file.readline():
                if block.count('"') % 2:
                    block += _rest_of_quoted_cell(file)
                size += len(block)
                self._text.require_within_limit(size)
                if "\0" in block:
                    raise InputError(f"{self.path} is damaged: it has zero bytes among its rows.")
                yield self._only_rows(f"\n{block}\n", blank_row)

    def _only_rows(self, block: str, blank_row: str) -> str:
        pieces, taken, counted, quotes = [], 0, 0, 0
        for match in self._not_a_row.finditer(block):
            quotes += block.count('"', counted, match.start())
            counted = match.start()
            if quotes % 2 == 0 and not self._is_row(match[0][1:]):  # else it is inside a quoted cell
                pieces.append(block[taken : match.start()])
                if self._is_blank_row(match[0][1:]):
                    self._has_blank_rows = True
                    pieces.append(blank_row)
                taken = counted = match.end()
        return "".join([*pieces, block[taken:]])

    def _is_blank_row(self, line: str) -> bool:
        """Whether a line has cells, all without a value. An empty line has none, nor has a rule."""
        has_cells = self.header.separator in line.strip(" ") or '"' in line
        return has_cells and bool(NOTHING.fullmatch(line)) and "--" not in line and "==" not in line

    def _is_row(self, line: str) -> bool:
        """Whether a line that begins like a comment is a row after all."""
        if not line.lstrip().startswith("#") or line == self.header.line:
            return False
        if not is_comment(line):
            return True
        if not re.match(r"\s*#+\s", line) and self._looks_like_row(split(line, self.header.separator)):
            raise InputError(
                f"{self.path}: the line {line[:60]!r} may be a row or a comment. Put its first cell in "
                "quotes if it is a row, or a space after the # if it is not."
            )
        return False

    def _looks_like_row(self, cells: list[str]) -> bool:
        return len(cells) == len(self.header.names) and bool(NUMBER.fullmatch(cells[self.header.key]))

    def _frame(self, block: str, **options: Any) -> Any:
        """A block's columns by position, and a spare one, which shows the rows that are too long."""
        import pandas

        separator, n_columns = self.header.separator, len(self.header.names) + 1
        if tuple(map(int, pandas.__version__.split(".")[:2])) < (3, 1):  # whose default can miss a last digit
            options["float_precision"] = "round_trip"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", pandas.errors.ParserWarning)
                frame = _read_csv(
                    io.BytesIO((separator.join(map(str, range(n_columns))) + block).encode()),
                    separator,
                    low_memory=False,
                    **options,
                )
        except (pandas.errors.ParserError, pandas.errors.ParserWarning) as error:
            self._require_whole_rows(block, may_be_short=True)
            raise InputError(
                f"{self.path} has an open quote, or is cut off ({str(error).strip()})."
            ) from error
        return frame.rename(columns=int)

    def _add(self, block: str) -> None:
        frame = self._frame(
            block,
            keep_default_na=False,
            na_values=_BLANK_CELLS,
            decimal="," if self.decimal_commas else ".",
        )
        if len(frame) == 0:
            return
        last = max(i for i, name in enumerate(self.header.names) if name)
        if frame[len(self.header.names)].notna().any() or frame[last].isna().any():
            # People leave out a last cell of remarks, with its comma. Any other gap may have shifted cells.
            is_numbers = frame[last].dtype.kind in "if" and frame[last].notna().any()
            self._require_whole_rows(block, may_be_short=self.header.separator != " " and not is_numbers)
        for i, pieces in enumerate(self._pieces):
            if frame[i].dtype.kind in "bif":
                pieces.append(frame[i].to_numpy(copy=True))
            else:
                pieces.append(_joined(frame[i].astype(object).fillna("")))
                if b"\n" in pieces[-1]:
                    self._require_no_row_inside(pieces[-1].decode().split("\0"), i)

    def _require_whole_rows(self, block: str, *, may_be_short: bool) -> None:
        separator, n_columns = self.header.separator, len(self.header.names)
        needed = max(i for i, name in enumerate(self.header.names) if name) + (0 if may_be_short else 1)
        lines = block.split("\n")
        if separator == " ":
            lines = [line.replace("\t", " ").strip() for line in lines]
        try:
            for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
                if any(cells[n_columns:]) or len(cells) > n_columns + 1 or 0 < len(cells) < needed:
                    advice = (
                        "Put text in quotes" if len(cells) > n_columns else "Write nan for a missing value"
                    )
                    raise InputError(
                        f"{self.path}: the row {separator.join(cells)[:80]!r} has {len(cells)} cells, and "
                        f"the header {n_columns}. {advice}."
                    )
        except csv.Error as error:
            raise InputError(f"{self.path} has an open quote, or is cut off ({error}).") from error

    def _require_no_row_inside(self, cells: list[str], column: int) -> None:
        """Two stray quotes, such as ditto marks, make one cell of all that lies between them."""
        separator, n_columns = self.header.separator, len(self.header.names)
        for cell in cells if n_columns > 1 else []:
            if "\n" not in cell:
                continue
            # With an x for each quote, and the cells outside the quotes put back, would the lines be rows?
            first, *middle, last = (split(line, separator) for line in f"x{cell}x".split("\n"))
            first, last = ["0"] * column + first, last + ["0"] * (n_columns - column - 1)
            if any(map(self._looks_like_row, middle)) or all(map(self._looks_like_row, (first, last))):
                raise InputError(
                    f"{self.path}: a stray quote, such as a ditto mark, makes one cell of several rows: "
                    f"{cell[:60]!r}. Write the value in its place."
                )


class TextTable(UserTable):
    """A table whose columns' types were inferred from their text."""

    def __init__(self, rows: TextRows, units: Mapping[str, Any]) -> None:
        self._rows = rows
        self._places = [i for i, name in enumerate(rows.header.names) if name]
        names = [rows.header.names[i] for i in self._places]
        super().__init__(str(rows.path), names, lambda i: rows.column(self._places[i]), {}, units)
        self.decimal_commas = rows.decimal_commas

    @property
    def row_numbers(self) -> Array:
        return self._rows.row_numbers()

    def as_written(self, *aliases: str) -> Array:
        return self._rows.as_written(self._places[self.names.index(self.require(*aliases))])


def _were_float32(values: Array, *, strictly: bool) -> bool:
    """Whether all are float32 numbers, as 5.099999904632568 is; ``strictly``, some not as plain as 0.25."""
    finite = values[np.isfinite(values)]
    with np.errstate(over="ignore"):
        fit = np.array_equal(finite, finite.astype(np.float32))
    return fit and (not strictly or bool(np.any(finite * 4096 % 1)))


def _rest_of_quoted_cell(file: Iterator[str]) -> str:
    """The lines up to the one that closes a quote. An inch mark opens none, so the search has an end."""
    lines = []
    for line in itertools.islice(file, 10_000):
        lines.append(line)
        if line.count('"') % 2:
            break
    return "".join(lines)


def _joined(cells: Any) -> bytes:
    """A pandas column as UTF-8, with a zero byte between its cells.

    The apostrophe that keeps a spreadsheet from running a cell is removed.
    """
    texts = map(str, cells.tolist())
    return "\0".join([t[1:] if t[:1] == "'" and FORMULA.match(t) else t for t in texts]).encode()


def _text_column(pieces: list[bytes]) -> Array:
    """What `_joined` gave, as an array: of bytes objects, if one long cell would widen all the others."""
    arrays = [np.empty(0, "S1")]
    widest, size, n_cells = 0, sum(map(len, pieces)), sum(piece.count(b"\0") + 1 for piece in pieces)
    for piece in pieces:
        cells = piece.split(b"\0")
        widest = max(widest, max(map(len, cells)))
        arrays.append(np.array(cells, object if widest > 100 + 10 * size / n_cells else "S"))
    return np.concatenate(arrays)
