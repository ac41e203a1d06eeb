"""Our columns of one file in memory, the rules by which they change, and tables joined to them.

The rules are three. One column never mixes two models. A stored score is given up only with ``overwrite``,
and only for another score. A row's other ``cnn_`` columns always belong to the score that it has.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, first_few, match, run_starts
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.provenance import (
    PROBABILITY_FIT,
    UNKNOWN,
    fit_behind,
    model_facts,
    provenance,
    require_same_sky,
)
from hetdex_cnn.core.status import DEE_MEAN, PROBABILITY, SCORE, STATUS, Summary, from_model, is_rough
from hetdex_cnn.hdf5.column_writer import HeldFile, NewColumn
from hetdex_cnn.scoring.catalog_file import CatalogFile, fill_of
from hetdex_cnn.scoring.tables import SAME, Scores
from hetdex_cnn.survey.detections import DetectionFile, require_some

#: What `annotate` changes.
AnnotatedFile = DetectionFile | CatalogFile


class OtherFilesIdsError(InputError):
    """None of the ids that were given is in this file. They may be in another file of the run."""


class Annotation:
    """The columns as they will be. Nothing reaches the file until `write`.

    ``record`` holds each column's provenance.
    """

    def __init__(self, file: AnnotatedFile, overwrite: bool) -> None:
        self.record = file.record
        self.overwrite = overwrite
        self._path = file.path
        self._n_rows = len(file)
        self._in_file = set(file.columns)
        self._values = file.read(self.record)
        #: The columns to be written, in order; and those of them that were emptied first.
        self.changed: dict[str, None] = {}
        self._cleared: set[str] = set()
        #: The rows that had another model's score.
        self._had_old_score: Any = False
        #: How many new scores differed from the stored ones, and were not taken.
        self._declined = 0

    def column(self, name: str) -> Array:
        """A whole column. One that is not ours yet begins empty, unless the file has another by that name."""
        if name not in self._values:
            if name in self._in_file and not self.overwrite:
                raise InputError(
                    f"{self._path} has a column {name} that we did not write. `overwrite=True` replaces it."
                )
            self.clear(name)
        return self._values[name]

    def clear(self, name: str) -> None:
        """Reset a column to its unscored value in every row."""
        self._values[name] = np.full(self._n_rows, fill_of(name))
        self._cleared.add(name)
        if name in self.record:
            self.changed[name] = None

    def is_model(self, made_by: Mapping[str, Any]) -> bool:
        """Whether the stored scores are known to come from the model in that provenance."""
        return self.record.get(SCORE, {}).get("model_sha256") == made_by["model_sha256"] != UNKNOWN

    def change_model(self, made_by: Mapping[str, Any]) -> None:
        """Empty every column of the stored model's. Stored scores go only with ``overwrite``."""
        is_scored = ~np.isnan(self.column(SCORE))
        if is_scored.any() and not self.overwrite:
            old, new = model_facts(self.record[SCORE]), model_facts(made_by)
            is_unnamed = UNKNOWN in (old["model_sha256"], new["model_sha256"])
            way_out = "give all the parts in one call" if is_unnamed else "use `score`"
            raise InputError(
                f"{self._path} has scores from the model {old['model']} ({old['model_sha256']:.8}), and "
                f"these would come from {new['model']} ({new['model_sha256']:.8}). One column never mixes "
                f"two models: {way_out}, or pass `overwrite=True` to discard the stored scores."
            )
        self._had_old_score = is_scored
        for name in filter(from_model, self.record):
            self.clear(name)
            self.record[name] = self.record[name] | model_facts(made_by)

    def put(self, name: str, rows: Array | slice, values: Array, made_by: Mapping[str, Any]) -> None:
        """Set some rows of a column. If they hold those values already, nothing changes."""
        column = self.column(name)
        is_new = name not in self.record or name in self._cleared
        if is_new or not np.array_equal(column[rows], values, equal_nan=True):
            column[rows] = values
            self.record[name] = dict(made_by)
            self.changed[name] = None

    def put_scores(self, rows: Array, columns: Mapping[str, Array], made_by: Mapping[str, Any]) -> None:
        """Offer new scores, with the other columns that go with them, for some rows."""
        old, new = self.column(SCORE)[rows], columns[SCORE]
        differs = np.abs(old - new) > SAME
        is_taken = np.isnan(old)
        # A rough score, which an earlier release may have stored, gives way without ``overwrite``.
        is_taken |= ~np.isnan(new) & (self.overwrite | is_rough(self.column(STATUS)[rows]))
        self._declined += int(np.count_nonzero(differs & ~is_taken))
        # A row that keeps its score may still gain a value that it lacks, if that came with the same score.
        has_same_score = ~np.isnan(new) & ~differs
        for name, values in columns.items():
            takes_value = is_taken
            if name not in (SCORE, STATUS):
                takes_value = is_taken | (has_same_score & np.isnan(self.column(name)[rows]))
            self.put(name, rows[takes_value], values[takes_value], made_by)
        # A row whose score has changed loses the values that were not made anew.
        outdated = rows[is_taken & differs]
        for name in [name for name in self.record if from_model(name) and name not in columns]:
            self.put(name, outdated, np.full(len(outdated), fill_of(name)), self.record[name])

    def review(self, summary: Summary) -> None:
        """Say what the run is about to discard or leave out. An incomplete run discards nothing."""
        if SCORE not in self.record:
            return
        is_unscored = np.isnan(self.column(SCORE))
        if lost := np.count_nonzero(is_unscored & self._had_old_score):
            if is_unscored.all():
                raise InputError("The new model scored no row, so the stored scores are kept.")
            if not summary.complete:
                lacking = first_few(summary.missing) or "their shot files (status 1)"
                raise InputError(
                    f"{lost:,} rows would lose their score for lack of {lacking}, so the stored scores are "
                    "kept. Supply those, or first annotate with `remove=True`."
                )
            warn(f"{lost:,} rows lose the old model's score, and get no new one")
        if self._declined:
            text = f"{self._declined:,} rows keep a stored score that differs; `overwrite=True` replaces it"
            warn(text)

    def write(self, writer: HeldFile) -> None:
        """Store the columns that have changed."""
        columns = {
            name: NewColumn(self._values[name], fill_of(name), name in self._cleared) for name in self.changed
        }
        writer.write(columns, self.record)


