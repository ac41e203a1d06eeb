"""The public release's spectra, ``hetdex_sc2_spec_*.fits``, read in one pass and in little memory."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array, PathLike, Progress
from hetdex_cnn.errors import InputError
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.spectra import BINS
from hetdex_cnn.tableio.containers import parsing
from hetdex_cnn.tableio.fits_tables import require_whole
from hetdex_cnn.tableio.read import read_table
from hetdex_cnn.util.arrays import match
from hetdex_cnn.util.files import read_into, require_file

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
