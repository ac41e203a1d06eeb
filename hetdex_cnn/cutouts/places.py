"""The places in which detections are looked up: a catalog, stored cutouts, and detection files."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.arrays import match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.status import UPSTREAM_SCORE
from hetdex_cnn.survey.catalog import FIELDS, Field
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.paths import parse_shotid
from hetdex_cnn.tableio.read import UserTable

if TYPE_CHECKING:
    from hetdex_cnn.cutouts.stored import StoredCutouts

log = logging.getLogger(__name__)

#: Positions need double precision. So do upstream's scores, in which exactly 1 means unscored.
_DOUBLE = ("ra", "dec", "p_cnn", UPSTREAM_SCORE)
#: A catalog in which one of these cannot be read is refused. Any other column is then left out.
_ESSENTIAL = ("sn", "wave")
_SEEING = Field("Seeing FWHM", aliases=("seeing", "fwhm_virus", "fwhm"))


def unknown_column(name: str, n: int) -> Array:
    """A column in the type that `Targets` gives it, with no values: 0 for ``shotid``, and else NaN."""
    if name == "shotid":
        return np.zeros(n, np.int64)
    return np.full(n, np.nan, np.float64 if name in _DOUBLE else np.float32)


def is_known(values: Array) -> Array:
    """The mask of the rows of an `unknown_column` that have been given a value."""
    return values > 0 if values.dtype.kind == "i" else ~np.isnan(values)


class Place(Protocol):
    """Anything that has a row for some ids, and numbers in those rows."""

    name: str

    @property
    def simulated(self) -> bool: ...

    def rows_of(self, detectid: Array) -> Array:
        """The first row that holds each id, or -1."""

    def numbers(self, names: Iterable[str], rows: Array) -> dict[str, Array]:
        """Those of the columns that it has, in some of its rows."""


class CatalogRows:
    """A user's table as a `Place`, with its columns under our names and in our units."""

    def __init__(self, table: UserTable) -> None:
        self.table = table
        self.name = table.origin
        self.simulated = bool(table.meta.get("simulated"))
        self.detectid = table.ids()
        #: A plain RA may be the source's, as in the public catalog.
        self.has_own_positions = table.find("ra_det") is not None
        self._column = functools.cache(self._read_column)

    def rows_of(self, detectid: Array) -> Array:
        return match(detectid, self.detectid)

    def numbers(self, names: Iterable[str], rows: Array) -> dict[str, Array]:
        return {name: column[rows] for name in names if (column := self._column(name)) is not None}

    def _read_column(self, name: str) -> Array | None:
        if name == "shotid":
            return self._shots() if self.table.find(name) else None
        described = {**FIELDS, "seeing": _SEEING}.get(name, Field(""))
        dtype = unknown_column(name, 0).dtype.type
        try:
            return self.table.optional(*described.aliases or [name], dtype=dtype, unit=described.unit)
        except InputError as error:
            if name in ("ra", "dec"):
                return self.table.positions()[name == "dec"]  # which may be sexagesimal
            if name in _ESSENTIAL:
                raise
            log.warning("the catalog's %s is not used. %s", name, error)
            return None

    def _shots(self) -> Array:
        """Each row's shot, written as 20190208035 or as 20190208v035; 0 where it is blank."""
        try:
            return self.table.ids("shotid", required=False).clip(0)
        except InputError:
            names, which = np.unique(self.table.strings("shotid"), return_inverse=True)
            if not any("v" in name for name in names):
                raise
            return np.array([parse_shotid(name) if name else 0 for name in names.tolist()], np.int64)[which]


@dataclass(eq=False)
class Places:
    """Everywhere that a selection's rows may be described, and where their pixels lie."""

    #: Keeps the files open.
    stack: ExitStack
    #: The input itself, whose values come first.
    listing: Place
    #: Gives the detection files, as paths or as open files. It is called only if one is needed.
    find_files: Callable[[], list[Any]]
    #: The pixels lie here if it is given, and else in the shot files.
    stored: StoredCutouts | None = None
    #: The folder of the shot files, if the user named one.
    shots: PathLike | None = None
    #: The user's table, if the input is a catalog or a list of ids.
    catalog: UserTable | None = None
    #: Whether the detection files are meant to be the whole survey, so that a missing one is reported.
    spans_releases: bool = False
    #: Whether the detection files may fill in the columns that the input lacks.
    files_give_columns: bool = True
    #: Whether the input's positions are surely those of the detections, and not of their sources.
    own_positions: bool = False
    open_files: list[DetectionFile] = field(default_factory=list)

    @functools.cached_property
    def _sources(self) -> list[Any]:
        """The detection files that are not open yet."""
        return self.find_files()

    def has_files(self) -> bool:
        """Whether there is any detection file to be found."""
        try:
            return bool(self.open_files or self._sources)
        except InputError:
            return False

    def files(self) -> Iterator[DetectionFile]:
        """The detection files in turn. Each is opened when it is first reached."""
        yield from self.open_files
        while self._sources:
            self.open_files.append(self.stack.enter_context(DetectionFile(self._sources[0])))
            del self._sources[0]
            yield self.open_files[-1]
