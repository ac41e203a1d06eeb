"""The tasks that cut targets' pixels: one for each shot, or for each block of stored cutouts."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, Columns
from hetdex_cnn.core.arrays import blocks, first_few, groups
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.resume import file_stamp, fingerprint
from hetdex_cnn.core.status import WHY_NOT_ROUGH, Status, flag
from hetdex_cnn.core.workers import Workers
from hetdex_cnn.cutouts.batch import TOP_FIBERS, WIDTH, Cutouts, Request
from hetdex_cnn.cutouts.extract import MOST_FIBERS, cut, rank_fibers
from hetdex_cnn.cutouts.runner import SHOT_COST, ShotTask, Task, TaskResult
from hetdex_cnn.cutouts.stored import StoredCutouts, in_stored_order
from hetdex_cnn.cutouts.targets import Targets, in_files, require_in_files
from hetdex_cnn.survey.detections import DetectionFile, require_some
from hetdex_cnn.survey.paths import holds_shots, release_files, shot_folders, shot_name
from hetdex_cnn.survey.shots import ShotFile

#: Fixed, so that a resumed run has the same tasks whatever its number of workers.
PIXELS_PER_TASK = 1024 * 900
#: Scanning a ``/Fibers`` of more rows than this takes seconds.
_SLOW_TO_SCAN = 5_000_000

FiberRows = tuple[Array, dict[str, Array]]


class Step:
    """What is made of each task's cutouts. This one gives their own arrays; a subclass scores them."""

    #: What its columns depend on, besides the pixels.
    key: object = None

    def __call__(self, cutouts: Cutouts, jobs: int | None) -> Columns:
        return cutouts.arrays()

    def for_workers(self) -> Step | None:
        """A copy to send with each task; None if the step must stay in this process."""
        return self


_opening = threading.Lock()


@functools.lru_cache(maxsize=4)
def _open_in_worker(path: Path, stamp: tuple[int, ...]) -> DetectionFile:
    """A worker keeps its detection files open from task to task, for as long as they do not change."""
    if file_stamp(path) != stamp:
        raise InputError(f"A worker does not see {path} as this process does. Run again without that worker.")
    return DetectionFile(path, lock=False)


class _FibersInFile:
    """Finds fibres in a detection file. Pickled, it is only the file's name, for a worker to open."""

    def __init__(self, file: DetectionFile) -> None:
        self._file: DetectionFile | None = file
        self._path = file.path.absolute()
        self._stamp = file_stamp(self._path)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None}

    def __call__(self, detectid: Array) -> FiberRows:
        with _opening:
            file = self._file or _open_in_worker(self._path, self._stamp)
        return file.fibers(detectid)


@dataclass
class _FibersAtHand:
    """Fibres that the parent has looked up for one task."""

    fibers: FiberRows

    def __call__(self, detectid: Array) -> FiberRows:
        return self.fibers


@dataclass(frozen=True)
class Cutting:
    """What a run's tasks cut, and the ``step`` that they take with it."""

    request: Request
    step: Step
    #: What the run's saved columns depend on, besides the pixels.
    key: object


class _CutFromShot(ShotTask):
    """Finds some detections' fibres, and cuts them from their shot."""

    def __init__(
        self,
        targets: Targets,
        positions: Array,
        folders: list[Path],
        find_fibers: Callable[[Array], FiberRows],
        cutting: Cutting,
    ) -> None:
        super().__init__(
            folders, int(targets.shotid[positions[0]]), ShotFile, self._cut, None, len(positions) + SHOT_COST
        )
        self.positions, self._detectid = positions, targets.detectid[positions]
        self._find_fibers, self._cutting = find_fibers, cutting

    def prepare(self) -> None:
        self._counts, self._fibers = self._find_fibers(self._detectid)
        self.inputs = (self._cutting.key, self._detectid, self._counts, list(self._fibers.values()))

    def key(self) -> object:
        return ShotTask.key(copy.copy(self))  # so that a resumed run does not hold every task's fibres

    def _cut(self, shot: ShotFile) -> Cutouts:
        return cut(shot, self._detectid, self._counts, self._fibers, self._cutting.request)

    def finish(self, result: Cutouts, jobs: int | None) -> TaskResult:
        crowded = self._detectid[self._counts > MOST_FIBERS]
        warning = f"these have more than the limit of {MOST_FIBERS:,} rows in /Fibers: {first_few(crowded)}"
        return TaskResult(
            self._cutting.step(result, jobs), problem=(self.name, warning) if len(crowded) else None
        )


@dataclass(eq=False)
class _CutFromStored(Task):
    positions: Array
    targets: Targets
    stored: StoredCutouts
    cutting: Cutting
    #: Whether the fibres' weights must come from the detection files.
    lacks_weights: bool

    def __post_init__(self) -> None:
        self.cost = len(self.positions)

    @property
    def name(self) -> str:
        return self.stored.name

    def key(self) -> object:
        rows = self.targets.stored_row[self.positions]
        stamp = None if self.lacks_weights else self.stored.stamp(rows)
        return None if stamp is None else fingerprint(self.cutting.key, stamp, rows)

    def run(self, jobs: int | None, storage_is_slow: bool) -> TaskResult:
        targets, key = self.targets[self.positions], self.key()
        cutouts = self.stored.cut(targets.stored_row, targets.detectid, self.cutting.request)
        if self.lacks_weights:
            cutouts.weights = _top_weights(targets)
            flag(cutouts.status, ~cutouts.weights.any(axis=1), Status.MISSING)
        is_whole = not (cutouts.status & Status.NO_SHOT.value).any() and key == self.key()
        return TaskResult(self.cutting.step(cutouts, jobs), key if is_whole else None)


