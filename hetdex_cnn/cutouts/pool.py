"""Running tasks: here, in worker processes or on a Dask cluster, through one executor interface."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from typing import Any

import numpy as np

from hetdex_cnn.cutouts.batch import Cutouts, Request, Task
from hetdex_cnn.cutouts.source import Targets
from hetdex_cnn.errors import HetdexCnnError, InputError
from hetdex_cnn.status import Status
from hetdex_cnn.util.workers import allowed_cores, process_pool

log = logging.getLogger(__name__)

#: Starting workers takes as long as cutting this many detections; opening a shot, as long as this many.
_WORTH_WORKERS, _SHOT_COST = 3000, 60
_TRIES = 2


def attempt(task: Task) -> Cutouts | str:
    """A task's cutouts, or why its shot file could not be read."""
    try:
        return task.run()
    except (HetdexCnnError, OSError, RuntimeError, KeyError) as error:  # h5py raises the last three on damage
        if task.shot is None:
            raise
        return str(error) if isinstance(error, HetdexCnnError) else f"{task.shot} cannot be read: {error}"


class Workers(ExitStack):
    """Cuts pixels for a run. ``failures`` gathers the files that could not be read, with the reason."""

    def __init__(self, candidates: Targets, jobs: int | None = None, scheduler: str | None = None) -> None:
        super().__init__()
        self.failures = dict.fromkeys(candidates.absent_files, "not found")
        for name in self.failures:
            log.warning("%s was not found under the survey's folder, so its ids have no pixels", name)
        self._size = allowed_cores(jobs)
        self._client = _connect(scheduler, self) if scheduler else None
        self._pool: Any = None
        work = len(candidates) + _SHOT_COST * np.count_nonzero(np.diff(candidates.shotid))
        self._remote = bool(scheduler) or (self._size > 1 and (jobs is not None or work >= _WORTH_WORKERS))
        self.callback(self._stop)

    def _stop(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(**({"wait": False} if self._client else {"kill_workers": True}))
            self._pool = None

    def _submit(self, task: Task) -> Future:
        if self._pool is None:
            self._pool = self._client.get_executor(pure=False) if self._client else process_pool(self._size)
        try:
            return self._pool.submit(attempt, Task(task.positions[:0], task.run, shot=task.shot))
        except Exception as error:  # a worker has died since the last call
            failed: Future = Future()
            failed.set_exception(error)
            return failed

    def _capacity(self) -> int:
        """Tasks in hand: enough to keep every worker busy, and no more, so that memory stays flat."""
        return 2 * max(1, sum(self._client.nthreads().values()) if self._client else self._size)

    def run(self, tasks: Iterable[Task], request: Request) -> Iterator[tuple[Task, Cutouts]]:
        """Each task with its cutouts, as they finish."""
        pending: dict[Future, Task] = {}
        for task in tasks:
            if not (task.shot and self._remote):
                yield self._outcome(task, attempt(task), request)
                continue
            pending[self._submit(task)] = task
            while len(pending) >= self._capacity():
                yield from self._collect(pending, request)
        while pending:
            yield from self._collect(pending, request)

    def _collect(self, pending: dict[Future, Task], request: Request) -> Iterator[tuple[Task, Cutouts]]:
        done = wait(pending, return_when=FIRST_COMPLETED).done
        if any(map(_lost, done)):
            done = wait(pending).done  # one death fails every task in a local pool
        for future in done:
            task = pending.pop(future)
            yield self._outcome(task, self._again(task) if _lost(future) else future.result(), request)

    def _again(self, task: Task) -> Cutouts | str:
        """Repeat a lost task on its own, so that one that kills its worker takes no other with it."""
        for _ in range(_TRIES):
            if self._client is None:
                self._stop()
            elif self._client.status != "running":
                raise InputError("The Dask scheduler is gone. Run again: finished shots are kept.")
            future = self._submit(task)
            if not _lost(future):
                return future.result()
        return (
            f"{task.shot} stops every worker that reads it: {future.cancelled() or future.exception()!r:.200}"
        )

    def _outcome(self, task: Task, result: Cutouts | str, request: Request) -> tuple[Task, Cutouts]:
        if isinstance(result, Cutouts):
            return task, result
        if task.shot not in self.failures:
            self.failures[str(task.shot)] = result
            log.log(logging.WARNING if len(self.failures) <= 10 else logging.DEBUG, "%s", result)
        return task, Cutouts.empty(np.zeros(len(task.positions), np.int64), request, Status.NO_SHOT)


def _lost(future: Future) -> bool:
    wait([future])
    return future.cancelled() or future.exception() is not None


def _connect(address: str, stack: ExitStack) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError('--scheduler needs Dask: pip install "dask[distributed]".') from error
    try:
        client = stack.enter_context(Client(address, timeout=10, set_as_default=False))
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
    if not client.nthreads():
        log.warning("the scheduler at %s has no workers yet; waiting for one", address)
    return client
