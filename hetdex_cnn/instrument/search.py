"""The pipeline's search for lines: rasters of positions with the width fixed, and then the free fit.

With the width fixed, a fit at a given wavelength is linear. So where the pipeline iterates from starts
8 Å apart, this module takes matrix products with a bank of templates, and interpolates to the best one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.instrument.extraction import BIN, ExtractedSpectra, Patches, extract
from hetdex_cnn.instrument.fit import FIT_REACH, SEARCH_WIDTH, SIGNAL_SHARE, LineFit, fit_line, unit_line
from hetdex_cnn.instrument.psf import APERTURE, PipelinePSF
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.sky import distance, nearby

#: A peak is refined and fitted if its S/N at the fixed width is over this.
PEAK_SN = 4.5
#: Peaks within this many arcsec and Å of a stronger one are the same line.
SAME_LINE = (3.0, 4.0)
_SECOND_MERGE = (3.5, 2.5)


def _raster(side: int, step: float) -> Array:
    axis = (np.arange(side, dtype=np.float32) - (side - 1) / 2) * step
    return np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)


#: The positions tried about each fibre, and then about each peak, in arcsec.
COARSE, FINE = _raster(3, 0.5), _raster(5, 0.15)
#: A refinement needs the fibres within this many arcsec of where it starts.
REFINE_REACH = APERTURE + float(distance(FINE).max())

#: Templates in a refinement, in Å from the bin edge nearest to its start.
_CENTRES = np.arange(-6.5, 7.0)
_SITES_AT_ONCE, _FIBERS_AT_ONCE, _BINS_AT_ONCE = 64, 48, 64
_MARGIN = round(FIT_REACH / BIN)


@dataclass(frozen=True)
class Peaks:
    """Positions (n, 2) in arcsec, with the wavelength and S/N of the fit at the fixed width."""

    position: Array
    wave: Array
    sn: Array

    def __len__(self) -> int:
        return len(self.sn)

    def __getitem__(self, rows: Array | slice) -> Peaks:
        return Peaks(self.position[rows], self.wave[rows], self.sn[rows])

    @classmethod
    def concatenate(cls, parts: list[Peaks]) -> Peaks:
        parts = [cls(np.empty((0, 2)), np.empty(0), np.empty(0)), *parts]
        return cls(
            *(np.concatenate([getattr(p, name) for p in parts]) for name in ("position", "wave", "sn"))
        )


@dataclass(frozen=True)
class Measurement:
    """What the pipeline records of a line at each of n sites."""

    position: Array  #: (n, 2): the fitted position less the site's
    wavein: Array  #: where the fit starts, and the centre of the cutout
    search_sn: Array  #: the S/N at the fixed width; NaN if there was no search
    shares: Array  #: (n, k): each fibre's ``weight`` at the fitted position
    spectra: ExtractedSpectra
    fit: LineFit

    def __getitem__(self, rows: Array | slice) -> Measurement:
        return Measurement(*(values[rows] for values in vars(self).values()))


@dataclass(frozen=True)
class _BankFit:
    """For each spectrum and template: the two parts of S/N, and the signed root of the gain in chi-square."""

    signal: Array
    noise: Array
    significance: Array

    def summit(self, row: Array, template: Array) -> tuple[Array, Array]:
        """The fractional template at which chi-square is least, near a given one, and the S/N there."""
        three = (row[:, None], template[:, None] + np.arange(-1, 2))
        before, at, after = self.significance[three].T
        step = np.clip((after - before) / np.maximum(2 * (2 * at - before - after), 1e-12), -1, 1)
        before, at, after = self.signal[three].T
        signal = at + step * (after - before) / 2 + step**2 * (after - 2 * at + before) / 2
        return template + step, signal / self.noise[row, template]


class _Bank:
    """Gaussians of the search's width at ``centres``, sampled at ``bins``. Both are in Å."""

    def __init__(self, bins: Array, centres: Array) -> None:
        from_centre = bins[:, None] - centres
        self._window = (np.abs(from_centre) < FIT_REACH).astype(np.float32)
        self._line = (unit_line(from_centre, SEARCH_WIDTH) * (abs(from_centre) < 20)).astype(np.float32)
        self._line_squared = self._line**2
        self._under_line = (np.abs(from_centre) <= 2 * SEARCH_WIDTH).astype(np.float32)

    def fit(self, flux: Array, variance: Array) -> _BankFit:
        """Fit each template, with a constant, to each of the spectra (m, bins)."""
        weight = 1 / np.where(variance > 0, variance, np.inf)
        weighted = weight * flux
        overlap = weight @ self._line
        mean_line = overlap / (weight @ self._window + 1e-20)
        information = np.maximum(weight @ self._line_squared - overlap * mean_line, 1e-20)
        signal = weighted @ self._line - (weighted @ self._window) * mean_line
        noise = np.sqrt(variance @ self._under_line + 1e-20)
        return _BankFit(SIGNAL_SHARE * signal / information, noise, signal / np.sqrt(information))


