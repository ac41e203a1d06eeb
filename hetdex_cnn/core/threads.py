"""How many cores we may use, and the one place where work is handed to threads.

A login node limits a user's threads, so any start may be refused. That costs time and nothing else: work
that no thread has taken is done by the caller.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

#: The most reads that wait for the storage at one time.
READERS = 32


def allowed_cores(jobs: int | None = None) -> int:
    """``jobs`` if given; else the least of the CPU affinity, the cgroup's quota and Slurm's allocation."""
    if jobs is not None:
        if jobs < 1:
            raise InputError(f"`jobs=` must be 1 or more, not {jobs}.")
        return jobs
    slurm = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if slurm.isdigit() and int(slurm):
        return min(_visible_cores(), int(slurm))
    return _visible_cores()


@functools.cache
def _visible_cores() -> int:
    import loky

    return int(loky.cpu_count())


class _BlasLimit:
    """BLAS's thread count belongs to the process. The first user lowers it, and the last restores it."""

    def __init__(self) -> None:
        from threadpoolctl import ThreadpoolController

        # glibc maps and unmaps each large array, at a third of our time, until it has freed a larger one.
        np.empty(30 << 20, np.uint8)
        self._blas = ThreadpoolController().select(user_api="blas")
        self._users = 0
        self._limit: Any = None

    def enter(self) -> None:
        if self._users == 0:
            self._limit = self._blas.limit(limits=1)
        self._users += 1

    def leave(self) -> None:
        self._users -= 1
        if self._users == 0:
            self._limit.restore_original_limits()


_blas_limit = functools.cache(_BlasLimit)
_blas_lock = threading.Lock()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS on one thread, and afterwards on those that it had. Our products are too small to share out."""
    with _blas_lock:
        _blas_limit().enter()
    try:
        yield
    finally:
        with _blas_lock:
            _blas_limit().leave()


def start_thread(work: Callable[[], object]) -> threading.Thread | None:
    """A daemon thread that does ``work``; None if no thread may start."""
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def startable_threads(wanted: int) -> int:
    """How many of ``wanted`` threads may run now, this one included.

    Ask before giving a number to compiled code. OpenMP ends the process if one of its threads is refused.
    """
    _retire_readers()
    counted = threading.Event()
    started = list(filter(None, [start_thread(counted.wait) for _ in range(wanted - 1)]))
    counted.set()
    for thread in started:
        thread.join()
    return 1 + len(started)


def _offer(pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Future[Result] | None:
    """The future of ``work`` in a pool; or None, if no thread will ever begin it.

    ``submit`` queues its work before it starts a thread, so work that it refuses may still run. We make the
    future ourselves, to be able to cancel that.
    """
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    try:
        pool.submit(run)
    except RuntimeError:
        if future.cancel():
            return None
    return future


def side_by_side(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int | None = None
) -> Iterator[Result]:
    """``work`` on each item, on some threads, with the results in order.

    At most ``ahead`` items, by default one for each thread, are in hand before their result is asked for.
    """
    pool = ThreadPoolExecutor(threads)

    def begin(item: Item) -> Future[Result]:
        future = _offer(pool, functools.partial(work, item))
        if future is None:
            future = Future()
            future.set_result(work(item))
        return future

    futures = map(begin, items)
    try:
        in_hand = deque(itertools.islice(futures, ahead or threads))
        while in_hand:
            result = in_hand.popleft().result()
            in_hand.extend(itertools.islice(futures, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


def in_threads(work: Callable[[slice], Result], n: int, size: int, jobs: int | None) -> list[Result]:
    """``work`` on each block of ``size`` in ``range(n)``, on the allowed cores."""
    parts = list(blocks(n, size))
    with one_blas_thread():
        if len(parts) <= 1 or allowed_cores(jobs) == 1:
            return [work(part) for part in parts]
        return list(side_by_side(work, parts, allowed_cores(jobs), ahead=len(parts)))


#: Starting a thread takes a tenth as long as a slow read, so the threads that read are kept.
_readers: list[ThreadPoolExecutor] = []
_readers_lock = threading.Lock()
os.register_at_fork(after_in_child=_readers.clear)


def _retire_readers() -> None:
    with _readers_lock:
        while _readers:
            _readers.pop().shutdown(wait=False)


def overlapped(read: Callable[[Item], None], items: list[Item]) -> None:
    """``read`` each item, many at a time. No thread is still at it when this returns or raises."""
    shared = iter(items)

    def work() -> None:
        for item in shared:
            read(item)

    with _readers_lock:
        if not _readers:
            _readers.append(ThreadPoolExecutor(READERS - 1, "hetdex-cnn-reader"))
        pool = _readers[0]
    helpers: list[Future[None]] = []
    try:
        for _ in items[1:READERS]:
            if (helper := _offer(pool, work)) is None:
                _retire_readers()  # threads are scarce, so these must not be kept from other work
                break
            helpers.append(helper)
        work()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
