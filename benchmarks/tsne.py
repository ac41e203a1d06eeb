"""DEE_mean beside scikit-learn's TSNE, and one bin of the survey's size."""

import sys

import numpy as np
import tables
from astropy.table import Table
from sklearn.manifold import TSNE
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsRegressor

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import WORK, process, seconds, table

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


def _paper_way(spectra, votes):
    xy, voted = (
        TSNE(perplexity=30, max_iter=1000, random_state=0, n_jobs=-1).fit_transform(spectra),
        votes >= 0,
    )
    return KNeighborsRegressor(50).fit(xy[voted], votes[voted]).predict(xy)


def main():
    rows, means = [], {}
    for n in (2000, 50_000, 600_000):
        spectra, label = _spectra(n)
        voted = np.arange(n) < n // 6 if n > 2000 else np.arange(n) < n // 2
        votes = np.where(voted, label, np.nan)
        if n > 50_000:
            files = [WORK / f"{name}.npy" for name in ("spectra", "votes", "means")]
            np.save(files[0], spectra)
            np.save(files[1], votes)
            cost = process(sys.executable, "-c", _ONE_BIN, *files)
            rows.append([n, f"{cost.seconds:,.0f}, in {cost.megabytes:,.0f} MB", None, None, None, None])
            break
        ways = {"ours": lambda s, v: hetdex_cnn.dee_mean(s, v, np.full(len(v), 6.0)), "theirs": _paper_way}
        times = {
            name: seconds(
                lambda name=name, way=way, given=(spectra, votes): means.update({name: way(*given)})
            )
            for name, way in ways.items()
        }
        areas = [f"{roc_auc_score(label[~voted], means[name][~voted]):.3f}" for name in ways]
        rows.append([n, *times.values(), times["theirs"] / times["ours"], *areas])
        print(rows[-1], flush=True)
    table(
        "tsne", ["Spectra", "`dee_mean`, s", "scikit-learn, s", "Ratio", "Our held-out AUC", "Its AUC"], rows
    )
