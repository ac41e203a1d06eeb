"""The stretch of each 1D spectrum around its line, read without the rest of the 50 kB row."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.lookup import RowFinder
from hetdex_cnn.hdf5.ranges import RangeFile, at_every_byte
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.util.arrays import blocks, match

#: Bins of 2 Å: 50 Å on each side of the line.
BINS = 50
#: Each table of spectra, and its column. Their units differ, so one map never mixes them.
TABLES = {"Spectra": "spec1d", "Spec1D": "spec1D"}
_ROWS_AT_ONCE = 8192


class Spectra:
    """``/Spectra`` of a detection file, or ``/Spec1D`` of stored cutouts."""

    def __init__(self, file: RangeFile) -> None:
        kind = next((name for name in TABLES if name in file.h5), None)
        if kind is None:
            raise InputError(f"{file.path} has no /Spectra or /Spec1D table.")
        self.kind, self._file, self._column = kind, file, TABLES[kind]
        self._table = file.table(f"/{kind}", ["detectid", self._column])
        if self._table.dtype[self._column].shape != SPECTRUM_WAVE.shape:
            raise InputError(f"{file.path}: {self._column} is not on the survey's grid of 1,036 bins.")

    def _ids(self, rows: Array) -> Array:
        return self._table.read(rows, "detectid")["detectid"].astype(np.int64)

    def rows_of(self, detectid: Array, guess: Array) -> Array:
        """Each id's row, or -1. ``guess`` is tried first: the survey keeps the order of ``/Detections``."""
        rows = np.where(guess < self._table.nrows, guess, -1)
        wrong = rows < 0
        wrong[~wrong] = self._ids(rows[~wrong]) != detectid[~wrong]
        if wrong.any():
            finder = RowFinder(self._file.library_table(f"/{self.kind}"), "detectid")
            everything = np.arange(self._table.nrows)
            ids = detectid[wrong]
            rows[wrong] = finder.first(ids) if finder.is_indexed else match(ids, self._ids(everything))
        return rows

    def around(self, rows: Array, wave: Array, done: Callable[[int], None]) -> Array:
        """(n, 50) float32, with the bin nearest ``wave`` at index 25.

        Bins past an end of the spectrum are zero, so that the line stays at the centre. A row of -1, or a
        line off the grid, gives NaN.
        """
        kind, size = self._table.dtype[self._column].base, len(SPECTRUM_WAVE)
        with np.errstate(invalid="ignore"):
            middle = np.rint((wave - SPECTRUM_WAVE[0]) / 2)
        wanted = np.flatnonzero((rows >= 0) & (middle >= 0) & (middle < size))
        wanted = wanted[np.argsort(rows[wanted], kind="stable")]
        out = np.full((len(rows), BINS), np.nan, np.float32)
        self._table.expect(rows[wanted])
        for part in blocks(len(wanted), _ROWS_AT_ONCE):
            at = wanted[part]
            bins = middle[at, None].astype(np.int64) + np.arange(BINS) - BINS // 2
            first = np.clip(bins[:, 0], 0, size - BINS)
            start = self._table.offset(self._column) + first * kind.itemsize
            buffer, places = self._table.fetch(rows[at], start, BINS * kind.itemsize)
            places = places[:, None] + (np.clip(bins, 0, size - 1) - first[:, None]) * kind.itemsize
            out[at] = np.where((bins >= 0) & (bins < size), at_every_byte(buffer, kind)[places], 0)
            done(len(at))
        return out
