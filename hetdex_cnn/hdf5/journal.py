"""An undo journal in the file's own tail, which makes changes to an HDF5 file all or nothing.

See the HDF5 File Format Specification, section II.A.

While a change is under way the file's last 64 bytes are a trailer. It gives the size that the file
had and, once there is one, the place of the journal: the old contents of the bytes about to change.
HDF5 ignores whatever lies past its own end, so the file stays readable until `Transaction.commit`
breaks the signature. Because the journal is part of the file, it moves with it and can never be
applied to another file of the same name.
"""

from __future__ import annotations

import errno
import os
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import read_at, read_into, write_at

SIGNATURE = b"\x89HDF\r\n\x1a\n"
#: Stands in for the signature while a commit is half done, so that no HDF5 program opens the file.
BROKEN_SIGNATURE = b"\x89HDXCNN\n"


@dataclass(frozen=True)
class Superblock:
    """Its offset in the file, the size that HDF5 expects the file to have, and the signature's state."""

    offset: int
    end: int
    broken: bool


def find_superblock(fd: int) -> Superblock | None:
    """The file's superblock, which lies at 0 or after a user block of 512, 1024, ... bytes."""
    size = os.fstat(fd).st_size
    offset = 0
    while offset < size:
        head = bytearray(b"\xff" * 128)
        read_into(fd, head, offset)
        if head[:8] in (SIGNATURE, BROKEN_SIGNATURE):
            version = head[8]
            width, addresses = (head[13], 24 + 4 * version) if version < 2 else (head[9], 12)
            end = head[addresses + 2 * width : addresses + 3 * width]
            return Superblock(offset, int.from_bytes(end, "little") or size + 1, head[:8] != SIGNATURE)
        offset = max(512, 2 * offset)
    return None


#: An offset in the file, and the bytes that belong there.
Patch = tuple[int, bytes | bytearray | memoryview]


def check_failed(what: str) -> OSError:
    """The error for a file system that did not keep what it was given, or did not give what it keeps."""
    return OSError(errno.EIO, f"reading back showed that {what}")


class CheckedFile:
    """An open file. ``require_held`` is called before each change, and raises if we may make none."""

    def __init__(self, fd: int, require_held: Callable[[], None]) -> None:
        self.fd = fd
        self.require_held = require_held

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, size: int, offset: int) -> bytearray:
        """Bytes that a change will rest on. They are read twice, and must be the same."""
        data = read_at(self.fd, size, offset)
        if data != read_at(self.fd, size, offset):
            raise check_failed(f"two reads at byte {offset:,} differ")
        return data

    def write(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        """Write without a check, which the caller makes later."""
        self.require_held()
        write_at(self.fd, data, offset)

    def store(self, patches: Sequence[Patch]) -> None:
        """Write ``patches``, which do not overlap, wait for the disk, and read them back from it."""
        for offset, data in patches:
            self.write(data, offset)
        os.fsync(self.fd)
        for offset, data in patches:
            self._forget(offset, len(data))
        for offset, data in patches:
            if read_at(self.fd, len(data), offset) != data:
                raise check_failed(f"the write at byte {offset:,} was not stored")

    def sync_from(self, offset: int) -> None:
        """Wait for the disk, and have later reads from ``offset`` on come from it."""
        os.fsync(self.fd)
        self._forget(offset, self.size - offset)

    def truncate(self, size: int) -> None:
        self.require_held()
        os.ftruncate(self.fd, size)
        os.fsync(self.fd)

    def _forget(self, offset: int, size: int) -> None:
        """Drop a range from this node's cache."""
        if size > 0 and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fd, offset, size, os.POSIX_FADV_DONTNEED)


_MAGIC = b"hetdex_cnn undo1"
# Aligned to its own size, the trailer never spans two pages, so a kill cannot tear it.
_TRAILER = struct.Struct("<16sQQQQII8x")
_ENTRY = struct.Struct("<QQ")


class _Trailer(NamedTuple):
    magic: bytes
    position: int
    original_size: int
    journal_start: int = 0
    journal_length: int = 0
    checksum: int = 0
    #: The journal guards rows that are written while the signature is whole.
    guards_rows: int = 0


def _read_trailer(fd: int) -> _Trailer | None:
    position = os.fstat(fd).st_size - _TRAILER.size
    if position < 0:
        return None
    trailer = _Trailer(*_TRAILER.unpack(read_at(fd, _TRAILER.size, position)))
    return trailer if (trailer.magic, trailer.position) == (_MAGIC, position) else None


def _read_state(fd: int) -> tuple[Superblock | None, _Trailer | None]:
    """Both ends of the file. They decide what is undone and cut off, so two readings must agree."""
    state = find_superblock(fd), _read_trailer(fd)
    if state != (find_superblock(fd), _read_trailer(fd)):
        raise check_failed("two reads of the file's ends differ")
    return state


def needs_recovery(fd: int) -> bool:
    """Whether a killed run left the file in a state that must not be read."""
    superblock, trailer = find_superblock(fd), _read_trailer(fd)
    return bool(superblock and superblock.broken) or bool(trailer and trailer.guards_rows)


