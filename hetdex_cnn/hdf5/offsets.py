"""Where each row of a table lies in its file, from HDF5's own tree of chunks.

HDF5 would read the tree node by node, under a lock that stops every other thread. Here all the nodes
that one level needs are read together. See the HDF5 File Format Specification, sections III.A.1 (version
1 B-trees), IV.A.1 (object headers) and IV.A.2.i (the layout message). This is what PyTables writes;
whatever else we meet is declined, and HDF5 then lists the chunks itself.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator

import h5py
import numpy as np

from hetdex_cnn.core.aliases import Array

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


#: Given some rows, it lists at least their chunks, as `search` does; or it declines with None.
ChunkSearch = Callable[[Array], Array | None]
_LISTED = np.dtype([("row", "i8"), ("address", "i8"), ("size", "i8")])


@functools.lru_cache(maxsize=64)
def _row_type(encoded: bytes) -> np.dtype | None:
    """An encoded HDF5 type as NumPy's, byte for byte; None if there is none. Every shot has the same."""
    stored = h5py.h5t.decode(encoded)
    try:
        dtype = stored.dtype
    except (TypeError, ValueError):
        return None
    if dtype.names is None or dtype.hasobject or dtype.itemsize != stored.get_size():
        return None
    members = [stored.get_member_type(i) for i in range(len(dtype.names))]
    if any(member.get_size() != dtype[i].itemsize for i, member in enumerate(members)):
        return None
    # PyTables stores a bool as a field of eight bits, which h5py takes for a number.
    is_bool = [member.get_class() == h5py.h5t.BITFIELD and member.get_size() == 1 for member in members]
    if not any(is_bool):
        return dtype
    formats = [np.dtype(bool) if flag else dtype[i] for i, flag in enumerate(is_bool)]
    offsets = [stored.get_member_offset(i) for i in range(len(members))]
    return np.dtype(
        {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
    )


class RowOffsets:
    """The file offset of each row of a table that is stored as it lies in memory."""

    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype, search: ChunkSearch | None) -> None:
        self.dtype = dtype
        self._id, self._search = dataset.id, search
        self.is_chunked = dataset.chunks is not None
        self.chunk_rows = dataset.chunks[0] if self.is_chunked else max(1, len(dataset))
        self._chunks = np.full(-(-len(dataset) // self.chunk_rows), -1, np.int64)
        if not self.is_chunked:
            self._chunks[:] = self._id.get_offset() or -1
        self._all_listed = not self.is_chunked

    @classmethod
    def of(cls, dataset: h5py.Dataset, search: ChunkSearch | None = None) -> RowOffsets | None:
        """None for a table whose bytes in the file may not be its rows."""
        settings, dtype = dataset.id.get_create_plist(), _row_type(dataset.id.get_type().encode())
        is_plain = (
            settings.get_layout() in (h5py.h5d.CHUNKED, h5py.h5d.CONTIGUOUS)
            and settings.get_nfilters() == settings.get_external_count() == 0
            # Releases of HDF5 disagree on whether chunk offsets count the user block.
            and dataset.file.userblock_size == 0
            and dataset.ndim == 1
        )
        return cls(dataset, dtype, search) if is_plain and dtype is not None else None

    def __call__(self, rows: Array) -> Array | None:
        """The offsets, or None if one of the rows lies in a chunk that was never written."""
        chunk, within = np.divmod(rows, self.chunk_rows)
        starts = self._chunks[chunk]
        if not self._all_listed and (starts < 0).any():
            self._look_up(np.unique(chunk[starts < 0]) * self.chunk_rows)
            starts = self._chunks[chunk]
        return None if (starts < 0).any() else starts + within * self.dtype.itemsize

    def _look_up(self, first_rows: Array) -> None:
        listed = self._search(first_rows) if self._search else None
        if listed is None:
            listed = self._ask_hdf5(first_rows)
        chunk = listed["row"] // self.chunk_rows
        is_whole = listed["size"] == self.chunk_rows * self.dtype.itemsize
        is_whole &= (chunk >= 0) & (chunk < len(self._chunks))
        self._chunks[chunk[is_whole]] = listed["address"][is_whole]

    def _ask_hdf5(self, first_rows: Array) -> Array:
        numbers: list[int] = []  # keeping each record instead would set off the garbage collector

        def note(chunk: h5py.h5d.StoreInfo) -> None:
            if chunk.size:
                numbers.extend((chunk.chunk_offset[0], chunk.byte_offset, chunk.size))

        if hasattr(self._id, "chunk_iter"):
            self._id.chunk_iter(note)
            self._all_listed = True
        else:  # h5py on HDF5 before 1.10.10, or on 1.12.0 to 1.12.2
            for row in first_rows.tolist():
                note(self._id.get_chunk_info_by_coord((row,)))
        return np.array(numbers, np.int64).view(_LISTED)
