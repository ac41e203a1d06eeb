"""Scoring cutouts that are in memory, and what rides on it."""

import dataclasses
import functools

import numpy as np

import hetdex_cnn
from benchmarks import inputs, peers
from benchmarks.harness import command, race, table
from tests.helpers import elixer_folds, hooked_grad_cam


def main():
    path, model = inputs.simulation(3002, cutouts=40_000) / "cutouts.h5", hetdex_cnn.load_model("synthetic")
    batch, folds = hetdex_cnn.get_cutouts(path), elixer_folds(model.folder)
    unchecked, rows = dataclasses.replace(model, card={}), []
    for n in (1000, 40_000):
        images = batch.images[:n]
        ours = functools.partial(hetdex_cnn.score_cutouts, images, model)
        entries = {("eager", b): functools.partial(peers.best_eager, images, folds, b) for b in (32, 64, 128)}
        times = race({("ours", 0): ours, **entries})
        # Apart, since whatever follows the fork of its workers pays for a fault on every page of memory.
        loaders = {
            ("loader", w): functools.partial(peers.data_loader, images[:10_000], folds, w) for w in (0, 4)
        }
        times |= race(loaders, 2)
        rate = {
            kind: (min(n, 10_000) if kind == "loader" else n)
            / min(t for key, t in times.items() if key[0] == kind)
            for kind in ("ours", "loader", "eager")
        }
        gap = float(np.abs(ours()[:2000] - peers.data_loader(images[:2000], folds, 0).numpy()).max())
        ratios = [rate["ours"] / rate[kind] for kind in ("loader", "eager")]
        rows.append([n, rate["ours"], rate["loader"], ratios[0], rate["eager"], ratios[1], f"{gap:.0e}"])
    table(
        "inference",
        ["Cutouts", "Ours, /s", "DataLoader, /s", "Ratio", "Best eager, /s", "Ratio", "Largest gap"],
        rows,
    )

    work = {
        "`score_cutouts`, the bare rate": (40_000, lambda: hetdex_cnn.score_cutouts(batch.images, model)),
        "the same, without bit 32": (40_000, lambda: hetdex_cnn.score_cutouts(batch.images, unchecked)),
        "`score` on stored cutouts": (40_000, lambda: hetdex_cnn.score(path, model)),
        "`--add uncertainty`, scorings": (
            38_000,
            lambda: (
                hetdex_cnn.score(batch[:19], model, add="uncertainty")
                and hetdex_cnn.score(batch[19:38], model, add="uncertainty")
            ),
        ),
        "Grad-CAM++": (2000, lambda: hetdex_cnn.explain(batch[:2000], model=model)),
        "Grad-CAM++ by hooks, one cutout at a time": (
            100,
            lambda: [hooked_grad_cam(x, folds) for x in batch.images[:100]],
        ),
    }
    times = race({name: call for name, (_, call) in work.items()}, 5)
    rates = {name: n / times[name] for name, (n, _) in work.items()}
    bare = next(iter(rates.values()))
    table(
        "riders",
        ["Job", "Per second", "Of the bare rate"],
        [[k, v, f"{v / bare:.1%}"] for k, v in rates.items()],
    )
    print(f"--help: {min(command('--help').seconds for _ in range(5)):.2f} s")
