"""What all figures share. They are made without pyplot, so a caller's back end stays as it is."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hetdex_cnn.aliases import Array

#: Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#999999"
REGIME_NAMES = {"high": "S/N > 5.5", "low": "S/N 4.8 to 5.5", "combined": "S/N ≥ 4.8"}
REGIME_COLOURS = {"high": BLUE, "low": ORANGE, "combined": "#333333"}
SCORE_BINS = np.linspace(0, 1, 26)


def panels(
    rows: int, columns: int, width: float = 10, height: float = 3.3, **options: Any
) -> tuple[Figure, Any]:
    """A figure and its axes, with the figure's size in inches."""
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots(rows, columns, **options)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def steps(ax: Any, values: Array, bins: Array, *, scale: float = 1, **style: Any) -> None:
    """A histogram as one outline, however many values there are."""
    ax.stairs(scale * np.histogram(values, bins)[0], bins, **{"linewidth": 1.5, **style})


def finish(ax: Any, xlabel: str, ylabel: str, title: str = "", legend: str | None = "best") -> None:
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.set_title(title, fontsize=10, parse_math=False)
    if legend and ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize=8, frameon=False, loc=legend)


def mark_simulated(figure: Figure) -> None:
    figure.supxlabel("simulated data", x=0.995, ha="right", fontsize=8, color="#666666")


def save(figure: Figure, path: Path, simulated: bool) -> None:
    if simulated:
        mark_simulated(figure)
    figure.savefig(path, dpi=110)
