"""A zero-padded convolution as five matrix products in a Fourier basis.

For the 7 by 7 layer that is a quarter of the arithmetic, with an error near 1e-6. Activations are laid
out as (column, row, channel, batch), so that each product is one call to BLAS on contiguous memory.
"""

from __future__ import annotations

import functools

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import HEIGHT
from hetdex_cnn.model.inputs import CROP

POSITIONS = HEIGHT * CROP


def _turns(frequencies: int, positions: Array, period: int) -> Array:
    return np.exp(-2j * np.pi * np.outer(np.arange(frequencies), positions) / period)


def _parts(matrix: Array) -> Array:
    """A complex matrix with each row replaced by its real and its imaginary part."""
    return np.stack([matrix.real, matrix.imag], axis=1).reshape(-1, matrix.shape[1]).astype(np.float32)


class Basis:
    """The transforms for one kernel size. Their periods are just long enough that nothing wraps round."""

    def __init__(self, kernel: int) -> None:
        reach = kernel // 2
        wide, tall = CROP + reach, HEIGHT + reach
        half = wide // 2 + 1  # the input is real, so the other frequencies mirror these
        self._across = _parts(_turns(half, np.arange(CROP), wide))
        down = _turns(tall, np.arange(HEIGHT), tall)
        self._down = _parts(np.hstack([down, 1j * down]))
        self.frequencies = half * tall

        # The inverse is the transpose, once each frequency is weighted; `mixing` carries the weights.
        counted = np.where(2 * np.arange(half) % wide == 0, 1, 2) / (wide * tall)
        lags = reach - np.arange(kernel)
        taps = np.einsum("x,xj,yi->xyij", counted, _turns(half, lags, wide), _turns(tall, lags, tall))
        self._taps = _parts(taps.reshape(self.frequencies, -1))

    def analyse(self, x: Array) -> Array:
        """(positions, channels, batch) to (frequencies, 2 channels, batch)."""
        across = self._across @ x.reshape(CROP, -1)
        spectrum = self._down @ across.reshape(len(across) // 2, 2 * HEIGHT, -1)
        return spectrum.reshape(self.frequencies, -1, x.shape[-1])

    def synthesise(self, spectrum: Array) -> Array:
        """The transpose of `analyse`."""
        across = self._down.T @ spectrum.reshape(len(self._across) // 2, len(self._down), -1)
        x = self._across.T @ across.reshape(len(self._across), -1)
        return x.reshape(POSITIONS, -1, spectrum.shape[-1])

    def mixing(self, weight: Array) -> Array:
        """A Conv2d's weight as one real matrix for each frequency, to multiply a spectrum with."""
        n = len(weight)
        parts = (self._taps @ weight.reshape(n * n, -1).T).reshape(self.frequencies, 2, n, n)
        out = np.empty((self.frequencies, 2 * n, 2 * n), np.float32)
        out[:, :n, :n] = out[:, n:, n:] = parts[:, 0]
        out[:, n:, :n], out[:, :n, n:] = parts[:, 1], -parts[:, 1]
        return out

    def weight_gradient(self, gradient: Array) -> Array:
        """The transpose of `mixing`: (channels², taps) from a gradient with respect to its result."""
        n = gradient.shape[1] // 2
        parts = np.empty((self.frequencies, 2, n, n), np.float32)
        np.add(gradient[:, :n, :n], gradient[:, n:, n:], out=parts[:, 0])
        np.subtract(gradient[:, n:, :n], gradient[:, :n, n:], out=parts[:, 1])
        return parts.reshape(-1, n * n).T @ self._taps


basis = functools.cache(Basis)


def patches(pixels: Array, kernel: int) -> Array:
    """(batch, 1, row, column) to (positions, taps + 1, batch), for a small kernel. The last tap is 1."""
    n, reach = len(pixels), kernel // 2
    padded = np.zeros((CROP + 2 * reach, HEIGHT + 2 * reach, n), np.float32)
    padded[reach : reach + CROP, reach : reach + HEIGHT] = pixels[:, 0].T
    out = np.empty((CROP, HEIGHT, kernel * kernel + 1, n), np.float32)
    out[:, :, -1] = 1
    for tap, (row, column) in enumerate(np.ndindex(kernel, kernel)):
        out[:, :, tap] = padded[column : column + CROP, row : row + HEIGHT]
    return out.reshape(POSITIONS, -1, n)
