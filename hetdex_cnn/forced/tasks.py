"""Running pieces of work on shot files: on the workers, in a fixed order, and resumably."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.resume import FinishedWork, file_stamp, read_unchanged
from hetdex_cnn.core.threads import one_blas_thread
from hetdex_cnn.core.workers import Workers

log = logging.getLogger(__name__)

Arrays = dict[str, Array]
#: A task's result, and the stamp of the file from which it came.
Finished = tuple[Arrays, tuple[int, ...]]
_MOST_WARNINGS = 10


@dataclass(frozen=True, eq=False)
class ShotTask:
    """Work on one shot file. It can be pickled."""

    path: str
    work: Callable[[], Arrays]
    #: All that its result depends on, besides the file.
    inputs: tuple

    def __call__(self) -> Finished | str:
        """The result, or why the shot cannot be used."""
        try:
            with one_blas_thread():
                return read_unchanged(self.path, self.work)
        except InputError as error:
            return str(error)


class ShotRunner:
    """Runs `ShotTask` lists on ``workers``, and keeps their results in ``saved`` for a later run."""

    def __init__(self, workers: Workers, saved: FinishedWork | None = None) -> None:
        self._workers = workers
        self._saved = saved
        #: The shot files that could not be used, each with the reason.
        self.unusable: dict[str, str] = {}

    def run(self, tasks: Sequence[ShotTask]) -> Iterator[tuple[Arrays | None, bool]]:
        """For each task in turn: its result, or None if its shot is unusable; and whether it was saved."""
        unsaved = dict.fromkeys(task for task in tasks if self._load(task) is None)
        finishing = self._workers.run(
            unsaved, lambda task, cause: f"each worker that reads {task.path} dies: {cause}"
        )
        early: dict[ShotTask, Arrays | None] = {}
        for task in tasks:
            if task not in unsaved:
                saved = self._load(task)  # None if the file has changed since we looked
                yield (self._take(task, task()), False) if saved is None else (saved, True)
                continue
            while task not in early:
                finished, outcome = next(finishing)
                early[finished] = self._take(finished, outcome)
            yield early.pop(task), False

    def _load(self, task: ShotTask) -> Arrays | None:
        return None if self._saved is None else self._saved.get((file_stamp(task.path), task.inputs))

    def _take(self, task: ShotTask, outcome: Finished | str) -> Arrays | None:
        if isinstance(outcome, str):
            if task.path not in self.unusable:
                log.log(
                    logging.WARNING if len(self.unusable) < _MOST_WARNINGS else logging.DEBUG, "%s", outcome
                )
                self.unusable[task.path] = outcome
            return None
        result, stamp = outcome
        if self._saved is not None:
            self._saved.put((stamp, task.inputs), result)
        return result
