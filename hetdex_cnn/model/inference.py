"""Running trained folds: as NumPy matrix products on the CPU, and as plain torch on any other device."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import ModelError
from hetdex_cnn.model.fourier import POSITIONS, basis, patches
from hetdex_cnn.model.networks import Inputs, Network
from hetdex_cnn.util.arrays import blocks
from hetdex_cnn.util.workers import allowed_cores

Result = TypeVar("Result")

#: This many cutouts' activations stay in a core's cache.
BATCH = 32


def torch_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ModelError(f"--device {name} cannot be used here: {str(error).splitlines()[0]:.200}") from error
    return device


def pooling_matrix(network: Network) -> Tensor:
    """(pools, positions), in the fast layout's order of positions."""
    return network.pooling.transpose(1, 2).flatten(1)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy().astype(np.float32)


def _folded(block: nn.Sequential) -> tuple[Tensor, Tensor]:
    """The weight and bias of a convolution with its batch normalisation folded in."""
    conv: Any = block[0]
    norm: Any = block[1]
    scale = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    return conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale


class _FastFold:
    """One network in evaluation mode. Activations are (positions, channels, batch)."""

    def __init__(self, network: Network) -> None:
        self._slope, self._basis = np.float32(network.shape.slope), basis(network.shape.kernel2)
        weight, bias = _folded(network.block1)
        self._first = _array(torch.cat([weight.flatten(1), bias[:, None]], dim=1))
        weight, bias = _folded(network.block2)
        self._mixing, self._bias = self._basis.mixing(_array(weight)), _array(bias)[:, None]
        self._pooling = _array(pooling_matrix(network))
        self._classifier = [_array(values) for values in network.classifier.parameters()]

    def _activate(self, x: Array) -> Array:
        return np.maximum(x, self._slope * x, out=x)

    def logits(self, taps: Array, facts: Array) -> Array:
        spectrum = self._mixing @ self._basis.analyse(self._activate(self._first @ taps))
        spectrum[0, : len(self._bias)] += self._bias  # a constant is the zero frequency
        x = self._activate(self._basis.synthesise(spectrum))
        pooled = (self._pooling @ x.reshape(POSITIONS, -1)).reshape(-1, len(facts))
        hidden, hidden_bias, out, out_bias = self._classifier
        x = self._activate(hidden @ np.concatenate([pooled, facts.T]) + hidden_bias[:, None])
        return (out @ x + out_bias)[0]


class FastFolds:
    """Logits (folds, n) on one core."""

    rows_at_once = 8 * BATCH

    def __init__(self, networks: Sequence[Network]) -> None:
        self._folds, self._kernel = [_FastFold(network) for network in networks], networks[0].shape.kernel1

    def __call__(self, inputs: Inputs) -> Array:
        out = np.empty((len(self._folds), len(inputs.pixels)), np.float32)
        with np.errstate(all="ignore"):
            for part in blocks(out.shape[1], BATCH):
                taps = patches(inputs.pixels[part], self._kernel)
                for row, fold in zip(out, self._folds, strict=True):
                    row[part] = fold.logits(taps, inputs.facts[part])
        return out


class PlainFolds:
    """Logits (folds, n) from the modules themselves, in float64: a GPU's float32 convolutions may round
    to ten bits, and the switch for that belongs to the caller.
    """

    rows_at_once = 4096

    def __init__(self, networks: Sequence[Network], device: torch.device) -> None:
        self._device = device
        self._networks = [copy.deepcopy(network).to(device, torch.float64).eval() for network in networks]

    def __call__(self, inputs: Inputs) -> Array:
        with torch.inference_mode():
            tensors = [torch.tensor(values, device=self._device).double() for values in inputs]
            return _array(torch.stack([network(*tensors) for network in self._networks]))


def runnable(networks: Sequence[Network], device: torch.device) -> FastFolds | PlainFolds:
    return FastFolds(networks) if device.type == "cpu" else PlainFolds(networks, device)


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    # glibc maps and unmaps each large array, at a third of our time, until it has freed a larger one.
    np.empty(30 << 20, np.uint8)
    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> Any:
    """A context after which BLAS has the threads that it had. Our products are too small to share out."""
    return _blas().limit(limits=1)


@contextlib.contextmanager
def torch_threads(jobs: int | None) -> Iterator[None]:
    """torch on the allowed cores, and afterwards on the threads that it had."""
    before = torch.get_num_threads()
    torch.set_num_threads(allowed_cores(jobs))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def in_threads(work: Callable[[slice], Result], n: int, size: int, jobs: int | None) -> list[Result]:
    """``work`` on each block of ``range(n)``, on the allowed cores."""
    parts = list(blocks(n, size))
    with one_blas_thread():
        if len(parts) <= 1 or allowed_cores(jobs) == 1:
            return [work(part) for part in parts]
        with ThreadPoolExecutor(allowed_cores(jobs)) as pool:
            return list(pool.map(work, parts))
