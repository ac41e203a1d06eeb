"""Running trained folds on the CPU, as NumPy matrix products. It needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.model.architectures import Inputs, Shape
from hetdex_cnn.model.fourier import POSITIONS, basis, patches
from hetdex_cnn.util.arrays import blocks

#: This many cutouts' activations stay in a core's cache.
BATCH = 32


class FoldWeights(NamedTuple):
    """One network in evaluation mode, with its batch normalisation folded into the convolutions."""

    #: (channels, taps + 1): the first convolution, whose last tap is its bias.
    first: Array
    #: (channels, channels, kernel, kernel): the second convolution.
    second: Array
    second_bias: Array
    #: (pools, positions)
    pooling: Array
    hidden: Array
    hidden_bias: Array
    last: Array
    last_bias: Array


class _FastFold:
    """One fold. Activations are (positions, channels, batch)."""

    def __init__(self, weights: FoldWeights, shape: Shape) -> None:
        self._weights = weights
        self._slope = np.float32(shape.slope)
        self._basis = basis(shape.kernel2)
        self._mixing = self._basis.mixing(weights.second)

    def _activate(self, x: Array) -> Array:
        return np.maximum(x, self._slope * x, out=x)

    def logits(self, taps: Array, extras: Array) -> Array:
        weights = self._weights
        spectrum = self._mixing @ self._basis.analyse(self._activate(weights.first @ taps))
        spectrum[0, : len(weights.second)] += weights.second_bias[:, None]  # a constant is the zero frequency
        x = self._activate(self._basis.synthesise(spectrum))
        pooled = (weights.pooling @ x.reshape(POSITIONS, -1)).reshape(-1, len(extras))
        x = self._activate(weights.hidden @ np.concatenate([pooled, extras.T]) + weights.hidden_bias[:, None])
        return (weights.last @ x + weights.last_bias)[0]


class FastFolds:
    """Called with `Inputs`, it gives the logits (folds, n), on one core."""

    rows_at_once = 8 * BATCH

    def __init__(self, folds: Sequence[FoldWeights], shape: Shape) -> None:
        self._folds = [_FastFold(weights, shape) for weights in folds]
        self._kernel = shape.kernel1

    def __call__(self, inputs: Inputs) -> Array:
        pixels, extras = inputs
        logits = np.empty((len(self._folds), len(pixels)), np.float32)
        with np.errstate(all="ignore"):
            for part in blocks(len(pixels), BATCH):
                taps = patches(pixels[part], self._kernel)
                for row, fold in zip(logits, self._folds, strict=True):
                    row[part] = fold.logits(taps, extras[part])
        return logits


def __getattr__(name: str) -> object:  # TRANSITIONAL
    if name.startswith("_"):
        raise AttributeError(name)
    from hetdex_cnn.model import on_torch
    from hetdex_cnn.util import threads

    return getattr(threads if hasattr(threads, name) else on_torch, name)
