"""What lies in the stamps without sky or noise: each family of artifact, and faults that strike any site.

No source gives the artifacts' rates or amplitudes, so those are free parameters.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.detector import TRACE_OFFSET
from hetdex_cnn.instrument.fit import unit_line
from hetdex_cnn.instrument.psf import BETA, refraction
from hetdex_cnn.instrument.stamp import ROW, STAMP_COLUMNS, STAMP_ROWS, X, in_rows, row_weights
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.ifu import OWN_ROWS, PointSources, true_psf

#: The values of S/N, without noise, over which each family's `Scene.prior` is given.
STRENGTH = np.geomspace(0.25, 250, 240)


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
        sites: PointSources,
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
        self._profiles = sites.profiles(np.stack([sites.trace, sites.next_trace], axis=-1), trace_offset)
        #: (site, fibre, row): the profiles of the fibre, and of the next one.
        self.own, self.above = np.moveaxis(self._profiles, 2, 0)

        self.pattern = np.zeros((*sites.fiber.shape, STAMP_ROWS, STAMP_COLUMNS), np.float32)
        self.prior = np.zeros((len(sites), len(STRENGTH)))
        self.light = np.zeros_like(self.pattern)
        self.boost = np.ones_like(self.pattern)
        self.rejected = ~sites.on_detector[:, :, 0]

    def extraction(self) -> Array:
        """(site, fibre, row): each row's weight in its fibre's spectrum."""
        return row_weights(self.own * (ROW < OWN_ROWS))

    def source(self, at: Array, shift: Array | float = 0.0, fwhm: float | None = None) -> Array:
        """(len(at), k, rows, 1): the share in each row of a source that is seen ``shift`` from the site."""
        psf = true_psf(fwhm or self.seeing, 0.0, self.beta)
        wave = self.sites.wave[at, None]
        # This PSF refracts to the north, so the source is put that far to the south.
        source = shift - refraction(wave)[..., None] * [0, 1]
        shares = [
            psf.shares(offset[at] - source, wave) for offset in (self.sites.offset, self.sites.next_offset)
        ]
        return in_rows(np.stack(shares, axis=-1), self._profiles[at])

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


#: The background of faults, in stamps and in whole frames alike. In a fibre, for each detector column:
#: blocks that are masked, and cosmic rays that are too faint for that.
BLOCKS_PER_COLUMN, SPOTS_PER_COLUMN = 1.4e-3, 6e-5
#: The range of a masked block's half width, in columns.
BLOCK_REACH = (1.5, 4.0)
#: The share of the amplifiers with faint ripples, and the range of their height in electrons.
RIPPLED_SHARE, RIPPLE_HEIGHTS = 0.03, (1.0, 3.0)
#: Continuum sources, and the range of their brightness in the decimal log of electrons a column.
STARS_PER_ARCSEC2, STAR_BRIGHTNESS = 1.7e-3, (1.3, 2.8)

#: A star's wings raise the baseline of a spectrum this many arcsec away.
_STAR_REACH = 7.5
_ROW = ROW[:, None]


def _feature(scene: Scene, at: Array, pattern: Array, weakest: float = 1.5, strongest: float = 15) -> None:
    """Something that adds this range of S/N to a peak, and is faint far more often than bright.

    A sharp feature can add little: were it stronger, the reduction would mask it or the catalog cut it.
    """
    scene.pattern[at] = pattern
    scene.prior[at] = np.where((weakest < STRENGTH) & (strongest > STRENGTH), STRENGTH**-6, 0)


def _block(scene: Scene, at: Array, where: Array, fibers: Array) -> None:
    scene.rejected[at] |= ((np.abs(X - where) < scene.uniform(at, *BLOCK_REACH)) & fibers)[:, :, 0]


def _spot(scene: Scene, at: Array, column: Array | float) -> Array:
    """A sharp spot or short track, anywhere across the rows."""
    angle, dx, dy = scene.uniform(at, 0, np.pi), X - column, _ROW - scene.uniform(at, 0, 6.5)
    along, across = dx * np.cos(angle) + dy * np.sin(angle), dy * np.cos(angle) - dx * np.sin(angle)
    return np.exp(-0.5 * np.minimum((along / scene.uniform(at, 0.5, 2)) ** 2 + (across / 0.5) ** 2, 60))


def ripples(rows: Array, columns: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Near-vertical waves of unit height. Each element of ``shape`` has its own period and tilt."""
    phase = 2 * np.pi * (columns + rng.uniform(-0.15, 0.15, shape) * rows) / rng.uniform(2.2, 5, shape)
    return np.sin(phase.astype(np.float32))


