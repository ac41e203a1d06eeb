"""Rows by key, in tables of up to hundreds of millions of rows."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.hdf5.files import reading, scan
from hetdex_cnn.util.arrays import expand, match, run_starts, take

#: A stretch of the index this short is read, not searched. Longer ones are read if they are in demand.
_LEAF, _LONGEST_READ, _ENTRIES_PER_KEY = 8192, 1 << 20, 512


class RowFinder:
    """Finds every row that holds a key, whatever the order of the rows.

    With a completely sorted index this is a binary search of the index, and the table is not read.
    Without one, the table is scanned once and remembered as runs of equal keys.
    """

    def __init__(self, table: Any, column: str) -> None:
        self._table, self._column = table, column
        index = table.colinstances[column].index
        current = index is not None and not index.dirty and index.nelements == table.nrows
        self._index: Any = index if current and index.is_csi else None
        self._key_at = functools.lru_cache(maxsize=4096)(lambda i: self._index.read_sorted(i, i + 1)[0])

    @property
    def is_indexed(self) -> bool:
        return self._index is not None

    def first(self, wanted: Array) -> Array:
        """The first row that holds each of ``wanted``, or -1."""
        keys = np.unique(wanted)
        which, rows = self.find(keys)
        first = run_starts(which)
        return take(rows[first], match(wanted, keys[which[first]]), -1)

    def find(self, keys: Array) -> tuple[Array, Array]:
        """For distinct, rising ``keys``: the index of a key and a row that holds it, for every such pair.

        The pairs are sorted by key, then by row.
        """
        if self._index is None:
            run_keys, starts, counts = self._runs
            which, runs = _pairs(keys, run_keys)
            return np.repeat(which, counts[runs]), expand(starts[runs], counts[runs])
        with reading(self._table._v_file.filename):
            found = list(self._search(keys, 0, len(keys), 0, int(self._table.nrows)))
        which, rows = np.concatenate([np.empty((2, 0), np.int64), *found], axis=1)
        if np.any((which[1:] == which[:-1]) & (rows[1:] < rows[:-1])):
            rows = rows[np.lexsort((rows, which))]
        return which, rows

    def _search(self, keys: Array, first: int, last: int, low: int, high: int) -> Iterator[Array]:
        if first == last or low == high:
            return
        if high - low <= min(_LONGEST_READ, max(_LEAF, _ENTRIES_PER_KEY * (last - first))):
            which, at = _pairs(keys[first:last], self._index.read_sorted(low, high))
            if len(at):
                rows = self._index.read_indices(low + int(at[0]), low + int(at[-1]) + 1)
                yield np.stack([which + first, rows[at - at[0]].astype(np.int64)])
            return
        middle = (low + high) // 2
        key = self._key_at(middle)  # equal keys may lie on both sides of it
        yield from self._search(keys, first, min(last, int(keys.searchsorted(key, "right"))), low, middle)
        yield from self._search(keys, max(first, int(keys.searchsorted(key, "left"))), last, middle, high)

    @functools.cached_property
    def _runs(self) -> Array:
        found = [np.empty((3, 0), np.int64)]
        for block, rows in scan(self._table):
            keys = rows[self._column].astype(np.int64)
            starts = run_starts(keys)
            found.append(np.stack([keys[starts], starts + block.start, np.diff(starts, append=len(keys))]))
        runs = np.concatenate(found, axis=1)
        return np.ascontiguousarray(runs[:, np.argsort(runs[0], kind="stable")])


def _pairs(keys: Array, ranked: Array) -> tuple[Array, Array]:
    """Each pair of a key's index and an index of ``ranked`` that holds it."""
    starts = np.searchsorted(ranked, keys, "left")
    counts = np.searchsorted(ranked, keys, "right") - starts
    return np.repeat(np.arange(len(keys)), counts), expand(starts, counts)
