"""The one table of rows that every command works on.

An input is resolved once: each of its ids is found in the stored cutouts and the detection files, and those
are held against the input. The result is frozen, and asking it for something neither opens a file nor fails.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.provenance import common_settings, require_same_sky
from hetdex_cnn.cutouts.agreement import COMPARED, require_agreement, shown_to_be_the_same
from hetdex_cnn.cutouts.stored import StoredCutouts
from hetdex_cnn.survey.catalog import Catalog, is_known, unknown_column
from hetdex_cnn.survey.constants import is_continuum_id
from hetdex_cnn.survey.detections import DetectionFile, require_some


class Place(Protocol):
    """Anything that has a row for some ids, and numbers in those rows."""

    @property
    def name(self) -> str: ...

    @property
    def simulated(self) -> bool: ...

    @property
    def simulation(self) -> str | None: ...

    def rows_of(self, detectid: Array) -> Array:
        """The first row that holds each id, or -1."""

    def numbers(self, names: Iterable[str], rows: Array) -> dict[str, Array]:
        """Those of the columns that it has, in some of its rows."""


@dataclass(frozen=True, eq=False)
class Sources:
    """Where a table of rows came from, and where its pixels lie."""

    #: The input itself, whose values come first.
    listing: Place
    #: The pixels lie here if it is given, and else in the shot files.
    stored: StoredCutouts | None
    #: The survey's folder and that of the shot files, as far as the user named them.
    root: PathLike | None
    shots: PathLike | None
    #: Keeps the files open.
    stack: ExitStack
    #: The detection files that were searched; or, if there were none to be found, why not.
    files: Sequence[DetectionFile] = ()
    why_no_files: str = "No detection file was looked for."

    @property
    def catalog(self) -> Catalog | None:
        """The user's table, if the input is a catalog or a list of ids."""
        return self.listing if isinstance(self.listing, Catalog) else None


@dataclass(frozen=True, eq=False)
class Targets:
    """The selected detections, in order. Index it as an array to get some of them."""

    detectid: Array
    sources: Sources
    #: For each, its row in the input, in the stored cutouts and in its detection file; -1 where it has none.
    row: Array
    stored_row: Array
    file_row: Array
    #: Which of ``sources.files`` that is, or -1.
    file: Array
    #: ``shotid``, ``sn`` and those that were asked for. NaN, or a ``shotid`` of 0, where nothing gives a
    #: value.
    columns: Mapping[str, Array]

    def __len__(self) -> int:
        return len(self.detectid)

    def __getitem__(self, which: Any) -> Targets:
        rows = (self.row[which], self.stored_row[which], self.file_row[which], self.file[which])
        columns = {name: values[which] for name, values in self.columns.items()}
        return Targets(self.detectid[which], self.sources, *rows, columns)

    @property
    def sn(self) -> Array:
        return self.columns["sn"]

    @property
    def shotid(self) -> Array:
        return self.columns["shotid"]

    @property
    def by_file(self) -> list[tuple[DetectionFile, Array]]:
        """Each detection file that holds some of the targets, with their positions among the targets."""
        homes = ((file, np.flatnonzero(self.file == k)) for k, file in enumerate(self.sources.files))
        return [(file, positions) for file, positions in homes if len(positions)]

    @property
    def has_pixels(self) -> Array:
        """Which targets are in the stored cutouts or, without those, in a detection file."""
        return (self.file if self.sources.stored is None else self.stored_row) >= 0

    @property
    def not_lines(self) -> Array:
        """Which targets have no pixels because they are continuum sources."""
        return is_continuum_id(self.detectid) & ~self.has_pixels

    @property
    def origin(self) -> dict[str, Any]:
        """Whether the pixels are ``simulated``, and that ``simulation``'s settings, for provenance."""
        sources = self.sources
        holders: Sequence[Place] = [file for file, _ in self.by_file] or sources.files or [sources.listing]
        holders = holders if sources.stored is None else [sources.stored]
        simulated = all(place.simulated for place in holders)
        settings = common_settings(place.simulation for place in holders) or sources.listing.simulation
        return {"simulated": simulated, "simulation": settings if simulated else None}

    @property
    def simulated(self) -> bool:
        return self.origin["simulated"]


def require_in_files(targets: Targets) -> None:
    """Refuse targets of which no detection file holds any."""
    if not targets.sources.files:
        raise InputError(targets.sources.why_no_files)
    require_some(
        targets.file >= 0, targets.detectid, first_few([file.path for file in targets.sources.files])
    )


def resolve(detectid: Array, row: Array, sources: Sources, columns: Iterable[str] = ()) -> Targets:
    """Targets at some rows of the input, found in the stored cutouts too.

    An id with the row -1 is nowhere.
    """
    nowhere = np.broadcast_to(np.int8(-1), len(row))
    stored_row, file_row, file = nowhere, nowhere, nowhere
    if isinstance(sources.listing, DetectionFile):
        file_row, file = row, -(row < 0).astype(np.int8)
        sources = dataclasses.replace(sources, files=[sources.listing])
    targets = Targets(detectid, sources, row, stored_row, file_row, file, {})
    if sources.stored is not None:
        stored_row = row if sources.stored is sources.listing else _find(targets, sources.stored, row >= 0)
        targets = dataclasses.replace(targets, stored_row=stored_row)
    return described(targets, ["shotid", "sn", *columns])


