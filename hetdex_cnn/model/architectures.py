"""What can be said of each network without torch: its settings, and what it reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import Cutouts, Request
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


class Reading(NamedTuple):
    """What a network needs in a batch, and how the batch becomes its `Inputs`."""

    request: Request
    prepare: Callable[[Cutouts], Inputs]


def _summed_image(cutouts: Cutouts) -> Inputs:
    return Inputs(standardise(cutouts.images)[0][:, None], np.empty((len(cutouts), 0), np.float32))


def _image_and_fibers(cutouts: Cutouts) -> Inputs:
    assert cutouts.fibers is not None and cutouts.weights is not None
    crops, sigma = standardise(cutouts.images)
    noise = np.log(sigma / 2)  # about zero in a typical shot
    facts = np.column_stack([fiber_facts(cutouts.fibers, cutouts.weights), noise])
    return Inputs(crops[:, None], facts.astype(np.float32))


#: By the architecture's name, as in `networks.ARCHITECTURES`.
READINGS = {
    "paper": Reading(Request(), _summed_image),
    "fibers": Reading(Request(fiber_width=CROP, needs_fibers=True), _image_and_fibers),
}
