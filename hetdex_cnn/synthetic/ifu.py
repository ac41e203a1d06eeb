"""What is observed: a survey's conditions, a shot's weather and pointing, and one IFU in that shot."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from scipy.spatial import cKDTree

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import require_within
from hetdex_cnn.instrument.detector import READ_NOISE, TRACE_OFFSET
from hetdex_cnn.instrument.psf import BETA, PipelinePSF, TruePSF
from hetdex_cnn.instrument.stamp import Stamps
from hetdex_cnn.survey import sky
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER
from hetdex_cnn.synthetic import virus


def _ranged(default: float, low: float, high: float) -> Any:
    return dataclasses.field(default=default, metadata={"range": (low, high)})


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
    lasting_faults
        With several ``visits``: the share of the hot pixels, hot columns and charge traps that are on the
        same pixels whenever that IFU returns to the field.

    Examples
    --------
    >>> hetdex_cnn.Conditions(seeing=2.3, sky=1.6).real_fraction
    0.5
    """

    real_fraction: float = _ranged(0.5, 0, 1)
    artifact_fraction: float = _ranged(0.25, 0, 1)
    artifact_tilt: float = _ranged(0.0, 0, 3)
    seeing: float = _ranged(1.8, 1.0, 3.2)
    sky: float = _ranged(1.0, 0.2, 5)
    noise_excess: float = _ranged(1.04, 1, 1.4)
    density: float = _ranged(1.0, 0, 300)
    source_size: float = _ranged(1.0, 1, 2)
    psf_beta: float = _ranged(BETA, 2, 10)
    red_wing: float = _ranged(0.0, 0, 0.5)
    lasting_faults: float = _ranged(0.3, 0, 1)

    def __post_init__(self) -> None:
        require_within(self, {field.name: field.metadata["range"] for field in dataclasses.fields(self)})


class ConditionKeywords(TypedDict, total=False):
    """The fields of `Conditions` as keywords, for type checkers. None leaves a field as it is."""

    real_fraction: float | None
    artifact_fraction: float | None
    artifact_tilt: float | None
    seeing: float | None
    sky: float | None
    noise_excess: float | None
    density: float | None
    source_size: float | None
    psf_beta: float | None
    red_wing: float | None
    lasting_faults: float | None


MOST_IN_A_SHOT = 78  # IFUs
IFU_SPACING = 100.0  # arcsec
#: The slot of a shot's first IFU.
IFU_SLOT = 21


