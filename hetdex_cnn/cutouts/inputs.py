"""From anything that users pass as an input, and their choice of rows, to `Targets`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from hetdex_cnn.core import plugins
from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Shots
from hetdex_cnn.core.arrays import first_few, match, take
from hetdex_cnn.core.errors import HetdexCnnError, InputError
from hetdex_cnn.core.files import is_path, require_file, user_path
from hetdex_cnn.core.notes import warn
from hetdex_cnn.cutouts.agreement import COMPARED
from hetdex_cnn.cutouts.stored import StoredCutouts
from hetdex_cnn.cutouts.stored_hdf5 import is_hdf5_input
from hetdex_cnn.cutouts.targets import Sources, Targets, in_files, require_in_files, resolve
from hetdex_cnn.hdf5.files import is_simulated
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.survey.catalog import Catalog, is_known, open_catalog, read_catalog
from hetdex_cnn.survey.detections import DetectionFile, DetectionIndex, require_some
from hetdex_cnn.survey.paths import parse_shotid, release_files, root_above
from hetdex_cnn.tableio.cells import MISSING
from hetdex_cnn.tableio.read import read_table


def _read_typed_id(source: Any) -> Any:
    """A detectid that was typed where a file's name goes, as a list of one id. All else stays as it is."""
    is_id = isinstance(source, str) and re.fullmatch(r"\d{10}|\d{14}", source)
    return [int(source)] if is_id and not os.path.exists(source) else source


class Rows(TypedDict, total=False):
    """The keywords with which every call chooses rows, besides ``detectid``. `Selection` describes them."""

    shotid: Shots | None
    where: str | None
    root: PathLike | None
    shots: PathLike | None
    cutouts: Input
    selection: Selection | None


@dataclass(frozen=True)
class Selection:
    """Which rows of an input to take, and where their pixels are. Every field is optional.

    Each field is also a keyword of the calls that select rows. They take a whole one as ``selection``.

    Attributes
    ----------
    detectid
        Ids, or a table or file of them. Results follow their order.
    shotid
        One shot or several, as ``20190208035`` or ``"20190208v035"``.
    where
        A condition in PyTables' syntax, such as ``"(sn >= 4.8) & (chi2 < 2.5)"``.
    root
        The survey's folder, in which ids are looked up.
    shots
        The folder of the shot files.
    cutouts
        Stored cutouts to use in place of the shot files.
    """

    detectid: Ids = None
    shotid: Shots | None = None
    where: str | None = None
    root: PathLike | None = None
    shots: PathLike | None = None
    cutouts: Input = None

    @classmethod
    def of(cls, detectid: Ids, rows: Rows) -> Selection:
        """A call's ``selection``, with those of its other keywords that were given laid over it."""
        given: dict[str, Any] = {
            name: value for name, value in {"detectid": detectid, **rows}.items() if value is not None
        }
        if unknown := rows.keys() - Rows.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        selection = given.pop("selection", cls())
        if not isinstance(selection, cls):
            raise InputError(f"`selection=` takes a Selection, not {type(selection).__name__}.")
        return dataclasses.replace(selection, **given)

    @property
    def chooses_rows(self) -> bool:
        """Whether it may leave some of an input's rows out."""
        return any(value is not None for value in (self.detectid, self.shotid, self.where))

    def ids(self) -> Array | None:
        """The ids in ``detectid``, or None if it is not given."""
        return None if self.detectid is None else open_catalog(_read_typed_id(self.detectid)).ids()

    def shotids(self) -> Array | None:
        """The shots in ``shotid`` as numbers, or None if it is not given."""
        if self.shotid is None:
            return None
        shots: Any = [self.shotid] if np.isscalar(self.shotid) else self.shotid
        return np.array([parse_shotid(shot) for shot in shots], np.int64)


def _ask(name: str, source: Input) -> StoredCutouts | None:
    """What one registered function makes of an input. A plugin that is broken costs only a warning."""
    entry, opener = plugins.registered(plugins.SOURCES)[name], plugins.load(plugins.SOURCES, name)
    try:
        opened = opener(source) if opener else None
        if opened is not None and not isinstance(opened, StoredCutouts):
            raise TypeError(f"it returned {type(opened).__name__}, not a StoredCutouts")
    except Exception as error:
        if plugins.is_built_in(entry) or isinstance(error, HetdexCnnError):
            raise
        plugins.warn_broken(entry, error)
        return None
    return opened


