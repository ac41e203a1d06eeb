"""Opening a text file, and finding its header under the titles and comments."""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import charset_normalizer

from hetdex_cnn.core.errors import InputError
from hetdex_cnn.tableio.cells import plain

SEPARATORS = (",", ";", "\t", "|", " ")
#: The header must be within this many lines of the top.
HEADER_LINES = 500
#: A number in any notation, or a sexagesimal angle.
NUMBER = re.compile(r"[\s'=\"]*[-+\u2212]?[\d.,_:' \u00a0\u202fhdms°′″]*\d[\d.,]*([eE][-+]?\d+)?[\s\"s″]*")
#: What a spreadsheet puts in a cell that it cannot work out. A line that begins so is no comment.
SPREADSHEET_ERROR = re.compile(r"#(N/A|NV\b|[A-Z/0]+[!?])")
#: The columns are held in memory. Fourteen million scores take 0.4 GB.
LARGEST_TEXT = 8 << 30
_LONGEST_LINE = 1 << 20
#: What programs save text in: Excel's "CSV UTF-8", its "Unicode text", and its plain "CSV" on Windows.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """A file's content, decompressed if need be."""
    with open(path, "rb") as file:
        start = file.read(8)
    opener = next((opener for magic, opener in _COMPRESSIONS.items() if start.startswith(magic)), open)
    try:
        with opener(path, "rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is truncated or damaged: {error}. Copy it again.") from error


class TextFile:
    """A file of text, in any of the usual encodings. A binary file is refused unread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # A table is unlike prose, so no encoding is ruled out, or ranked, by how its text looks.
        matches = charset_normalizer.from_bytes(
            _telling_bytes(path), cp_isolation=_ENCODINGS, threshold=float("inf"), preemptive_behaviour=False
        )
        if not matches:
            raise self._not_text()
        encoding = min((match.encoding for match in matches), key=_ENCODINGS.index)
        self._encoding = "utf_8_sig" if encoding == "utf_8" else encoding
        #: The lines that may hold the header, and some rows after it.
        self.first_lines: list[str] = []
        with self.open() as file:
            while len(self.first_lines) < HEADER_LINES + 50 and (line := file.readline(_LONGEST_LINE)):
                if "\0" in line:
                    raise self._not_text()
                if len(line) == _LONGEST_LINE:
                    raise InputError(f"{path} is not a table: it has a line of over a million characters.")
                self.first_lines.append(line.rstrip("\n"))

    @contextmanager
    def open(self, from_line: int = 0) -> Iterator[IO[str]]:
        """The text from a line on, with every kind of line end turned into a newline."""
        with open_bytes(self.path) as file, io.TextIOWrapper(file, self._encoding, errors="replace") as text:
            for _ in range(from_line):
                text.readline()
            yield text

    def require_within_limit(self, size: int) -> None:
        """Refuse the file if ``size`` is over `LARGEST_TEXT`."""
        if size > LARGEST_TEXT:
            raise InputError(
                f"{self.path} is over the limit of {LARGEST_TEXT >> 30} GB for text. Save it as FITS."
            )

    def _not_text(self) -> InputError:
        return InputError(
            f"{self.path} is not a table in a format that is read here: it is binary, or text in another "
            "encoding than UTF-8, UTF-16 or Windows-1252. Save it as FITS, or as CSV (UTF-8)."
        )


def _telling_bytes(path: Path) -> bytes:
    """The first megabyte, of the first hundred, that is not all ASCII, and so tells the encoding."""
    with open_bytes(path) as file:
        megabytes = itertools.islice(iter(lambda: file.read(1 << 20), b""), 100)
        telling = next((block for block in megabytes if not block.isascii()), b"")
        for _ in range(100):  # so as not to end within a character
            telling += b"" if telling[-1:].isascii() else file.read(2)
    return telling


def is_comment(line: str) -> bool:
    """Whether a line begins with a #, other than that of a spreadsheet's error."""
    return line.lstrip().startswith("#") and not SPREADSHEET_ERROR.match(line.lstrip())


def split(line: str, separator: str) -> list[str]:
    """The cells of one line. A space as the separator stands for any run of spaces and tabs."""
    if separator == " ":
        line = line.replace("\t", " ").strip()
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # a cell beyond the module's limit is no name or number
        return [line]
    return [cell.strip() for cell in cells]


class Header(NamedTuple):
    """A line that names a table's columns."""

    #: Its number in the file, from 0, and its text.
    number: int
    line: str
    separator: str
    names: list[str]
    #: The position of the column by which it was found.
    key: int


def find_header(lines: list[str], keys: Collection[str], value: re.Pattern[str] = NUMBER) -> Header | None:
    """The line that has one of ``keys``, which are `plain` names, as a column.

    A title or a comment may mention a key too. So the header is the line above the first row with a
    ``value`` in that column, and best one with as many cells as that row. Without such a row, as in an
    empty table, it is the last line that has a key.
    """
    candidates: list[Header] = []
    for number, line in enumerate(lines):
        if not is_comment(line):
            fitting = [(_fit(header, line, value), header.number, header) for header in candidates]
            if fitting and max(fitting)[0]:
                return max(fitting)[2]
        if number < HEADER_LINES and (header := _as_header(number, line, keys)):
            candidates.append(header)
    return max(candidates, key=lambda header: (not is_comment(header.line), header.number), default=None)


def _as_header(number: int, line: str, keys: Collection[str]) -> Header | None:
    """The line as a header, split by the first separator that gives a key and, if any does, other names."""
    text = line.lstrip().lstrip("#") if is_comment(line) else line
    alone = None
    for separator in SEPARATORS:
        names = split(text, separator)
        key = next((i for i, name in enumerate(names) if plain(name) in keys), None)
        if key is not None and len(names) > 1:
            return Header(number, line, separator, names, key)
        if key is not None:  # a comma in the only column belongs to its number
            alone = Header(number, line, ";", names, key)
    return alone


def _fit(header: Header, line: str, value: re.Pattern[str]) -> int:
    """0 if ``line`` is no row under ``header``; more, the likelier it is that this is the row's header."""
    cells = split(line, header.separator)
    if header.key >= len(cells) or not value.fullmatch(cells[header.key]):
        return 0
    if len(cells) != len(header.names):
        return 1
    return 2 if is_comment(header.line) else 3
