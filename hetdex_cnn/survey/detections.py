"""Detection files, one by one and as a survey of several releases."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.files import is_simulated, open_hdf5, read_rows, require_table, scan
from hetdex_cnn.hdf5.lookup import RowFinder
from hetdex_cnn.provenance import RECORD, require_known_format
from hetdex_cnn.tableio.where import Condition

FIBER_COLUMNS = ("multiframe", "fiber_id", "expnum", "fibnum", "wavein", "weight")
HDR3_SN_FACTOR = np.float32(1.07)


def has_inflated_sn(detectid: Array, amp: Array, fibnum: Array) -> Array:
    """The hdr3 detections, on an amplifier's outer twelve fibres, whose S/N hetdex_api divides by 1.07."""
    low, high = (amp == b"LL") | (amp == b"RU"), (amp == b"LU") | (amp == b"RL")
    return (detectid // 10**9 == 3) & ((low & (fibnum <= 12)) | (high & (fibnum >= 101)))


class DetectionFile:
    """``/Detections`` and ``/Fibers`` of an open PyTables file."""

    def __init__(self, h5: Any) -> None:
        self.h5, self.path = h5, Path(h5.filename)
        self.table = require_table(h5, "/Detections", ["detectid"])
        self.columns: list[str] = list(self.table.colnames)
        self.simulated = is_simulated(h5)

    def __len__(self) -> int:
        return int(self.table.nrows)

    @property
    def record(self) -> dict[str, dict[str, Any]]:
        """The provenance of each column that we added."""
        stored = getattr(self.table.attrs, RECORD, None)
        try:
            record = {} if stored is None else json.loads(stored)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{self.path}: the attribute {RECORD} of /Detections is damaged. Delete it, and annotate "
                "again with --overwrite."
            ) from error
        require_known_format(record, self.path)
        return {name: facts for name, facts in record.get("columns", {}).items() if name in self.columns}

    @property
    def facts(self) -> dict[str, Any]:
        """The provenance of its scores, as a score table would give it."""
        return {**self.record.get("cnn_score", {}), "simulated": self.simulated}

    def read(self, names: Iterable[str], rows: Array | None = None) -> dict[str, Array]:
        """Columns of some rows, or of all. ``sn`` is the catalog's: corrected as hetdex_api corrects it."""
        names = list(names)
        require_table(self.h5, "/Detections", names)
        correct = "sn" in names and {"amp", "fibnum"} <= set(self.columns)
        if rows is None:
            pieces: Iterable[tuple[slice, Array]] = scan(self.table)
        else:
            needed = dict.fromkeys(names + ["detectid", "amp", "fibnum"] * correct)
            pieces = [(slice(None), read_rows(self.table, rows, needed))]
        out = {name: np.empty(len(self if rows is None else rows), self.table.dtype[name]) for name in names}
        for block, values in pieces:
            if correct:
                inflated = has_inflated_sn(values["detectid"], values["amp"], values["fibnum"])
                values["sn"][inflated] /= HDR3_SN_FACTOR
            for name in names:
                out[name][block] = values[name]
        return out

    def numbers(self, rows: Array | None = None, **fills: Any) -> dict[str, Array]:
        """`read`, with each column in the type of its fill value, which it holds if the file lacks it."""
        known = self.read([name for name in fills if name in self.columns], rows)
        n = len(self if rows is None else rows)
        return {
            name: known[name].astype(fill.dtype, copy=False) if name in known else np.full(n, fill)
            for name, fill in fills.items()
        }

    def rows_of(self, detectid: Array) -> Array:
        """The first row that holds each id, or -1."""
        return self._by_id.first(detectid)

    def select(self, detectid: Array | None, shotid: Array | None, where: str | None) -> Array | None:
        """The rising rows that meet all that is given; None, for every row, if nothing is."""
        condition = None if where is None else Condition(where, self.columns)
        rows = None if detectid is None else np.sort(self._by_id.find(np.unique(detectid))[1])
        if shotid is not None:
            finder = RowFinder(require_table(self.h5, "/Detections", ["shotid"]), "shotid")
            in_shots = np.sort(finder.find(np.unique(shotid))[1])
            rows = in_shots if rows is None else np.intersect1d(rows, in_shots)
        if condition is None:
            return rows
        stored = {name.lower(): name for name in self.columns}

        def meets(values: Array) -> Array:
            return np.flatnonzero(condition(lambda name: values[stored[name.lower()]]))

        if rows is not None:
            return rows[
                meets(read_rows(self.table, rows, {stored[name.lower()] for name in condition.names}))
            ]
        return np.concatenate([np.empty(0, np.int64), *(b.start + meets(v) for b, v in scan(self.table))])

    @functools.cached_property
    def _by_id(self) -> RowFinder:
        return RowFinder(self.table, "detectid")

    @functools.cached_property
    def fiber_table(self) -> Any:
        return require_table(self.h5, "/Fibers", ["detectid", *FIBER_COLUMNS])

    @functools.cached_property
    def _fibers_by_id(self) -> RowFinder:
        return RowFinder(self.fiber_table, "detectid")

    def fibers(self, detectid: Array) -> tuple[Array, Array]:
        """For distinct, rising ids: how many fibres each has, and their rows of ``/Fibers``, id after id."""
        which, rows = self._fibers_by_id.find(detectid)
        return np.bincount(which, minlength=len(detectid)), read_rows(self.fiber_table, rows, FIBER_COLUMNS)


