"""The one writer of columns in a FITS catalog.

FITS keeps a table row by row, so the file is written anew beside the old one, read back, and renamed over
it. astropy only says where things lie. The bytes are copied here, since its writer rewords header cards and
converts scaled columns, logicals and strings. See the FITS standard 4.0, sections 4.4.2.7 and 7.3.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import FileInUseError, InputError, OutputError
from hetdex_cnn.core.files import read_at, write_at
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.outputs import PARTIAL_PREFIX, new_file
from hetdex_cnn.hdf5.column_writer import PATIENCE, HeldFile, NewColumn, Record, record_text
from hetdex_cnn.hdf5.journal import CheckedFile, check_failed
from hetdex_cnn.tableio.cells import plain
from hetdex_cnn.tableio.formats import parsing, require_whole

#: The keyword that holds the provenance of our columns, as JSON.
RECORD_CARD = "HCNNCOLS"
BLOCK_BYTES = 8 << 20
_FITS_BLOCK, _CARD, _MOST_COLUMNS = 2880, 80, 999
_FORMS = {"f4": "E", "i4": "J"}
#: The keywords that end in a column's number.
_OF_A_COLUMN = re.compile(
    "(T(?:TYPE|FORM|UNIT|NULL|SCAL|ZERO|DISP|DIM|COMM|UCD|UTYP|[LD]MIN|[LD]MAX"
    r"|CTYP|CUNI|CRPX|CRVL|CDLT|CROT|RPOS))(\d+)"
)


def is_fits(path: Path) -> bool:
    """Whether a file is FITS, and not compressed."""
    with open(path, "rb") as file:
        return file.read(9) == b"SIMPLE  ="


def _keyword(card: bytes) -> str:
    return card[:8].decode("latin-1").strip()


class _StoredTable:
    """Where a binary table's header, rows, columns and heap lie in an open file."""

    def __init__(self, path: Path, fd: int, number: int) -> None:
        from astropy.io import fits

        self.fd = fd
        with parsing(path, "FITS"), fits.open(path) as units:
            unit = units[number]
            place, self.header, row = unit.fileinfo(), unit.header, unit.columns.dtype
            #: Each column's bytes within a row. FITS ignores the case of names.
            self.spans = {
                name.lower(): slice(offset, offset + kind.itemsize)
                for name, (kind, offset) in row.fields.items()
            }
        self.start, self.data_start = place["hdrLoc"], place["datLoc"]
        self.row_bytes, self.n_rows = self.header["NAXIS1"], self.header["NAXIS2"]
        if row.itemsize != self.row_bytes or len(self.spans) != self.header["TFIELDS"]:
            raise InputError(f"{path}: its columns repeat a name, or do not fill its rows. Use `score`.")
        heap_start = self.data_start + self.row_bytes * self.n_rows
        #: The parts that are copied as they are: earlier units, the arrays of variable length, later units.
        self.before = range(self.start)
        self.heap = range(heap_start, heap_start + self.header["PCOUNT"])
        self.after = range(self.data_start + place["datSpan"], os.fstat(fd).st_size)

    def cards(self) -> list[bytes]:
        """The header's cards before END, each with the CONTINUE cards that follow it."""
        stored = bytes(read_at(self.fd, self.data_start - self.start, self.start))
        cards: list[bytes] = []
        for part in blocks(len(stored), _CARD):
            if _keyword(stored[part]) == "END":
                break
            if _keyword(stored[part]) == "CONTINUE":
                cards[-1] += stored[part]
            else:
                cards.append(stored[part])
        return cards

    def holds(self, name: str, values: Array) -> bool:
        """Whether it has that column, and stores it as we would."""
        if name not in self.spans:
            return False
        number = list(self.spans).index(name) + 1
        is_converted = any(f"{key}{number}" in self.header for key in ("TSCAL", "TZERO"))
        return self.header[f"TFORM{number}"].removeprefix("1") == _form(values) and not is_converted

    def row_blocks(self) -> Iterator[slice]:
        return blocks(self.n_rows, max(1, BLOCK_BYTES // self.row_bytes))

    def rows(self, block: slice) -> Array:
        """Some rows, as (rows, bytes)."""
        size, offset = (block.stop - block.start) * self.row_bytes, block.start * self.row_bytes
        stored = read_at(self.fd, size, self.data_start + offset)
        return np.frombuffer(stored, np.uint8).reshape(-1, self.row_bytes)

    def pieces(self, part: range) -> Iterator[bytearray]:
        """A part of the file, in bounded memory."""
        for block in blocks(len(part), BLOCK_BYTES):
            yield read_at(self.fd, block.stop - block.start, part.start + block.start)


def _form(values: Array) -> str:
    return _FORMS[values.dtype.str[1:]]


def _as_stored(values: Array) -> Array:
    """Numbers as FITS stores them, as (rows, bytes)."""
    return values.astype(values.dtype.newbyteorder(">")).view(np.uint8).reshape(-1, values.itemsize)


def _card(keyword: str, value: str | int) -> bytes:
    from astropy.io import fits

    return fits.Card(keyword, value).image.encode("ascii")


def _with_value(card: bytes, value: str | int) -> bytes:
    """A card with another value, and its own comment."""
    from astropy.io import fits

    changed = fits.Card.fromstring(card.decode("latin-1"))
    changed.value = value
    return changed.image.encode("latin-1")


def _sum(pieces: Iterable[bytes | bytearray], total: int = 0) -> int:
    """The ones' complement sum of 32-bit words, on which FITS checksums rest."""
    for piece in pieces:
        total += int(np.frombuffer(piece, ">u4").sum(dtype=np.uint64))
    while total >> 32:
        total = (total & 0xFFFFFFFF) + (total >> 32)
    return total


def _checksum_text(total: int) -> str:
    """The 16 characters that bring a unit's sum from ``total`` to all ones (the standard's appendix J)."""
    codes = [0] * 16
    for place, byte in enumerate((total ^ 0xFFFFFFFF).to_bytes(4, "big")):
        four = [ord("0") + byte // 4] * 4
        four[0] += byte % 4
        for k in (0, 2):
            while not bytes(four[k : k + 2]).isalnum():
                four[k], four[k + 1] = four[k] + 1, four[k + 1] - 1
        codes[place::4] = four
    return bytes(codes[-1:] + codes[:-1]).decode()


class _Copy:
    """The file with some columns set, added or taken out. A column that exists keeps its place."""

    def __init__(
        self, old: _StoredTable, columns: Mapping[str, Array], record: Record, remove: Collection[str]
    ) -> None:
        self.old, self.columns, self.record = old, columns, record
        misfits = [name for name, values in columns.items() if not old.holds(name, values)]
        self.kept = [name for name in old.spans if name not in (*remove, *misfits)]
        self.added = misfits
        sizes = [old.spans[name].stop - old.spans[name].start for name in self.kept]
        self.row_bytes = sum(sizes) + sum(columns[name].itemsize for name in self.added)

    def _cards(self) -> list[bytes]:
        """The old cards, with those that count bytes or columns brought up to date; then the new ones."""
        old, cards, after_columns = self.old, [], 0
        numbers = {k: self.kept.index(name) + 1 for k, name in enumerate(old.spans, 1) if name in self.kept}
        growth = (self.row_bytes - old.row_bytes) * old.n_rows
        layout = {
            "NAXIS1": self.row_bytes,
            "TFIELDS": len(self.kept) + len(self.added),
            "THEAP": old.header.get("THEAP", 0) + growth,
        }
        for card in old.cards():
            keyword = _keyword(card)
            column = _OF_A_COLUMN.fullmatch(keyword)
            if column and 1 <= int(column[2]) <= len(old.spans):
                if number := numbers.get(int(column[2])):
                    cards.append(f"{column[1]}{number}".ljust(8).encode() + card[8:])
                    after_columns = len(cards)
            elif keyword in layout and layout[keyword] != old.header[keyword]:
                cards.append(_with_value(card, layout[keyword]))
            elif keyword != RECORD_CARD:
                cards.append(card)
        ours = []
        for number, name in enumerate(self.added, len(self.kept) + 1):
            ours += [_card(f"TTYPE{number}", name), _card(f"TFORM{number}", _form(self.columns[name]))]
        if self.record:
            # astropy may split a quote between two cards, so JSON escapes it.
            ours.append(_card(RECORD_CARD, record_text(self.record).replace("'", r"\u0027")))
        return cards[:after_columns] + ours + cards[after_columns:]

    def _header(self, data_sum: int) -> bytes:
        """The whole header. If it has checksums, they are true of data with that sum."""

        def header(checksum: str) -> bytes:
            sums = {"DATASUM": str(data_sum), "CHECKSUM": checksum}
            cards = [_with_value(c, sums[_keyword(c)]) if _keyword(c) in sums else c for c in self._cards()]
            text = b"".join(cards) + b"END"
            return text + b" " * (-len(text) % _FITS_BLOCK)

        return header(_checksum_text(_sum([header("0" * 16)], data_sum)))

    def write(self, file: BinaryIO) -> None:
        """Write it into an empty file, which is open for reading too."""
        old = self.old
        file.writelines(old.pieces(old.before))
        file.write(self._header(0))
        data_start = file.tell()
        for block in old.row_blocks():
            rows = old.rows(block)
            cells = [
                _as_stored(self.columns[name][block]) if name in self.columns else rows[:, old.spans[name]]
                for name in (*self.kept, *self.added)
            ]
            file.write(np.hstack(cells).tobytes())
        file.writelines(old.pieces(old.heap))
        file.write(bytes(-file.tell() % _FITS_BLOCK))
        data = blocks(file.tell() - data_start, BLOCK_BYTES)
        file.writelines(old.pieces(old.after))
        file.flush()
        fd, data_sum = file.fileno(), 0
        if "CHECKSUM" in old.header or "DATASUM" in old.header:
            data_sum = _sum(read_at(fd, part.stop - part.start, data_start + part.start) for part in data)
        self._written_header = self._header(data_sum)
        write_at(fd, self._written_header, old.start)

    def require_same(self, new: _StoredTable) -> None:
        """Read both files whole. ``new``, which is laid out by its own header, must be this copy."""
        old = self.old
        if list(new.spans) != [*self.kept, *self.added] or new.n_rows != old.n_rows:
            raise check_failed("the new table has other rows or columns than it should")
        if read_at(new.fd, new.data_start - new.start, new.start) != self._written_header:
            raise check_failed("the table's header was not stored")
        if self.record and json.loads(new.header[RECORD_CARD]) != json.loads(record_text(self.record)):
            raise check_failed("the columns' provenance was not stored")
        for was, now in ((old.before, new.before), (old.heap, new.heap), (old.after, new.after)):
            pairs = zip(old.pieces(was), new.pieces(now), strict=True)
            if len(was) != len(now) or any(first != second for first, second in pairs):
                raise check_failed("the file would not keep what lies around the table's rows")
        for block in old.row_blocks():
            before, after = old.rows(block), new.rows(block)
            for name, span in new.spans.items():
                is_set = name in self.columns
                expected = _as_stored(self.columns[name][block]) if is_set else before[:, old.spans[name]]
                if not np.array_equal(after[:, span], expected):
                    raise check_failed(f"the column {name} of the new table is wrong")


class FitsColumnWriter(HeldFile):
    """Holds a FITS file, as `ColumnWriter` holds an HDF5 file, until the columns of a table are written.

    That is the binary table with a ``detectid``; of several, the one with the name or number ``table``.
    """

    #: The file is replaced and never changed, so a reader in this program keeps a whole one.
    _needs_only_handle = False

    def __init__(
        self, path: PathLike, *, lock: bool = True, recover: bool = False, table: str | None = None
    ) -> None:
        super().__init__(path, lock=lock, recover=recover)
        self._real = self.path.resolve()
        self._name = table

    def _repair(self, file: CheckedFile) -> bool:
        """Delete the unfinished copies of killed runs. Under the lease, no living run has one."""
        if not os.path.samestat(os.fstat(self._fd), self._real.stat()):  # we have locked the old file
            raise FileInUseError(f"{self.path} was replaced by another program just now. Run again.")
        runs = self._real.with_name(f"{PARTIAL_PREFIX}{self._real.name}"[:100])
        left = [run for run in runs.glob("*") if (run / self._real.name).exists()]
        for run in left:
            shutil.rmtree(run, ignore_errors=True)
        with contextlib.suppress(OSError):
            runs.rmdir()
        return bool(left)

    def table_number(self) -> int:
        """The number of the table's unit in the file."""
        from astropy.io import fits

        with parsing(self.path, "FITS"), fits.open(self.path) as units:
            require_whole(units, self.path)
            numbers = [
                number
                for number, unit in enumerate(units)
                if type(unit) is fits.BinTableHDU
                and "detectid" in map(plain, unit.columns.names)
                and (self._name is None or self._name.lower() in (unit.name.lower(), str(number)))
            ]
        if len(numbers) > 1:
            raise InputError(
                f"{self.path} has {len(numbers)} tables with a column detectid. Name one, as in "
                f"'{self.path}[{numbers[0]}]'."
            )
        if not numbers:
            called = "" if self._name is None else f" called {self._name}"
            raise InputError(f"{self.path} has no binary table{called} with a column detectid. Use `score`.")
        return numbers[0]

    def check(self) -> None:
        """Refuse now what `write` would have to refuse after the slow work."""
        _StoredTable(self.path, self._fd, self.table_number())
        file, folder = os.fstat(self._fd), self._real.parent
        if not os.access(folder, os.W_OK):
            raise OutputError(f"{self.path} is replaced whole, and you may not write to {folder}.")
        if os.geteuid() != 0 and file.st_gid not in (os.getegid(), *os.getgroups(), folder.stat().st_gid):
            raise OutputError(f"{self.path} is replaced whole, and would lose its group, which is not yours.")

    def write(self, columns: Mapping[str, NewColumn], record: Record, remove: Collection[str] = ()) -> None:
        """Store ``columns``, take out those in ``remove``, and store ``record`` as their provenance."""
        with self._changing(PATIENCE) as held:
            self._require_unchanged()
            number, status = self.table_number(), os.fstat(self._fd)
            values = {name: column.values for name, column in columns.items()}
            copy = _Copy(_StoredTable(self.path, self._fd, number), values, record, remove)
            if len(copy.kept) + len(copy.added) > _MOST_COLUMNS:
                raise OutputError(f"{self.path} would have more than the {_MOST_COLUMNS} columns of FITS.")
            with new_file(self._real) as partial, open(partial, "w+b") as file:
                os.chown(partial, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
                shutil.copystat(self._real, partial)  # the mode and the access list; writing sets the time
                copy.write(file)
                CheckedFile(file.fileno(), held.require_held).sync_from(0)
                copy.require_same(_StoredTable(partial, file.fileno(), number))
                self._require_unchanged()
                held.require_held()
        if status.st_nlink > 1:
            warn(f"{self.path} had other names (hard links), which keep the file as it was")
