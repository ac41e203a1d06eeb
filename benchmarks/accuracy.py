"""What the bundled models get right on simulated surveys that they never saw."""

import dataclasses

import numpy as np
from astropy.table import Table

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import table
from hetdex_cnn.dee.statistic import SN_BINS
from hetdex_cnn.training.metrics import METRICS, table6
from tests.helpers import CORRUPTIONS

#: Table 6 of Mukae et al. 2026, in the order of `METRICS`.
PAPER = {
    "high": (0.400, 0.976, 0.975, 0.975, 0.960, 0.941, 0.988, 0.997),
    "low": (0.372, 0.810, 0.782, 0.844, 0.854, 0.851, 0.912, 0.860),
    "combined": (0.400, 0.881, 0.870, 0.892, 0.883, 0.883, 0.945, 0.948),
}
MODELS = ("synthetic", "synthetic-fibers")


def _table6(batch, truth):
    real, rows = np.asarray(truth["label"]) == 1, []
    scores = {name: hetdex_cnn.score_cutouts(batch, name) for name in MODELS}
    for regime, published in PAPER.items():
        rows.append([regime, "the paper, real data", *(f"{value:.3f}" for value in published)])
        for name, score in scores.items():
            ours = table6(real, score, batch.sn)[regime]
            rows.append([regime, f"`{name}`, simulated", *(f"{ours[key]:.3f}" for key in METRICS)])
    names = ["Threshold", "F1", "Precision", "Recall", "Accuracy", "Balanced", "AUC", "AUPRC"]
    table("table6", ["S/N", "Model", *names], rows)
    noise = np.asarray(truth["family"]) == b"noise"
    groups = {"False rejected": ~real, "Noise peaks rejected": noise, "Artifacts rejected": ~real & ~noise}
    rows = [
        [
            f"`{name}`",
            f"{np.mean(s[real] >= 0.5):.0%}",
            *(f"{np.mean(s[rows] < 0.5):.0%}" for rows in groups.values()),
        ]
        for name, s in scores.items()
    ]
    table("rejected", ["At a score of 0.5", "Real kept", *groups], rows)


def _narrow(batch):
    full, rows = hetdex_cnn.score_cutouts(batch), []
    for width in (80, 49, 40, 32, 24):
        start = 50 - width // 2
        score = hetdex_cnn.score_cutouts(batch.images[..., start : start + width], "synthetic")
        gaps = np.quantile(np.abs(score - full), [0.5, 0.95])
        rows.append(
            [width, *(f"{gap:.3f}" for gap in gaps), f"{np.mean((score >= 0.5) == (full >= 0.5)):.1%}"]
        )
    table("narrow", ["Columns", "Median gap", "95th percentile", "Same side of 0.5"], rows)


def _unfamiliar(batch):
    rows = []
    for name, spoil in {"ordinary": lambda images: images, **CORRUPTIONS}.items():
        status = hetdex_cnn.score(dataclasses.replace(batch, images=spoil(batch.images)))["cnn_status"]
        rows.append([name, f"{np.mean(status & 32 > 0):.1%}"])
    table("unfamiliar", ["Cutouts", "Marked with bit 32"], rows)


def _dee():
    root = inputs.simulation(4004, cutouts=20_000)
    dee = hetdex_cnn.dee_table(root / "cutouts.h5", hetdex_cnn.count_votes(root / "classifications.csv"))
    truth, mean = Table.read(root / "truth.fits"), np.asarray(dee["dee_mean"])
    kind = np.where(truth["label"] == 1, "real", np.where(truth["family"] == "noise", "noise", "artifact"))
    rows = []
    for number, name in reversed(SN_BINS.items()):
        inside = np.asarray(dee["dee_bin"]) == number
        lowest = {f"lowest {q:.0%}": mean <= np.quantile(mean[inside], q) for q in (0.1, 0.01)}
        for which, at in {"any": inside, **lowest, "below 0.2": mean < 0.2}.items():
            kinds = kind[inside & at]
            shares = [
                f"{np.mean(kinds == k):.0%}" if len(kinds) else None for k in ("artifact", "noise", "real")
            ]
            rows.append([name, which, len(kinds), *shares])
    table("dee", ["Bin", "`dee_mean`", "Rows", "Artifacts", "Noise peaks", "Real"], rows)


def main():
    root = inputs.simulation(2002, cutouts=15_000)
    batch = hetdex_cnn.get_cutouts(root / "cutouts.h5", fibers=True)
    _table6(batch, Table.read(root / "truth.fits"))
    _narrow(batch)
    _unfamiliar(batch)
    _dee()