def _ripples(scene: Scene, at: Array) -> Array:
    rows, columns = scene.sites[at].pixels()
    # Each exposure meets the wave at another phase.
    rows = rows + virus.DETECTOR * scene.sites.dither[at, :, None, None]
    return ripples(rows, columns, (len(at), 1, 1, 1), scene.rng) * scene.same_amplifier(at)


def _neighbour(scene: Scene, at: Array, reach: float) -> Array:
    """The light of a continuum source within ``reach`` arcsec."""
    distance = reach * np.sqrt(scene.rng.random(len(at)))
    shift = distance * np.exp(2j * np.pi * scene.rng.random(len(at)))
    source = scene.source(at, np.stack([shift.real, shift.imag], axis=-1)[:, None])
    scene.light[at] += source * 10 ** scene.uniform(at, *STAR_BRIGHTNESS)
    return source


def cosmic_masked(scene: Scene, at: Array) -> None:
    """A cosmic ray whose core was masked, and whose fringe was not."""
    fiber, side = scene.one_fiber(at), np.sign(scene.uniform(at, -1, 1))
    _block(scene, at, side * 7, fiber)
    _feature(scene, at, _spot(scene, at, side * 0.5) * fiber, 1, 2.5)


def cosmic(scene: Scene, at: Array) -> None:
    """A sharp spot in one fibre of one exposure."""
    _feature(scene, at, _spot(scene, at, scene.uniform(at, -1, 1)) * scene.one_fiber(at), 1, 2.5)


def hot_pixel(scene: Scene, at: Array) -> None:
    """One bright pixel, at the same place in every exposure of a fibre."""
    pixel = (X == 0) * (np.rint(scene.uniform(at, 0.5, 5.5)) == _ROW)
    _feature(scene, at, pixel * scene.same_trace(at), 0.5, 0.9)


def hot_column(scene: Scene, at: Array) -> None:
    """One detector column, which meets each fibre of the amplifier at another wavelength."""
    column = np.rint(scene.sites.column[at])
    x = X + (column - column[:, :1])[..., None, None]
    _feature(scene, at, ((x >= 0) & (x < scene.uniform(at, 0.3, 1.7))) * scene.same_amplifier(at))


def charge_trap(scene: Scene, at: Array) -> None:
    """Charge that trails up the columns from one row, and is missing below it."""
    rows = _ROW - scene.uniform(at, -2, 3)
    trail = np.where(rows > 0, np.exp(-np.abs(rows) / scene.uniform(at, 4, 30)), -0.3)
    _feature(scene, at, trail * (np.abs(X) < scene.uniform(at, 1, 5.5)) * scene.same_trace(at))


def flat_defect(scene: Scene, at: Array) -> None:
    """An irregular patch of low response, where dividing by the flat raises the noise."""
    reach = (X / scene.uniform(at, 2, 7)) ** 2 + (
        (_ROW - scene.uniform(at, 1, 5)) / scene.uniform(at, 2, 5)
    ) ** 2
    loss = scene.rng.uniform(0.1, 0.33, reach.shape) * (reach < 1) * scene.same_trace(at)
    scene.boost[at] /= 1 - loss


def sky_residual(scene: Scene, at: Array) -> None:
    """A sky line left over in every fibre, whole or as a positive and a negative half."""
    lobe = scene.line(at, virus.LINE_SPREAD, scene.rng.choice([-4.5, 4.5], len(at)))
    shape = scene.line(at, virus.LINE_SPREAD) - lobe * scene.uniform(at, -0.8, 1).clip(0, None)
    _feature(scene, at, (scene.own[at] + scene.above[at])[..., None] * shape)


def interference(scene: Scene, at: Array) -> None:
    """Ripples of electrical pickup, with slightly raised noise."""
    scene.light[at] += _ripples(scene, at) * scene.uniform(at, 2, 5)
    scene.boost[at] *= scene.uniform(at, 1, 1.1)


def bad_amplifier(scene: Scene, at: Array) -> None:
    """Raised noise and patches of offset in all the fibres of one amplifier."""
    amplifier = scene.same_amplifier(at)
    scene.boost[at] *= np.where(amplifier, scene.uniform(at, 1.15, 1.5), 1)
    for _ in range(2):
        where = scene.rng.uniform(X[0], X[-1], amplifier.shape)
        _block(scene, at, where, amplifier)


