"""Our columns of one detection file, in memory, and the rules by which they change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hetdex_cnn.common import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.provenance import UNKNOWN
from hetdex_cnn.status import Status
from hetdex_cnn.survey.columns import ColumnWriter, NewColumn
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.score_tables import SCORE, STATUS, from_model


def fill_of(name: str) -> np.generic:
    return np.int32(Status.UNSELECTED.value) if name == STATUS else np.float32(np.nan)


class Annotation:
    """Nothing reaches the file until `write`."""

    def __init__(self, file: DetectionFile, overwrite: bool) -> None:
        self.record, self.overwrite = file.record, overwrite
        self._path, self._rows, self._stored = file.path, len(file), set(file.columns)
        self._values = file.read(self.record) if self.record else {}
        self._changed: dict[str, None] = {}
        self.cleared: set[str] = set()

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
        self.cleared.add(name)

    def is_model(self, facts: Mapping[str, Any]) -> bool:
        """Whether the stored scores are known to come from that model."""
        return self.record.get(SCORE, {}).get("model_sha256") == facts["model_sha256"] != UNKNOWN

    def change_model(self, facts: Mapping[str, Any]) -> bool:
        """Empty every column of the stored model's. Returns whether that discards any score."""
        had_scores = not np.isnan(self[SCORE]).all()
        if had_scores and not self.overwrite:
            old, new = (
                f"{f.get('model')} ({f.get('model_sha256', UNKNOWN)[:8]})"
                for f in (self.record[SCORE], facts)
            )
            raise InputError(
                f"{self._path} has scores from the model {old}, and these would come from {new}. One column "
                "never mixes two models: pass --overwrite to replace it, or use `score`."
            )
        for name in [name for name in self.record if from_model(name)]:
            self.clear(name)
            self._changed[name] = None
            self.record[name] = {
                **self.record[name],
                **{key: facts[key] for key in ("model", "model_sha256")},
            }
        return had_scores

    def put(self, name: str, rows: Array | slice, values: Array, facts: Mapping[str, Any]) -> None:
        column = self[name]
        if (
            name not in self.record
            or name in self.cleared
            or not np.array_equal(column[rows], values, equal_nan=True)
        ):
            column[rows], self.record[name], self._changed[name] = values, dict(facts), None

    def put_scores(self, rows: Array, columns: Mapping[str, Array], facts: Mapping[str, Any]) -> None:
        """Store new results, but never a failure in place of a score."""
        better = ~np.isnan(columns[SCORE]) | np.isnan(self[SCORE][rows])
        for name, values in columns.items():
            self.put(name, rows[better], values[better], facts)

    def write(self, writer: ColumnWriter) -> bool:
        """Returns whether there was anything to write."""
        columns = {
            name: NewColumn(self._values[name], fill_of(name), name in self.cleared) for name in self._changed
        }
        if columns:
            writer.write(columns, self.record)
        return bool(columns)
