"""What a calibration is conditional on: S/N, wavelength, width, the continuum over its error, and the seeing.

The seeing enters as ``fiber_share``, the top fibre's share of the light that a point source puts in the
fibres. Each detection has it, and a network's scores follow it far more closely than they follow the noise.

Each measurement is put on a scale of `LEVELS` steps, so that a function of it is a small table.
The scales are part of the format of a stored calibration, and of a stored fit.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.survey.constants import SN_LIMIT

#: The catalog columns from which the measurements come. Only ``sn`` is required.
COLUMNS = ("sn", "wave", "linewidth", "continuum", "continuum_err", "weight", "apcor")
MEASUREMENTS = ("sn", "wave", "linewidth", "continuum_sn", "fiber_share")
#: The columns behind the measurements that are no column themselves, for messages.
RATIOS = {"continuum_sn": "continuum over continuum_err", "fiber_share": "weight over apcor"}
LEVELS = 256
#: A measurement is used if this share of the rows has it. The others then count as typical.
_LEAST_KNOWN = 0.9

#: Each measurement, mapped to 0..1 with most room where candidates are most common.
_SCALES = {
    "sn": lambda sn: 1 - (SN_LIMIT / sn) ** 2,
    "wave": lambda wave: (wave - 3480) / 2040,
    "linewidth": lambda sigma: np.log10(sigma / 1.5),
    "continuum_sn": lambda ratio: 0.5 + np.arctan(ratio / 4) / np.pi,
    "fiber_share": lambda share: np.log(share / 0.12) / np.log(5),
}


def measurements_from(columns: Mapping[str, Array]) -> dict[str, Array]:
    """Those of `MEASUREMENTS` that catalog columns give, as float32 with NaN where unknown."""
    values = {name: np.asarray(columns[name], np.float32) for name in COLUMNS if name in columns}
    measured: dict[str, Array] = {
        name: _positive(values[name]) for name in ("sn", "wave", "linewidth") if name in values
    }
    if "continuum" in values and "continuum_err" in values:
        measured["continuum_sn"] = values["continuum"] / _positive(values["continuum_err"])
    if "weight" in values and "apcor" in values:
        measured["fiber_share"] = _positive(values["weight"]) / _positive(values["apcor"])
    return measured


def _positive(values: Array) -> Array:
    """``values``, with NaN for placeholders such as 0 and -999. They are copied only if there is one."""
    return np.where(values > 0, values, np.float32(np.nan)) if np.any(values <= 0) else values


def well_known(measured: Mapping[str, Array], rows: Array | slice = slice(None)) -> set[str]:
    """The measurements that nearly all of the rows have."""
    known = {name: np.isfinite(values)[rows] for name, values in measured.items()}
    return {
        name for name, mask in known.items() if np.count_nonzero(mask) >= max(1, _LEAST_KNOWN * len(mask))
    }


def level_of(name: str, values: Array, typical: float) -> Array:
    """Each value's step on its scale, as uint8. ``typical`` stands in for NaN."""
    position = _SCALES[name](np.where(np.isfinite(values), values, np.float32(typical)))
    return np.clip(position * LEVELS, 0, LEVELS - 1).astype(np.uint8)
