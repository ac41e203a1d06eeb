"""Searching the B-tree in which HDF5 lists a table's chunks, one level at a time.

HDF5 would read the tree node by node, under a lock that stops every other thread. Here all the nodes
that one level needs are read together. See the HDF5 File Format Specification, sections III.A.1 (version
1 B-trees), IV.A.1 (object headers) and IV.A.2.i (the layout message). This is what PyTables writes;
whatever else we meet is declined, and HDF5 then lists the chunks itself.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator

import numpy as np

from hetdex_cnn.aliases import Array

_LAYOUT, _CONTINUATION = 0x08, 0x10
#: A layout message of version 3, for chunks of one dimension and the row's own.
_CHUNKED_TABLE = bytes([3, 2, 2])
_LARGEST_HEADER = 1 << 20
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
    """The kind and body of each message of an object header of version 1."""
    version, count, size = struct.unpack("<BxH4xI", bytes_at(address, 12))
    blocks = [(address + 16, size)] if version == 1 else []
    for start, size in blocks:
        block, at = bytes_at(start, min(size, _LARGEST_HEADER)), 0
        while at + 8 <= len(block) and count:
            kind, length = struct.unpack_from("<HH", block, at)
            body = block[at + 8 : at + 8 + length]
            if kind == _CONTINUATION:
                blocks.append(struct.unpack_from("<QQ", body))
            yield kind, body
            at += 8 + length
            count -= 1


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