class SimulatedShot:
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
        #: The recorded positions less the true ones, arcsec east and north.
        self.astrometric_error = np.zeros(2)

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

    def in_plane(self, position: Array) -> Array:
        """The inverse of `on_sky`, which is a reflection and so undoes itself."""
        return self.on_sky(position[..., 0], position[..., 1])

    def ifu_slot(self, number: int) -> int:
        return IFU_SLOT + number

    def ifu_centre(self, number: int) -> Array:
        return IFU_SPACING * np.array([number % 4, number // 4])

    def coordinates(self, position: Array) -> tuple[Array, Array]:
        """Right ascension and declination in degrees, as the survey records them."""
        return sky.moved(self.ra, self.dec, position)

    def true_coordinates(self, position: Array) -> tuple[Array, Array]:
        return self.coordinates(position - self.astrometric_error)

    def as_stored(self, position: Array) -> Array:
        """Positions after their coordinates are rounded to float32, which moves them by up to 0.03″."""
        ra, dec = (values.astype(np.float32) for values in self.coordinates(position))
        return sky.offsets(ra, dec, self.ra, self.dec)


#: No point has more fibres than this within the pipeline's aperture.
MOST_FIBERS = 24
_DEAD_SHARE = 0.005
#: The sky model's error, as a share of the sky: once for a whole frame, and once more for each fibre.
_SKY_ERROR = 0.005
#: A stamp's first rows belong to its fibre alone. The next may be shared, and the last is the next fibre's.
OWN_ROWS = 7

#: `TruePSF`, remembering the last few.
true_psf = functools.lru_cache(16)(TruePSF)


@dataclass(frozen=True)
class PointSources(Stamps):
    """``n`` points of an IFU's data cube, each with the stamps of ``k`` fibres, the nearest first."""

    wave: Array  #: (n,) Å
    exposed: Array  #: (n, k): the fibres, as `Ifu` numbers them
    fiber: Array  #: (n, k): 112 times the amplifier's number, plus ``fibidx``
    dither: Array  #: (n, k) 0 to 2
    offset: Array  #: (n, k, 2): the fibre less the point, arcsec east and north
    next_offset: Array  #: (n, k, 2): ``offset`` of the next fibre up the detector
    next_trace: Array  #: (n, k): its ``trace``; 100 rows higher if there is none

    def __len__(self) -> int:
        return len(self.wave)

    def __getitem__(self, rows: Array) -> PointSources:
        return PointSources(*(values[rows] for values in vars(self).values()))

    @property
    def on_detector(self) -> Array:
        """(n, k, 1, 108): which of the stamps' columns exist."""
        columns = self.pixels()[1]
        return (columns >= 0) & (columns < virus.DETECTOR)

    def in_frames(self) -> tuple[Array, Array]:
        """Indices (n, k, 9, 108) of the stamps into the IFU's flat frames, and which are on the detector."""
        rows, columns = self.pixels()
        frame = (self.exposed // FIBERS_PER_AMPLIFIER)[..., None, None]
        starts = ((frame * virus.DETECTOR + rows) * virus.DETECTOR).astype(np.int32)
        index = starts + columns.clip(0, virus.DETECTOR - 1).astype(np.int32)
        return index, np.broadcast_to(self.on_detector, index.shape)


class Ifu:
    """Three dithers of the shot's IFU ``number``, of whose four amplifiers the first ``amplifiers`` work.

    Each fibre is exposed three times. ``exposed`` always means row numbers in the order of the shot
    file: by amplifier, then dither, then fibre. Arrays of them broadcast against columns or wavelengths.
    """

    def __init__(
        self, shot: SimulatedShot, rng: np.random.Generator, number: int = 0, amplifiers: int = 4
    ) -> None:
        self.shot = shot
        self.number = number
        shape = (amplifiers, len(virus.DITHERS), FIBERS_PER_AMPLIFIER)
        self.amplifier, self.dither, self.fibidx = np.indices(shape).reshape(3, -1)
        #: From 0 to 447.
        self.fiber = self.amplifier * FIBERS_PER_AMPLIFIER + self.fibidx
        #: The IFU's centre in the focal plane, arcsec.
        self.centre = shot.ifu_centre(number)
        in_plane = self.centre + virus.FIBERS[self.fiber] + virus.DITHERS[self.dither]
        self.position = shot.as_stored(shot.on_sky(*in_plane.T))
        self._tree = cKDTree(self.position)
        self._draw_optics(rng)
        self._draw_response(rng)
        self.draw_sky_error(rng)

    def _draw_optics(self, rng: np.random.Generator) -> None:
        steps = rng.normal(virus.FIBER_PITCH, 0.12, (4, FIBERS_PER_AMPLIFIER))
        steps[:, [38, 75]] *= 2
        self._row = (np.cumsum(steps, axis=1) + rng.uniform(6, 12, (4, 1))).ravel()[self.fiber]
        height = self._row / virus.DETECTOR * 2 - 1
        self._bow = 4 * height
        self._wave_shift = 6 * height**2 - 2 + rng.normal(0, 2, 4)[self.amplifier]

    def _draw_response(self, rng: np.random.Generator) -> None:
        fibers = len(virus.FIBERS)
        self.read_noise = (READ_NOISE * rng.uniform(0.96, 1.07, 4)).astype(np.float32)[self.amplifier]
        self.dead = (rng.random(fibers) < _DEAD_SHARE)[self.fiber]
        # Levels, and slopes from the middle of the spectrum to its end.
        self._fiber_curve = rng.normal([1, 0], [0.06, 0.03], (fibers, 2)).astype(np.float32)[self.fiber]
        self._amplifier_curve = rng.normal([1, 0], [0.06, 0.03], (4, 2)).astype(np.float32)[self.amplifier]

    def draw_sky_error(self, rng: np.random.Generator) -> None:
        """Unlike the optics and the response, this is new on each night."""
        of_frame = rng.normal(0, _SKY_ERROR, (4, len(virus.DITHERS)))[self.amplifier, self.dither]
        #: The share of the sky that is left after its model is taken off.
        self.sky_error = (of_frame + rng.normal(0, _SKY_ERROR, len(self))).astype(np.float32)

    def __len__(self) -> int:
        return len(self.fiber)

    def frames(self) -> Array:
        """(frames, 112): the exposed fibres of each amplifier and dither."""
        return np.arange(len(self)).reshape(-1, FIBERS_PER_AMPLIFIER)

    def trace(self, exposed: Array, column: Array) -> Array:
        """The detector row of each fibre's centre at a detector column."""
        return (self._row[exposed] + self._bow[exposed] * (column / 516 - 1) ** 2).astype(np.float32)

    def wavelength(self, exposed: Array, column: Array) -> Array:
        """Each fibre's wavelength in Å at a detector column."""
        return virus.wavelength(column) + self._wave_shift[exposed]

    def column(self, exposed: Array, wave: Array) -> Array:
        return virus.column_of(wave - self._wave_shift[exposed])

    def fiber_to_fiber(self, exposed: Array, wave: Array) -> Array:
        """Each fibre's throughput at a wavelength, relative to the others'."""
        return _tilted(self._fiber_curve[exposed], wave)

    def frame_response(self, exposed: Array, wave: Array) -> Array:
        """The dither's transparency times the amplifier's curve, which no shot file stores."""
        return self.shot.relflux[self.dither[exposed]] * _tilted(self._amplifier_curve[exposed], wave)

    def gain(self, exposed: Array, wave: Array) -> Array:
        """The electrons that 1e-17 erg/s/cm² entering a fibre leave on the detector."""
        electrons = virus.electrons_per_flux(wave, self.shot.throughput).astype(np.float32)
        return self.fiber_to_fiber(exposed, wave) * self.frame_response(exposed, wave) * electrons

    def sky(self, exposed: Array, wave: Array) -> Array:
        """The sky's electrons in a fibre and column."""
        response = self.fiber_to_fiber(exposed, wave) * _tilted(self._amplifier_curve[exposed], wave)
        return response * (self.shot.sky_level * virus.sky(wave)).astype(np.float32)

    def random_positions(self, n: int, rng: np.random.Generator, reach: float = 0.85) -> Array:
        """Points spread evenly within ``reach`` arcsec of a fibre. The default leaves no gap between them."""
        low, high = self.position.min(axis=0) - reach, self.position.max(axis=0) + reach
        points = np.empty((0, 2))
        while len(points) < n:
            tried = rng.uniform(low, high, (4 * n, 2))
            points = np.r_[points, tried[self._tree.query(tried)[0] < reach]]
        return points[:n]

    def nearest(self, position: Array) -> Array:
        """(n, `MOST_FIBERS`): the exposed fibres about each point, the nearest first."""
        return self._tree.query(position, MOST_FIBERS)[1]

    def sites(self, position: Array, wave: Array, exposed: Array) -> PointSources:
        """Points of the data cube, each with its ``exposed`` fibres (n, k)."""
        column = self.column(exposed, wave[:, None])
        trace = self.trace(exposed, np.rint(column))
        is_last = self.fibidx[exposed] == FIBERS_PER_AMPLIFIER - 1
        following = np.where(is_last, exposed, exposed + 1)
        return PointSources(
            wave=wave,
            exposed=exposed,
            fiber=self.fiber[exposed],
            dither=self.dither[exposed],
            offset=self.position[exposed] - position[:, None],
            column=column,
            trace=trace,
            next_offset=self.position[following] - position[:, None],
            next_trace=np.where(is_last, trace + 100, self.trace(following, np.rint(column))),
        )


def _tilted(curve: Array, wave: Array) -> Array:
    return curve[..., 0] + curve[..., 1] * np.asarray((wave - 4500) / 1000, np.float32)
