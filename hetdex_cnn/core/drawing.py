"""What all figures and reports share: colours, axes, saving, and one self-contained HTML page.

Build a figure from `panels` or `Picture`, inside `own_style`. Nothing here uses pyplot, so the
caller's back end and open figures stay as they are.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import io
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from hetdex_cnn.core.aliases import Array

#: Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#999999"
REGIME_NAMES = {"high": "S/N > 5.5", "low": "S/N 4.8 to 5.5", "combined": "S/N ≥ 4.8"}
REGIME_COLOURS = {"high": BLUE, "low": ORANGE, "combined": "#333333"}
#: For several models or folds, in turn.
COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY)
SCORE_BINS = np.linspace(0, 1, 26)
DPI = 110
#: Quicker than the usual level 6, and hardly larger.
_PNG = {"compress_level": 3}


@contextlib.contextmanager
def own_style() -> Iterator[None]:
    """Use matplotlib's default settings, and put the caller's back afterwards.

    Artists read settings such as ``text.usetex`` when they are made, so this must surround all the code
    that builds a figure. It also serves as a decorator: ``@own_style()``.
    """
    with matplotlib.style.context("default"):
        yield


class Picture(Figure):
    """A figure that is drawn and saved in `own_style`, and that a notebook shows without pyplot."""

    def draw(self, renderer: Any) -> None:
        with own_style():  # ticks and their labels are made only now
            super().draw(renderer)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with own_style():
            super().savefig(*arguments, **options)

    def get_tightbbox(self, *arguments: Any, **options: Any) -> Any:
        with own_style():
            return super().get_tightbbox(*arguments, **options)

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png", dpi=DPI)
        return png.getvalue()


def panels(
    rows: int, columns: int, width: float = 10, height: float = 3.3, **options: Any
) -> tuple[Figure, Any]:
    """A figure and its axes, with the figure's size in inches. ``options`` go to ``subplots``."""
    figure = Picture((width, height), DPI, layout="constrained")
    FigureCanvasAgg(figure)  # the layout and the PNG then share their measurements of text
    axes = figure.subplots(rows, columns, **options)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def steps(ax: Any, values: Array, bins: Array, *, scale: float = 1, **style: Any) -> None:
    """A histogram as one outline, however many values there are."""
    ax.stairs(scale * np.histogram(values, bins)[0], bins, **{"linewidth": 1.5, **style})


def finish(ax: Any, xlabel: str, ylabel: str, title: str = "", legend: str | None = "best") -> None:
    """Give an axis its labels, its title and, if anything on it has a label, a legend at that place."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.set_title(title, fontsize=10, parse_math=False)
    if legend and ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize=8, frameon=False, loc=legend)


@own_style()
def mark_simulated(figure: Figure) -> None:
    """Write "simulated data" in the figure's corner."""
    figure.supxlabel("simulated data", x=0.995, ha="right", fontsize=8, color="#666666")


def save(figure: Figure, path: Path, simulated: bool) -> None:
    """Write a figure in the format that the path's ending names."""
    if simulated:
        mark_simulated(figure)
    options: dict[str, Any] = {"pil_kwargs": dict(_PNG)} if path.suffix == ".png" else {}
    figure.savefig(path, dpi=DPI, **options)


#: What stands in a table for a rate that would rest on a handful of rows.
TOO_FEW = "too few rows"


def figure_files(*names: str) -> list[str]:
    """The paths, within a report, of the PDF files of the named figures."""
    return [f"figures/{name}.pdf" for name in names]


@dataclass
class Section:
    title: str
    text: str = ""
    #: Figures by the name of their file.
    figures: Mapping[str, Figure] = field(default_factory=dict)
    #: Tables, each a list of rows of which the first is the header.
    tables: Sequence[Sequence[Sequence[Any]]] = ()


def cell(value: Any) -> str:
    """A value as a table shows it."""
    if value is None:
        return "undefined"
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def with_interval(value: float | None, interval: Sequence[float] | None) -> str:
    if value is None or not interval:
        return cell(value)
    return f"{cell(value)} ({interval[0]:.3f} to {interval[-1]:.3f})"


@own_style()
def _embedded(figure: Figure, pdf: Path, simulated: bool) -> str:
    """Save the figure as a PDF, and return it as a PNG in base 64."""
    if simulated:
        mark_simulated(figure)
    # Saving a figure that has a layout engine draws it twice. So the layout is made once, and then fixed.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI, pil_kwargs=dict(_PNG))
    figure.savefig(pdf, dpi=200)
    return base64.b64encode(png.getvalue()).decode()


def write_page(
    folder: Path,
    title: str,
    answer: str,
    record: Mapping[str, Any],
    notes: Sequence[str],
    sections: Iterable[Section],
) -> None:
    """Write ``report.html`` and ``figures/``. ``record`` is the provenance.

    The page begins with the ``answer``, in a sentence or two, and then the warnings among the ``notes``.
    """
    (folder / "figures").mkdir()
    drawn = []
    for section in sections:
        images = {
            name: _embedded(figure, folder / "figures" / f"{name}.pdf", record["simulated"])
            for name, figure in section.figures.items()
        }
        drawn.append((dataclasses.replace(section, figures={}), images))  # the figures are large, and done
    warnings = [note for note in notes if getattr(note, "level", 0) >= logging.WARNING]
    templates = Environment(loader=PackageLoader("hetdex_cnn.core"), autoescape=True, trim_blocks=True)
    page = templates.get_template("report.html").render(
        title=title,
        answer=answer,
        record=record,
        warnings=warnings,
        notes=[note for note in notes if note not in warnings],
        sections=drawn,
        cell=cell,
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="replace")
