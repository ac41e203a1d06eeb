"""A shot file's fibres: where they lie on the sky, and pieces of their spectra."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, end_to_end, groups, match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.hdf5.ranges import RangeFile, Ranges, at_every_byte
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER, SPECTRUM_WAVE
from hetdex_cnn.survey.shots import ShotFile

_INDEX_COLUMNS = ("multiframe", "fiber_id", "expnum", "fibidx", "ra", "dec")
#: What planting a line reads of a fibre, in runs of columns that the survey stores side by side.
_PLANTING_COLUMNS = (
    ["calfib"],
    ["calfibe"],
    ["fiber_to_fiber"],
    ["sky_spectrum", "sky_subtracted"],
    ["trace", "wavelength"],
)


@dataclass(frozen=True)
class Observing:
    """A shot's row of ``/Shot``. Angles are in degrees, and ``seeing`` is ``fwhm_virus`` in arcsec.

    A value is NaN if the file has no column for it.
    """

    ra: float
    dec: float
    pa: float
    structaz: float
    seeing: float
    throughput: float


def read_observing(file: RangeFile) -> Observing:
    """The pointing and conditions of a shot file."""
    names = ("ra", "dec", "pa", "structaz", "fwhm_virus", "response_4540")
    table = file.table("/Shot", ["structaz", "fwhm_virus"])
    if not table.nrows:
        raise InputError(f"{file.path}: /Shot is empty.")
    row = table.read(np.zeros(1, np.intp), *(name for name in names if name in table.names))
    ra, dec, pa, structaz, seeing, throughput = (
        float(row[name][0]) if name in row else np.nan for name in names
    )
    # The pipeline takes an azimuth of 150° where the header has none.
    return Observing(ra, dec, pa, structaz if structaz > -1000 else 150.0, seeing, throughput)


class ShotFibers(ShotFile):
    """A shot file, for measuring lines anywhere in it. A fibre is known by its row of ``/Data/Fibers``."""

    #: Here most bytes are spectra, and what lies between them would add many times as much.
    most_merged = RangeFile.most_merged

    @functools.cached_property
    def observing(self) -> Observing:
        """The shot's observing conditions. A seeing that cannot be true is refused."""
        observing = read_observing(self)
        if not 0.3 < observing.seeing < 10:
            raise InputError(f"{self.path}: fwhm_virus is {observing.seeing:g}, so its PSF is unknown.")
        return observing

    @functools.cached_property
    def index(self) -> dict[str, Array]:
        """``/Data/FiberIndex``: each fibre's names, ``ra`` and ``dec``."""
        table = self.table("/Data/FiberIndex", _INDEX_COLUMNS)
        if not (0 < table.nrows == self.fiber_table.nrows and self._has_order_of(table)):
            raise InputError(f"{self.path}: /Data/FiberIndex does not match /Data/Fibers row for row.")
        parts = [columns for _, columns in table.scan(*_INDEX_COLUMNS)]
        return end_to_end(parts, _INDEX_COLUMNS)

    def _has_order_of(self, index: Ranges) -> bool:
        """Whether a few rows of ``/Data/Fibers`` and of ``index`` agree, in the names that both hold."""
        rows = np.unique(np.linspace(0, index.nrows - 1, 6).astype(np.intp))
        return all(
            np.array_equal(index.read(rows, name)[name], self.fiber_table.read(rows, name)[name])
            for name in ("multiframe", "expnum", "fibidx")
            if name in self.fiber_table.names
        )

    @functools.cached_property
    def ifus(self) -> list[Array]:
        """The rows of each IFU's fibres, less those that have no position."""
        placed = np.flatnonzero(np.isfinite(self.index["ra"] + self.index["dec"]))
        if not len(placed):
            raise InputError(f"{self.path}: no fibre in /Data/FiberIndex has a position.")
        # A multiframe is the IFU's name and then three characters for the amplifier.
        return [placed[rows] for rows in groups(self.index["multiframe"][placed].astype("S17"))]

    @functools.cached_property
    def _has_spectra(self) -> bool:
        """Judged by a few fibres from all over the shot."""
        table = self.fiber_table
        if not all(
            name in table.names and table.dtype[name].shape == SPECTRUM_WAVE.shape
            for name in ("calfib", "calfibe")
        ):
            return False
        samples = (np.linspace(0, table.nrows - 1, count).astype(np.intp) for count in (4, 256))
        return any((self.pieces("calfibe", rows, len(SPECTRUM_WAVE) // 2, 64) > 0).any() for rows in samples)

    def require_spectra(self) -> None:
        if not self._has_spectra:
            raise InputError(f"{self.path} has no spectra: its calfib and calfibe are missing or all zero.")

    def require_planting(self) -> None:
        """Refuse a shot in which a trial would be lost for want of data, and so count as not detected."""
        self.require_spectra()
        frames = self.fiber_table.nrows // FIBERS_PER_AMPLIFIER
        if self.image_table.nrows < frames:
            raise InputError(
                f"{self.path} has the fibres of {frames} frames, but /Data/Images holds only "
                f"{self.image_table.nrows}, so trials could not be cut out."
            )
        if not abs(self.observing.pa) <= 720:
            raise InputError(f"{self.path}: /Shot has no valid pa, which gives the direction of refraction.")

    def whole(self, name: str, rows: Array) -> Array:
        """A column of ``/Data/Fibers`` for fibres ``rows``, of any shape: float32 (..., its length)."""
        return self.pieces(name, rows, 0, self.fiber_table.dtype[name].shape[0])

    def pieces(self, name: str, rows: Array, first: Array | int, length: int) -> Array:
        """``length`` elements of a column from ``first``, which broadcasts against ``rows``."""
        table = self.fiber_table
        if name not in table.names:
            raise InputError(f"{self.path}: /Data/Fibers has no column {name}.")
        kind = table.dtype[name].base
        start = table.offset(name) + np.broadcast_to(first, rows.shape).ravel() * kind.itemsize
        if not rows.size:
            return np.empty((*rows.shape, length), np.float32)
        buffer, at = table.fetch(rows.ravel(), start, length * kind.itemsize)
        picked = at_every_byte(buffer, np.dtype((np.void, length * kind.itemsize)))[at]
        return picked.view(kind).reshape(*rows.shape, length).astype(np.float32, copy=False)

    def as_listed(self, rows: Array, wavein: Array, weight: Array) -> dict[str, Array]:
        """Fibres as a detection file's ``/Fibers`` would list them."""
        listed = {name: self.index[name][rows] for name in ("multiframe", "fiber_id", "expnum")}
        return listed | {
            "fibnum": self.index["fibidx"][rows] + 1,
            "wavein": wavein.astype(np.float32),
            "weight": weight.astype(np.float32),
        }

    @contextlib.contextmanager
    def holding(self, ifu: Array) -> Iterator[None]:
        """Keep in memory all that planting reads of one IFU, 90 MB, so that it is read only once."""
        fiber_table, image_table = self.fiber_table, self.image_table
        one_of_each = ifu[:: FIBERS_PER_AMPLIFIER // 2]
        blank = np.zeros(len(one_of_each))
        images = self.locate(self.as_listed(one_of_each, blank + SPECTRUM_WAVE[0], blank)).image
        present = [names for names in _PLANTING_COLUMNS if set(names) <= set(fiber_table.names)]
        self.fiber_table = _Held(fiber_table, ifu, present)
        self.image_table = _Held(image_table, np.unique(images[images >= 0]), [["clean_image"]])
        try:
            yield
        finally:
            self.fiber_table, self.image_table = fiber_table, image_table


class _Held(Ranges):
    """Some columns of some rows of a table, in memory. Any other range is read from the table."""

    _MARGIN = 1 << 17
    _BYTES_A_READ = 8 << 20

    def __init__(self, table: Ranges, rows: Array, runs: Sequence[Sequence[str]]) -> None:
        self.dtype, self.nrows, self.is_raw = table.dtype, table.nrows, table.is_raw
        self._table, self._rows = table, rows
        self._spans = [table.span(names) for names in runs]
        self._buffer = np.empty(len(rows) * sum(n for _, n in self._spans) + 2 * self._MARGIN, np.uint8)
        self._places = self._MARGIN + len(rows) * np.cumsum([0] + [n for _, n in self._spans[:-1]])
        for (start, length), place in zip(self._spans, self._places, strict=True):
            held = self._buffer[place : place + len(rows) * length].reshape(len(rows), length)
            for part in blocks(len(rows), max(1, self._BYTES_A_READ // length)):
                buffer, at = table.fetch(rows[part], start, length)
                held[part] = np.lib.stride_tricks.sliding_window_view(buffer, length)[at]

    def fetch(
        self, rows: Array, start: Array | int, length: Array | int, margin: int = 0
    ) -> tuple[Array, Array]:
        number = match(rows, self._rows)
        if (number >= 0).all() and margin <= self._MARGIN:
            for (first, size), place in zip(self._spans, self._places, strict=True):
                if np.all((start >= first) & (start + length <= first + size)):
                    return self._buffer, place + number * size + (start - first)
        return self._table.fetch(rows, start, length, margin)
