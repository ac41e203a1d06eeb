"""What can be said of each network without torch: its settings, and what it reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.model.inputs import CROP, fiber_residuals, spectrum_measures, standardise


class Inputs(NamedTuple):
    #: (n, 1, 9, 40): the standardised sum of the fibres.
    pixels: Array
    #: (n, extras): numbers that go straight to the classifier.
    extras: Array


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
    extras = np.column_stack([fiber_residuals(cutouts.fibers, cutouts.weights), noise])
    return Inputs(crops[:, None], extras.astype(np.float32))


def _image_fibers_and_spectrum(cutouts: Cutouts) -> Inputs:
    pixels, extras = _image_and_fibers(cutouts)
    return Inputs(pixels, np.hstack([extras, spectrum_measures(cutouts.images)], dtype=np.float32))


_WITH_FIBERS = Request(fiber_width=CROP, needs_fibers=True)
#: By the architecture's name, as in `networks.ARCHITECTURES`.
READINGS = {
    "paper": Reading(Request(), _summed_image),
    "fibers": Reading(_WITH_FIBERS, _image_fibers_and_spectrum),
    "fibers-v1": Reading(_WITH_FIBERS, _image_and_fibers),
}


def stored_architecture(card: Mapping[str, Any]) -> str:
    """The architecture of a model folder. Format version 1's fibre network reads no spectrum."""
    if card["arch"] == "fibers" and card.get("format_version", 1) == 1:
        return "fibers-v1"
    return str(card["arch"])
