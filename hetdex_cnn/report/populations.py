"""Figures of whole catalogs: the paper's figures 1, 4 and 11 to 14."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from matplotlib.figure import Figure

from hetdex_cnn.aliases import Array
from hetdex_cnn.report.drawing import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    REGIME_COLOURS,
    REGIME_NAMES,
    SCORE_BINS,
    finish,
    panels,
    steps,
)
from hetdex_cnn.survey.catalog import fwhm_kms, log_luminosity
from hetdex_cnn.survey.constants import SN_LIMIT, regimes

REDSHIFT_BINS = np.linspace(1.9, 3.5, 65)
THRESHOLDS = {0.3: GREEN, 0.5: BLUE, 0.7: ORANGE}
#: The survey's target, in LAEs to an IFU.
TARGET_DENSITY = 2.5


def distributions(samples: Mapping[str, Mapping[str, Array]]) -> Figure:
    """S/N, luminosity and line width of up to three samples, the whole first, as far as their columns go."""
    plots: list[tuple[str, list[str], Callable[..., Array], Array]] = [
        ("S/N", ["sn"], lambda sn: sn, np.linspace(4.8, 15, 52)),
        ("log Lyα luminosity (erg/s)", ["wave", "flux"], log_luminosity, np.linspace(42, 44.2, 45)),
        ("Lyα FWHM (km/s)", ["wave", "linewidth"], fwhm_kms, np.linspace(100, 1900, 37)),
    ]
    plots = [plot for plot in plots if all(set(plot[1]) <= set(columns) for columns in samples.values())]
    figure, axes = panels(1, max(1, len(plots)), 1 + 3.3 * max(1, len(plots)), squeeze=False)
    for ax, (xlabel, needs, derive, bins) in zip(axes[0], plots, strict=False):
        for (name, columns), colour in zip(samples.items(), (GREY, BLUE, ORANGE), strict=False):
            steps(ax, derive(*(columns[need] for need in needs)), bins, color=colour, label=name)
        ax.set_ylim(0.7, max(10, 2 * ax.get_ylim()[1]))
        ax.set_yscale("log")
        finish(ax, xlabel, "sources", legend="upper right")
    return figure


def redshifts_by_sn(z: Array, sn: Array) -> Figure:
    figure, ax = panels(1, 1)
    for name, rows in regimes(sn).items():
        steps(ax, z[rows], REDSHIFT_BINS, color=REGIME_COLOURS[name], label=REGIME_NAMES[name])
    finish(ax, "redshift", "candidates in 0.025")
    return figure


def scores_by_sn(score: Array, sn: Array) -> Figure:
    figure, axes = panels(1, 3, height=3)
    for ax, (name, rows) in zip(axes, regimes(sn).items(), strict=True):
        steps(ax, score[rows], SCORE_BINS, color=REGIME_COLOURS[name])
        finish(ax, "score", "candidates", REGIME_NAMES[name])
    return figure


def _selections(score: Array) -> list[tuple[str, Array, str]]:
    cuts = [(f"score ≥ {cut}", score >= np.float32(cut), colour) for cut, colour in THRESHOLDS.items()]
    return [("all candidates", np.ones(len(score), bool), GREY), *cuts]


def redshifts_by_score(z: Array, score: Array) -> Figure:
    figure, ax = panels(1, 1, height=3.8)
    for label, rows, colour in _selections(score):
        steps(ax, z[rows], REDSHIFT_BINS, color=colour, label=f"{label} ({rows.sum():,})")
    finish(ax, "redshift", "candidates in 0.025")
    return figure


def cumulative(sn: Array, score: Array, n_ifu: int | None) -> Figure:
    figure, ax = panels(1, 1, 7.5, 3.8)
    limits = np.linspace(SN_LIMIT, 8, 65).astype(np.float32)
    for label, rows, colour in _selections(score):
        counts = np.histogram(sn[rows], np.r_[limits, np.inf])[0][::-1].cumsum()[::-1]
        ax.plot(limits, counts / (n_ifu or 1), color=colour, label=label)
    if n_ifu:
        ax.axhline(
            TARGET_DENSITY, color="black", ls="--", lw=1, label=f"the survey's target, {TARGET_DENSITY}"
        )
    ax.set_ylim(0)
    finish(ax, "S/N limit", "candidates above the limit" + ", for each IFU" * bool(n_ifu))
    return figure


def purity_by_subset(expected: list[dict], goal: float) -> Figure:
    figure, axes = panels(1, 2, height=3.2, sharey=True)
    for ax, what in zip(axes, ("purity", "completeness"), strict=True):
        for y, row in enumerate(expected):
            if row[what] is not None:
                ax.plot(row[f"{what}_interval"], [y] * len(row[f"{what}_interval"]), color=BLUE)
                ax.plot(row[what], y, "o", color=BLUE)
        finish(ax, f"expected {what}, with its 95% interval", "")
    axes[0].axvline(goal, color=GREY, ls="--")
    axes[0].set(
        yticks=range(len(expected)),
        yticklabels=[row["subset"] for row in expected],
        ylim=(len(expected) - 0.5, -0.5),
    )
    return figure
