"""Figures of scores against labels: the paper's figures 4 to 7, 10, A.1 and C.1, and reliability."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE, wilson_interval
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
from hetdex_cnn.model.diagnostics import SN_EDGES
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.survey.sky import fwhm_kms, log_luminosity
from hetdex_cnn.training.metrics import Metrics, confusion, ranking

_TWO = ("high", "low")
_FEWEST_FOR_A_MEAN = 5


def histograms(
    real: Array, values: Array, sn: Array, xlabel: str, metrics: Mapping[str, Metrics] | None = None
) -> Figure:
    """Histograms of some values for real and for false candidates, at low and at high S/N."""
    figure, axes = panels(1, 2)
    for ax, name in zip(axes, _TWO, strict=True):
        rows = regimes(sn)[name]
        steps(ax, values[rows & real], SCORE_BINS, color=BLUE, label="real")
        steps(ax, values[rows & ~real], SCORE_BINS, color=ORANGE, label="false")
        if metrics and metrics[name]["threshold"] is not None:
            ax.axvline(
                metrics[name]["threshold"],
                color=GREY,
                ls="--",
                label=f"threshold, {metrics[name]['threshold']:.3f}",
            )
        finish(ax, xlabel, "sources", REGIME_NAMES[name])
    return figure


def confusion_matrices(real: Array, score: Array, sn: Array, metrics: Mapping[str, Metrics]) -> Figure:
    """A confusion matrix for each regime of S/N, at its threshold."""
    figure, axes = panels(1, 3, height=3)
    for ax, (name, rows) in zip(axes, regimes(sn).items(), strict=True):
        threshold = metrics[name]["threshold"]
        if threshold is None:
            ax.set_axis_off()
            finish(ax, "", "", f"{REGIME_NAMES[name]}: undefined")
            continue
        masks, keys = confusion(real[rows], score[rows], threshold), np.array([["TP", "FN"], ["FP", "TN"]])
        counts = np.array([[masks[key].sum() for key in row] for row in keys])
        enough = counts.sum(axis=1, keepdims=True) >= FEWEST_FOR_A_RATE
        shares = np.where(enough, counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), 0)
        ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (i, j), key in np.ndenumerate(keys):
            share = f" {shares[i, j]:.1%}" if enough[i, 0] else ""
            text = f"{key}{share}\n({counts[i, j]:,})"
            ax.text(j, i, text, ha="center", va="center", color="white" if shares[i, j] > 0.6 else "black")
        ax.set(xticks=[0, 1], yticks=[0, 1], xticklabels=["real", "false"], yticklabels=["real", "false"])
        finish(ax, "predicted", "label", f"{REGIME_NAMES[name]}, at {threshold:.3f}")
    return figure


def curves(real: Array, score: Array, sn: Array, metrics: Mapping[str, Any]) -> Figure:
    """ROC and precision curves. A dot marks each regime's threshold, with its 95% intervals."""
    figure, (roc, by_recall, by_cut) = panels(1, 3, 11, 3.6)
    for name, rows in regimes(sn).items():
        values, intervals = metrics[name], metrics["errors"][name]
        label, colour = REGIME_NAMES[name], REGIME_COLOURS[name]
        if min(values["n_real"], values["n"] - values["n_real"]) < FEWEST_FOR_A_RATE:
            continue
        ranks = ranking(real[rows], score[rows])
        auc, auprc = (f"{values[key]:.3f} ± {np.ptp(intervals[key]) / 2:.3f}" for key in ("auc", "auprc"))
        roc.plot(np.r_[0, ranks.false_rate], np.r_[0, ranks.recall], color=colour, label=f"{label}: {auc}")
        passing = ranks.real + ranks.false
        shown = thinned(np.flatnonzero(passing >= FEWEST_FOR_A_RATE), 1000)
        precision = ranks.precision[shown]
        by_recall.plot(ranks.recall[shown], precision, color=colour, label=f"{label}: {auprc}")
        by_recall.axhline(real[rows].mean(), color=colour, ls=":", lw=1)
        by_cut.plot(ranks.threshold[shown], precision, color=colour, label=label)
        by_cut.fill_between(
            ranks.threshold[shown],
            *wilson_interval(precision, passing[shown]),
            color=colour,
            alpha=0.15,
            lw=0,
        )
        passed = score[rows] >= np.float32(values["threshold"])
        if passed.sum() >= FEWEST_FOR_A_RATE:
            bars = {
                key: np.abs(np.subtract(intervals[key], values[key]))[:, None]
                for key in ("precision", "recall")
            }
            dot = {"color": colour, "marker": "o", "ms": 5}
            roc.errorbar(passed[~real[rows]].mean(), values["recall"], bars["recall"], **dot)
            by_recall.errorbar(
                values["recall"], values["precision"], bars["precision"], bars["recall"], **dot
            )
            by_cut.errorbar(values["threshold"], values["precision"], bars["precision"], **dot)
    roc.plot([0, 1], [0, 1], color=GREY, ls=":", lw=1)
    finish(roc, "false positive rate", "true positive rate", "ROC, with AUC", "lower right")
    finish(by_recall, "recall", "precision", "Precision and recall, with AUPRC", "lower left")
    finish(by_cut, "threshold", "precision", "Precision against threshold", "lower right")
    for ax in figure.axes:
        ax.set(xlim=(0, 1), ylim=(0, 1.02))
    return figure


