"""Rows by key, in tables of up to hundreds of millions of rows."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import expand, match, run_starts, take
from hetdex_cnn.hdf5.ranges import RangeFile, Ranges

#: A stretch of the index this short is read, not searched. Longer ones are read if they are in demand.
_LEAF, _LONGEST_READ, _ENTRIES_PER_KEY = 8192, 1 << 20, 512


class SortedIndex:
    """One of PyTables' completely sorted indexes: a column's values in order, and the row of each.

    Each of the two lists is stored as an array of equal slices, and a "last row" with the rest.
    """

    def __init__(self, group: h5py.Group) -> None:
        self._group = group
        self._in_slices = group["sorted"].size
        self.size = self._in_slices + int(group["indicesLR"].attrs["nelements"])
        self._array = functools.cache(group.__getitem__)

    def is_current(self, nrows: int) -> bool:
        """Whether it lists every row as the table now is, in a form that h5py can read."""
        attributes, settings = self._group.attrs, self._array("sorted").id.get_create_plist()
        filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
        return (
            self.size == nrows
            and not attributes.get("DIRTY")
            and self._array("indices").dtype.itemsize == 8
            and all(map(h5py.h5z.filter_avail, filters))
            and self._is_completely_sorted()
        )

    def _is_completely_sorted(self) -> bool:
        """Each slice is sorted, so the whole is if none reaches into the next. PyTables asks the same."""
        ends = self._array("ranges")[:].ravel()
        if self._in_slices < self.size:
            ends = np.append(ends, self.read("sorted", self._in_slices, self._in_slices + 1))
        return bool(np.all(ends[1:] >= ends[:-1]))

    def read(self, which: str, start: int, stop: int) -> Array:
        """A stretch of the list ``"sorted"`` or ``"indices"``."""
        slices, pieces = self._array(which), []
        while start < min(stop, self._in_slices):
            number, first = divmod(start, slices.shape[1])
            pieces.append(slices[number, first : first + stop - start])
            start += len(pieces[-1])
        if start < stop:
            pieces.append(self._array(f"{which}LR")[start - self._in_slices : stop - self._in_slices])
        return np.concatenate(pieces)


class RowFinder:
    """Finds every row that holds a key, whatever the order of the rows.

    With a completely sorted index this is a binary search of the index, and the table is not read.
    Without one, the table is scanned once and remembered as runs of equal keys.
    """

    def __init__(self, file: RangeFile, where: str, table: Ranges, column: str) -> None:
        self._file, self._table, self._column = file, table, column
        self.nrows = table.nrows
        folder, _, name = where.rpartition("/")
        place = f"{folder}/_i_{name}/{column}"
        with file.reading():
            self._index: Any = SortedIndex(file.h5[place]) if place in file else None
            self.is_indexed = self._index is not None and self._index.is_current(table.nrows)
        #: Whether the table has an index that cannot be used.
        self.is_stale = self._index is not None and not self.is_indexed and table.nrows > 0
        self._key_at = functools.lru_cache(maxsize=4096)(lambda i: self._index.read("sorted", i, i + 1)[0])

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
        if not self.is_indexed:
            run_keys, starts, counts = self._runs
            which, runs = _pairs(keys, run_keys)
            return np.repeat(which, counts[runs]), expand(starts[runs], counts[runs])
        with self._file.reading():
            pairs = list(self._search(keys, 0, len(keys), 0, int(self._table.nrows)))
        which, rows = np.concatenate([np.empty((2, 0), np.int64), *pairs], axis=1)
        if np.any((which[1:] == which[:-1]) & (rows[1:] < rows[:-1])):
            rows = rows[np.lexsort((rows, which))]
        return which, rows

    def _search(self, keys: Array, first: int, last: int, low: int, high: int) -> Iterator[Array]:
        if first == last or low == high:
            return
        if high - low <= min(_LONGEST_READ, max(_LEAF, _ENTRIES_PER_KEY * (last - first))):
            which, at = _pairs(keys[first:last], self._index.read("sorted", low, high))
            if len(at):
                rows = self._index.read("indices", low + int(at[0]), low + int(at[-1]) + 1)
                yield np.stack([which + first, rows[at - at[0]].astype(np.int64)])
            return
        middle = (low + high) // 2
        key = self._key_at(middle)  # equal keys may lie on both sides of it
        yield from self._search(keys, first, min(last, int(keys.searchsorted(key, "right"))), low, middle)
        yield from self._search(keys, max(first, int(keys.searchsorted(key, "left"))), last, middle, high)

    @functools.cached_property
    def _runs(self) -> Array:
        """The key, first row and length of each run of equal keys, by rising key."""
        pieces = [np.empty((3, 0), np.int64)]
        for block, columns in self._table.scan(self._column):
            keys = columns[self._column].astype(np.int64)
            starts = run_starts(keys)
            pieces.append(np.stack([keys[starts], starts + block.start, np.diff(starts, append=len(keys))]))
        runs = np.concatenate(pieces, axis=1)
        return np.ascontiguousarray(runs[:, np.argsort(runs[0], kind="stable")])


def _pairs(keys: Array, ranked: Array) -> tuple[Array, Array]:
    """Each pair of a key's index and an index of ``ranked`` that holds it."""
    starts = np.searchsorted(ranked, keys, "left")
    counts = np.searchsorted(ranked, keys, "right") - starts
    return np.repeat(np.arange(len(keys)), counts), expand(starts, counts)
