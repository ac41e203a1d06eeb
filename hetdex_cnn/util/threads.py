"""How many cores we may use, and sharing array work among them."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from hetdex_cnn.errors import InputError
from hetdex_cnn.util.arrays import blocks

Result = TypeVar("Result")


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


def in_threads(work: Callable[[slice], Result], n: int, size: int, jobs: int | None) -> list[Result]:
    """``work`` on each block of ``size`` in ``range(n)``, on the allowed cores."""
    parts = list(blocks(n, size))
    with one_blas_thread():
        if len(parts) <= 1 or allowed_cores(jobs) == 1:
            return [work(part) for part in parts]
        with ThreadPoolExecutor(allowed_cores(jobs)) as pool:
            return list(pool.map(work, parts))
