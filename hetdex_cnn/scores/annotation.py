"""Our columns of one detection file, in memory, and the rules by which they change.

The rules are three. One column never mixes two models. A stored score is given up only with ``overwrite``,
and only for another score. A row's other ``cnn_`` columns always belong to the score that it has.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import SCORE, STATUS, from_model
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.column_writer import ColumnWriter, NewColumn
from hetdex_cnn.provenance import UNKNOWN, model_facts
from hetdex_cnn.scores.tables import SAME
from hetdex_cnn.status import Status, is_rough
from hetdex_cnn.summary import Note, Summary
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.util.arrays import first_few


def fill_of(name: str) -> np.generic:
    """What a column holds in a row that has no value."""
    return np.int32(Status.UNSELECTED.value) if name == STATUS else np.float32(np.nan)


class Annotation:
    """The columns as they will be. Nothing reaches the file until `write`.

    ``record`` holds each column's provenance.
    """

    def __init__(self, file: DetectionFile, overwrite: bool) -> None:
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
            summary.notes.append(
                Note.warning(f"{lost:,} rows lose the old model's score, and get no new one")
            )
        if self._declined:
            text = f"{self._declined:,} rows keep a stored score that differs; `overwrite=True` replaces it"
            summary.notes.append(Note.warning(text))

    def write(self, writer: ColumnWriter) -> None:
        """Store the columns that have changed."""
        columns = {
            name: NewColumn(self._values[name], fill_of(name), name in self._cleared) for name in self.changed
        }
        writer.write(columns, self.record)
