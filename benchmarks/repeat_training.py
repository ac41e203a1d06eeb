"""A network that learns from toy repeats, beside the same on the same rows' true labels."""

from astropy.table import Table

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import WORK, table
from hetdex_cnn.training.metrics import measure
from tests.toy_repeats import toy_repeats

ROWS, TESTED = 15_000, 20_000


def _learnt_scores(root, labels, test):
    recipe = {"recipe": "tuned", "settings": {"folds": 2}, "max_epochs": 10}
    model = hetdex_cnn.train(root / "cutouts.h5", labels[:ROWS], WORK / "model", overwrite=True, **recipe)
    return model.predict(test)[0]


def compare(root):
    truth = Table.read(root / "truth.fits")
    test = hetdex_cnn.get_cutouts(root / "cutouts.h5", truth["detectid"][-TESTED:])
    real, is_faint_line = truth["label"].data[-TESTED:] == 1, (truth["label"] == 1) & (truth["sn"] <= 5.5)
    sure = _learnt_scores(root, truth, test)
    rows = [["true labels", None, measure(real, sure)["auc"], None]]
    for depth in (0.9, 0.53):
        repeats = toy_repeats(root, depth)
        score = _learnt_scores(root, repeats, test)
        auc, signal = measure(real, score)["auc"], repeats["repeat_sn"][is_faint_line].mean()
        change = f"{auc - measure(real, sure)['auc']:+.3f}"
        rows.append([f"toy repeats of depth {depth}", f"{signal:.1f}", auc, change])
    header = ["Simulated: learnt from", "Mean `repeat_sn` of faint lines", "AUC", "Difference"]
    table("repeat_training", header, rows)


def main():
    compare(inputs.simulation(2201, cutouts=100_000))
