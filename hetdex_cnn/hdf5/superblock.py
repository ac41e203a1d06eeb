"""The two facts of an HDF5 superblock that we read ourselves: where it is, and where the file ends.

See the HDF5 File Format Specification, section II.A.
"""

from __future__ import annotations

import os
from dataclasses import dataclass

from hetdex_cnn.util.files import read_into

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
