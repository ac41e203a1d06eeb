"""Our columns of one detection file, in memory, and the rules by which they change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import PROBABILITY, SCORE, STATUS, from_model
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.column_writer import ColumnWriter, NewColumn
from hetdex_cnn.provenance import UNKNOWN, model_facts
from hetdex_cnn.scores.tables import SAME
from hetdex_cnn.status import Status
from hetdex_cnn.summary import Note, Summary
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.util.arrays import first_few


def fill_of(name: str) -> np.generic:
    return np.int32(Status.UNSELECTED.value) if name == STATUS else np.float32(np.nan)


class Annotation:
    """Nothing reaches the file until `write`."""

    def __init__(self, file: DetectionFile, overwrite: bool) -> None:
        self.record, self.overwrite = file.record, overwrite
        self._path, self._rows, self._stored = file.path, len(file), set(file.columns)
        self._values = file.read(self.record) if self.record else {}
        self._changed: dict[str, None] = {}
        self._cleared: set[str] = set()
        #: The rows that had another model's score; and how many new scores differed and were not taken.
        self._replaced: Any = False
        self._declined = 0

    def __getitem__(self, name: str) -> Array:
        """A whole column: as stored, or empty."""
        if name not in self._values:
            if name in self._stored and not self.overwrite:
                raise InputError(
                    f"{self._path} has a column {name} that we did not write. --overwrite replaces it."
                )
            self.clear(name)
        return self._values[name]

    def clear(self, name: str) -> None:
        self._values[name] = np.full(self._rows, fill_of(name))
        self._cleared.add(name)

    def is_model(self, facts: Mapping[str, Any]) -> bool:
        """Whether the stored scores are known to come from that model."""
        return self.record.get(SCORE, {}).get("model_sha256") == facts["model_sha256"] != UNKNOWN

    def change_model(self, facts: Mapping[str, Any]) -> None:
        """Empty every column of the stored model's."""
        scored = ~np.isnan(self[SCORE])
        if scored.any() and not self.overwrite:
            old, new = (model_facts(record) for record in (self.record[SCORE], facts))
            cause = "has scores from the model {} ({:.8}), and these would come from {} ({:.8})"
            way = (
                "give all the parts in one call"
                if UNKNOWN in [*old.values(), *new.values()]
                else "use `score`"
            )
            raise InputError(
                f"{self._path} {cause.format(*old.values(), *new.values())}. One column never mixes two "
                f"models: {way}, or pass --overwrite to discard the stored scores."
            )
        self._replaced = scored
        for name in [name for name in self.record if from_model(name)]:
            self.clear(name)
            self._changed[name] = None
            self.record[name] = self.record[name] | model_facts(facts)

    def put(self, name: str, rows: Array | slice, values: Array, facts: Mapping[str, Any]) -> None:
        column = self[name]
        if (
            name not in self.record
            or name in self._cleared
            or not np.array_equal(column[rows], values, equal_nan=True)
        ):
            column[rows], self.record[name], self._changed[name] = values, dict(facts), None

    def put_scores(self, rows: Array, columns: Mapping[str, Array], facts: Mapping[str, Any]) -> None:
        """Store new results. A stored score gives way only to another score, and only with ``overwrite``.

        The other columns of a row always belong to the score that it has.
        """
        old, new = self[SCORE][rows], columns[SCORE]
        empty, differs = np.isnan(old), np.abs(old - new) > SAME
        take = empty | (self.overwrite & ~np.isnan(new))
        self._declined += int(np.count_nonzero(differs & ~take))
        for name, values in columns.items():
            fills = name not in (SCORE, STATUS) and np.isnan(self[name][rows]) & ~np.isnan(new) & ~differs
            self.put(name, rows[take | fills], values[take | fills], facts)
        for name in [name for name in self.record if from_model(name) and name not in columns]:
            stale = rows[take & differs]
            self.put(name, stale, np.full(len(stale), fill_of(name)), self.record[name])

    def review(self, summary: Summary) -> None:
        """Say what the run is about to discard or leave out. An incomplete run discards nothing."""
        if SCORE not in self.record:
            return
        unscored = np.isnan(self[SCORE])
        if lost := np.count_nonzero(unscored & self._replaced):
            if unscored.all():
                raise InputError("The new model scored no row, so the stored scores are kept.")
            if not summary.complete:
                raise InputError(
                    f"{lost:,} rows would lose their score for lack of {first_few(summary.missing)}, "
                    "so the stored scores are kept. Supply those, or `annotate --remove` first."
                )
            summary.notes.append(
                Note.warning(f"{lost:,} rows lose the old model's score, and get no new one")
            )
        if self._declined:
            summary.notes.append(
                Note.warning(
                    f"{self._declined:,} rows keep a stored score that differs; --overwrite replaces it"
                )
            )
        if PROBABILITY in self.record and (n := np.count_nonzero(np.isnan(self[PROBABILITY]) & ~unscored)):
            summary.notes.append(f"{n:,} scored rows have no {PROBABILITY}, which --add prob fills in")

    def write(self, writer: ColumnWriter) -> bool:
        """Returns whether there was anything to write."""
        columns = {
            name: NewColumn(self._values[name], fill_of(name), name in self._cleared)
            for name in self._changed
        }
        if columns:
            writer.write(columns, self.record)
        return bool(columns)
