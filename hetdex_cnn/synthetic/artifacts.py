"""False candidates, family by family, and the faults that strike real and false ones alike.

No source gives these families' rates or amplitudes, so those are free parameters. Shapes follow the
descriptions that ``docs/simulator.md`` lists.
"""

from __future__ import annotations

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.synthetic import instrument as virus
from hetdex_cnn.synthetic.scene import COLUMNS, ROW, SIGNIFICANCE, Scene, X

_ROW = ROW[:, None]


def _feature(scene: Scene, at: Array, pattern: Array) -> None:
    """Something that adds to the line's significance, faint more often than bright."""
    scene.pattern[at] = pattern
    scene.prior[at] = np.where((SIGNIFICANCE > 2) & (SIGNIFICANCE < 15), SIGNIFICANCE**-2.5, 0)


def _block(scene: Scene, at: Array, where: Array, fibers: Array) -> None:
    scene.rejected[at] |= ((np.abs(X - where) < scene.uniform(at, 1.5, 4)) & fibers)[:, :, 0]


def _spot(scene: Scene, at: Array, column: Array) -> Array:
    """A sharp spot or short track, anywhere across the rows."""
    angle, dx, dy = scene.uniform(at, 0, np.pi), X - column, _ROW - scene.uniform(at, 0, 6.5)
    along, across = dx * np.cos(angle) + dy * np.sin(angle), dy * np.cos(angle) - dx * np.sin(angle)
    return np.exp(-0.5 * np.minimum((along / scene.uniform(at, 0.5, 2)) ** 2 + (across / 0.5) ** 2, 60))


def _ripples(scene: Scene, at: Array) -> Array:
    phase = scene.rng.uniform(0, 2 * np.pi, (len(at), scene.sites.fiber.shape[1], 1, 1))
    waves = 2 * np.pi * (X + scene.uniform(at, -0.15, 0.15) * _ROW) / scene.uniform(at, 2.2, 5)
    return np.sin(waves + phase.astype(np.float32)) * scene.same_amplifier(at)


def _neighbour(scene: Scene, at: Array) -> Array:
    """The light of a continuum source a few arcsec away."""
    shift = scene.rng.uniform(1, 3.5, len(at)) * np.exp(2j * np.pi * scene.rng.random(len(at)))
    source = scene.source(at, np.stack([shift.real, shift.imag], axis=-1)[:, None])
    scene.light[at] += source * 10 ** scene.uniform(at, 1.3, 2.8)
    return source


def noise(scene: Scene, at: Array) -> None:
    """A peak of the noise alone."""


def cosmic_masked(scene: Scene, at: Array) -> None:
    """A cosmic ray whose core was masked, and whose fringe was not."""
    fiber, side = scene.one_fiber(at), np.sign(scene.uniform(at, -1, 1))
    _block(scene, at, side * 4.5, fiber)
    _feature(scene, at, _spot(scene, at, side * 0.5) * fiber)


def cosmic(scene: Scene, at: Array) -> None:
    _feature(scene, at, _spot(scene, at, scene.uniform(at, -1, 1)) * scene.one_fiber(at))


def hot_pixel(scene: Scene, at: Array) -> None:
    _feature(scene, at, (X == 0) * (np.rint(scene.uniform(at, 0.5, 5.5)) == _ROW) * scene.same_trace(at))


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
    scene.width[at] = virus.LINE_SPREAD
    lobe = scene.line(at, virus.LINE_SPREAD, scene.rng.choice([-4.5, 4.5], len(at)))
    shape = scene.line(at, virus.LINE_SPREAD) - lobe * scene.uniform(at, -0.8, 1).clip(0, None)
    _feature(scene, at, (scene.own[at] + scene.above[at])[..., None] * shape)


def interference(scene: Scene, at: Array) -> None:
    scene.light[at] += _ripples(scene, at) * scene.uniform(at, 2, 5)
    scene.boost[at] *= scene.uniform(at, 1, 1.1)


def bad_amplifier(scene: Scene, at: Array) -> None:
    amplifier = scene.same_amplifier(at)
    scene.boost[at] *= np.where(amplifier, scene.uniform(at, 1.15, 1.5), 1)
    for _ in range(4):
        where = scene.rng.uniform(X[0], X[-1], amplifier.shape)
        _block(scene, at, where, amplifier)


def continuum(scene: Scene, at: Array) -> None:
    """A bump in a neighbour's spectrum."""
    scene.width[at] = scene.rng.uniform(3, 9, len(at))
    _feature(scene, at, _neighbour(scene, at) * scene.line(at, scene.width[at]))
    scene.prior[at] *= SIGNIFICANCE < 5


def meteor(scene: Scene, at: Array) -> None:
    """A true line shape across many fibres of one dither; one in three is a satellite's continuum."""
    scene.width[at] = virus.LINE_SPREAD
    trail = scene.source(at, seeing=5.0) * scene.same_dither(at)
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

    everyone = np.arange(n)
    _block(
        scene,
        everyone,
        scene.rng.uniform(-COLUMNS, COLUMNS, (n, k, 1, 1)),
        scene.rng.random((n, k, 1, 1)) < 0.3,
    )
    at = struck(0.15)
    spot = _spot(scene, at, scene.uniform(at, X[0], X[-1])) * scene.one_fiber(at, among=8)
    scene.light[at] += spot * scene.uniform(at, 15, 60)
    at = struck(0.03)
    scene.light[at] += _ripples(scene, at) * scene.uniform(at, 1, 3)
    _neighbour(scene, struck(0.06))
