"""Shot files: where a fibre's line falls on the detector, and the pixels around it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, match, take
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.hdf5.ranges import RangeFile, Ranges, at_every_byte
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER

_TRACES_PER_READ = 512
_FIBER_KEY = ("multiframe", "expnum", "fibidx")
#: Rows of a detection file's ``/Fibers``: a structured array, or a dict of its columns.
Fibers: TypeAlias = Any


@dataclass
class Spots:
    """For each fibre: its row of ``/Data/Fibers``, its image, and the pixel at which its line falls."""

    fiber: Array
    image: Array
    row: Array
    column: Array
    is_found: Array


def _keys(multiframe: Array, *numbers: Array) -> Array:
    """One sortable string for each combination."""
    packed = np.zeros(len(multiframe), [("name", "S24"), ("numbers", ">i4", (len(numbers),))])
    packed["name"] = multiframe
    packed["numbers"] = np.stack(numbers, axis=1)
    return packed.view(f"S{packed.itemsize}")


def _count_below(values: Array, at: Array, step: int, n: int, limit: Array) -> Array:
    """In each rising array of ``n`` values that begins at ``values[at]``, how many are <= ``limit``."""
    count = np.zeros(len(at), np.int64)
    for bit in reversed(range(n.bit_length())):
        probe = np.minimum(count + (1 << bit), n)
        count = np.where(values[at + (probe - 1) * step] <= limit, probe, count)
    return count


class ShotFile(RangeFile):
    """One shot's ``/Data`` tables."""

    #: A cutout's bytes are mostly pixels, so what lies between its fibres' traces adds only two thirds.
    most_merged: float = np.inf

    def _open_tables(self) -> None:
        self._index = self.table("/Data/FiberIndex", [*_FIBER_KEY, "fiber_id"])
        self.fiber_table = self.table("/Data/Fibers", ["trace", "wavelength"])
        self.image_table = self.table("/Data/Images", ["multiframe", "expnum", "clean_image"])
        self.shape = self.image_table.dtype["clean_image"].shape
        if len(self.shape) != 2:
            raise InputError(f"{self.path}: clean_image has shape {self.shape}, not that of an image.")
        self._block_keys = np.zeros(-(-self._index.nrows // FIBERS_PER_AMPLIFIER), "S28")
        self._image_names = self._read_image_names()

    def locate(self, fibers: Fibers) -> Spots:
        """Find rows of a detection file's ``/Fibers`` in this shot, as hetdex_api's ``get_image_xy`` does."""
        amplifier = _keys(fibers["multiframe"], fibers["expnum"])
        block = match(amplifier, self._blocks(fibers["multiframe"]))
        fiber, image = self._find_fibers(fibers, block), self._find_images(amplifier, block)
        is_found = (fiber >= 0) & (fiber < self.fiber_table.nrows) & (image >= 0)
        row, column = np.zeros(len(fiber)), np.zeros(len(fiber))
        wanted = np.flatnonzero(is_found)
        wanted = wanted[np.argsort(fiber[wanted])]
        self.fiber_table.expect(fiber[wanted])
        for part in blocks(len(wanted), _TRACES_PER_READ):
            some = wanted[part]
            row[some], column[some] = self._pixel(fiber[some], fibers["wavein"][some].astype(float))
        is_found &= np.isfinite(row) & np.isfinite(column)
        y, x = (np.where(is_found, np.clip(at, -1e6, 1e6), 0).astype(np.int64) for at in (row, column))
        self.image_table.expect(image[is_found])
        return Spots(fiber, image, y, x, is_found)

    # The survey's writer adds an image and its 112 fibres together. That order is used as a guess,
    # each guess is checked against the row itself, and a wrong one costs a search of the whole table.

    def _blocks(self, multiframe: Array) -> Array:
        """The amplifier and exposure of each block of fibres; blank for one that no call has needed."""
        unread = self._block_keys == b""
        if self._image_names is not None:
            unread &= np.isin(self._image_names, multiframe)
        if unread.any():
            first = self._index.read(np.flatnonzero(unread) * FIBERS_PER_AMPLIFIER, "multiframe", "expnum")
            self._block_keys[unread] = _keys(*first.values())
        return self._block_keys

    def _read_image_names(self) -> Array | None:
        """Each image's ``multiframe``, from PyTables' index, whose last row holds so short a table."""
        n = len(self._block_keys)
        try:
            index = self.h5["/Data/_i_Images/multiframe"]
            names, rows = index["sortedLR"][:n], index["indicesLR"][:n]
        except (KeyError, OSError):
            return None
        return names[np.argsort(rows)] if np.array_equal(np.sort(rows), np.arange(n)) else None

    @functools.cached_property
    def _all_fibers(self) -> Array:
        return _keys(*self._index.read(np.arange(self._index.nrows), *_FIBER_KEY).values())

    @functools.cached_property
    def _all_images(self) -> Array:
        return self._image_keys(np.arange(self.image_table.nrows))

    def _image_keys(self, rows: Array) -> Array:
        # The two columns lie megabytes apart. Small blocks let a compressed row be decoded just once.
        if len(rows) > 8 and not self.image_table.is_raw:
            return np.concatenate([self._image_keys(rows[part]) for part in blocks(len(rows), 8)])
        return _keys(*(self.image_table.read(rows, name)[name] for name in ("multiframe", "expnum")))

    def _find_fibers(self, fibers: Fibers, block: Array) -> Array:
        fibidx = fibers["fibnum"].astype(np.int64) - 1
        wanted = _keys(fibers["multiframe"], fibers["expnum"], fibidx)
        rows = _within(np.where(block >= 0, block * FIBERS_PER_AMPLIFIER + fibidx, -1), self._index)
        keys, ids = self._index_rows(rows)
        wrong = keys != wanted
        if wrong.any():
            rows[wrong] = match(wanted[wrong], self._all_fibers)
            ids[wrong] = self._index_rows(rows[wrong])[1]
        # Another shot has the same amplifiers, and would give a plausible cutout of the wrong sky.
        return np.where(ids == fibers["fiber_id"], rows, -1)

    def _index_rows(self, rows: Array) -> tuple[Array, Array]:
        distinct = np.unique(rows[rows >= 0])
        read, at = self._index.read(distinct, *_FIBER_KEY, "fiber_id"), match(rows, distinct)
        return take(_keys(*(read[name] for name in _FIBER_KEY)), at, b""), take(read["fiber_id"], at, b"")

    def _find_images(self, amplifier: Array, block: Array) -> Array:
        rows = _within(block, self.image_table)
        distinct = np.unique(rows[rows >= 0])
        wrong = take(self._image_keys(distinct), match(rows, distinct), b"") != amplifier
        if wrong.any():
            rows[wrong] = match(amplifier[wrong], self._all_images)
        return rows

    def _pixel(self, fiber: Array, wave: Array) -> tuple[Array, Array]:
        table = self.fiber_table
        start, length = table.span(["trace", "wavelength"])
        buffer, at = table.fetch(fiber, start, length)
        kind, (n,) = table.dtype["wavelength"].base, table.dtype["wavelength"].shape
        waves, first = at_every_byte(buffer, kind), at + table.offset("wavelength") - start
        count = _count_below(waves, first, kind.itemsize, n, wave)
        left = np.clip(count - 1, 0, n - 2)
        low, high = (waves[first + (left + i) * kind.itemsize].astype(float) for i in (0, 1))
        with np.errstate(all="ignore"):
            between = 1 / (high - low) * (wave - low) + left  # np.interp's own order of operations
        column = np.rint(np.where(count == 0, 0, np.where(count == n, n - 1, between)))
        column[~np.isfinite(wave + low + high)] = np.nan
        kind = table.dtype["trace"].base
        at = at + table.offset("trace") - start + np.nan_to_num(column).astype(np.int64) * kind.itemsize
        return np.rint(at_every_byte(buffer, kind)[at]), column

    def overhangs(self, spots: Spots, height: int, width: int) -> Array:
        """Which fibres' windows reach past the detector."""
        return self._overhang(spots.row - height // 2, spots.column - width // 2, height, width)

    def _overhang(self, top: Array, left: Array, height: int, width: int) -> Array:
        return (top < 0) | (left < 0) | (top + height > self.shape[0]) | (left + width > self.shape[1])

    def windows(self, image: Array, row: Array, column: Array, height: int, width: int) -> Array:
        """``clean_image`` about each pixel, as (n, height, width) float32, with zeros off the detector."""
        kind, (n_rows, n_columns) = self.image_table.dtype["clean_image"].base, self.shape
        top, left = np.clip(row - height // 2, -height, n_rows), column - width // 2
        # Each window is cut from one run of pixels, from its first corner to its last.
        corner, run = top * n_columns + left, (height - 1) * n_columns + width
        first = np.clip(corner, 0, n_rows * n_columns - 1)
        last = np.clip(corner + run, first + 1, n_rows * n_columns)
        size, start = kind.itemsize, self.image_table.offset("clean_image")
        margin = (run + 2 * (n_columns + width)) * size
        buffer, at = self.image_table.fetch(image, start + first * size, (last - first) * size, margin)
        lines = at_every_byte(buffer, np.dtype((np.void, width * size)))
        picked = lines[(at + (corner - first) * size)[:, None] + np.arange(height) * (n_columns * size)]
        pixels = picked.view(kind).reshape(len(image), height, width)
        off = np.flatnonzero(self._overhang(top, left, height, width))
        if len(off):
            rows, columns = top[off, None] + np.arange(height), left[off, None] + np.arange(width)
            on = ((rows >= 0) & (rows < n_rows))[:, :, None] & ((columns >= 0) & (columns < n_columns))[
                :, None
            ]
            pixels[off] = np.where(on, pixels[off], 0)
        return pixels.astype(np.float32, copy=False)

    def wavelengths(self, fiber: Array, wave: Array, width: int) -> Array:
        """``im_wave``: ``width`` wavelengths about the first at or above ``wave``; zeros off the detector."""
        grid = self.fiber_table.read(fiber, "wavelength")["wavelength"]
        above = grid >= wave[:, None]
        columns = above.argmax(axis=1)[:, None] - width // 2 + np.arange(width)
        on = (columns >= 0) & (columns < grid.shape[1]) & above.any(axis=1, keepdims=True)
        return np.where(on, np.take_along_axis(grid, np.where(on, columns, 0), axis=1), 0)


def _within(rows: Array, table: Ranges) -> Array:
    return np.where((rows >= 0) & (rows < table.nrows), rows, -1)
