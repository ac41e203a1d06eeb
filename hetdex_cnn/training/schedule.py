"""Many folds on the allowed cores. They take turns, so that three folds keep two cores busy."""

from __future__ import annotations

import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from pathlib import Path

import numpy as np

from hetdex_cnn.errors import HetdexCnnError
from hetdex_cnn.training.fitting import Examples, Fit
from hetdex_cnn.util.workers import process_pool

_TURN_SECONDS = 1.0


def _turn(pickled: bytes, folder: Path) -> bytes:
    """Runs in a worker. As bytes, a fit's tensors are copied rather than put in shared memory."""
    fit = pickle.loads(pickled)
    fit.advance(
        Examples(*(np.load(folder / f"{name}.npy", mmap_mode="r") for name in Examples._fields)),
        _TURN_SECONDS,
    )
    return pickle.dumps(fit)


def take_turns(
    numbers: list[int], start: Callable[[int], Fit], examples: Examples, workers: int
) -> Iterator[tuple[int, Fit]]:
    """Each numbered fit after each of its turns, until all have finished. Earlier ones finish first."""
    if workers == 1:
        for number in numbers:
            fit = start(number)
            while not fit.finished:
                fit.advance(examples, _TURN_SECONDS)
                yield number, fit
        return
    with tempfile.TemporaryDirectory(prefix="hetdex-cnn-") as folder:
        for name, values in examples._asdict().items():
            np.save(Path(folder, f"{name}.npy"), values)
        pool, waiting = process_pool(workers), deque(numbers)
        running: dict[Future, int] = {}
        try:
            while waiting or running:
                while waiting and len(running) <= workers:
                    number = waiting.popleft()
                    running[pool.submit(_turn, pickle.dumps(start(number)), Path(folder))] = number
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    number, fit = running.pop(future), pickle.loads(future.result())
                    if not fit.finished:
                        running[pool.submit(_turn, future.result(), Path(folder))] = number
                    yield number, fit
        except BrokenExecutor as error:
            raise HetdexCnnError(
                "A training process was killed. Run again: finished folds are kept."
            ) from error
        finally:
            pool.shutdown(kill_workers=True)
