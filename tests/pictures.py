"""Measures that can be taken on the published pictures of real cutouts."""

import numpy as np
from astropy.table import Table

OFF_LINE = np.r_[:13, 28:40]


def as_pictures(images):
    """Scaled and clipped as the published pictures are."""
    off = images[:, :, OFF_LINE]
    return np.clip(
        (images - off.mean(axis=(1, 2), keepdims=True)) / off.std(axis=(1, 2), keepdims=True), -3, 3
    )


def geometry(pictures):
    """Each measure of a stack of pictures, with the tolerance within which two stacks agree."""
    stack, off = pictures.mean(axis=0), pictures[:, :, OFF_LINE]
    line = stack - stack[:, OFF_LINE].mean(axis=1, keepdims=True)
    by_row, rms = line[:, 18:23].sum(axis=1), np.sqrt(np.mean(off**2, axis=(0, 2)))
    unit = (off - off.mean(axis=2, keepdims=True)) / (off.std(axis=2, keepdims=True) + 1e-9)
    return {
        "row of the line": (np.average(np.arange(7), weights=by_row[:7]), 0.3),
        "column of the line": (np.average(np.arange(15, 26), weights=line[1:6, 15:26].sum(axis=0)), 0.4),
        "noise by row": (rms, 0.15),
        "noise, trace over gap": (np.sqrt(np.mean(rms[2:5] ** 2) / np.mean(rms[7:] ** 2)), 0.35),
        "line by row": (by_row / by_row.max(), 0.2),
        "correlation along rows": (np.mean(unit[:, :, 1:] * unit[:, :, :-1]), 0.08),
        "correlation along columns": (np.mean(unit[:, 1:] * unit[:, :-1]), 0.08),
    }


def real_pictures(folder):
    """Those that were read back exactly, from HDR2 or later."""
    listed = Table.read(folder / "cutouts.csv")
    exact = (listed["quality"] == "exact") & (listed["release"] != "HDR1")
    return as_pictures(np.load(folder / "cutouts_9x40.npz")["image"][exact])


def dip_crowding(wave, sn):
    """How much denser low-S/N candidates are within 8 Å of the sky's blue dips than 15 to 40 Å from one."""

    def counts(values):
        values = values[(values > 3560) & (values < 4020)]
        apart = np.abs(values[:, None] - [3608, 3681, 3767, 3887, 3935, 3969]).min(axis=1)
        return np.array([np.sum(apart < 8), np.sum((apart > 15) & (apart < 40))])

    found = counts(np.asarray(wave)[np.asarray(sn) <= 5.5])
    inside, beside = found / counts(np.arange(3560, 4020, 0.1))
    return inside / beside, inside / beside * np.sqrt((1 / found).sum())