def _raster_spectra(
    psf: PipelinePSF, offset: Array, wave: Array, flux: Array, variance: Array
) -> tuple[Array, Array]:
    """Fluxes and variances (n p, b) at p positions of n sites, with the weights of one wavelength each."""
    of_flux, of_variance = psf.coefficients(offset, wave[:, None, None])
    n_bins = flux.shape[-1]
    return (of_flux[..., 0] @ flux).reshape(-1, n_bins), (of_variance[..., 0] @ variance).reshape(-1, n_bins)


def _best_of(psf: PipelinePSF, patches: Patches, wave: Array, positions: Array) -> Peaks:
    """For each site, which of ``positions`` (n, p, 2) gives the highest S/N near ``wave``."""
    n_sites, n_positions = positions.shape[:2]
    each = np.arange(n_sites)
    # Line up the spectra on the bin edge nearest to the start, so that one bank serves them all.
    edge = np.rint((wave - patches.wave[:, 0]) / BIN + 0.5).astype(np.intp)
    reach = _MARGIN + 3
    bins = edge[:, None] + np.arange(-reach, reach)
    exists = (bins >= 0) & (bins < patches.wave.shape[1])
    bins = np.clip(bins, 0, patches.wave.shape[1] - 1)
    flux, error = (
        values.swapaxes(1, 2)[each[:, None], bins].swapaxes(1, 2) for values in (patches.flux, patches.error)
    )
    offset = patches.offset[:, None] - positions[:, :, None]
    spectra = _raster_spectra(psf, offset, wave, flux, np.square(error) * exists[:, None])
    fits = _Bank(BIN * (np.arange(-reach, reach) + 0.5), _CENTRES).fit(*spectra)

    template, sn = fits.summit(
        np.arange(n_sites * n_positions), fits.significance[:, 1:-1].argmax(axis=1) + 1
    )
    sn = np.where(np.isnan(positions[..., 0]), -np.inf, sn.reshape(n_sites, n_positions))
    best = sn.argmax(axis=1)
    centre = np.interp(template.reshape(sn.shape)[each, best], np.arange(len(_CENTRES)), _CENTRES)
    return Peaks(positions[each, best], patches.wave[:, 0] + BIN * (edge - 0.5) + centre, sn[each, best])


def _coarse_nodes(offset: Array, radius: float) -> Array:
    """The search's positions within ``radius`` of each site, or else the site itself: (n, p, 2)."""
    nodes = (offset[:, :, None] + COARSE).reshape(len(offset), -1, 2)
    near = distance(nodes) < radius
    order = np.argsort(~near, axis=1, kind="stable")[:, : near.sum(axis=1).max(initial=1)]
    each = np.arange(len(nodes))[:, None]
    nodes = np.where(near[each, order, None], nodes[each, order], np.float32(np.nan))
    nodes[~near.any(axis=1), 0] = 0
    return nodes


def refine(psf: PipelinePSF, patches: Patches, wave: Array, radius: float = 0.0) -> Peaks:
    """The position, from each site, and the wavelength at which the pipeline would record a line.

    The fine raster lies about the site. With a ``radius``, it lies about the best of the blind search's
    positions within that many arcsec, and ``sn`` is that position's, on which `PEAK_SN` decides.
    The patches must hold the fibres to `REFINE_REACH` + ``radius``.
    """
    peaks = []
    for part in blocks(len(patches), _SITES_AT_ONCE):
        some = patches[part]
        start = Peaks(np.zeros((len(some), 2), np.float32), wave[part], np.full(len(some), np.inf))
        if radius:
            start = _best_of(psf, some, start.wave, _coarse_nodes(some.offset, radius))
        best = _best_of(psf, some, start.wave, start.position[:, None] + FINE)
        peaks.append(Peaks(best.position, best.wave, np.minimum(start.sn, best.sn)))
    return Peaks.concatenate(peaks)


def measure(psf: PipelinePSF, patches: Patches, wave: Array, radius: float = 0.0) -> Measurement:
    """`refine` each site's position, and fit the line there."""
    return _measured(psf, patches, refine(psf, patches, wave, radius))


def measure_at(psf: PipelinePSF, patches: Patches, wave: Array) -> Measurement:
    """Fit a line at exactly each site, starting from ``wave``."""
    return _measured(psf, patches, Peaks(np.zeros((len(patches), 2)), wave, np.full(len(patches), np.nan)))


