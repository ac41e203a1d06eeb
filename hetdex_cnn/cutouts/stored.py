"""What all formats of stored cutouts share. A plugin's format derives from `StoredCutouts`."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, end_to_end, groups, match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.provenance import common_settings, require_same_sky
from hetdex_cnn.core.status import Status, flag, usable
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Cutouts, Request, centre
from hetdex_cnn.cutouts.places import Places, unknown_column
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.shot_pixels import top_weights
from hetdex_cnn.cutouts.source import Source
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.cutouts.tasks import Pixels, Report, Task
from hetdex_cnn.survey.detections import require_some
from hetdex_cnn.survey.paths import release_files
from hetdex_cnn.tableio.read import read_table

if TYPE_CHECKING:
    from hetdex_cnn.core.workers import Workers

ROWS_PER_TASK = 4096


class StoredCutouts(Source, Pixels):
    """Cutouts that were made earlier. A subclass gives ``name``, ``detectid``, ``shape`` and `read`."""

    name = "the cutouts"
    detectid: Array
    #: The height and width of each image.
    shape: tuple[int, ...]
    simulated = False
    #: The settings of that simulation, if they are known.
    simulation: str | None = None
    #: What `read` can give besides the images: any of "wave", "fibers" and "weights".
    holds: frozenset[str] = frozenset()

    @abstractmethod
    def read(self, rows: Array, wanted: frozenset[str]) -> dict[str, Array]:
        """``images`` and the ``wanted`` arrays of `Cutouts`, at their stored size; ``status`` if known."""

    def facts(self, rows: Array) -> dict[str, Array]:
        """``sn``, ``shotid`` and other catalog columns of some rows, as far as the format has them."""
        return {}

    def stamp(self, rows: Array) -> object:
        """What changes when these rows do. With None, their scores are not kept for a resumed run."""
        return None

    def open(self, stack: ExitStack) -> None:
        """Open what `read` needs, and leave it on ``stack``."""

    def rows_of(self, detectid: Array) -> Array:
        return match(detectid, self.detectid)

    def ids_of(self, rows: Array) -> Array:
        return self.detectid[rows]

    def files_of(self, rows: Array) -> list[tuple[Any, Array, Array]]:
        """The HDF5 files that hold ``rows``: each with its indices into ``rows``, and its own rows."""
        return []

    def numbers(self, names: Iterable[str], rows: Array) -> dict[str, Array]:
        """Some of `facts`. Where those lack ``wave``, the wavelength at each cutout's centre stands in."""
        stored = self.facts(rows)
        columns = {name: stored[name] for name in names if name in stored}
        if "wave" in names and "wave" not in columns and "wave" in self.holds:
            columns["wave"] = wave = np.empty(len(rows), np.float32)
            for part in _in_stored_order(rows):
                wave[part] = centre(self.read(rows[part], frozenset(["wave"]))["wave"], None, 1)[:, 0]
            wave[wave == 0] = np.nan  # as get_spec2D leaves a failure
        return columns

    @property
    def own_cutouts(self) -> StoredCutouts:
        return self

    def select(self, selection: Selection, stored: StoredCutouts | None, stack: ExitStack) -> Targets:
        if stored is not None:
            raise InputError(f"{self.name} holds cutouts itself, so `cutouts=` has no use with it.")
        self.open(stack)
        # Their ids may be mere row numbers, so only a survey that the user names describes them.
        places = Places(
            stack,
            self,
            lambda: release_files(selection.root),
            self,
            files_give_columns=selection.root is not None,
        )
        listed = selection.ids()
        if listed is None:
            targets = Targets.at_rows(self.detectid, places, np.arange(len(self.detectid)))
        else:
            targets = Targets(listed, places)
            require_some(targets.has_pixels, listed, self.name)
        if selection.shotid is not None:
            targets = targets.in_shots(selection.shotids())
        if selection.where is not None:
            targets = targets[targets.has_pixels]
            columns = {**self.facts(targets.rows_in(self)), "detectid": targets.detectid}
            targets = targets[read_table(columns).meets(selection.where)]
        return targets

    def holds_rows(self, targets: Targets) -> Array:
        return targets.rows_in(self) >= 0

    def fit(self, request: Request) -> Request:
        width = min(request.width, self.shape[1])
        return dataclasses.replace(
            request,
            height=min(request.height, self.shape[0]),
            width=width,
            wave=request.wave and "wave" in self.holds,
            fiber_width=min(request.fiber_width, width) if "fibers" in self.holds else 0,
        )

    def check(self, targets: Targets, request: Request) -> None:
        require_some(targets.has_pixels, targets.detectid, self.name)
        if not request.needs_fibers or len(targets) == 0:
            return
        if "fibers" not in self.holds:
            raise InputError(
                f"This model needs single fibres, and {self.name} holds only their sum. Use shot files, "
                "or cutouts with im_array, or a model of the paper's architecture."
            )
        if "weights" not in self.holds:
            try:
                targets.require_in_files()
            except InputError as error:
                raise InputError(
                    f"This model needs the fibres' weights, which {self.name} lacks. {error}"
                ) from error

    def tasks(self, targets: Targets, request: Request, workers: Workers) -> Iterator[Task]:
        held = np.flatnonzero(targets.has_pixels)
        for part in _in_stored_order(targets.rows_in(self)[held]):
            yield _StoredTask(held[part], self, targets[held[part]], self.fit(request))


