"""Pictures of cutouts and of their Grad-CAM++ maps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.drawing import BLUE, ORANGE, finish, own_style, panels
from hetdex_cnn.cutouts.batch import HEIGHT
from hetdex_cnn.model.inputs import CROP
from hetdex_cnn.model.tiles import Tile, cutout_tile, map_tile

if TYPE_CHECKING:
    from hetdex_cnn.model.diagnostics import Explanation

_LAYERS = {"conv1": BLUE, "conv2": ORANGE}
#: In a cutout's pixels: the room for a row's label, between tiles, and above a row with and without titles.
_MARGIN, _GAP, _TITLED, _UNTITLED = 22, 2, 5.5, 0.6


@own_style()
def sheet(rows: Sequence[tuple[str, Sequence[Tile]]], columns: int) -> Figure:
    """Labelled rows of 9 by 40 tiles. One axis holds them all, which is many times quicker than one each."""
    bottoms = np.cumsum(
        [HEIGHT + (_TITLED if not tiles or tiles[0].title else _UNTITLED) for _, tiles in rows]
    )
    pitch = CROP + _GAP
    width = _MARGIN + columns * pitch
    inch = min(11 / width, 0.07)
    figure, ax = panels(1, 1, width * inch, (bottoms[-1] + 1) * inch + 0.3)
    for (label, tiles), bottom in zip(rows, bottoms, strict=True):
        ax.text(-_GAP, HEIGHT / 2 - bottom, label, ha="right", va="center", fontsize=9, parse_math=False)
        if not tiles:
            ax.text(0, HEIGHT / 2 - bottom, "none", va="center", fontsize=8, color="#666666")
        for i, tile in enumerate(tiles):
            tile.draw(ax, i * pitch, i * pitch + CROP, -bottom, HEIGHT - bottom)
            ax.text(i * pitch, HEIGHT + 0.7 - bottom, tile.title, fontsize=7)
    ax.set(xlim=(-_MARGIN, columns * pitch), ylim=(-bottoms[-1] - 1, 0))
    ax.set_axis_off()
    return figure


def _caption(explanation: Explanation, row: int) -> str:
    sn, score = explanation.sn[row], explanation.cnn_score[row]
    parts = [str(explanation.detectid[row])]
    if np.isfinite(sn):
        parts.append(f"S/N {sn:.1f}")
    parts.append("unscored" if np.isnan(score) else f"score {score:.2f}")
    return "  ".join(parts)


def gallery(explanation: Explanation, groups: Mapping[str, Array], columns: int, *, maps: bool) -> Figure:
    """Figure 8 of Mukae et al., or with ``maps`` figure 9. ``groups`` names rows of ``explanation``."""
    rows: list[tuple[str, Sequence[Tile]]] = []
    for name, group in groups.items():
        if len(group) == 0:
            rows.append((name, []))
        for part in blocks(len(group), columns):
            cutouts = [cutout_tile(_caption(explanation, i), explanation.images[i]) for i in group[part]]
            rows.append((name if part.start == 0 else "", cutouts))
            for layer in _LAYERS if maps else ():
                rows.append((layer, [map_tile("", getattr(explanation, layer)[i]) for i in group[part]]))
    return sheet(rows, columns)


@own_style()
def collapsed_spectra(explanation: Explanation, named: Mapping[str, int]) -> Figure:
    """Figure B.1 of Mukae et al.: the named rows' cutouts and maps, each averaged along the slit.

    As on a `sheet`, one axis holds all the panels: each is shifted to its place in a grid.
    """
    columns = min(4, len(named))
    rows = -(-len(named) // columns)
    across, down = CROP + 6, 2.7
    offset = np.arange(CROP) - CROP // 2
    figure, ax = panels(1, 1, 2.5 * columns + 1, 1.9 * rows + 0.6)
    for k, (name, row) in enumerate(named.items()):
        x, y = across * (k % columns), -down * (k // columns)
        spectrum = explanation.images[row].mean(axis=0)
        scaled = spectrum / (np.abs(spectrum).max() or 1)
        ax.plot(x + offset[[0, -1]], [y, y], color="#cccccc", lw=0.8)
        ax.step(x + offset, y + scaled, where="mid", color="#333333", lw=1, label="cutout")
        for layer, colour in _LAYERS.items():
            heat = getattr(explanation, layer)[row].mean(axis=0)
            ax.plot(x + offset, y + heat, color=colour, lw=1.2, label=layer)
        ax.text(x, y + 1.15, name, ha="center", fontsize=10, parse_math=False)
    for axis, ticks, shifts in (
        (ax.xaxis, [-15, 0, 15], across * np.arange(columns)),
        (ax.yaxis, [-1, 0, 1], -down * np.arange(rows)),
    ):
        axis.set_ticks(np.add.outer(shifts, ticks).ravel(), [str(tick) for tick in ticks] * len(shifts))
    ax.set(xlim=(-across / 2, across * (columns - 0.5)), ylim=(-down * (rows - 1) - 1.1, 1.45))
    finish(ax, "columns from the line", "scaled", legend=None)
    key = ax.get_legend_handles_labels()[0][: 1 + len(_LAYERS)]
    figure.legend(handles=key, loc="outside upper right", ncols=3, fontsize=8, frameon=False)
    return figure
