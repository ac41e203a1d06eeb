"""One IFU in one shot: where its fibres look, where their light falls, and how well each responds."""

from __future__ import annotations

import numpy as np
from scipy.spatial import cKDTree

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.detector import READ_NOISE
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.scene import Sites
from hetdex_cnn.synthetic.shot import Shot

#: No point has more fibres than this within the pipeline's aperture.
MOST_FIBERS = 24
_IFU_SPACING = 100.0  # arcsec
_DEAD_SHARE = 0.005
#: The sky model's error, as a share of the sky: once for a whole frame, and once more for each fibre.
_SKY_ERROR = 0.005


class Ifu:
    """Three dithers of the shot's IFU ``number``, of whose four amplifiers the first ``amplifiers`` work.

    Each fibre is exposed three times. ``exposed`` always means row numbers in the order of the shot
    file: by amplifier, then dither, then fibre. Arrays of them broadcast against columns or wavelengths.
    """

    def __init__(self, shot: Shot, rng: np.random.Generator, number: int = 0, amplifiers: int = 4) -> None:
        self.shot = shot
        self.number = number
        shape = (amplifiers, len(virus.DITHERS), FIBERS_PER_AMPLIFIER)
        self.amplifier, self.dither, self.fibidx = np.indices(shape).reshape(3, -1)
        #: From 0 to 447.
        self.fiber = self.amplifier * FIBERS_PER_AMPLIFIER + self.fibidx
        #: The IFU's centre in the focal plane, arcsec.
        self.centre = _IFU_SPACING * np.array([number % 4, number // 4])
        in_plane = self.centre + virus.FIBERS[self.fiber] + virus.DITHERS[self.dither]
        self.position = shot.as_stored(shot.on_sky(*in_plane.T))
        self._tree = cKDTree(self.position)
        self._draw_optics(rng)
        self._draw_response(rng)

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

    def sites(self, position: Array, wave: Array, exposed: Array) -> Sites:
        """Points of the data cube, each with its ``exposed`` fibres (n, k)."""
        column = self.column(exposed, wave[:, None])
        trace = self.trace(exposed, np.rint(column))
        is_last = self.fibidx[exposed] == FIBERS_PER_AMPLIFIER - 1
        following = np.where(is_last, exposed, exposed + 1)
        return Sites(
            wave=wave,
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
