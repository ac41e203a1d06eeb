"""The single-fibre frames around a batch of sites, before the noise is drawn."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.synthetic import instrument as virus
from hetdex_cnn.synthetic.shot import Shot, Sites

#: A stamp is wider than a cutout, so that the cutout can follow the fitted wavelength.
ROWS, COLUMNS, CENTRE = 9, 108, 54
#: The rows that belong to the fibre alone, from which its spectrum is extracted.
OWN_ROWS = 7
ROW, X = np.arange(ROWS, dtype=np.float32), np.arange(COLUMNS, dtype=np.float32) - CENTRE
#: Peak significances, in units of the pipeline's error, over which each family's prior is given.
SIGNIFICANCE = np.geomspace(0.25, 250, 240)


class Scene:
    """Arrays are (site, fibre, row, column), or can be broadcast to that.

    A family fills in its sites: ``pattern`` is the feature that is detected, at an amplitude drawn
    later from ``prior``; ``light`` is whatever else shines; ``boost`` multiplies the true noise;
    ``rejected`` marks the columns that the reduction sets to zero.
    """

    def __init__(self, shot: Shot, sites: Sites, rng: np.random.Generator) -> None:
        self.shot, self.sites, self.rng = shot, sites, rng
        n, k = sites.fiber.shape
        self.step = virus.dispersion(sites.wave)
        self.waves = sites.wave[:, None] + X * self.step[:, None]
        self.phase = (sites.column - np.rint(sites.column)).astype(np.float32)
        centre = (ROWS // 2 + sites.trace - np.rint(sites.trace) - shot.trace_offset)[..., None]
        self.own = virus.profile(ROW - centre).astype(np.float32)
        self.above = virus.profile(ROW - centre - (sites.next_trace - sites.trace)[..., None]).astype(
            np.float32
        )
        sky = (shot.sky_level * virus.sky(self.waves)).astype(np.float32)
        self.variance = (
            np.float32(shot.read_noise**2) + (self.own + self.above)[..., None] * sky[:, None, None]
        )
        self.pattern = np.zeros(self.variance.shape, np.float32)
        self.light = np.zeros_like(self.pattern)
        self.boost = np.empty_like(self.pattern)
        self.boost[:] = (shot.excess * virus.noise_excess(self.waves))[:, None, None]
        columns = np.rint(sites.column)[..., None] + X
        self.rejected = (columns < 0) | (columns >= virus.DETECTOR) | ~sites.present[..., None]
        #: Where two fibres' windows of nine rows overlap, the reduction zeroes the row that both claim.
        self.shared_row = np.rint(sites.next_trace) - np.rint(sites.trace) < ROWS
        #: The Gaussian sigma, Å, at which the feature is found. Noise has more narrow peaks than broad ones.
        self.width = np.reciprocal(rng.uniform(1 / 7, 1 / 1.6, n))
        #: A family's weights over `SIGNIFICANCE`. None at all means a peak of the noise alone.
        self.prior = np.zeros((n, len(SIGNIFICANCE)))
        #: For a line: its prior over the fluxes that `SIGNIFICANCE` turns out to mean.
        self.is_lae = np.zeros(n, bool)

    def source(self, at: Array, shift: Array | float = 0.0, seeing: float | None = None) -> Array:
        """The share of a point source's light in each fibre and row, (len(at), k, rows, 1)."""
        offset, seeing = self.sites.offset[at] - shift, seeing or self.shot.seeing
        own, above = (
            virus.fiber_fraction(np.hypot(offset[..., 0] + dx, offset[..., 1]), seeing)[..., None]
            for dx in (0, virus.FIBER_SPACING)
        )
        return (own * self.own[at] + above * self.above[at]).astype(np.float32)[..., None]

    def line(self, at: Array, sigma: Array | float, shift: Array | float = 0.0) -> Array:
        """A Gaussian of unit sum in each fibre, (len(at), k, 1, columns); ``sigma`` and ``shift`` in Å."""
        sigma, shift = ((value / self.step[at]).astype(np.float32)[:, None, None] for value in (sigma, shift))
        x = (X - self.phase[at][..., None] - shift) / sigma
        return (np.exp(-0.5 * np.minimum(x * x, 60)) / (sigma * np.float32(np.sqrt(2 * np.pi))))[:, :, None]

    def one_fiber(self, at: Array, among: int = 3) -> Array:
        """A mask (len(at), k, 1, 1) of one of the nearest fibres."""
        return (np.arange(self.sites.fiber.shape[1]) == self.rng.integers(among, size=(len(at), 1)))[
            ..., None, None
        ]

    def same_trace(self, at: Array) -> Array:
        """A mask (len(at), k, 1, 1) of one of the nearest fibres, in every dither."""
        fiber = self.sites.fiber[at]
        return (fiber == fiber[np.arange(len(at)), self.rng.integers(3, size=len(at)), None])[..., None, None]

    def same_amplifier(self, at: Array) -> Array:
        amplifier = self.sites.fiber[at] // 112
        return (amplifier == amplifier[:, :1])[..., None, None]

    def same_dither(self, at: Array) -> Array:
        return (self.sites.dither[at] == self.sites.dither[at][:, :1])[..., None, None]

    def uniform(self, at: Array, low: float, high: float) -> Array:
        """One number for each site, shaped to broadcast against the frames."""
        return self.rng.uniform(low, high, (len(at), 1, 1, 1)).astype(np.float32)
