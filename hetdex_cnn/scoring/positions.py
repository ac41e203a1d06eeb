"""Scores for a table of positions. `score` and `write_scores` come here when their input has no ids."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, Input
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.status import SCORE, STATUS, Note, Summary
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.forced.fit import Forcing, Outcome
from hetdex_cnn.forced.positions import WAVE_RANGE, Positions, measure_all
from hetdex_cnn.forced.tasks import Arrays
from hetdex_cnn.model.ensemble import ModelLike
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.scoring.columns import ExtraColumns
from hetdex_cnn.scoring.run import RunOptions, Scoring, note_drift
from hetdex_cnn.survey.catalog import FIELDS
from hetdex_cnn.survey.paths import parse_shotid
from hetdex_cnn.survey.pointings import Archive
from hetdex_cnn.tableio.read import UserTable, read_table
from hetdex_cnn.tableio.sky import RA_NAMES

#: Each position is held in memory with its results, which take about 100 bytes for each covering shot.
MOST_POSITIONS = 20_000_000
_COLUMNS = ("row", "shotid", "ra", "dec", "wave", "sn", "flux", "linewidth", SCORE, STATUS, "detectid")
_WAVE_NAMES = ("wave", "wavelength", "wave_obs", "wavelength_obs", "lambda", "lambda_obs")
_REASONS = {
    Outcome.NO_POSITION: "have no ra or dec",
    Outcome.OUT_OF_RANGE: f"have no wavelength from {WAVE_RANGE[0]:.0f} to {WAVE_RANGE[1]:.0f} Å",
    Outcome.OFF_FIBERS: "lie on no fibre of a usable shot",
    Outcome.MASKED: "lie on fibres that are masked at the line",
}


def as_positions(source: Input) -> UserTable | None:
    """The table, if ``source`` is one that has a right ascension and no ``detectid``."""
    try:
        table = read_table(source, RA_NAMES)
    except InputError:
        return None
    has_position = table.find(*RA_NAMES) or any(name.endswith(".ra") for name in table.names)
    return table if has_position and not table.find("detectid") else None


def score_positions(
    table: UserTable,
    model: ModelLike | None,
    selection: Selection,
    extras: ExtraColumns,
    options: RunOptions,
    refine: bool,
) -> tuple[Arrays, dict[str, Any], Summary]:
    """The columns and provenance of the positions' score table, and the summary of the run."""
    if selection.detectid is not None or selection.cutouts is not None:
        raise InputError(
            f"{table.origin} lists positions, so `detectid=` and `cutouts=` have no use with it."
        )
    if extras.from_catalog:
        raise InputError(
            f"{extras.from_catalog[0].name} holds only for rows that the blind search selected, and "
            f"{table.origin} lists positions. Score the detectids of those that are in the catalog."
        )
    rows, positions = _read_positions(table, selection)
    archive = Archive.find(selection.root, selection.shots)
    chosen = load_model(model, device=options.device, simulated=archive.simulated)
    extras.check(chosen, np.full(len(rows), np.nan), selection.chooses_rows, options.jobs)

    step = Scoring(chosen, extras.from_pixels)
    portable = step.for_workers()
    if portable is None:
        options = dataclasses.replace(options, jobs=1, scheduler=None)
    measured = measure_all(
        positions,
        archive,
        Forcing(chosen.request, portable or step, refine),
        only=selection.shotids(),
        jobs=options.jobs,
        scheduler=options.scheduler,
        saved=options.saved,
        progress=options.progress,
    )
    columns = {name: measured.columns[name] for name in (*_COLUMNS, *extras.names)}
    columns["row"] = rows[columns["row"]]
    summary = Summary(model=chosen.name, reused=measured.reused, missing=list(measured.unusable))
    summary.tally(columns[STATUS])
    for outcome, reason in _REASONS.items():
        if count := np.count_nonzero(measured.columns["outcome"] == outcome):
            summary.notes.append(Note(f"{count:,} rows {reason}"))
    note_drift(summary)
    asked = {"source": table.origin, **vars(selection), "refine": refine, "add": extras.names or None}
    return (
        columns,
        provenance(asked, simulated=measured.simulated, stored_as="table", **chosen.facts),
        summary,
    )


def _read_positions(table: UserTable, selection: Selection) -> tuple[Array, Positions]:
    """The selected rows, and their positions. A row that names a shot is left out if that one is."""
    if len(table) > MOST_POSITIONS:
        raise InputError(f"{table.origin} has {len(table):,} positions; the limit is {MOST_POSITIONS:,}.")
    ra, dec = table.positions()
    wave = table.measured(*_WAVE_NAMES, dtype=np.float64, unit=FIELDS["wave"].unit)
    if np.any(wave > 0) and np.nanmax(wave) < 1000:
        raise InputError(f"{table.origin}: no wavelength is over {np.nanmax(wave):g}. They must be in Å.")
    shotid, only = _read_shots(table), selection.shotids()
    is_selected = table.meets(selection.where) if selection.where else np.ones(len(table), bool)
    if only is not None:
        is_selected = is_selected & np.isin(shotid, [0, *only])
    rows = np.flatnonzero(is_selected)
    return rows, Positions(ra[rows], dec[rows], wave[rows], shotid[rows])


def _read_shots(table: UserTable) -> Array:
    """Each row's shot, given in either form; 0 where it has none."""
    name = table.find("shotid", "datevobs")
    if name is None:
        return np.zeros(len(table), np.int64)
    is_datevobs = table.raw(name).dtype.kind in "SUO" and np.any(np.char.find(table.text(name), b"v") >= 0)
    given, back = np.unique(
        table.strings(name) if is_datevobs else table.ids(name, required=False), return_inverse=True
    )
    try:
        return np.array(
            [0 if shot in ("", 0, -999, "-999") else parse_shotid(shot) for shot in given.tolist()], np.int64
        )[back]
    except InputError as error:
        raise InputError(f"{table.origin}: in {name}, {error}") from error
