"""Fitting one fold, epoch by epoch. A fit can be pickled between epochs and go on in another process."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.model.inference import one_blas_thread, runnable, torch_threads
from hetdex_cnn.model.networks import Inputs, Network
from hetdex_cnn.training.fast import training_logits
from hetdex_cnn.training.recipe import Recipe
from hetdex_cnn.training.splits import HORIZONTAL, VERTICAL
from hetdex_cnn.util.arrays import blocks

CURVES = ("train_loss", "train_accuracy", "validation_loss", "validation_accuracy", "learning_rate")


class Examples(NamedTuple):
    pixels: Array
    facts: Array
    label: Array


@dataclass
class Fold:
    """The rows of one fold. ``flips`` goes with ``training``."""

    training: Array
    flips: Array
    validation: Array


@contextlib.contextmanager
def _own_settings(device: torch.device) -> Iterator[None]:
    """One thread and repeatable arithmetic; the caller's settings and random numbers come back."""
    with (
        torch_threads(1),
        one_blas_thread(),
        torch.random.fork_rng(devices=range(torch.cuda.device_count()) if device.type == "cuda" else []),
        torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False),
        torch.enable_grad(),
    ):
        yield


def _loss_and_accuracy(logits: Tensor, label: Tensor) -> tuple[float, float]:
    return cross_entropy(logits, label).item(), ((logits > 0) == (label > 0.5)).float().mean().item()


class Fit:
    """``best`` is the network as it was at its lowest validation loss; ``curves`` has a row an epoch."""

    def __init__(
        self, network: Network, fold: Fold, recipe: Recipe, seed: list[int], device: torch.device
    ) -> None:
        self._fold, self._recipe, self._seed, self._device = fold, recipe, seed, device
        self.best, self._network = network, copy.deepcopy(network).to(device)
        self._optimizer: torch.optim.Adam | None = None
        self._rate, self._lowest, self._waited = recipe.learning_rate, np.inf, 0
        self.curves: list[tuple[float, ...]] = []

    @property
    def finished(self) -> bool:
        return len(self.curves) >= self._recipe.max_epochs or self._waited >= self._recipe.patience

    def advance(self, examples: Examples, seconds: float) -> None:
        """Train for at least one epoch, and about that long. The result does not depend on how long."""
        deadline = time.monotonic() + seconds
        with _own_settings(self._device):
            while not self.finished:
                self._review((*self._train_epoch(examples), *self._validate(examples), self._rate))
                if time.monotonic() > deadline:
                    return

    def _review(self, row: tuple[float, ...]) -> None:
        self.curves.append(row)
        loss = row[CURVES.index("validation_loss")]
        if not np.isfinite(loss):
            raise InputError(f"Training diverged in epoch {len(self.curves)}. Lower the learning_rate.")
        self._waited += 1
        if loss < self._lowest:
            self._lowest, self._waited = loss, 0
            self.best.load_state_dict(self._network.state_dict())
        elif self._waited % self._recipe.plateau_epochs == 0:
            self._rate *= self._recipe.plateau_factor

    def _train_epoch(self, examples: Examples) -> tuple[float, float]:
        recipe, network = self._recipe, self._network.train()
        if self._optimizer is None:
            self._optimizer = torch.optim.Adam(
                network.parameters(), weight_decay=recipe.weight_decay, fused=True
            )
        self._optimizer.param_groups[0]["lr"] = self._rate
        rng = np.random.default_rng([*self._seed, len(self.curves)])
        seed = torch.default_generator.manual_seed if self._device.type == "cpu" else torch.manual_seed
        seed(int(rng.integers(2**62)))
        order = rng.permutation(len(self._fold.training))
        rows, flips = self._fold.training[order], self._fold.flips[order]
        pixels, facts = examples.pixels[rows], examples.facts[rows]
        for bit, axis in ((VERTICAL, 2), (HORIZONTAL, 3)):
            pixels[flips & bit > 0] = np.flip(pixels[flips & bit > 0], axis)
        if recipe.augment == "mirror":
            half = rng.random(len(rows)) < 0.5
            pixels[half, :, :, 1:] = pixels[half, :, :, :0:-1]  # about column 20, where the line is
        label, seen = torch.from_numpy(examples.label[rows]).to(self._device), []
        for batch in blocks(len(rows), recipe.batch_size):
            logits = self._logits(pixels[batch], facts[batch])
            self._optimizer.zero_grad()
            cross_entropy(logits, label[batch]).backward()
            self._optimizer.step()
            seen.append(logits.detach())
        return _loss_and_accuracy(torch.cat(seen), label)

    def _logits(self, pixels: Array, facts: Array) -> Tensor:
        if self._device.type == "cpu":
            return training_logits(self._network, pixels, facts)
        return self._network(*(torch.from_numpy(values).to(self._device) for values in (pixels, facts)))

    def _validate(self, examples: Examples) -> tuple[float, float]:
        rows, folds = self._fold.validation, runnable([self._network.eval()], self._device)
        parts = [rows[part] for part in blocks(len(rows), folds.rows_at_once)]
        logits = np.concatenate([folds(Inputs(examples.pixels[at], examples.facts[at]))[0] for at in parts])
        return _loss_and_accuracy(torch.from_numpy(logits), torch.from_numpy(examples.label[rows]))
