"""VIRUS as formulas and a few numbers. ``docs/simulator.md`` gives the source of each."""

from __future__ import annotations

import functools

import numpy as np

from hetdex_cnn.aliases import Array

DETECTOR = 1032
READ_NOISE = 3.0  # electrons
LINE_SPREAD = 2.3  # Gaussian sigma, Å
FIBER_RADIUS, APERTURE = 0.75, 3.5  # arcsec
FIBER_SPACING = 2.542
DITHERS = np.array([[0.0, 0.0], [1.27, -0.73], [1.27, 0.73]])
AMPLIFIERS = ("LU", "LL", "RL", "RU")
FIBER_PITCH = 8.76  # detector rows
#: A fibre's light lies this many rows below its stored trace.
TRACE_OFFSET = 1.1
MOFFAT_BETA = 3.0

SKY_PEAKS = {3544: 0.9, 3739: 0.4, 3831: 0.4, 3909: 0.3, 4047: 0.4, 4358: 1.2, 5461: 1.2}
SKY_DIPS = (3534, 3608, 3681, 3767, 3887, 3935, 3969)
METEOR_LINES = (3580, 3730, 3835, 3934, 3968, 4227, 5175)

#: The 448 fibre centres of an IFU, arcsec, in their order on the detectors: 23 rows of 19 or 20.
FIBERS = np.array(
    [
        ((i - (18 + row % 2) / 2) * FIBER_SPACING, (row - 11) * 2.203)
        for row in range(23)
        for i in range(19 + row % 2)
    ]
)
_COLUMNS = np.arange(-200.0, DETECTOR + 200)


def wavelength(column: Array) -> Array:
    """Å at a detector column: 2.0 Å a pixel in the blue, 1.87 at the red end."""
    return 3486.7 + column * (1.985 + column * (6.5e-5 - 8.1e-8 * column))


def column_of(wave: Array) -> Array:
    return np.interp(wave, wavelength(_COLUMNS), _COLUMNS)


def dispersion(wave: Array) -> Array:
    column = column_of(wave)
    return wavelength(column + 0.5) - wavelength(column - 0.5)


def bumps(wave: Array, centres: tuple | list, sigma: float, heights: Array | list | float = 1.0) -> Array:
    """A sum of Gaussians of the given peak heights."""
    return (np.exp(-0.5 * ((np.asarray(wave)[..., None] - centres) / sigma) ** 2) * heights).sum(axis=-1)


def sky(wave: Array) -> Array:
    """Electrons in one fibre, column and exposure, under a typical sky."""
    level = np.interp(wave, [3550, 3800, 4500, 5000, 5400], [75, 130, 160, 140, 120])
    return level * (
        1 + bumps(wave, list(SKY_PEAKS), 3.0, list(SKY_PEAKS.values())) - bumps(wave, SKY_DIPS, 6.0, 0.35)
    )


def noise_excess(wave: Array) -> Array:
    """The true noise over the pipeline's estimate: 4% everywhere, and 14% in the sky's blue dips."""
    return 1.04 + bumps(wave, SKY_DIPS, 9.0, 0.10)


def electrons_per_flux(wave: Array, throughput: Array | float) -> Array:
    """Electrons in one exposure from 1e-17 erg/s/cm², before fibre losses; ``throughput`` is at 4540 Å."""
    shape = (
        np.interp(wave, [3500, 3800, 4000, 4540, 5000, 5500], [0.03, 0.095, 0.127, 0.16, 0.156, 0.13]) / 0.16
    )
    return 1e-17 * 5e5 * 360 * throughput * shape / (1.98645e-8 / wave)


def refraction(wave: Array) -> Array:
    """How far the atmosphere moves a source along the IFU's x axis, arcsec."""
    return np.interp(wave, [3500, 4000, 4500, 5000, 5500], [-0.74, -0.40, 0.0, 0.08, 0.20])


def profile(offset: Array) -> Array:
    """The share of a fibre's light in a row ``offset`` rows from its centre: flat-topped, FWHM 5.4."""
    return np.exp(-np.log(2) * np.square(np.square(offset / 2.7))) / 5.364


@functools.cache
def _fraction_table(seeing: float) -> tuple[Array, Array]:
    alpha = seeing / (2 * np.sqrt(2 ** (1 / MOFFAT_BETA) - 1))
    steps = np.arange(200) + 0.5  # a sunflower covers the fibre evenly
    points = FIBER_RADIUS * np.sqrt(steps / 200) * np.exp(2.399963j * steps)
    distance = np.linspace(0, 10, 201)
    moffat = (1 + np.abs(distance[:, None] - points) ** 2 / alpha**2) ** -MOFFAT_BETA
    return distance, moffat.mean(axis=1) * (MOFFAT_BETA - 1) * (FIBER_RADIUS / alpha) ** 2


def fiber_fraction(distance: Array, seeing: float) -> Array:
    """The share of a point source's light that a fibre ``distance`` arcsec away takes, for a Moffat PSF."""
    return np.interp(distance, *_fraction_table(round(seeing, 2)))
