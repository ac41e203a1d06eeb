"""The work of `annotate` on an open detection file: new scores, from pixels or from finished tables."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, Progress, TableLike
from hetdex_cnn.column_names import PROBABILITY, SCORE, STATUS
from hetdex_cnn.cutouts.catalogs import require_fit_to_file, targets_at
from hetdex_cnn.cutouts.inputs import open_stored
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.stored_hdf5 import open_hdf5_cutouts
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.errors import HetdexCnnError, InputError
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.locate import load_model, model_behind
from hetdex_cnn.provenance import NO_MODEL, UNKNOWN, provenance
from hetdex_cnn.scores.annotation import Annotation
from hetdex_cnn.scores.extra_columns import CatalogColumn, ExtraColumns, load_columns
from hetdex_cnn.scores.into_file import take_finished
from hetdex_cnn.scores.run import (
    RunOptions,
    check_columns,
    choose_model,
    estimate_column,
    note_drift,
    score_targets,
)
from hetdex_cnn.scores.tables import read_scores
from hetdex_cnn.status import is_rough
from hetdex_cnn.summary import Note, Summary
from hetdex_cnn.survey.detections import DetectionFile, require_some

#: In a column's provenance: its table named no model, and the user did.
_VOUCHED = "model_named_by_user"


@dataclass
class FileRun:
    """Fills ``annotation`` and ``summary``. Call `score` or `take`, once."""

    file: DetectionFile
    annotation: Annotation
    selection: Selection
    extras: ExtraColumns
    summary: Summary
    stack: ExitStack

    @functools.cached_property
    def _selected(self) -> Array | None:
        """The selected rows of the file; None for all."""
        listed = self.selection.ids()
        if listed is not None:
            is_there = self.file.rows_of(listed) >= 0
            require_some(is_there, listed, self.file.path)
            if absent := np.count_nonzero(~is_there):
                self.summary.notes.append(Note(f"{absent:,} of the listed ids are not in this file"))
        return self.file.select(listed, self.selection.shotids(), self.selection.where)

    @property
    def _origin(self) -> dict[str, Any]:
        return {"simulated": self.file.simulated, "simulation": self.file.simulation}

    def _targets_with_pixels(self) -> Targets:
        """The selected rows. Their pixels are where the user says; else in the file itself, if it holds
        cutouts; else in the shot files.
        """
        cutouts = self.selection.cutouts
        if cutouts is None and self.selection.shots is None:
            cutouts = open_hdf5_cutouts(self.file.path)
        stored = None if cutouts is None else open_stored(cutouts, self.stack)
        return targets_at(self.file, self._selected, self.selection, stored, self.stack)

    def score(self, model_name: ModelLike | None, options: RunOptions) -> None:
        """Score the selected rows that lack a value; with ``overwrite``, all of them."""
        annotation, targets = self.annotation, self._targets_with_pixels()
        if len(targets) == 0 and len(self.file):
            self.summary.notes.append(Note.warning("no row is in the selection"))
            return
        targets.require_full_width()
        rows = targets.rows_in(self.file)

        def lacks_a_value() -> Array:
            names = [SCORE, *(column.name for column in self.extras.from_pixels)]
            lacking = [np.isnan(annotation.column(name)[rows]) for name in names]
            return np.logical_or.reduce([*lacking, is_rough(annotation.column(STATUS)[rows])])

        if annotation.overwrite or lacks_a_value().all():
            model = choose_model(targets, model_name, options.device)
        else:  # finished rows need no pixels
            model = load_model(model_name, device=options.device, simulated=targets.simulated)
        is_due = lacks_a_value() | annotation.overwrite
        if not annotation.is_model(model.facts):
            annotation.change_model(model.facts)
        due = targets if is_due.all() else targets[is_due]
        self.extras.check(model, due.sn, self.selection.chooses_rows, options.jobs)
        self.summary.reused = len(targets) - len(due)
        made_by = provenance(vars(self.selection), **self._origin, stored_as="annotation", **model.facts)
        check_columns(self.extras.from_catalog, model, made_by)
        columns = score_targets(due, model, self.extras.from_pixels, options, self.summary)
        annotation.put_scores(rows[is_due], columns, made_by)
        self._finish(model)

    def take(self, scores: TableLike, model_name: ModelLike | None, progress: Progress) -> None:
        """Take finished columns. ``model_name`` also stands for the model of a table that records none."""
        tables = read_scores(scores, progress, functools.partial(require_fit_to_file, file=self.file))
        for table in tables:
            if model_name is not None and table.provenance.get("model_sha256") == UNKNOWN:
                table.provenance |= {**load_model(model_name).facts, _VOUCHED: True}
        take_finished(self.annotation, self.file, self._selected, tables, self.summary)
        model = None
        if self.extras.names or model_name is not None:
            if SCORE not in self.annotation.record:
                raise InputError(f"`add=` and `model=` need scores, and {self.file.path} would have none.")
            model = model_behind(self.annotation.record[SCORE], model_name, self.file.simulated)
        if model is not None and self.extras.names:
            self.extras.check(model, self._every_row.sn, self.selection.chooses_rows, None)
        if self.summary.model or model:
            self._finish(model, has_new_probability=any(PROBABILITY in table.columns for table in tables))

    @functools.cached_property
    def _every_row(self) -> Targets:
        return targets_at(self.file, None, self.selection, None, self.stack)

    def _finish(self, model: Model | None, has_new_probability: bool = False) -> None:
        """Make the columns that depend on all the file's scores, and count the selected rows."""
        annotation = self.annotation
        for column in self.extras.from_catalog:
            assert model is not None
            self._estimate(column, model)
        is_current = (
            has_new_probability or PROBABILITY in self.extras.names or SCORE not in annotation.changed
        )
        if PROBABILITY in annotation.record and not is_current:
            self._renew_probability(model)
        self.summary.tally(
            annotation.column(STATUS)[slice(None) if self._selected is None else self._selected]
        )
        note_drift(self.summary)

    def _estimate(self, column: CatalogColumn, model: Model) -> None:
        scores_record = self.annotation.record[SCORE]
        made_by = {**scores_record, **NO_MODEL} if scores_record.get(_VOUCHED) else scores_record
        scores = {name: self.annotation.column(name) for name in (SCORE, STATUS)}
        estimate = estimate_column(column, model, self._every_row, scores, {**made_by, **self._origin})
        record = {**scores_record, "model": model.name, **estimate.record}
        self.annotation.put(column.name, slice(None), estimate.values, record)
        self.summary.notes += estimate.notes

    def _renew_probability(self, model: Model | None) -> None:
        """Give new scores a ``cnn_prob`` too. It is made for every row, so that it is of one calibration."""
        record = self.annotation.record[PROBABILITY]
        try:
            if model is None or model.name != record["model"]:
                model = model_behind(record, None, self.file.simulated)
            self._estimate(load_columns("prob").from_catalog[0], model)
        except HetdexCnnError as error:
            text = f'the new scores have no {PROBABILITY}; `add="prob"` makes it. {error}'
            self.summary.notes.append(Note.warning(text))
