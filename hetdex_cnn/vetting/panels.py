"""A card's pictures and plots, ready to draw.

Every choice of scale, range and label is made here, so that matplotlib and the browser show the same.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.vetting.card import Card

#: Evenly spaced colours, from a tile's level 0 to its level 255.
PALETTES = {
    "light": ["#ffffff", "#000000"],
    "heat": ["#000004", "#51127c", "#b73779", "#fc8961", "#fcfdbf"],
}
#: What each palette's scale means.
LEGENDS = {"light": "dark is bright: darker means more light", "heat": "yellow is where the model looks"}
FLUX_UNIT = "10⁻¹⁷ erg/s/cm²/Å"
#: Pixels in units of their noise, and the levels that they get. The stretch is the same on every card,
#: so that the eye can learn it, and its last part keeps the shape of a bright line visible.
_STRETCH = (-2.5, 3.5, 15), (0, 215, 255)
#: The sigma of the smoothing, in rows and in columns: about the size of an unresolved line.
_SMOOTHING = 1.1, 1.2
#: A smoothed tile has too few independent pixels to measure its noise from. It is taken to be this many
#: times the plain one's, which leaves room for the correlation between neighbouring pixels.
_SMOOTHED_NOISE = 1.5
#: The plot of the line reaches this far to each side, Å.
_REACH = 50


@dataclass(frozen=True)
class Tile:
    """A small picture. ``levels`` is (rows, columns) uint8, with row 0 at the bottom."""

    title: str
    levels: Array
    palette: str = "light"


@dataclass(frozen=True)
class Plot:
    """A spectrum at evenly spaced wavelengths (Å), in `FLUX_UNIT`, with NaN where it has no data."""

    title: str
    wave: Array
    flux: Array
    #: Drawn as a band of one sigma about zero.
    error: Array
    #: The fitted line, at evenly spaced points from the first wavelength to the last.
    fit: Array | None
    #: The wavelength to mark.
    line: float | None
    flux_range: tuple[float, float]

    @property
    def caption(self) -> str:
        """The title, and a key to what is drawn."""
        keys = [self.title]
        if self.fit is not None:
            keys.append("blue: the fit")
        if np.isfinite(self.error).any():
            keys.append("grey: ±1σ")
        return "; ".join(keys)

    @property
    def wave_range(self) -> tuple[float, float]:
        return float(self.wave[0]), float(self.wave[-1])

    @property
    def wave_ticks(self) -> list[float]:
        return _ticks(*self.wave_range, most=9)

    @property
    def flux_ticks(self) -> list[float]:
        return _ticks(*self.flux_range, most=5)


def _ticks(low: float, high: float, most: int) -> list[float]:
    """At most so many round values between two limits."""
    least = (high - low) / most
    decade = 10 ** np.floor(np.log10(least))
    step = next(factor * decade for factor in (1, 2, 2.5, 5, 10, 20) if factor * decade > least)
    return [float(f"{k * step:.6g}") for k in range(int(np.ceil(low / step)), int(np.floor(high / step)) + 1)]


@functools.cache
def _blur(size: int, sigma: float) -> Array:
    """A matrix that smooths along one axis, and leaves white noise as strong at the edges as inside."""
    weights = np.exp(-0.5 * (np.subtract.outer(np.arange(size), np.arange(size)) / sigma) ** 2)
    return weights / np.linalg.norm(weights, axis=1, keepdims=True)


def _noise(pixels: Array, exposed: Array) -> float:
    """A deviation that neither the line nor a continuum along some rows inflates."""
    about_rows = np.abs(pixels - np.median(pixels, axis=-1, keepdims=True))[exposed]
    return 1.4826 * float(np.median(about_rows)) or float(pixels.std()) or 1.0


def _plain_and_smoothed(pixels: Array) -> list[Array]:
    """Levels of (..., rows, columns), as they are and smoothed. All the pictures share one scale."""
    pixels = np.nan_to_num(pixels.astype(float), nan=0, posinf=0, neginf=0)
    exposed = pixels != 0  # beyond the detector's edge, cutouts are padded with zeros
    plain = np.where(exposed, pixels - np.median(pixels[exposed]), 0)
    rows, columns = plain.shape[-2:]
    smoothed = _blur(rows, _SMOOTHING[0]) @ plain @ _blur(columns, _SMOOTHING[1]).T
    noise = _noise(plain, exposed)
    in_sigmas = plain / noise, smoothed / (noise * _SMOOTHED_NOISE)
    return [np.interp(values, *_STRETCH).round().astype(np.uint8) for values in in_sigmas]


def _has_pixels(pixels: Array) -> bool:
    return bool(np.any(np.isfinite(pixels) & (pixels != 0)))


def tile_rows(card: Card) -> list[list[Tile]]:
    """The sum, the fibres and the maps: two tiles a row, or one where there are no fibres."""
    if card.image is None or not _has_pixels(card.image):
        return []
    plain, smoothed = _plain_and_smoothed(card.image)
    sums = [Tile("sum of all fibres", plain), Tile("sum, smoothed", smoothed)]
    maps = [
        Tile(f"Grad-CAM++, layer {number}", np.rint(255 * heat).astype(np.uint8), "heat")
        for number, heat in enumerate([] if card.maps is None else card.maps, start=1)
    ]
    if card.fibers is None or not _has_pixels(card.fibers):
        return [[tile] for tile in sums + maps]
    rows = [sums]
    for k, (plain, smoothed) in enumerate(zip(*_plain_and_smoothed(card.fibers), strict=True)):
        if _has_pixels(card.fibers[k]):
            weight = "" if card.weights is None else f", weight {card.weights[k]:.2f}"
            rows.append([Tile(f"fibre {k + 1}{weight}", plain), Tile("smoothed", smoothed)])
    return [*rows, maps] if maps else rows


def _fitted_line(card: Card, wave: Array, flux: Array, error: Array) -> Array | None:
    """The catalog's Gaussian, on the constant that fits these bins best.

    The catalog's own ``continuum`` is not used, because its unit differs between the survey's files.
    """
    if not (np.isfinite(card.flux) and 0 < card.linewidth < np.inf):
        return None

    def gaussian(at: Array) -> Array:
        peak = card.flux / (card.linewidth * np.sqrt(2 * np.pi))
        return peak * np.exp(-0.5 * ((at - card.wave) / card.linewidth) ** 2)

    measured = np.isfinite(flux)
    weights = error[measured] ** -2 if np.isfinite(error[measured]).all() else None
    level = np.average((flux - gaussian(wave))[measured], weights=weights)
    return level + gaussian(np.linspace(wave[0], wave[-1], 4 * len(wave) - 3))


def _padded(low: float, high: float) -> tuple[float, float]:
    """A range of flux that includes zero, with a margin."""
    low, high = min(low, 0), max(high, 0)
    margin = 0.08 * (high - low) or 1.0
    return float(low - margin), float(high + margin)


def plots(card: Card) -> list[Plot]:
    """The line with its fit, and the whole spectrum, as far as the card has them."""
    if card.spectrum is None or not _has_pixels(card.spectrum):
        return []
    flux = np.where(np.isfinite(card.spectrum), card.spectrum.astype(float), np.nan)
    error = np.full(len(flux), np.nan) if card.spectrum_err is None else card.spectrum_err.astype(float)
    error[~(np.isfinite(error) & (error > 0))] = np.nan
    # The noisy ends of the spectrum may leave the plot, but not the line.
    low, high = np.nanpercentile(flux, [1.5, 98.5])
    near = np.abs(SPECTRUM_WAVE - card.wave) <= _REACH
    if np.count_nonzero(np.isfinite(flux[near])) < 2:
        return [Plot("whole spectrum", SPECTRUM_WAVE, flux, error, None, None, _padded(low, high))]
    line = SPECTRUM_WAVE[near], flux[near], error[near]
    fit = _fitted_line(card, *line)
    # A masked bin's error is huge, so the smallest one stands for the band.
    shown = np.r_[flux[near], -np.fmin.reduce(error[near]), [] if fit is None else fit]
    line_range = _padded(np.nanmin(shown), np.nanmax(shown))
    whole_range = _padded(low, max(high, 1.2 * np.nanmax(flux[near])))
    return [
        Plot("the line", *line, fit, card.wave, line_range),
        Plot("whole spectrum", SPECTRUM_WAVE, flux, error, None, card.wave, whole_range),
    ]
