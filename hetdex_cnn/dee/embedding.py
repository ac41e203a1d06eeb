"""t-SNE maps of spectra, through openTSNE."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hetdex_cnn.aliases import Array

PERPLEXITY = 30
#: openTSNE counts the early, exaggerated iterations apart; scikit-learn's 1,000 include them.
ITERATIONS, _EARLY = 1000, 250
#: Each point needs three times the perplexity in neighbours.
FEWEST_ROWS = 3 * PERPLEXITY + 1
#: From here on, interpolation on a grid beats Barnes-Hut; and approximate neighbours beat exact ones.
_GRID_FROM, _APPROXIMATE_FROM = 4000, 150_000
#: Map units to a cell of that grid. openTSNE's 1 takes twice the time, for a 1% lower divergence.
_CELL = 1.5


def _nearest(reference: Array, queries: Array | None, k: int, cores: int) -> tuple[Array, Array]:
    """Exact neighbours and their distances. Without ``queries``, each point's own, itself left out."""
    from sklearn.neighbors import NearestNeighbors
    from threadpoolctl import threadpool_limits

    with threadpool_limits(cores):
        return NearestNeighbors(n_neighbors=k, algorithm="brute").fit(reference).kneighbors(queries)[::-1]


def embed(spectra: Array, seed: int, cores: int, done: Callable[[int], None]) -> Array:
    """(n, 2) coordinates. ``done`` is told of finished iterations. The map depends on ``cores``."""
    from openTSNE import TSNE
    from openTSNE.affinity import PrecomputedAffinities, joint_probabilities_nn
    from openTSNE.nearest_neighbors import Annoy
    from threadpoolctl import threadpool_limits

    k = FEWEST_ROWS - 1
    spectra = spectra / _scale(spectra)
    if len(spectra) < _APPROXIMATE_FROM:
        neighbours = _nearest(spectra, None, k, cores)
    else:
        neighbours = Annoy(spectra, k, n_jobs=cores, random_state=seed).build()
    affinities = PrecomputedAffinities(
        joint_probabilities_nn(*neighbours, [PERPLEXITY], n_jobs=cores), normalize=False
    )
    del neighbours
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
        return np.array(tsne.fit(spectra, affinities=affinities), np.float32)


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
