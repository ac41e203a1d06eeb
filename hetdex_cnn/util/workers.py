"""Running tasks: here, in worker processes or on a Dask cluster, in one loop."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from typing import Any, TypeVar

from hetdex_cnn.errors import HetdexCnnError, InputError
from hetdex_cnn.util.threads import allowed_cores

log = logging.getLogger(__name__)

#: Anything that can be pickled, and called with no arguments.
Task = TypeVar("Task", bound=Callable[[], Any])

_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"], "1"
)
_MEMORY_SETTINGS = {
    # glibc would keep freed memory for each of the threads that overlap reads, and so double a worker's size.
    "MALLOC_ARENA_MAX": "2",
    # Tasks differ in size, and loky would take a worker that has grown by 300 MB for one that leaks.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "4e9",
}


def _process_pool(workers: int) -> Any:
    """A `concurrent.futures` executor of single-threaded processes.

    loky starts fresh interpreters without importing the caller's script, so the script needs no
    ``__main__`` guard and the workers inherit none of its open files or locks.
    """
    import loky

    settings = _ONE_THREAD | _MEMORY_SETTINGS
    return loky.ProcessPoolExecutor(workers, initializer=_follow, initargs=(os.getpid(),), env=settings)


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and exit when it is gone."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _attempt(task: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """Runs in a worker. A task's own error comes back as a value, so a failed future means a lost worker."""
    try:
        return task(), None
    except Exception as error:
        return None, error


def _is_lost(future: Future) -> bool:
    wait([future])
    return future.cancelled() or future.exception() is not None


def _give_up(task: object, cause: str) -> Any:
    raise HetdexCnnError(f"A worker died twice on the same task ({cause}). Finished work is kept: run again.")


class Workers(ExitStack):
    """The workers of one run: ``jobs`` local processes, or those of the Dask cluster at ``scheduler``.

    With one job, and where processes cannot be started, the tasks run in this process.
    """

    def __init__(self, jobs: int | None = None, scheduler: str | None = None) -> None:
        super().__init__()
        self._client = _connect(scheduler, self) if scheduler else None
        self._processes = allowed_cores(jobs)
        self.run_here = self._client is None and self._processes == 1
        self._pool: Any = None
        self._added: deque[Any] = deque()
        self.callback(self._stop)

    def __len__(self) -> int:
        """How many tasks can run at once."""
        return max(1, sum(self._client.nthreads().values())) if self._client else self._processes

    def all_agree(self, question: Callable[[], Any]) -> bool:
        """Whether a function gives on every worker what it gives here, as when they see the same file."""
        if self._client is None:
            return True
        self._client.wait_for_workers(1)
        answer = question()
        return all(theirs == answer for theirs in self._client.run(question, on_error="return").values())

    def add(self, task: Callable[[], Any]) -> None:
        """Queue a further task while `run` is under way. It goes before those not yet taken."""
        self._added.append(task)

    def run(
        self, tasks: Iterable[Task], on_loss: Callable[[Task, str], Any] = _give_up
    ) -> Iterator[tuple[Task, Any]]:
        """Each task with its result, as they finish. A task's error is raised here.

        Only two tasks for each worker are in hand at a time, so that memory stays flat. A task whose
        worker dies is repeated. If it keeps killing workers, its result is ``on_loss(task, cause)``.
        """
        remaining = iter(tasks)
        running: dict[Future, Task] = {}
        capacity, counted = 0, -1.0
        while True:
            if time.monotonic() > counted + 1:  # a cluster may grow
                capacity, counted = 2 * len(self), time.monotonic()
            task = None
            if len(running) < capacity:
                task = self._added.popleft() if self._added else next(remaining, None)
            if task is not None and self.run_here:
                yield task, task()
            elif task is not None:
                running[self._submit(task)] = task
            elif running:
                yield from self._collect(running, on_loss)
            else:
                return

    def _collect(self, running: dict[Future, Task], on_loss: Callable) -> Iterator[tuple[Task, Any]]:
        done = wait(running, return_when=FIRST_COMPLETED).done
        if any(map(_is_lost, done)):
            done = wait(running).done  # one death fails every task in a local pool
        for future in done:
            task = running.pop(future)
            yield task, self._repeat(task, on_loss) if _is_lost(future) else _result(future)

    def _repeat(self, task: Task, on_loss: Callable[[Task, str], Any]) -> Any:
        """Run a lost task on its own, so that one that kills its worker takes no other with it."""
        for _ in range(2):
            self._restart()
            if self.run_here:
                return task()
            future = self._submit(task)
            if not _is_lost(future):
                return _result(future)
        return on_loss(task, _cause(future))

    def _restart(self) -> None:
        """Make sure that the workers can run anything at all, so that no task is blamed for their fault."""
        if self.run_here:
            return
        if self._client is None:
            self._stop()
        elif self._client.status != "running":
            raise InputError("The Dask scheduler is gone. Run again: finished work is kept.")
        probe = self._submit(os.getpid)
        if not _is_lost(probe):
            return
        if self._client is not None:
            raise InputError(f"The Dask workers cannot run hetdex_cnn: {_cause(probe)}")
        log.warning("worker processes cannot start here (%s), so this one does the work", _cause(probe))
        self.run_here = True

    def _submit(self, task: Callable[[], Any]) -> Future:
        try:
            if self._pool is None and self._client:
                self._pool = self._client.get_executor(pure=False)
            elif self._pool is None:
                self._pool = _process_pool(self._processes)
            return self._pool.submit(_attempt, task)
        except Exception as error:  # workers cannot start, or one has died since the last call
            failed: Future = Future()
            failed.set_exception(error)
            return failed

    def _stop(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None and self._client:
            pool.shutdown(wait=False)
        elif pool is not None:
            pool.shutdown(kill_workers=True)


def _result(future: Future) -> Any:
    result, error = future.result()
    if error is not None:
        raise error
    return result


def _cause(future: Future) -> str:
    return "cancelled" if future.cancelled() else repr(future.exception())[:200]


def _connect(address: str, stack: ExitStack) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError('`scheduler=` needs Dask: pip install "dask[distributed]".') from error
    try:
        client = stack.enter_context(Client(address, timeout=10, set_as_default=False))
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
    if not client.nthreads():
        log.warning("the scheduler at %s has no workers yet; waiting for one", address)
    return client
