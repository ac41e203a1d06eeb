"""Scores as columns of a detection file or a catalog: from pixels, or from finished tables."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from hetdex_cnn.core.aliases import Array, Ids, PathLike, Progress, TableLike, no_progress
from hetdex_cnn.core.errors import HetdexCnnError, InputError
from hetdex_cnn.core.files import is_path, require_file
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.provenance import NO_MODEL, UNKNOWN, provenance, require_same_sky
from hetdex_cnn.core.resume import FinishedWork
from hetdex_cnn.core.status import PROBABILITY, SCORE, STATUS, Summary, is_rough, summarised
from hetdex_cnn.cutouts.api import release_closed_files
from hetdex_cnn.cutouts.inputs import Rows, Selection, open_stored, targets_at, targets_of_catalog
from hetdex_cnn.cutouts.stored import StoredCutouts
from hetdex_cnn.cutouts.stored_hdf5 import open_hdf5_cutouts
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.cutouts.targets import Sources, Targets, require_fit_to_file
from hetdex_cnn.cutouts.tasks import require_full_width
from hetdex_cnn.hdf5.column_writer import SOURCE_CATALOG, ColumnWriter, HeldFile
from hetdex_cnn.hdf5.files import is_hdf5
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.locate import load_model, model_behind
from hetdex_cnn.scoring.annotation import AnnotatedFile, Annotation, OtherFilesIdsError, take_finished
from hetdex_cnn.scoring.catalog_file import CatalogFile
from hetdex_cnn.scoring.columns import CatalogColumn, ExtraColumns, load_columns
from hetdex_cnn.scoring.run import check_columns, choose_model, estimate_column, note_drift, score_targets
from hetdex_cnn.scoring.tables import read_scores
from hetdex_cnn.survey.detections import DetectionFile, require_some
from hetdex_cnn.tableio.fits_columns import FitsColumnWriter, is_fits
from hetdex_cnn.tableio.read import split_name

#: In a column's provenance: its table named no model, and the user did.
_VOUCHED = "model_named_by_user"


@dataclass
class FileRun:
    """Fills ``annotation`` and ``summary``. Call `score` or `take`, once."""

    file: AnnotatedFile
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
            require_some(is_there, listed, self.file.path, OtherFilesIdsError)
            if absent := np.count_nonzero(~is_there):
                tell(f"{absent:,} of the listed ids are not in this file")
        return self.file.select(listed, self.selection.shotids(), self.selection.where)

    @property
    def _origin(self) -> dict[str, Any]:
        return {"simulated": self.file.simulated, "simulation": self.file.simulation}

    def _targets(self, rows: Array | None, stored: StoredCutouts | None) -> Targets:
        """Some rows, or all. Those of a catalog are looked up in the survey's detection files."""
        file, places = self.file, (self.selection.root, self.selection.shots, self.stack)
        if isinstance(file, DetectionFile):
            return targets_at(file, rows, Sources(file, stored, *places))
        return targets_of_catalog(file.catalog, rows, Sources(file.catalog, stored, *places))

    def _targets_with_pixels(self) -> Targets:
        """The selected rows. Their pixels are where the user says; else in the file itself, if it holds
        cutouts; else in the shot files.
        """
        cutouts = self.selection.cutouts
        if cutouts is None and self.selection.shots is None:
            cutouts = open_hdf5_cutouts(self.file.path)
        stored = None if cutouts is None else open_stored(cutouts, self.stack)
        targets = self._targets(self._selected, stored)
        if isinstance(self.file, CatalogFile) and targets.has_pixels.any():
            # Shots or positions that agree with the simulator's stand in for its mark. Mere ids do not.
            if not self.file.numbers(["shotid", "ra", "wave"], np.arange(0)):
                require_same_sky("These pixels", targets.simulated, self.file.path, self.file.simulated)
            self.file.note_origin(**targets.origin)
        return targets

    def score(self, model_name: ModelLike | None, options: RunOptions) -> None:
        """Score the selected rows that lack a value; with ``overwrite``, all of them."""
        annotation, targets = self.annotation, self._targets_with_pixels()
        if len(targets) == 0 and len(self.file):
            warn("no row is in the selection")
            return
        require_full_width(targets)
        rows = targets.row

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
        place: Any = self.file  # of which the check asks only what any `Place` has
        tables = read_scores(scores, progress, functools.partial(require_fit_to_file, file=place))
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
        return self._targets(None, None)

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

    def _renew_probability(self, model: Model | None) -> None:
        """Give new scores a ``cnn_prob`` too. It is made for every row, so that it is of one calibration."""
        record = self.annotation.record[PROBABILITY]
        try:
            if model is None or model.name != record["model"]:
                model = model_behind(record, None, self.file.simulated)
            self._estimate(load_columns("prob").from_catalog[0], model)
        except HetdexCnnError as error:
            text = f'the new scores have no {PROBABILITY}; `add="prob"` makes it. {error}'
            warn(text)


