"""A network that learns from toy repeats, beside the same on the same rows' true labels."""

from astropy.table import Table

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import WORK, table
from hetdex_cnn.training.metrics import auc_error, measure
from tests.toy_repeats import toy_repeats

ROWS, TESTED = 15_000, 20_000


def compare(root):
    truth, cutouts, scores = Table.read(root / "truth.fits"), root / "cutouts.h5", []
    test = truth[-TESTED:]
    for labels in (truth, toy_repeats(root)):
        recipe = {"recipe": "tuned", "settings": {"folds": 2}, "max_epochs": 10}
        model = hetdex_cnn.train(cutouts, labels[:ROWS], WORK / "model", overwrite=True, **recipe)
        scores.append(model.predict(hetdex_cnn.get_cutouts(cutouts, test["detectid"]))[0])
    real = test["label"].data == 1
    sure, repeats = (measure(real, score)["auc"] for score in scores)
    change = f"{repeats - sure:+.3f} ± {auc_error(real, scores[1], baseline=scores[0]):.3f}"
    header = ["Simulated rows", "AUC, from true labels", "AUC, from toy repeats", "Difference"]
    table("repeat_training", header, [[ROWS, sure, repeats, change]])


def main():
    compare(inputs.simulation(2201, cutouts=100_000))
