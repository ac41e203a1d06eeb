"""One fold's epochs, loss and stopping, whatever the caller's torch settings."""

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
from torch.optim.adam import adam

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.threads import one_blas_thread
from hetdex_cnn.model.inputs import Inputs
from hetdex_cnn.model.networks import Network, runnable, torch_threads
from hetdex_cnn.training.fast import training_logits
from hetdex_cnn.training.recipe import HORIZONTAL, VERTICAL, Recipe


@contextlib.contextmanager
def usual_settings(device: torch.device) -> Iterator[None]:
    """float32 tensors, made on the CPU, with gradients and without autocast."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":  # only then, as this context slows every operation
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.are_deterministic_algorithms_enabled():  # with it, cuBLAS needs an environment variable
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            stack.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
            torch.use_deterministic_algorithms(False)
        yield


@contextlib.contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """One thread and arithmetic that repeats. The caller's random numbers come back afterwards."""
    gpus = range(torch.cuda.device_count()) if device.type == "cuda" else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_threads(1))
        stack.enter_context(one_blas_thread())
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        if gpus:
            exact = {"benchmark": False, "deterministic": True, "allow_tf32": False}
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, **exact))
        yield


class Examples(NamedTuple):
    """The network's `Inputs` for every labelled row, and as float32 its label or its repeat's evidence."""

    pixels: Array
    extras: Array
    label: Array


class Epoch(NamedTuple):
    """One point of a fit's learning curves."""

    train_loss: float
    train_accuracy: float
    validation_loss: float
    validation_accuracy: float
    learning_rate: float


@dataclass
class Fold:
    """The rows of `Examples` that one fold trains and validates on. ``flips`` goes with ``training``."""

    training: Array
    flips: Array
    validation: Array


class _Adam:
    """``torch.optim.Adam(fused=True)``, through its functional form: the class imports torch's compiler,
    which takes as long as a small training does.
    """

    def __init__(self, network: Network, weight_decay: float) -> None:
        self._parameters: list[Tensor] = list(network.parameters())
        self._means = [torch.zeros_like(values) for values in self._parameters]
        self._squares = [torch.zeros_like(values) for values in self._parameters]
        self._steps = [values.new_zeros(()) for values in self._parameters]
        self._weight_decay = weight_decay

    def descend(self, loss: Tensor, rate: float) -> None:
        gradients = [values.contiguous() for values in torch.autograd.grad(loss, self._parameters)]
        with torch.no_grad():
            adam(
                self._parameters,
                gradients,
                self._means,
                self._squares,
                [],
                self._steps,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=rate,
                weight_decay=self._weight_decay,
                eps=1e-8,
                maximize=False,
            )


def evidence_loss(logits: Tensor, evidence: Tensor) -> Tensor:
    """The mean of -ln(p q + (1 - p)(1 - q)), for the score p and the evidence q: the calibration's loss.

    It is written as the cross entropy with the chance of being real once the evidence is known, plus a part
    without a gradient. For a sure label that chance is exactly the label, and that part is exactly 0.
    """
    real = torch.sigmoid(logits.detach() + torch.logit(evidence))
    after, before = torch.stack([real, 1 - real]), torch.stack([evidence, 1 - evidence])
    rest = (torch.xlogy(after, after) - torch.xlogy(after, before)).sum(dim=0)
    return cross_entropy(logits, real) + rest.mean()


def _loss_and_accuracy(logits: Tensor, label: Tensor) -> tuple[float, float]:
    return evidence_loss(logits, label).item(), ((logits > 0) == (label > 0.5)).float().mean().item()


