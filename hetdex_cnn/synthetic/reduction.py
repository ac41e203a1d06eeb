"""The survey's reduction of sky-subtracted pixels to calibrated fibre spectra.

Whole frames and the quick sampler's stamps both go through it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.detector import count_errors, noise_of, resample
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.ifu import Ifu

#: A column is rejected, with its two neighbours, if it fits the fibre's profile worse than this.
_WORST_CHI2 = 10


class Extracted(NamedTuple):
    """Arrays of (..., detector columns)."""

    #: Electrons; zero where rejected.
    counts: Array
    #: The reduced chi-square of the column against the fibre's profile.
    chi2: Array
    rejected: Array


def extract(pixels: Array, profile: Array, variance: Array, rejected: Array) -> Extracted:
    """Fit the fibre's ``profile`` to each column of ``pixels``, which are (..., rows, columns).

    ``rejected`` (..., columns) marks the columns that are known to be bad beforehand.
    """
    counts = (profile * pixels).sum(axis=-2) / (profile * profile).sum(axis=-2)
    misfit = pixels - profile * counts[..., None, :]
    chi2 = (misfit * misfit / variance).sum(axis=-2) / (pixels.shape[-2] - 1)
    bad = chi2 > _WORST_CHI2
    rejected = rejected | bad
    rejected[..., 1:] |= bad[..., :-1]
    rejected[..., :-1] |= bad[..., 1:]
    return Extracted(counts * ~rejected, chi2 * ~rejected, rejected)


def calibrate(
    ifu: Ifu, exposed: Array, counts: Array, first: Array | int, wave: Array, lit: int | None = None
) -> tuple[Array, Array]:
    """``calfib`` and ``calfibe`` in the bins at ``wave``, 1e-17 erg/s/cm² per bin.

    ``counts`` (..., columns) belong to the ``exposed`` fibres (..., 1), and begin at the detector
    column ``first``. With ``lit``, only so many fibres, from the first, have errors that follow their data.
    """
    column = (ifu.column(exposed, wave) - first).astype(np.float32)
    counts = resample(counts, np.where((column >= 0) & (column <= counts.shape[-1] - 1), column, np.nan))
    sky = ifu.sky(exposed, wave)
    # The pipeline's rule allows too little for read noise, and the survey inflates it with maps that
    # it does not store. Ours make it exact on blank sky, which leaves the rest to the noise excess.
    errors = virus.column_noise(sky, ifu.read_noise[exposed]) * (counts != 0)
    source = counts / ifu.fiber_to_fiber(exposed, wave)
    some = np.s_[..., :lit, :]
    errors[some] *= count_errors(sky[some], source[some]) / noise_of(sky[some])
    gain = ifu.gain(exposed, wave)
    return counts / gain, errors / gain
