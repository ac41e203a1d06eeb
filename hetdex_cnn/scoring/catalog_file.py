"""A catalog that `annotate` changes, with the face of a detection file."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.status import SCORE, STATUS, Status
from hetdex_cnn.survey.catalog import read_catalog
from hetdex_cnn.survey.detections import catalog_record


def fill_of(name: str) -> np.generic:
    """What a column holds in a row that has no value."""
    return np.int32(Status.UNSELECTED.value) if name == STATUS else np.float32(np.nan)


class CatalogFile:
    """The table of a FITS or HDF5 file that has this name or number.

    It answers as a `DetectionFile` does, so that the same rules govern the scores of both.
    """

    def __init__(self, path: Path, table: str | int) -> None:
        self.path, self.name = path, str(path)
        self.catalog = catalog = read_catalog(f"{path}[{table}]", ())
        #: The provenance of each column that we added.
        self.record = catalog_record(catalog.table, path)
        #: The names as `read` takes them. FITS ignores their case.
        self.columns = [name.lower() if isinstance(table, int) else name for name in catalog.table.names]
        self.columns += ["detectid", *(["shotid"] if catalog.table.find("shotid", "datevobs") else [])]
        scores = self.record.get(SCORE, {})
        self.note_origin(bool(scores.get("simulated")), scores.get("simulation"))

    def note_origin(self, simulated: bool, simulation: str | None) -> None:
        """A catalog that has lost the simulator's mark is known by its pixels, or by its stored scores."""
        self.simulated = self.catalog.simulated = self.catalog.simulated or simulated
        self.simulation = self.catalog.simulation = self.catalog.simulation or simulation

    def __len__(self) -> int:
        return len(self.catalog)

    def read(self, names: Iterable[str], rows: Array | None = None) -> dict[str, Array]:
        """``detectid``, ``shotid`` or our own columns, of some rows or of all. Ours are copies."""
        return {name: self._column(name)[slice(None) if rows is None else rows] for name in names}

    def _column(self, name: str) -> Array:
        if name == "detectid":
            return self.catalog.detectid
        if name == "shotid":
            self.catalog.table.require("shotid", "datevobs")
            return np.asarray(self.catalog.read(name))
        return np.ma.filled(self.catalog.table.raw(name).astype(fill_of(name).dtype), fill_of(name))

    def numbers(self, names: Iterable[str], rows: Array) -> dict[str, Array]:
        """Those of the columns that it has, in some rows."""
        return self.catalog.numbers(names, rows)

    def rows_of(self, detectid: Array) -> Array:
        """The first row that holds each id, or -1."""
        return self.catalog.rows_of(detectid)

    def select(self, detectid: Array | None, shotid: Array | None, where: str | None) -> Array | None:
        """The rising rows that meet all that is given; None, for every row, if nothing is."""
        passes = [] if where is None else [self.catalog.table.meets(where)]
        for name, wanted in (("detectid", detectid), ("shotid", shotid)):
            if wanted is not None:
                passes.append(np.isin(self._column(name), wanted))
        return np.flatnonzero(np.logical_and.reduce(passes)) if passes else None
