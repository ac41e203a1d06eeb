"""The simulator's free parameters, and the weather and pointing of one observation."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import require_within
from hetdex_cnn.instrument import sky
from hetdex_cnn.instrument.detector import TRACE_OFFSET
from hetdex_cnn.instrument.psf import BETA, PipelinePSF
from hetdex_cnn.synthetic import virus


@dataclass(frozen=True)
class Conditions:
    """The simulator's free parameters.

    Attributes
    ----------
    real_fraction
        The share of the candidates that are real lines, over the whole survey. Deep shots have more.
        A sparse survey ignores it: there the share follows from ``density`` and ``noise_excess``.
    artifact_fraction
        The share of the false candidates that are artifacts; the others are noise peaks. In a sparse
        survey, the number of artifacts that are planted is in proportion to it.
    artifact_tilt
        Scatter (in natural logs) by which each family's share departs from the default mix.
    seeing
        The median FWHM, arcsec.
    sky
        The median sky level, as a multiple of the typical one.
    noise_excess
        The true noise over the noise that the pipeline assumes. Noise peaks multiply quickly with it.
    density
        Lines and artifacts in a sparse survey, as a multiple of the sky's own number.
    source_size
        The FWHM of a Lyman-alpha emitter over that of a star.
    psf_beta
        The power of the true Moffat profile. The pipeline assumes 3.9.
    red_wing
        The share of a line's flux in a red wing: a Gaussian twice as wide, two sigmas to the red.

    Examples
    --------
    >>> hetdex_cnn.Conditions(seeing=2.3, sky=1.6).real_fraction
    0.5
    """

    real_fraction: float = 0.5
    artifact_fraction: float = 0.25
    artifact_tilt: float = 0.0
    seeing: float = 1.8
    sky: float = 1.0
    noise_excess: float = 1.04
    density: float = 1.0
    source_size: float = 1.0
    psf_beta: float = BETA
    red_wing: float = 0.0

    def __post_init__(self) -> None:
        require_within(self, _LIMITS)


_LIMITS = {
    "real_fraction": (0, 1),
    "artifact_fraction": (0, 1),
    "artifact_tilt": (0, 3),
    "seeing": (1.0, 3.2),
    "sky": (0.2, 5),
    "noise_excess": (1, 1.4),
    "density": (0, 300),
    "source_size": (1, 2),
    "psf_beta": (2, 10),
    "red_wing": (0, 0.5),
}


class Shot:
    """What all the IFUs of one observation share.

    Positions within a shot are arcsec east and north of its centre, along a last axis of two.
    """

    def __init__(self, shotid: int, conditions: Conditions, rng: np.random.Generator) -> None:
        self.shotid = shotid
        self.conditions = conditions
        self.seeing = float(np.float32(np.clip(conditions.seeing * rng.lognormal(0, 0.24), 1.2, 3.2)))
        #: At 4540 Å.
        self.throughput = float(np.float32(np.clip(rng.normal(0.135, 0.025), 0.08, 0.19)))
        self.sky_level = conditions.sky * float(np.clip(rng.lognormal(0.05, 0.25), 0.7, 2))
        self.noise_excess = conditions.noise_excess * rng.lognormal(0, 0.015)
        self.trace_offset = TRACE_OFFSET + float(np.clip(rng.normal(0, 0.15), -0.4, 0.4))
        transparency = rng.lognormal(0, 0.06, len(virus.DITHERS))
        #: Each dither's share of the source's light, over their mean.
        self.relflux = (transparency / transparency.mean()).astype(np.float32)
        self.ra = rng.uniform(149.5, 150.7)
        self.dec = rng.uniform(1.6, 2.8)
        # The telescope's altitude is fixed, so it meets the equator once in the east and once in the west.
        side = rng.choice([-1, 1])
        self.structaz = float(np.float32(180 + side * rng.uniform(36, 44)))
        #: The position angle of the IFUs' x axis, which points away from the zenith.
        self.pa = self.structaz - side * 6

    @functools.cached_property
    def pipeline_psf(self) -> PipelinePSF:
        return PipelinePSF(self.seeing, self.structaz)

    def excess(self, wave: Array) -> Array:
        """The true noise over the assumed."""
        return (self.noise_excess * virus.blue_excess(wave)).astype(np.float32)

    def on_sky(self, x: Array | float, y: Array | float) -> Array:
        """Offsets along the IFUs' axes as offsets east and north. With x to the north, y is to the east."""
        sin, cos = np.sin(np.radians(self.pa)), np.cos(np.radians(self.pa))
        return np.stack([x * sin + y * cos, x * cos - y * sin], axis=-1)

    def coordinates(self, position: Array) -> tuple[Array, Array]:
        """Right ascension and declination in degrees."""
        return sky.moved(self.ra, self.dec, position)

    def as_stored(self, position: Array) -> Array:
        """Positions after their coordinates are rounded to float32, which moves them by up to 0.03″."""
        ra, dec = (values.astype(np.float32) for values in self.coordinates(position))
        return sky.offsets(ra, dec, self.ra, self.dec)
