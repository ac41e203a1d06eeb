"""Figures 3 to 5 of House et al., as images that stay readable at a million points."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.drawing import (
    BLUE,
    ORANGE,
    Section,
    finish,
    own_style,
    panels,
    steps,
    with_interval,
    write_page,
)
from hetdex_cnn.core.status import DEE_MEAN
from hetdex_cnn.dee.statistic import CUT, SN_BINS, DeeSummary, TeamCheck

_REDSHIFT_BINS = np.arange(1.85, 3.58, 0.025)


def _maps(columns: dict[str, Array]) -> Figure:
    """A row for each bin: where its sources lie, their votes, and their ``dee_mean``."""
    numbers = [number for number in reversed(SN_BINS) if (columns["dee_bin"] == number).any()]
    figure, axes = panels(len(numbers), 3, 11, 3.4 * len(numbers) + 0.5, squeeze=False)
    for row, number in zip(axes, numbers, strict=True):
        in_bin = {name: values[columns["dee_bin"] == number] for name, values in columns.items()}
        for ax, name in zip(row, (None, "dee_prob", DEE_MEAN), strict=True):
            values = None if name is None else in_bin[name]
            image, n_shown = _draw_map(ax, in_bin["dee_x"], in_bin["dee_y"], values)
            finish(ax, "", "", f"{name or 'sources'}, {SN_BINS[number]} ({n_shown:,})")
    figure.colorbar(image, ax=axes, shrink=0.7, ticks=[0, 0.1, CUT, 0.6, 1])
    return figure


def _draw_map(ax: Any, x: Array, y: Array, values: Array | None) -> tuple[Any, int]:
    """Draw each pixel's mean of ``values``, or else its count. Returns the image, and the sources in it."""
    extent = (x.min() - 1, x.max() + 1, y.min() - 1, y.max() + 1)
    shown = np.ones(len(x), bool) if values is None else np.isfinite(values)
    pixels = int(np.clip(np.sqrt(shown.sum() / 2), 40, 200))

    def total(weights: Array | None) -> Array:
        return np.histogram2d(x[shown], y[shown], pixels, (extent[:2], extent[2:]), weights=weights)[0].T

    count = np.ma.masked_equal(total(None), 0)
    layout = {"origin": "lower", "extent": extent, "interpolation": "none"}
    if values is None:
        image = ax.imshow(count, cmap="Greys", vmin=-0.2 * count.max(), **layout)
    else:
        image = ax.imshow(total(values[shown]) / count, cmap="RdYlBu", norm=TwoSlopeNorm(CUT, 0, 1), **layout)
    ax.set_axis_off()
    return image, int(shown.sum())


def _redshifts(z: Array, mean: Array) -> Figure:
    figure, ax = panels(1, 1)
    kept = mean >= np.float32(CUT)
    cut = mean < np.float32(CUT)
    scale = kept.sum() / cut.sum() if kept.any() and cut.any() else 1.0
    steps(ax, z[kept], _REDSHIFT_BINS, color=BLUE, label=f"dee_mean ≥ {CUT} ({kept.sum():,})")
    steps(
        ax,
        z[cut],
        _REDSHIFT_BINS,
        scale=scale,
        color=ORANGE,
        label=f"dee_mean < {CUT} ({cut.sum():,}), times {scale:.3g}",
    )
    finish(ax, "redshift", "sources in 0.025")
    return figure


def _team_section(checks: list[TeamCheck]) -> Section:
    header = ["sources", "inspected", "share false (95% interval)", "House et al."]
    rows = [
        [
            check["sources"].replace("<=", "≤"),
            check["inspected"],
            with_interval(check["false"], check["interval"]),
            "" if check["paper"] is None else f"{check['paper']:.2f}",
        ]
        for check in checks
    ]
    text = (
        "The share of the inspected sources that most of their reviewers classed as false; an undecided "
        "source counts as not false. The rows of dee_mean check the map, and those of dee_prob the "
        "volunteers themselves. The intervals are Wilson's, and hold if the sources were picked at random."
    )
    return Section("The team's check", text, tables=[[header, *rows]])


@own_style()
def write_dee_report(folder: Path, table: Any, z: Array, notes: Sequence[str]) -> None:
    """Write ``report.html`` and its figures, for what `dee_table` returns and its rows' redshifts."""
    summary: DeeSummary = table.meta["summary"]
    columns = {name: np.asarray(table[name]) for name in table.colnames}
    bins = [[b["name"], b["rows"], b["voted"], b["auc"], b["auc_error"]] for b in summary["bins"]]
    sections = [
        Section(
            "Does it mean anything?",
            "The AUC with which a source's neighbours, less its own vote, foretell whether most volunteers "
            "kept it. The error is the standard deviation that this AUC would have by chance alone. Unless "
            "the AUC lies two errors above 0.5, the map says nothing of the votes.",
            tables=[[["bin", "sources", "voted", "held-out AUC", "error under chance"], *bins]],
        ),
        Section(
            "Redshifts",
            f"{summary['below_cut']:,} sources lie below the cut of {CUT}. Compare figure 5 of House et al.",
            {"redshifts": _redshifts(z, columns[DEE_MEAN])},
        ),
    ]
    if columns["dee_bin"].any():
        text = f"As in figures 3 and 4. The colours turn at the cut of {CUT}. The axes have no meaning."
        sections.insert(1, Section("Maps", text, {"maps": _maps(columns)}))
    if checks := (summary["team"] or []) + (summary["team_dee_prob"] or []):
        sections.insert(1, _team_section(checks))
    write_page(folder, "DEE_mean report", summary["answer"], table.meta, notes, sections)
