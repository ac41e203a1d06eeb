"""Worker processes that need no thread, lock or helper process of the parent's.

The pools of loky and of the standard library start threads behind the caller's back, and hang if one is
refused, as on a login node. They also run Python with the current folder first on its path. Here a worker
is one fresh interpreter and one socket. It never imports the caller's script, which so needs no ``__main__``
guard, and it inherits none of the caller's open files or locks.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from multiprocessing import connection
from pathlib import Path
from typing import Any

from hetdex_cnn.util.threads import start_thread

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
