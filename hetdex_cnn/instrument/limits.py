"""The local flux limit and completeness, as hetdex_api's default model (``v5_simple``) defines them."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.survey.constants import SN_LIMIT

_WAVELENGTH_CORRECTION = (-3.13448, -14.71295, 2.64565, 0.48077, -0.01624)


def flux_limit(noise: Array, wave: Array, linewidth: Array, sn_cut: float = SN_LIMIT) -> Array:
    """``f50``, the true flux that is detected about half the time, in the units of ``noise``.

    ``noise`` is `ExtractedSpectra.noise`, and ``linewidth`` is the line's sigma in Å.
    """
    correction = 1 - np.polyval(_WAVELENGTH_CORRECTION, wave / 4500 - 1)
    return noise * sn_cut * (linewidth + 3.961) / (wave**0.2346 * correction)


def survey_completeness(brightness: Array) -> Array:
    """The share of lines that the survey detects, at ``brightness`` times `flux_limit`."""
    from scipy.special import erf

    return erf(brightness) * erf(brightness**1.875) ** 2.472
