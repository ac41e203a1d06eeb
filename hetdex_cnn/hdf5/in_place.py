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
BLOCK_BYTES = 16 << 20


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
    chunk_rows = table.dataset.chunks[0]
    for block in table.blocks(BLOCK_BYTES):
        rows = table.read(block)
        chunks = [
            (int(offsets[(block.start + part.start) // chunk_rows]), rows[part].data.cast("B"))
            for part in blocks(len(rows), chunk_rows)
        ]
        # The survey's own bytes are about to be written back. HDF5 has read them by row number; reading
        # them again by offset shows that both reads, and the offsets, are right.
        stored = [read_at(transaction.file.fd, len(data), offset) for offset, data in chunks]
        if any(before != data for before, (_, data) in zip(stored, chunks, strict=True)):
            raise check_failed(f"two reads of rows {block.start:,} to {block.stop - 1:,} differ")
        for name, column in values.items():
            table.column(rows, name)[:] = column[block]  # the chunks are views of these rows
        old: list[Patch] = []
        new: list[Patch] = []
        guarded: list[Patch] = []
        for before, (offset, data) in zip(stored, chunks, strict=True):
            if before != data:
                old.append((offset, before))
                new.append((offset, data))
                guarded += _split_by_pages(table, values, offset, before)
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