def _in_stored_order(rows: Array) -> Iterator[Array]:
    """Indices into ``rows``, in blocks, so that the rows rise throughout."""
    order = np.argsort(rows, kind="stable")
    return (order[part] for part in blocks(len(rows), ROWS_PER_TASK))


@dataclass
class _StoredTask(Task):
    positions: Array
    stored: StoredCutouts
    targets: Targets
    request: Request

    def __post_init__(self) -> None:
        self.name, self.detectid = self.stored.name, self.targets.detectid
        self._rows = self.targets.rows_in(self.stored)
        self._weights_lie_elsewhere = self.request.needs_fibers and "weights" not in self.stored.holds

    def key(self) -> object:
        stamp = None if self._weights_lie_elsewhere else self.stored.stamp(self._rows)
        return None if stamp is None else (stamp, self._rows, self.detectid)

    def cut(self) -> tuple[Cutouts, Report]:
        request, key = self.request, self.key()
        wanted = {"wave"} if request.wave else set()
        if request.fiber_width:
            wanted |= {"fibers", "weights"}
        arrays = self.stored.read(self._rows, self.stored.holds & wanted)
        status = np.array(arrays.get("status", np.zeros(len(self._rows))), np.int32)
        cutouts = Cutouts(
            self.detectid, native_pixels(arrays["images"], request.height, request.width), status
        )
        if request.wave:
            cutouts.wave = native_pixels(arrays["wave"], None, request.width)
        if request.fiber_width:
            cutouts.fibers = native_pixels(arrays["fibers"], request.height, request.fiber_width)
        if self._weights_lie_elsewhere:
            cutouts.weights = top_weights(self.targets)
            flag(status, ~cutouts.weights.any(axis=1), Status.MISSING)
        elif "weights" in wanted and "weights" in arrays:
            cutouts.weights = np.asarray(arrays["weights"], np.float32)
        cutouts.mark_blanks()
        # Upstream pads with zeros at the detector's edge.
        window = centre(cutouts.images, HEIGHT, WIDTH)
        is_padded = ~(window[:, :, 0].any(axis=1) & window[:, :, -1].any(axis=1))
        flag(status, usable(status) & is_padded, Status.EDGE)
        is_whole = not (status & Status.NO_SHOT.value).any()
        return cutouts, Report(key if is_whole and key == self.key() else None)


