"""Many folds on the allowed cores. They take turns, so that three folds keep two cores busy."""

from __future__ import annotations

import functools
import logging
import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array, Progress
from hetdex_cnn.errors import HetdexCnnError
from hetdex_cnn.model.checkpoints import build
from hetdex_cnn.model.networks import Network
from hetdex_cnn.training.fitting import Examples, Fit, Fold
from hetdex_cnn.training.plan import Plan
from hetdex_cnn.util.resume import FinishedWork, fingerprint
from hetdex_cnn.util.threads import allowed_cores
from hetdex_cnn.util.workers import process_pool

log = logging.getLogger(__name__)

_TURN_SECONDS = 1.0
#: Workers take as long to start as they save on this many examples.
_WORTH_WORKERS = 40_000
_CURVES = "curves"


class Fitted(NamedTuple):
    """A finished fold: its best network, and a row of `Epoch`'s fields for each epoch."""

    network: Network
    curves: Array


def _turn(pickled: bytes, folder: Path) -> bytes:
    """Runs in a worker. As bytes, a fit's tensors are copied rather than put in shared memory."""
    fit = pickle.loads(pickled)
    examples = Examples(*(np.load(folder / f"{name}.npy", mmap_mode="r") for name in Examples._fields))
    fit.advance(examples, _TURN_SECONDS)
    return pickle.dumps(fit)


def _turns_here(
    numbers: list[int], begin: Callable[[int], Fit], examples: Examples
) -> Iterator[tuple[int, Fit]]:
    """Each numbered fit after each of its turns, in this process."""
    for number in numbers:
        fit = begin(number)
        while not fit.finished:
            fit.advance(examples, _TURN_SECONDS)
            yield number, fit


def _turns_in_workers(
    numbers: list[int], begin: Callable[[int], Fit], examples: Examples, workers: int
) -> Iterator[tuple[int, Fit]]:
    """Each numbered fit after each of its turns, until all have finished. Earlier ones finish first."""
    with tempfile.TemporaryDirectory(prefix="hetdex-cnn-") as folder:
        for name, values in examples._asdict().items():
            np.save(Path(folder, f"{name}.npy"), values)
        pool, waiting = process_pool(workers), deque(numbers)
        running: dict[Future, int] = {}
        try:
            while waiting or running:
                while waiting and len(running) <= workers:
                    number = waiting.popleft()
                    running[pool.submit(_turn, pickle.dumps(begin(number)), Path(folder))] = number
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


def _worker_count(plan: Plan, fits: int, rows: int, jobs: int | None) -> int:
    """1 means this process. Unless ``jobs`` asks for workers, a small training does without."""
    is_small = fits * rows * plan.recipe.max_epochs <= _WORTH_WORKERS
    if plan.device.type != "cpu" or (jobs is None and is_small):
        return 1
    return max(1, min(allowed_cores(jobs), fits))


def fit_all(
    plan: Plan,
    examples: Examples,
    folds: list[Fold],
    checkpoints: FinishedWork,
    jobs: int | None,
    progress: Progress,
) -> list[Fitted]:
    """Every seed's folds, in the plan's order. Those that an earlier run finished are not trained again."""
    start = plan.start.sha256 if plan.start else None
    rows = [(fold.training, fold.flips) for fold in folds]
    key = fingerprint(examples, plan.arch, plan.recipe, plan.shape, plan.seed, start, rows)
    numbers = range(plan.seeds * len(folds))
    finished = {number: arrays for number in numbers if (arrays := checkpoints.get((key, number)))}
    if finished:
        log.info("%s of %s folds were finished by an earlier run", len(finished), len(numbers))

    to_fit = [number for number in numbers if number not in finished]
    begin = functools.partial(plan.begin, folds=folds)
    workers = _worker_count(plan, len(to_fit), len(folds[0].training), jobs)
    if workers == 1:
        turns = _turns_here(to_fit, begin, examples)
    else:
        turns = _turns_in_workers(to_fit, begin, examples, workers)
    epochs_done = dict.fromkeys(to_fit, 0)
    for number, fit in turns:
        epochs_done[number] = plan.recipe.max_epochs if fit.finished else len(fit.epochs)
        progress(sum(epochs_done.values()), plan.recipe.max_epochs * len(to_fit))
        if fit.finished:
            weights = {name: tensor.numpy() for name, tensor in fit.best.state_dict().items()}
            finished[number] = {_CURVES: np.array(fit.epochs), **weights}
            checkpoints.put((key, number), finished[number])
    return [_restored(plan, finished[number]) for number in numbers]


def _restored(plan: Plan, arrays: dict[str, Array]) -> Fitted:
    weights = {name: values for name, values in arrays.items() if name != _CURVES}
    return Fitted(build(plan.arch, plan.shape, weights), arrays[_CURVES])
