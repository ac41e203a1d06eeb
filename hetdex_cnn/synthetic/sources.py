"""The candidates' families: real lines from their luminosity functions, and how often each is detected.

The quick sampler takes from here which families, wavelengths and widths to draw. What a candidate then
looks like is the pipeline's affair. The rates' constants are those of the blind search in `sparse`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.detector import READ_NOISE
from hetdex_cnn.instrument.extraction import BIN
from hetdex_cnn.instrument.fit import SEARCH_WIDTH
from hetdex_cnn.instrument.psf import fwhm_at
from hetdex_cnn.survey.constants import LYMAN_ALPHA, redshift
from hetdex_cnn.survey.sky import REDSHIFTS, luminosity
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.artifacts import ARTIFACTS
from hetdex_cnn.synthetic.ifu import Conditions, SimulatedShot

OII = 3727.8  # Å
#: No line is fainter or brighter, 1e-17 erg/s/cm². The faintest have an S/N near 2 in a typical shot.
FAINTEST, BRIGHTEST = 4.0, 500.0


@functools.cache
def _volumes() -> Array:
    """At each of `REDSHIFTS`: Mpc³ for each arcsec² and unit of redshift."""
    from astropy.cosmology import Planck18

    return Planck18.differential_comoving_volume(REDSHIFTS).to_value("Mpc3 / arcsec2")


def luminosity_function(erg_per_s: Array, z: Array) -> Array:
    """Lyman-alpha emitters for each Mpc³ and unit of ln L, at `Conditions.density` 1.

    It is a Schechter function, with a power-law tail for AGN and blends. Its knee lies where the
    candidates' fall with S/N puts it, at a third of the published ones.
    """
    x = erg_per_s / np.interp(z, [2.06, 3.10], [1.6e42, 1.85e42])
    return 0.06 * x ** (1 - 1.65) * (np.exp(-x) + 0.02 / (1 + x) ** 1.6)


def _lae_counts(wave: Array, flux: Array) -> Array:
    per_mpc3 = luminosity_function(luminosity(wave, flux), redshift(wave))
    return per_mpc3 * np.interp(redshift(wave), REDSHIFTS, _volumes()) / LYMAN_ALPHA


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

    def fwhm(self, shot: SimulatedShot) -> float:
        """The size of these sources on the sky in a shot, in arcseconds."""
        return shot.seeing * (self.size or shot.conditions.source_size)


POPULATIONS = {
    "lae": Population(_lae_counts, 2.4, None, None),
    "oii": Population(_oii_counts, 2.0, 1.3, (0.5, 2.7)),
}

#: The centres of the 2 Å cells in which candidates' wavelengths are drawn.
WAVE = np.arange(3505.0, 5496.0, 2.0)


#: Every family. A family's number is its place here.
NAMES = [*POPULATIONS, "noise", *ARTIFACTS]
NOISE = NAMES.index("noise")
IS_REAL = np.isin(NAMES, list(POPULATIONS))


def draw_wavelengths(weights: Array, n: int, rng: np.random.Generator) -> Array:
    """``n`` wavelengths, as common as the ``weights`` over `WAVE`."""
    return rng.choice(WAVE, n, p=weights / weights.sum()) + rng.uniform(-1, 1, n)


def choose(weights: Array, rng: np.random.Generator, draws: int = 1) -> Array:
    """(n, draws): indices into each row of ``weights`` (n, m), in proportion to it."""
    total = np.cumsum(weights, axis=1)
    return (total[:, None] < rng.random((len(total), draws, 1)) * total[:, None, -1:]).sum(axis=-1)


#: Half of the lines are detected if their S/N without noise is this. It is under the catalog's limit,
#: since the fit's free position, centre and width find some noise to add.
_LINE_LIMIT = 4.55
#: The same for a peak of the noise, whose error the pipeline raises as it does a line's.
_NOISE_LIMIT = 4.85
#: The search's S/N for a peak of one standard deviation.
_SN_PER_SIGMA = 0.946
#: The search's independent trials, for each Å and each of the PSF's `_image_area`.
_TRIALS = 0.032
_LOG_FLUX, _LOG_STEP = np.linspace(np.log(FAINTEST), np.log(BRIGHTEST), 48, retstep=True)
#: For sums over the spectrum, where its finer structure does not matter.
_COARSE = WAVE[5::12]


def _image_area(fwhm: Array | float) -> Array | float:
    """The area, in arcsec², of the noise under an image as the fibres see it."""
    return 1.9 + 3.2 * fwhm**2


def _weighting(wave: Array) -> Array:
    """The pipeline's weights add up to over 1 in the blue, which lowers every S/N there by this factor."""
    return np.interp(wave, [3500, 3750, 4000, 4500], [0.965, 0.983, 0.994, 1])


