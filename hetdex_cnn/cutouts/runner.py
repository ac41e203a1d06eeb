"""The one runner of tasks on pixels: on the workers, resumably, and overlapped where the storage is slow."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hetdex_cnn.core.aliases import Columns
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.resume import FinishedWork, file_stamp, fingerprint, read_unchanged
from hetdex_cnn.core.threads import one_blas_thread, side_by_side
from hetdex_cnn.core.workers import Workers
from hetdex_cnn.survey.paths import find_shot

#: Work is counted in rows to cut. Opening a shot costs as much as this many; starting workers, as this many.
SHOT_COST, _WORTH_WORKERS = 40, 3000
#: The most work that goes to a worker at a time.
_BUNDLE_COST = 2500
#: How many of a bundle's shots are read at once from storage that makes them wait.
_SHOTS_AT_ONCE = 4
_MOST_WARNINGS = 10


class TaskResult(NamedTuple):
    """What comes back from a task."""

    #: None if its file could not be used; ``problem`` then says why.
    columns: Columns | None
    #: All that the columns depend on; None if they must not be saved for a later run.
    key: object = None
    #: The file's name, and what the user should hear of it.
    problem: tuple[str, str] | None = None
    storage_is_slow: bool = False


class Task(ABC):
    """One self-contained piece of a run."""

    #: Its share of the work, in rows to cut.
    cost: int

    @property
    @abstractmethod
    def name(self) -> str:
        """The file that it reads."""

    @abstractmethod
    def key(self) -> object:
        """The `TaskResult.key` that `run` would give now, without reading any pixels."""

    @abstractmethod
    def run(self, jobs: int | None, storage_is_slow: bool) -> TaskResult:
        """Do it, on so many cores. A file that cannot be read costs its rows, and is no error."""


@dataclass(eq=False)
class ShotTask(Task):
    """``work`` on one shot file, as ``opener`` opens it. It can be pickled."""

    folders: Sequence[Path]
    shotid: int
    opener: Callable[[str], Any]
    work: Callable[[Any], Any]
    #: All that the result depends on, besides the file.
    inputs: Any
    cost: int

    @functools.cached_property
    def name(self) -> str:
        return str(find_shot(list(self.folders), self.shotid))

    def prepare(self) -> None:
        """For a subclass: complete ``work`` and ``inputs``. What fails here is not the shot's fault."""

    def finish(self, result: Any, jobs: int | None) -> TaskResult:
        """For a subclass: what is made of the result, once the file is closed."""
        return TaskResult(result)

    def key(self) -> object:
        self.prepare()
        return fingerprint(file_stamp(self.name), self.inputs)

    def run(self, jobs: int | None, storage_is_slow: bool) -> TaskResult:
        def read() -> tuple[Any, bool]:
            with self.opener(self.name) as file, one_blas_thread():
                if storage_is_slow:
                    file.reader.use_threads()
                return self.work(file), file.reader.needs_threads

        self.prepare()
        try:
            (result, is_slow), stamp = read_unchanged(self.name, read)
        except InputError as error:
            return TaskResult(None, problem=(self.name, str(error)))
        return self.finish(result, jobs)._replace(
            key=fingerprint(stamp, self.inputs), storage_is_slow=is_slow
        )


SomeTask = TypeVar("SomeTask", bound=Task)


@dataclass
class _Bundle:
    """Tasks that go to one worker together."""

    tasks: list[Any]
    jobs: int | None

    def __iter__(self) -> Iterator[TaskResult]:
        """Their outcomes in order. Once one has waited for the storage, the others overlap."""
        remaining = iter(self.tasks)
        for task in remaining:
            yield (outcome := task.run(self.jobs, False))
            if outcome.storage_is_slow:
                yield from side_by_side(
                    lambda later: later.run(self.jobs, True), remaining, _SHOTS_AT_ONCE, len(self.tasks)
                )

    def __call__(self) -> list[TaskResult]:
        return list(self)


