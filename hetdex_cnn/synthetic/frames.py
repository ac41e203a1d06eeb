"""Whole detector frames with photon noise, and the fibre spectra that are extracted from them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.detector import fiber_profile
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER, SPECTRUM_WAVE
from hetdex_cnn.synthetic import reduction, virus
from hetdex_cnn.synthetic.ifu import Ifu
from hetdex_cnn.synthetic.scene import OWN_ROWS, ROWS, Sites

_SHAPE = (virus.DETECTOR, virus.DETECTOR)
#: The reduction's window of nine rows about a rounded trace, which is one row lower than a stamp's.
_WINDOW = np.arange(ROWS, dtype=np.int32) - ROWS // 2 - 1
_OWN = slice(1, 1 + OWN_ROWS)


class _Traces:
    """Where the fibres of an amplifier lie on its frames, and the sky that they put there."""

    def __init__(self, ifu: Ifu, exposed: Array) -> None:
        trace = ifu.trace(exposed[:, None], virus.COLUMNS)[:, None]
        rows = np.rint(trace).astype(np.int32) + _WINDOW[:, None]
        #: (fibre, row, column): indices into a flattened frame, and the share of the light in each.
        self.pixel = rows * virus.DETECTOR + virus.COLUMNS
        self.profile = fiber_profile(rows.astype(np.float32) - trace + np.float32(ifu.shot.trace_offset))
        #: The pixels that two fibres' windows claim.
        self.shared = self.pixel[:-1, -1][rows[:-1, -1] >= rows[1:, 0]]
        self.fiber_sky = ifu.sky(exposed[:, None], ifu.wavelength(exposed[:, None], virus.COLUMNS))
        self.sky = self.spread(self.fiber_sky)
        self.read_noise = ifu.read_noise[exposed[0]]
        self.variance = self.sky + self.read_noise**2

    def spread(self, electrons: Array) -> Array:
        """The frame that the fibres' ``electrons`` (fibre, column) make."""
        frame = np.bincount(self.pixel.ravel(), (self.profile * electrons[:, None]).ravel(), np.prod(_SHAPE))
        return frame.astype(np.float32).reshape(_SHAPE)


@dataclass(frozen=True)
class Observation:
    """One IFU as its shot file holds it. Spectra have a row for each exposed fibre."""

    ifu: Ifu
    clean: Array  #: (frames, 1032, 1032): electrons, with the sky taken off
    sky: list[Array]  #: each frame's sky model
    counts: Array  #: (exposed, 1032): ``sky_subtracted``
    chi2: Array  #: (exposed, 1032)
    calfib: Array  #: (exposed, 1036)
    calfibe: Array  #: (exposed, 1036)


class Frames:
    """The twelve frames of an IFU, on their way to an `Observation`.

    Add what shines to `light` and what the detector adds to `pixels`; then `expose`, and `reduce`.
    """

    def __init__(self, ifu: Ifu) -> None:
        self.ifu = ifu
        dithers = len(virus.DITHERS)
        of_amplifier = [_Traces(ifu, exposed) for exposed in ifu.frames()[::dithers]]
        self._traces = [traces for traces in of_amplifier for _ in range(dithers)]
        #: (exposed, column): electrons that come down the fibres, besides the sky.
        self.light = np.zeros((len(ifu), virus.DETECTOR), np.float32)
        #: (frames, row, column): electrons, without the sky.
        self.pixels = np.zeros((len(self._traces), *_SHAPE), np.float32)
        #: (exposed, column): what the reduction will set to zero whatever it holds.
        self.rejected = np.repeat(ifu.dead[:, None], virus.DETECTOR, axis=1)

    def expose(self, rng: np.random.Generator) -> None:
        """Draw the photons and the read noise, and take off the sky model."""
        excess = self.ifu.shot.excess(virus.wavelength(virus.COLUMNS))
        for pixels, traces, exposed in zip(self.pixels, self._traces, self.ifu.frames(), strict=True):
            pixels += traces.spread(
                self.light[exposed] + self.ifu.sky_error[exposed, None] * traces.fiber_sky
            )
            expected = np.maximum(pixels + traces.sky, 0)
            noise = rng.poisson(expected).astype(np.float32) - expected
            noise += traces.read_noise * rng.standard_normal(_SHAPE, np.float32)
            pixels += excess * noise

    def reduce(self) -> Observation:
        """Extract and calibrate each fibre, and zero the pixels that the reduction rejects."""
        parts = []
        for pixels, traces, exposed in zip(self.pixels, self._traces, self.ifu.frames(), strict=True):
            own = traces.pixel[:, _OWN]
            counts, chi2, rejected = reduction.extract(
                pixels.take(own), traces.profile[:, _OWN], traces.variance.take(own), self.rejected[exposed]
            )
            pixels.put(traces.pixel.swapaxes(1, 2)[rejected], 0)
            pixels.put(traces.shared, 0)
            parts.append(
                (counts, chi2, *reduction.calibrate(self.ifu, exposed[:, None], counts, 0, SPECTRUM_WAVE))
            )
        spectra = (np.concatenate(part) for part in zip(*parts, strict=True))
        return Observation(self.ifu, self.pixels, [traces.sky for traces in self._traces], *spectra)


def stamp_pixels(sites: Sites, exposed: Array) -> tuple[Array, Array]:
    """Indices (n, k, 9, 108) of the sites' stamps into the flat frames, and which are on the detector."""
    rows, columns = sites.pixels()
    frame = (exposed // FIBERS_PER_AMPLIFIER)[..., None, None]
    starts = ((frame * virus.DETECTOR + rows) * virus.DETECTOR).astype(np.int32)
    index = starts + columns.clip(0, virus.DETECTOR - 1).astype(np.int32)
    return index, np.broadcast_to((columns >= 0) & (columns < virus.DETECTOR), index.shape)
