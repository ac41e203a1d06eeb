"""A card's pictures and plots, ready to draw.

Every choice of scale, range and label is made here, so that matplotlib and the browser show the same.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.model.tiles import Tile, cutout_levels, cutout_tile, map_tile
from hetdex_cnn.survey.constants import SPECTRUM_WAVE

FLUX_UNIT = "10⁻¹⁷ erg/s/cm²/Å"
#: The plot of the line reaches this far to each side, Å.
_REACH = 50


class CatalogLine(NamedTuple):
    """A line as the catalog gives it: Å, 1e-17 erg/s/cm², and its Gaussian sigma in Å. Any may be NaN."""

    wave: float
    flux: float
    linewidth: float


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
            keys.append("grey: ±1σ noise")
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


@dataclass(frozen=True)
class Panels:
    """All that is shown of one card."""

    name: str
    #: The sentences that answer whether it is real, and how bright.
    answer: str
    #: Each with its name and its text.
    scores: list[tuple[str, str]]
    measurements: list[tuple[str, str]]
    status: str
    needs_care: bool
    simulated: bool
    tiles: list[list[Tile]]
    plots: list[Plot]


def _ticks(low: float, high: float, most: int) -> list[float]:
    """At most so many round values between two limits."""
    least = (high - low) / most
    decade = 10 ** np.floor(np.log10(least))
    step = next(factor * decade for factor in (1, 2, 2.5, 5, 10, 20) if factor * decade > least)
    return [float(f"{k * step:.6g}") for k in range(int(np.ceil(low / step)), int(np.floor(high / step)) + 1)]


def _has_pixels(pixels: Array) -> bool:
    return bool(np.any(np.isfinite(pixels) & (pixels != 0)))


def tile_rows(
    image: Array | None, fibers: Array | None, weights: Array | None, maps: Array | None
) -> list[list[Tile]]:
    """The sum, the fibres and the maps: two tiles a row, or one where there are no fibres."""
    if image is None or not _has_pixels(image):
        return []
    sums = [cutout_tile("sum of all fibres", image), cutout_tile("sum, smoothed", image, smoothed=True)]
    layers = [
        map_tile(f"Grad-CAM++, layer {k + 1}", heat) for k, heat in enumerate([] if maps is None else maps)
    ]
    if fibers is None or not _has_pixels(fibers):
        return [[tile] for tile in sums + layers]
    rows = [sums]
    plain, smoothed = cutout_levels(fibers), cutout_levels(fibers, smoothed=True)
    for k, fiber in enumerate(fibers):
        if _has_pixels(fiber):
            weight = "" if weights is None else f", weight {weights[k]:.2f}"
            rows.append([Tile(f"fibre {k + 1}{weight}", plain[k]), Tile("smoothed", smoothed[k])])
    return [*rows, layers] if layers else rows


def _fitted_line(line: CatalogLine, wave: Array, flux: Array, error: Array) -> Array | None:
    """The catalog's Gaussian, on the constant that fits these bins best.

    The catalog's own ``continuum`` is not used, because its unit differs between the survey's files.
    """
    if not (np.isfinite(line.flux) and 0 < line.linewidth < np.inf):
        return None

    def gaussian(at: Array) -> Array:
        peak = line.flux / (line.linewidth * np.sqrt(2 * np.pi))
        return peak * np.exp(-0.5 * ((at - line.wave) / line.linewidth) ** 2)

    measured = np.isfinite(flux)
    weights = error[measured] ** -2 if np.isfinite(error[measured]).all() else None
    level = np.average((flux - gaussian(wave))[measured], weights=weights)
    return level + gaussian(np.linspace(wave[0], wave[-1], 4 * len(wave) - 3))


def _padded(low: float, high: float) -> tuple[float, float]:
    """A range of flux that includes zero, with a margin."""
    low, high = min(low, 0), max(high, 0)
    margin = 0.08 * (high - low) or 1.0
    return float(low - margin), float(high + margin)


def plots(spectrum: Array | None, spectrum_err: Array | None, line: CatalogLine) -> list[Plot]:
    """The line with its fit, and the whole spectrum, as far as the card has them."""
    if spectrum is None or not _has_pixels(spectrum):
        return []
    flux = np.where(np.isfinite(spectrum), spectrum.astype(float), np.nan)
    error = np.full(len(flux), np.nan) if spectrum_err is None else spectrum_err.astype(float)
    error[~(np.isfinite(error) & (error > 0))] = np.nan
    # The noisy ends of the spectrum may leave the plot, but not the line.
    low, high = np.nanpercentile(flux, [1.5, 98.5])
    near = np.abs(SPECTRUM_WAVE - line.wave) <= _REACH
    if np.count_nonzero(np.isfinite(flux[near])) < 2:
        return [Plot("whole spectrum", SPECTRUM_WAVE, flux, error, None, None, _padded(low, high))]
    stretch = SPECTRUM_WAVE[near], flux[near], error[near]
    fit = _fitted_line(line, *stretch)
    # A masked bin's error is huge, so the smallest one stands for the band.
    shown = np.r_[flux[near], -np.fmin.reduce(error[near]), [] if fit is None else fit]
    line_range = _padded(np.nanmin(shown), np.nanmax(shown))
    whole_range = _padded(low, max(high, 1.2 * np.nanmax(flux[near])))
    return [
        Plot("the line", *stretch, fit, line.wave, line_range),
        Plot("whole spectrum", SPECTRUM_WAVE, flux, error, None, line.wave, whole_range),
    ]