def _bundled(tasks: Iterable[Task], most_cost: float, jobs: int | None) -> Iterator[_Bundle]:
    bundle, cost = _Bundle([], jobs), 0
    for task in tasks:
        if bundle.tasks and cost + task.cost > most_cost:
            yield bundle
            bundle, cost = _Bundle([], jobs), 0
        bundle.tasks.append(task)
        cost += task.cost
    if bundle.tasks:
        yield bundle


class Runner(ExitStack):
    """Runs tasks whose ``cost`` adds up to about ``work``, and keeps their results in ``saved``.

    Little work is done in this process, unless ``jobs`` asks for workers; so is any, if it must
    ``stay_here``.
    """

    def __init__(
        self,
        work: float,
        jobs: int | None,
        scheduler: str | None = None,
        saved: FinishedWork | None = None,
        *,
        stay_here: bool = False,
    ) -> None:
        super().__init__()
        is_small = jobs is None and work < _WORTH_WORKERS
        self.workers = self.enter_context(
            Workers(1) if stay_here else Workers(1 if is_small else jobs, scheduler)
        )
        self._work, self._jobs, self._saved = work, jobs, saved
        #: The files that could not be used, each with the reason.
        self.unusable: dict[str, str] = {}

    def run(
        self, tasks: Iterable[SomeTask], then: Callable[[SomeTask, Columns], Columns] | None = None
    ) -> Iterator[tuple[SomeTask, Columns | None, bool]]:
        """As they finish: each task, its columns or None, and whether an earlier run had made them.

        ``then`` is a last step that must be taken in this process, before the columns are saved.
        """
        if self._saved is not None and self._saved.exists():
            unfinished = []
            for task in tasks:
                if (key := task.key()) is not None and (columns := self._saved.get(key)):
                    yield task, columns, True
                else:
                    unfinished.append(task)
            tasks = unfinished
        for task, outcome in self._outcomes(tasks):
            columns = outcome.columns
            if outcome.problem and columns is None:
                self.note_unusable(*outcome.problem)
            elif outcome.problem:
                warn(outcome.problem[1])
            if columns is not None:
                columns = columns if then is None else then(task, columns)
                if self._saved is not None and outcome.key is not None:
                    self._saved.put(outcome.key, columns)
            yield task, columns, False

    def in_order(self, tasks: Sequence[SomeTask]) -> Iterator[tuple[SomeTask, Columns | None, bool]]:
        """`run`, in the order of the tasks. Only some are in hand at a time, so that memory stays flat."""
        for part in blocks(len(tasks), 16 * len(self.workers)):
            early, finishing = {}, self.run(tasks[part])
            for task in tasks[part]:
                while task not in early:
                    result = next(finishing)
                    early[result[0]] = result
                yield early.pop(task)

    def _outcomes(self, tasks: Iterable[SomeTask]) -> Iterator[tuple[SomeTask, TaskResult]]:
        finished: Iterable[tuple[_Bundle, Iterable[TaskResult]]]
        if self.workers.run_here:  # a bundle gives each outcome as it comes, so that it is saved at once
            finished = ((bundle, bundle) for bundle in _bundled(tasks, _BUNDLE_COST, self._jobs))
        else:
            most_cost = min(_BUNDLE_COST, self._work / 4 / len(self.workers))
            finished = self.workers.run(_bundled(tasks, most_cost, 1), self._after_loss)
        for bundle, outcomes in finished:
            for outcome, task in zip(outcomes, bundle.tasks, strict=False):
                yield task, outcome

    def _after_loss(self, bundle: _Bundle, cause: str) -> list[TaskResult]:
        """Try a bundle's tasks one by one. One that kills every worker has met a damaged shot file."""
        if len(bundle.tasks) > 1:
            for task in bundle.tasks:
                self.workers.add(_Bundle([task], 1))
            return []
        name = bundle.tasks[0].name
        return [
            TaskResult(
                None, problem=(name, f"each worker that reads {name} crashes or runs out of memory: {cause}")
            )
        ]

    def note_unusable(self, name: str, reason: str) -> None:
        """Record a file that cannot be used. Only the first few get a warning of their own."""
        if name not in self.unusable:
            self.unusable[name] = reason
            if len(self.unusable) <= _MOST_WARNINGS:
                warn(reason)
