"""Scoring some targets, wherever the scores are to go."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, Columns
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.resume import fingerprint
from hetdex_cnn.core.status import PROBABILITY, SCORE, STATUS, Status, Summary, is_rough, usable
from hetdex_cnn.cutouts.batch import Cutouts
from hetdex_cnn.cutouts.stream import RunOptions, Stream
from hetdex_cnn.cutouts.targets import Targets, described
from hetdex_cnn.cutouts.tasks import Step, require_pixels
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.inputs import DRIFT_SHARE
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.scoring.columns import CatalogColumn, Column, ColumnEstimate, CutoutColumn


def choose_model(targets: Targets, model: ModelLike | None, device: str | None) -> Model:
    """The model for these targets. An input with no pixels is refused first."""
    require_pixels(targets)
    chosen = load_model(model, device=device, simulated=targets.simulated)
    require_pixels(targets, chosen.request)
    return chosen


def _spread(column: Column, values: Any, rows: Array) -> Array:
    """A plugin's values for the mask ``rows``, as a whole float32 column with NaN elsewhere."""
    if np.shape(values) != (np.count_nonzero(rows),):
        raise InputError(f"The plugin for {column.name} gave shape {np.shape(values)} for {rows.sum()} rows.")
    whole = np.full(len(rows), np.nan, np.float32)
    whole[rows] = values
    return whole


@dataclass
class Scoring(Step):
    """From cutouts to ``cnn_score``, ``cnn_status`` and each further column that needs pixels."""

    model: Model
    extras: Sequence[CutoutColumn] = ()

    def __post_init__(self) -> None:
        names = [column.name for column in self.extras]
        self.key = fingerprint(self.model.sha256, self.model.card.get("familiar"), names)

    def __call__(self, cutouts: Cutouts, jobs: int | None) -> Columns:
        score, status = self.model.predict(cutouts, jobs)
        columns, is_scored = {SCORE: score, STATUS: status}, usable(status)
        for column in self.extras:
            values = column.compute(self.model, cutouts[is_scored], jobs) if is_scored.any() else np.empty(0)
            columns[column.name] = _spread(column, values, is_scored)
        return columns

    def for_workers(self) -> Step | None:
        if self.model.device != "cpu" or not all(column.runs_in_workers for column in self.extras):
            return None
        return dataclasses.replace(self, model=self.model.for_workers())


def score_targets(
    targets: Targets, model: Model, extras: Sequence[CutoutColumn], options: RunOptions, summary: Summary
) -> Columns:
    """The columns of `Scoring`, row for row. ``summary`` learns of reused rows and of missing files."""
    columns = {SCORE: np.empty(len(targets), np.float32), STATUS: np.empty(len(targets), np.int32)}
    columns |= {column.name: np.empty(len(targets), np.float32) for column in extras}
    stream = Stream(targets, model.request, Scoring(model, extras), options)
    for positions, piece in stream:
        for name, values in piece.items():
            columns[name][positions] = values
    summary.model = model.name
    summary.not_lines = int(np.count_nonzero(targets.not_lines))
    summary.reused += stream.reused
    summary.missing += stream.unreadable
    return columns


def estimate_column(
    column: CatalogColumn, model: Model, targets: Targets, scores: Columns, made_by: Mapping[str, Any]
) -> ColumnEstimate:
    """A column that depends on the scores, row for row. ``made_by`` is the scores' provenance."""
    score = scores[SCORE]
    is_scored = np.isfinite(score) & ~is_rough(scores[STATUS])
    scored = described(targets if is_scored.all() else targets[is_scored], column.measurements)
    measured = {name: scored.columns[name] for name in column.measurements}
    estimate = column.estimate(model, score[is_scored], measured, made_by)
    for note in estimate.notes:
        tell(note)
    return estimate._replace(values=_spread(column, estimate.values, is_scored))


def note_drift(summary: Summary) -> None:
    """Warn if many of a run's cutouts are unlike those that the model knows."""
    unlike = summary.counts.get(Status.UNFAMILIAR, 0)
    if unlike >= 5 and unlike > DRIFT_SHARE * summary.good:
        warn(
            f"this input has drifted from the model's data: {unlike / summary.good:.0%} of its cutouts "
            "are unlike them, where under 1% is usual. Check the scores on labels, or calibrate."
        )


def check_columns(columns: Sequence[CatalogColumn], model: Model, made_by: Mapping[str, Any]) -> None:
    """Refuse, before the slow work, a calibration that does not serve these rows."""
    for column in columns:
        if column.name == PROBABILITY:
            column.estimate(model, np.zeros(0, np.float32), {}, made_by)
