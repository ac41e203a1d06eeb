"""Running the torch modules themselves, and deriving from them what runs without torch."""

from __future__ import annotations

import contextlib
import copy
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import ModelError
from hetdex_cnn.core.threads import allowed_cores
from hetdex_cnn.model.architectures import Inputs
from hetdex_cnn.model.derived import Derived
from hetdex_cnn.model.inference import FastFolds, FoldWeights
from hetdex_cnn.model.networks import Network


def torch_device(name: str) -> torch.device:
    """The named device, once it is known to work in float64, which Apple's ``mps`` does not."""
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).splitlines()[0][:200]
        raise ModelError(f'`device="{name}"` cannot be used here, but the CPU can: {cause}') from error
    return device


def pooling_matrix(network: Network) -> Tensor:
    """(pools, positions), in the fast layout's order of positions."""
    return network.pooling.transpose(1, 2).flatten(1)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy().astype(np.float32)


def _folded(block: Any) -> tuple[Array, Array]:
    """The weight and bias of a block's convolution, with its batch normalisation folded in."""
    conv, norm = block[:2]
    statistics = norm.running_mean, norm.running_var, norm.eps
    weight, bias = fuse_conv_bn_weights(conv.weight, None, *statistics, norm.weight, norm.bias)
    return _array(weight), _array(bias)


def fold_weights(network: Network) -> FoldWeights:
    """One network's weights as plain arrays, with batch normalisation folded in."""
    weight, bias = _folded(network.block1)
    return FoldWeights(
        np.column_stack([weight.reshape(len(weight), -1), bias]),
        *_folded(network.block2),
        _array(pooling_matrix(network)),
        *(_array(values) for values in network.classifier.parameters()),
    )


def derive(networks: Sequence[Network]) -> Derived:
    """All that scoring on the CPU needs of some folds."""
    digest = hashlib.sha256(repr(float(networks[0].shape.slope)).encode())
    for network in networks:
        for name, tensor in sorted(network.state_dict().items()):
            digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    folds = [fold_weights(network) for network in networks]
    return Derived(digest.hexdigest(), networks[0].arch, networks[0].shape, folds)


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
    """The quickest way to the logits of some folds on that device."""
    if device.type == "cpu":
        return FastFolds([fold_weights(network) for network in networks], networks[0].shape)
    return PlainFolds(networks, device)


@contextlib.contextmanager
def torch_threads(jobs: int | None) -> Iterator[None]:
    """torch on the allowed cores, and afterwards on the threads that it had."""
    before = torch.get_num_threads()
    torch.set_num_threads(allowed_cores(jobs))
    try:
        yield
    finally:
        torch.set_num_threads(before)
