"""Three folds by the paper's recipe, beside a plain torch loop on the same cores."""

import functools

import numpy as np
from astropy.table import Table

import hetdex_cnn
from benchmarks import inputs, peers
from benchmarks.harness import WORK, command, race, seconds, table
from tests.toy_repeats import toy_repeats


def _from_repeats(n=180_000, epochs=2):
    """The whole command, beside the loop alone. The rows are those of a simulation, over and over."""
    root = inputs.simulation(3002, cutouts=40_000)
    repeats = toy_repeats(root)
    rows = np.arange(n) % len(repeats)
    images = hetdex_cnn.get_cutouts(root / "cutouts.h5", repeats["detectid"]).images[rows]
    repeats = repeats[rows]
    repeats["detectid"], repeats["visit_group"] = inputs.FIRST_ID + np.arange(n), np.arange(n) // 2
    repeats.meta = {}
    repeats.write(WORK / "repeats.fits", overwrite=True)
    np.savez(WORK / "repeated.npz", images=images, detectid=np.asarray(repeats["detectid"]))
    options = ["--labels", WORK / "repeats.fits", "--max-epochs", epochs, "-o", WORK / "model", "--overwrite"]
    ours = command("train", WORK / "repeated.npz", *options, "-q")
    card, evidence = hetdex_cnn.load_model(WORK / "model").card, (repeats["repeat_sn"] > 1).tolist()
    plain = seconds(functools.partial(peers.training_loop, images, evidence, card, epochs))
    return [f"{n:,} repeats", epochs, ours.seconds, plain, plain / ours.seconds, ours.megabytes]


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
        rows.append(
            [f"{n:,} labels", epochs, times["ours"], times["plain"], times["plain"] / times["ours"], None]
        )
    rows.append(_from_repeats())
    table("training", ["Rows", "Epochs", "`train`, s", "Plain loop, s", "Ratio", "Peak MB"], rows)
