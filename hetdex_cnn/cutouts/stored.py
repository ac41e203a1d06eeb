"""What all formats of stored cutouts share. A plugin's format derives from `StoredCutouts`."""

from __future__ import annotations

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Cutouts, Request, Task, centre
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.shot_pixels import top_weights
from hetdex_cnn.cutouts.source import Pixels, Source, Targets
from hetdex_cnn.errors import InputError
from hetdex_cnn.status import Status, flag, usable
from hetdex_cnn.survey.detections import Located, locate, open_files, require_some
from hetdex_cnn.survey.paths import release_files
from hetdex_cnn.tableio.read import read_table
from hetdex_cnn.util.arrays import blocks, match

ROWS_PER_TASK = 4096


class StoredCutouts(Source, Pixels):
    """Cutouts that were made earlier. A subclass gives ``name``, ``detectid``, ``shape`` and `read`."""

    name = "the cutouts"
    detectid: Array
    #: The height and width of each image.
    shape: tuple[int, ...]
    simulated = False
    #: What `read` can give besides the images: any of "wave", "fibers" and "weights".
    holds: frozenset[str] = frozenset()
    #: Finds detections in ``/Fibers``, for formats that store single fibres without their weights.
    _locate: Callable[[Array], Located]

    @abstractmethod
    def read(self, rows: Array, wanted: frozenset[str]) -> dict[str, Array]:
        """``images`` and the ``wanted`` arrays of `Cutouts`, at their stored size; ``status`` if known."""

    def facts(self, rows: Array) -> dict[str, Array]:
        """``sn`` and ``shotid`` of some rows, as far as the format has them."""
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

    def select(self, selection: Selection, stack: ExitStack) -> Targets:
        self.open(stack)
        detectid, shotid = selection.ids(), selection.shotids()
        if detectid is None:
            found = self._candidates(self.detectid, np.arange(len(self.detectid)))
        else:
            found = self.find(detectid)
        self.take_weights_from(lambda: release_files(selection.root), stack)
        if shotid is not None:
            if len(found) and not found.shotid.any():
                raise InputError(f"{self.name} records no shots. Give the detection file, with --cutouts.")
            found = found[np.isin(found.shotid, shotid)]
        if selection.where is not None:
            columns = {"detectid": found.detectid}
            columns |= {name: getattr(found, name) for name in self.facts(np.empty(0, np.int64))}
            found = found[read_table(columns).meets(selection.where)]
        return found

    def find(self, detectid: Array) -> Targets:
        rows = self.rows_of(detectid)
        require_some(rows >= 0, detectid, self.name)
        return self._candidates(detectid, rows)

    def _candidates(self, detectid: Array, rows: Array) -> Targets:
        sn, shotid = np.full(len(rows), np.nan, np.float32), np.zeros(len(rows), np.int64)
        facts = self.facts(rows[rows >= 0])
        sn[rows >= 0], shotid[rows >= 0] = facts.get("sn", np.nan), facts.get("shotid", 0)
        return Targets(detectid, sn, shotid, self.simulated, self, rows)

    def take_weights_from(self, detection_files: Callable[[], list], stack: ExitStack) -> None:
        """Name the detection files, which are opened only if weights are needed."""
        opened = functools.cache(lambda: list(open_files(detection_files(), stack)))
        self._locate = lambda detectid: locate(detectid, opened())

    def fit(self, request: Request) -> Request:
        width = min(request.width, self.shape[1])
        return dataclasses.replace(
            request,
            height=min(request.height, self.shape[0]),
            width=width,
            wave=request.wave and "wave" in self.holds,
            fiber_width=min(request.fiber_width, width) * ("fibers" in self.holds),
        )

    def check(self, rows: Array, request: Request) -> None:
        if not request.needs_fibers or len(rows) == 0:
            return
        if "fibers" not in self.holds:
            raise InputError(
                f"This model needs single fibres, and {self.name} holds only their sum. Use shot files, "
                "or cutouts with im_array, or a model of the paper's architecture."
            )
        if "weights" not in self.holds:
            ids = self.ids_of(rows[:ROWS_PER_TASK])
            try:
                require_some(self._locate(ids).file >= 0, ids, "the detection files")
            except InputError as error:
                raise InputError(
                    f"This model needs the fibres' weights, which {self.name} lacks. {error}"
                ) from error

    def tasks(self, rows: Array, request: Request) -> Iterator[Task]:
        order = np.argsort(rows, kind="stable")
        for part in blocks(len(rows), ROWS_PER_TASK):
            some = rows[order[part]]
            # Weights from elsewhere are not covered by the stamp.
            stamp = None if request.needs_fibers and "weights" not in self.holds else self.stamp(some)
            key = None if stamp is None else (self.name, stamp, some)
            yield Task(order[part], functools.partial(self._batch, some, self.fit(request)), key)

    def _batch(self, rows: Array, request: Request) -> Cutouts:
        asked = {"wave"} if request.wave else set()
        asked |= {"fibers", "weights"} if request.fiber_width else set()
        stored = self.read(rows, self.holds & asked)
        status = np.array(stored.get("status", np.zeros(len(rows))), np.int32)
        out = Cutouts(
            self.ids_of(rows), native_pixels(stored["images"], request.height, request.width), status
        )
        if request.wave:
            out.wave = native_pixels(stored["wave"], None, request.width)
        if request.fiber_width:
            out.fibers = native_pixels(stored["fibers"], request.height, request.fiber_width)
            if "weights" in stored:
                out.weights = np.asarray(stored["weights"], np.float32)
            elif request.needs_fibers:
                out.weights = top_weights(self._locate(out.detectid))
                flag(status, ~out.weights.any(axis=1), Status.MISSING)
        out.mark_blanks()
        # Upstream pads with zeros at the detector's edge.
        window = centre(out.images, HEIGHT, WIDTH)
        flag(
            status,
            usable(status) & ~(window[:, :, 0].any(axis=1) & window[:, :, -1].any(axis=1)),
            Status.EDGE,
        )
        return out