def learning_curves(folds: Sequence[Mapping[str, list[float]]]) -> Figure:
    """Each fold's loss and, unless it learnt from repeats, its accuracy by epoch."""
    shown = [what for what in ("loss", "accuracy") if f"train_{what}" in folds[0]]
    figure, axes = panels(1, len(shown), 5 * len(shown), squeeze=False)
    for ax, what in zip(axes[0], shown, strict=True):
        for k, fold in enumerate(folds):
            for part, style in (("train", "--"), ("validation", "-")):
                values, colour = fold[f"{part}_{what}"], (BLUE, ORANGE, GREEN, PINK, SKY)[k % 5]
                marker = "o" if len(values) == 1 else None
                ax.plot(
                    np.arange(len(values)) + 1,
                    values,
                    ls=style,
                    marker=marker,
                    color=colour,
                    lw=1.2,
                    label=f"fold {k + 1}, {part}",
                )
        finish(ax, "epoch", what, legend="best" if what == "loss" else None)
    return figure


def purity_figure(purity: Mapping[str, Sequence[Metrics]]) -> Figure:
    """Each model's purity against the rows kept, with its interval, and the floor of the same rows."""
    figure, ax = panels(1, 1, 7, 4.2)
    for (name, cuts), colour in zip(purity.items(), itertools.cycle((BLUE, ORANGE, GREEN, PINK, SKY))):
        known = [cut for cut in cuts if cut["purity"] is not None]
        kept, estimate, floor, interval = (
            np.array([cut[key] for cut in known]) for key in ("kept", "purity", "floor", "purity_interval")
        )
        ax.plot(kept, estimate, color=colour, marker="o", ms=3, label=name)
        ax.fill_between(kept, *interval.reshape(-1, 2).T, color=colour, alpha=0.15, lw=0)
        ax.plot(kept, floor, color=colour, ls=":", label=f"{name}: floor")
    ax.set_xlim(0)
    finish(ax, "rows kept, from the highest score down", "purity")
    return figure


def recovery_figure(score: Array, sn: Array, z: Array, recovered: Mapping[str, Metrics]) -> Figure:
    """Histograms of score, S/N and redshift for confirmed sources, at low and at high S/N."""
    plots = [(score, SCORE_BINS, "score"), (sn, np.linspace(4.8, 15, 35), "S/N")]
    if np.isfinite(z).any():
        plots.append((z, np.linspace(1.9, 3.5, 17), "redshift"))
    figure, axes = panels(1, len(plots))
    for ax, (values, bins, xlabel) in zip(axes, plots, strict=True):
        for name in _TWO:
            steps(ax, values[regimes(sn)[name]], bins, color=REGIME_COLOURS[name], label=REGIME_NAMES[name])
            if values is score and recovered[name]["threshold"] is not None:
                ax.axvline(recovered[name]["threshold"], color=REGIME_COLOURS[name], ls="--", lw=1)
        finish(ax, xlabel, "confirmed sources")
    return figure


def scatter_by_sn(sn: Array, scatter: Array) -> Figure:
    """The mean scatter of scores under fresh noise, in bins of S/N: the paper's figure C.1."""
    figure, ax = panels(1, 1, 6.5)
    number = np.digitize(sn, SN_EDGES)
    points: list[Any] = [
        (SN_EDGES[k - 1 : k + 1].mean(), scatter[number == k].mean(), scatter[number == k].std())
        for k in np.flatnonzero(np.bincount(number) >= _FEWEST_FOR_A_MEAN)
    ]
    ax.errorbar(*np.reshape(points, (-1, 3)).T, color=BLUE, marker="o", ms=4, capsize=2)
    ax.set_ylim(0)
    finish(ax, "S/N", "standard deviation of the score")
    return figure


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