def _scatter(shot: SimulatedShot, wave: Array) -> Array:
    """The standard deviation of the search's S/N on blank sky.

    Where the columns are narrower than the bins, a line covers more of them than its error allows for.
    """
    return _SN_PER_SIGMA * _weighting(wave) * shot.excess(wave) * np.sqrt(virus.dispersion(wave) / BIN)


def noise_peaks(shot: SimulatedShot, wave: Array) -> Array:
    """Noise peaks in the catalog, for each IFU and Å."""
    height = _NOISE_LIMIT / _scatter(shot, wave)
    return _TRIALS * virus.IFU_AREA / _image_area(shot.seeing) * height**2 * np.exp(-(height**2) / 2)


def lines(shot: SimulatedShot, population: Population, wave: Array, width: Array | float) -> Array:
    """Lines in the catalog, for each IFU and Å, were all of the Gaussian sigma ``width``."""
    fiber_area, cell = np.pi * 0.75**2, virus.IFU_AREA / len(virus.FIBERS) / len(virus.DITHERS)
    shares = fiber_area / np.sqrt(cell * _image_area(fwhm_at(wave, population.fwhm(shot))))
    noise = virus.column_noise(shot.sky_level * virus.sky(wave), READ_NOISE)
    # The search sums six bins of noise, with a template that a line of another width fits less well.
    match = np.sqrt(2 / (1 + (width / SEARCH_WIDTH) ** 2))
    electrons = virus.electrons_per_flux(wave, shot.throughput)
    sn_per_flux = 0.95 * electrons * shares * match * _weighting(wave) / (noise * np.sqrt(6))
    flux = np.exp(_LOG_FLUX)
    detected = ndtr((sn_per_flux[..., None] * flux - _LINE_LIMIT) / _scatter(shot, wave)[..., None])
    return virus.IFU_AREA * _LOG_STEP * (population.counts(wave[..., None], flux) * detected).sum(axis=-1)


def _typical_lines(shot: SimulatedShot, population: Population, wave: Array) -> Array:
    return lines(shot, population, wave, np.hypot(virus.LINE_SPREAD, population.intrinsic_width))


def per_ifu(shot: SimulatedShot) -> Array:
    """The expected number in an IFU's catalog of each population at density 1, and then of noise peaks."""
    of_wave = [_typical_lines(shot, population, _COARSE) for population in POPULATIONS.values()]
    return np.mean([*of_wave, noise_peaks(shot, _COARSE)], axis=1) * np.ptp(WAVE)


def family_shares(shots: Sequence[SimulatedShot], conditions: Conditions, mix: dict[str, float]) -> Array:
    """(shots, families): each shot's share of each family.

    Over all the shots, the shares are those of the ``conditions`` and of the ``mix`` of artifacts. Among
    them, lines and noise peaks follow each shot's depth and noise, and artifacts follow neither.
    """
    rates = np.ones((len(shots), len(NAMES)))
    rates[:, : NOISE + 1] = [per_ifu(shot) for shot in shots]
    real = rates[:, IS_REAL].sum(axis=0)
    false = [
        1 - conditions.artifact_fraction,
        *(conditions.artifact_fraction * mix[name] for name in ARTIFACTS),
    ]
    wanted = np.r_[
        conditions.real_fraction * real / real.sum(), (1 - conditions.real_fraction) * np.array(false)
    ]
    # Iterative proportional fitting: scale the families and the shots in turn.
    shares = rates
    for _ in range(100):
        shares = shares * wanted / np.maximum(shares.mean(axis=0), 1e-300)
        shares /= shares.sum(axis=1, keepdims=True)
    return shares


def draw_lines(shot: SimulatedShot, family: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """A wavelength for a candidate of each ``family``, and a true width for the real ones, both in Å."""
    wave, width = np.empty(len(family)), np.zeros(len(family))
    for number in np.unique(family):
        name, at = NAMES[number], np.flatnonzero(family == number)
        if name in POPULATIONS:
            population = POPULATIONS[name]
            wave[at] = draw_wavelengths(_typical_lines(shot, population, WAVE), len(at), rng)
            # Narrow lines are the easier to detect.
            widths = population.draw_widths((len(at), 32), rng)
            chosen = choose(lines(shot, population, wave[at, None], widths), rng)
            width[at] = np.take_along_axis(widths, chosen, axis=1)[:, 0]
        else:
            weights = noise_peaks(shot, WAVE) if number == NOISE else ARTIFACTS[name].wavelengths(WAVE)
            wave[at] = draw_wavelengths(weights, len(at), rng)
    return wave, width
