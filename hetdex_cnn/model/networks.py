"""The networks. Each is defined here once; the fast paths derive their arithmetic from these modules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import HEIGHT, TOP_FIBERS, Cutouts, Request
from hetdex_cnn.errors import InputError
from hetdex_cnn.model.inputs import CROP, fiber_facts, standardise


class Inputs(NamedTuple):
    #: (n, 1, 9, 40): the standardised sum of the fibres.
    pixels: Array
    #: (n, facts): numbers that go straight to the classifier.
    facts: Array


@dataclass(frozen=True)
class Shape:
    """A network's settings. The defaults are Table 4 of Mukae et al."""

    channels: int = 16
    kernel1: int = 3
    kernel2: int = 7
    hidden: int = 32
    slope: float = 0.1
    dropout: float = 0.2

    def __post_init__(self) -> None:
        if not (1 <= self.channels <= 128 and 1 <= self.hidden <= 1024):
            raise InputError("A network has 1 to 128 channels and 1 to 1024 hidden units.")
        if not {self.kernel1, self.kernel2} <= {1, 3, 5, 7, 9}:
            raise InputError("kernel1 and kernel2 must be 1, 3, 5, 7 or 9.")
        if not (0 <= self.slope < 1 and 0 <= self.dropout < 1):
            raise InputError("slope and dropout must be at least 0 and less than 1.")


def _block(planes: int, kernel: int, shape: Shape) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(planes, shape.channels, kernel, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(shape.channels),
        nn.LeakyReLU(shape.slope),
        nn.Dropout2d(shape.dropout),
    )


class Network(nn.Module):
    """The network of Mukae et al. 2026, with the parameter names of the collaboration's checkpoints."""

    request: ClassVar[Request] = Request()
    pools, facts = 1, 0
    #: (pools, 9, 40): the weights with which positions are averaged.
    pooling: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.block1 = _block(1, shape.kernel1, shape)
        self.block2 = _block(shape.channels, shape.kernel2, shape)
        self.classifier = nn.Sequential(
            nn.Linear(self.pools * shape.channels + self.facts, shape.hidden),
            nn.LeakyReLU(shape.slope),
            nn.Linear(shape.hidden, 1),
        )
        self._make_pooling()

    def _make_pooling(self) -> None:
        self.register_buffer("pooling", torch.full((1, HEIGHT, CROP), 1 / (HEIGHT * CROP)), persistent=False)

    @staticmethod
    def prepare(cutouts: Cutouts) -> Inputs:
        return Inputs(standardise(cutouts.images)[0][:, None], np.empty((len(cutouts), 0), np.float32))

    def head(self, features: Tensor, facts: Tensor) -> Tensor:
        """Logits (n,) from the second block's activations."""
        pooled = torch.einsum("nchw,phw->npc", features, self.pooling).flatten(1)
        return self.classifier(torch.cat([pooled, facts], dim=1))[:, 0]

    def forward(self, pixels: Tensor, facts: Tensor) -> Tensor:
        return self.head(self.block2(self.block1(pixels)), facts)


class FiberNetwork(Network):
    """The same two blocks, given back what the paper's network throws away.

    It pools with learnt weights, so it knows where the line is. Its classifier is told the noise level,
    and how each of the four brightest fibres departs from its weight's share of the sum.
    """

    request = Request(fiber_width=CROP, needs_fibers=True)
    pools, facts = 4, 4 * TOP_FIBERS + 1

    def _make_pooling(self) -> None:
        """Start from Gaussians about the line, from its core to the whole crop."""
        rows, columns = torch.arange(HEIGHT)[:, None] - 3.0, torch.arange(CROP) - CROP / 2
        widths = torch.tensor([1.0, 2.5, 6.0, 40.0])[:, None, None]
        weights = torch.exp(-0.5 * ((rows**2 + columns**2) / widths**2).clamp(max=30))
        self.register_buffer("_start", weights / weights.sum(dim=(1, 2), keepdim=True), persistent=False)
        self.log_gain = nn.Parameter(torch.zeros(self.pools, HEIGHT, CROP))

    @property
    def pooling(self) -> Tensor:  # type: ignore[override]
        return self.get_buffer("_start") * self.log_gain.exp()

    @staticmethod
    def prepare(cutouts: Cutouts) -> Inputs:
        assert cutouts.fibers is not None and cutouts.weights is not None
        crops, sigma = standardise(cutouts.images)
        noise = np.log(sigma / 2)  # about zero in a typical shot
        facts = np.column_stack([fiber_facts(cutouts.fibers, cutouts.weights), noise])
        return Inputs(crops[:, None], facts.astype(np.float32))


ARCHITECTURES: dict[str, type[Network]] = {"paper": Network, "fibers": FiberNetwork}
