"""Running tasks: here, in worker processes or on a Dask cluster, in one loop.

The pools of loky and of the standard library start threads behind the caller's back, and hang if one is
refused, as on a login node. They also run Python with the current folder first on its path. Here a worker
is one fresh interpreter and one socket. It never imports the caller's script, which so needs no ``__main__``
guard, and it inherits none of the caller's open files or locks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from multiprocessing import connection
from pathlib import Path
from typing import Any, TypeVar

from hetdex_cnn.core.errors import HetdexCnnError, InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.threads import allowed_cores, start_thread

_ENVIRONMENT = {
    **dict.fromkeys(
        ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"], "1"
    ),
    # glibc would keep freed memory for each of the threads that overlap reads, and so double a worker's size.
    "MALLOC_ARENA_MAX": "2",
}
#: A worker takes its path from the parent before it imports anything, and leaves Ctrl-C to the parent.
_WORKER = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    f"from {__name__} import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)


class NoWorkerError(Exception):
    """No worker could start, or a call or its result could not travel. The call itself is not to blame."""


class ProcessPool:
    """At most ``size`` single-threaded workers, started when needed. One that dies fails only its call."""

    def __init__(self, size: int) -> None:
        self._size = size
        #: By its socket: each worker's process, and the future of the call that it is working on.
        self._processes: dict[Any, subprocess.Popen] = {}
        self._busy: dict[Any, Future] = {}
        self._waiting: deque[tuple[Future, bytes]] = deque()

    def submit(self, call: Callable[[], Any]) -> Future:
        """Queue a call, which must return its errors and not raise them. `wait` brings its result."""
        import cloudpickle

        future: Future = Future()
        self._waiting.append((future, cloudpickle.dumps(call)))
        self._hand_out()
        return future

    def wait(self, futures: Collection[Future]) -> None:
        """Go on until one of the futures has finished."""
        while not any(future.done() for future in futures):
            for worker in connection.wait(list(self._busy)):
                self._receive(worker)
            self._hand_out()

    def shutdown(self) -> None:
        """Kill the workers, whatever they are doing."""
        for worker in list(self._processes):
            self._end(worker)

    def _hand_out(self) -> None:
        while self._waiting and len(self._busy) < self._size:
            try:
                idle = [worker for worker in self._processes if worker not in self._busy]
                worker = idle[0] if idle else self._start()
            except OSError as error:
                if self._busy:  # fewer workers do it all
                    self._size = len(self._busy)
                else:
                    self._waiting.popleft()[0].set_exception(NoWorkerError(error.strerror))
                continue
            self._busy[worker], call = self._waiting.popleft()
            with contextlib.suppress(OSError):  # it has died, as `_receive` will find
                worker.send_bytes(call)

    def _start(self) -> Any:
        ours, theirs = connection.Pipe()
        with theirs:
            self._processes[ours] = subprocess.Popen(
                [sys.executable, "-c", _WORKER, str(theirs.fileno()), str(os.getpid()), *_import_path()],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT,
            )
        return ours

    def _receive(self, worker: Any) -> None:
        future = self._busy.pop(worker)
        try:
            result = pickle.loads(worker.recv_bytes())
        except (EOFError, OSError):
            result = ChildProcessError(f"the worker ended with status {self._end(worker)}")
        except Exception as error:
            result = NoWorkerError(repr(error))
        if isinstance(result, NoWorkerError | ChildProcessError):
            future.set_exception(result)
        else:
            future.set_result(result)

    def _end(self, worker: Any) -> int:
        process = self._processes.pop(worker)
        process.kill()
        worker.close()
        return process.wait()


def _import_path() -> list[str]:
    """The parent's path. Its empty entry, the current folder, may have changed since the parent's imports."""
    home = str(Path(__file__).parents[2])
    return [str(entry or home) for entry in sys.path if entry or home not in sys.path]


def serve(socket: int, parent: int) -> None:
    """A worker's life: answer each call, and end with the parent."""
    import cloudpickle

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    start_thread(end_with_parent)  # without it, the worker ends when its call does
    with connection.Connection(socket) as caller, contextlib.suppress(EOFError, ConnectionError):
        while True:
            call = caller.recv_bytes()
            try:
                answer = cloudpickle.dumps(pickle.loads(call)())
            except Exception as error:
                answer = pickle.dumps(NoWorkerError(repr(error)))
            caller.send_bytes(answer)
            del answer


#: Anything that can be pickled, and called with no arguments.
Task = TypeVar("Task", bound=Callable[[], Any])


def _attempt(task: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """Runs in a worker. A task's own error comes back as a value, so a failed future means a lost worker."""
    try:
        return task(), None
    except Exception as error:
        return None, error


def _is_lost(future: Future) -> bool:
    """Of a finished future."""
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
        self._added: deque[Any] = deque()
        self._pool: Any
        if self._client:
            self._pool = self._client.get_executor(pure=False)
            self.callback(self._pool.shutdown, wait=False)
        else:
            self._pool = ProcessPool(self._processes)
            self.callback(self._pool.shutdown)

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

    def _wait(self, futures: Collection[Future]) -> list[Future]:
        """Those of the futures that have finished, once one has."""
        if self._client:
            wait(futures, return_when=FIRST_COMPLETED)
        else:
            self._pool.wait(futures)
        return [future for future in futures if future.done()]

    def _collect(self, running: dict[Future, Task], on_loss: Callable) -> Iterator[tuple[Task, Any]]:
        done = self._wait(running)
        if any(map(_is_lost, done)):
            done = [self._wait([future])[0] for future in running]  # so that a lost task is repeated alone
        for future in done:
            task = running.pop(future)
            yield task, self._repeat(task, future, on_loss) if _is_lost(future) else _result(future)

    def _repeat(self, task: Task, future: Future, on_loss: Callable[[Task, str], Any]) -> Any:
        """Run a lost task again on its own, where no other can have taken its memory."""
        for _ in range(2):
            self._check_workers(future)
            if self.run_here:
                return task()
            (future,) = self._wait([self._submit(task)])
            if not _is_lost(future):
                return _result(future)
        return on_loss(task, _cause(future))

    def _check_workers(self, lost: Future) -> None:
        """Make sure that the workers can run anything at all, so that no task is blamed for their fault."""
        if self.run_here:
            return
        if self._client and self._client.status != "running":
            raise InputError("The Dask scheduler is gone. Run again: finished work is kept.")
        if lost.cancelled() or not isinstance(lost.exception(), NoWorkerError):
            (lost,) = self._wait([self._submit(os.getpid)])
            if not _is_lost(lost):
                return
        if self._client:
            raise InputError(f"The Dask workers cannot run hetdex_cnn: {_cause(lost)}")
        warn(f"worker processes cannot start here ({_cause(lost)}), so this one does the work")
        self.run_here = True

    def _submit(self, task: Callable[[], Any]) -> Future:
        try:
            return self._pool.submit(functools.partial(_attempt, task))
        except Exception as error:  # the task cannot be pickled, or the cluster is gone
            failed: Future = Future()
            failed.set_exception(NoWorkerError(repr(error)))
            return failed


def _result(future: Future) -> Any:
    result, error = future.result()
    if error is not None:
        raise error
    return result


def _cause(future: Future) -> str:
    return "cancelled" if future.cancelled() else str(future.exception())[:200]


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
        warn(f"the scheduler at {address} has no workers yet; waiting for one")
    return client
