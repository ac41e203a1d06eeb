"""t-SNE by openTSNE: a map of some spectra, and the places of new ones in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks

PERPLEXITY = 30
#: All the iterations, and the early, exaggerated ones among them. openTSNE takes longer steps than
#: scikit-learn, so that these come within 1% of the divergence of the paper's 1,000.
ITERATIONS, _EARLY = 600, 150
#: Each point needs three times the perplexity in neighbours.
FEWEST_ROWS = 3 * PERPLEXITY + 1
#: From here on, interpolation on a grid beats Barnes-Hut; and approximate neighbours beat exact ones.
_GRID_FROM, _APPROXIMATE_FROM = 4000, 150_000
#: Map units to a cell of that grid. openTSNE's 1 takes twice the time, for a 1% lower divergence.
_CELL = 1.5
_ROWS_AT_ONCE = 10_000


def _nearest(reference: Array, queries: Array | None, k: int, cores: int) -> tuple[Array, Array]:
    """Exact neighbours and their distances. Without ``queries``, each point's own, itself left out."""
    from sklearn.neighbors import NearestNeighbors
    from threadpoolctl import threadpool_limits

    with threadpool_limits(cores):
        return NearestNeighbors(n_neighbors=k, algorithm="brute").fit(reference).kneighbors(queries)[::-1]


def _neighbourhoods(spectra: Array, seed: int, cores: int) -> Iterator[tuple[Array, Array]]:
    """Each spectrum's neighbours and their distances, a block of spectra at a time."""
    from openTSNE.nearest_neighbors import Annoy

    k = FEWEST_ROWS - 1
    if len(spectra) < _APPROXIMATE_FROM:
        rows, distances = _nearest(spectra, None, k, cores)
    else:
        rows, distances = Annoy(spectra, k, n_jobs=cores, random_state=seed).build()
    for block in blocks(len(spectra), _ROWS_AT_ONCE):
        yield rows[block], distances[block]


def affinities(spectra: Array, seed: int, cores: int) -> Any:
    """t-SNE's joint probabilities, as a sparse (n, n) matrix that sums to 1.

    They are openTSNE's, but are put together in single precision, which halves the memory of the whole fit.
    """
    from openTSNE.affinity import joint_probabilities_nn
    from scipy import sparse

    n = len(spectra)
    parts = [
        joint_probabilities_nn(rows, distances, [PERPLEXITY], False, "point-wise", n, cores).astype(
            np.float32
        )
        for rows, distances in _neighbourhoods(spectra, seed, cores)
    ]
    conditional = sparse.vstack(parts, "csr")
    del parts
    joint = conditional + conditional.T
    del conditional
    joint.data = joint.data.astype(np.float64)
    joint.data /= joint.data.sum()
    return joint


def embed(spectra: Array, seed: int, cores: int, done: Callable[[int], None]) -> Array:
    """(n, 2) coordinates. ``done`` is told of finished iterations. The map depends on ``cores``."""
    from openTSNE import TSNE
    from openTSNE.affinity import PrecomputedAffinities
    from threadpoolctl import threadpool_limits

    spectra = spectra / _scale(spectra)
    joint = PrecomputedAffinities(affinities(spectra, seed, cores), normalize=False)
    tsne = TSNE(
        early_exaggeration_iter=_EARLY,
        n_iter=ITERATIONS - _EARLY,
        negative_gradient_method="bh" if len(spectra) < _GRID_FROM else "fft",
        ints_in_interval=_CELL,
        n_jobs=cores,
        random_state=seed,
        callbacks=lambda *_: done(50),
        callbacks_every_iters=50,
    )
    with threadpool_limits(1, "blas"):
        return np.array(tsne.fit(spectra, affinities=joint), np.float32)


def _scale(spectra: Array) -> float:
    """One number for the whole sample, so that the unit of flux is of no consequence."""
    return float(np.median(np.abs(spectra[:10_000]).max(axis=1)))


def place(spectra: Array, mapped: Array, xy: Array, cores: int) -> Array:
    """Coordinates of new spectra in a map that stays as it is, by the steps of openTSNE's ``transform``."""
    from openTSNE import PartialTSNEEmbedding, TSNEEmbedding
    from openTSNE.affinity import PrecomputedAffinities, joint_probabilities_nn
    from scipy.sparse import identity

    scale = _scale(mapped)
    rows, distances = _nearest(mapped / scale, spectra / scale, 15, cores)
    pull = joint_probabilities_nn(rows, distances, [5], False, "point-wise", len(mapped), cores)
    settings = {"negative_gradient_method": "fft", "n_jobs": cores}
    fixed = TSNEEmbedding(
        xy.astype(float), PrecomputedAffinities(identity(len(xy), format="csr")), **settings
    )
    new = PartialTSNEEmbedding(np.median(xy[rows], axis=1), fixed, pull, **settings)
    steps = {"learning_rate": 0.1, "exaggeration": 1.5, "max_grad_norm": 0.25, "max_step_norm": None}
    return np.array(new.optimize(250, **steps), np.float32)
