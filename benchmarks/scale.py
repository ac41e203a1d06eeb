"""The survey's sizes: finished columns for 14 million rows, and a release of 1.6 million."""

import os
import shutil

import numpy as np
from astropy.table import Table

from benchmarks import inputs
from benchmarks.harness import WORK, command, seconds, table


def _synced_copy(source, target):
    shutil.copyfile(source, target)
    with open(target, "rb") as file:
        os.fsync(file.fileno())


def _scores(n, model, parts):
    """One table, or a folder of them."""

    def make(folder):
        folder.mkdir(exist_ok=True)
        columns = {"detectid": inputs.FIRST_ID + np.arange(n), "cnn_status": np.zeros(n, "i4")}
        columns["cnn_score"] = np.random.default_rng(parts).random(n, np.float32)
        whole = Table(columns, meta={"HCNNVER": "0.1.0", "MODEL": model, "MODELSHA": model * 64})
        for start in range(0, n, -(-n // parts)):
            whole[start : start - (-n // parts)].write(folder / f"{start:09}.fits", overwrite=True)

    return inputs.made_once(WORK / f"scores_{n}_{parts}", make)


def main():
    rows, copy = [], WORK / "copy.h5"
    for n in (1_400_000, 14_000_000):
        source, parts = inputs.long_detection_file(n), n // inputs.PER_SHOT
        one, many = _scores(n, "a", 1), _scores(n, "b", parts)
        os.sync()
        plain = seconds(lambda source=source: _synced_copy(source, copy))
        for name, scores in {
            "new columns, from one table": one,
            f"replaced, from {parts:,} parts": many,
        }.items():
            cost = command("annotate", copy, "--scores", scores, "--overwrite", "-q")
            rows.append([f"`annotate --scores`: {name}", n, cost.seconds, cost.megabytes, plain])
        copy.unlink()
    for n in (160_000, 1_600_000):
        folder = inputs.long_catalog(n)
        options = [
            "--scores",
            folder / "scores.fits",
            "--n-ifu",
            n // 4,
            "-o",
            WORK / "release",
            "--overwrite",
            "-q",
        ]
        cost = command("release", folder / "catalog.fits", *options)
        rows.append(["`release`", n, cost.seconds, cost.megabytes, None])
    table("scale", ["Command", "Rows", "Seconds", "Peak MB", "Synced copy, s"], rows)
