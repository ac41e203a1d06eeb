"""Stamps of detector pixels around a batch of sites, without sky or noise. All is on plain arrays."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.detector import TRACE_OFFSET, fiber_profile
from hetdex_cnn.instrument.fit import unit_line
from hetdex_cnn.instrument.psf import BETA, TruePSF, refraction
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER
from hetdex_cnn.synthetic import virus

#: A stamp is centred as a cutout is, on the rounded trace and column. It is a little wider, so that
#: the cutout can follow the fitted wavelength.
ROWS, COLUMNS, CENTRE = 9, 108, 54
#: A stamp's first rows belong to its fibre alone. The next may be shared, and the last is the next fibre's.
OWN_ROWS = 7
ROW = np.arange(ROWS, dtype=np.float32)
#: Columns from the stamp's centre.
X = np.arange(COLUMNS, dtype=np.float32) - CENTRE
#: The values of S/N, without noise, over which each family's `Scene.prior` is given.
STRENGTH = np.geomspace(0.25, 250, 240)

#: `TruePSF`, remembering the last few.
true_psf = functools.lru_cache(16)(TruePSF)


@dataclass(frozen=True)
class Sites:
    """``n`` points of a data cube, each with ``k`` fibres of one IFU, the nearest first."""

    wave: Array  #: (n,) Å
    fiber: Array  #: (n, k): 112 times the amplifier's number, plus ``fibidx``
    dither: Array  #: (n, k) 0 to 2
    offset: Array  #: (n, k, 2): the fibre less the site, arcsec east and north
    column: Array  #: (n, k): the detector column of ``wave``, fractional
    trace: Array  #: (n, k): the stored trace at that column
    next_offset: Array  #: (n, k, 2): ``offset`` of the next fibre up the detector
    next_trace: Array  #: (n, k): its ``trace``; 100 rows higher if there is none

    def __len__(self) -> int:
        return len(self.wave)

    def __getitem__(self, rows: Any) -> Sites:
        return dataclasses.replace(self, **{name: values[rows] for name, values in vars(self).items()})

    def pixels(self) -> tuple[Array, Array]:
        """The detector rows (n, k, 9, 1) and columns (n, k, 1, 108) of the stamps. Some may be off it."""
        rows = np.rint(self.trace)[..., None] + ROW - ROWS // 2
        columns = np.rint(self.column)[..., None] + X
        return rows.astype(np.intp)[..., None], columns.astype(np.intp)[:, :, None]


class Scene:
    """What lies in the stamps. Arrays are (site, fibre, row, column), or can be broadcast to that.

    A family fills in its sites, whose numbers its functions get as ``at``.

    Attributes
    ----------
    pattern
        The feature that is detected, at an arbitrary amplitude.
    prior : (site, len(STRENGTH))
        How common each strength of the pattern is. All zero means a peak of the noise alone.
    light
        Whatever else shines, in electrons.
    boost
        A factor on the true noise.
    rejected : (site, fibre, column)
        The columns that the reduction sets to zero.
    """

    def __init__(
        self,
        sites: Sites,
        seeing: float,
        rng: np.random.Generator,
        trace_offset: float = TRACE_OFFSET,
        beta: float = BETA,
    ) -> None:
        self.sites = sites
        self.seeing = seeing
        self.beta = beta
        self.rng = rng
        step = virus.dispersion(sites.wave).astype(np.float32)
        #: (site, 1, column): the wavelengths, to half a column.
        self.wave = (sites.wave[:, None] + X * step[:, None])[:, None]
        phase = (sites.column - np.rint(sites.column)).astype(np.float32)
        #: (site, fibre, column): Å from the site's wavelength.
        self.from_site = (X - phase[..., None]) * step[:, None, None]
        centre = (ROWS // 2 + sites.trace - np.rint(sites.trace) - trace_offset).astype(np.float32)[..., None]
        pitch = (sites.next_trace - sites.trace).astype(np.float32)[..., None]
        #: (site, fibre, row): the profiles of the fibre, and of the next one.
        self.own = fiber_profile(ROW - centre)
        self.above = fiber_profile(ROW - centre - pitch)

        self.pattern = np.zeros((*sites.fiber.shape, ROWS, COLUMNS), np.float32)
        self.prior = np.zeros((len(sites), len(STRENGTH)))
        self.light = np.zeros_like(self.pattern)
        self.boost = np.ones_like(self.pattern)
        columns = np.rint(sites.column)[..., None] + X
        self.rejected = (columns < 0) | (columns >= virus.DETECTOR)

    def extraction(self) -> Array:
        """(site, fibre, row): each row's weight in its fibre's spectrum."""
        profile = self.own * (ROW < OWN_ROWS)
        return profile / (profile**2).sum(axis=-1, keepdims=True)

    def source(self, at: Array, shift: Array | float = 0.0, fwhm: float | None = None) -> Array:
        """(len(at), k, rows, 1): the share in each row of a source that is seen ``shift`` from the site."""
        psf = true_psf(fwhm or self.seeing, 0.0, self.beta)
        wave = self.sites.wave[at, None]
        # This PSF refracts to the north, so the source is put that far to the south.
        source = shift - refraction(wave)[..., None] * [0, 1]
        own, above = (
            psf.shares(offset[at] - source, wave)[..., None]
            for offset in (self.sites.offset, self.sites.next_offset)
        )
        return (own * self.own[at] + above * self.above[at]).astype(np.float32)[..., None]

    def line(self, at: Array, sigma: Array | float, shift: Array | float = 0.0) -> Array:
        """(len(at), k, 1, columns): a Gaussian of unit flux. ``sigma`` and ``shift`` are in Å."""
        sigma, shift = (np.asarray(value, np.float32).reshape(-1, 1, 1) for value in (sigma, shift))
        return unit_line(self.from_site[at] - shift, sigma).astype(np.float32)[:, :, None]

    def one_fiber(self, at: Array, among: int = 3) -> Array:
        """A mask (len(at), k, 1, 1) of one of the nearest fibres."""
        chosen = self.rng.integers(among, size=(len(at), 1))
        return (np.arange(self.sites.fiber.shape[1]) == chosen)[..., None, None]

    def same_trace(self, at: Array) -> Array:
        """A mask (len(at), k, 1, 1) of one of the nearest fibres, in every dither."""
        fiber = self.sites.fiber[at]
        return (fiber == fiber[np.arange(len(at)), self.rng.integers(3, size=len(at)), None])[..., None, None]

    def same_amplifier(self, at: Array) -> Array:
        """True for the fibres that share the brightest one's amplifier."""
        amplifier = self.sites.fiber[at] // FIBERS_PER_AMPLIFIER
        return (amplifier == amplifier[:, :1])[..., None, None]

    def same_dither(self, at: Array) -> Array:
        """True for the fibres that share the brightest one's exposure."""
        return (self.sites.dither[at] == self.sites.dither[at][:, :1])[..., None, None]

    def uniform(self, at: Array, low: float, high: float) -> Array:
        """One number for each site, shaped to broadcast against the stamps."""
        return self.rng.uniform(low, high, (len(at), 1, 1, 1)).astype(np.float32)


def sum_rows(weights: Array, stamps: Array) -> Array:
    """(site, fibre, column): the stamps' rows, added with ``weights`` (site, fibre, row)."""
    return (weights[:, :, None] @ stamps)[:, :, 0]