class FoldFit:
    """The training of one network on one fold.

    Attributes
    ----------
    best : Network
        The network as it was at its lowest validation loss.
    epochs : list of Epoch
    """

    def __init__(
        self, network: Network, fold: Fold, recipe: Recipe, seed: list[int], device: torch.device
    ) -> None:
        self.best = network
        self.epochs: list[Epoch] = []
        self._fold = fold
        self._recipe = recipe
        self._seed = seed
        self._device = device
        self._network = copy.deepcopy(network).to(device)
        self._optimizer = _Adam(self._network, recipe.weight_decay)
        self._rate = recipe.learning_rate
        self._lowest_loss = np.inf
        self._epochs_without_gain = 0

    @property
    def finished(self) -> bool:
        """Whether the fold has used all its epochs, or has stopped improving."""
        recipe = self._recipe
        return len(self.epochs) >= recipe.max_epochs or self._epochs_without_gain >= recipe.patience

    def advance(self, examples: Examples, seconds: float) -> None:
        """Train for at least one epoch, and about that long. The result does not depend on how long."""
        deadline = time.monotonic() + seconds
        with repeatable(self._device):
            while not self.finished:
                self._conclude(Epoch(*self._train_epoch(examples), *self._validate(examples), self._rate))
                if time.monotonic() > deadline:
                    return

    def _conclude(self, epoch: Epoch) -> None:
        """Keep the weights if they are the best so far, and lower the rate on a plateau."""
        self.epochs.append(epoch)
        if not np.isfinite(epoch.validation_loss):
            raise InputError(f"Training diverged in epoch {len(self.epochs)}. Lower the learning_rate.")
        if epoch.validation_loss < self._lowest_loss:
            self._lowest_loss = epoch.validation_loss
            self._epochs_without_gain = 0
            self.best.load_state_dict(self._network.state_dict())
            return
        self._epochs_without_gain += 1
        if self._epochs_without_gain % self._recipe.plateau_epochs == 0:
            self._rate *= self._recipe.plateau_factor

    def _shuffled(self, examples: Examples, rng: np.random.Generator) -> Examples:
        """An augmented copy of the fold's training rows, in a new order."""
        order = rng.permutation(len(self._fold.training))
        pixels, extras, label = (values[self._fold.training[order]] for values in examples)
        for bit, axis in ((VERTICAL, 2), (HORIZONTAL, 3)):
            flipped = self._fold.flips[order] & bit > 0
            pixels[flipped] = np.flip(pixels[flipped], axis)
        if self._recipe.augment == "mirror":
            half = rng.random(len(order)) < 0.5
            pixels[half, :, :, 1:] = pixels[half, :, :, :0:-1]  # about column 20, where the line is
        return Examples(pixels, extras, label)

    def _train_epoch(self, examples: Examples) -> tuple[float, float]:
        rng = np.random.default_rng([*self._seed, len(self.epochs)])
        seed_dropout = (
            torch.default_generator.manual_seed if self._device.type == "cpu" else torch.manual_seed
        )
        seed_dropout(int(rng.integers(2**62)))
        shuffled = self._shuffled(examples, rng)
        label = torch.from_numpy(shuffled.label).to(self._device)
        self._network.train()
        every_logit = []
        for batch in blocks(len(label), self._recipe.batch_size):
            logits = self._logits(shuffled.pixels[batch], shuffled.extras[batch])
            self._optimizer.descend(evidence_loss(logits, label[batch]), self._rate)
            every_logit.append(logits.detach())
        return _loss_and_accuracy(torch.cat(every_logit), label)

    def _logits(self, pixels: Array, extras: Array) -> Tensor:
        if self._device.type == "cpu":
            return training_logits(self._network, pixels, extras)
        return self._network(*(torch.from_numpy(values).to(self._device) for values in (pixels, extras)))

    def _validate(self, examples: Examples) -> tuple[float, float]:
        rows = self._fold.validation
        network = runnable([self._network.eval()], self._device)
        parts = [rows[part] for part in blocks(len(rows), network.rows_at_once)]
        logits = np.concatenate(
            [network(Inputs(examples.pixels[at], examples.extras[at]))[0] for at in parts]
        )
        return _loss_and_accuracy(torch.from_numpy(logits), torch.from_numpy(examples.label[rows]))
