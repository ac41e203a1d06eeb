"""``annotate --scores``: finished columns, from one table or from a launcher's thousands."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import DEE_MEAN, PROBABILITY, SCORE
from hetdex_cnn.errors import InputError
from hetdex_cnn.provenance import UNKNOWN, model_facts, provenance
from hetdex_cnn.scores.annotation import Annotation
from hetdex_cnn.scores.tables import SAME, Scores, drop_partial_probability
from hetdex_cnn.summary import Summary
from hetdex_cnn.survey.detections import DetectionFile, require_some
from hetdex_cnn.util.arrays import blocks, first_few, match, run_starts

_BLOCK = 1 << 19


class _Join:
    """Which row of a table goes to each selected row of the file, found block by block."""

    def __init__(self, file: DetectionFile, selected: Array | None, table: Scores) -> None:
        self._selected, n = selected, len(file if selected is None else selected)
        self._at, used = np.empty(n, np.int32), np.zeros(len(table.detectid), bool)
        self._shots: list[tuple[Array, Array]] = []
        for part in blocks(n, _BLOCK):
            known = file.read(
                [name for name in ("detectid", "shotid") if name in file.columns], self._rows(part)
            )
            self._at[part] = at = match(known["detectid"], table.detectid)
            used[at[at >= 0]] = True
            if "shotid" in known:
                starts = run_starts(known["shotid"])
                self._shots.append((starts, known["shotid"][starts]))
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
            known = (self._at[part] >= 0) | ~np.isnan(score[self._rows(part)])
            shots.update(shotid.tolist())
            covered.update(shotid[np.logical_or.reduceat(known, starts)].tolist())
        return sorted(shots - covered)

    def compare(self, stored: Array, offered: Array) -> tuple[int, int]:
        """How many rows have values that agree, and how many do not. Any two models agree near 0 and 1."""
        agree = differ = 0
        for rows, at in self:
            gap = np.abs(stored[rows] - offered[at])
            agree += int(np.count_nonzero((gap <= SAME) & (np.abs(offered[at] - 0.5) < 0.499)))
            differ += int(np.count_nonzero(gap > SAME))
        return agree, differ


def _take_scores(annotation: Annotation, join: _Join, table: Scores, facts: dict[str, Any]) -> None:
    old = annotation.record.get(SCORE, {})
    unnamed = UNKNOWN in (facts["model_sha256"], old.get("model_sha256"))
    agree, differ = join.compare(annotation[SCORE], table.columns[SCORE]) if unnamed else (0, 0)
    # A table that cannot name its model shows, where it repeats stored scores, that it is the same one.
    if agree and not differ:
        facts |= model_facts(old)
    elif not annotation.is_model(facts):
        annotation.change_model(facts)
    if PROBABILITY in table.columns:
        scored = ~np.isnan(annotation[SCORE])
        if sum(np.count_nonzero(scored[rows]) for rows, _ in join) < np.count_nonzero(scored):
            drop_partial_probability(table.columns)
    for rows, at in join:
        annotation.put_scores(rows, {name: values[at] for name, values in table.columns.items()}, facts)


def _take_dee(annotation: Annotation, join: _Join, table: Scores, facts: dict[str, Any]) -> None:
    values = table.columns[DEE_MEAN]
    if differ := join.compare(annotation[DEE_MEAN], values)[1]:
        if not annotation.overwrite:
            raise InputError(
                f"{differ:,} rows already have another dee_mean. --overwrite replaces the whole column."
            )
        annotation.clear(DEE_MEAN)
    for rows, at in join:
        known = ~np.isnan(values[at])
        annotation.put(DEE_MEAN, rows[known], values[at[known]], facts)


def take_finished(
    annotation: Annotation,
    file: DetectionFile,
    selected: Array | None,
    tables: list[Scores],
    summary: Summary,
) -> None:
    for table in tables:
        table.require_same_sky(file.simulated, file.path)
        join = _Join(file, selected, table)
        facts = {**provenance({}, simulated=file.simulated), **table.facts}
        if join.unused:
            kind = next(iter(table.columns))
            summary.notes.append(f"{join.unused:,} ids with a {kind} are not among the file's selected rows")
        if DEE_MEAN in table.columns:
            _take_dee(annotation, join, table, facts)
            summary.notes.append(
                f"{np.count_nonzero(~np.isnan(annotation[DEE_MEAN])):,} rows have a dee_mean"
            )
            continue
        _take_scores(annotation, join, table, facts)
        summary.model = facts["model"]
        if absent := join.absent_shots(annotation[SCORE]):
            summary.notes.append(
                f"{len(absent):,} shots have no scores in the tables: {first_few(absent, 100)}"
            )
            if table.parts > 1:
                summary.missing += map(str, absent)