def annotate(
    path: PathLike | Sequence[PathLike],
    model: ModelLike | None = None,
    detectid: Ids = None,
    *,
    scores: TableLike = None,
    add: str | Iterable[str] = (),
    remove: bool = False,
    recover: bool = False,
    overwrite: bool = False,
    lock: bool = True,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Summary:
    """Add ``cnn_score`` and ``cnn_status`` to a detection file or a catalog, in place.

    Selected rows that have no score yet are scored, so running it again resumes. Nothing else in the
    file changes, whenever the run is killed.

    Parameters
    ----------
    path
        A detection file, an HDF5 file with ``/SourceCatalog``, or a FITS catalog; or a list of them, which
        are done in turn. An HDF5 file must be closed, in this program too.
    model
        A registered name, a model's folder or a `Model`. `load_model` says which is the default.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
    scores
        Take finished columns from a table, a list of tables or a folder of them, and cut no pixels.
    add
        Further columns: ``"prob"``, ``"uncertainty"``, or a plugin's.
    remove
        Take our columns out again.
    recover
        Only clear what a killed run left behind. Every run does that first, but only this one takes the
        file over from a run that has died on another host.
    overwrite
        Score again the rows that have a score. With another model, replace the whole column.
    lock
        False for a file system that has no locks. No other program may then have the file open.
    device, jobs, scheduler, progress
        As for `score`.

    Returns
    -------
    Summary
        Counts of the selected rows of all the files, and notes on the run.

    Examples
    --------
    >>> summary = hetdex_cnn.annotate("demo/hdr4/detect/detect_hdr4.h5", where="sn > 6")
    >>> summary.complete, summary.model
    (True, 'synthetic')
    """
    selection = Selection.of(detectid, rows)
    extras = load_columns(add)
    paths = _paths(path)
    _require_one_job(selection, scores, extras, remove, recover)
    release_closed_files()

    def annotate_one(path: PathLike) -> Summary:
        with summarised() as summary, _writer(path, lock, recover) as writer:
            if recover:
                tell("recovered" if writer.recovered else "there was nothing to recover")
            elif remove:
                _remove_columns(writer)
            else:
                saved = FinishedWork(writer.path.resolve())
                with ExitStack() as stack:
                    writer.check()
                    file = _open(writer, stack)
                    annotation = Annotation(file, overwrite)
                    run = FileRun(file, annotation, selection, extras, summary, stack)
                    if scores is None:
                        run.score(model, RunOptions(device, jobs, scheduler, progress, saved))
                    else:
                        run.take(scores, model, progress)
                    del run, file  # their rows would double the memory of the write
                _store(annotation, writer, summary)
                if scores is None:
                    # A quick look at a few rows spares the pieces that a long, killed run has saved.
                    saved.discard(everything=not selection.chooses_rows)
        return summary

    return annotate_one(paths[0]) if len(paths) == 1 else _in_turn(paths, annotate_one)


def _paths(given: Any) -> list[PathLike]:
    """One path or several, as a list. A file that is not there is refused before any other is changed."""
    paths = list(given) if isinstance(given, list | tuple) else [given]
    if not (paths and all(map(is_path, paths))):
        raise InputError(
            "annotate takes the path of a detection file or catalog that is closed. `score` takes open ones."
        )
    for path in paths:
        require_file(split_name(path)[0])
    return paths


def _in_turn(paths: Sequence[PathLike], annotate_one: Callable[[PathLike], Summary]) -> Summary:
    """The sum of the files' summaries. A file that has none of the given ids is passed over."""
    passed_over = 0
    with summarised() as total:
        for number, path in enumerate(paths, start=1):
            tell(f"file {number} of {len(paths)}: {path}")
            try:
                summary = annotate_one(path)
            except OtherFilesIdsError as error:
                passed_over += 1
                if passed_over == len(paths):
                    raise InputError(f"{error} Nor is any in the other files.") from error
                warn(f"{error} The file is unchanged.")
                continue
            total.rows += summary.rows
            total.good += summary.good
            total.reused += summary.reused
            total.not_lines += summary.not_lines
            total.missing += summary.missing
            total.counts = dict(Counter(total.counts) + Counter(summary.counts))
            total.model = summary.model or total.model
    return total


def _writer(source: PathLike, lock: bool, recover: bool) -> ColumnWriter | FitsColumnWriter:
    """The writer for a file's format. Of several tables, ``FILE[NAME]`` names one."""
    path, table = split_name(source)
    if is_fits(path):
        return FitsColumnWriter(path, lock=lock, recover=recover, table=table)
    if not is_hdf5(path):
        raise InputError(
            f"{path} is not an HDF5 file, nor an uncompressed FITS file, so columns cannot be added to it. "
            "`hetdex-cnn score` writes the scores to a table."
        )
    if table not in (None, "Detections", SOURCE_CATALOG):
        raise InputError(f"In HDF5 only [Detections] and [{SOURCE_CATALOG}] are annotated, not [{table}].")
    return ColumnWriter(path, lock=lock, recover=recover, table=table)


def _open(writer: ColumnWriter | FitsColumnWriter, stack: ExitStack) -> AnnotatedFile:
    """The writer's table, for reading."""
    if isinstance(writer, FitsColumnWriter):
        return CatalogFile(writer.path, writer.table_number())
    if writer.table == SOURCE_CATALOG:
        return CatalogFile(writer.path, SOURCE_CATALOG)
    return stack.enter_context(DetectionFile(writer.path))


def _store(annotation: Annotation, writer: HeldFile, summary: Summary) -> None:
    annotation.review(summary)
    if annotation.changed:
        annotation.write(writer)
    else:
        tell("nothing was new, so the file is unchanged")


def _require_one_job(
    selection: Selection, scores: TableLike, extras: ExtraColumns, remove: bool, recover: bool
) -> None:
    asks_for_scores = scores is not None or bool(extras.names) or selection.chooses_rows
    if remove + recover + asks_for_scores > 1:
        raise InputError(
            "`remove=True` and `recover=True` act on the whole file, and take no other work with them."
        )
    if scores is not None and extras.from_pixels:
        raise InputError("That `add=` needs pixels, and `scores=` cuts none. Add it to `score` instead.")


def _remove_columns(writer: ColumnWriter | FitsColumnWriter) -> None:
    with ExitStack() as stack:
        ours = list(_open(writer, stack).record)
    if not ours:
        tell("the file has none of our columns")
        return
    writer.check()
    writer.write({}, {}, ours)
    tell(f"removed {', '.join(ours)}")
