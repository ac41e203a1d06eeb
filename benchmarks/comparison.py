"""The paper's network, its tuned recipe, the fibre network and two baselines, on the same labels."""

import numpy as np
from astropy.table import Table

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import WORK, table
from hetdex_cnn.model.folder import other_seeds, trained_on
from hetdex_cnn.stats import comparison
from hetdex_cnn.survey.catalog import read_catalog

NETWORKS = {
    "paper's network and recipe": {"arch": "paper", "recipe": "paper"},
    "paper's network, tuned recipe": {"arch": "paper", "recipe": "tuned"},
    "fibre network": {"arch": "fibers", "recipe": "tuned"},
}
SURVEYS = {
    "like the training set": {},
    "poor nights": {"seeing": 2.3, "sky": 1.6, "artifact_fraction": 0.6, "artifact_tilt": 1},
    "good nights": {"seeing": 1.4, "sky": 0.7, "artifact_fraction": 0.2, "artifact_tilt": 1},
}
#: The share of the labels that are flipped, and the seeds for each.
NOISE = {0.0: 3, 0.15: 2}


def _load(root):
    truth = Table.read(root / "truth.fits")
    columns = read_catalog(root / "source_catalog.fits").numbers_for(np.asarray(truth["detectid"]))
    return (
        truth,
        hetdex_cnn.get_cutouts(root / "cutouts.h5", fibers=True),
        comparison.forest_features(columns),
    )


def _classifiers(noise, seeds):
    """For each name, a function of cutouts and catalog features that gives each seed's scores."""
    labels, batch, features = _load(inputs.simulation(2001, cutouts=8481))
    labels["label"] ^= np.random.default_rng(0).random(len(labels)) < noise
    out = {}
    for name, how in NETWORKS.items():
        folder = WORK / f"model_{how['arch']}_{how['recipe']}_{noise}"
        if not folder.exists():
            hetdex_cnn.train(batch, labels, folder, seeds=seeds, **how)
        models = [model := hetdex_cnn.load_model(folder), *other_seeds(model)]
        out[name] = lambda cutouts, _, models=models: [one.predict(cutouts)[0] for one in models]
    seen = trained_on(model, batch)
    forests = [comparison.forest(seed).fit(features[seen], labels["label"][seen]) for seed in range(seeds)]
    out["random forest"] = lambda _, columns: [one.predict_proba(columns)[:, 1] for one in forests]
    out["S/N alone"] = lambda cutouts, _: [cutouts.sn]
    return out


def _interval(spread, digits=3):
    low, middle, high = (f"{value:.{digits}f}" for value in spread)
    return middle if low == high else f"{middle} ({low}–{high})"


def main():
    roots = [inputs.simulation(2002 + k, cutouts=15_000, **how) for k, how in enumerate(SURVEYS.values())]
    found = {}
    for noise, seeds in NOISE.items():
        classifiers = _classifiers(noise, seeds)
        for survey, root in zip(SURVEYS, roots[:1] if noise else roots, strict=False):
            truth, batch, features = _load(root)
            known = np.asarray(truth["label"]) == 1, batch.sn
            found[f"{noise:.0%} of labels flipped" if noise else survey] = {
                name: comparison.compare(*known, scores(batch, features), np.asarray(truth["family"]))
                for name, scores in classifiers.items()
            }
    same = found["like the training set"]
    rows = [
        [name, *map(_interval, (one["auc"]["high"], one["auc"]["low"], one["false_rate"], one["precision"]))]
        for name, one in same.items()
    ]
    table("comparison", ["Classifier", "AUC, high S/N", "AUC, low S/N", "False rate", "Precision"], rows)
    rows = [
        [name, *(_interval(case[name]["false_rate"]) for case in list(found.values())[1:])] for name in same
    ]
    table("shifted", ["False rate", *list(found)[1:]], rows)
    families = sorted(same["S/N alone"]["families"].items(), key=lambda item: -item[1]["rows"])
    rows = [
        [
            f"`{family}`",
            facts["rows"],
            *(_interval(one["families"][family]["false_rate"][1:2] * 3, 2) for one in same.values()),
        ]
        for family, facts in families
    ]
    table("families", ["Family", "Rows", *same], rows)
