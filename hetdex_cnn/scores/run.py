"""One scoring run: workers cut pixels, this process scores them, and finished tasks are kept."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.aliases import Array, Progress, no_progress
from hetdex_cnn.column_names import SCORE, STATUS
from hetdex_cnn.cutouts.batch import Cutouts, Request, Task
from hetdex_cnn.cutouts.pool import Workers
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.source import Targets
from hetdex_cnn.errors import InputError
from hetdex_cnn.model.familiarity import DRIFT_SHARE
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.scores.extra_columns import CatalogColumn, Column, CutoutColumn, from_pixels
from hetdex_cnn.status import Status, usable
from hetdex_cnn.summary import Note, Summary
from hetdex_cnn.util.resume import FinishedWork, fingerprint

if TYPE_CHECKING:
    from hetdex_cnn.model.ensemble import Model

Columns = dict[str, Array]


def choose_model(candidates: Targets, model: Any, device: str | None) -> Model:
    """The model for these rows. An input with no pixels is refused first."""
    candidates.check(Request())
    chosen = load_model(model, device=device, simulated=candidates.simulated)
    candidates.check(chosen.request)
    return chosen


def is_chosen(selection: Selection) -> bool:
    return any(value is not None for value in (selection.detectid, selection.shotid, selection.where))


def _checked(column: Column, values: Any, n: int) -> Array:
    if np.shape(values) != (n,):
        raise InputError(f"The plugin for {column.name} gave shape {np.shape(values)} for {n} rows.")
    return values


def catalog_columns(extras: Sequence[Column], model: Model, score: Array, sn: Array) -> Columns:
    out, scored = {}, np.isfinite(score)
    for column in extras:
        if isinstance(column, CatalogColumn):
            out[column.name] = np.full(len(score), np.nan, np.float32)
            out[column.name][scored] = _checked(
                column, column.compute(model, score[scored], sn[scored]), scored.sum()
            )
    return out


def note_drift(summary: Summary) -> None:
    unlike = summary.counts.get(Status.UNFAMILIAR, 0)
    if unlike >= 5 and unlike > DRIFT_SHARE * summary.good:
        summary.notes.append(
            Note.warning(
                f"this input has drifted from the model's data: {unlike / summary.good:.0%} of its "
                "cutouts are unlike them, where 1% is usual. Check the scores on labels, or calibrate."
            )
        )


@dataclass
class Run:
    model: Model
    extras: Sequence[Column] = ()
    kept: FinishedWork | None = None
    jobs: int | None = None
    scheduler: str | None = None
    progress: Progress = no_progress

    def _columns(self, batch: Cutouts) -> Columns:
        score, status = self.model.predict(batch, self.jobs)
        out, good = {SCORE: score, STATUS: status}, usable(status)
        for column in self.extras:
            if isinstance(column, CutoutColumn):
                out[column.name] = np.full(len(batch), np.nan, np.float32)
                if good.any():
                    values = column.compute(self.model, batch[good], self.jobs)
                    out[column.name][good] = _checked(column, values, good.sum())
        return out

    def __call__(self, candidates: Targets, summary: Summary) -> Columns:
        """``cnn_score``, ``cnn_status`` and each `CutoutColumn`, row for row."""
        n, request = len(candidates), self.model.request
        names = from_pixels(self.extras)
        out = {name: np.full(n, np.nan, np.float32) for name in names}
        out = {SCORE: out[SCORE], STATUS: np.full(n, Status.MISSING.value, np.int32), **out}
        settings = fingerprint(self.model.sha256, self.model.card.get("familiar"), names)
        done = int(np.count_nonzero(candidates.rows < 0))

        def store(task: Task, columns: Columns) -> None:
            nonlocal done
            for name, values in columns.items():
                out[name][task.positions] = values
            done += len(task.positions)
            self.progress(done, n)

        def unfinished() -> Iterator[Task]:
            for task in candidates.tasks(request):
                key = None if task.key is None or self.kept is None else fingerprint(settings, task.key)
                if key and self.kept and (columns := self.kept.get(key)):
                    summary.reused += len(task.positions)
                    store(task, columns)
                else:
                    yield dataclasses.replace(task, key=key)

        self.progress(done, n)
        with Workers(candidates, self.jobs, self.scheduler) as workers:
            for task, batch in workers.run(unfinished(), request):
                batch.detectid, batch.sn = candidates.detectid[task.positions], candidates.sn[task.positions]
                columns = self._columns(batch)
                if task.key and self.kept and not (batch.status & Status.NO_SHOT.value).any():
                    self.kept.put(task.key, columns)
                store(task, columns)
        summary.missing += workers.failures
        return out
