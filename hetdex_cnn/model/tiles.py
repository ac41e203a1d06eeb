"""How a cutout or a map is scaled and drawn: in the galleries, on a card, and on the vetting page.

Scaling needs no matplotlib, as the page paints the same levels in the browser.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array

#: Evenly spaced colours, from a tile's level 0 to its level 255.
PALETTES = {
    "light": ["#ffffff", "#000000"],
    "heat": ["#000004", "#51127c", "#b73779", "#fc8961", "#fcfdbf"],
}
#: What each palette's scale means.
LEGENDS = {"light": "dark is bright: darker means more light", "heat": "yellow is where the model looks"}
#: Pixels in units of their noise, and the levels that they get. The stretch is the same in every picture,
#: so that the eye can learn it, and its last part keeps the shape of a bright line visible.
_STRETCH = (-2.5, 3.5, 15), (0, 215, 255)
#: The sigma of the smoothing, in rows and in columns: about the size of an unresolved line.
_SMOOTHING = 1.1, 1.2
#: A smoothed tile has too few independent pixels to measure its noise from. It is taken to be this many
#: times the plain one's, which leaves room for the correlation between neighbouring pixels.
_SMOOTHED_NOISE = 1.5


@dataclass(frozen=True)
class Tile:
    """A small picture. ``levels`` is (rows, columns) uint8, with row 0 at the bottom."""

    title: str
    levels: Array
    palette: str = "light"

    def draw(self, ax: Any, left: float, right: float, bottom: float, top: float) -> None:
        """Fill that rectangle of a matplotlib axis."""
        from matplotlib.colors import LinearSegmentedColormap

        colours = LinearSegmentedColormap.from_list(self.palette, PALETTES[self.palette])
        extent = left, right, bottom, top
        ax.imshow(colours(self.levels, bytes=True), origin="lower", extent=extent, interpolation="none")


@functools.cache
def _blur(size: int, sigma: float) -> Array:
    """A matrix that smooths along one axis, and leaves white noise as strong at the edges as inside."""
    weights = np.exp(-0.5 * (np.subtract.outer(np.arange(size), np.arange(size)) / sigma) ** 2)
    return weights / np.linalg.norm(weights, axis=1, keepdims=True)


def _noise(pixels: Array, exposed: Array) -> float:
    """A deviation that neither the line nor a continuum along some rows inflates."""
    about_rows = np.abs(pixels - np.median(pixels, axis=-1, keepdims=True))[exposed]
    about_rows = about_rows[about_rows > 0]  # a standardised cutout's padding is flat, but no longer zero
    return 1.4826 * float(np.median(about_rows)) if len(about_rows) else float(pixels.std()) or 1.0


def cutout_levels(pixels: Array, *, smoothed: bool = False) -> Array:
    """The levels of pixels (..., rows, columns) in any unit. All the pictures share one scale."""
    pixels = np.nan_to_num(pixels.astype(float), nan=0, posinf=0, neginf=0)
    exposed = pixels != 0  # beyond the detector's edge, cutouts are padded with zeros
    if exposed.any():
        pixels[exposed] -= np.median(pixels[exposed])
    noise = _noise(pixels, exposed)
    if smoothed:
        rows, columns = pixels.shape[-2:]
        pixels = _blur(rows, _SMOOTHING[0]) @ pixels @ _blur(columns, _SMOOTHING[1]).T
        noise *= _SMOOTHED_NOISE
    return np.interp(pixels / noise, *_STRETCH).round().astype(np.uint8)


def cutout_tile(title: str, pixels: Array, *, smoothed: bool = False) -> Tile:
    """One cutout, on the scale of its own noise."""
    return Tile(title, cutout_levels(pixels, smoothed=smoothed))


def map_tile(title: str, heat: Array) -> Tile:
    """A Grad-CAM++ map, which runs from 0 to 1."""
    return Tile(title, np.rint(255 * heat).astype(np.uint8), "heat")
