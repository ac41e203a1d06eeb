"""One detection file: its detections, their fibres, and the provenance of our columns."""

from __future__ import annotations

import fcntl
import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import expand, first_few
from hetdex_cnn.core.errors import FileInUseError, InputError
from hetdex_cnn.core.files import is_path
from hetdex_cnn.core.provenance import RECORD, require_known_format
from hetdex_cnn.core.status import NOT_LINES
from hetdex_cnn.hdf5.column_writer import SOURCE_CATALOG
from hetdex_cnn.hdf5.files import require_columns
from hetdex_cnn.hdf5.lookup import RowFinder
from hetdex_cnn.hdf5.ranges import RangeFile, Ranges
from hetdex_cnn.survey.constants import is_continuum_id
from hetdex_cnn.tableio.fits_columns import RECORD_CARD
from hetdex_cnn.tableio.read import UserTable, split_name
from hetdex_cnn.tableio.where import Condition

FIBER_COLUMNS = ("multiframe", "fiber_id", "expnum", "fibnum", "wavein", "weight")
HDR3_SN_FACTOR = np.float32(1.07)


def has_inflated_sn(detectid: Array, amp: Array, fibnum: Array) -> Array:
    """The hdr3 detections, on an amplifier's outer twelve fibres, whose S/N hetdex_api divides by 1.07."""
    low, high = (amp == b"LL") | (amp == b"RU"), (amp == b"LU") | (amp == b"RL")
    return (detectid // 10**9 == 3) & ((low & (fibnum <= 12)) | (high & (fibnum >= 101)))


def _column_record(stored: Any, columns: Iterable[str], path: Path, where: str) -> dict[str, dict[str, Any]]:
    """The provenance of those of a table's ``columns`` that we added, from the text that it stores."""
    try:
        record = {} if stored is None else json.loads(stored)
    except (ValueError, TypeError) as error:
        place = f"the attribute {RECORD} of {where}" if where.startswith("/") else f"the card {RECORD_CARD}"
        raise InputError(
            f"{path}: {place} is damaged. Delete it, and annotate again with `overwrite=True`."
        ) from error
    require_known_format(record, path, "annotation")
    return {name: made for name, made in record.get("columns", {}).items() if name in columns}


def catalog_record(table: UserTable, source: Any) -> dict[str, dict[str, Any]]:
    """The provenance of each column that `annotate` added to a catalog, which was read from ``source``."""
    stored, where = table.meta.get(RECORD_CARD), table.place or ""
    if where == f"/{SOURCE_CATALOG}" and is_path(source):
        with RangeFile(split_name(source)[0]) as file:
            stored = file.attribute(where, RECORD)
    return _column_record(stored, [name.lower() for name in table.names], Path(table.origin), where)


def score_record(record: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The provenance that a score table would give, from that of each column."""
    return {**record.get("cnn_prob", {}), **record.get("cnn_score", {})}


class DetectionFile(RangeFile):
    """``/Detections`` and ``/Fibers``, from a path or an open PyTables file. Close it, or use ``with``.

    Like any reader of HDF5, it holds a shared lock that keeps writers out. A worker, whose parent holds
    that lock, passes ``lock=False``.
    """

    #: The table that lists the detections.
    where = "/Detections"

    def __init__(self, source: Any, *, lock: bool = True) -> None:
        if not getattr(source, "isopen", True):
            raise InputError(f"{source.filename} has been closed.")
        self._takes_lock = lock and not hasattr(source, "isopen")  # an open file has its own
        super().__init__(source)
        self.name = str(self.path)

    def _before_reading(self) -> None:
        if not self._takes_lock:
            return
        try:
            fcntl.flock(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise FileInUseError(
                f"{self.path} is open for writing, here or in another program. Close it, or pass the handle."
            ) from error
        except OSError:
            pass  # a file system without locks can still be read

    def _open_tables(self) -> None:
        self.detections = self.table(self.where, ["detectid"])
        self.columns = list(self.detections.names)

    def __len__(self) -> int:
        return self.detections.nrows

    def __bool__(self) -> bool:
        return True

    @property
    def record(self) -> dict[str, dict[str, Any]]:
        """The provenance of each column that we added."""
        return _column_record(self.attribute(self.where, RECORD), self.columns, self.path, self.where)

    @property
    def score_provenance(self) -> dict[str, Any]:
        """The provenance of its scores, as a score table would give it."""
        return {**score_record(self.record), "simulated": self.simulated, "simulation": self.simulation}

    def require_columns(self, names: Iterable[str]) -> None:
        require_columns(self.columns, names, f"{self.path}: {self.where}")

    def read(self, names: Iterable[str], rows: Array | None = None) -> dict[str, Array]:
        """Columns of some rows, or of all. ``sn`` is the catalog's: corrected as hetdex_api corrects it."""
        names = list(names)
        self.require_columns(names)
        if not names:
            return {}
        corrects_sn = "sn" in names and {"amp", "fibnum"} <= set(self.columns)
        needed = list(dict.fromkeys([*names, "detectid", "amp", "fibnum"])) if corrects_sn else names
        table, count = self.detections, len(self if rows is None else rows)
        columns = {name: np.empty(count, table.dtype[name].newbyteorder("=")) for name in names}
        pieces = table.scan(*needed) if rows is None else [(slice(None), table.read(rows, *needed))]
        for block, stored in pieces:
            if corrects_sn:
                inflated = has_inflated_sn(stored["detectid"], stored["amp"], stored["fibnum"])
                stored["sn"][inflated] /= HDR3_SN_FACTOR
            for name, column in columns.items():
                column[block] = stored[name]
        return columns

    def numbers(self, names: Iterable[str], rows: Array) -> dict[str, Array]:
        """`read`, of those of the columns that the file has."""
        return self.read([name for name in names if name in self.columns], rows)

    def _finder(self, column: str) -> RowFinder:
        self.require_columns([column])
        return RowFinder(self, self.where, self.detections, column)

    @functools.cached_property
    def _by_id(self) -> RowFinder:
        return self._finder("detectid")

    def rows_of(self, detectid: Array) -> Array:
        """The first row that holds each id, or -1."""
        return self._by_id.first(detectid)

    def select(self, detectid: Array | None, shotid: Array | None, where: str | None) -> Array | None:
        """The rising rows that meet all that is given; None, for every row, if nothing is."""
        rows = None
        if detectid is not None:
            rows = np.sort(self._by_id.find(np.unique(detectid))[1])
        if shotid is not None:
            in_shots = np.sort(self._finder("shotid").find(np.unique(shotid))[1])
            rows = in_shots if rows is None else np.intersect1d(rows, in_shots)
        return rows if where is None else self._meeting(Condition(where, self.columns), rows)

    def _meeting(self, condition: Condition, rows: Array | None) -> Array:
        """Those of the rows, or of all, whose stored values meet a condition."""
        spelling = {name.lower(): name for name in self.columns}
        names = {spelling[name.lower()] for name in condition.names}

        def passing(columns: dict[str, Array]) -> Array:
            return np.flatnonzero(condition(lambda name: columns[spelling[name.lower()]]))

        if rows is not None:
            return rows[passing(self.detections.read(rows, *names))]
        pieces = [block.start + passing(columns) for block, columns in self.detections.scan(*names)]
        return np.concatenate([np.empty(0, np.int64), *pieces])

    @functools.cached_property
    def fiber_table(self) -> Ranges:
        return self.table("/Fibers", ["detectid", *FIBER_COLUMNS])

    @functools.cached_property
    def fiber_finder(self) -> RowFinder:
        """Finds a detection's rows in ``/Fibers`` by its id."""
        return RowFinder(self, "/Fibers", self.fiber_table, "detectid")

    def fibers(self, detectid: Array) -> tuple[Array, dict[str, Array]]:
        """How many fibres each id has; and the `FIBER_COLUMNS` of their rows of ``/Fibers``, id after id."""
        distinct, back = np.unique(detectid, return_inverse=True)
        which, rows = self.fiber_finder.find(distinct)
        counts = np.bincount(which, minlength=len(distinct))
        rows = rows[expand((np.cumsum(counts) - counts)[back], counts[back])]
        return counts[back], self.fiber_table.read(rows, *FIBER_COLUMNS)


class DetectionIndex(DetectionFile):
    """hetdex_api's index of all releases. It lists detections, and has no fibres."""

    where = "/DetectIndex"


def require_some(
    is_there: Array, detectid: Array, place: object, refusal: type[InputError] = InputError
) -> None:
    """Refuse a list of ids of which none was found: that is the wrong place to look, not a gap in it."""
    if len(detectid) and not is_there.any():
        if is_continuum_id(detectid).all():
            raise InputError(f"These ids are {NOT_LINES}: {first_few(detectid)}.")
        raise refusal(f"None of the {len(detectid):,} ids (the first is {detectid[0]}) is in {place}.")
