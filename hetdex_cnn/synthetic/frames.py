"""Whole detector frames with photon noise, reduced to fibre spectra, and candidates measured in them.

The quick sampler's stamps go through the same reduction: `fit_profile`, and then `calibrate`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.status import Status, flag
from hetdex_cnn.cutouts.batch import TOP_FIBERS, WIDTH, Cutouts
from hetdex_cnn.instrument.detector import count_errors, fiber_profile, noise_of, resample
from hetdex_cnn.instrument.extraction import ExtractedSpectra, Patches, bins_about, extract, fill_masks
from hetdex_cnn.instrument.fit import FIT_REACH, in_catalog
from hetdex_cnn.instrument.search import Measurement, measure_at
from hetdex_cnn.instrument.stamp import CENTRE, STAMP_ROWS, row_weights
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.ifu import MOST_FIBERS, OWN_ROWS, Ifu

#: A column is rejected, with its two neighbours, if it fits the fibre's profile worse than this.
_WORST_CHI2 = 10


class ProfileFit(NamedTuple):
    """Arrays of (..., detector columns)."""

    #: Electrons; zero where rejected.
    counts: Array
    #: The reduced chi-square of the column against the fibre's profile.
    chi2: Array
    rejected: Array


def fit_profile(pixels: Array, profile: Array, variance: Array, rejected: Array) -> ProfileFit:
    """Fit the fibre's ``profile`` to each column of ``pixels``, which are (..., rows, columns).

    ``rejected`` (..., columns) marks the columns that are known to be bad beforehand.
    """
    counts = (row_weights(profile, axis=-2) * pixels).sum(axis=-2)
    misfit = pixels - profile * counts[..., None, :]
    chi2 = (misfit * misfit / variance).sum(axis=-2) / (pixels.shape[-2] - 1)
    bad = chi2 > _WORST_CHI2
    rejected = rejected | bad
    rejected[..., 1:] |= bad[..., :-1]
    rejected[..., :-1] |= bad[..., 1:]
    return ProfileFit(counts * ~rejected, chi2 * ~rejected, rejected)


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


_SHAPE = (virus.DETECTOR, virus.DETECTOR)
#: The reduction's window of nine rows about a rounded trace, which is one row lower than a stamp's.
_WINDOW = np.arange(STAMP_ROWS, dtype=np.int32) - STAMP_ROWS // 2 - 1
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
            counts, chi2, rejected = fit_profile(
                pixels.take(own), traces.profile[:, _OWN], traces.variance.take(own), self.rejected[exposed]
            )
            pixels.put(traces.pixel.swapaxes(1, 2)[rejected], 0)
            pixels.put(traces.shared, 0)
            parts.append((counts, chi2, *calibrate(self.ifu, exposed[:, None], counts, 0, SPECTRUM_WAVE)))
        spectra = (np.concatenate(part) for part in zip(*parts, strict=True))
        return Observation(self.ifu, self.pixels, [traces.sky for traces in self._traces], *spectra)


_FITTED = ("wave", "wave_err", "flux", "flux_err", "linewidth", "linewidth_err", "continuum", "sn", "chi2")
#: The columns of ``/Detections`` that come from the fit and the spectrum.
MEASURED = (*_FITTED, "continuum_err", "flux_noise_1sigma", "apcor", "chi2fib")
#: A candidate's row. ``shares`` are the weights of the ``exposed`` fibres at the fitted ``position``.
CANDIDATE = np.dtype(
    [
        ("position", "f8", 2),
        ("wavein", "f4"),
        ("exposed", "i4", MOST_FIBERS),
        ("shares", "f4", MOST_FIBERS),
        *((name, "f4") for name in MEASURED),
        ("family", "i4"),
        ("true_flux", "f4"),
    ]
)
#: The catalog drops a line whose brightest fibre fits its profile worse than this.
WORST_CHI2FIB = 4.5


def candidate_rows(site: Array, exposed: Array, measured: Measurement) -> Array:
    """A row for each measurement that was made from a ``site`` (n, 2), without its ``chi2fib``."""
    rows, each = np.zeros(len(site), CANDIDATE), np.arange(len(site))
    rows["position"] = site + measured.position
    rows["wavein"] = measured.wavein
    rows["exposed"] = exposed
    rows["shares"] = measured.shares
    with np.errstate(over="ignore"):  # a fit that failed may be of any size
        for name in _FITTED:
            rows[name] = getattr(measured.fit, name)

    spectra = measured.spectra
    from_line = np.abs(spectra.wave - measured.wavein[:, None])
    variance = np.where((from_line < FIT_REACH) & (spectra.error > 0), spectra.error**2, np.inf)
    rows["continuum_err"] = np.maximum((1 / variance).sum(axis=1), 1e-12) ** -0.5
    rows["flux_noise_1sigma"] = spectra.noise(measured.wavein)
    rows["apcor"] = spectra.apcor[each, from_line.argmin(axis=1)]
    return rows


def fiber_chi2(ifu: Ifu, rows: Array, chi2: Array, first: Array | int) -> Array:
    """``chi2fib``: how badly the profile fits each candidate's brightest fibre at the line.

    ``chi2`` (n, k, columns) is that of the candidates' fibres, from the detector column ``first``.
    """
    each, top = np.arange(len(rows)), rows["shares"].argmax(axis=1)
    column = np.rint(ifu.column(rows["exposed"], rows["wavein"][:, None]) - first).astype(int)[each, top]
    core = (column[:, None] + [-1, 0, 1]).clip(0, chi2.shape[-1] - 1)
    return chi2[each[:, None], top[:, None], core].max(axis=1)


class Extractor:
    """The pipeline's extraction and fit, anywhere in an observation."""

    def __init__(self, observation: Observation) -> None:
        self.observation = observation
        self.ifu = observation.ifu
        self.flux, self.error = fill_masks(observation.calfib, observation.calfibe)

    def _patches(self, position: Array, exposed: Array, bins: Array) -> Patches:
        offset = (self.ifu.position[exposed] - position[:, None]).astype(np.float32)
        at = (exposed[..., None], bins[:, None])
        return Patches(offset, self.flux[at], self.error[at], SPECTRUM_WAVE[bins])

    def measure(self, position: Array, wavein: Array) -> tuple[Array, Array]:
        """A row for a fit at each position, and which of them pass the catalog's cuts.

        The positions and wavelengths are first rounded as a detection file rounds them.
        """
        position, wavein = self.ifu.shot.as_stored(position), wavein.astype(np.float32)
        exposed = self.ifu.nearest(position)
        patches = self._patches(position, exposed, bins_about(wavein))
        measured = measure_at(self.ifu.shot.pipeline_psf, patches, wavein)
        rows = candidate_rows(position, exposed, measured)
        rows["chi2fib"] = fiber_chi2(self.ifu, rows, self.observation.chi2[exposed], 0)
        return rows, in_catalog(measured.fit) & (rows["chi2fib"] < WORST_CHI2FIB)

    def spectra(self, rows: Array) -> ExtractedSpectra:
        """The candidates' whole spectra."""
        offset = (self.ifu.position[rows["exposed"]] - rows["position"][:, None]).astype(np.float32)
        wave = np.broadcast_to(SPECTRUM_WAVE, (len(rows), len(SPECTRUM_WAVE)))
        patches = Patches(offset, self.flux[rows["exposed"]], self.error[rows["exposed"]], wave)
        return extract(self.ifu.shot.pipeline_psf, patches)

    def cutouts(self, rows: Array) -> Cutouts:
        sites = self.ifu.sites(rows["position"], rows["wavein"], rows["exposed"])
        index, on_detector = sites.in_frames()
        return cut_out(self.ifu, rows, self.observation.clean.take(index) * on_detector, rows["wavein"])


