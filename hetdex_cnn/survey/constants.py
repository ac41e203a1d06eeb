"""The survey's constants, and the paper's two regimes of S/N."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.core.aliases import Array

LYMAN_ALPHA = 1215.67  # Å
FIBERS_PER_AMPLIFIER = 112
#: The grid of the 1D spectra, Å.
SPECTRUM_WAVE = 3470.0 + 2.0 * np.arange(1036)
#: The catalog's lowest S/N, and the top of the paper's low-S/N regime.
SN_LIMIT, SN_SPLIT = 4.8, 5.5
#: The redshifts that round to 1.88 to 3.52. They hold all the survey's LAEs, which run from 3510 to 5496 Å.
REDSHIFT_RANGE = (1.875, 3.525)
#: The ids of hdr3 and later releases begin here. Those of hdr2.1 are in no current catalog.
FIRST_CURRENT_ID = 3_000_000_000


def regimes(sn: Array) -> dict[str, Array]:
    """The paper's S/N regimes as masks. An unknown S/N counts as combined only; one below 4.8 in none."""
    sn = np.asarray(sn, np.float32)
    return {"high": sn > SN_SPLIT, "low": (sn >= SN_LIMIT) & (sn <= SN_SPLIT), "combined": ~(sn < SN_LIMIT)}


def redshift(wave: Array) -> Array:
    """The redshift of a line at ``wave`` Å, if it is Lyman-alpha."""
    return wave / LYMAN_ALPHA - 1


def in_redshift_range(z: Array) -> Array:
    """True within `REDSHIFT_RANGE`."""
    return (z >= REDSHIFT_RANGE[0]) & (z < REDSHIFT_RANGE[1])


def is_continuum_id(detectid: Array) -> Array:
    """True for the ids of stars and other continuum sources, which begin 309, 409 and so on."""
    return np.isin(detectid // 10**7, (219, 309, 409, 509))
