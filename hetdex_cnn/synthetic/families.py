"""Which kinds of candidate there are, how common each is, and at which wavelengths it turns up."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from hetdex_cnn.aliases import Array
from hetdex_cnn.synthetic import artifacts, sources
from hetdex_cnn.synthetic import instrument as virus
from hetdex_cnn.synthetic.scene import Scene
from hetdex_cnn.synthetic.shot import Conditions, Shot

WAVE = np.arange(3505.0, 5496.0, 2.0)


class Family(NamedTuple):
    draw: Callable[[Scene, Array], None]
    #: Its weight among the real lines, or among the artifacts.
    share: float
    wavelengths: Callable[[Shot, Array], Array] = lambda shot, wave: np.ones(len(wave))
    real: bool = False


def _noise_peaks(shot: Shot, wave: Array) -> Array:
    return ndtr(-sources.DETECTION_LIMIT / virus.noise_excess(wave))


FAMILIES = {
    "lae": Family(sources.lae, 0.88, sources.lae_wavelengths, real=True),
    "oii": Family(sources.oii, 0.12, lambda shot, wave: (wave - sources.OII).clip(0, None), real=True),
    "noise": Family(artifacts.noise, 0, _noise_peaks),
    "cosmic_masked": Family(artifacts.cosmic_masked, 2),
    "cosmic": Family(artifacts.cosmic, 6),
    "hot_pixel": Family(artifacts.hot_pixel, 3),
    "hot_column": Family(artifacts.hot_column, 3),
    "charge_trap": Family(artifacts.charge_trap, 3),
    "flat_defect": Family(artifacts.flat_defect, 3),
    "sky_residual": Family(
        artifacts.sky_residual, 6, lambda shot, wave: virus.bumps(wave, list(virus.SKY_PEAKS), 2)
    ),
    "interference": Family(artifacts.interference, 2),
    "bad_amplifier": Family(artifacts.bad_amplifier, 2),
    "continuum": Family(artifacts.continuum, 3),
    "meteor": Family(artifacts.meteor, 2, lambda shot, wave: virus.bumps(wave, virus.METEOR_LINES, 1.5)),
    "edge": Family(artifacts.edge, 2, lambda shot, wave: 1.0 * ((wave < 3528) | (wave > 5480))),
}
NAMES = list(FAMILIES)
IS_REAL = np.array([family.real for family in FAMILIES.values()])


def family_shares(conditions: Conditions, rng: np.random.Generator) -> Array:
    """The share of the candidates in each family, for a whole survey."""
    shares = np.array([family.share for family in FAMILIES.values()], float)
    false = np.where(IS_REAL, 0, shares * rng.lognormal(0, conditions.artifact_tilt, len(shares)))
    false *= conditions.artifact_fraction / false.sum()
    false[NAMES.index("noise")] = 1 - conditions.artifact_fraction
    return np.where(IS_REAL, shares * conditions.real_fraction, false * (1 - conditions.real_fraction))


def draw_wavelengths(shot: Shot, family: Array, rng: np.random.Generator) -> Array:
    wave = np.empty(len(family))
    for number in np.unique(family):
        weights, at = FAMILIES[NAMES[number]].wavelengths(shot, WAVE), family == number
        wave[at] = rng.choice(WAVE, at.sum(), p=weights / weights.sum())
    return wave + rng.uniform(-1, 1, len(wave))
