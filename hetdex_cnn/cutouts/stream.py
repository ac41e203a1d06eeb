"""The one loop that turns targets into columns, whatever the command.

Each task cuts its pixels and passes them through a `Step`, here or in a worker, and comes back as columns.
The callers differ only in the step, and in where the columns go.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, Columns, Progress, no_progress
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.resume import FinishedWork
from hetdex_cnn.core.status import Status, usable
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.cutouts.runner import SHOT_COST, Runner
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.cutouts.tasks import Cutting, Step, absent_files, cutting_tasks, require_pixels

#: The most that is returned as one batch in memory: 1.6 million cutouts with their fibres take 30 GB.
LARGEST_BATCH = 64 << 30


@dataclass(frozen=True)
class RunOptions:
    """How a run is carried out. None of it changes a result."""

    device: str | None = None
    jobs: int | None = None
    scheduler: str | None = None
    progress: Progress = no_progress
    #: Where finished tasks are saved, so that a killed run resumes.
    saved: FinishedWork | None = None


def nearest_request(targets: Targets, request: Request) -> Request:
    """``request``, less what the targets' stored cutouts do not hold."""
    return request if targets.sources.stored is None else targets.sources.stored.fit(request)


@dataclass
class Stream:
    """One pass over some targets. Iterating gives positions among them and their columns, in any order."""

    targets: Targets
    request: Request
    step: Step
    options: RunOptions
    #: The input files that were missing or unreadable, and why.
    unreadable: dict[str, str] = field(default_factory=dict, init=False)
    #: How many rows an earlier run had finished.
    reused: int = field(default=0, init=False)

    def __iter__(self) -> Iterator[tuple[Array, Columns]]:
        targets, options, done = self.targets, self.options, 0
        options.progress(done, len(targets))
        is_stored = targets.sources.stored is not None
        work = 0 if is_stored else len(targets) + SHOT_COST * len(np.unique(targets.shotid))
        with Runner(work, options.jobs, options.scheduler, options.saved, stay_here=is_stored) as runner:
            self.unreadable = runner.unusable
            for name in absent_files(targets):
                reason = f"{name} was not found under the survey's folder, so its ids have no pixels"
                runner.note_unusable(name, reason)
            for positions, columns in self._pieces(runner):
                yield positions, columns
                done += len(positions)
                options.progress(done, len(targets))

    def _pieces(self, runner: Runner) -> Iterator[tuple[Array, Columns]]:
        targets, request = self.targets, nearest_request(self.targets, self.request)

        def without_pixels(positions: Array, status: Status) -> Columns:
            return self.step(Cutouts.empty(targets.detectid[positions], self.request, status), 1)

        def step_here(task: Any, arrays: Columns) -> Columns:
            return self.step(Cutouts.of(arrays, sn=targets.sn[task.positions], **origin), self.options.jobs)

        absent = np.flatnonzero(~targets.has_pixels)
        for part in blocks(len(absent), 4096):
            yield absent[part], without_pixels(absent[part], Status.MISSING)
        portable, origin = self.step.for_workers(), targets.origin
        tasks = cutting_tasks(targets, Cutting(request, portable or Step(), self.step.key), runner.workers)
        for task, columns, was_saved in runner.run(tasks, None if portable else step_here):
            self.reused += len(task.positions) * was_saved
            yield (
                task.positions,
                without_pixels(task.positions, Status.NO_SHOT) if columns is None else columns,
            )


def gather(
    targets: Targets,
    request: Request,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Cutouts:
    """All the targets' cutouts as one batch."""
    require_pixels(targets, request)
    request = nearest_request(targets, request)
    size = 4 * len(targets) * request.height * (request.width + 4 * request.fiber_width)
    if size > LARGEST_BATCH:
        raise InputError(
            f"These cutouts would take {size >> 30} GB of memory. Select fewer, or write them to a file."
        )
    batch = Cutouts.empty(targets.detectid.copy(), request)
    for positions, arrays in Stream(targets, request, Step(), RunOptions(None, jobs, scheduler, progress)):
        for name, values in arrays.items():
            if name not in ("detectid", "sn"):
                getattr(batch, name)[positions] = values
    if batch.weights is not None and usable(batch.status).any() and not batch.weights.any():
        batch.weights = None  # the stored cutouts have none
    return dataclasses.replace(batch, sn=targets.sn, **targets.origin)
