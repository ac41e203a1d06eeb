"""1D spectra: those in HDF5 with their flux correction, and the public release's FITS file of them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike, Progress
from hetdex_cnn.core.arrays import blocks, match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import read_into, require_file
from hetdex_cnn.hdf5.lookup import RowFinder
from hetdex_cnn.hdf5.ranges import RangeFile, at_every_byte
from hetdex_cnn.survey.constants import FIRST_CURRENT_ID, SPECTRUM_WAVE
from hetdex_cnn.survey.paths import api_checkouts
from hetdex_cnn.tableio.formats import parsing, require_whole
from hetdex_cnn.tableio.read import read_table

#: Bins of 2 Å: 50 Å on each side of the line.
BINS = 50
#: Each table of spectra, and its column. The first is per 2 Å bin and uncorrected, the second per Å and
#: corrected, so one map never mixes them.
TABLES = {"Spectra": "spec1d", "Spec1D": "spec1D"}
_ROWS_AT_ONCE = 8192


def has_spectra(file: RangeFile) -> bool:
    return any(name in file for name in TABLES)


def flux_correction(file: RangeFile, detectid: Array) -> Array | None:
    """The factors by which hetdex_api divides the bins of a release's spectra, judged by any of its ids.

    They are 1 before hdr3, and in a simulation. None if their table is not found.
    """
    if file.simulated or not np.any(detectid >= FIRST_CURRENT_ID):
        return np.ones(len(SPECTRUM_WAVE))
    path = _find_correction(file.path)
    return None if path is None else _read_correction(path)


def _find_correction(detections: Path) -> Path | None:
    """``wdcor.txt``: beside the detection file, as in the public release, or in a checkout of hetdex_api."""
    checkouts = api_checkouts(detections)
    folders = [detections.parent, *(checkout / "known_issues" / "hdr3" for checkout in checkouts)]
    return next((path for folder in folders if os.path.isfile(path := folder / "wdcor.txt")), None)


def _read_correction(path: Path) -> Array:
    """The second column of ``wdcor.txt``, below any header."""
    try:
        factors = np.genfromtxt(path, usecols=[1], ndmin=1)[-len(SPECTRUM_WAVE) :]
    except ValueError:
        factors = np.empty(0)
    if not (factors.shape == SPECTRUM_WAVE.shape and np.all(factors > 0)):
        raise InputError(f"{path} does not have a factor for each of the 1,036 bins.")
    return factors


class Spectra:
    """``/Spectra`` of a detection file, or ``/Spec1D`` of stored cutouts."""

    def __init__(self, file: RangeFile) -> None:
        kind = next((name for name in TABLES if name in file), None)
        if kind is None:
            raise InputError(f"{file.path} has no /Spectra or /Spec1D table.")
        self.kind, self.path = kind, file.path
        self._file, self._column = file, TABLES[kind]
        self._table = file.table(f"/{kind}", ["detectid", self._column])
        if self._table.dtype[self._column].shape != SPECTRUM_WAVE.shape:
            raise InputError(f"{file.path}: {self._column} is not on the survey's grid of 1,036 bins.")

    @functools.cached_property
    def _correction(self) -> Array | None:
        if self.kind == "Spec1D":
            return np.ones(len(SPECTRUM_WAVE))
        return flux_correction(self._file, self._ids(np.arange(min(1, self._table.nrows))))

    @property
    def lacks_correction(self) -> bool:
        return self._correction is None

    def calibrated(self, rows: Array) -> tuple[Array, Array]:
        """Fluxes and errors, each (n, 1036), as hetdex_api's ``get_spectrum`` gives them: per Å."""
        names = [name for name in (self._column, f"{self._column}_err") if name in self._table.names]
        flux, *error = self._table.read(rows, *names).values()
        divisor = np.full(len(SPECTRUM_WAVE), 2 if self.kind == "Spectra" else 1, np.float32)
        if self._correction is not None:
            divisor *= self._correction
        return flux / divisor, error[0] / divisor if error else np.full(flux.shape, np.nan)

    def _ids(self, rows: Array) -> Array:
        return self._table.read(rows, "detectid")["detectid"].astype(np.int64)

    def rows_of(self, detectid: Array, guess: Array) -> Array:
        """Each id's row, or -1. ``guess`` is tried first: the survey keeps the order of ``/Detections``."""
        rows = np.where(guess < self._table.nrows, guess, -1)
        wrong = rows < 0
        wrong[~wrong] = self._ids(rows[~wrong]) != detectid[~wrong]
        if wrong.any():
            rows[wrong] = self._finder.first(detectid[wrong])
        return rows

    @functools.cached_property
    def _finder(self) -> RowFinder:
        return RowFinder(self._file, f"/{self.kind}", self._table, "detectid")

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
        windows = np.full((len(rows), BINS), np.nan, np.float32)
        self._table.expect(rows[wanted])
        for part in blocks(len(wanted), _ROWS_AT_ONCE):
            at = wanted[part]
            bins = middle[at, None].astype(np.int64) + np.arange(BINS) - BINS // 2
            first = np.clip(bins[:, 0], 0, size - BINS)
            start = self._table.offset(self._column) + first * kind.itemsize
            buffer, places = self._table.fetch(rows[at], start, BINS * kind.itemsize)
            places = places[:, None] + (np.clip(bins, 0, size - 1) - first[:, None]) * kind.itemsize
            windows[at] = np.where((bins >= 0) & (bins < size), at_every_byte(buffer, kind)[places], 0)
            done(len(at))
        return windows