_BLOCK = 1 << 19


class _Join:
    """Which row of a table goes to each selected row of the file, found block by block."""

    def __init__(self, file: AnnotatedFile, selected: Array | None, table: Scores) -> None:
        self._selected, n = selected, len(file if selected is None else selected)
        self._at, used = np.empty(n, np.int32), np.zeros(len(table.detectid), bool)
        self._shots: list[tuple[Array, Array]] = []
        for part in blocks(n, _BLOCK):
            keys = file.read(
                [name for name in ("detectid", "shotid") if name in file.columns], self._rows(part)
            )
            self._at[part] = at = match(keys["detectid"], table.detectid)
            used[at[at >= 0]] = True
            if "shotid" in keys:
                starts = run_starts(keys["shotid"])
                self._shots.append((starts, keys["shotid"][starts]))
        require_some(used, table.detectid, f"the selected rows of {file.path}", OtherFilesIdsError)
        self.unused = int(np.count_nonzero(~used))

    def _rows(self, part: slice) -> Array:
        return np.arange(part.start, part.stop) if self._selected is None else self._selected[part]

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        """Rows of the file, and their rows of the table."""
        for part in list(blocks(len(self._at), _BLOCK)) or [slice(0, 0)]:
            at = self._at[part]
            yield self._rows(part)[at >= 0], at[at >= 0]

    def absent_shots(self, score: Array) -> list[int]:
        """The selected shots that have neither a row in the table nor a score."""
        shots: set[int] = set()
        covered: set[int] = set()
        for part, (starts, shotid) in zip(blocks(len(self._at), _BLOCK), self._shots, strict=False):
            is_covered = (self._at[part] >= 0) | ~np.isnan(score[self._rows(part)])
            shots.update(shotid.tolist())
            covered.update(shotid[np.logical_or.reduceat(is_covered, starts)].tolist())
        return sorted(shots - covered)

    def compare(self, stored: Array, offered: Array) -> tuple[int, int]:
        """How many rows have values that agree, and how many do not. Any two models agree near 0 and 1."""
        agree = differ = 0
        for rows, at in self:
            gap = np.abs(stored[rows] - offered[at])
            agree += int(np.count_nonzero((gap <= SAME) & (np.abs(offered[at] - 0.5) < 0.499)))
            differ += int(np.count_nonzero(gap > SAME))
        return agree, differ