def continuum(scene: Scene, at: Array) -> None:
    """A bump in the spectrum of a continuum source."""
    _feature(
        scene, at, _neighbour(scene, at, 1.0) * scene.line(at, scene.rng.uniform(3, 9, len(at))), strongest=3
    )


def meteor(scene: Scene, at: Array) -> None:
    """A true line shape across many fibres of one dither; one in three is a satellite's continuum."""
    trail = scene.source(at, fwhm=5.0) * scene.same_dither(at)
    _feature(scene, at, trail * scene.line(at, virus.LINE_SPREAD))
    scene.light[at] += trail * scene.uniform(at, -1200, 600).clip(0, None)


def edge(scene: Scene, at: Array) -> None:
    """A noise peak at an end of the frame, where the calibration is poorest."""
    scene.boost[at] *= scene.uniform(at, 1.03, 1.15)


def background_faults(scene: Scene) -> None:
    """Faults that know nothing of the candidate. Were they in one class only, they would give it away."""
    n, k = scene.sites.fiber.shape

    def struck(share: float) -> Array:
        return np.flatnonzero(scene.rng.random(n) < share)

    # A block is drawn over twice the stamp's width, so that some reach in from outside it.
    blocked = scene.rng.random((n, k, 1, 1)) < BLOCKS_PER_COLUMN * 2 * STAMP_COLUMNS
    _block(scene, np.arange(n), scene.rng.uniform(-STAMP_COLUMNS, STAMP_COLUMNS, blocked.shape), blocked)
    nearest = 8  # a spot in a farther fibre does not show in the sum
    at = struck(SPOTS_PER_COLUMN * STAMP_COLUMNS * nearest)
    scene.light[at] += faint_spots(scene, at, scene.uniform(at, X[0], X[-1]), nearest)
    at = struck(RIPPLED_SHARE)
    scene.light[at] += _ripples(scene, at) * scene.uniform(at, *RIPPLE_HEIGHTS)
    _neighbour(scene, struck(STARS_PER_ARCSEC2 * np.pi * _STAR_REACH**2), _STAR_REACH)


def faint_spots(scene: Scene, at: Array, column: Array | float, among: int) -> Array:
    """Cosmic rays too faint to be masked, each in one of the ``among`` nearest fibres, in electrons."""
    return _spot(scene, at, column) * scene.one_fiber(at, among) * scene.uniform(at, 10, 35)


class Artifact(NamedTuple):
    draw: Callable[[Scene, Array], None]
    #: Its weight among the artifacts.
    share: float
    #: Of wavelength: how common it is there.
    wavelengths: Callable[[Array], Array] = np.ones_like
    #: Whether it adds a feature. The others only make peaks of the noise more common.
    adds_light: bool = True
    #: Whether it is a flaw of the detector, which may still be there on another night.
    may_last: bool = False


ARTIFACTS = {
    "cosmic_masked": Artifact(cosmic_masked, 2),
    "cosmic": Artifact(cosmic, 6),
    "hot_pixel": Artifact(hot_pixel, 3, may_last=True),
    "hot_column": Artifact(hot_column, 3, may_last=True),
    "charge_trap": Artifact(charge_trap, 3, may_last=True),
    "flat_defect": Artifact(flat_defect, 3, adds_light=False),
    "sky_residual": Artifact(sky_residual, 6, lambda wave: virus.bumps(wave, [*virus.SKY_PEAKS], 2)),
    "interference": Artifact(interference, 2, adds_light=False),
    "bad_amplifier": Artifact(bad_amplifier, 2, adds_light=False),
    "continuum": Artifact(continuum, 3),
    "meteor": Artifact(meteor, 2, lambda wave: virus.bumps(wave, virus.METEOR_LINES, 1.5)),
    "edge": Artifact(edge, 2, lambda wave: 1.0 * ((wave < 3528) | (wave > 5480)), adds_light=False),
}


def artifact_mix(tilt: float, rng: np.random.Generator) -> dict[str, float]:
    """Each family's share of the artifacts, scattered about the default by ``tilt`` in natural logs."""
    shares = [artifact.share for artifact in ARTIFACTS.values()] * rng.lognormal(0, tilt, len(ARTIFACTS))
    return dict(zip(ARTIFACTS, shares / shares.sum(), strict=True))


def is_visible(scene: Scene, sn: Array) -> Array:
    """Which patterns, whose S/N is ``sn``, could be what was detected: a mask may all but hide one."""
    return sn > 1e-4 * np.abs(scene.pattern).max(axis=(1, 2, 3))
