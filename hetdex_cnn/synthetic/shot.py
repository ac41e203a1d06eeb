"""One simulated observation: its weather, its traces, and the fibres around a point on the sky."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import require_within
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER
from hetdex_cnn.synthetic import instrument as virus

#: No point has more fibres than this within the aperture.
MOST_FIBERS = 24


@dataclass(frozen=True)
class Conditions:
    """The simulator's free parameters.

    Attributes
    ----------
    real_fraction
        The share of the candidates that are real lines.
    artifact_fraction
        The share of the false candidates that are artifacts; the others are noise peaks.
    artifact_tilt
        Scatter (in natural logs) by which each family's share departs from the default mix.
    seeing
        The median FWHM, arcsec.
    sky
        The median sky level, as a multiple of the typical one.
    """

    real_fraction: float = 0.5
    artifact_fraction: float = 0.35
    artifact_tilt: float = 0.0
    seeing: float = 1.8
    sky: float = 1.0

    def __post_init__(self) -> None:
        limits = {"real_fraction": (0, 1), "artifact_fraction": (0, 1), "artifact_tilt": (0, 3)}
        require_within(self, {**limits, "seeing": (1.0, 3.2), "sky": (0.2, 5)})


@dataclass
class Sites:
    """``n`` points of a shot's data cube, each with its nearest ``k`` fibres, the nearest first."""

    position: Array  #: (n, 2) arcsec in the IFU
    wave: Array  #: (n,) Å
    fiber: Array  #: (n, k) 0 to 447
    dither: Array  #: (n, k) 0 to 2
    offset: Array  #: (n, k, 2) fibre minus site, arcsec
    present: Array  #: (n, k) within the aperture
    column: Array  #: (n, k) detector column of ``wave``, fractional
    trace: Array  #: (n, k) stored trace at that column
    next_trace: Array  #: (n, k) that of the next fibre up the detector

    def __len__(self) -> int:
        return len(self.wave)

    def __getitem__(self, rows: Any) -> Sites:
        return dataclasses.replace(self, **{name: values[rows] for name, values in vars(self).items()})


class Shot:
    """Three dithers of one IFU, of which the amplifiers with the given numbers (0 to 3) work."""

    def __init__(
        self, shotid: int, conditions: Conditions, rng: np.random.Generator, amplifiers: range
    ) -> None:
        self.shotid, self.amplifiers = shotid, amplifiers
        self.seeing = float(np.clip(conditions.seeing * rng.lognormal(0, 0.24), 1.2, 3.2))
        self.throughput = float(np.clip(rng.normal(0.135, 0.025), 0.08, 0.19))
        self.sky_level = conditions.sky * float(np.clip(rng.lognormal(0.05, 0.25), 0.7, 2))
        self.read_noise = virus.READ_NOISE * rng.uniform(0.96, 1.07)
        self.excess = rng.lognormal(0, 0.015)
        self.trace_offset = virus.TRACE_OFFSET + float(np.clip(rng.normal(0, 0.15), -0.4, 0.4))
        self.ra, self.dec = rng.uniform(149.5, 150.7), rng.uniform(1.6, 2.8)

        steps = rng.normal(virus.FIBER_PITCH, 0.12, (4, FIBERS_PER_AMPLIFIER))
        steps[:, [38, 75]] *= 2
        self._rows = (np.cumsum(steps, axis=1) + rng.uniform(6, 12, (4, 1))).ravel()
        height = self._rows / virus.DETECTOR * 2 - 1
        self._bow = 4 * height
        self._wave_shift = 6 * height**2 - 2 + np.repeat(rng.normal(0, 2, 4), FIBERS_PER_AMPLIFIER)
        self.fibers = np.arange(
            amplifiers.start * FIBERS_PER_AMPLIFIER, amplifiers.stop * FIBERS_PER_AMPLIFIER
        )
        self._centres = (virus.FIBERS[self.fibers, None] + virus.DITHERS).reshape(-1, 2)

    def trace(self, fiber: Array, column: Array) -> Array:
        return (self._rows[fiber] + self._bow[fiber] * (column / 516 - 1) ** 2).astype(np.float32)

    def wavelength(self, fiber: Array, column: Array) -> Array:
        return virus.wavelength(column) + self._wave_shift[fiber]

    def column(self, fiber: Array, wave: Array) -> Array:
        return virus.column_of(wave - self._wave_shift[fiber])

    def random_positions(self, n: int, rng: np.random.Generator) -> Array:
        return self._centres[rng.integers(len(self._centres), size=n)] + rng.uniform(-0.75, 0.75, (n, 2))

    def sites(self, position: Array, wave: Array) -> Sites:
        from scipy.spatial import cKDTree

        distance, nearest = cKDTree(self._centres).query(position, MOST_FIBERS)
        fiber = self.fibers[nearest // 3]
        column = self.column(fiber, wave[:, None])
        trace, last = self.trace(fiber, np.rint(column)), (fiber + 1) % FIBERS_PER_AMPLIFIER == 0
        above = np.where(last, trace + 100, self.trace(fiber + ~last, np.rint(column)))
        offset = self._centres[nearest] - position[:, None]
        return Sites(
            position, wave, fiber, nearest % 3, offset, distance < virus.APERTURE, column, trace, above
        )

    def sky_position(self, position: Array) -> tuple[Array, Array]:
        """Right ascension and declination, degrees, of IFU positions."""
        return self.ra + position[..., 0] / 3600 / np.cos(np.radians(self.dec)), self.dec + position[
            ..., 1
        ] / 3600
