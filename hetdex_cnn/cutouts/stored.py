"""What all formats of stored cutouts share. A plugin's format derives from `StoredCutouts`."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, end_to_end, groups, match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.provenance import common_settings, require_same_sky
from hetdex_cnn.core.status import Status, flag, usable
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Cutouts, Request, centre
from hetdex_cnn.survey.catalog import unknown_column
from hetdex_cnn.tableio.read import read_table

ROWS_PER_TASK = 4096


class StoredCutouts(ABC):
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

    def open(self, stack: ExitStack) -> None:  # noqa: B027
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
            for part in in_stored_order(rows):
                wave[part] = centre(self.read(rows[part], frozenset(["wave"]))["wave"], None, 1)[:, 0]
            wave[wave == 0] = np.nan  # as get_spec2D leaves a failure
        return columns

    def meets(self, where: str, rows: Array) -> Array:
        """Which of some rows meet a condition on their `facts`."""
        return read_table({**self.facts(rows), "detectid": self.ids_of(rows)}).meets(where)

    def fit(self, request: Request) -> Request:
        """The nearest request that these cutouts can meet."""
        width = min(request.width, self.shape[1])
        return dataclasses.replace(
            request,
            height=min(request.height, self.shape[0]),
            width=width,
            wave=request.wave and "wave" in self.holds,
            fiber_width=min(request.fiber_width, width) if "fibers" in self.holds else 0,
        )

    def cut(self, rows: Array, detectid: Array, request: Request) -> Cutouts:
        """The cutouts in some rising rows, for a request that has been through `fit`."""
        wanted = {"wave"} if request.wave else set()
        if request.fiber_width:
            wanted |= {"fibers", "weights"}
        arrays = self.read(rows, self.holds & wanted)
        status = np.array(arrays.get("status", np.zeros(len(rows))), np.int32)
        cutouts = Cutouts(detectid, native_pixels(arrays["images"], request.height, request.width), status)
        if request.wave:
            cutouts.wave = native_pixels(arrays["wave"], None, request.width)
        if request.fiber_width:
            cutouts.fibers = native_pixels(arrays["fibers"], request.height, request.fiber_width)
            if "weights" in arrays:
                cutouts.weights = np.asarray(arrays["weights"], np.float32)
        cutouts.mark_blanks()
        # Upstream pads with zeros at the detector's edge.
        window = centre(cutouts.images, HEIGHT, WIDTH)
        is_padded = ~(window[:, :, 0].any(axis=1) & window[:, :, -1].any(axis=1))
        flag(status, usable(status) & is_padded, Status.EDGE)
        return cutouts


def in_stored_order(rows: Array) -> Iterator[Array]:
    """Indices into ``rows``, in blocks, so that the rows rise throughout."""
    order = np.argsort(rows, kind="stable")
    return (order[part] for part in blocks(len(rows), ROWS_PER_TASK))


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