@dataclass
class Located:
    """Detections, and where they are: an index into ``files`` and a row of that file, or -1 for both."""

    files: Sequence[DetectionFile]
    detectid: Array
    file: Array
    row: Array

    def by_file(self) -> list[tuple[DetectionFile, Array]]:
        """Each file that holds some of the detections, with their positions."""
        positions = [np.flatnonzero(self.file == i) for i in range(len(self.files))]
        return [(file, at) for file, at in zip(self.files, positions, strict=True) if len(at)]

    @property
    def simulated(self) -> bool:
        return all(file.simulated for file in [file for file, _ in self.by_file()] or self.files)

    @property
    def absent_releases(self) -> list[str]:
        """The detection files that would hold some of the ids, and are not among ``files``."""
        digits = {3, 4, 5} & set(np.unique(self.detectid[self.file < 0] // 10**9).tolist())
        held = {int(file.table[0]["detectid"]) // 10**9 for file in self.files if len(file)}
        return [f"detect_hdr{digit}.h5" for digit in sorted(digits - held)]

    def read(self, **fills: Any) -> dict[str, Array]:
        """Columns by name, each holding its fill value (and of that type) where no file has it."""
        out = {name: np.full(len(self.detectid), fill) for name, fill in fills.items()}
        for file, at in self.by_file():
            for name, values in file.numbers(self.row[at], **fills).items():
                out[name][at] = values
        return out


def open_files(sources: Iterable[Any], stack: ExitStack) -> Iterator[DetectionFile]:
    """Open paths or PyTables files one by one, as they are asked for. ``stack`` keeps them open."""
    return (DetectionFile(stack.enter_context(open_hdf5(source))) for source in sources)


def locate(detectid: Array, files: Iterable[DetectionFile]) -> Located:
    """Look ids up in one file after another, until all are found."""
    found = Located([], detectid, np.full(len(detectid), -1, np.int8), np.full(len(detectid), -1))
    for file in files:
        left = np.flatnonzero(found.file < 0)
        found.row[left] = file.rows_of(detectid[left])
        found.file[left[found.row[left] >= 0]] = len(found.files)
        found.files = [*found.files, file]
        if (found.file >= 0).all():
            break
    return found


def require_some(found: Array, detectid: Array, place: object) -> None:
    """Refuse a list of ids of which none was found: that is the wrong place to look, not a gap in it."""
    if len(detectid) and not found.any():
        raise InputError(f"None of the {len(detectid):,} ids (the first is {detectid[0]}) is in {place}.")
