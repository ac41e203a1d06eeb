"""One spectrum from the fibres around a position.

Fluxes and errors are in the units of ``calfib``: 1e-17 erg/s/cm² per 2 Å bin.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.psf import PipelinePSF, coefficients_of
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.sky import nearby

#: The width of a bin, Å.
BIN = 2.0
#: Bins in a patch: the fit's 50 Å on each side of a line, which the search may move by 8 Å.
PATCH_BINS = 60


def fill_masks(flux: Array, error: Array) -> tuple[Array, Array]:
    """Copies of spectra (..., b) with their masked bins filled as the pipeline fills them.

    A bin is masked if its flux or error is 0 or not finite. It gets four times the error of the nearest
    good bin, the bluer in a tie, and the mean flux within five bins of that one. A fibre without
    any good bin is all zeros.
    """
    shape, n_bins = flux.shape, flux.shape[-1]
    flux, error = (np.array(values, np.float32, order="C").reshape(-1, n_bins) for values in (flux, error))
    unusable = ~np.isfinite(flux + error)
    flux[unusable] = 0
    fiber, masked = np.nonzero((flux == 0) | (error == 0))

    # The good bins on each side of a masked one are those that bound its run.
    opens = np.ones(len(masked), bool)
    opens[1:] = (fiber[1:] != fiber[:-1]) | (masked[1:] != masked[:-1] + 1)
    run = np.cumsum(opens) - 1
    bluer, redder = masked[opens][run] - 1, masked[np.roll(opens, -1)][run] + 1
    take_bluer = (bluer >= 0) & ((redder == n_bins) | (masked - bluer <= redder - masked))
    nearest = np.where(take_bluer, bluer, redder)
    alive = nearest < n_bins

    sources, source = np.unique(fiber * n_bins + np.where(alive, nearest, 0), return_inverse=True)
    around = sources[:, None] % n_bins + np.arange(-5, 6)
    neighbours = flux[sources[:, None] // n_bins, np.clip(around, 0, n_bins - 1)]
    neighbours *= (around >= 0) & (around < n_bins)
    level = neighbours.sum(axis=1) / np.maximum(np.count_nonzero(neighbours, axis=1), 1)
    flux[fiber, masked] = np.where(alive, level[source], 0)
    error[fiber, masked] = np.where(alive, 4 * error.ravel()[sources][source], 0)
    return flux.reshape(shape), error.reshape(shape)


def bins_about(wave: Array, n_bins: int = PATCH_BINS, grid: Array = SPECTRUM_WAVE) -> Array:
    """Indices (n, ``n_bins``) of the bins of ``grid`` about each wavelength, moved to fit at its ends."""
    n_bins = min(n_bins, len(grid))
    first = np.ceil((wave - grid[0]) / BIN).astype(np.intp) - n_bins // 2
    return np.clip(first, 0, len(grid) - n_bins)[:, None] + np.arange(n_bins)


@dataclass(frozen=True)
class Patches:
    """Pieces of the spectra of the k fibres about each of n sites, with their masks filled."""

    offset: Array  #: (n, k, 2): each fibre's position less the site's; NaN for a spare place
    flux: Array  #: (n, k, b)
    error: Array  #: (n, k, b)
    wave: Array  #: (n, b): the bins' centres, 2 Å apart

    @classmethod
    def around(
        cls,
        fibers: Array,
        flux: Array,
        error: Array,
        sites: Array,
        wave: Array,
        radius: float,
        grid: Array = SPECTRUM_WAVE,
    ) -> Patches:
        """Cut from whole spectra (K, bins of ``grid``) the fibres within ``radius`` of each site."""
        index, offset = nearby(fibers, sites, radius)
        bins = bins_about(wave, grid=grid)
        pieces = (
            np.lib.stride_tricks.sliding_window_view(values, bins.shape[1], axis=1)[index, bins[:, :1]]
            for values in (flux, error)
        )
        return cls(offset, next(pieces), next(pieces), grid[bins])

    def __len__(self) -> int:
        return len(self.offset)

    def __getitem__(self, rows: Array | slice) -> Patches:
        return Patches(self.offset[rows], self.flux[rows], self.error[rows], self.wave[rows])

    def seen_from(self, position: Array) -> Patches:
        """The same fibres, with the sites moved by ``position`` (n, 2)."""
        return Patches(self.offset - position[:, None].astype(np.float32), self.flux, self.error, self.wave)


@dataclass(frozen=True)
class ExtractedSpectra:
    """Extracted spectra, each (n, b). ``flux`` and ``error`` are ``spec1d`` and ``spec1d_err``."""

    wave: Array
    flux: Array
    error: Array
    apcor: Array

    def __getitem__(self, rows: Array | slice) -> ExtractedSpectra:
        return ExtractedSpectra(*(values[rows] for values in vars(self).values()))

    def noise(self, wave: Array) -> Array:
        """The error over the seven bins nearest to ``wave``: the sigma of hetdex_api's flux limits."""
        near = np.abs(self.wave - BIN * np.rint(wave / BIN)[:, None]) < 3.5 * BIN
        return np.sqrt((self.error**2 * near).sum(axis=1))


def extract(psf: PipelinePSF, patches: Patches) -> ExtractedSpectra:
    """The PSF-weighted spectrum of each site, corrected for the light that misses its fibres.

    A site without fibres has flux and error 0.
    """
    weights, apcor = psf.weights(patches.offset, patches.wave)
    of_flux, of_variance = coefficients_of(weights, apcor)
    flux = np.einsum("nkb,nkb->nb", of_flux, patches.flux)
    variance = np.einsum("nkb,nkb->nb", of_variance, np.square(patches.error))
    return ExtractedSpectra(patches.wave, flux, np.sqrt(variance), apcor)