def recover(file: CheckedFile) -> bool:
    """Undo what a killed run left unfinished, and say whether there was any. Safe to kill and to repeat."""
    superblock, trailer = _read_state(file.fd)
    if superblock is None or not (trailer or superblock.broken):
        return False
    if trailer is None:
        raise InputError("The file's undo journal was cut off after an interrupted write. Restore a backup.")
    if superblock.broken or trailer.guards_rows:
        file.store(_read_journal(file, trailer))
        file.store([(superblock.offset, SIGNATURE)])
        file.truncate(trailer.original_size)
    else:  # the change was either not begun, or wholly committed
        file.truncate(max(superblock.end, trailer.original_size))
    return True


def _read_journal(file: CheckedFile, trailer: _Trailer) -> list[Patch]:
    journal = file.read(trailer.journal_length, trailer.journal_start)
    if zlib.crc32(journal) != trailer.checksum:
        raise InputError("The file's undo journal is damaged, so nothing was undone. Restore a backup.")
    patches: list[Patch] = []
    at = 0
    while at < len(journal):
        offset, length = _ENTRY.unpack_from(journal, at)
        at += _ENTRY.size + length
        patches.append((offset, journal[at - length : at]))
    return patches


def _without_overlaps(file: CheckedFile, patches: Sequence[Patch], first: int) -> list[tuple[Patch, Patch]]:
    """The old and new bytes of each stretch that ``patches`` change, from ``first`` on. Later ones win."""
    stretches: list[list[int]] = []
    for start, stop in sorted((max(at, first), at + len(data)) for at, data in patches):
        if stretches and start <= stretches[-1][1]:
            stretches[-1][1] = max(stop, stretches[-1][1])
        elif start < stop:
            stretches.append([start, stop])
    changes: list[tuple[Patch, Patch]] = []
    for start, stop in stretches:
        old = file.read(stop - start, start)
        new = bytearray(old)
        overlay(memoryview(new), start, patches)
        if new != old:
            changes.append(((start, old), (start, new)))
    return changes


def overlay(view: memoryview, start: int, patches: Sequence[Patch]) -> None:
    """Lay ``patches`` over ``view``, which holds the file's bytes from ``start`` on."""
    for offset, data in patches:
        low, high = max(offset, start), min(offset + len(data), start + len(view))
        if low < high:
            view[low - start : high - start] = data[low - offset : high - offset]


class Transaction:
    """One change to a file. Leaving the ``with`` block undoes what is unfinished, and cuts off the journal.

    It undoes from memory, since a disk that has just failed a check is not to be asked.
    """

    def __init__(self, file: CheckedFile) -> None:
        self.file = file
        self.original_size = self._final_size = self._end = file.size
        self._trailer = _Trailer(_MAGIC, -1, self.original_size)
        #: The steps that would put back what an unfinished `commit` or `overwrite` has changed.
        self._undo: list[Sequence[Patch]] = []

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, *exception: object) -> None:
        for step in self._undo:
            self.file.store(step)
        if self._trailer.position >= 0:
            self.file.truncate(self._final_size)

    def append(self, offset: int, data: bytes | memoryview) -> None:
        """Write past the original end of the file."""
        self._end = max(self._end, offset + len(data))
        self._make_room(self._end)
        self.file.write(data, offset)

    def commit(self, patches: Sequence[Patch], end: int) -> None:
        """Apply ``patches`` to the original bytes, all or none; the file then ends at ``end``."""
        superblock, _ = _read_state(self.file.fd)
        if superblock is None:
            raise check_failed("the HDF5 signature is gone")
        changes = _without_overlaps(self.file, patches, superblock.offset + len(SIGNATURE))
        old = [before for before, _ in changes]
        broken, whole = [(superblock.offset, BROKEN_SIGNATURE)], [(superblock.offset, SIGNATURE)]
        self._end = max(self._end, end)
        self._record(old, guards_rows=False)
        self._undo = [broken, old, whole]
        for step in (broken, [after for _, after in changes], whole):
            self.file.store(step)
        # One statement, so that no signal comes between the two.
        self._undo, self._final_size = [], max(end, self.original_size)

    def overwrite(self, old: Sequence[Patch], new: Sequence[Patch], guarded: Sequence[Patch]) -> None:
        """Change bytes of rows from ``old`` to ``new``, while the file stays readable.

        A failed write puts all of ``old`` back. After a kill, recovery puts back only ``guarded``: the
        old values that the kill could have torn. Every other value is then wholly old or wholly new.
        """
        self._record(guarded, guards_rows=True)
        self._undo = [old]
        self.file.store(new)
        self._undo = []
        self._trailer = _Trailer(_MAGIC, self._trailer.position, self.original_size)
        self.file.store([(self._trailer.position, _TRAILER.pack(*self._trailer))])

    def _record(self, old: Sequence[Patch], *, guards_rows: bool) -> None:
        """Store the journal, and only then the trailer that points to it."""
        journal = b"".join(_ENTRY.pack(offset, len(data)) + data for offset, data in old)
        self._make_room(self._end + len(journal))
        self.file.store([(self._end, journal)])
        self._trailer = self._trailer._replace(
            journal_start=self._end,
            journal_length=len(journal),
            checksum=zlib.crc32(journal),
            guards_rows=guards_rows,
        )
        self.file.store([(self._trailer.position, _TRAILER.pack(*self._trailer))])

    def _make_room(self, end: int) -> None:
        """Move the trailer out to ``end``, before anything is written in front of it."""
        if end > self._trailer.position:
            self._trailer = self._trailer._replace(position=end + -end % _TRAILER.size)
            self.file.write(_TRAILER.pack(*self._trailer), self._trailer.position)
