"""The one loop that turns targets into columns, whatever the command.

`stream` splits the targets into tasks. Each task cuts its pixels and passes them through a `Step`, here or
in a worker, and comes back as columns. The callers differ only in the step, and in where the columns go.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from hetdex_cnn.core.aliases import Array, Progress, no_progress
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.resume import FinishedWork
from hetdex_cnn.core.status import Status, usable
from hetdex_cnn.core.threads import side_by_side
from hetdex_cnn.core.workers import Workers
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.cutouts.tasks import Report, Task

log = logging.getLogger(__name__)

Columns = dict[str, Array]

#: The most that is returned as one batch in memory: 1.6 million cutouts with their fibres take 30 GB.
LARGEST_BATCH = 64 << 30
#: Work is counted in rows. Opening a shot costs as much as this many; starting workers, as this many.
_SHOT_COST, _WORTH_WORKERS = 40, 3000
#: The most work that goes to a worker at a time.
_BUNDLE_COST = 2500
#: How many of a bundle's shots are read at once from storage that makes them wait.
_SHOTS_AT_ONCE = 4
_MOST_WARNINGS = 10


class Step:
    """What is made of each task's cutouts. This one gives their own arrays; a subclass scores them."""

    #: What its columns depend on, besides the pixels.
    key: object = None

    def __call__(self, cutouts: Cutouts, jobs: int | None) -> Columns:
        return cutouts.arrays()

    def for_workers(self) -> Step | None:
        """A copy to send with each task; None if the step must stay in this process."""
        return self


@dataclass
class _Bundle:
    """Tasks that go to one worker together, and the step that it puts their cutouts through."""

    tasks: list[Task]
    step: Step
    jobs: int | None

    def _run(self, task: Task) -> tuple[Columns, Report]:
        cutouts, report = task.cut()
        return self.step(cutouts, self.jobs), report

    def __iter__(self) -> Iterator[tuple[Columns, Report]]:
        """The tasks' results in order. Once one has waited for the storage, the others overlap."""
        remaining = iter(self.tasks)
        for task in remaining:
            columns, report = self._run(task)
            yield columns, report
            if report.storage_is_slow:
                for later in self.tasks:
                    later.storage_is_slow = True
                yield from side_by_side(self._run, remaining, _SHOTS_AT_ONCE, ahead=len(self.tasks))

    def __call__(self) -> list[tuple[Columns, Report]]:
        return list(self)


def _bundled(tasks: Iterable[Task], most_cost: float) -> Iterator[list[Task]]:
    bundle: list[Task] = []
    cost = 0
    for task in tasks:
        cost += len(task.positions) + _SHOT_COST
        if bundle and cost > most_cost:
            yield bundle
            bundle, cost = [], len(task.positions) + _SHOT_COST
        bundle.append(task)
    if bundle:
        yield bundle


