"""The Monte Carlo of Mukae et al.'s appendix C: how much a score moves under fresh noise."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, groups
from hetdex_cnn.core.threads import in_threads
from hetdex_cnn.cutouts.batch import Cutouts
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.inputs import CROP, off_line, window

REALISATIONS = 1000
#: Figure C.1's bins of S/N, and the most sources that it takes from each.
SN_EDGES, PER_BIN = np.linspace(4.8, 10, 14).astype(np.float32), 1000
_AT_ONCE = 256


def _with_noise(pixels: Array, n: int, rng: np.random.Generator) -> Array:
    """``n`` copies, each with Gaussian noise added at the level of each row's own off-line pixels."""
    level = pixels[..., off_line(pixels.shape[-1])].std(axis=-1, keepdims=True)
    noisy = rng.standard_normal((n, *pixels.shape), np.float32)
    noisy *= level
    noisy += pixels
    return noisy


def score_scatter(model: Model, cutouts: Cutouts, jobs: int | None = None) -> Array:
    """The standard deviation of each usable cutout's score. Its detectid alone seeds its noise."""

    def scatter(part: slice) -> float:
        one, scores = cutouts[part], []
        rng = np.random.Generator(np.random.SFC64(int(one.detectid[0]) % 2**64))
        for block in blocks(REALISATIONS, _AT_ONCE):
            n = block.stop - block.start
            noisy = Cutouts(
                one.detectid.repeat(n), _with_noise(window(one.images[0]), n, rng), one.status.repeat(n)
            )
            if model.request.needs_fibers and one.fibers is not None and one.weights is not None:
                noisy.fibers = _with_noise(window(one.fibers[0], CROP), n, rng)
                noisy.weights = one.weights.repeat(n, axis=0)
            scores.append(model.scores(model.prepare(noisy)))
        return float(np.concatenate(scores).std(ddof=1))

    return np.array(in_threads(scatter, len(cutouts), 1, jobs), np.float32)


def subsample(sn: Array, per_bin: int = PER_BIN) -> Array:
    """The rows of figure C.1: a seeded choice of at most ``per_bin`` from each bin of S/N."""
    rng, number = np.random.default_rng(0), np.digitize(sn, SN_EDGES)
    picks = [
        rng.permutation(rows)[:per_bin] for rows in groups(number) if 0 < number[rows[0]] < len(SN_EDGES)
    ]
    return np.sort(np.concatenate([np.empty(0, int), *picks]))
