"""Three folds by the paper's recipe, beside a plain torch loop on the same cores."""

import functools

from astropy.table import Table

import hetdex_cnn
from benchmarks import inputs, peers
from benchmarks.harness import WORK, race, table


def main():
    root, rows = inputs.simulation(3002, cutouts=40_000), []
    for n, epochs in ((850, 30), (8500, 10)):
        truth = Table.read(root / "truth.fits")[:n]
        batch = hetdex_cnn.get_cutouts(root / "cutouts.h5", truth["detectid"])
        ours = functools.partial(
            hetdex_cnn.train, batch, truth, WORK / "model", settings={"patience": 99}, overwrite=True
        )
        card = ours(max_epochs=1).card
        plain = functools.partial(peers.training_loop, batch.images, truth["label"].tolist(), card, epochs)
        times = race({"ours": functools.partial(ours, max_epochs=epochs), "plain": plain}, 2)
        rows.append([n, epochs, times["ours"], times["plain"], times["plain"] / times["ours"]])
    table("training", ["Labels", "Epochs", "`train`, s", "Plain loop, s", "Ratio"], rows)