def require_pixels(targets: Targets, request: Request | None = None) -> None:
    """Refuse, before the slow work, targets of which none has pixels, or the ones that a request needs."""
    stored = targets.sources.stored
    if stored is not None:
        require_some(targets.has_pixels, targets.detectid, stored.name)
        if request and request.needs_fibers and len(targets) and "fibers" not in stored.holds:
            raise InputError(
                f"This model needs single fibres, and {stored.name} holds only their sum. Use shot files, "
                "or cutouts with im_array, or a model of the paper's architecture."
            )
        return
    require_in_files(targets)
    folders = []
    for file, _ in targets.by_file:
        file.require_columns(["shotid"])
        _ = file.fiber_finder
        folders += shot_folders(file.path, targets.sources.shots)
    if folders and not any(map(holds_shots, folders)):
        raise InputError(
            f"There are no pixels to cut: no shot file (such as {shot_name(targets.shotid.max())}) is "
            f"in {' or '.join(map(str, dict.fromkeys(folders)))}. Name their folder with `shots=`, or "
            "stored cutouts with `cutouts=`. The public release has neither: use its published p_cnn."
        )


def require_full_width(targets: Targets) -> None:
    """Refuse stored cutouts that give only rough scores."""
    stored = targets.sources.stored
    if stored is not None and stored.shape[1] < WIDTH:
        raise InputError(f"The cutouts in {stored.name} have {stored.shape[1]} columns. {WHY_NOT_ROUGH}")


def absent_files(targets: Targets) -> list[str]:
    """The detection files that would hold some of a catalog's rows.

    The first digit of an id is its release.
    """
    if targets.sources.catalog is None or targets.sources.stored is not None:
        return []
    is_lost = (targets.row >= 0) & ~targets.has_pixels & ~targets.not_lines
    needed = {3, 4, 5} & set(np.unique(targets.detectid[is_lost] // 10**9).tolist())
    for file in targets.sources.files if needed else ():
        needed -= set((file.read(["detectid"], np.arange(min(1, len(file))))["detectid"] // 10**9).tolist())
    return [f"detect_hdr{digit}.h5" for digit in sorted(needed)]


def cutting_tasks(
    targets: Targets, cutting: Cutting, workers: Workers
) -> Iterator[_CutFromShot | _CutFromStored]:
    """Tasks that cover, once, each target that has pixels. Each knows its ``positions`` among the targets."""
    if (stored := targets.sources.stored) is not None:
        lacks_weights = cutting.request.needs_fibers and "weights" not in stored.holds and len(targets) > 0
        targets = _with_fibers(targets, stored) if lacks_weights else targets
        held = np.flatnonzero(targets.has_pixels)
        for some in in_stored_order(targets.stored_row[held]):
            yield _CutFromStored(held[some], targets, stored, cutting, lacks_weights)
        return
    size = max(1, PIXELS_PER_TASK // (cutting.request.height * cutting.request.width))
    for file, positions in targets.by_file:
        folders = shot_folders(file.path, targets.sources.shots)
        in_file = _FibersInFile(file) if _workers_can_search(file, workers) else None
        for shot in groups(targets.shotid[positions]):
            shot = positions[shot]
            shot = shot[np.argsort(targets.detectid[shot], kind="stable")]
            for part in blocks(len(shot), size):
                fibers = in_file or _FibersAtHand(file.fibers(targets.detectid[shot[part]]))
                yield _CutFromShot(targets, shot[part], folders, fibers, cutting)


def _with_fibers(targets: Targets, stored: StoredCutouts) -> Targets:
    """The targets, found in the detection files, which have their fibres' weights."""
    if not targets.sources.files:
        targets = in_files(targets, lambda: release_files(targets.sources.root))
    try:
        require_in_files(targets)
    except InputError as error:
        raise InputError(
            f"This model needs the fibres' weights, which {stored.name} lacks. {error}"
        ) from error
    return targets


def _workers_can_search(file: DetectionFile, workers: Workers) -> bool:
    """Whether each task should find its own fibres. If not, this process finds them for all."""
    finder = file.fiber_finder
    if finder.is_stale or (not finder.is_indexed and finder.nrows > _SLOW_TO_SCAN):
        warn(
            f"{file.path}: the index of /Fibers is stale or missing, so every run scans all "
            f"{finder.nrows:,} of its rows. Rebuild it in PyTables: with Fibers.cols.detectid, call "
            f"remove_index() and create_csindex()"
        )
    is_searchable = finder.is_indexed and file.fiber_table.is_raw
    return is_searchable and workers.all_agree(functools.partial(file_stamp, file.path.absolute()))


def _top_weights(targets: Targets) -> Array:
    """(n, 4): the shares of each target's brightest fibres, from ``/Fibers``; zeros if it has none there."""
    weights = np.zeros((len(targets), TOP_FIBERS), np.float32)
    for file, positions in targets.by_file:
        counts, fibers = file.fibers(targets.detectid[positions])
        ranked, _, shares = rank_fibers(counts, fibers["weight"])
        weights[positions[ranked]] = shares[:, :TOP_FIBERS]
    return weights
