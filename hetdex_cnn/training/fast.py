"""A network's training pass on the CPU, in the layout and Fourier basis of fast inference."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.model.inference import POSITIONS, basis, patches
from hetdex_cnn.model.networks import Network, pooling_matrix


class _SmallConvolution(torch.autograd.Function):
    """The first layer, as a product of its weights and the patches of the pixels."""

    @staticmethod
    def forward(context: Any, weight: Tensor, taps: Array) -> Tensor:
        context.taps = taps
        return torch.from_numpy(weight.detach().numpy() @ taps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy((gradient.numpy() @ context.taps.transpose(0, 2, 1)).sum(axis=0)), None


class _FourierConvolution(torch.autograd.Function):
    """The second layer, in the Fourier basis."""

    @staticmethod
    def forward(context: Any, weight: Tensor, x: Tensor) -> Tensor:
        waves = basis(weight.shape[-1])
        spectrum, mixing = waves.analyse(x.detach().numpy()), waves.mixing(weight.detach().numpy())
        context.for_backward = waves, spectrum, mixing, weight.shape
        return torch.from_numpy(waves.synthesise(mixing @ spectrum))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        waves, spectrum, mixing, shape = context.for_backward
        pull = waves.analyse(gradient.contiguous().numpy())
        weight = waves.weight_gradient(pull @ spectrum.transpose(0, 2, 1)).reshape(shape)
        return torch.from_numpy(weight), torch.from_numpy(waves.synthesise(mixing.transpose(0, 2, 1) @ pull))


def _normalise_and_activate(x: Tensor, block: nn.Sequential, slope: float) -> Tensor:
    norm: Any = block[1]
    norm.num_batches_tracked += 1
    statistics = norm.running_mean, norm.running_var
    x = functional.batch_norm(x, *statistics, norm.weight, norm.bias, True, norm.momentum, norm.eps)
    return functional.leaky_relu(x, slope)


def training_logits(network: Network, pixels: Array, extras: Array) -> Tensor:
    """What ``network(pixels, extras)`` gives in training mode, with the same gradients."""
    shape = network.shape
    n = len(pixels)
    first, second = (block.get_parameter("0.weight") for block in (network.block1, network.block2))
    # Dropout takes whole channels, so the second block's can wait until after the pooling.
    dropout_gain = functional.dropout(torch.ones(2, shape.channels, n), shape.dropout)
    x = _SmallConvolution.apply(first.flatten(1), patches(pixels, shape.kernel1)[:, :-1])
    x = _normalise_and_activate(x, network.block1, shape.slope) * dropout_gain[0]
    x = _normalise_and_activate(_FourierConvolution.apply(second, x), network.block2, shape.slope)
    pooled = (pooling_matrix(network) @ x.view(POSITIONS, -1)).view(-1, shape.channels, n) * dropout_gain[1]
    return network.classifier(torch.cat([pooled.view(-1, n).T, torch.from_numpy(extras)], dim=1))[:, 0]