def in_files(targets: Targets, find_files: Callable[[], list[Any]]) -> Targets:
    """The same targets, found in the survey's detection files, which fill the gaps in their columns.

    ``find_files`` gives paths or open files. They are opened in turn, until every id is found.
    """
    sources = targets.sources
    files: list[DetectionFile] = []
    try:
        candidates = find_files()
    except InputError as error:
        return dataclasses.replace(targets, sources=dataclasses.replace(sources, why_no_files=str(error)))
    file_row, number = np.full(len(targets), -1), np.full(len(targets), -1, np.int8)
    for candidate in candidates:
        file = sources.stack.enter_context(DetectionFile(candidate))
        # The simulator's ids are the survey's too, so neither describes the other's cutouts.
        if sources.stored is not None and sources.stored.simulated != file.simulated:
            why = f"Of {sources.stored.name} and {file.name}, only one is marked as simulated."
            sources = dataclasses.replace(sources, why_no_files=why)
            continue
        rows = _find(targets, file, (targets.row >= 0) & (number < 0))
        file_row[rows >= 0], number[rows >= 0] = rows[rows >= 0], len(files)
        files.append(file)
        if np.all((number >= 0) | (targets.row < 0)):
            break
    sources = dataclasses.replace(sources, files=files)
    found = dataclasses.replace(targets, sources=sources, file_row=file_row, file=number)
    columns = {name: values.copy() for name, values in targets.columns.items()}
    return dataclasses.replace(found, columns=_filled(columns, _in_detection_files(found)))


def described(targets: Targets, names: Iterable[str]) -> Targets:
    """The same targets with further columns: the input's value, else the stored cutouts', else the file's."""
    sources = targets.sources
    places: list[tuple[Place, Array]] = [(sources.listing, targets.row)]
    if sources.stored is not None:
        places.append((sources.stored, targets.stored_row))
    places += _in_detection_files(targets)
    columns = {name: unknown_column(name, len(targets)) for name in names if name not in targets.columns}
    places = [one for k, one in enumerate(places) if k == 0 or one[0] is not sources.listing]
    return dataclasses.replace(targets, columns={**targets.columns, **_filled(columns, places)})


def overlaid(targets: Targets, tables: Sequence[Place]) -> Targets:
    """The same targets, with the values of some other tables in their columns, where those have one."""
    columns = {name: unknown_column(name, len(targets)) for name in targets.columns}
    _filled(columns, [(table, table.rows_of(targets.detectid)) for table in tables])
    merged = {
        name: np.where(is_known(values), values, targets.columns[name]) for name, values in columns.items()
    }
    return dataclasses.replace(targets, columns=merged)


def _in_detection_files(targets: Targets) -> Iterator[tuple[Place, Array]]:
    for number, file in enumerate(targets.sources.files):
        yield file, np.where(targets.file == number, targets.file_row, -1)


def _filled(columns: dict[str, Array], places: Iterable[tuple[Place, Array]]) -> dict[str, Array]:
    """``columns``, with their gaps filled from each place in turn.

    A place comes with each target's row in it.
    """
    for place, rows in places:
        there = rows >= 0
        lacking = [name for name, values in columns.items() if np.any(there & ~is_known(values))]
        for name, values in _numbers(place, lacking, rows).items() if lacking else ():
            np.copyto(columns[name], values, where=~is_known(columns[name]))
    return columns


def _numbers(place: Place, names: Iterable[str], rows: Array) -> dict[str, Array]:
    """Those of the columns that a place has, with no value for the row -1."""
    there: Any = slice(None) if np.all(rows >= 0) else rows >= 0
    columns = {}
    for name, values in place.numbers(names, rows[there]).items():
        columns[name] = unknown_column(name, len(rows))
        columns[name][there] = values
    return columns


def _find(targets: Targets, place: Place, wanted: Array) -> Array:
    """The rows in a place of the ``wanted`` targets, and else -1. It must agree on what those ids are."""
    rows = np.full(len(targets), -1)
    rows[wanted] = place.rows_of(targets.detectid[wanted])
    there, listing, stored = rows >= 0, targets.sources.listing, targets.sources.stored
    if not there.any():
        return rows
    reference, ours = listing, _numbers(listing, COMPARED, targets.row[there])
    if not ours and stored is not None and place is not stored:  # the input is a bare list of ids
        reference, ours = stored, _numbers(stored, COMPARED, targets.stored_row[there])
    if ours:
        theirs = _numbers(place, list(ours), rows[there])
        catalog = targets.sources.catalog
        # A catalog can lose the simulator's mark in a spreadsheet, so its values may stand in for the mark.
        if place is stored and not (catalog is not None and shown_to_be_the_same(ours, theirs)):
            require_same_sky(f"The cutouts in {place.name}", place.simulated, listing.name, listing.simulated)
        # Stored cutouts have the positions of the catalog that they were cut for, which may be the sources'.
        is_exact = catalog is not None and catalog.has_own_positions and place is not stored
        names = (reference.name, place.name)
        require_agreement(targets.detectid[there], ours, theirs, names=names, own_positions=is_exact)
    return rows


def require_fit_to_file(catalog: Catalog, file: DetectionFile) -> None:
    """Refuse a table whose shots, positions or wavelengths are not those of its ids in a detection file."""
    if catalog.numbers(["shotid", "ra", "wave"], np.arange(0)):
        row, nowhere = np.arange(len(catalog)), np.full(len(catalog), -1)
        sources = Sources(catalog, None, None, None, ExitStack())
        _find(Targets(catalog.detectid, sources, row, nowhere, nowhere, nowhere, {}), file, row >= 0)
