"""Between the detector and the fibres' spectra: the profile, resampling, units and the rule for errors."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.survey.constants import SPECTRUM_WAVE

READ_NOISE = 3.0  # electrons
#: A fibre's light lies this many rows below its stored ``trace``, which counts rows from 1. Measured ±0.1.
TRACE_OFFSET = 1.1

_HC = 6.626e-27 * 3e18  # erg Å, as the pipeline rounds it
_EXPOSURE, _MIRROR = 360.0, 5e5  # s and cm²: nominal values, whatever the shot's own
_BINS_AT_ONCE = 1 << 14


def counts_per_flux(wave: Array, throughput: Array | float) -> Array:
    """``calfib_counts`` over ``calfib``: electrons from 1e-17 erg/s/cm², at the throughput of ``wave``."""
    return 1e-17 * wave * _EXPOSURE * _MIRROR * throughput / _HC


def fiber_profile(offset: Array) -> Array:
    """The share of a fibre's light in a row ``offset`` rows from its centre: flat-topped, of FWHM 5.4."""
    return np.exp2(-np.minimum(np.square(np.square(offset / 2.7)), 100)) / 5.364


def bin_columns(wavelength: Array, wave: Array = SPECTRUM_WAVE) -> Array:
    """The fractional column (k, b) of each bin at ``wave``, in fibres whose columns are at ``wavelength``.

    It is NaN for a bin beyond the fibre's ends.
    """
    columns = np.arange(wavelength.shape[1])
    found = [np.interp(wave, fiber, columns, left=np.nan, right=np.nan) for fiber in wavelength]
    return np.array(found, np.float32).reshape(len(wavelength), len(wave))


def resample(values: Array, columns: Array) -> Array:
    """``values`` (..., columns), interpolated at the fractional ``columns`` (..., b); 0 where those are NaN.

    Beside a masked column, which holds 0, a bin takes its other neighbour's value.
    """
    covered = np.isfinite(columns)
    columns = np.where(covered, columns, 0)
    left = np.clip(np.floor(columns), 0, values.shape[-1] - 2)
    low, high = (np.take_along_axis(values, left.astype(np.intp) + step, axis=-1) for step in (0, 1))
    between = np.where((low == 0) | (high == 0), low + high, low + (high - low) * (columns - left))
    return between * covered


def noise_of(electrons: Array) -> Array:
    """The pipeline's error on a bin of ``electrons``: their photons, three rows' read noise, and 3%."""
    electrons = np.maximum(electrons, 0)
    return np.sqrt(electrons + 3 * READ_NOISE**2 + (0.03 * electrons) ** 2)


def count_errors(sky: Array, source: Array) -> Array:
    """`noise_of` the ``sky`` and the smoothed ``source``, which are (..., b) in electrons.

    The source is smoothed by the biweight of 11 bins, or of 3 where that stands out as a line does.
    """
    spectra = np.asarray(source, np.float32).reshape(-1, source.shape[-1])
    smoothed = np.empty_like(spectra)
    for part in blocks(len(spectra), max(1, _BINS_AT_ONCE // spectra.shape[1])):
        narrow, _ = _running_biweight(spectra[part], 3)
        wide, scale = _running_biweight(spectra[part], 11)
        smoothed[part] = np.where(narrow > wide + 1.2 * scale, narrow, wide)
    return noise_of(sky + np.maximum(smoothed.reshape(source.shape), 0))


def _running_biweight(spectra: Array, width: int) -> tuple[Array, Array]:
    """Tukey's biweight location and scale of the non-zero values within ``width`` bins about each."""
    padded = np.pad(spectra, ((0, 0), (width // 2, width // 2)))
    values = np.stack([padded[:, start : start + spectra.shape[1]] for start in range(width)])
    absent = np.where(values == 0, np.float32(1e15), np.float32(0))  # sorts last, and gets no weight
    count = np.count_nonzero(values, axis=0)
    median = _median(values + absent, count)
    deviation = values - median + absent
    spread = np.maximum(_median(np.abs(deviation), count), 1e-3)
    ratio = np.square(np.minimum(np.abs(deviation) / spread, 9))

    weight = np.square(np.maximum(1 - ratio / 6**2, 0))
    location = median + (weight * deviation).sum(axis=0) / np.maximum(weight.sum(axis=0), 1e-20)
    nearness = 1 - ratio / 9**2
    squares = (ratio * np.square(np.square(nearness))).sum(axis=0)
    slope = np.abs((nearness * (5 * nearness - 4)).sum(axis=0))
    scale = spread * np.sqrt(count.astype(np.float32) * squares) / np.maximum(slope, 1e-6)
    return np.where(count > 0, location, 0), scale


def _median(values: Array, count: Array) -> Array:
    """The median of the ``count`` lowest values along the short first axis. Sorts ``values`` in place."""
    # Exchanges between whole planes are several times faster than numpy's sort of so many short rows.
    for sweep in range(len(values)):
        low, high = values[sweep % 2 : -1 : 2], values[sweep % 2 + 1 :: 2]
        least = np.minimum(low, high)
        np.maximum(low, high, out=high)
        low[...] = least
    middle = np.stack([np.maximum(count - 1, 0) // 2, count // 2])
    return np.take_along_axis(values, middle, axis=0).mean(axis=0)