def cut_out(ifu: Ifu, rows: Array, stamps: Array, stamp_wave: Array) -> Cutouts:
    """What get_spec2D would cut for the candidates, from ``stamps`` that are centred on ``stamp_wave``."""
    exposed = rows["exposed"]
    column = np.rint(ifu.column(exposed, rows["wavein"][:, None]))
    first = (column - np.rint(ifu.column(exposed, stamp_wave[:, None]))).astype(int) + CENTRE - WIDTH // 2
    each, fiber = np.indices(first.shape, sparse=True)
    pixels = np.lib.stride_tricks.sliding_window_view(stamps, WIDTH, axis=-1)[each, fiber, :, first]
    shares = rows["shares"] / rows["shares"].sum(axis=1, keepdims=True)
    top = np.argsort(-shares, axis=1)[:, :TOP_FIBERS]
    columns = column[each, top[:, :1]] + np.arange(WIDTH) - WIDTH // 2
    on_detector = (columns >= 0) & (columns < virus.DETECTOR)
    status = np.zeros(len(rows), np.int32)
    flag(status, ~on_detector.all(axis=1), Status.EDGE)
    return Cutouts(
        detectid=np.zeros(len(rows), np.int64),
        images=np.einsum("nk,nkhw->nhw", shares, pixels),
        status=status,
        sn=rows["sn"].copy(),
        wave=(ifu.wavelength(exposed[each, top[:, :1]], columns) * on_detector).astype(np.float32),
        fibers=pixels[each, top] * (shares[each, top] > 0)[..., None, None],
        weights=shares[each, top],
        simulated=True,
    )