@dataclass
class Stream:
    """One pass over some targets. Iterating gives positions among them and their columns, in any order."""

    targets: Targets
    request: Request
    step: Step = field(default_factory=Step)
    jobs: int | None = None
    scheduler: str | None = None
    progress: Progress = no_progress
    #: Where finished tasks are saved, so that a killed run resumes.
    saved: FinishedWork | None = None

    #: The input files that were missing or unreadable, and why.
    unreadable: dict[str, str] = field(default_factory=dict, init=False)
    #: How many rows an earlier run had finished.
    reused: int = field(default=0, init=False)

    def __iter__(self) -> Iterator[tuple[Array, Columns]]:
        targets, done = self.targets, 0
        for name in targets.pixels.absent_files(targets):
            self._note_unreadable(
                name, f"{name} was not found under the survey's folder, so its ids have no pixels"
            )
        self.progress(done, len(targets))
        work = len(targets)
        if targets.pixels.suits_workers:
            work += _SHOT_COST * len(np.unique(targets.shotid))
        with self._workers(work) as workers:
            for positions, columns in itertools.chain(self._without_pixels(), self._results(workers, work)):
                yield positions, columns
                done += len(positions)
                self.progress(done, len(targets))

    def _workers(self, work: int) -> Workers:
        if not self.targets.pixels.suits_workers:
            return Workers(1)
        is_small = self.jobs is None and work < _WORTH_WORKERS
        return Workers(1 if is_small else self.jobs, self.scheduler)

    def _without_pixels(self) -> Iterator[tuple[Array, Columns]]:
        absent = np.flatnonzero(~self.targets.has_pixels)
        for part in blocks(len(absent), 4096):
            blanks = Cutouts.empty(self.targets.detectid[absent[part]], self.request, Status.MISSING)
            yield absent[part], self.step(blanks, 1)

    def _results(self, workers: Workers, work: int) -> Iterator[tuple[Array, Columns]]:
        tasks = self.targets.pixels.tasks(self.targets, self.request, workers)
        if self.saved is not None and self.saved.exists():
            unfinished = []
            for task in tasks:
                key = task.key()
                if key is not None and (columns := self.saved.get((self.step.key, key))):
                    self.reused += len(task.positions)
                    yield task.positions, columns
                else:
                    unfinished.append(task)
            tasks = iter(unfinished)
        portable = self.step.for_workers()
        for task, columns, report in self._run(tasks, portable or Step(), workers, work):
            if portable is None:  # the task has only cut
                cutouts = Cutouts.of(
                    columns, sn=self.targets.sn[task.positions], simulated=self.targets.simulated
                )
                columns = self.step(cutouts, self.jobs)
            self._take_report(report, columns)
            yield task.positions, columns

    def _run(
        self, tasks: Iterator[Task], step: Step, workers: Workers, work: int
    ) -> Iterator[tuple[Task, Columns, Report]]:
        def on_loss(bundle: _Bundle, cause: str) -> list[tuple[Columns, Report]]:
            """Try a bundle's tasks one by one. One that kills every worker has met a damaged shot file."""
            if len(bundle.tasks) > 1:
                for task in bundle.tasks:
                    workers.add(_Bundle([task], step, 1))
                return []
            (task,) = bundle.tasks
            unread = Cutouts.empty(task.detectid, self.request, Status.NO_SHOT)
            reason = f"each worker that reads {task.name} crashes or runs out of memory: {cause}"
            return [(step(unread, 1), Report(unreadable={task.name: reason}))]

        finished: Iterable[tuple[_Bundle, Iterable[tuple[Columns, Report]]]]
        if workers.run_here:
            bundles = (_Bundle(some, step, self.jobs) for some in _bundled(tasks, _BUNDLE_COST))
            finished = ((bundle, bundle) for bundle in bundles)  # so that each task is saved as it ends
        else:
            most_cost = min(_BUNDLE_COST, work / 4 / len(workers))
            finished = workers.run((_Bundle(some, step, 1) for some in _bundled(tasks, most_cost)), on_loss)
        for bundle, results in finished:
            for (columns, report), task in zip(results, bundle.tasks, strict=False):
                yield task, columns, report

    def _take_report(self, report: Report, columns: Columns) -> None:
        for name, reason in report.unreadable.items():
            self._note_unreadable(name, reason)
        for warning in report.warnings:
            log.warning("%s", warning)
        if self.saved is not None and report.key is not None:
            self.saved.put((self.step.key, report.key), columns)

    def _note_unreadable(self, name: str, reason: str) -> None:
        if name not in self.unreadable:
            self.unreadable[name] = reason
            log.log(
                logging.WARNING if len(self.unreadable) <= _MOST_WARNINGS else logging.DEBUG, "%s", reason
            )


def gather(
    targets: Targets,
    request: Request,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Cutouts:
    """All the targets' cutouts as one batch."""
    targets.check(request)
    request = targets.pixels.fit(request)
    size = 4 * len(targets) * request.height * (request.width + 4 * request.fiber_width)
    if size > LARGEST_BATCH:
        raise InputError(
            f"These cutouts would take {size >> 30} GB of memory. Select fewer, or write them to a file."
        )
    batch = Cutouts.empty(targets.detectid.copy(), request)
    for positions, arrays in Stream(targets, request, Step(), jobs, scheduler, progress):
        for name, values in arrays.items():
            if name not in ("detectid", "sn"):
                getattr(batch, name)[positions] = values
    if batch.weights is not None and usable(batch.status).any() and not batch.weights.any():
        batch.weights = None  # the stored cutouts have none
    return dataclasses.replace(batch, sn=targets.sn, **targets.origin)
