"""Running trained folds on the CPU, as NumPy matrix products. It needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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

    def _steepness(self, activated: Array) -> Array:
        """The derivative of the leaky ReLU, from its result."""
        return np.maximum(activated > 0, self._slope, dtype=np.float32)

    def _forward(self, taps: Array, extras: Array) -> tuple[Array, Array, Array]:
        """The activations of the two blocks, and of the classifier's hidden layer."""
        weights = self._weights
        first = self._activate(weights.first @ taps)
        spectrum = self._mixing @ self._basis.analyse(first)
        spectrum[0, : len(weights.second)] += weights.second_bias[:, None]  # a constant is the zero frequency
        second = self._activate(self._basis.synthesise(spectrum))
        pooled = (weights.pooling @ second.reshape(POSITIONS, -1)).reshape(-1, len(extras))
        hidden = weights.hidden @ np.concatenate([pooled, extras.T]) + weights.hidden_bias[:, None]
        return first, second, self._activate(hidden)

    def logits(self, taps: Array, extras: Array) -> Array:
        return (self._weights.last @ self._forward(taps, extras)[2] + self._weights.last_bias)[0]

    def gradients(self, taps: Array, extras: Array) -> list[tuple[Array, Array]]:
        """For each of the two blocks, its activations and the logit's gradient with respect to them."""
        weights = self._weights
        first, second, hidden = self._forward(taps, extras)
        pools, channels = len(weights.pooling), len(weights.second)
        at_pooled = weights.hidden[:, : pools * channels].T @ (weights.last.T * self._steepness(hidden))
        at_second = (weights.pooling.T @ at_pooled.reshape(pools, -1)).reshape(second.shape)
        spectrum = self._basis.analyse(at_second * self._steepness(second))
        at_first = self._basis.synthesise(self._mixing.transpose(0, 2, 1) @ spectrum)
        return [(first, at_first), (second, at_second)]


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

    def gradients(self, inputs: Inputs) -> Iterator[list[tuple[Array, Array]]]:
        """Fold after fold: for each block, its activations and the logit's gradient with respect to them.

        Each array is (positions, channels, n). About `BATCH` cutouts at a time are quickest.
        """
        pixels, extras = inputs
        taps = patches(pixels, self._kernel)
        return (fold.gradients(taps, extras) for fold in self._folds)
