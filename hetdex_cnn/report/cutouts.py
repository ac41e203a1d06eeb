"""Pictures of cutouts and of their Grad-CAM++ maps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import HEIGHT, Cutouts
from hetdex_cnn.model.inputs import CROP, window
from hetdex_cnn.report.drawing import BLUE, ORANGE, Picture, finish, own_style, panels
from hetdex_cnn.status import MEANINGS
from hetdex_cnn.util.arrays import blocks

if TYPE_CHECKING:
    from hetdex_cnn.model.gradcam import Explanation

PIXELS: dict[str, Any] = {"cmap": "gray_r", "vmin": -2.5, "vmax": 4}
HEAT: dict[str, Any] = {"cmap": "magma", "vmin": 0, "vmax": 1}
#: A picture, its title, and `PIXELS` or `HEAT`.
Tile = tuple[Array, str, dict[str, Any]]


@own_style()
def sheet(rows: Sequence[tuple[str, Sequence[Tile]]], columns: int) -> Figure:
    """Labelled rows of tiles. One axis holds them all, which is many times quicker than one each."""
    tops = np.cumsum([HEIGHT + (5.5 if not tiles or tiles[0][1] else 0.6) for _, tiles in rows])
    margin, pitch = 22, CROP + 2
    inch = min(11 / (margin + columns * pitch), 0.07)
    figure, ax = panels(1, 1, (margin + columns * pitch) * inch, (tops[-1] + 1) * inch + 0.3)
    for (label, tiles), top in zip(rows, tops, strict=True):
        ax.text(-2, HEIGHT / 2 - top, label, ha="right", va="center", fontsize=9, parse_math=False)
        if not tiles:
            ax.text(0, HEIGHT / 2 - top, "none", va="center", fontsize=8, color="#666666")
        for i, (pixels, title, colours) in enumerate(tiles):
            extent = (i * pitch, i * pitch + CROP, -top, HEIGHT - top)
            ax.imshow(pixels, origin="lower", extent=extent, interpolation="none", **colours)
            ax.text(i * pitch, HEIGHT + 0.7 - top, title, fontsize=7)
    ax.set(xlim=(-margin, columns * pitch), ylim=(-tops[-1] - 1, 0))
    ax.set_axis_off()
    return figure


def _caption(found: Explanation, i: int) -> str:
    sn = f"  S/N {found.sn[i]:.1f}" if np.isfinite(found.sn[i]) else ""
    score = "unscored" if np.isnan(found.cnn_score[i]) else f"score {found.cnn_score[i]:.2f}"
    return f"{found.detectid[i]}{sn}  {score}"


def gallery(found: Explanation, groups: Mapping[str, Array], columns: int, *, maps: bool) -> Figure:
    """Figure 8, or with ``maps`` figure 9: rows for each named group of ``found``."""
    rows: list[tuple[str, Sequence[Tile]]] = []
    for name, group in groups.items():
        for part in list(blocks(len(group), columns)) or [slice(0, 0)]:
            at = group[part]
            rows.append(
                (name * (part.start == 0), [(found.images[i], _caption(found, i), PIXELS) for i in at])
            )
            for layer in ("conv1", "conv2") if maps and len(at) else ():
                rows.append((layer, [(getattr(found, layer)[i], "", HEAT) for i in at]))
    return sheet(rows, columns)


def _collapsed(ax: Any, found: Explanation, i: int) -> None:
    offset, spectrum = np.arange(CROP) - CROP // 2, found.images[i].mean(axis=0)
    ax.step(
        offset, spectrum / (np.abs(spectrum).max() or 1), where="mid", color="#333333", lw=1, label="cutout"
    )
    for layer, colour in (("conv1", BLUE), ("conv2", ORANGE)):
        ax.plot(offset, getattr(found, layer)[i].mean(axis=0), color=colour, lw=1.2, label=layer)


@own_style()
def collapsed_spectra(found: Explanation, named: Mapping[str, int]) -> Figure:
    """Figure B.1: cutouts and maps, averaged over their rows."""
    columns = min(4, len(named))
    rows = -(-len(named) // columns)
    figure, axes = panels(rows, columns, 2.5 * columns + 1, 1.9 * rows + 0.6, sharey=True, squeeze=False)
    for k, (ax, (name, i)) in enumerate(zip(axes.flat, named.items(), strict=False)):
        _collapsed(ax, found, i)
        finish(
            ax,
            "columns from the line" * (k + columns >= len(named)),
            "scaled" * (k % columns == 0),
            name,
            None,
        )
    for ax in axes.flat[len(named) :]:
        ax.remove()
    figure.legend(
        *axes.flat[0].get_legend_handles_labels(),
        loc="outside upper right",
        ncols=3,
        fontsize=8,
        frameon=False,
    )
    return figure


@own_style()
def card(found: Explanation, cutouts: Cutouts, i: int, model: str) -> Figure:
    """One detection: its cutout, its maps, its brightest fibres and its score."""
    figure = Picture((9, 5.2), layout="constrained")
    grid = figure.add_gridspec(4, 2)

    def show(place: Any, pixels: Array, title: str, colours: dict[str, Any]) -> None:
        ax = figure.add_subplot(place, xticks=[], yticks=[])
        ax.imshow(pixels, origin="lower", interpolation="none", **colours)
        ax.set_title(title, fontsize=9, loc="left")

    show(grid[0, 0], found.images[i], "sum of all fibres, standardised", PIXELS)
    for row, layer in enumerate(("conv1", "conv2")):
        show(
            grid[row + 1, 0],
            getattr(found, layer)[i],
            f"Grad-CAM++, {layer}" + " (no map)" * int(found.empty[i, row]),
            HEAT,
        )
    ax = figure.add_subplot(grid[3, 0] if cutouts.fibers is not None else grid[:3, 1])
    _collapsed(ax, found, i)
    ax.set_xlim(-CROP / 2 - 0.5, CROP / 2 - 0.5)
    finish(ax, "columns from the line", "", legend=None)
    ax.legend(fontsize=8, frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderpad=0)
    if cutouts.fibers is not None:
        fibers = np.nan_to_num(window(cutouts.fibers[i], CROP))
        for k, pixels in enumerate(fibers / (fibers.std() or 1)):
            weight = "" if cutouts.weights is None else f", weight {cutouts.weights[i, k]:.2f}"
            show(grid[k, 1], pixels, f"fibre {k + 1}{weight}", PIXELS)
    status = "; ".join(meaning for bit, meaning in MEANINGS.items() if found.cnn_status[i] & bit.value)
    figure.suptitle(f"{_caption(found, i)}  (model {model})\n{status}".strip(), fontsize=11, parse_math=False)
    return figure
