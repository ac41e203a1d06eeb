"""The vetting page: one HTML file with its cards, style and scripts inside."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.resume import fingerprint
from hetdex_cnn.model.tiles import LEGENDS, PALETTES, Tile
from hetdex_cnn.vetting.card import Card, panels_of
from hetdex_cnn.vetting.examples import EXAMPLES, Example, example_cards
from hetdex_cnn.vetting.panels import FLUX_UNIT, Plot

#: In the order in which they depend on one another.
_SCRIPTS = (
    "review_card.js",
    "review_guide.js",
    "review_labels.js",
    "review_store.js",
    "review_gallery.js",
    "review.js",
    "review_controls.js",
)
#: A curve is sent as 16-bit heights within its plot. This one stands for no data.
_GAP = 0xFFFF


def _packed(values: Array) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _curve(values: Array, flux_range: tuple[float, float]) -> str:
    heights = np.interp(values, flux_range, (0, _GAP - 1)).round()
    return _packed(np.where(np.isnan(values), _GAP, heights).astype("<u2"))


def _tile(tile: Tile) -> dict[str, Any]:
    rows, columns = tile.levels.shape
    return {
        "title": tile.title,
        "palette": tile.palette,
        "rows": rows,
        "columns": columns,
        "levels": _packed(tile.levels),
    }


def _plot(plot: Plot) -> dict[str, Any]:
    return {
        "caption": plot.caption,
        "line": plot.line,
        "waveRange": plot.wave_range,
        "waveTicks": plot.wave_ticks,
        "fluxRange": plot.flux_range,
        "fluxTicks": plot.flux_ticks,
        "flux": _curve(plot.flux, plot.flux_range),
        "error": _curve(plot.error, plot.flux_range),
        "fit": None if plot.fit is None else _curve(plot.fit, plot.flux_range),
    }


def _card(card: Card) -> dict[str, Any]:
    panels = panels_of(card)
    return {
        "id": panels.name,  # as text: JavaScript's numbers cannot hold every 64-bit id
        "report": card.report_url,
        "measurements": panels.measurements,
        "scores": panels.scores,
        "status": panels.status,
        "needsCare": panels.needs_care,
        "tiles": [[_tile(tile) for tile in row] for row in panels.tiles],
        "plots": [_plot(plot) for plot in panels.plots],
    }


def _example(example: Example, card: Card) -> dict[str, Any]:
    panels = panels_of(card)
    sums, *fibers = panels.tiles
    return {
        "title": example.title,
        "verdict": example.verdict,
        "signs": example.signs,
        "atAGlance": example.at_a_glance,
        "sn": f"{card.sn:.1f}",
        "tiles": [_tile(tile) for tile in [*sums, *(plain for plain, _ in fibers)]],
        "plot": _plot(panels.plots[0]),
    }


def page_identity(cards: Sequence[Card], name: str, picked_by: str) -> str:
    """What a page's saved work and labels files are filed under.

    A page that is written again with the same name and candidates, in whatever order, keeps its identity
    and so its verdicts. Positions tell apart two simulations that share their ids.
    """
    candidates = sorted((card.name, f"{card.ra:.4f} {card.wave:.1f}") for card in cards)
    return "p" + fingerprint(name, picked_by, candidates)[:12]  # the letter keeps it from reading as a number


def write_review_page(
    path: Path,
    cards: Sequence[Card],
    *,
    name: str,
    picked_by: str,
    about: str,
    show_scores: bool,
    reviewer: str | None,
    provenance: Mapping[str, Any],
) -> None:
    """Write ``cards`` in their order. ``about`` is a sentence on how they were picked."""
    page = {
        "id": page_identity(cards, name, picked_by),
        "name": name,
        "pickedBy": picked_by,
        "showScores": show_scores,
        "reviewer": reviewer,
        "palettes": PALETTES,
        "legends": LEGENDS,
        "fluxUnit": FLUX_UNIT,
        "provenance": provenance,
        "examples": list(map(_example, EXAMPLES, example_cards())),
        "cards": [_card(card) for card in cards],
    }
    templates = resources.files("hetdex_cnn.vetting") / "templates"
    html = Environment(autoescape=True).from_string((templates / "review.html").read_text("utf-8"))
    text = html.render(
        page=page,
        about=about,
        style=(templates / "review.css").read_text("utf-8"),
        scripts=[(templates / script).read_text("utf-8") for script in _SCRIPTS],
    )
    path.write_text(text, encoding="utf-8", errors="replace")