def stored_cutouts(source: Input) -> StoredCutouts | None:
    """The cutouts that an input holds, in any registered format; None if it holds none.

    Plugins come first.
    """
    if isinstance(source, StoredCutouts):
        return source
    if is_path(source) and os.fspath(source).startswith("~"):
        source = str(user_path(source))
    asked = (_ask(name, source) for name in plugins.registered(plugins.SOURCES))
    return next((opened for opened in asked if opened is not None), None)


def open_stored(cutouts: Input, stack: ExitStack) -> StoredCutouts:
    """The stored cutouts that a selection names, opened."""
    stored = stored_cutouts(cutouts)
    if stored is None:
        if is_path(cutouts) and not user_path(cutouts).is_dir():
            require_file(cutouts)
        raise InputError(
            f"`cutouts=` {cutouts} holds no stored cutouts (/FiberImages, /Fiber2DCutouts or arrays)."
        )
    stored.open(stack)
    return stored


@dataclass(frozen=True)
class _SurveyFile:
    """A detection file, or hetdex_api's index of all releases."""

    source: Any
    is_index: bool


@dataclass(frozen=True)
class _DetectionFiles:
    """Several detection files, which are taken as one."""

    paths: Sequence[PathLike]

    @classmethod
    def of(cls, paths: Sequence[PathLike]) -> _DetectionFiles:
        for path in paths:
            opened = open_input(path)
            if not isinstance(opened, _SurveyFile) or opened.is_index:
                raise InputError(f"Several inputs must all be plain detection files. Give {path} alone.")
        return cls(paths)


def _names_a_file(source: object) -> bool:
    """Whether it is a path, and not an id as text."""
    return is_path(source) and not re.fullmatch(r"[\d.eE+\s-]*", str(source))


def open_input(source: Input) -> Any:
    """What an input is: `StoredCutouts`, a file of the survey, hetdex_api's ``Detections``, or a `Catalog`.

    `select` takes the result too. A catalog says whether it lists detections or positions.
    """
    if isinstance(source, Catalog | _SurveyFile | _DetectionFiles) or hasattr(source, "hdfile"):
        return source
    if isinstance(source, list | tuple) and source and all(map(_names_a_file, source)):
        return open_input(source[0]) if len(source) == 1 else _DetectionFiles.of(source)
    source = _read_typed_id(source)
    if (stored := stored_cutouts(source)) is not None:
        return stored
    if is_hdf5_input(source):
        with RangeFile(source) as file:
            # Any of these makes it a survey file, which is then told what it lacks.
            nodes = ("Detections", "Fibers", "Spectra", "Data", DetectionIndex.where)
            if hasattr(source, "get_node") or any(name in file for name in nodes):
                return _SurveyFile(source, DetectionIndex.where in file)
    if is_path(source) and user_path(source).is_dir():
        raise InputError(
            f"{source} is a folder with no stored cutouts in it. Name a detection file or a catalog."
        )
    return read_catalog(source, (), or_positions=True)


@contextmanager
def select(
    source: Input, selection: Selection, columns: Iterable[str] = (), *, spectra: bool = False
) -> Iterator[Targets]:
    """The selected detections of an input, with some ``columns``. Their files are open until the block ends.

    An id in ``selection.detectid`` that the input lacks keeps its place, and has nothing else. Beside stored
    cutouts, the detection files are opened only for a column that is lacking, or for their ``spectra``.
    """
    opened, listed = open_input(source), selection.ids()
    with ExitStack() as stack:
        stored = None if selection.cutouts is None else open_stored(selection.cutouts, stack)
        if isinstance(opened, _SurveyFile) and not opened.is_index:
            file = stack.enter_context(DetectionFile(opened.source))
            sources = Sources(file, stored, selection.root, selection.shots, stack)
            targets = _of_detection_file(file, sources, selection, listed, columns)
        elif isinstance(opened, _DetectionFiles):
            files = [stack.enter_context(DetectionFile(path)) for path in opened.paths]
            targets = _of_detection_files(files, stored, selection, listed, columns, stack)
        else:
            targets = _of_table(opened, stored, selection, listed, columns, spectra, stack)
        if len(targets) == 0:
            warn("no row is in the selection")
        yield targets


