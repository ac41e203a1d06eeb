"""Write new values into columns where they lie, so that the file does not grow."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.hdf5.checked_file import Patch, check_failed
from hetdex_cnn.hdf5.journal import Transaction
from hetdex_cnn.hdf5.offsets import RowOffsets
from hetdex_cnn.hdf5.raw import RawTable
from hetdex_cnn.util.arrays import blocks
from hetdex_cnn.util.files import read_at

#: So many bytes of rows are written, synced and read back at a time.
BLOCK_BYTES = 32 << 20


def chunk_offsets(table: RawTable) -> Array | None:
    """Where in the file each chunk begins; None if the table cannot be updated in place."""
    offsets = RowOffsets.of(table.dataset)
    return offsets(np.arange(0, table.nrows, table.dataset.chunks[0])) if offsets else None


def overwrite_columns(
    transaction: Transaction, table: RawTable, offsets: Array, values: Mapping[str, Array]
) -> None:
    """Set whole columns of ``table``, whose chunks begin at ``offsets``. Unchanged chunks are not written.

    Whenever the run is stopped, each row is wholly old or wholly new. A block that does not read back as
    it was written is put back.
    """
    chunks = list(zip(blocks(table.nrows, table.dataset.chunks[0]), offsets.tolist(), strict=True))
    chunk_bytes = table.dataset.chunks[0] * table.row_bytes
    for group in blocks(len(chunks), max(1, BLOCK_BYTES // chunk_bytes)):
        old: list[Patch] = []
        new: list[Patch] = []
        guarded: list[Patch] = []
        for rows, offset in chunks[group]:
            stored = read_at(transaction.file.fd, (rows.stop - rows.start) * table.row_bytes, offset)
            # The survey's own bytes are about to be written back. A second read, by HDF5 and by row number,
            # shows that they were read rightly and from the right place.
            updated = table.read(rows)
            if stored != updated.data.cast("B"):
                raise check_failed(f"two reads of rows {rows.start:,} to {rows.stop - 1:,} differ")
            for name, column in values.items():
                table.column(updated, name)[:] = column[rows]
            if stored != updated.data.cast("B"):
                old.append((offset, stored))
                new.append((offset, updated.data.cast("B")))
                guarded += _split_by_pages(table, values, offset, stored)
        if new:
            transaction.overwrite(old, new, guarded)


def _split_by_pages(
    table: RawTable, values: Mapping[str, Array], offset: int, stored: bytearray
) -> Iterator[Patch]:
    """The old values of the rows whose new ones span two pages, between which a kill can come."""
    members = [table.members[name] for name in values]
    first = min(member.offset for member in members)
    length = max(member.offset + member.size for member in members) - first
    starts = np.arange(first, len(stored), table.row_bytes)
    is_split = (offset + starts) % mmap.PAGESIZE + length > mmap.PAGESIZE
    for start in starts[is_split].tolist():
        yield offset + start, stored[start : start + length]
