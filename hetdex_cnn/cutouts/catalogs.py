"""Inputs that list detections: a detection file, a catalog, ids, or hetdex_api's ``Detections``."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.shot_pixels import ShotPixels
from hetdex_cnn.cutouts.source import Source, Targets
from hetdex_cnn.cutouts.stored import StoredCutouts
from hetdex_cnn.cutouts.stored_hdf5 import is_hdf5_input
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.survey.detections import DetectionFile, Located, locate, open_files, require_some
from hetdex_cnn.survey.paths import release_files
from hetdex_cnn.tableio.read import UserTable, read_table
from hetdex_cnn.util.arrays import first_few, match, take


@dataclass
class Listing:
    """Selected detections whose pixels have not been looked for."""

    detectid: Array
    sn: Array
    shotid: Array
    #: The detection files, as paths or open files.
    files: Callable[[], list]
    located: Located | None = None
    #: Whether ``files`` is meant to be the whole survey.
    spans_releases: bool = False

    def look_up(self, stack: ExitStack) -> Located:
        """Find the detections in their files, and take from there what the listing does not say."""
        if self.located is None:
            self.located = locate(self.detectid, open_files(self.files(), stack))
            require_some(
                self.located.file >= 0, self.detectid, first_few([f.path for f in self.located.files])
            )
            known = self.located.read(sn=np.float32(np.nan), shotid=np.int64(0))
            self.sn, self.shotid = np.where(np.isnan(self.sn), known["sn"], self.sn), known["shotid"]
        return self.located

    def with_pixels(self, selection: Selection, stored: StoredCutouts | None, stack: ExitStack) -> Targets:
        if stored is None:
            located = self.look_up(stack)
            rows = np.where(located.file >= 0, np.arange(len(self.detectid)), -1)
            pixels = ShotPixels(located, self.shotid, selection.shots)
            absent = located.absent_releases if self.spans_releases else []
            return Targets(self.detectid, self.sn, self.shotid, located.simulated, pixels, rows, absent)
        stored.open(stack)
        stored.take_weights_from(self.files, stack)
        found = stored.find(self.detectid)
        found.sn = np.where(np.isnan(self.sn), found.sn, self.sn)
        if (clash := (self.shotid > 0) & (found.shotid > 0) & (self.shotid != found.shotid)).any():
            raise InputError(
                f"{stored.name} has {clash.sum():,} of these ids from other shots, such as "
                f"{self.detectid[clash][0]}. Were the ids renumbered by a merge? Make the cutouts anew."
            )
        found.shotid = np.where(self.shotid > 0, self.shotid, found.shotid)
        found.simulated &= self.located is None or self.located.simulated
        return found


class ListSource(Source):
    """An input whose pixels lie elsewhere: in shot files, or in ``selection.cutouts``."""

    @abstractmethod
    def listing(self, selection: Selection, stack: ExitStack) -> Listing:
        """The chosen rows."""

    def select(self, selection: Selection, stack: ExitStack) -> Targets:
        return self.listing(selection, stack).with_pixels(selection, selection.cutouts, stack)


def list_rows(file: DetectionFile, rows: Array | None) -> Listing:
    """Some rows of a detection file, or all."""
    known = file.numbers(rows, detectid=np.int64(0), sn=np.float32(np.nan), shotid=np.int64(0))
    detectid = known["detectid"]
    n = len(detectid)
    located = Located([file], detectid, np.zeros(n, np.int8), np.arange(n) if rows is None else rows)
    return Listing(detectid, known["sn"], known["shotid"], lambda: [file.h5], located)


class DetectionsSource(ListSource):
    """A detection file."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def listing(self, selection: Selection, stack: ExitStack) -> Listing:
        (file,) = open_files([self._source], stack)
        detectid, shotid = selection.ids(), selection.shotids()
        if detectid is None:
            return list_rows(file, file.select(None, shotid, selection.where))
        if shotid is not None or selection.where is not None:
            passing = file.read(["detectid"], file.select(detectid, shotid, selection.where))["detectid"]
            detectid = detectid[match(detectid, passing) >= 0]
        listing = _bare(detectid, lambda: [file.h5])
        listing.look_up(stack)
        return listing


def _bare(detectid: Array, files: Callable[[], list]) -> Listing:
    return Listing(
        detectid, np.full(len(detectid), np.nan, np.float32), np.zeros(len(detectid), np.int64), files
    )


class CatalogSource(ListSource):
    """A table or list of ids, which may span releases. ``home`` is a detection file to try first."""

    def __init__(self, table: UserTable, home: Any = None) -> None:
        self.table, self._home = table, home

    def _files(self, selection: Selection) -> list:
        if self._home is None:
            return release_files(selection.root)
        try:
            return [
                self._home,
                *release_files(selection.root or Path(self._home.filename).absolute().parents[2]),
            ]
        except (InputError, IndexError):
            return [self._home]

    def listing(self, selection: Selection, stack: ExitStack) -> Listing:
        table, wanted, shotid = self.table, selection.ids(), selection.shotids()
        ids = table.ids()
        rows = np.arange(len(ids)) if wanted is None else match(wanted, ids)
        keep = np.ones(len(rows), bool)
        if selection.where is not None:
            keep &= take(table.meets(selection.where), rows, False)
        if shotid is not None and table.find("shotid"):
            keep &= take(np.isin(table.ids("shotid"), shotid), rows, False)
        listing = _bare((ids if wanted is None else wanted)[keep], lambda: self._files(selection))
        if (sn := table.optional("sn")) is not None:
            listing.sn = take(sn, rows[keep])
        if shotid is not None and not table.find("shotid"):
            listing.look_up(stack)
            inside, everything = np.isin(listing.shotid, shotid), listing
            listing = _bare(everything.detectid[inside], everything.files)
            listing.sn = everything.sn[inside]
        listing.spans_releases = True
        return listing


class _Selected(ListSource):
    """hetdex_api's ``Detections``: its current selection, with the columns that it has loaded."""

    def __init__(self, detections: Any) -> None:
        self._detections = detections

    def listing(self, selection: Selection, stack: ExitStack) -> Listing:
        ids = getattr(self._detections, "detectid", None)
        if ids is None and selection.detectid is None:
            raise InputError(
                "This Detections has no rows loaded. Pass detectid=, or make it with loadtable=True."
            )
        ids = np.atleast_1d(np.empty(0, np.int64) if ids is None else ids)
        loaded = {
            name: np.atleast_1d(values)
            for name, values in vars(self._detections).items()
            if isinstance(values, np.ndarray | np.generic) and np.atleast_1d(values).shape == ids.shape
        }
        handle = self._detections.hdfile
        source = CatalogSource(read_table({**loaded, "detectid": ids}), handle if handle.isopen else None)
        if not handle.isopen and selection.root is None:
            raise InputError(f"This Detections has been closed. Open it again, or score {handle.filename}.")
        return source.listing(selection, stack)


def open_detections(source: Any) -> ListSource | None:
    """A detection file, by path or open in PyTables, or hetdex_api's ``Detections``."""
    if hasattr(source, "hdfile"):
        return _Selected(source)
    if not is_hdf5_input(source):
        return None
    with RangeFile(source) as file:
        ours = any(name in file.h5 for name in ("Detections", "Fibers", "Spectra", "Data"))
        return DetectionsSource(source) if ours or hasattr(source, "get_node") else None
