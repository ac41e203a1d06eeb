"""Scoring without torch: the folds in NumPy, and the cache that keeps their arrays.

The wide convolution is done in a Fourier basis. For the 7 by 7 layer that is a quarter of the arithmetic,
with an error near 1e-6. Activations are laid out as (column, row, channel, batch), so that each product is
one call to BLAS on contiguous memory.

Importing torch takes longer than scoring a shot. So the arrays are stored in each model folder that we
write, and those of any other checkpoints go into the user's cache the first time that they are loaded.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.files import user_path
from hetdex_cnn.core.resume import fingerprint
from hetdex_cnn.cutouts.batch import HEIGHT
from hetdex_cnn.model.inputs import CROP, Inputs, Shape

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


#: This many cutouts' activations stay in the processor's cache.
BATCH = 64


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

    rows_at_once = 4 * BATCH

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


#: Raise this when `FoldWeights` changes its meaning. Stored arrays are then derived anew.
_LAYOUT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Derived:
    """A model without torch. It is small, and can be pickled for a worker."""

    #: The SHA-256 of the weights, however they were saved.
    sha256: str
    arch: str
    shape: Shape
    folds: list[FoldWeights]

    @property
    def runnable(self) -> FastFolds:
        return _runnable(self)

    # A worker gets a copy with each task, and should make its matrices only once.
    def __eq__(self, other: object) -> bool:
        return getattr(other, "sha256", None) == self.sha256

    def __hash__(self) -> int:
        return hash(self.sha256)


@functools.lru_cache(maxsize=8)
def _runnable(derived: Derived) -> FastFolds:
    return FastFolds(derived.folds, derived.shape)


def cache_folder() -> Path:
    """``HETDEX_CNN_CACHE``, or else our place in the user's own cache folder."""
    import platformdirs

    return user_path(os.environ.get("HETDEX_CNN_CACHE") or platformdirs.user_cache_dir("hetdex_cnn"))


def key_of(checkpoints: Iterable[bytes], arch: str) -> str:
    """A digest of the checkpoints' bytes. Arrays that were derived from other bytes are never used."""
    contents = [np.frombuffer(content, np.uint8) for content in checkpoints]
    return fingerprint(_LAYOUT_VERSION, arch, contents)


def write_derived(path: Path, derived: Derived, key: str) -> None:
    """Store derived weights as an ``.npz`` file, marked with the ``key`` that they belong to."""
    shape = dataclasses.asdict(derived.shape)
    header = {"key": key, "sha256": derived.sha256, "arch": derived.arch, "shape": shape}
    stacks: Any = dict(zip(FoldWeights._fields, zip(*derived.folds, strict=True), strict=True))
    with open(path, "wb") as file:
        np.savez(file, header=json.dumps(header), **stacks)


def read_derived(path: Path, key: str, shape: Shape) -> Derived | None:
    """None if the file is absent, is damaged, or belongs to other weights."""
    try:
        with open(path, "rb") as file, np.load(file) as stored:
            header = json.loads(str(stored["header"]))
            if header["key"] != key or Shape(**header["shape"]) != shape:
                return None
            stacks = [stored[name] for name in FoldWeights._fields]
    except Exception:  # zipfile and numpy raise a dozen types on damage
        return None
    folds = [FoldWeights(*arrays) for arrays in zip(*stacks, strict=True)]
    return Derived(header["sha256"], header["arch"], shape, folds)


def cached_path(key: str) -> Path:
    return cache_folder() / "derived" / f"{key}.npz"


def add_to_cache(derived: Derived, key: str) -> None:
    """Thousands of tasks may do this at once, so each renames a file of its own into place.

    A cache that cannot be written costs only time.
    """
    path = cached_path(key)
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_derived(partial, derived, key)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
