"""One self-contained HTML page, with each of its figures also as a PDF."""

from __future__ import annotations

import base64
import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from hetdex_cnn.report.drawing import DPI, mark_simulated, own_style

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
    figure.savefig(png, format="png", dpi=DPI)
    figure.savefig(pdf, dpi=200)
    return base64.b64encode(png.getvalue()).decode()


def write_page(
    folder: Path, title: str, record: Mapping[str, Any], notes: Sequence[str], sections: Iterable[Section]
) -> None:
    """Write ``report.html`` and ``figures/``. ``record`` is the provenance."""
    (folder / "figures").mkdir()
    drawn = []
    for section in sections:
        images = {
            name: _embedded(figure, folder / "figures" / f"{name}.pdf", record["simulated"])
            for name, figure in section.figures.items()
        }
        drawn.append((dataclasses.replace(section, figures={}), images))  # the figures are large, and done
    templates = Environment(loader=PackageLoader("hetdex_cnn.report"), autoescape=True, trim_blocks=True)
    page = templates.get_template("report.html").render(
        title=title, record=record, notes=notes, sections=drawn, cell=cell
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="replace")
