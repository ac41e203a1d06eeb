"""What lies behind a score: where the model looks (Grad-CAM++), and how far fresh noise moves it.

Grad-CAM++ follows equations 1 to 3 of Mukae et al. The activations A are each block's output, after its
leaky ReLU. The output Y is exp(logit), the odds, as in the method's own paper. The network is piecewise
linear in A, so with g = d(logit)/dA the n-th derivative of Y is Y gⁿ, and equation 3 becomes 1 / (2 + g ΣA).
Y cancels when the map is scaled, so a saturated score costs no precision.

`score_scatter` is the Monte Carlo of their appendix C.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array, Progress, no_progress
from hetdex_cnn.core.arrays import blocks, groups
from hetdex_cnn.core.status import usable
from hetdex_cnn.core.threads import in_threads
from hetdex_cnn.cutouts.batch import HEIGHT, Cutouts
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.inference import BATCH
from hetdex_cnn.model.inputs import CROP, off_line, standardise, window

#: Progress is reported after so many rows.
_ROWS_AT_ONCE = 4096


@dataclass
class Explanation:
    """Grad-CAM++ maps of ``n`` detections.

    Attributes
    ----------
    detectid, cnn_score, cnn_status, sn : (n,)
    images : (n, 9, 40)
        The standardised crops that the network saw.
    conv1, conv2 : (n, 9, 40)
        Each fold's map, scaled to 0..1, averaged over the folds.
    empty : (n, 2) bool
        For each layer, whether there is no map. Such a map is all zeros.
    """

    detectid: Array
    cnn_score: Array
    cnn_status: Array
    sn: Array
    images: Array
    conv1: Array
    conv2: Array
    empty: Array


def _scaled_map(activation: Array, gradient: Array) -> Array:
    """(positions, n), from 0 to 1, of two arrays of (positions, channels, n). A flat map is all zeros."""
    with np.errstate(all="ignore"):
        rising = np.maximum(gradient, 0)
        denominator = rising * activation.sum(axis=0)
        denominator += 2
        denominator[denominator == 0] = np.inf  # equation 3 is undefined there, and the term is dropped
        weights = np.divide(rising, denominator, out=rising).sum(axis=0)
        heat = np.einsum("pcn,cn->pn", activation, weights)
        heat -= heat.min(axis=0)
        return np.nan_to_num(heat / heat.max(axis=0), nan=0, posinf=0, neginf=0)


def _maps(model: Model, cutouts: Cutouts) -> Array:
    """(n, 2, 9, 40): each layer's scaled map, averaged over the folds."""
    folds = model.derived.runnable.gradients(model.prepare(cutouts))
    maps = np.mean([[_scaled_map(*layer) for layer in layers] for layers in folds], axis=0)
    return maps.reshape(2, CROP, HEIGHT, -1).transpose(3, 0, 2, 1)  # positions run column by column


def grad_cam(
    model: Model, cutouts: Cutouts, jobs: int | None = None, progress: Progress = no_progress
) -> Explanation:
    """The scores and maps of a batch. The maps are computed on the CPU, whatever the model's device."""
    score, status = model.predict(cutouts, jobs)
    maps = np.zeros((len(cutouts), 2, HEIGHT, CROP), np.float32)
    images = np.zeros((len(cutouts), HEIGHT, CROP), np.float32)
    scored = np.flatnonzero(usable(status))

    def fill(rows: Array, part: slice) -> None:
        batch = cutouts[rows[part]]
        maps[rows[part]] = _maps(model, batch)
        images[rows[part]] = standardise(batch.images)[0]

    for block in blocks(len(scored), _ROWS_AT_ONCE):
        in_threads(functools.partial(fill, scored[block]), len(scored[block]), BATCH, jobs)
        progress(block.stop, len(scored))
    sn = np.full(len(cutouts), np.nan, np.float32) if cutouts.sn is None else cutouts.sn
    empty = maps.max(axis=(2, 3)) == 0
    return Explanation(cutouts.detectid, score, status, sn, images, maps[:, 0], maps[:, 1], empty)


REALISATIONS = 1000
#: Figure C.1's bins of S/N, and the most sources that it takes from each.
SN_EDGES, PER_BIN = np.linspace(4.8, 10, 14).astype(np.float32), 1000
_REALISATIONS_AT_ONCE = 256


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
        for block in blocks(REALISATIONS, _REALISATIONS_AT_ONCE):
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
