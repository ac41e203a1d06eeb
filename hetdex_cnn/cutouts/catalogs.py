"""Inputs that list detections: a detection file, a catalog, ids, or hetdex_api's ``Detections``."""

from __future__ import annotations

import contextlib
import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import match, take
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.cutouts.agreement import COMPARED
from hetdex_cnn.cutouts.places import CatalogRows, Places
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.source import Source
from hetdex_cnn.cutouts.stored import StoredCutouts
from hetdex_cnn.cutouts.stored_hdf5 import is_hdf5_input
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.hdf5.files import is_simulated
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.survey.catalog import FIELDS
from hetdex_cnn.survey.detections import DetectionFile, DetectionIndex, require_some
from hetdex_cnn.survey.paths import release_files, root_above
from hetdex_cnn.tableio.cells import MISSING
from hetdex_cnn.tableio.read import UserTable, read_table


def _in_one_file(
    file: DetectionFile, selection: Selection, stored: StoredCutouts | None, stack: ExitStack
) -> Places:
    return Places(stack, file, list, stored, selection.shots, open_files=[file])


def targets_at(
    file: DetectionFile,
    rows: Array | None,
    selection: Selection,
    stored: StoredCutouts | None,
    stack: ExitStack,
) -> Targets:
    """Some rows of a detection file, or all. They are read in one pass."""
    columns = file.read([name for name in ("detectid", "shotid", "sn") if name in file.columns], rows)
    detectid = columns.pop("detectid").astype(np.int64, copy=False)
    rows = np.arange(len(file)) if rows is None else rows
    return Targets.at_rows(detectid, _in_one_file(file, selection, stored, stack), rows, **columns)


class DetectionsSource(Source):
    """A detection file."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def select(self, selection: Selection, stored: StoredCutouts | None, stack: ExitStack) -> Targets:
        file = stack.enter_context(DetectionFile(self._source))
        listed = selection.ids()
        if listed is None:
            return targets_at(
                file, file.select(None, selection.shotids(), selection.where), selection, stored, stack
            )
        targets = Targets(_passing(file, selection, listed), _in_one_file(file, selection, stored, stack))
        require_some(targets.rows_in(file) >= 0, targets.detectid, file.path)
        return targets


def _passing(file: DetectionFile, selection: Selection, listed: Array | None) -> Array:
    """The ids that meet a selection, in the order of ``listed`` if that is given.

    A listed id that the file lacks is dropped only if the selection also has shots or a condition.
    """
    if listed is not None and selection.shotid is None and selection.where is None:
        return listed
    passing = file.read(["detectid"], file.select(listed, selection.shotids(), selection.where))["detectid"]
    return passing if listed is None else listed[match(listed, passing) >= 0]


def require_fit_to_file(table: UserTable, file: DetectionFile) -> None:
    """Refuse a table whose shots, positions or wavelengths are not those of its ids in a detection file."""
    if table.find("shotid", *FIELDS["ra"].aliases, *FIELDS["wave"].aliases):
        catalog = CatalogRows(table)
        places = Places(ExitStack(), catalog, list, own_positions=catalog.has_own_positions)
        Targets.at_rows(catalog.detectid, places, np.arange(len(catalog.detectid))).rows_in(file)


class CatalogSource(Source):
    """A table or list of ids, which may span releases.

    ``near`` is a file of the survey, above which its folder is looked for if the selection names none.
    ``home`` is a detection file to try first.
    """

    def __init__(self, table: UserTable, near: Path | None = None, home: Any = None) -> None:
        self.table = table
        self._rows = CatalogRows(table)
        self._near, self._home = near, home

    def _find_files(self, selection: Selection) -> list[Any]:
        if self._near is not None and selection.root is None:
            with contextlib.suppress(InputError):
                return release_files(root_above(self._near))
        if self._home is not None and selection.root is None:
            return []
        return release_files(selection.root)

    def select(self, selection: Selection, stored: StoredCutouts | None, stack: ExitStack) -> Targets:
        catalog, listed = self._rows, selection.ids()
        homes = [] if self._home is None else [self._home]
        places = Places(
            stack,
            catalog,
            lambda: homes + self._find_files(selection),
            stored,
            selection.shots,
            catalog=self.table,
            spans_releases=True,
            own_positions=catalog.has_own_positions,
        )
        if listed is None:
            targets = Targets.at_rows(catalog.detectid, places, np.arange(len(catalog.detectid)))
        else:
            targets = Targets(listed, places)
        if selection.where is not None:
            targets = targets[take(self.table.meets(selection.where), targets.rows_in(catalog), False)]
        if selection.shotid is not None:
            targets = targets.in_shots(selection.shotids())
        return targets


class _IndexSource(Source):
    """hetdex_api's index of all releases. It chooses the ids, which the detection files then describe."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def select(self, selection: Selection, stored: StoredCutouts | None, stack: ExitStack) -> Targets:
        with DetectionIndex(self._source) as index:
            ids = _passing(index, selection, selection.ids())
            rows = index.rows_of(ids) if selection.chooses_rows else np.arange(len(index))
            # What it says of each id is kept, to be held against the detection files. S/N comes from them.
            claims = index.numbers([name for name in COMPARED if name != "sn"], rows[rows >= 0])
            at = np.where(rows >= 0, np.cumsum(rows >= 0) - 1, -1)
            columns = {name: take(values, at, MISSING) for name, values in claims.items()}
            table = read_table({"detectid": ids, **columns})
            table.origin, table.meta["simulated"] = index.name, index.simulated
        everything = dataclasses.replace(selection, detectid=None, shotid=None, where=None)
        return CatalogSource(table, near=index.path).select(everything, stored, stack)


class _HetdexApiSource(Source):
    """hetdex_api's ``Detections``: its current selection, with the columns that it has loaded."""

    def __init__(self, detections: Any) -> None:
        self._detections = detections

    def select(self, selection: Selection, stored: StoredCutouts | None, stack: ExitStack) -> Targets:
        ids, handle = getattr(self._detections, "detectid", None), self._detections.hdfile
        if ids is None and selection.detectid is None:
            raise InputError(
                "This Detections has no rows loaded. Pass `detectid=`, or make it with loadtable=True."
            )
        if not handle.isopen and selection.root is None:
            raise InputError(f"This Detections has been closed. Open it again, or score {handle.filename}.")
        ids = np.atleast_1d(np.empty(0, np.int64) if ids is None else ids)
        loaded = {
            name: np.atleast_1d(values)
            for name, values in vars(self._detections).items()
            if isinstance(values, np.ndarray | np.generic) and np.atleast_1d(values).shape == ids.shape
        }
        table = read_table({**loaded, "detectid": ids})
        home = None
        if handle.isopen:
            table.meta["simulated"] = is_simulated(handle)
            home = handle if DetectionFile.where in handle else None
        return CatalogSource(table, Path(handle.filename), home).select(selection, stored, stack)


def open_detections(source: Any) -> Source | None:
    """A detection file or the index of all releases, by path or open in PyTables; or a ``Detections``."""
    if hasattr(source, "hdfile"):
        return _HetdexApiSource(source)
    if not is_hdf5_input(source):
        return None
    with RangeFile(source) as file:
        if DetectionIndex.where in file:
            return _IndexSource(source)
        # Any of these makes it a survey file, which is then told what it lacks.
        is_survey_file = any(name in file for name in ("Detections", "Fibers", "Spectra", "Data"))
        return DetectionsSource(source) if is_survey_file or hasattr(source, "get_node") else None
