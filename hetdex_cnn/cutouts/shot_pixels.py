"""Pixels that lie in shot files: one task for each shot, or for each part of a crowded one."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, first_few, groups
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.resume import file_stamp, fingerprint, read_unchanged
from hetdex_cnn.core.status import Status
from hetdex_cnn.cutouts.batch import TOP_FIBERS, Cutouts, Request
from hetdex_cnn.cutouts.extract import MOST_FIBERS, cut, rank_fibers
from hetdex_cnn.cutouts.tasks import Pixels, Report, Task
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.paths import find_shot, holds_shots, shot_folders, shot_name
from hetdex_cnn.survey.shots import ShotFile

if TYPE_CHECKING:
    from hetdex_cnn.core.workers import Workers
    from hetdex_cnn.cutouts.targets import Targets

log = logging.getLogger(__name__)

#: Fixed, so that a resumed run has the same tasks whatever its number of workers.
PIXELS_PER_TASK = 1024 * 900
#: Scanning a ``/Fibers`` of more rows than this takes seconds.
_SLOW_TO_SCAN = 5_000_000

Fibers = tuple[Array, dict[str, Array]]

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

    def __call__(self, detectid: Array) -> Fibers:
        with _opening:
            file = self._file or _open_in_worker(self._path, self._stamp)
        return file.fibers(detectid)


@dataclass
class _FibersAtHand:
    """Fibres that the parent has looked up for one task."""

    fibers: Fibers

    def __call__(self, detectid: Array) -> Fibers:
        return self.fibers


@dataclass
class ShotTask(Task):
    """Finds some detections' fibres, and cuts them from their shot."""

    positions: Array
    detectid: Array
    shotid: int
    folders: list[Path]
    find_fibers: _FibersInFile | _FibersAtHand
    request: Request

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(find_shot(self.folders, self.shotid))

    def key(self) -> object:
        return self._key(file_stamp(self.name), *self.find_fibers(self.detectid))

    def _key(self, stamp: tuple[int, ...], counts: Array, fibers: dict[str, Array]) -> str:
        return fingerprint(stamp, self.detectid, counts, list(fibers.values()))

    def cut(self) -> tuple[Cutouts, Report]:
        counts, fibers = self.find_fibers(self.detectid)
        path, report = self.name, Report()
        if len(crowded := self.detectid[counts > MOST_FIBERS]):
            report.warnings.append(
                f"these have more than the limit of {MOST_FIBERS:,} rows in /Fibers: {first_few(crowded)}"
            )

        def read() -> Cutouts:
            with ShotFile(path) as shot:
                if self.storage_is_slow:
                    shot.reader.use_threads()
                cutouts = cut(shot, self.detectid, counts, fibers, self.request)
                report.storage_is_slow = shot.reader.needs_threads
            return cutouts

        try:
            cutouts, stamp = read_unchanged(path, read)
        except InputError as error:
            unread = Cutouts.empty(self.detectid, self.request, Status.NO_SHOT)
            return unread, Report(unreadable={path: str(error)})
        report.key = self._key(stamp, counts, fibers)
        return cutouts, report


class ShotPixels(Pixels):
    """The shot files that belong to the targets' detection files."""

    suits_workers = True

    def holds_rows(self, targets: Targets) -> Array:
        is_held = np.zeros(len(targets), bool)
        for _, positions in targets.by_file:
            is_held[positions] = True
        return is_held

    def check(self, targets: Targets, request: Request) -> None:
        targets.require_in_files()
        folders = []
        for file, _ in targets.by_file:
            file.require_columns(["shotid"])
            _ = file.fiber_finder
            folders += shot_folders(file.path, targets.places.shots)
        if folders and not any(map(holds_shots, folders)):
            raise InputError(
                f"There are no pixels to cut: no shot file (such as {shot_name(targets.shotid.max())}) is "
                f"in {' or '.join(map(str, dict.fromkeys(folders)))}. Name their folder with `shots=`, or "
                "stored cutouts with `cutouts=`. The public release has neither: use its published p_cnn."
            )

    def absent_files(self, targets: Targets) -> list[str]:
        """The first digit of an id is its release."""
        if not targets.places.spans_releases:
            return []
        needed = {3, 4, 5} & set(
            np.unique(targets.detectid[~targets.has_pixels & ~targets.not_lines] // 10**9).tolist()
        )
        for file in targets.places.open_files if needed else ():
            needed -= set(
                (file.read(["detectid"], np.arange(min(1, len(file))))["detectid"] // 10**9).tolist()
            )
        return [f"detect_hdr{digit}.h5" for digit in sorted(needed)]

    def tasks(self, targets: Targets, request: Request, workers: Workers) -> Iterator[Task]:
        size = max(1, PIXELS_PER_TASK // (request.height * request.width))
        for file, positions in targets.by_file:
            folders = shot_folders(file.path, targets.places.shots)
            in_file = _FibersInFile(file) if _workers_can_search(file, workers) else None
            for shot in groups(targets.shotid[positions]):
                shot = positions[shot]
                shot = shot[np.argsort(targets.detectid[shot], kind="stable")]
                for part in blocks(len(shot), size):
                    detectid = targets.detectid[shot[part]]
                    fibers = in_file or _FibersAtHand(file.fibers(detectid))
                    yield ShotTask(
                        shot[part], detectid, int(targets.shotid[shot[0]]), folders, fibers, request
                    )


def _workers_can_search(file: DetectionFile, workers: Workers) -> bool:
    """Whether each task should find its own fibres. If not, this process finds them for all."""
    finder = file.fiber_finder
    if finder.is_stale or (not finder.is_indexed and finder.nrows > _SLOW_TO_SCAN):
        log.warning(
            "%s: the index of /Fibers is stale or missing, so every run scans all %s of its rows. Rebuild it "
            "in PyTables: with Fibers.cols.detectid, call remove_index() and create_csindex()",
            file.path,
            f"{finder.nrows:,}",
        )
    is_searchable = finder.is_indexed and file.fiber_table.is_raw
    return is_searchable and workers.all_agree(functools.partial(file_stamp, file.path.absolute()))


def top_weights(targets: Targets) -> Array:
    """(n, 4): the shares of each target's brightest fibres, from ``/Fibers``; zeros if it has none there."""
    weights = np.zeros((len(targets), TOP_FIBERS), np.float32)
    for file, positions in targets.by_file:
        counts, fibers = file.fibers(targets.detectid[positions])
        ranked, _, shares = rank_fibers(counts, fibers["weight"])
        weights[positions[ranked]] = shares[:, :TOP_FIBERS]
    return weights