def _take_scores(annotation: Annotation, join: _Join, table: Scores, made_by: dict[str, Any]) -> None:
    old = annotation.record.get(SCORE, {})
    unnamed = UNKNOWN in (made_by["model_sha256"], old.get("model_sha256"))
    agree, differ = join.compare(annotation.column(SCORE), table.columns[SCORE]) if unnamed else (0, 0)
    # A table that cannot name its model shows, where it repeats stored scores, that it is the same one.
    if agree and not differ:
        made_by |= model_facts(old)
    elif not annotation.is_model(made_by):
        annotation.change_model(made_by)
    per_row = {name: values for name, values in table.columns.items() if name != PROBABILITY}
    scores_record = {key: value for key, value in made_by.items() if key != PROBABILITY_FIT}
    for rows, at in join:
        annotation.put_scores(rows, {name: values[at] for name, values in per_row.items()}, scores_record)
    if PROBABILITY in table.columns:
        _take_probability(annotation, join, table, made_by)


def _take_probability(annotation: Annotation, join: _Join, table: Scores, made_by: dict[str, Any]) -> None:
    """A table's ``cnn_prob`` joins the stored one only if both name the same calibration."""
    fit, stored = fit_behind(made_by), annotation.column(PROBABILITY)
    if not ("version" in fit and fit == fit_behind(annotation.record.get(PROBABILITY, {}))):
        offered = table.columns[PROBABILITY]
        is_same = all(np.array_equal(stored[rows], offered[at], equal_nan=True) for rows, at in join)
        if is_same:
            return
        if not (annotation.overwrite or np.isnan(stored).all()):
            warn("the tables' cnn_prob is left out, as the stored one is of another calibration")
            return
        annotation.clear(PROBABILITY)
    score = annotation.column(SCORE)
    for rows, at in join:
        same = np.abs(score[rows] - table.columns[SCORE][at]) <= SAME
        annotation.put(PROBABILITY, rows[same], table.columns[PROBABILITY][at[same]], made_by)


def _take_dee(annotation: Annotation, join: _Join, table: Scores, made_by: dict[str, Any]) -> None:
    values = table.columns[DEE_MEAN]
    if differ := join.compare(annotation.column(DEE_MEAN), values)[1]:
        if not annotation.overwrite:
            raise InputError(
                f"{differ:,} rows already have another dee_mean. `overwrite=True` replaces the whole column."
            )
        annotation.clear(DEE_MEAN)
    for rows, at in join:
        has_value = ~np.isnan(values[at])
        annotation.put(DEE_MEAN, rows[has_value], values[at[has_value]], made_by)


def take_finished(
    annotation: Annotation,
    file: AnnotatedFile,
    selected: Array | None,
    tables: list[Scores],
    summary: Summary,
) -> None:
    """Put score tables into the annotation of a file's ``selected`` rows, or of all."""
    for table in tables:
        require_same_sky("These scores", bool(table.provenance.get("simulated")), file.path, file.simulated)
        join = _Join(file, selected, table)
        made_by = {**provenance({}, simulated=file.simulated), **table.provenance}
        if join.unused:
            kind = next(iter(table.columns))
            tell(f"{join.unused:,} ids with a {kind} are not among the file's selected rows")
        if DEE_MEAN in table.columns:
            _take_dee(annotation, join, table, made_by)
            tell(f"{np.count_nonzero(~np.isnan(annotation.column(DEE_MEAN))):,} rows have a dee_mean")
            continue
        _take_scores(annotation, join, table, made_by)
        summary.model = made_by["model"]
        if absent := join.absent_shots(annotation.column(SCORE)):
            tell(f"{len(absent):,} shots have no scores in the tables: {first_few(absent, 100)}")
            if table.parts > 1:
                summary.missing += map(str, absent)
