"""Figures of a whole catalog, and of what its probabilities say of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE, REDSHIFT_EDGES, running_purity
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import thinned
from hetdex_cnn.core.drawing import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    REGIME_COLOURS,
    REGIME_NAMES,
    SCORE_BINS,
    SKY,
    finish,
    panels,
    steps,
)
from hetdex_cnn.core.status import PROBABILITY
from hetdex_cnn.survey.constants import LYMAN_ALPHA, SN_LIMIT, redshift, regimes
from hetdex_cnn.synthetic.virus import SKY_DIPS, sky

THRESHOLDS = {0.3: GREEN, 0.5: BLUE, 0.7: ORANGE}
#: The survey's target, in LAEs to an IFU.
TARGET_DENSITY = 2.5

Row = Mapping[str, Any]


def thresholds_of(summary: Mapping[str, Any]) -> list[float]:
    """A release's threshold, or those of its slices of redshift."""
    if summary["threshold"] is not None:
        return [summary["threshold"]]
    return list(summary["slice_thresholds"].values())


def mark_thresholds(ax: Any, thresholds: Sequence[float]) -> None:
    label = f"threshold, {thresholds[0]:.3f}" if len(thresholds) == 1 else "the slices' thresholds"
    for number, threshold in enumerate(thresholds):
        ax.axvline(threshold, color="black", ls="--", lw=1, label=None if number else label)


def over_the_sky(rows: int, height: float) -> tuple[Figure, Sequence[Any]]:
    """Axes over redshift, with the sky's spectrum in a strip below them and its blue dips shaded."""
    figure, axes = panels(rows + 1, 1, height=height, sharex=True, height_ratios=[3] * rows + [1])
    wave = np.arange(3520.0, 5480.0, 2)
    axes[-1].plot(redshift(wave), sky(wave) / np.median(sky(wave)), color=SKY, lw=1)
    axes[-1].set(xlim=REDSHIFT_EDGES[[0, -1]], yticks=[])
    finish(axes[-1], "redshift", "sky\nmodel")
    for ax in axes:
        for dip in SKY_DIPS:
            ax.axvspan(*redshift(dip + np.array([-10, 10])), color="#f0f0f0", lw=0, zorder=0)
    to_wave = (lambda z: LYMAN_ALPHA * (1 + z), redshift)
    axes[0].secondary_xaxis("top", functions=to_wave).set_xlabel("wavelength (Å)")
    return figure, axes[:-1]


def redshifts_by_sn(z: Array, sn: Array) -> Figure:
    figure, (ax,) = over_the_sky(1, 4.4)
    for name, rows in regimes(sn).items():
        steps(ax, z[rows], REDSHIFT_EDGES, color=REGIME_COLOURS[name], label=REGIME_NAMES[name])
    finish(ax, "", "candidates in 0.025", legend="upper right")
    return figure


def scores_by_sn(score: Array, sn: Array, passes: Array, thresholds: Sequence[float]) -> Figure:
    figure, axes = panels(1, 3, height=3)
    for ax, (name, rows) in zip(axes, regimes(sn).items(), strict=True):
        colour = REGIME_COLOURS[name]
        steps(ax, score[rows], SCORE_BINS, color=colour)
        steps(ax, score[rows & passes], SCORE_BINS, color=colour, fill=True, alpha=0.2, label="passing")
        if thresholds:
            mark_thresholds(ax, thresholds)
        finish(ax, "score", "candidates", REGIME_NAMES[name], "upper left" if ax is axes[0] else None)
    return figure


def _selections(score: Array, passes: Array) -> list[tuple[str, Array, dict[str, Any]]]:
    """All rows, the paper's three cuts and the release's own, each with its label and its style."""
    cuts = [
        (f"score ≥ {cut}", score >= np.float32(cut), {"color": colour, "linewidth": 1})
        for cut, colour in THRESHOLDS.items()
    ]
    everything = ("all candidates", np.ones(len(score), bool), {"color": GREY})
    return [everything, *cuts, ("this release", passes, {"color": "black", "linewidth": 2})]


def redshifts_by_score(z: Array, score: Array, passes: Array) -> Figure:
    figure, (ax,) = over_the_sky(1, 4.8)
    for label, rows, style in _selections(score, passes):
        steps(ax, z[rows], REDSHIFT_EDGES, label=f"{label} ({rows.sum():,})", **style)
    ax.set_ylim(0, 1.15 * ax.get_ylim()[1])
    finish(ax, "", "candidates in 0.025", legend="upper right")
    return figure