def native_pixels(stored: Array, height: int | None, width: int) -> Array:
    """Native float32, with NaN for a masked pixel."""
    with np.errstate(over="ignore"):
        return np.ma.filled(centre(stored, height, width).astype(np.float32, copy=False), np.nan)


class Joined(StoredCutouts):
    """Several stores as one, such as a folder of per-shot files. Each is open only while it is read."""

    def __init__(self, name: str, parts: list[StoredCutouts]) -> None:
        self.name, self._parts = name, parts
        ids, known = [], []
        for part in parts:
            with ExitStack() as stack:
                part.open(stack)
                ids.append(part.detectid)
                known.append(part.facts(np.arange(len(part.detectid))))
            if part.shape != parts[0].shape:
                raise InputError(
                    f"{part.name} has cutouts of {part.shape}, and {parts[0].name} of {parts[0].shape}."
                )
        self.detectid, self.shape = np.concatenate(ids), parts[0].shape
        self._facts = {
            key: np.concatenate([f[key] for f in known]) for key in known[0] if all(key in f for f in known)
        }
        self._starts = np.cumsum([0] + [len(some) for some in ids])
        self.simulated = all(part.simulated for part in parts)
        self.holds = frozenset.intersection(*(part.holds for part in parts))

    def facts(self, rows: Array) -> dict[str, Array]:
        return {name: values[rows] for name, values in self._facts.items()}

    def _split(self, rows: Array) -> list[tuple[StoredCutouts, Array]]:
        """Rising rows, as each part's own."""
        pieces = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        return [
            (p, some - at)
            for p, some, at in zip(self._parts, pieces, self._starts, strict=False)
            if len(some)
        ]

    def stamp(self, rows: Array) -> object:
        return [(part.name, part.stamp(some), int(some[0])) for part, some in self._split(rows)]

    def read(self, rows: Array, wanted: frozenset[str]) -> dict[str, Array]:
        pieces = []
        for part, some in self._split(rows):
            with ExitStack() as stack:
                part.open(stack)
                pieces.append({"status": np.zeros(len(some), np.int32), **part.read(some, wanted)})
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
