"""Many folds on the allowed cores. They take turns, so that three folds keep two cores busy."""

from __future__ import annotations

import logging
import pickle
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array, Progress
from hetdex_cnn.model.checkpoints import build
from hetdex_cnn.model.networks import Network
from hetdex_cnn.training.fitting import Examples, Fit, Fold
from hetdex_cnn.training.plan import Plan
from hetdex_cnn.util.failed_writes import guarded_file
from hetdex_cnn.util.resume import FinishedWork, fingerprint
from hetdex_cnn.util.threads import allowed_cores
from hetdex_cnn.util.workers import Workers

log = logging.getLogger(__name__)

_TURN_SECONDS = 1.0
#: Workers take as long to start as they save on this many examples.
_WORTH_WORKERS = 40_000
_CURVES = "curves"


class Fitted(NamedTuple):
    """A finished fold: its best network, and a row of `Epoch`'s fields for each epoch."""

    network: Network
    curves: Array


@dataclass
class _Turn:
    """A worker's task: go on with a fit for a while. As bytes, its tensors are copied rather than shared."""

    number: int
    pickled_fit: bytes
    examples: Path

    def __call__(self) -> bytes:
        fit = pickle.loads(self.pickled_fit)
        arrays = (np.load(self.examples / f"{name}.npy", mmap_mode="r") for name in Examples._fields)
        fit.advance(Examples(*arrays), _TURN_SECONDS)
        return pickle.dumps(fit)


def _turns_here(fits: Iterable[tuple[int, Fit]], examples: Examples) -> Iterator[tuple[int, Fit]]:
    for number, fit in fits:
        while not fit.finished:
            fit.advance(examples, _TURN_SECONDS)
            yield number, fit


def _shared(examples: Examples, stack: ExitStack) -> Path | None:
    """A temporary folder from which all workers map the examples; None if there is no room for it."""
    try:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hetdex-cnn-")))
        for name, values in examples._asdict().items():
            with guarded_file(folder / f"{name}.npy") as file:
                np.save(file, values)
    except OSError as error:
        log.warning("the temporary folder cannot be written (%s), so one core does the work", error.strerror)
        return None
    return folder


def _turns(
    fits: Iterable[tuple[int, Fit]], examples: Examples, processes: int
) -> Generator[tuple[int, Fit], None, None]:
    """Each numbered fit after each of its turns, until all have finished. Earlier ones finish first."""
    with ExitStack() as stack:
        folder = _shared(examples, stack) if processes > 1 else None
        if folder is None:
            yield from _turns_here(fits, examples)
            return
        workers = stack.enter_context(Workers(processes))
        for turn, pickled in workers.run(_Turn(number, pickle.dumps(fit), folder) for number, fit in fits):
            fit = pickle.loads(pickled)
            if not fit.finished:
                workers.add(_Turn(turn.number, pickled, folder))
            yield turn.number, fit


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
    fits = ((number, plan.begin(number, folds)) for number in to_fit)
    processes = _worker_count(plan, len(to_fit), len(folds[0].training), jobs)
    epochs_done = dict.fromkeys(to_fit, 0)
    with closing(_turns(fits, examples, processes)) as turns:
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