def native_pixels(stored: Array, height: int | None, width: int) -> Array:
    """Native float32, with NaN for a masked pixel."""
    with np.errstate(over="ignore"):
        return np.ma.filled(centre(stored, height, width).astype(np.float32, copy=False), np.nan)


def _joined_columns(parts: list[dict[str, Array]], sizes: list[int]) -> dict[str, Array]:
    """Each column that any of the parts has, with no value in the rows of a part that lacks it."""
    names = dict.fromkeys(name for columns in parts for name in columns)
    return {
        name: np.concatenate(
            [columns.get(name, unknown_column(name, n)) for columns, n in zip(parts, sizes, strict=True)]
        )
        for name in names
    }


class Joined(StoredCutouts):
    """Several stores as one, such as a folder of per-shot files. Each is open only while it is read."""

    def __init__(self, name: str, parts: list[StoredCutouts]) -> None:
        self.name, self._parts = name, parts
        ids, facts = [], []
        for part in parts:
            with ExitStack() as stack:
                part.open(stack)
                ids.append(part.detectid)
                facts.append(part.facts(np.arange(len(part.detectid))))
            if part.shape != parts[0].shape:
                raise InputError(
                    f"{part.name} has cutouts of {part.shape}, and {parts[0].name} of {parts[0].shape}."
                )
        self.detectid, self.shape = np.concatenate(ids), parts[0].shape
        self._facts = _joined_columns(facts, [len(some) for some in ids])
        self._starts = np.cumsum([0] + [len(some) for some in ids])
        self.holds = frozenset.intersection(*(part.holds for part in parts))
        self._require_each_id_in_one_part()
        self._require_one_sky([part for part in parts if len(part.detectid)] or parts)

    def _require_one_sky(self, parts: list[StoredCutouts]) -> None:
        """Take the simulator's mark from parts that all have it, or all lack it."""
        self.simulated = any(part.simulated for part in parts)
        self.simulation = common_settings(part.simulation for part in parts)
        for part in parts:
            require_same_sky(f"Some cutouts in {self.name}", self.simulated, part.name, part.simulated)

    def _part_of(self, rows: Array) -> Array:
        """The number of each row's part; -1 for a row of -1."""
        return np.searchsorted(self._starts, rows, "right") - 1

    def _require_each_id_in_one_part(self) -> None:
        own, first = self._part_of(np.arange(len(self.detectid))), self._part_of(self.rows_of(self.detectid))
        if len(repeats := np.flatnonzero(own != first)):
            one, other = (self._parts[numbers[repeats[0]]].name for numbers in (first, own))
            raise InputError(
                f"{one} and {other} both hold the id {self.detectid[repeats[0]]}, and {len(repeats):,} ids "
                f"are in two files of {self.name}. Were they cut before a merge renumbered them?"
            )

    def files_of(self, rows: Array) -> list[tuple[Any, Array, Array]]:
        numbers = self._part_of(rows)
        return [
            (file, here[at], own_rows)
            for here in groups(numbers)
            if (number := numbers[here[0]]) >= 0
            for file, at, own_rows in self._parts[number].files_of(rows[here] - self._starts[number])
        ]

    def facts(self, rows: Array) -> dict[str, Array]:
        return {name: values[rows] for name, values in self._facts.items()}

    def _split(self, rows: Array) -> list[tuple[StoredCutouts, Array]]:
        """Rising rows, as each part's own."""
        pieces = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        return [
            (part, some - start)
            for part, some, start in zip(self._parts, pieces, self._starts, strict=False)
            if len(some)
        ]

    def stamp(self, rows: Array) -> object:
        return [(part.stamp(some), int(some[0])) for part, some in self._split(rows)]

    def read(self, rows: Array, wanted: frozenset[str]) -> dict[str, Array]:
        pieces = []
        for part, some in self._split(rows):
            with ExitStack() as stack:
                part.open(stack)
                pieces.append({"status": np.zeros(len(some), np.int32), **part.read(some, wanted)})
        return end_to_end(pieces)