def _measured(psf: PipelinePSF, patches: Patches, peaks: Peaks) -> Measurement:
    centred = patches.seen_from(peaks.position)
    spectra = extract(psf, centred)
    shares = psf.shares(centred.offset)
    return Measurement(peaks.position, peaks.wave, peaks.sn, shares, spectra, fit_line(spectra, peaks.wave))


def merge(peaks: Peaks, radius: float, wave_range: float) -> Peaks:
    """The peaks by falling S/N, less those within ``radius`` and ``wave_range`` of a survivor."""
    peaks = peaks[np.argsort(peaks.wave, kind="stable")]
    first = np.searchsorted(peaks.wave, peaks.wave - wave_range, side="right")
    last = np.searchsorted(peaks.wave, peaks.wave + wave_range, side="left")
    absorbed = np.zeros(len(peaks), bool)
    survivors = []
    for peak in np.argsort(-peaks.sn, kind="stable").tolist():
        if not absorbed[peak]:
            survivors.append(peak)
            near = slice(first[peak], last[peak])
            absorbed[near] |= distance(peaks.position[near] - peaks.position[peak]) < radius
    return peaks[np.array(survivors, np.intp)]


def search(psf: PipelinePSF, fibers: Array, flux: Array, error: Array, wave: Array = SPECTRUM_WAVE) -> Peaks:
    """The blind search of an IFU: every peak over `PEAK_SN`, refined and merged.

    ``fibers`` (K, 2) are positions in arcsec, and ``flux`` and ``error`` (K, bins at ``wave``) have their
    masks filled. The peaks' positions are in the fibres' frame.
    """
    index, offset = nearby(fibers, fibers, APERTURE + float(distance(COARSE).max()))
    banks = _banks(wave)
    variance = np.square(error)
    found = [
        _coarse_peaks(psf, fibers[part], index[part], offset[part], flux, variance, wave, banks)
        for part in blocks(len(fibers), _FIBERS_AT_ONCE)
    ]
    coarse = merge(Peaks.concatenate(found), *SAME_LINE)
    refined = []
    for part in blocks(len(coarse), 8 * _SITES_AT_ONCE):
        some = coarse[part]
        patches = Patches.around(fibers, flux, error, some.position, some.wave, REFINE_REACH, wave)
        peaks = refine(psf, patches, some.wave)
        refined.append(Peaks(some.position + peaks.position, peaks.wave, peaks.sn))
    return merge(merge(Peaks.concatenate(refined), *SAME_LINE), *_SECOND_MERGE)


def _banks(wave: Array) -> list[tuple[slice, Array, _Bank]]:
    """Overlapping stretches of the spectrum: their bins, and templates on the edges between those."""
    banks = []
    for part in blocks(len(wave), _BINS_AT_ONCE):
        bins = slice(max(part.start - _MARGIN, 0), part.stop + _MARGIN + 1)
        centres = wave[0] + BIN * (np.arange(part.start - 1, part.stop + 1) + 0.5)
        banks.append((bins, centres, _Bank(wave[bins], centres)))
    return banks


def _coarse_peaks(
    psf: PipelinePSF,
    centres: Array,
    index: Array,
    offset: Array,
    flux: Array,
    variance: Array,
    wave: Array,
    banks: list[tuple[slice, Array, _Bank]],
) -> Peaks:
    """The peaks on the coarse rasters about ``centres``, whose neighbours are ``index`` at ``offset``."""
    middles = np.array([templates.mean() for _, templates, _ in banks])
    of_flux, of_variance = (
        np.ascontiguousarray(np.moveaxis(factors, -1, 0))
        for factors in psf.coefficients(offset[:, None] - COARSE[:, None], middles)
    )
    positions = (centres[:, None] + COARSE).reshape(-1, 2)
    peaks = []
    for number, (bins, templates, bank) in enumerate(banks):
        fits = bank.fit(
            (of_flux[number] @ flux[index, bins]).reshape(len(positions), -1),
            (of_variance[number] @ variance[index, bins]).reshape(len(positions), -1),
        )
        # A line between two templates loses under 3% of its S/N.
        row, template = np.nonzero((fits.signal > 0.95 * PEAK_SN * fits.noise)[:, 1:-1])
        before, at, after = fits.significance[row[:, None], template[:, None] + np.arange(3)].T
        is_summit = (at >= before) & (at > after)
        template, height = fits.summit(row[is_summit], template[is_summit] + 1)
        peaks.append(Peaks(positions[row[is_summit]], templates[0] + BIN * template, height))
    found = Peaks.concatenate(peaks)
    return found[(found.sn > PEAK_SN) & (found.wave > wave[0] + 6) & (found.wave < wave[-1] - 6)]
