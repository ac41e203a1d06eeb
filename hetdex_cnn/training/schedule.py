"""A training's plan, and its folds on the allowed cores. They take turns, so that three keep two busy."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hetdex_cnn.core.aliases import Array, Progress
from hetdex_cnn.core.errors import InputError, ModelError
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.outputs import guarded_file
from hetdex_cnn.core.resume import FinishedWork, fingerprint
from hetdex_cnn.core.threads import allowed_cores
from hetdex_cnn.core.workers import Workers
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.inputs import Shape
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.model.networks import Network, build, torch_device
from hetdex_cnn.training.fitting import Examples, Fold, FoldFit
from hetdex_cnn.training.recipe import Recipe, add_flips, configure

MOST_SEEDS = 1000
_OFFERED = ("paper", "fibers")
_TURN_SECONDS = 1.0
#: Workers take as long to start as they save on this many examples.
_WORTH_WORKERS = 40_000
_CURVES = "curves"


@dataclass(frozen=True)
class Plan:
    """A training of ``seeds`` ensembles. Its fits are numbered fold after fold, then seed after seed."""

    arch: str
    recipe: Recipe
    shape: Shape
    seed: int
    seeds: int
    #: The model whose weights each fold starts from; None for random weights.
    start: Model | None
    device: torch.device

    @property
    def untrained(self) -> Model:
        """A model that reads cutouts as the trained one will."""
        return Model("that is to be trained", [build(self.arch, self.shape)])

    def folds(self, fold_of_row: Array, group: Array) -> list[Fold]:
        """The rows of each fold, from the results of `split` and `group_of` in recipe.py."""
        folds = []
        for k in range(1, self.recipe.folds + 1):
            rows = np.flatnonzero((fold_of_row > 0) & (fold_of_row != k))
            flips = np.zeros(len(rows), int)
            if self.recipe.augment == "flips":
                rows, flips = add_flips(rows, group, np.random.default_rng([self.seed, k]))
            folds.append(Fold(rows, flips, np.flatnonzero(fold_of_row == k)))
        return folds

    def begin(self, number: int, folds: list[Fold]) -> FoldFit:
        """The fit with that number, before its first epoch."""
        k = number % len(folds)
        weights = None
        if self.start is not None:
            weights = self.start.networks[k % len(self.start.networks)].state_dict()
        seed = [self.seed, number]
        network = build(self.arch, self.shape, weights, int(np.random.default_rng(seed).integers(2**62)))
        return FoldFit(network, folds[k], self.recipe, seed, self.device)


def training_device(name: str | None) -> torch.device:
    """The named device; else a GPU, if there is one."""
    return torch_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def make_plan(
    *,
    arch: str | None,
    recipe: Recipe | str | None,
    settings: Mapping[str, Any],
    seed: int,
    seeds: int,
    init: ModelLike | None,
    device: torch.device,
) -> Plan:
    """The plan for the arguments of `train`."""
    start = None if init is None else load_model(init)
    if arch is not None and arch not in _OFFERED:
        raise InputError(f"There is no architecture {arch!r}; there are {' and '.join(_OFFERED)}.")
    if start and (arch is None or start.derived.arch.startswith(arch)):
        arch = start.derived.arch  # which may be an earlier version of the one named, such as fibers-v1
    arch = arch or "paper"
    if not (0 <= seed < 2**32 and 1 <= seeds <= MOST_SEEDS):
        raise InputError(f"Give a seed of 0 to {2**32 - 1}, and 1 to {MOST_SEEDS:,} seeds.")
    recipe = recipe or ("paper" if arch == "paper" else "tuned")
    recipe, shape = configure(recipe, settings, start.derived.shape if start else Shape())
    if start:
        try:
            build(arch, shape, start.networks[0].state_dict())
        except RuntimeError as error:
            raise ModelError(
                f"The weights of {start.name} do not fit this {arch} network: {shape}."
            ) from error
    return Plan(arch, recipe, shape, seed, seeds, start, device)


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


def _turns_here(fits: Iterable[tuple[int, FoldFit]], examples: Examples) -> Iterator[tuple[int, FoldFit]]:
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
        warn(f"the temporary folder cannot be written ({error.strerror}), so one core does the work")
        return None
    return folder


def _turns(
    fits: Iterable[tuple[int, FoldFit]], examples: Examples, processes: int
) -> Generator[tuple[int, FoldFit], None, None]:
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
        tell(f"{len(finished)} of {len(numbers)} folds were finished by an earlier run")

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
