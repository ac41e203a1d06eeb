"""The simulated VIRUS as formulas and a few numbers. ``docs/simulator.md`` gives the source of each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.detector import counts_per_flux

DETECTOR = 1032
COLUMNS = np.arange(DETECTOR)
LINE_SPREAD = 2.3  # Gaussian sigma, Å
FIBER_SPACING, ROW_SPACING = 2.542, 2.203  # arcsec
DITHERS = np.array([[0.0, 0.0], [1.27, -0.73], [1.27, 0.73]])
AMPLIFIERS = ("LU", "LL", "RL", "RU")
FIBER_PITCH = 8.76  # detector rows

#: Each sky line's wavelength, and its height over the continuum.
SKY_PEAKS = {3544: 0.9, 3739: 0.4, 3831: 0.4, 3909: 0.3, 4047: 0.4, 4358: 1.2, 5461: 1.2}
SKY_DIPS = (3534, 3608, 3681, 3767, 3887, 3935, 3969)
METEOR_LINES = (3580, 3730, 3835, 3934, 3968, 4227, 5175)

#: The 448 fibre centres of an IFU, arcsec, in their order on the detectors: 23 rows of 19 or 20.
FIBERS = np.array(
    [
        ((i - (18 + row % 2) / 2) * FIBER_SPACING, (row - 11) * ROW_SPACING)
        for row in range(23)
        for i in range(19 + row % 2)
    ]
)
#: The sky that the three dithers of an IFU cover, arcsec².
IFU_AREA = len(FIBERS) * FIBER_SPACING * ROW_SPACING


def wavelength(column: Array) -> Array:
    """Å at a detector column: 2.0 Å a pixel in the blue, 1.87 at the red end."""
    return 3486.7 + column * (1.985 + column * (6.5e-5 - 8.1e-8 * column))


def bumps(wave: Array, centres: Sequence[float], sigma: float, heights: Sequence[float] | float = 1) -> Array:
    """A sum of Gaussians of the given peak heights."""
    return (np.exp(-0.5 * ((np.asarray(wave)[..., None] - centres) / sigma) ** 2) * heights).sum(axis=-1)


# The curves below are read so often that they are tabulated, well past the detector's ends.
_COLUMNS = np.arange(-200.0, DETECTOR + 200)
_COLUMN_WAVE = wavelength(_COLUMNS)
_WAVE = np.arange(3300.0, 5700.0, 0.5)
_SKY = np.interp(_WAVE, [3550, 3800, 4500, 5000, 5400], [75, 130, 160, 140, 120]) * (
    1 + bumps(_WAVE, list(SKY_PEAKS), 3.0, list(SKY_PEAKS.values())) - bumps(_WAVE, SKY_DIPS, 6.0, 0.35)
)
_EXCESS = np.interp(_WAVE, [3500, 3800, 4300, 4500], [1.025, 1.017, 1.013, 1]) + bumps(
    _WAVE, SKY_DIPS, 9.0, 0.01
)


def column_of(wave: Array) -> Array:
    """The detector column on which a wavelength falls."""
    return np.interp(wave, _COLUMN_WAVE, _COLUMNS)


def dispersion(wave: Array) -> Array:
    """Å in a column."""
    column = column_of(wave)
    return wavelength(column + 0.5) - wavelength(column - 0.5)


def sky(wave: Array) -> Array:
    """Electrons in one fibre, column and exposure, under a typical sky."""
    return np.interp(wave, _WAVE, _SKY)


def blue_excess(wave: Array) -> Array:
    """The factor by which the shot's noise excess grows in the blue, and again in the sky's dips."""
    return np.interp(wave, _WAVE, _EXCESS)


def column_noise(sky_electrons: Array, read_noise: Array | float) -> Array:
    """The photon and read noise of a fibre's extracted column, electrons.

    With the profile p over the rows, the two factors are Σp³/(Σp²)² and 1/Σp².
    """
    return np.sqrt(1.05 * sky_electrons + 6.3 * np.square(read_noise))


def throughput(wave: Array, at_4540: float) -> Array:
    """The share of light detected at each wavelength, given that at 4540 Å."""
    curve = np.interp(wave, [3500, 3800, 4000, 4540, 5000, 5500], [0.03, 0.095, 0.127, 0.16, 0.156, 0.13])
    return at_4540 * curve / 0.16


def electrons_per_flux(wave: Array, throughput_at_4540: float) -> Array:
    """Electrons in one exposure from 1e-17 erg/s/cm², before fibre losses."""
    return counts_per_flux(wave, throughput(wave, throughput_at_4540))
