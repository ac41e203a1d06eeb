"""Searching the B-tree in which HDF5 lists a table's chunks, one level at a time.

HDF5 would read the tree node by node, under a lock that stops every other thread. Here all the nodes
that one level needs are read together. See the HDF5 File Format Specification, sections III.A.1 (version
1 B-trees), IV.A.1 (object headers) and IV.A.2.i (the layout message). This is what PyTables writes;
whatever else we meet is declined, and HDF5 then lists the chunks itself.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator

import numpy as np

from hetdex_cnn.aliases import Array

_LAYOUT, _CONTINUATION = 0x08, 0x10
#: A layout message of version 3, for chunks with two dimensions: the table's and the row's own.
_CHUNKED_TABLE = bytes([3, 2, 2])
#: Limits on an object header, so that a damaged one is not followed for ever.
_LARGEST_BLOCK, _MOST_BLOCKS = 1 << 20, 1000
_MOST_ENTRIES = 64
_ENTRY = np.dtype([("size", "<u4"), ("filters", "<u4"), ("row", "<i8"), ("_", "<i8"), ("address", "<i8")])
NODE = np.dtype(
    [
        ("signature", "S5"),
        ("level", "u1"),
        ("used", "<u2"),
        ("siblings", "V16"),
        ("entries", _ENTRY, _MOST_ENTRIES),
    ]
)

#: Gives the file's bytes at an offset, of a size.
BytesAt = Callable[[int, int], bytes]


def _messages(bytes_at: BytesAt, address: int) -> Iterator[tuple[int, bytes]]:
    """The kind and body of each message of an object header, of version 1 or 2."""
    prefix = bytes_at(address, 40)
    if prefix.startswith(b"OHDR\x02"):
        flags = prefix[5]
        at = 6 + (16 if flags & 0x20 else 0) + (4 if flags & 0x10 else 0)  # past times, and storage limits
        width = 1 << (flags & 3)
        blocks = [(address + at + width, int.from_bytes(prefix[at : at + width], "little"))]
        heading = struct.Struct("<BH3x" if flags & 0x04 else "<BHx")
        frame = 4  # a further block has a signature before it, and a checksum after
    else:
        blocks = [(address + 16, int.from_bytes(prefix[8:12], "little"))] if prefix[0] == 1 else []
        heading = struct.Struct("<HH4x")
        frame = 0
    for start, size in itertools.islice(blocks, _MOST_BLOCKS):
        block, at = bytes_at(start, min(size, _LARGEST_BLOCK)), 0
        while at + heading.size <= len(block):
            kind, length = heading.unpack_from(block, at)
            at += heading.size + length
            body = block[at - length : at]
            if kind == _CONTINUATION and len(body) >= 16:
                further, further_size = struct.unpack_from("<qq", body)
                blocks.append((further + frame, further_size - 2 * frame))
            yield kind, body


def find_root(bytes_at: BytesAt, header: int) -> int | None:
    """The address of the tree of the table whose object header is at ``header``; None if it has none."""
    layout = next((body for kind, body in _messages(bytes_at, header) if kind == _LAYOUT), b"")
    if not layout.startswith(_CHUNKED_TABLE):
        return None
    (root,) = struct.unpack_from("<q", layout, len(_CHUNKED_TABLE))
    return root if root > 0 else None


def search(read_nodes: Callable[[Array], Array], root: int, rows: Array) -> Array | None:
    """The entries (``row``, ``address``, ``size``) of the leaves in which ``rows`` would be listed.

    ``read_nodes`` gives a `NODE` for each of some addresses. The result is None for an unknown tree.
    """
    addresses, above = np.array([root]), 256
    while True:
        nodes = read_nodes(addresses)
        level = int(nodes["level"][0])
        sound = (nodes["signature"] == b"TREE\x01") & (nodes["level"] == level)
        if level >= above or not np.all(sound & (nodes["used"] > 0) & (nodes["used"] <= _MOST_ENTRIES)):
            return None
        entries = nodes["entries"][np.arange(_MOST_ENTRIES) < nodes["used"][:, None]]
        if level == 0:
            return entries
        children = np.unique(np.searchsorted(entries["row"], rows, "right").clip(1) - 1)
        addresses, above = entries["address"][children], level