def targets_at(
    file: DetectionFile, rows: Array | None, sources: Sources, columns: Iterable[str] = ()
) -> Targets:
    """Some rows of a detection file, or all."""
    detectid = file.read(["detectid"], rows)["detectid"].astype(np.int64, copy=False)
    return resolve(detectid, np.arange(len(file)) if rows is None else rows, sources, columns)


def _of_detection_file(
    file: DetectionFile, sources: Sources, selection: Selection, listed: Array | None, columns: Iterable[str]
) -> Targets:
    if listed is None:
        return targets_at(file, file.select(None, selection.shotids(), selection.where), sources, columns)
    detectid = _passing(file, selection, listed)
    rows = file.rows_of(detectid)
    require_some(rows >= 0, detectid, file.path)
    return resolve(detectid, rows, sources, columns)


def _of_detection_files(
    files: Sequence[DetectionFile],
    stored: StoredCutouts | None,
    selection: Selection,
    listed: Array | None,
    columns: Iterable[str],
    stack: ExitStack,
) -> Targets:
    """The selected rows of each file in turn; or in the order of ``listed``, as for one file."""
    parts, columns = [], list(columns)
    for file in files:
        if file.simulated != files[0].simulated:
            raise InputError(f"Of {files[0].name} and {file.name}, only one is marked as simulated.")
        rows = file.select(listed, selection.shotids(), selection.where)
        parts.append(
            targets_at(file, rows, Sources(file, stored, selection.root, selection.shots, stack), columns)
        )
    names = first_few([file.name for file in files])
    distinct, counts = np.unique(np.concatenate([np.unique(p.detectid) for p in parts]), return_counts=True)
    if np.any(counts > 1):
        raise InputError(
            f"{np.count_nonzero(counts > 1):,} ids, such as {distinct[counts > 1][0]}, are in more than one "
            f"of {names}. Ids are final only once the files are merged: until then, take one file at a time."
        )
    detectid = np.concatenate([part.detectid for part in parts])
    at = np.arange(len(detectid)) if listed is None else match(listed, detectid)
    if listed is not None:
        detectid = listed
        if selection.shotid is not None or selection.where is not None:
            detectid, at = listed[at >= 0], at[at >= 0]
        require_some(at >= 0, detectid, names)

    def joined(arrays: Iterable[Array], absent: float = -1) -> Array:
        return take(np.concatenate(list(arrays)), at, absent)

    table = read_table({"detectid": detectid})
    table.origin, table.meta["simulated"] = names, files[0].simulated
    return Targets(
        detectid,
        Sources(read_catalog(table, ()), stored, selection.root, selection.shots, stack, files),
        row=np.where(at >= 0, np.arange(len(at)), -1),
        stored_row=joined(part.stored_row for part in parts),
        file_row=joined(part.file_row for part in parts),
        file=joined(np.full(len(part), number, np.int32) for number, part in enumerate(parts)),
        columns={
            name: joined((part.columns[name] for part in parts), 0 if name == "shotid" else np.nan)
            for name in parts[0].columns
        },
    )


def targets_of_catalog(catalog: Catalog, rows: Array | None, sources: Sources) -> Targets:
    """Some rows of a catalog, or all, found where their pixels are."""
    rows = np.arange(len(catalog)) if rows is None else rows
    targets = resolve(catalog.detectid[rows], rows, sources)
    if sources.stored is not None and not _has_gaps(targets):
        return targets
    return in_files(targets, lambda: release_files(sources.root))


def _has_gaps(targets: Targets) -> bool:
    """Whether a row that has pixels lacks a value in one of the columns."""
    return any(np.any(targets.has_pixels & ~is_known(values)) for values in targets.columns.values())


def _passing(file: DetectionFile, selection: Selection, listed: Array | None) -> Array:
    """The ids that meet a selection, in the order of ``listed`` if that is given.

    A listed id that the file lacks is dropped only if the selection also has shots or a condition.
    """
    if listed is not None and selection.shotid is None and selection.where is None:
        return listed
    passing = file.read(["detectid"], file.select(listed, selection.shotids(), selection.where))["detectid"]
    return passing if listed is None else listed[match(listed, passing) >= 0]


