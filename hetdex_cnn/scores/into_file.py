"""Joining finished columns to a detection file, from one table or from a launcher's thousands."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import DEE_MEAN, PROBABILITY, PROBABILITY_FIT, SCORE
from hetdex_cnn.errors import InputError
from hetdex_cnn.provenance import UNKNOWN, model_facts, provenance
from hetdex_cnn.scores.annotation import Annotation
from hetdex_cnn.scores.probability import fit_behind
from hetdex_cnn.scores.tables import SAME, Scores
from hetdex_cnn.simulation_mark import require_same_sky
from hetdex_cnn.summary import Note, Summary
from hetdex_cnn.survey.detections import DetectionFile, require_some
from hetdex_cnn.util.arrays import blocks, first_few, match, run_starts

log = logging.getLogger(__name__)

_BLOCK = 1 << 19


class _Join:
    """Which row of a table goes to each selected row of the file, found block by block."""

    def __init__(self, file: DetectionFile, selected: Array | None, table: Scores) -> None:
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
        require_some(used, table.detectid, f"the selected rows of {file.path}")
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
            log.warning("the tables' cnn_prob is left out, as the stored one is of another calibration")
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
    file: DetectionFile,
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
            summary.notes.append(
                Note(f"{join.unused:,} ids with a {kind} are not among the file's selected rows")
            )
        if DEE_MEAN in table.columns:
            _take_dee(annotation, join, table, made_by)
            summary.notes.append(
                Note(f"{np.count_nonzero(~np.isnan(annotation.column(DEE_MEAN))):,} rows have a dee_mean")
            )
            continue
        _take_scores(annotation, join, table, made_by)
        summary.model = made_by["model"]
        if absent := join.absent_shots(annotation.column(SCORE)):
            summary.notes.append(
                Note(f"{len(absent):,} shots have no scores in the tables: {first_few(absent, 100)}")
            )
            if table.parts > 1:
                summary.missing += map(str, absent)
