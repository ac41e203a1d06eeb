"""Places in one shot: the fibres about them, their spectra and their cutouts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.cutouts.extract import cut
from hetdex_cnn.instrument.extraction import ExtractedSpectra, Patches, bins_about, extract, fill_masks
from hetdex_cnn.instrument.psf import PipelinePSF
from hetdex_cnn.instrument.search import Measurement
from hetdex_cnn.survey import sky
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.fibers import ShotFibers

#: A position is covered if a fibre's centre lies within this many arcsec. Between dithers, one is within 0.9.
COVERAGE = 2.0
#: Bins read of each fibre: those of the fit, and enough more to fill its masks and smooth its errors.
BINS_READ = 80
#: Sites measured together. Their arrays then stay within the processor's cache.
SITES_AT_ONCE = 128

#: Changes, in place, windows (m, height, width) of the fibres at (site, place), centred on (row, column).
Alteration = Callable[[Array, Array, Array, Array, Array], None]


@dataclass(frozen=True)
class Sites:
    """Positions and wavelengths in a shot, each with the k fibres about it, the nearest first."""

    ra: Array
    dec: Array
    wave: Array
    fiber: Array  #: (n, k): rows of ``/Data/Fibers``. Spare places repeat the nearest fibre.
    offset: Array  #: (n, k, 2): NaN in spare places

    def __len__(self) -> int:
        return len(self.wave)

    def __getitem__(self, rows: Array | slice) -> Sites:
        return Sites(*(values[rows] for values in vars(self).values()))

    @property
    def covered(self) -> Array:
        """True where the nearest fibre is close enough for a measurement."""
        return sky.distance(self.offset[:, 0]) < COVERAGE

    @property
    def bins(self) -> Array:
        """The indices (n, `BINS_READ`) of the bins about each site's wavelength."""
        return bins_about(self.wave, BINS_READ)

    def nearest(self, count: int) -> Sites:
        """The same sites, with at most ``count`` fibres each."""
        return dataclasses.replace(self, fiber=self.fiber[:, :count], offset=self.offset[:, :count])


def filled(raw: Patches) -> Patches:
    """``raw`` with its masks filled."""
    return Patches(raw.offset, *fill_masks(raw.flux, raw.error), raw.wave)


class ShotSky:
    """An open shot file, seen as the pipeline sees it."""

    def __init__(self, file: ShotFibers) -> None:
        self.file = file

    @functools.cached_property
    def psf(self) -> PipelinePSF:
        return PipelinePSF(self.file.observing.seeing, self.file.observing.structaz)

    @functools.cached_property
    def _fibers(self) -> sky.Neighbourhood:
        return sky.Neighbourhood(self.file.index["ra"], self.file.index["dec"])

    def sites(self, ra: Array, dec: Array, wave: Array, radius: float) -> Sites:
        """Sites with their fibres within ``radius`` arcsec."""
        return Sites(ra, dec, wave, *self._fibers.around(ra, dec, radius))

    def raw_patches(self, sites: Sites) -> Patches:
        """``calfib`` and ``calfibe`` about each site's wavelength, as stored: masks are still 0."""
        self.file.require_spectra()
        bins = sites.bins
        flux, error = (
            self.file.pieces(name, sites.fiber, bins[:, :1], BINS_READ) for name in ("calfib", "calfibe")
        )
        usable = np.isfinite(flux + error)
        return Patches(
            sites.offset, np.where(usable, flux, 0), np.where(usable, error, 0), SPECTRUM_WAVE[bins]
        )

    def whole_spectra(
        self, sites: Sites, position: Array, changed: Patches | None = None, *, without_dead: bool = False
    ) -> ExtractedSpectra:
        """Spectra of all 1,036 bins, at ``position`` (n, 2) from each site.

        ``changed``, which are raw patches of the same sites, take the place of what is stored. The pipeline
        counts a dead fibre as one that saw no light; ``without_dead`` leaves it out.
        """
        offset = sites.offset - position[:, None].astype(np.float32)
        order = np.argsort(sky.distance(offset), axis=1)[
            :, : (self.psf.shares(offset) > 0).sum(axis=1).max(initial=1)
        ]
        whole = ExtractedSpectra(*np.zeros((4, len(sites), len(SPECTRUM_WAVE)), np.float32))
        for part in blocks(len(sites), 8):
            each = np.arange(part.start, part.stop)[:, None]
            flux, error = (
                self.file.whole(name, sites.fiber[each, order[part]]) for name in ("calfib", "calfibe")
            )
            if changed is not None:
                for values, patch in ((flux, changed.flux), (error, changed.error)):
                    np.put_along_axis(values, sites[part].bins[:, None], patch[each, order[part]], axis=2)
            used = offset[each, order[part]]
            if without_dead:
                used[~(error[..., ::16] > 0).any(axis=2)] = np.nan
            spectra = extract(self.psf, filled(Patches(used, flux, error, SPECTRUM_WAVE)))
            for name, values in vars(spectra).items():
                getattr(whole, name)[part] = values
        return whole

    def cutouts(
        self, sites: Sites, measured: Measurement, request: Request, alteration: Alteration | None = None
    ) -> Cutouts:
        """What get_spec2D would cut for detections at the measured positions and ``wavein``."""
        site, place = np.nonzero(measured.shares)
        fibers = self.file.as_listed(
            sites.fiber[site, place], measured.wavein[site], measured.shares[site, place]
        )

        def alter(pixels: Array, slots: Array, row: Array, column: Array) -> None:
            if alteration is not None:
                alteration(pixels, site[slots], place[slots], row, column)

        counts = np.bincount(site, minlength=len(sites))
        return cut(self.file, np.zeros(len(sites), np.int64), counts, fibers, request, alter)
