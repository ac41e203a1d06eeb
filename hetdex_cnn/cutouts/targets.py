"""The one table of rows that every command works on."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.provenance import common_settings, require_same_sky, settings_of
from hetdex_cnn.core.status import WHY_NOT_ROUGH
from hetdex_cnn.cutouts.agreement import COMPARED, require_agreement, shown_to_be_the_same
from hetdex_cnn.cutouts.batch import WIDTH, Request
from hetdex_cnn.cutouts.places import Place, Places, is_known, unknown_column
from hetdex_cnn.cutouts.shot_pixels import ShotPixels
from hetdex_cnn.survey.constants import is_continuum_id
from hetdex_cnn.survey.detections import DetectionFile, require_some

if TYPE_CHECKING:
    from hetdex_cnn.cutouts.tasks import Pixels

#: Nearly every run asks for these, so they are kept whenever a place is read.
_ALWAYS_KEPT = ("shotid", "sn")


@dataclass(frozen=True, eq=False)
class Targets:
    """The selected detections, in order. Index it as an array to get some of them.

    All but the ids is looked up when it is first asked for. A place that is joined to the input, by
    ids, must agree with it on what those ids are.
    """

    detectid: Array
    places: Places
    #: What has been looked up so far, by the ``id`` of its place, since a plugin's need not be hashable:
    #: under ``"row"``, each target's row there or -1; and the columns `_ALWAYS_KEPT`.
    _looked_up: dict[tuple[int, str], Array] = field(default_factory=dict, repr=False)

    @classmethod
    def at_rows(cls, detectid: Array, places: Places, rows: Array, **columns: Array) -> Targets:
        """Targets whose rows in the input are known, and perhaps its ``shotid`` and ``sn`` for them."""
        given = {"row": rows, **columns}
        return cls(detectid, places, {(id(places.listing), name): values for name, values in given.items()})

    def __len__(self) -> int:
        return len(self.detectid)

    def __getitem__(self, which: Any) -> Targets:
        looked_up = {key: values[which] for key, values in self._looked_up.items()}
        return Targets(self.detectid[which], self.places, looked_up)

    def rows_in(self, place: Place) -> Array:
        """Each target's row in a place, or -1."""
        key = id(place), "row"
        if key not in self._looked_up:
            self._looked_up[key] = rows = place.rows_of(self.detectid)
            try:
                (self if (rows >= 0).all() else self[rows >= 0])._require_agreement(place)
            except InputError:
                del self._looked_up[key]
                raise
        return self._looked_up[key]

    def _require_agreement(self, place: Place) -> None:
        """Hold a place against the input; or, if that is a bare list of ids, against the stored cutouts."""
        listing, stored = self.places.listing, self.places.stored
        if place is listing or not len(self):
            return
        reference, ours = listing, self._numbers(listing, COMPARED)
        if not ours and stored is not None and place is not stored:
            reference, ours = stored, self._numbers(stored, COMPARED)
        if not ours:
            return
        theirs = self._numbers(place, [name for name in COMPARED if name in ours])
        # A catalog can lose the simulator's mark in a spreadsheet, so its values may stand in for the mark.
        is_vouched_for = listing not in self.places.open_files and shown_to_be_the_same(ours, theirs)
        if place is stored and not is_vouched_for:
            require_same_sky(f"The cutouts in {place.name}", place.simulated, listing.name, listing.simulated)
        # Stored cutouts have the positions of the catalog that they were cut for, which may be the sources'.
        own_positions = self.places.own_positions and place is not stored
        names = (reference.name, place.name)
        require_agreement(self.detectid, ours, theirs, names=names, own_positions=own_positions)

    def _numbers(self, place: Place, names: Sequence[str]) -> dict[str, Array]:
        """Those of the columns that a place has, with no value where it lacks the target."""
        rows = self.rows_in(place)
        columns = {
            name: self._looked_up[key] for name in names if (key := (id(place), name)) in self._looked_up
        }
        unread = [name for name in names if name not in columns]
        if not unread:
            return columns
        there = slice(None) if (rows >= 0).all() else rows >= 0
        for name, values in place.numbers(dict.fromkeys([*unread, *_ALWAYS_KEPT]), rows[there]).items():
            column = unknown_column(name, len(rows))
            column[there] = values
            if name in _ALWAYS_KEPT:
                self._looked_up[id(place), name] = column
            if name in unread:
                columns[name] = column
        return columns

    @functools.cached_property
    def by_file(self) -> list[tuple[DetectionFile, Array]]:
        """Each detection file that holds some of the targets, with their positions among the targets."""
        homes, homeless = [], np.ones(len(self), bool)
        for file in self.places.files():
            is_here = homeless & (self.rows_in(file) >= 0)
            homeless &= ~is_here
            if is_here.any():
                homes.append((file, np.flatnonzero(is_here)))
            if not homeless.any():
                break
        return homes

    def require_in_files(self) -> None:
        """Refuse targets of which no detection file holds any."""
        is_found = np.array([bool(self.by_file)])
        require_some(is_found, self.detectid, first_few([file.path for file in self.places.open_files]))

    def describing_files(self) -> list[tuple[DetectionFile, Array]]:
        """`by_file`, for optional columns: it is empty, and no error, if no detection file can give them."""
        places = self.places
        if not (places.files_give_columns and places.has_files()):
            return []
        # The simulator's ids are the survey's too, so neither describes the other's cutouts.
        if places.stored is not None and places.stored.simulated != next(places.files()).simulated:
            return []
        return self.by_file

    def _places_that_describe(self) -> Iterator[Place]:
        yield self.places.listing
        if self.places.stored is not None:
            yield self.places.stored
        yield from (file for file, _ in self.describing_files())

    def columns(self, *names: str) -> dict[str, Array]:
        """Columns of numbers: the input's own value, else the stored cutouts', else the detection file's.

        They are floats, with NaN where no place has a value; ``shotid`` is an integer, with 0. No
        detection file is looked for if the other places have every column.
        """
        columns = {name: unknown_column(name, len(self)) for name in names}
        lacking = list(names)
        for place in self._places_that_describe():
            for name, values in self._numbers(place, lacking).items():
                np.copyto(columns[name], values, where=~is_known(columns[name]))
            lacking = [name for name in lacking if not is_known(columns[name]).all()]
            has_each = all(is_known(columns[name]).any() for name in lacking)
            if not lacking or (has_each and not self.places.open_files):
                break
        return columns

    @functools.cached_property
    def sn(self) -> Array:
        """The catalog's S/N, or NaN."""
        return self.columns("sn")["sn"]

    @functools.cached_property
    def shotid(self) -> Array:
        """Each target's shot, or 0 where it is unknown."""
        return self.columns("shotid")["shotid"]

    def in_shots(self, shotid: Any) -> Targets:
        """Those of the targets that belong to some shots."""
        if len(self) and not self.shotid.any():
            if self.places.stored is None:
                self.require_in_files()
            raise InputError(f"{self.places.listing.name} records no shots. Give the detection file instead.")
        return self[np.isin(self.shotid, shotid)]

    @functools.cached_property
    def pixels(self) -> Pixels:
        """Where their pixels lie."""
        return ShotPixels() if self.places.stored is None else self.places.stored

    @property
    def has_pixels(self) -> Array:
        """Which targets are in the stored cutouts or, without those, in a detection file."""
        return self.pixels.holds_rows(self)

    @property
    def not_lines(self) -> Array:
        """Which targets have no pixels because they are continuum sources."""
        return is_continuum_id(self.detectid) & ~self.has_pixels

    @functools.cached_property
    def simulated(self) -> bool:
        """Whether their pixels bear the simulator's mark."""
        if self.places.stored is not None:
            return self.places.stored.simulated
        if not self.places.has_files():
            return self.places.listing.simulated
        return all(file.simulated for file in [file for file, _ in self.by_file] or self.places.open_files)

    @property
    def origin(self) -> dict[str, Any]:
        """``simulated`` and, if they are known, that ``simulation``'s settings, as provenance has them."""
        places, settings = self.places, None
        if places.stored is not None:
            settings = places.stored.simulation
        elif self.simulated and places.has_files():
            settings = common_settings(
                file.simulation for file in [file for file, _ in self.by_file] or list(places.files())
            )
        if self.simulated and places.catalog is not None:
            settings = settings or settings_of(places.catalog.meta)
        return {"simulated": self.simulated, "simulation": settings}

    def check(self, request: Request) -> None:
        """Refuse, before the slow work, a request that none of the targets could meet."""
        self.pixels.check(self, request)

    def require_full_width(self) -> None:
        """Refuse stored cutouts that give only rough scores."""
        stored = self.places.stored
        if stored is not None and stored.shape[1] < WIDTH:
            raise InputError(f"The cutouts in {stored.name} have {stored.shape[1]} columns. {WHY_NOT_ROUGH}")
