"""An undo journal in the file's own tail, which makes changes to an HDF5 file all or nothing.

While a change is under way the file's last 64 bytes are a trailer. It gives the size that the file
had and, once there is one, the place of the journal: the old contents of the bytes about to change.
HDF5 ignores whatever lies past its own end, so the file stays readable until `Transaction.commit`
breaks the signature. Because the journal is part of the file, it moves with it and can never be
applied to another file of the same name.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.superblock import BROKEN_SIGNATURE, SIGNATURE, find_superblock

_MAGIC = b"hetdex_cnn undo1"
# Aligned to its own size, the trailer never spans two pages, so a kill cannot tear it.
_TRAILER = struct.Struct("<16sQQQQII8x")
_ENTRY = struct.Struct("<QQ")

Patch = tuple[int, bytes]


class _Trailer(NamedTuple):
    magic: bytes
    position: int
    original_size: int
    journal_start: int = 0
    journal_length: int = 0
    checksum: int = 0
    #: The journal guards rows that are written while the signature is whole.
    guards_rows: int = 0


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    """`os.pwrite`, repeated until all is written or the system says why it cannot be."""
    view = memoryview(data)
    while len(view):
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


def _read_trailer(fd: int) -> _Trailer | None:
    position = os.fstat(fd).st_size - _TRAILER.size
    if position < 0:
        return None
    trailer = _Trailer(*_TRAILER.unpack(os.pread(fd, _TRAILER.size, position)))
    return trailer if (trailer.magic, trailer.position) == (_MAGIC, position) else None


def needs_recovery(fd: int) -> bool:
    """Whether a killed run left the file in a state that must not be read."""
    superblock, trailer = find_superblock(fd), _read_trailer(fd)
    return bool(superblock and superblock.broken) or bool(trailer and trailer.guards_rows)


def recover(fd: int) -> bool:
    """Undo an unfinished change and cut off its leavings. Safe to kill and to repeat.

    Returns whether there was anything to do. The caller holds the exclusive lock.
    """
    trailer, superblock = _read_trailer(fd), find_superblock(fd)
    if superblock is None or not (trailer or superblock.broken):
        return False
    if trailer is None:
        raise InputError("The file's undo journal was cut off after an interrupted write. Restore a backup.")
    end = superblock.end
    if superblock.broken or trailer.guards_rows:
        _apply(fd, _read_journal(fd, trailer))
        _sign(fd, superblock.offset, SIGNATURE)
        end = 0
    os.ftruncate(fd, max(end, trailer.original_size))
    os.fsync(fd)
    return True


def _read_journal(fd: int, trailer: _Trailer) -> list[Patch]:
    journal = os.pread(fd, trailer.journal_length, trailer.journal_start)
    if zlib.crc32(journal) != trailer.checksum:
        raise InputError("The file's undo journal is damaged, so nothing was undone. Restore a backup.")
    patches, at = [], 0
    while at < len(journal):
        offset, length = _ENTRY.unpack_from(journal, at)
        at += _ENTRY.size + length
        patches.append((offset, journal[at - length : at]))
    return patches


def _apply(fd: int, patches: Iterable[Patch]) -> None:
    for offset, data in patches:
        write_at(fd, data, offset)
    os.fsync(fd)


def _sign(fd: int, offset: int, signature: bytes) -> None:
    _apply(fd, [(offset, signature)])


class Transaction:
    """One change to an exclusively locked file. Leaving the ``with`` block undoes what is unfinished."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.original_size = self._end = os.fstat(fd).st_size
        self._trailer = _Trailer(_MAGIC, -1, self.original_size)

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, *exception: object) -> None:
        # Before any journal the old bytes are untouched, even if the trailer itself was cut short.
        if not recover(self.fd) and os.fstat(self.fd).st_size != self.original_size:
            os.ftruncate(self.fd, self.original_size)

    def append(self, offset: int, data: bytes | memoryview) -> None:
        """Write past the original end of the file."""
        self._end = max(self._end, offset + len(data))
        self._make_room(self._end)
        write_at(self.fd, data, offset)

    def commit(self, patches: list[Patch], end: int) -> None:
        """Apply ``patches`` to the original bytes, all or none; the file then ends at ``end``."""
        superblock = find_superblock(self.fd)
        assert superblock is not None
        first = superblock.offset + len(SIGNATURE)
        patches = [(max(at, first), data[max(0, first - at) :]) for at, data in patches]
        self._end = max(self._end, end)
        self._record([(at, os.pread(self.fd, len(data), at)) for at, data in patches], guards_rows=False)
        os.fsync(self.fd)
        _sign(self.fd, superblock.offset, BROKEN_SIGNATURE)
        _apply(self.fd, patches)
        _sign(self.fd, superblock.offset, SIGNATURE)

    def overwrite(self, patches: list[Patch], guarded: list[Patch]) -> None:
        """Write ``patches`` with the signature whole; after a kill, recovery puts ``guarded`` back."""
        self._record(guarded, guards_rows=True)
        for offset, data in patches:
            write_at(self.fd, data, offset)
        self._set_trailer(_Trailer(_MAGIC, self._trailer.position, self.original_size))

    def _record(self, old: list[Patch], *, guards_rows: bool) -> None:
        journal = b"".join(_ENTRY.pack(offset, len(data)) + data for offset, data in old)
        self._make_room(self._end + len(journal))
        write_at(self.fd, journal, self._end)
        place = (self._trailer.position, self.original_size, self._end, len(journal))
        self._set_trailer(_Trailer(_MAGIC, *place, zlib.crc32(journal), guards_rows))

    def _make_room(self, end: int) -> None:
        if end > self._trailer.position:
            self._set_trailer(self._trailer._replace(position=end + -end % _TRAILER.size))

    def _set_trailer(self, trailer: _Trailer) -> None:
        write_at(self.fd, _TRAILER.pack(*trailer), trailer.position)
        self._trailer = trailer
