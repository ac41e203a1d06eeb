"""Scores for a table of positions. `score` and `write_scores` come here when their input has no ids."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, Columns
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import tell
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.status import SCORE, STATUS, Summary
from hetdex_cnn.cutouts.inputs import Selection
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.forced.fit import Forcing, Outcome
from hetdex_cnn.forced.positions import WAVE_RANGE, Positions, measure_all
from hetdex_cnn.model.ensemble import ModelLike
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.scoring.columns import ExtraColumns
from hetdex_cnn.scoring.run import Scoring, note_drift
from hetdex_cnn.survey.catalog import Catalog
from hetdex_cnn.survey.pointings import Archive

#: Each position is held in memory with its results, which take about 100 bytes for each covering shot.
MOST_POSITIONS = 20_000_000
_COLUMNS = (
    "row",
    "shotid",
    "ra",
    "dec",
    "wave",
    "sn",
    "flux",
    "linewidth",
    SCORE,
    STATUS,
    "detectid",
    "flux_err",
)
_REASONS = {
    Outcome.NO_POSITION: "have no ra or dec",
    Outcome.OUT_OF_RANGE: f"have no wavelength from {WAVE_RANGE[0]:.0f} to {WAVE_RANGE[1]:.0f} Å",
    Outcome.OFF_FIBERS: "lie on no fibre of a usable shot",
    Outcome.MASKED: "lie on fibres that are masked at the line",
}


def score_positions(
    table: Catalog,
    model: ModelLike | None,
    selection: Selection,
    extras: ExtraColumns,
    options: RunOptions,
    refine: bool,
    summary: Summary,
) -> tuple[Columns, dict[str, Any]]:
    """The columns and provenance of the positions' score table."""
    if selection.detectid is not None or selection.cutouts is not None:
        raise InputError(f"{table.name} lists positions, so `detectid=` and `cutouts=` have no use with it.")
    if extras.from_catalog:
        raise InputError(
            f"{extras.from_catalog[0].name} holds only for rows that the blind search selected, and "
            f"{table.name} lists positions. Score the detectids of those that are in the catalog."
        )
    rows, positions = _read_positions(table, selection)
    archive = Archive.find(selection.root, selection.shots)
    chosen = load_model(model, device=options.device, simulated=archive.simulated)
    extras.check(chosen, np.full(len(rows), np.nan), selection.chooses_rows, options.jobs)

    step = Scoring(chosen, extras.from_pixels)
    portable = step.for_workers()
    if portable is None:
        options = dataclasses.replace(options, jobs=1, scheduler=None)
    forcing = Forcing(chosen.request, portable or step, refine)
    measured = measure_all(positions, archive, forcing, selection.shotids(), options)
    columns = {name: measured.columns[name] for name in (*_COLUMNS, *extras.names)}
    rows = rows[columns["row"]]
    columns["row"] = table.table.row_numbers[rows]
    columns |= table.carried(table.table.names, rows, taken=columns)
    summary.model, summary.reused, summary.missing = chosen.name, measured.reused, list(measured.unusable)
    summary.tally(columns[STATUS])
    for outcome, reason in _REASONS.items():
        if count := np.count_nonzero(measured.columns["outcome"] == outcome):
            tell(f"{count:,} rows {reason}")
    note_drift(summary)
    asked = {"source": table.name, **vars(selection), "refine": refine, "add": extras.names or None}
    return columns, provenance(asked, simulated=measured.simulated, **chosen.facts)


def _read_positions(catalog: Catalog, selection: Selection) -> tuple[Array, Positions]:
    """The selected rows, and their positions. A row that names a shot is left out if that one is."""
    if len(catalog) > MOST_POSITIONS:
        raise InputError(f"{catalog.name} has {len(catalog):,} positions; the limit is {MOST_POSITIONS:,}.")
    positions, only = Positions.of(catalog), selection.shotids()
    is_selected = catalog.table.meets(selection.where) if selection.where else np.ones(len(catalog), bool)
    if only is not None:
        is_selected = is_selected & np.isin(positions.shotid, [0, *only])
    rows = np.flatnonzero(is_selected)
    return rows, Positions(*(values[rows] for values in vars(positions).values()))
