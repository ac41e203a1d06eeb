"""Real lines: Lyman-alpha emitters from a luminosity function, and [O II] galaxies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.fit import unit_line
from hetdex_cnn.survey.constants import LYMAN_ALPHA, redshift
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.shot import Shot

OII = 3727.8  # Å
#: No line is fainter or brighter, 1e-17 erg/s/cm². The faintest have an S/N near 2 in a typical shot.
FAINTEST, BRIGHTEST = 4.0, 500.0


@functools.cache
def _cosmology() -> tuple[Array, Array, Array]:
    """Redshifts, with their luminosity distances (cm) and Mpc³ for each arcsec² and unit of redshift."""
    from astropy.cosmology import Planck18

    z = np.linspace(1.7, 3.8, 43)
    volume = Planck18.differential_comoving_volume(z).to_value("Mpc3 / arcsec2")
    return z, Planck18.luminosity_distance(z).to_value("cm"), volume


def luminosity(wave: Array, flux: Array) -> Array:
    """The luminosity in erg/s of a Lyman-alpha line seen at ``wave`` Å with ``flux`` 1e-17 erg/s/cm²."""
    z, distance, _ = _cosmology()
    return 4 * np.pi * np.interp(redshift(wave), z, distance) ** 2 * 1e-17 * flux


def luminosity_function(erg_per_s: Array, z: Array) -> Array:
    """Lyman-alpha emitters for each Mpc³ and unit of ln L, at `Conditions.density` 1.

    It is a Schechter function, with a power-law tail for AGN and blends. Its knee lies where the
    candidates' fall with S/N puts it, at a third of the published ones.
    """
    x = erg_per_s / np.interp(z, [2.06, 3.10], [1.6e42, 1.85e42])
    return 0.06 * x ** (1 - 1.65) * (np.exp(-x) + 0.02 / (1 + x) ** 1.6)


def _lae_counts(wave: Array, flux: Array) -> Array:
    z, _, volume = _cosmology()
    per_mpc3 = luminosity_function(luminosity(wave, flux), redshift(wave))
    return per_mpc3 * np.interp(redshift(wave), z, volume) / LYMAN_ALPHA


def _oii_counts(wave: Array, flux: Array) -> Array:
    """In proportion to the redshift, and falling with flux less steeply than the LAEs."""
    return 2.2e-7 * (wave / OII - 1).clip(0, None) * (flux / 10) ** -2 / (1 + (5 / flux) ** 2)


class Population(NamedTuple):
    """One kind of real line."""

    #: Of wavelength and flux: lines for each arcsec², Å and unit of ln(flux).
    counts: Callable[[Array, Array], Array]
    #: The median Gaussian sigma before the instrument broadens it, Å.
    intrinsic_width: float
    #: The FWHM of its image over that of a star; None for `Conditions.source_size`.
    size: float | None
    #: The range of its continuum, in the decimal log of electrons a column; None if it has none.
    continuum: tuple[float, float] | None

    def planted_counts(self, wave: Array, flux: Array) -> Array:
        """`counts`, and zero outside the range of fluxes that is simulated."""
        return self.counts(wave, flux) * ((flux >= FAINTEST) & (flux <= BRIGHTEST))

    def draw_widths(self, shape: int | tuple[int, ...], rng: np.random.Generator) -> Array:
        """Gaussian sigmas as they reach the detector, Å."""
        intrinsic = self.intrinsic_width * 10 ** rng.normal(0, 0.25, shape)
        return np.hypot(virus.LINE_SPREAD, intrinsic).clip(0, 13)

    def draw_continuum(self, n: int, rng: np.random.Generator) -> Array:
        """Electrons in a column, over all fibres."""
        return 10 ** rng.uniform(*self.continuum, n) if self.continuum else np.zeros(n)

    def fwhm(self, shot: Shot) -> float:
        """The size of these sources on the sky in a shot, in arcseconds."""
        return shot.seeing * (self.size or shot.conditions.source_size)


POPULATIONS = {
    "lae": Population(_lae_counts, 2.4, None, None),
    "oii": Population(_oii_counts, 2.0, 1.3, (0.5, 2.7)),
}


def line_profile(from_centre: Array, sigma: Array, red_wing: float) -> Array:
    """The flux for each 2 Å of a line of unit flux, at ``from_centre`` Å."""
    core = unit_line(from_centre, sigma)
    if not red_wing:
        return core
    return (1 - red_wing) * core + red_wing * unit_line(from_centre - 2 * sigma, 2 * sigma)
