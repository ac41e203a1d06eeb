"""The paper's network, its tuned recipe, the fibre network and two baselines, on the same labels."""

import numpy as np
from astropy.table import Table

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import WORK, table
from hetdex_cnn.model.folder import other_seeds, trained_on
from hetdex_cnn.survey.catalog import read_catalog
from hetdex_cnn.training import metrics
from hetdex_cnn.training.metrics import passes_at_recall, spread

NETWORKS = {
    "paper's network and recipe": {"arch": "paper", "recipe": "paper"},
    "paper's network, tuned recipe": {"arch": "paper", "recipe": "tuned"},
    "fibre network": {"arch": "fibers", "recipe": "tuned"},
}
SURVEYS = {
    "like the training set": {},
    "poor nights": {"seeing": 2.3, "sky": 1.6, "artifact_fraction": 0.6, "artifact_tilt": 1},
    "good nights": {"seeing": 1.4, "sky": 0.7, "artifact_fraction": 0.1, "artifact_tilt": 1},
}
SEEDS = 3
#: The slices of redshift in which a uniform cut keeps the same share of the real lines: 100 Å each.
SLICES = np.arange(3600, 5500, 100)


def _load(root):
    truth = Table.read(root / "truth.fits")
    catalog = read_catalog(root / "source_catalog.fits")
    rows = catalog.rows_of(np.asarray(truth["detectid"]))
    columns = {name: values[rows] for name, values in catalog.columns.items() if values.dtype.kind == "f"}
    cutouts = hetdex_cnn.get_cutouts(root / "cutouts.h5", fibers=True)
    return truth, cutouts, metrics.forest_features(columns)


def _classifiers():
    """For each name, a function of cutouts and catalog features that gives each seed's scores."""
    labels, batch, features = _load(inputs.simulation(2001, cutouts=8481))
    classifiers = {}
    for name, how in NETWORKS.items():
        folder = WORK / f"model_{how['arch']}_{how['recipe']}"
        if not folder.exists():
            hetdex_cnn.train(batch, labels, folder, seeds=SEEDS, **how)
        models = [model := hetdex_cnn.load_model(folder), *other_seeds(model)]
        classifiers[name] = lambda cutouts, _, models=models: [one.predict(cutouts)[0] for one in models]
    seen = trained_on(model, batch)

    classifiers["random forest"] = lambda _, columns: [
        metrics.forest_scores(features[seen], labels["label"][seen], columns, seed) for seed in range(SEEDS)
    ]
    classifiers["S/N alone"] = lambda cutouts, _: [cutouts.sn]
    return classifiers


def _by_redshift(truth, score):
    """At low S/N: the false rate of a cut in each slice, and one cut's lowest and highest completeness."""
    low = np.asarray(truth["sn"]) <= 5.5
    real, score, wave = np.asarray(truth["label"])[low] == 1, score[low], np.asarray(truth["wave"])[low]
    uniform, slice_of = np.zeros(len(real), bool), np.digitize(wave, SLICES)
    for number in np.unique(slice_of[real]):
        rows = slice_of == number
        uniform[rows] = passes_at_recall(real[rows], score[rows])
    passed, quarter = passes_at_recall(real, score), np.digitize(wave, [4000, 4500, 5000])
    kept = [passed[real & (quarter == number)].mean() for number in range(4)]
    return uniform[~real].mean(), min(kept), max(kept)


def _compare(truth, scores):
    real, family = np.asarray(truth["label"]) == 1, np.asarray(truth["family"])
    result = metrics.compare(real, np.asarray(truth["sn"]), scores, family)
    uniform, lowest, highest = np.transpose([_by_redshift(truth, score) for score in scores])
    return result | {
        "uniform": spread(uniform),
        "kept": f"{np.median(lowest):.0%} to {np.median(highest):.0%}",
    }


def _interval(percentiles):
    low, middle, high = (f"{value:.3f}" for value in percentiles)
    return middle if low == high else f"{middle} ({low}–{high})"


def _main_table(results):
    rows = [
        [
            name,
            *(f"{one['auc'][regime][1]:.3f}" for regime in ("high", "low")),
            _interval(one["false_rate"]),
            one["kept"],
            _interval(one["uniform"]),
        ]
        for name, one in results.items()
    ]
    header = ["Classifier", "AUC, high S/N", "AUC, low S/N", "False rate, one cut", "Real kept, by redshift"]
    table("comparison", [*header, "False rate, uniform"], rows)


def _families_table(results):
    families = sorted(results["S/N alone"]["families"].items(), key=lambda item: -item[1]["rows"])
    rows = [
        [
            f"`{name}`",
            family["rows"],
            *(f"{one['families'][name]['false_rate'][1]:.2f}" for one in results.values()),
        ]
        for name, family in families
    ]
    table("families", ["Family", "Rows", *results], rows)


def main():
    roots = [inputs.simulation(2002 + k, cutouts=15_000, **how) for k, how in enumerate(SURVEYS.values())]
    classifiers, cases = _classifiers(), {}
    for survey, root in zip(SURVEYS, roots, strict=True):
        truth, batch, features = _load(root)
        cases[survey] = {
            name: _compare(truth, scores(batch, features)) for name, scores in classifiers.items()
        }
    usual = cases.pop("like the training set")
    _main_table(usual)
    _families_table(usual)
    rows = [[name, *(_interval(case[name]["uniform"]) for case in cases.values())] for name in usual]
    table("shifted", ["False rate, uniform", *cases], rows)
