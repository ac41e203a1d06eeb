"""How many cores we may use, and worker processes that never outlive their parent."""

from __future__ import annotations

import os
import signal
import threading
import time
from typing import Any

from hetdex_cnn.util.threads import allowed_cores  # noqa: F401

_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"], "1"
)


def process_pool(workers: int) -> Any:
    """A `concurrent.futures` executor of single-threaded processes.

    loky starts fresh interpreters without importing the caller's script, so the script needs no
    ``__main__`` guard and the workers inherit none of its open files or locks.
    """
    import loky

    return loky.ProcessPoolExecutor(workers, initializer=_follow, initargs=(os.getpid(),), env=_ONE_THREAD)


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and exit when it is gone."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