def _of_table(
    opened: Any,
    stored: StoredCutouts | None,
    selection: Selection,
    listed: Array | None,
    columns: Iterable[str],
    spectra: bool,
    stack: ExitStack,
) -> Targets:
    """The targets of a catalog or of stored cutouts, whose ids may span releases."""
    listing: Catalog | StoredCutouts = opened
    near, home = None, None
    if isinstance(opened, StoredCutouts):
        if stored is not None:
            raise InputError(f"{opened.name} holds cutouts itself, so `cutouts=` has no use with it.")
        stored = opened
        stored.open(stack)
    elif isinstance(opened, _SurveyFile):
        listing, near = _from_index(opened.source, selection, listed)
        listed, selection = None, dataclasses.replace(selection, shotid=None, where=None)
    elif not isinstance(opened, Catalog):
        listing, near = _from_hetdex_api(opened, selection, listed), Path(opened.hdfile.filename)
        home = opened.hdfile if opened.hdfile.isopen and DetectionFile.where in opened.hdfile else None
    elif opened.is_positions:
        raise InputError(
            f"{opened.name} lists positions, and has no column detectid. Only `hetdex-cnn score` takes "
            f"those, and gives the ids of the catalog's lines there."
        )

    detectid = listing.detectid if listed is None else listed
    rows = np.arange(len(detectid)) if listed is None else listing.rows_of(listed)
    require_some(rows >= 0, detectid, listing.name)
    if selection.where is not None:
        detectid, rows = detectid[rows >= 0], rows[rows >= 0]
        passes = listing.meets(selection.where, rows)
        detectid, rows = detectid[passes], rows[passes]
    targets = resolve(
        detectid, rows, Sources(listing, stored, selection.root, selection.shots, stack), columns
    )

    # The ids of stored cutouts may be mere row numbers, so only a survey that the user names describes them.
    may_look = listing is not stored or selection.root is not None
    if may_look and (stored is None or spectra or _has_gaps(targets)):
        targets = in_files(targets, lambda: _detection_files(selection.root, near, home))
    return targets if selection.shotid is None else _in_shots(targets, selection.shotids())


def _detection_files(root: PathLike | None, near: Path | None, home: Any) -> list[Any]:
    """``home``, if there is one, and the survey's files.

    Without a ``root``, those above ``near`` come first.
    """
    first = [] if home is None else [home]
    if near is not None and root is None:
        with contextlib.suppress(InputError):
            return first + release_files(root_above(near))
    return first if first and root is None else first + release_files(root)


def _in_shots(targets: Targets, shotid: Any) -> Targets:
    if len(targets) and not targets.shotid.any():
        if targets.sources.stored is None:
            require_in_files(targets)
        raise InputError(f"{targets.sources.listing.name} records no shots. Give the detection file instead.")
    return targets[np.isin(targets.shotid, shotid)]


def _from_index(source: Any, selection: Selection, listed: Array | None) -> tuple[Catalog, Path]:
    """The chosen ids of hetdex_api's index, and its path.

    What it says of them is held against their files.
    """
    with DetectionIndex(source) as index:
        ids = _passing(index, selection, listed)
        rows = index.rows_of(ids) if selection.chooses_rows else np.arange(len(index))
        claims = index.numbers([name for name in COMPARED if name != "sn"], rows[rows >= 0])
        at = np.where(rows >= 0, np.cumsum(rows >= 0) - 1, -1)
        table = read_table({"detectid": ids, **{name: take(v, at, MISSING) for name, v in claims.items()}})
        table.origin, table.meta["simulated"] = index.name, index.simulated
    return read_catalog(table, ()), index.path


def _from_hetdex_api(detections: Any, selection: Selection, listed: Array | None) -> Catalog:
    """The current selection of hetdex_api's ``Detections``, with the columns that it has loaded."""
    ids, handle = getattr(detections, "detectid", None), detections.hdfile
    if ids is None and listed is None:
        raise InputError(
            "This Detections has no rows loaded. Pass `detectid=`, or make it with loadtable=True."
        )
    if not handle.isopen and selection.root is None:
        raise InputError(f"This Detections has been closed. Open it again, or score {handle.filename}.")
    loaded = {
        name: np.atleast_1d(values)
        for name, values in vars(detections).items()
        if isinstance(values, np.ndarray | np.generic)
        and ids is not None
        and np.size(values) == np.size(ids)
        and np.ndim(values) < 2
    }
    table = read_table({**loaded, "detectid": listed if ids is None else np.atleast_1d(ids)})
    table.meta["simulated"] = handle.isopen and is_simulated(handle)
    return read_catalog(table, ())
