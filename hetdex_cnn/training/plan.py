"""What a training is to do, checked before any cutout is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError, ModelError
from hetdex_cnn.model.architectures import Shape
from hetdex_cnn.model.checkpoints import build
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.model.on_torch import torch_device
from hetdex_cnn.training.fitting import Fit, Fold
from hetdex_cnn.training.recipe import Recipe, configure
from hetdex_cnn.training.splits import add_flips

MOST_SEEDS = 1000
_OFFERED = ("paper", "fibers")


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
        """The rows of each fold, from the results of `splits.split` and `splits.group_of`."""
        folds = []
        for k in range(1, self.recipe.folds + 1):
            rows = np.flatnonzero((fold_of_row > 0) & (fold_of_row != k))
            flips = np.zeros(len(rows), int)
            if self.recipe.augment == "flips":
                rows, flips = add_flips(rows, group, np.random.default_rng([self.seed, k]))
            folds.append(Fold(rows, flips, np.flatnonzero(fold_of_row == k)))
        return folds

    def begin(self, number: int, folds: list[Fold]) -> Fit:
        """The fit with that number, before its first epoch."""
        k = number % len(folds)
        weights = None
        if self.start is not None:
            weights = self.start.networks[k % len(self.start.networks)].state_dict()
        seed = [self.seed, number]
        network = build(self.arch, self.shape, weights, int(np.random.default_rng(seed).integers(2**62)))
        return Fit(network, folds[k], self.recipe, seed, self.device)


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