#: The extension that holds the spectra, in 1e-17 erg/s/cm² per Å, corrected for aperture and dust.
EXTENSION = "SPEC"
_EXPECTED = "the public release's hetdex_sc2_spec file, with the extensions INFO, SPEC and WAVELENGTH"


class _Image(NamedTuple):
    """Where an image's pixels lie in its file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class PublicSpectra:
    """The spectra of the sources in the table ``INFO``.

    ``SPEC`` has a row for each wavelength and a column for each source, so that one spectrum is scattered
    over the whole image. It is therefore read a wavelength at a time, and never mapped into memory.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = require_file(path)
        self._image = _find_image(self.path)
        sources = read_table(self.path, prefer=["INFO"])
        self.detectid = np.array(sources.ids())
        self.simulated = bool(sources.meta.get("simulated"))
        if self._image.shape != (len(SPECTRUM_WAVE), len(self.detectid)):
            raise InputError(
                f"{self.path}: {EXTENSION} has the shape {self._image.shape}, where the release has 1,036 "
                f"wavelengths by the {len(self.detectid):,} sources of INFO. Were rows of INFO cut?"
            )

    def around(self, detectid: Array, wave: Array, progress: Progress) -> Array:
        """(n, 50) float32, with the bin nearest ``wave`` (Å) at index 25.

        Bins past an end of the spectrum are zero. An id that is absent, or a line off the grid, gives NaN.
        """
        column = match(detectid, self.detectid)
        with np.errstate(invalid="ignore"):
            middle = np.rint((wave - SPECTRUM_WAVE[0]) / 2)
        lines = np.flatnonzero((column >= 0) & (middle >= 0) & (middle < len(SPECTRUM_WAVE)))
        lines = lines[np.argsort(middle[lines], kind="stable")]
        first_bin = middle[lines].astype(np.int64) - BINS // 2
        spectra = np.full((len(detectid), BINS), np.nan, np.float32)
        spectra[lines] = 0
        for wavelength, among, values in self._wavelengths(first_bin, column[lines], progress):
            spectra[lines[among], wavelength - first_bin[among]] = values
        return spectra

    def _wavelengths(
        self, first_bin: Array, column: Array, progress: Progress
    ) -> Iterator[tuple[int, slice, Array]]:
        """Each wavelength, the lines whose windows hold it, and their values. ``first_bin`` rises."""
        (n_wavelengths, n_sources), dtype = self._image.shape, self._image.dtype
        buffer = np.empty(n_sources, dtype)
        with open(self.path, "rb", buffering=0) as file:
            for wavelength in range(n_wavelengths):
                among = slice(*np.searchsorted(first_bin, [wavelength - BINS, wavelength], side="right"))
                if len(wanted := column[among]):
                    start, stop = wanted.min(), wanted.max() + 1
                    offset = self._image.offset + (wavelength * n_sources + int(start)) * dtype.itemsize
                    stretch = buffer[start:stop].view(np.uint8)
                    if read_into(file.fileno(), stretch, offset) < len(stretch):
                        raise InputError(f"{self.path} is truncated. Copy it again.")
                    yield wavelength, among, buffer[wanted]
                progress(wavelength + 1, n_wavelengths)


def _find_image(path: Path) -> _Image:
    from astropy.io import fits

    with open(path, "rb") as file:
        if file.read(9) != b"SIMPLE  =":
            raise InputError(f"{path} is not an uncompressed FITS file. Give {_EXPECTED}.")
    with parsing(path, "FITS"), fits.open(path) as units:
        require_whole(units, path)
        if absent := [name for name in ("INFO", EXTENSION, "WAVELENGTH") if name not in units]:
            raise InputError(f"{path} has no extension {absent[0]}. Give {_EXPECTED}.")
        image, grid = units[EXTENSION], np.array(units["WAVELENGTH"].data)
        header = image.header
        is_scaled = (header.get("BSCALE", 1), header.get("BZERO", 0)) != (1, 0)
        if type(image) is not fits.ImageHDU or header["BITPIX"] > 0 or is_scaled:
            raise InputError(f"{path}: {EXTENSION} is not a plain image of floats. Give {_EXPECTED}.")
        if grid.shape != SPECTRUM_WAVE.shape or not np.allclose(grid, SPECTRUM_WAVE, rtol=0, atol=0.01):
            raise InputError(f"{path}: WAVELENGTH is not the survey's grid, 3470 to 5540 Å in steps of 2.")
        return _Image(image.fileinfo()["datLoc"], image.shape, np.dtype(f">f{-header['BITPIX'] // 8}"))
