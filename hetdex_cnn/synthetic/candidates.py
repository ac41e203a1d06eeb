"""Candidates as rows: what the pipeline measured of each, however it was found, and their cutouts."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.status import Status, flag
from hetdex_cnn.cutouts.batch import TOP_FIBERS, WIDTH, Cutouts
from hetdex_cnn.instrument.extraction import Patches, Spectra, bins_about, extract, fill_masks
from hetdex_cnn.instrument.fit import FIT_REACH, in_catalog
from hetdex_cnn.instrument.search import Measurement, measure_at
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.frames import Observation, stamp_pixels
from hetdex_cnn.synthetic.ifu import MOST_FIBERS, Ifu
from hetdex_cnn.synthetic.scene import CENTRE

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

    def spectra(self, rows: Array) -> Spectra:
        """The candidates' whole spectra."""
        offset = (self.ifu.position[rows["exposed"]] - rows["position"][:, None]).astype(np.float32)
        wave = np.broadcast_to(SPECTRUM_WAVE, (len(rows), len(SPECTRUM_WAVE)))
        patches = Patches(offset, self.flux[rows["exposed"]], self.error[rows["exposed"]], wave)
        return extract(self.ifu.shot.pipeline_psf, patches)

    def cutouts(self, rows: Array) -> Cutouts:
        sites = self.ifu.sites(rows["position"], rows["wavein"], rows["exposed"])
        index, on_detector = stamp_pixels(sites, rows["exposed"])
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