def cumulative(sn: Array, score: Array, passes: Array, n_ifu: int | None) -> Figure:
    """Candidates above each S/N, for each selection on the score."""
    figure, ax = panels(1, 1, 7.5, 3.8)
    limits = np.linspace(SN_LIMIT, 8, 65).astype(np.float32)
    for label, rows, style in _selections(score, passes):
        counts = np.histogram(sn[rows], np.r_[limits, np.inf])[0][::-1].cumsum()[::-1]
        ax.plot(limits, counts / (n_ifu or 1), label=label, **style)
    ylabel = "candidates above the limit"
    if n_ifu:
        ax.axhline(TARGET_DENSITY, color=PINK, ls="--", lw=1, label=f"the survey's target, {TARGET_DENSITY}")
        ylabel += ", for each IFU"
    ax.set_ylim(0)
    finish(ax, "S/N limit", ylabel, legend="upper right")
    return figure


def by_subset(expected: Sequence[Row], key: str, goal: float | None) -> Figure:
    """Expected purity and completeness of each part of a release, with their intervals."""
    figure, axes = panels(1, 2, height=0.9 + 0.3 * len(expected), sharey=True)
    for ax, name in zip(axes, (key, "completeness"), strict=True):
        for y, row in enumerate(expected):
            if row[name] is not None:
                ax.plot(row[f"{name}_interval"], [y, y], color=BLUE)
                ax.plot(row[name], y, "o", color=BLUE)
        finish(ax, f"expected {name}, with its 95% interval", "")
    if goal is not None:
        axes[0].axvline(goal, color=GREY, ls="--")
        axes[0].set_title(f"dashed: the goal, {goal:g}", fontsize=10)
    names = [row["subset"] for row in expected]
    axes[0].set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    return figure


def trade_off(columns: Mapping[str, Array], summary: Row, key: str) -> Figure:
    """Purity and completeness against the threshold, without any further cut."""
    rows = thinned(np.flatnonzero(np.isfinite(columns[PROBABILITY])), 200_000)
    chance = columns[PROBABILITY][rows]
    thresholds, count, purity = running_purity(columns[summary["cut_on"]][rows], chance)
    shown = thinned(np.flatnonzero(count >= FEWEST_FOR_A_RATE), 2000)
    figure, ax = panels(1, 1, 7.5, 3.4)
    ax.plot(thresholds[shown], purity[shown], color=BLUE, label=key)
    ax.plot(thresholds[shown], (count * purity / chance.sum())[shown], color=ORANGE, label="completeness")
    mark_thresholds(ax, thresholds_of(summary))
    if summary["threshold"] is not None and (interval := summary[key]["expected"][0][f"{key}_interval"]):
        label = f"95% interval of the passing rows' {key}"
        ax.vlines(summary["threshold"], *interval, color=BLUE, lw=7, alpha=0.35, label=label)
    ax.set(xlim=(0, 1), ylim=(0, 1.02))
    finish(ax, f"threshold on {summary['cut_on']}", "expected share", legend="lower left")
    return figure


def _binned(ax: Any, bins: Sequence[Row], name: str, colour: str, label: str | None = None) -> None:
    """One value for each redshift bin, with its interval if it has one. Bins with none stay empty."""
    edges = np.array([bins[0]["z"][0], *(row["z"][1] for row in bins)])
    ax.stairs(
        np.array([row[name] for row in bins], float),
        edges,
        baseline=None,
        color=colour,
        label=label,
        lw=1.5,
    )
    ends = np.array([row.get(f"{name}_interval") or [np.nan] * 2 for row in bins])
    known = np.isfinite(ends[:, 0])
    width = edges[1] - edges[0]
    low, high = ends[known].T
    ax.bar(edges[:-1][known], high - low, width, low, align="edge", color=colour, alpha=0.22, lw=0)


def contamination(bins: Sequence[Row], key: str) -> Figure:
    """Expected contamination and completeness along the spectrum."""
    figure, (above, below) = over_the_sky(2, 5.6)
    _binned(above, bins, "contamination", ORANGE)
    _binned(below, bins, "completeness", BLUE)
    above.set_ylim(0)
    below.set_ylim(0, 1.02)
    finish(above, "", "contamination" if key == "purity" else "disagreement")
    finish(below, "", "completeness")
    return figure


def mean_weights(bins: Sequence[Row]) -> Figure:
    """The mean weight of real lines, and of all candidates, along the spectrum."""
    figure, (ax,) = over_the_sky(1, 4.2)
    _binned(ax, bins, "mean_weight_of_real", BLUE, "of the real lines")
    _binned(ax, bins, "mean_weight", GREY, "of all candidates")
    ax.set_ylim(0, 1)
    finish(ax, "", "mean weight", legend="lower center")
    return figure
