"""False candidates, family by family, and the faults that strike real and false ones alike.

No source gives these families' rates or amplitudes, so those are free parameters. Shapes follow the
descriptions that ``docs/simulator.md`` lists.
"""

from __future__ import annotations

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.scene import COLUMNS, ROW, STRENGTH, Scene, X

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


def noise(scene: Scene, at: Array) -> None:
    """A peak of the noise alone."""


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
    blocked = scene.rng.random((n, k, 1, 1)) < BLOCKS_PER_COLUMN * 2 * COLUMNS
    _block(scene, np.arange(n), scene.rng.uniform(-COLUMNS, COLUMNS, blocked.shape), blocked)
    nearest = 8  # a spot in a farther fibre does not show in the sum
    at = struck(SPOTS_PER_COLUMN * COLUMNS * nearest)
    scene.light[at] += faint_spots(scene, at, scene.uniform(at, X[0], X[-1]), nearest)
    at = struck(RIPPLED_SHARE)
    scene.light[at] += _ripples(scene, at) * scene.uniform(at, *RIPPLE_HEIGHTS)
    _neighbour(scene, struck(STARS_PER_ARCSEC2 * np.pi * _STAR_REACH**2), _STAR_REACH)


def faint_spots(scene: Scene, at: Array, column: Array | float, among: int) -> Array:
    """Cosmic rays too faint to be masked, each in one of the ``among`` nearest fibres, in electrons."""
    return _spot(scene, at, column) * scene.one_fiber(at, among) * scene.uniform(at, 10, 35)
