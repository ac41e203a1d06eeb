"""The rows under a text table's header, parsed by pandas a block at a time."""

from __future__ import annotations

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.tableio.cells import BLANKS, as_ids, marks_that_fit
from hetdex_cnn.tableio.header import NUMBER, Header, is_comment, open_text, split
from hetdex_cnn.tableio.write import FORMULA

#: An empty row, or a rule.
NOTHING = re.compile(r"[-=+:,;|\"`\t \u00a0]*")
#: The columns are held in memory. Fourteen million scores take 0.4 GB.
LARGEST_TEXT = 8 << 30
_BLOCK_CHARACTERS = 4 << 20
_BLANK_CELLS = sorted(
    {"NaN", *(form(blank) for blank in BLANKS for form in (str.lower, str.upper, str.title))}
)


class Rows:
    """Every row from the line ``first_row`` on. ``sample`` holds the cells of the first few.

    A row that cannot be read is refused, never dropped. Comments, empty rows, rules and repeats of the
    header are no rows.
    """

    def __init__(self, path: Path, header: Header, first_row: int, sample: list[list[str]]) -> None:
        self.path = path
        self.header = header
        self._first_row = first_row
        demanded = {frozenset(marks_that_fit(cell)) for cells in sample for cell in cells}
        #: Whether some of the first cells are numbers only with a decimal comma, and none only with a point.
        self.decimal_commas = frozenset(",") in demanded and frozenset(".") not in demanded
        self._not_a_row = re.compile(rf"\n(?:{NOTHING.pattern}|[ \t]*#.*|{re.escape(header.line)})(?=\n)")
        self._pieces: list[list[Array]] = [[] for _ in header.names]
        for block in self._blocks():
            self._add(block)

    def column(self, i: int) -> Array:
        """A column as int64, float64 or bool if all its cells are such, and else as UTF-8 bytes."""
        pieces = self._pieces[i]
        kinds = {piece.dtype.kind for piece in pieces}
        if len(kinds) > 1 and not kinds <= {"i", "f"}:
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

    def as_written(self, i: int) -> Array:
        """A column's cells as UTF-8 bytes, from another pass over the file."""
        options = {"dtype": object, "na_filter": False, "usecols": [i]}
        pieces = [_encode(self._frame(block, **options)[i]) for block in self._blocks()]
        return np.concatenate(pieces) if pieces else np.empty(0, "S1")

    def _blocks(self) -> Iterator[str]:
        """The file in pieces that end between rows, without the lines that are no rows."""
        size = 0
        with open_text(self.path) as file:
            for _ in range(self._first_row):
                file.readline()
            while block := file.read(_BLOCK_CHARACTERS) + file.readline():
                if block.count('"') % 2:
                    block += _rest_of_quoted_cell(file)
                size += len(block)
                if size > LARGEST_TEXT:
                    raise too_large(self.path)
                if "\0" in block:
                    raise InputError(f"{self.path} is damaged: it has zero bytes among its rows.")
                yield self._only_rows(f"\n{block}\n")

    def _only_rows(self, block: str) -> str:
        pieces, taken, counted, quotes = [], 0, 0, 0
        for match in self._not_a_row.finditer(block):
            quotes += block.count('"', counted, match.start())
            counted = match.start()
            if quotes % 2 == 0 and not self._is_row(match[0][1:]):  # else it is inside a quoted cell
                pieces.append(block[taken : match.start()])
                taken = counted = match.end()
        return "".join([*pieces, block[taken:]])

    def _is_row(self, line: str) -> bool:
        """Whether a line that begins like a comment is a row after all."""
        if not line.lstrip().startswith("#") or line == self.header.line:
            return False
        if not is_comment(line):
            return True
        if not re.match(r"\s*#+\s", line) and self._looks_like_row(line):
            raise InputError(
                f"{self.path}: the line {line[:60]!r} may be a row or a comment. Put its first cell in "
                "quotes if it is a row, or a space after the # if it is not."
            )
        return False

    def _looks_like_row(self, line: str) -> bool:
        cells = split(line, self.header.separator)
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
                frame = pandas.read_csv(
                    io.BytesIO((separator.join(map(str, range(n_columns))) + block).encode()),
                    sep=r"\s+" if separator == " " else separator,
                    index_col=False,
                    skipinitialspace=True,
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
                pieces.append(_encode(frame[i].astype(object).fillna("")))
                self._require_no_row_inside(pieces[-1])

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

    def _require_no_row_inside(self, cells: Array) -> None:
        """Two stray quotes, such as ditto marks, make one cell of all the rows between them."""
        if b"\n" not in cells.tobytes():
            return
        for cell in cells[np.char.find(cells, b"\n") >= 0].tolist():
            for line in cell.decode().split("\n")[1:]:
                if len(self.header.names) > 1 and self._looks_like_row(line):
                    raise InputError(
                        f"{self.path}: a stray quote above the row {line[:60]!r} has swallowed it."
                    )


def too_large(path: Path) -> InputError:
    """The refusal of a text table that is over `LARGEST_TEXT`."""
    return InputError(f"{path} is over the limit of {LARGEST_TEXT >> 30} GB for text. Save it as FITS.")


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


def _encode(cells: Any) -> Array:
    """A pandas column as bytes, without the apostrophe that keeps a spreadsheet from running a cell."""
    texts = map(str, cells.tolist())
    return np.array([(t[1:] if t[:1] == "'" and FORMULA.match(t) else t).encode() for t in texts], "S")
