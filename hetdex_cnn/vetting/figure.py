"""A card, drawn by matplotlib. Everything is placed in inches, which is far quicker than a layout engine."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np

from hetdex_cnn.core.drawing import BLUE, ORANGE, Picture, own_style
from hetdex_cnn.model.tiles import LEGENDS, Tile
from hetdex_cnn.vetting.panels import FLUX_UNIT, Panels, Plot

_MARGIN, _HALF_WIDTH = 0.2, 5.4
#: The answer has room for so many lines, of so many letters and so many inches high.
_ANSWER_LINES, _ANSWER_LETTERS, _ANSWER_PITCH = 3, 140, 0.2
#: The heights of the text on top, of a tile's title, of the legend below, and the least of the plots.
_HEADER, _TITLE, _FOOTER, _PLOTS = 1.7, 0.24, 0.35, 3.6
_TILE_GAP = 0.1
_QUIET = "#555555"


def _write(figure: Picture, x: float, y: float, text: str, size: float, **style: Any) -> None:
    """Text with its baseline ``y`` inches below the top."""
    place = x, figure.get_figheight() - y
    figure.text(*place, text, size=size, transform=figure.dpi_scale_trans, parse_math=False, **style)


def _axes(figure: Picture, left: float, top: float, width: float, height: float) -> Any:
    wide, high = figure.get_size_inches()
    return figure.add_axes((left / wide, 1 - (top + height) / high, width / wide, height / high))


def _tile_size(row: list[Tile]) -> tuple[float, float]:
    width = (_HALF_WIDTH - _TILE_GAP * (len(row) - 1)) / len(row)
    return width, width * row[0].levels.shape[0] / row[0].levels.shape[1]


def _draw_header(figure: Picture, card: Panels) -> None:
    scores = "    ".join(f"{name} {text}" for name, text in card.scores)
    _write(figure, _MARGIN, 0.35, card.name, 13, weight="bold")
    for k, line in enumerate(textwrap.wrap(card.answer, _ANSWER_LETTERS, max_lines=_ANSWER_LINES)):
        _write(figure, _MARGIN, 0.6 + k * _ANSWER_PITCH, line, 10)
    _write(figure, _MARGIN, 1.22, scores, 8.5)
    _write(figure, _MARGIN, 1.41, "    ".join(f"{name} {text}" for name, text in card.measurements), 8.5)
    status = textwrap.shorten(card.status, 150, placeholder=" ...")
    _write(figure, _MARGIN, 1.6, status, 8.5, color=ORANGE if card.needs_care else _QUIET)


def _draw_tiles(figure: Picture, rows: list[list[Tile]], height: float) -> None:
    """All tiles on one axis, whose unit is the inch, counted downwards."""
    ax = _axes(figure, _MARGIN, _HEADER, _HALF_WIDTH, height)
    top, pointers = 0.0, []
    for row in rows:
        wide, high = _tile_size(row)
        top += _TITLE
        for k, tile in enumerate(row):
            left, columns = k * (wide + _TILE_GAP), tile.levels.shape[1]
            tile.draw(ax, left, left + wide, top + high, top)
            _write(figure, _MARGIN + left, _HEADER + top - 0.05, tile.title, 8, color=_QUIET)
            pointers.append((left + wide * (columns // 2 + 0.5) / columns, top - 0.045))
        top += high
    ax.plot(*zip(*pointers, strict=True), "v", color=ORANGE, markersize=4)
    ax.set(xlim=(0, _HALF_WIDTH), ylim=(height, 0), aspect="auto")
    ax.set_axis_off()
    legends = dict.fromkeys(LEGENDS[tile.palette] for row in rows for tile in row)
    _write(figure, _MARGIN, _HEADER + top + 0.2, "; ".join(legends), 8, color=_QUIET)


def _draw_plot(ax: Any, plot: Plot, linewidth: float) -> None:
    ax.fill_between(plot.wave, -plot.error, plot.error, step="mid", color="#d9dee3", linewidth=0)
    if plot.line is not None:
        ax.axvline(plot.line, color=ORANGE, linewidth=0.8, linestyle=":")
    ax.step(plot.wave, plot.flux, where="mid", color="#222222", linewidth=linewidth)
    if plot.fit is not None:
        ax.plot(np.linspace(*plot.wave_range, len(plot.fit)), plot.fit, color=BLUE, linewidth=1.6)
    ax.set(xticks=plot.wave_ticks, yticks=plot.flux_ticks, xlim=plot.wave_range, ylim=plot.flux_range)
    ax.tick_params(labelsize=8, length=2)
    ax.spines[["top", "right"]].set_visible(False)


def _draw_plots(figure: Picture, spectra: list[Plot], left: float, height: float) -> None:
    """The first plot gets the larger share of the height."""
    top, labels = _HEADER, 0.45
    for plot, share in zip(spectra, [1.0] if len(spectra) == 1 else [0.6, 0.4], strict=True):
        ax = _axes(figure, left + labels, top + _TITLE, _HALF_WIDTH - labels, share * height - 2 * _TITLE)
        _draw_plot(ax, plot, linewidth=1.0 if len(plot.wave) < 100 else 0.4)
        _write(figure, left + labels, top + _TITLE - 0.05, plot.caption, 8, color=_QUIET)
        top += share * height
    units = f"wavelength in Å; flux in {FLUX_UNIT}"
    _write(figure, left + labels, top + 0.2, units, 8, color=_QUIET)


@own_style()
def draw_card(card: Panels) -> Picture:
    """The text on top, the cutouts on the left, and the spectra on the right."""
    rows, spectra = card.tiles, card.plots
    tiles_height = sum(_TITLE + _tile_size(row)[1] for row in rows)
    height = max(tiles_height, _PLOTS if spectra else 0)
    figure = Picture((2 * _HALF_WIDTH + 3 * _MARGIN, _HEADER + height + _FOOTER))
    _draw_header(figure, card)
    if rows:
        _draw_tiles(figure, rows, tiles_height)
    if spectra:
        _draw_plots(figure, spectra, 2 * _MARGIN + _HALF_WIDTH if rows else _MARGIN, height)
    if card.simulated:
        _write(figure, figure.get_figwidth() - _MARGIN, 0.35, "simulated data", 8, ha="right", color=_QUIET)
    return figure
