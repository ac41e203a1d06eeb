"""Scores as columns of a detection file."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, PathLike, Progress, no_progress
from hetdex_cnn.column_names import SCORE, STATUS
from hetdex_cnn.cutouts.catalogs import list_rows
from hetdex_cnn.cutouts.inputs import open_stored
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.source import Targets
from hetdex_cnn.cutouts.stored_hdf5 import open_hdf5_cutouts
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.column_writer import ColumnWriter
from hetdex_cnn.model.locate import load_model, model_behind
from hetdex_cnn.provenance import UNKNOWN, provenance
from hetdex_cnn.scores.annotation import Annotation
from hetdex_cnn.scores.extra_columns import CatalogColumn, Column, CutoutColumn, from_pixels, load_columns
from hetdex_cnn.scores.into_file import take_finished
from hetdex_cnn.scores.run import Run, catalog_columns, choose_model, is_chosen, note_drift
from hetdex_cnn.scores.tables import read_scores
from hetdex_cnn.summary import Note, Summary
from hetdex_cnn.survey.detections import DetectionFile, open_files, require_some
from hetdex_cnn.util.resume import FinishedWork


def annotate(
    path: PathLike,
    model: Any = None,
    detectid: Any = None,
    *,
    scores: Any = None,
    add: str | Iterable[str] = (),
    remove: bool = False,
    recover: bool = False,
    overwrite: bool = False,
    lock: bool = True,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **selection: Any,
) -> Summary:
    """Add ``cnn_score`` and ``cnn_status`` to ``/Detections``, in place, and sum up the run.

    Selected rows that have no score yet are scored, so running it again resumes. Nothing else in the
    file changes, whenever the run is killed. Parameters not listed here are those of `score`.

    Parameters
    ----------
    scores
        Take finished columns from a table, a list of tables or a folder of them, and cut no pixels.
    remove
        Take our columns out again.
    recover
        Only clear what a killed run left behind, as every run first does.
    overwrite
        Score again the rows that have a score. With another model, replace the whole column.
    lock
        False for a file system that has no locks. No other program may then have the file open.
    """
    start, summary = time.monotonic(), Summary()
    chosen, extras = Selection(detectid, **selection), load_columns(add)
    if not isinstance(path, str) and not hasattr(path, "__fspath__"):
        raise InputError(
            "annotate takes the path of a detection file that is closed. `score` takes open ones."
        )
    if (remove or recover) and (remove == recover or scores is not None or extras or is_chosen(chosen)):
        raise InputError("--remove and --recover act on the whole file, and take no other work with them.")
    if scores is not None and any(isinstance(column, CutoutColumn) for column in extras):
        raise InputError("That --add needs pixels, and --scores cuts none. Add it to `score` instead.")
    with ColumnWriter(path, lock=lock) as writer:
        kept = FinishedWork(writer.path.resolve())
        if recover:
            summary.notes.append("recovered" if writer.recovered else "there was nothing to recover")
            return summary
        with ExitStack() as stack:
            (file,) = open_files([path], stack)
            writer.check()
            ours = list(file.record)
            if not remove:
                tables = None if scores is None else read_scores(scores, progress)
                job = _Job(file, Annotation(file, overwrite), chosen, extras, summary)
                if tables is None:
                    job.score(
                        model, device, stack, kept=kept, jobs=jobs, scheduler=scheduler, progress=progress
                    )
                else:
                    job.take(tables, model)
                    del tables
                job.annotation.review(summary)
        if remove:
            if ours:
                writer.write({}, {}, ours)
            summary.notes.append(f"removed {', '.join(ours)}" if ours else "the file has none of our columns")
        elif not job.annotation.write(writer):
            summary.notes.append("nothing was new, so the file is unchanged")
        if scores is None:
            kept.discard(everything=not is_chosen(chosen))  # a quick look spares a long run's pieces
    summary.seconds = time.monotonic() - start
    return summary


@dataclasses.dataclass
class _Job:
    file: DetectionFile
    annotation: Annotation
    selection: Selection
    extras: list[Column]
    summary: Summary

    def _select(self) -> Array | None:
        detectid = self.selection.ids()
        if detectid is not None:
            found = self.file.rows_of(detectid) >= 0
            require_some(found, detectid, self.file.path)
            if not found.all():
                self.summary.notes.append(
                    f"{np.count_nonzero(~found):,} of the listed ids are not in this file"
                )
        return self.file.select(detectid, self.selection.shotids(), self.selection.where)

    def _candidates(self, rows: Array | None, stack: ExitStack) -> Targets:
        given = self.selection.cutouts
        stored = open_hdf5_cutouts(self.file.path) if given is None else open_stored(given)
        found = list_rows(self.file, rows).with_pixels(self.selection, stored, stack)
        if stored and stored.simulated and not self.file.simulated:
            raise InputError(f"{stored.name} holds simulated cutouts, and {self.file.path} is not simulated.")
        return found

    def score(self, name: Any, device: str | None, stack: ExitStack, **how: Any) -> None:
        selected, annotation = self._select(), self.annotation
        rows = np.arange(len(self.file)) if selected is None else selected
        if len(rows) == 0 and len(self.file):
            self.summary.notes.append(Note.warning("no row is in the selection"))
            return
        lacking = np.logical_or.reduce(
            [np.isnan(annotation[column][rows]) for column in from_pixels(self.extras)]
        )
        candidates = self._candidates(selected, stack)
        # Rows that are finished need no pixels.
        model = choose_model(
            candidates if annotation.overwrite or lacking.all() else candidates[:0], name, device
        )
        if not annotation.is_model(model.facts):
            annotation.change_model(model.facts)
        todo = lacking | annotation.overwrite
        candidates = candidates if todo.all() else candidates[todo]
        for column in self.extras:
            column.check(model, candidates.sn, is_chosen(self.selection), how["jobs"])
        self.summary.model, self.summary.reused = model.name, len(rows) - len(candidates)
        columns = Run(model, self.extras, **how)(candidates, self.summary)
        facts = provenance(vars(self.selection), simulated=self.file.simulated, **model.facts)
        annotation.put_scores(rows[todo], columns, facts)
        self._finish(selected, model, facts)

    def take(self, tables: list, name: Any) -> None:
        selected = self._select()
        for table in tables:
            if name is not None and table.facts.get("model_sha256") == UNKNOWN:
                table.facts |= load_model(name).facts  # the user vouches for a table that cannot say
        take_finished(self.annotation, self.file, selected, tables, self.summary)
        facts, model = self.annotation.record.get(SCORE), None
        if self.extras or name is not None:
            if facts is None:
                raise InputError(f"--add and --model need scores, and {self.file.path} would have none.")
            model = model_behind(facts, name, self.file.simulated)
            for column in self.extras:
                column.check(model, self._sn, is_chosen(self.selection), None)
        if facts is not None and (self.summary.model or model):
            self._finish(selected, model, facts)

    @functools.cached_property
    def _sn(self) -> Array:
        return self.file.numbers(sn=np.float32(np.nan))["sn"]

    def _finish(self, selected: Array | None, model: Any, facts: dict[str, Any]) -> None:
        """Columns that depend on all the file's scores, and the count of the selected rows."""
        if any(isinstance(column, CatalogColumn) for column in self.extras):
            for name, values in catalog_columns(self.extras, model, self.annotation[SCORE], self._sn).items():
                self.annotation.put(name, slice(None), values, facts | {"model": model.name})
        self.summary.tally(self.annotation[STATUS][slice(None) if selected is None else selected])
        note_drift(self.summary)
