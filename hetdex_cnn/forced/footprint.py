"""Where sites fall on the detectors, and what light added there does to the frames and the spectra."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.forced.sites import Alteration, Sites
from hetdex_cnn.instrument.detector import TRACE_OFFSET, bin_columns, count_errors, fiber_profile, resample
from hetdex_cnn.instrument.extraction import BIN, Patches
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.fibers import ShotFibers

#: A stamp is a fibre's window of a cutout, and wider, so that the cutout can follow the fitted wavelength.
STAMP_ROWS, STAMP_COLUMNS = 9, 108
#: Light is added to this many of the nearest fibres, which reach 4.4″.
LIT_FIBERS = 32
#: The calibration is measured within this many Å of the site's wavelength.
_CALIBRATION_REACH = 30


@dataclass(frozen=True)
class Footprint:
    """The stamps of the k nearest fibres of n sites. A stamp is centred on the site's wavelength."""

    raw: Patches  #: the stored spectra of all the sites' fibres, of which these k come first
    same_frame: Array  #: (n, k, k): whether two fibres share an amplifier and an exposure
    column: Array  #: (n, k): the fractional column of the site's wavelength
    trace: Array  #: (n, k): the stored trace there
    wavelength: Array  #: (n, k, columns), Å
    response: Array  #: (n, k, columns): ``fiber_to_fiber``; 0 in a masked column or off the detector
    counts: Array  #: (n, k, columns): ``sky_subtracted``, in electrons
    sky: Array  #: (n, k, columns): ``sky_spectrum``, in electrons
    bin_column: Array  #: (n, k, b): the fractional column, in the stamp, of each of ``raw``'s bins
    gain: Array  #: (n, k): electrons, at a response of 1, for each unit of ``calfib``

    @classmethod
    def read(cls, file: ShotFibers, sites: Sites, raw: Patches) -> Footprint:
        lit = sites.nearest(LIT_FIBERS)
        column, bin_column = _columns(file, lit)
        first = np.rint(column).astype(np.intp) - STAMP_COLUMNS // 2
        wavelength, trace, response, counts, sky = (
            _stamp_columns(file, name, lit.fiber, first)
            for name in ("wavelength", "trace", "fiber_to_fiber", "sky_subtracted", "sky_spectrum")
        )
        is_fiber = np.isfinite(lit.offset[..., 0])
        response *= (response > 0.1) & (counts != 0) & is_fiber[..., None]
        bin_column = bin_column - first[..., None].astype(np.float32)
        bin_column[~((bin_column >= 0) & (bin_column <= STAMP_COLUMNS - 1))] = np.nan

        same_frame = _same_frame(file, lit.fiber) & is_fiber[:, None]
        is_near = np.abs(raw.wave - sites.wave[:, None])[:, None] < _CALIBRATION_REACH
        calfib = raw.flux[:, : lit.fiber.shape[1]] * is_near
        gain = _regress(_in_bins(counts, response, bin_column), calfib, same_frame)
        if calfib.any() and not (gain.any() and sky.any()):
            raise InputError(
                f"{file.path}: sky_subtracted, sky_spectrum, fiber_to_fiber or wavelength is zero or does "
                "not match calfib, so a planted line cannot be turned into electrons."
            )
        trace = trace[..., STAMP_COLUMNS // 2]
        return cls(raw, same_frame, column, trace, wavelength, response, counts, sky, bin_column, gain)

    def stamps_of(self, flux: Array, spectrum: Array | float = 1.0) -> Array:
        """The electrons (n, k, rows, columns) of a ``calfib`` of ``flux`` (n, k) times ``spectrum``.

        ``spectrum`` is (n, k, columns). A stamp also catches the edge of its neighbours' light, which is
        given its own fibre's spectrum.
        """
        rows = np.rint(self.trace)[..., None] + np.arange(STAMP_ROWS, dtype=np.float32) - STAMP_ROWS // 2
        from_centre = rows[..., None] - (self.trace - np.float32(TRACE_OFFSET))[:, None, None]
        profiles = fiber_profile(from_centre) * self.same_frame[:, :, None]
        in_row = profiles @ (flux * self.gain).astype(np.float32)[:, None, :, None]
        return in_row * (spectrum * self.response).astype(np.float32)[:, :, None]

    @property
    def own_profile(self) -> Array:
        """(n, k, rows): the share of a fibre's light in each row of its own stamp."""
        centre = self.trace - np.rint(self.trace) - np.float32(TRACE_OFFSET) + STAMP_ROWS // 2
        return fiber_profile(np.arange(STAMP_ROWS, dtype=np.float32) - centre[..., None])

    def extracted(self, stamps: Array) -> Array:
        """The electrons (n, k, columns) that the reduction finds in ``stamps`` (n, k, rows, columns)."""
        profile = self.own_profile
        return ((profile / np.square(profile).sum(axis=-1, keepdims=True))[:, :, None] @ stamps)[:, :, 0]

    def in_flux(self, electrons: Array) -> Array:
        """What adding ``electrons`` (n, k, columns) adds to ``calfib`` (n, k, b)."""
        before, after = (
            _in_bins(c, self.response, self.bin_column) for c in (self.counts, self.counts + electrons)
        )
        return (after - before) / np.where(self.gain > 0, self.gain, np.inf)[..., None]

    def with_flux(self, flux: Array) -> Patches:
        """The raw patches with ``flux`` (n, k, b) in the lit fibres, and the errors that it would have had.

        The stored errors hold factors that the files do not, so they are scaled and not computed afresh.
        Masked bins stay masked.
        """
        k = flux.shape[1]
        new_flux, new_error = self.raw.flux.copy(), self.raw.error.copy()
        new_flux[:, :k] = np.where(self.raw.flux[:, :k] == 0, 0, flux)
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


def _in_bins(counts: Array, response: Array, bin_column: Array) -> Array:
    return resample(counts / np.where(response > 0, response, np.inf), bin_column)


def _regress(electrons: Array, calfib: Array, same_frame: Array) -> Array:
    """Electrons for each unit of ``calfib``, over each frame's fibres; 0 if the two are unrelated.

    The amplifier's sensitivity is not stored, but both arrays hold the same noise, and that measures it.
    """
    used = (electrons != 0) & (calfib != 0)
    sums = [
        (first * second * used).sum(axis=-1)
        for first, second in ((electrons, calfib), (calfib, calfib), (electrons, electrons))
    ]
    product, calfib_power, electron_power = np.moveaxis(
        same_frame.astype(float) @ np.stack(sums, axis=-1), -1, 0
    )
    related = product > 0.5 * np.sqrt(calfib_power * electron_power)
    return np.where(related, product / np.where(related, calfib_power, 1), 0).astype(np.float32)
