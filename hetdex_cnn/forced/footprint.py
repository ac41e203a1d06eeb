"""Where sites fall on the detectors, and what light added there does to the frames and the spectra."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.forced.sites import Alteration, Sites
from hetdex_cnn.instrument.detector import bin_columns, count_errors, resample
from hetdex_cnn.instrument.extraction import BIN, Patches, bins_about
from hetdex_cnn.instrument.stamp import (
    CENTRE,
    STAMP_COLUMNS,
    STAMP_ROWS,
    Stamps,
    in_rows,
    line_electrons,
    row_weights,
    sum_rows,
)
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.fibers import ShotFibers

#: Light is added to this many of the nearest fibres, which reach 4.4″.
LIT_FIBERS = 32
#: The calibration is measured in this many bins about the site's wavelength.
_CALIBRATION_BINS = 30
#: The steps, in columns, of the search for a frame's shift. It reaches 1.9 Å, and comes within 0.06 Å.
_SHIFT_STEPS = (1 / 2, 1 / 4, 1 / 8, 1 / 16)


@dataclass(frozen=True)
class Footprint(Stamps):
    """The stamps of the k nearest fibres of n sites. A stamp is centred on the site's wavelength."""

    raw: Patches  #: the stored spectra of all the sites' fibres, of which these k come first
    same_frame: Array  #: (n, k, k): whether two fibres share an amplifier and an exposure
    wavelength: Array  #: (n, k, columns), Å, with the amplifier's correction
    response: Array  #: (n, k, columns): ``fiber_to_fiber``; 0 in a masked column or off the detector
    counts: Array  #: (n, k, columns): ``sky_subtracted``, in electrons
    sky: Array  #: (n, k, columns): ``sky_spectrum``, in electrons
    bin_column: Array  #: (n, k, b): the fractional column, in the stamp, of each of ``raw``'s bins
    gain: Array  #: (n, k): electrons, at a response of 1, for each unit of ``calfib``

    @classmethod
    def read(cls, file: ShotFibers, sites: Sites, raw: Patches) -> Footprint:
        lit = sites.nearest(LIT_FIBERS)
        column, bin_column = _columns(file, lit)
        first = np.rint(column).astype(np.intp) - CENTRE
        wavelength, trace, response, counts, sky = (
            _stamp_columns(file, name, lit.fiber, first)
            for name in ("wavelength", "trace", "fiber_to_fiber", "sky_subtracted", "sky_spectrum")
        )
        is_fiber = np.isfinite(lit.offset[..., 0])
        response *= (response > 0.1) & (counts != 0) & is_fiber[..., None]
        bin_column = bin_column - first[..., None].astype(np.float32)

        same_frame = _same_frame(file, lit.fiber) & is_fiber[:, None]
        near = (bins_about(sites.wave, _CALIBRATION_BINS) - sites.bins[:, :1])[:, None]
        calfib = np.take_along_axis(raw.flux[:, : lit.fiber.shape[1]], near, axis=2)
        near_column = _on_stamp(np.take_along_axis(bin_column, near, axis=2))
        gain, shift = _calibrate(_flattened(counts, response), near_column, calfib, same_frame)
        bin_column = _on_stamp(bin_column + shift[..., None])
        wavelength -= BIN * shift[..., None]  # a column is about as wide as a bin
        if calfib.any() and not (gain.any() and sky.any()):
            raise InputError(
                f"{file.path}: sky_subtracted, sky_spectrum, fiber_to_fiber or wavelength is zero or does "
                "not match calfib, so a planted line cannot be turned into electrons."
            )
        trace = trace[..., CENTRE]
        return cls(column, trace, raw, same_frame, wavelength, response, counts, sky, bin_column, gain)

    def line(self, flux: Array, wave: Array, sigma: Array) -> Array:
        """The electrons (n, k, rows, columns) expected of a line at each site.

        ``flux`` (n, k) is what enters each fibre, and ``wave`` and ``sigma`` (n,) are in Å. A neighbour's
        light is given the spectrum of the stamp's own fibre.
        """
        light = (flux * self.gain).astype(np.float32)[:, None] * self.same_frame
        wave, sigma = (values.astype(np.float32)[:, None, None, None] for values in (wave, sigma))
        rows = in_rows(light, self.profiles(self.trace[:, None]))
        return line_electrons(rows, self.wavelength[:, :, None] - wave, sigma, self.response[:, :, None])

    def extracted(self, stamps: Array) -> Array:
        """The electrons (n, k, columns) that the reduction finds in ``stamps`` (n, k, rows, columns)."""
        own = self.profiles(self.trace[..., None])[:, :, 0]
        return sum_rows(row_weights(own), stamps)

    def spectra_with(self, stamps: Array) -> Patches:
        """The raw patches, with the flux and the errors that they would have had with ``stamps`` added.

        The stored errors hold factors that the files do not, so they are scaled and not computed afresh.
        Masked bins stay masked.
        """
        before, after = (
            resample(_flattened(counts, self.response), self.bin_column)
            for counts in (self.counts, self.counts + self.extracted(stamps))
        )
        k = stamps.shape[1]
        new_flux, new_error = self.raw.flux.copy(), self.raw.error.copy()
        added = (after - before) / np.where(self.gain > 0, self.gain, np.inf)[..., None]
        new_flux[:, :k] += np.where(self.raw.flux[:, :k] == 0, 0, added)
        gain = self.gain[..., None]
        changed = np.nonzero((np.abs(new_flux - self.raw.flux)[:, :k] * gain).max(axis=-1) > 2)  # electrons
        sky = resample(self.sky[changed], self.bin_column[changed])
        old, new = (
            count_errors(sky, values[changed] * gain[changed]) for values in (self.raw.flux, new_flux)
        )
        new_error[changed] *= new / old
        return Patches(self.raw.offset, new_flux, new_error, self.raw.wave)

    def adding(self, stamps: Array, rows: Array) -> Alteration:
        """What puts ``stamps`` into the windows of the sites ``rows``.

        A pixel that the reduction has set to zero stays zero.
        """

        def alter(pixels: Array, site: Array, place: Array, row: Array, column: Array) -> None:
            lit = np.flatnonzero(place < stamps.shape[1])
            stamp = (rows[site[lit]], place[lit])
            height, width = pixels.shape[1:]
            down = row[lit] - np.rint(self.trace[stamp]).astype(np.intp) + (STAMP_ROWS - height) // 2
            right = column[lit] - np.rint(self.column[stamp]).astype(np.intp) + (STAMP_COLUMNS - width) // 2
            added = _windows(stamps[stamp], down, right, height, width)
            pixels[lit] = (pixels[lit] + added) * (pixels[lit] != 0)

        return alter


