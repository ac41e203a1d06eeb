"""DEE_mean beside scikit-learn's TSNE, and one bin of the survey's size."""

import sys
import time
from unittest import mock

import numpy as np
import tables
from astropy.table import Table
from openTSNE.kl_divergence import kl_divergence_approx_fft
from sklearn.manifold import TSNE
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsRegressor

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import WORK, process, table
from hetdex_cnn.dee import statistic
from hetdex_cnn.dee.tsne import affinities

_ONE_BIN = """
import sys, numpy, hetdex_cnn
spectra, votes = (numpy.load(name) for name in sys.argv[1:3])
numpy.save(sys.argv[3], hetdex_cnn.dee_mean(spectra, votes, numpy.full(len(votes), 6.0)))
"""


def _spectra(n):
    """Simulated spectra and their truth. Past 50,000 they are drawn again, each with fresh noise added."""
    root, rng = inputs.simulation(3003, cutouts=50_000), np.random.default_rng(n)
    truth = Table.read(root / "truth.fits")
    bins = np.rint((np.asarray(truth["wave"]) - 3470) / 2).astype(int)[:, None] + np.arange(50)
    with tables.open_file(root / "cutouts.h5") as h5:
        padded = np.pad(h5.root.Spec1D.col("spec1D"), ((0, 0), (25, 25)))
    rows = np.resize(rng.permutation(len(truth)), n)
    spectra = np.take_along_axis(padded, bins, axis=1)[rows]
    if n > len(truth):
        spectra += 0.7 * spectra[:, :15].std(axis=1, keepdims=True) * rng.standard_normal(spectra.shape, "f4")
    return spectra, np.asarray(truth["label"], float)[rows]


def _our_way(spectra, votes):
    maps, embed = [], statistic.embed
    with mock.patch.object(statistic, "embed", lambda *given: maps.append(embed(*given)) or maps[0]):
        return hetdex_cnn.dee_mean(spectra, votes, np.full(len(votes), 6.0)), maps[0]


def _paper_way(spectra, votes):
    xy = TSNE(perplexity=30, max_iter=1000, random_state=0, n_jobs=-1).fit_transform(spectra)
    voted = votes >= 0
    return KNeighborsRegressor(50).fit(xy[voted], votes[voted]).predict(xy), xy


def _beside_scikit_learn(n, voted):
    spectra, label = _spectra(n)
    votes, joint = np.where(np.arange(n) < voted, label, np.nan), affinities(spectra, 0, 2)
    times, areas, divergences = [], [], []
    for way in (_our_way, _paper_way):
        start = time.perf_counter()
        means, xy = way(spectra, votes)
        times.append(time.perf_counter() - start)
        areas.append(f"{roc_auc_score(label[voted:], means[voted:]):.3f}")
        divergence = kl_divergence_approx_fft(joint.indices, joint.indptr, joint.data, xy.astype(float))
        divergences.append(f"{divergence:.3f}")
    return [n, *times, times[1] / times[0], ", ".join(areas), ", ".join(divergences)]


def _largest_bin(n=600_000):
    spectra, label = _spectra(n)
    files = [WORK / f"{name}.npy" for name in ("spectra", "votes", "means")]
    np.save(files[0], spectra)
    np.save(files[1], np.where(np.arange(n) < n // 6, label, np.nan))
    cost = process(sys.executable, "-c", _ONE_BIN, *files)
    return [n, cost.seconds / 60, cost.megabytes]


def main():
    header = [
        "Spectra",
        "`dee_mean`, s",
        "scikit-learn, s",
        "Ratio",
        "AUC: ours, its",
        "Divergence: ours, its",
    ]
    table("tsne", header, [_beside_scikit_learn(2000, 1000), _beside_scikit_learn(50_000, 8333)])
    table("largest_bin", ["Spectra", "`dee_mean`, minutes", "Peak MB"], [_largest_bin()])
