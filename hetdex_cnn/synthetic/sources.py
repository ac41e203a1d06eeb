"""Real lines: Lyman-alpha emitters from a luminosity function, and [O II] galaxies."""

from __future__ import annotations

import functools

import numpy as np
from scipy.special import ndtr

from hetdex_cnn.aliases import Array
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.synthetic import instrument as virus
from hetdex_cnn.synthetic.scene import SIGNIFICANCE, Scene
from hetdex_cnn.synthetic.shot import Shot

OII = 3727.8  # Å
#: S/N 4.8 as the survey defines it, in standard deviations of a matched filter.
DETECTION_LIMIT = 5.37


@functools.cache
def _cosmology() -> tuple[Array, Array, Array]:
    from astropy.cosmology import Planck18

    z = np.linspace(1.7, 3.8, 22)
    return z, Planck18.luminosity_distance(z).to_value("cm"), Planck18.differential_comoving_volume(z).value


def lae_counts(wave: Array, flux: Array) -> Array:
    """LAEs for each Å and each factor in flux (1e-17 erg/s/cm²), up to a constant: a Schechter function."""
    z, (grid, distance, volume) = redshift(wave), _cosmology()
    star, density = (
        np.interp(z, [2.06, 3.10], [4.1e42, 5.9e42]),
        np.interp(z, [2.06, 3.10], [8.3e-4, 1.05e-3]),
    )
    x = 4 * np.pi * np.interp(z, grid, distance) ** 2 * 1e-17 * flux / star
    # The brightest are boosted by AGN and blends, so the exponential is given a power-law tail.
    return np.interp(z, grid, volume) * density * x ** (1 - 1.65) * (np.exp(-x) + 0.01 / (1 + x))


def lae_wavelengths(shot: Shot, wave: Array) -> Array:
    """How often an LAE is detected at each wavelength, for a typical line and position."""
    fractions = virus.fiber_fraction(np.hypot(*(virus.FIBERS[:, None] + virus.DITHERS - 0.5).T), shot.seeing)
    column_noise = np.sqrt(6.2 * shot.read_noise**2 + shot.sky_level * virus.sky(wave))
    error = 2.45 * column_noise / np.linalg.norm(fractions) / virus.electrons_per_flux(wave, shot.throughput)
    found = ndtr((SIGNIFICANCE - DETECTION_LIMIT) / virus.noise_excess(wave)[:, None])
    return (lae_counts(wave[:, None], SIGNIFICANCE * error[:, None]) * found).sum(axis=1)


def _emission_line(scene: Scene, at: Array, intrinsic: float) -> Array:
    """A line of 1e-17 erg/s/cm² from a source a little larger than a star. Returns its spatial part."""
    scene.width[at] = np.hypot(virus.LINE_SPREAD, intrinsic * 10 ** scene.rng.normal(0, 0.25, len(at))).clip(
        0, 13
    )
    electrons = virus.electrons_per_flux(scene.sites.wave[at], scene.shot.throughput)
    source = scene.source(at, seeing=scene.shot.seeing * 1.1)
    scene.pattern[at] = (
        source * electrons.astype(np.float32)[:, None, None, None] * scene.line(at, scene.width[at])
    )
    return source


def lae(scene: Scene, at: Array) -> None:
    _emission_line(scene, at, intrinsic=2.4)
    scene.is_lae[at] = True


def oii(scene: Scene, at: Array) -> None:
    """A nearby galaxy: brighter on the whole, and on a continuum of up to several times the sky."""
    scene.light[at] += _emission_line(scene, at, intrinsic=2.0) * 10 ** scene.uniform(at, 0.5, 2.7)
    scene.prior[at] = 1 / SIGNIFICANCE