def _windows(stamps: Array, down: Array, right: Array, height: int, width: int) -> Array:
    """A window of each of ``stamps`` (m, rows, columns), from (``down``, ``right``); zero off the stamp."""
    rows, columns = 2, 8
    padded = np.pad(stamps, ((0, 0), (rows, rows), (columns, columns)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (height, width), axis=(1, 2))
    corner = (
        np.clip(down + rows, 0, windows.shape[1] - 1),
        np.clip(right + columns, 0, windows.shape[2] - 1),
    )
    return windows[np.arange(len(stamps)), *corner]


def _columns(file: ShotFibers, sites: Sites) -> tuple[Array, Array]:
    """In each fibre, the fractional detector columns of the site's wavelength (n, k) and bins (n, k, b)."""
    distinct, which = np.unique(sites.fiber, return_inverse=True)
    of_every_bin = bin_columns(file.whole("wavelength", distinct))
    bins = sites.bins
    stretches = np.lib.stride_tricks.sliding_window_view(of_every_bin, bins.shape[1], axis=1)
    of_bins = stretches[which.reshape(sites.fiber.shape), bins[:, :1]]
    site_bin = (sites.wave - SPECTRUM_WAVE[bins[:, 0]]) / BIN
    of_site = resample(
        np.nan_to_num(of_bins), np.broadcast_to(site_bin[:, None, None], (*sites.fiber.shape, 1))
    )
    return of_site[..., 0], of_bins


def _same_frame(file: ShotFibers, fiber: Array) -> Array:
    """(n, k, k): whether two of the fibres (n, k) share an amplifier and an exposure."""
    amplifier = np.unique(file.index["multiframe"][fiber], return_inverse=True)[1].reshape(fiber.shape)
    exposure = file.index["expnum"][fiber]
    return (amplifier[:, :, None] == amplifier[:, None]) & (exposure[:, :, None] == exposure[:, None])


def _stamp_columns(file: ShotFibers, name: str, fiber: Array, first: Array) -> Array:
    """A native column of ``/Data/Fibers`` from the detector column ``first``; 0 off the detector."""
    inside = np.clip(first, 0, file.shape[1] - STAMP_COLUMNS)
    values = np.nan_to_num(file.pieces(name, fiber, inside, STAMP_COLUMNS), posinf=0, neginf=0)
    overhangs = np.nonzero(inside != first)
    columns = (first - inside)[overhangs][:, None] + np.arange(STAMP_COLUMNS)
    on_detector = (columns >= 0) & (columns < STAMP_COLUMNS)
    values[overhangs] = np.take_along_axis(values[overhangs], columns % STAMP_COLUMNS, axis=1) * on_detector
    return values


def _on_stamp(column: Array) -> Array:
    """Fractional columns of a stamp, with NaN for those beyond its ends."""
    return np.where((column >= 0) & (column <= STAMP_COLUMNS - 1), column, np.nan)


def _flattened(counts: Array, response: Array) -> Array:
    """The electrons at a response of 1; 0 where there is none."""
    return counts / np.where(response > 0, response, np.inf)


def _calibrate(electrons: Array, bin_column: Array, calfib: Array, same_frame: Array) -> tuple[Array, Array]:
    """Each frame's gain, and the shift to add to ``bin_column``: both (n, k), and 0 if they cannot be told.

    The pipeline resamples ``calfib`` on ``wavelength`` plus a correction for each amplifier. Neither that nor
    the amplifier's sensitivity is stored, but both arrays hold the same noise, and that measures them.
    """

    def fit_at(shift: Array) -> Array:
        in_bins = resample(electrons, bin_column + shift[..., None])
        return np.stack([*_regress(in_bins, calfib, same_frame), shift], dtype=np.float32)

    best = fit_at(np.zeros(calfib.shape[:2], np.float32))
    for step in _SHIFT_STEPS:
        for tried in (fit_at(best[2] - step), fit_at(best[2] + step)):
            best = np.where(tried[0] > best[0], tried, best)
    correlation, gain, shift = best
    return gain * (correlation > 0.5), shift * (correlation > 0.5)


def _regress(electrons: Array, calfib: Array, same_frame: Array) -> tuple[Array, Array]:
    """Over each frame's fibres: the correlation of the two, and the electrons for each unit of ``calfib``."""
    used = (electrons != 0) & (calfib != 0)
    sums = [
        (first * second * used).sum(axis=-1)
        for first, second in ((electrons, calfib), (calfib, calfib), (electrons, electrons))
    ]
    product, calfib_power, electron_power = np.moveaxis(
        same_frame.astype(float) @ np.stack(sums, axis=-1), -1, 0
    )
    correlation = product / np.maximum(np.sqrt(calfib_power * electron_power), 1e-30)
    return correlation, product / np.maximum(calfib_power, 1e-30)
