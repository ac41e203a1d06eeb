"""Figures of scores against labels: the paper's figures 4 to 7, 10, A.1 and C.1, and reliability."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hetdex_cnn.aliases import Array
from hetdex_cnn.model.uncertainty import SN_EDGES
from hetdex_cnn.report.drawing import (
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
from hetdex_cnn.stats.calibration import reliability
from hetdex_cnn.stats.metrics import Metrics, confusion
from hetdex_cnn.survey.constants import regimes

_TWO = ("high", "low")


def histograms(
    real: Array, values: Array, sn: Array, xlabel: str, metrics: Mapping[str, Metrics] | None = None
) -> Figure:
    figure, axes = panels(1, 2)
    for ax, name in zip(axes, _TWO, strict=True):
        rows = regimes(sn)[name]
        steps(ax, values[rows & real], SCORE_BINS, color=BLUE, label="real")
        steps(ax, values[rows & ~real], SCORE_BINS, color=ORANGE, label="false")
        if metrics and metrics[name]["threshold"] is not None:
            ax.axvline(metrics[name]["threshold"], color=GREY, ls="--", label="threshold")
        finish(ax, xlabel, "sources", REGIME_NAMES[name])
    return figure


def confusion_matrices(real: Array, score: Array, sn: Array, metrics: Mapping[str, Metrics]) -> Figure:
    figure, axes = panels(1, 3, height=3)
    for ax, (name, rows) in zip(axes, regimes(sn).items(), strict=True):
        threshold = metrics[name]["threshold"]
        if threshold is None:
            ax.set_axis_off()
            finish(ax, "", "", f"{REGIME_NAMES[name]}: undefined")
            continue
        masks, keys = confusion(real[rows], score[rows], threshold), np.array([["TP", "FN"], ["FP", "TN"]])
        counts = np.array([[masks[key].sum() for key in row] for row in keys])
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (i, j), key in np.ndenumerate(keys):
            text = f"{key} {shares[i, j]:.1%}\n({counts[i, j]:,})" if counts[i].any() else "no rows"
            ax.text(j, i, text, ha="center", va="center", color="white" if shares[i, j] > 0.6 else "black")
        ax.set(xticks=[0, 1], yticks=[0, 1], xticklabels=["real", "false"], yticklabels=["real", "false"])
        finish(ax, "predicted", "label", f"{REGIME_NAMES[name]}, at {threshold:.3f}")
    return figure


def curves(real: Array, score: Array, sn: Array, metrics: Mapping[str, Metrics]) -> Figure:
    from sklearn.metrics import precision_recall_curve, roc_curve

    figure, (roc, pr, by_cut) = panels(1, 3, 11, 3.6)
    for name, rows in regimes(sn).items():
        found, label, colour = metrics[name], REGIME_NAMES[name], REGIME_COLOURS[name]
        if found["auc"] is not None:
            roc.plot(
                *roc_curve(real[rows], score[rows])[:2], color=colour, label=f"{label}: {found['auc']:.3f}"
            )
            precision, recall, cuts = precision_recall_curve(real[rows], score[rows])
            pr.plot(recall, precision, color=colour, label=f"{label}: {found['auprc']:.3f}")
            pr.axhline(real[rows].mean(), color=colour, ls=":", lw=1)
            by_cut.plot(cuts, precision[:-1], color=colour, label=label)
    roc.plot([0, 1], [0, 1], color=GREY, ls=":", lw=1)
    finish(roc, "false positive rate", "true positive rate", "ROC, with AUC", "lower right")
    finish(pr, "recall", "precision", "Precision and recall, with AUPRC", "lower left")
    finish(by_cut, "threshold", "precision", "Precision against threshold", "lower right")
    for ax in figure.axes:
        ax.set(xlim=(0, 1), ylim=(0, 1.02))
    return figure


def learning_curves(folds: Sequence[Mapping[str, list[float]]]) -> Figure:
    figure, axes = panels(1, 2)
    for ax, what in zip(axes, ("loss", "accuracy"), strict=True):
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


def recovery_figure(score: Array, sn: Array, z: Array, found: Mapping[str, Metrics]) -> Figure:
    plots = [(score, SCORE_BINS, "score"), (sn, np.linspace(4.8, 15, 35), "S/N")]
    plots += [(z, np.linspace(1.9, 3.5, 17), "redshift")] * bool(np.isfinite(z).any())
    figure, axes = panels(1, len(plots))
    for ax, (values, bins, xlabel) in zip(axes, plots, strict=True):
        for name in _TWO:
            steps(ax, values[regimes(sn)[name]], bins, color=REGIME_COLOURS[name], label=REGIME_NAMES[name])
            if values is score and found[name]["threshold"] is not None:
                ax.axvline(found[name]["threshold"], color=REGIME_COLOURS[name], ls="--", lw=1)
        finish(ax, xlabel, "confirmed sources")
    return figure


def reliability_figure(probability: Array, label: Array, sn: Array) -> Figure:
    figure, axes = panels(1, 2, 8, 4)
    for ax, name in zip(axes, _TWO, strict=True):
        rows, title = regimes(sn)[name] & np.isfinite(probability), REGIME_NAMES[name]
        ax.plot([0, 1], [0, 1], color=GREY, ls=":")
        if rows.any():
            expected, found, count, error = reliability(probability[rows], label[rows])
            ax.errorbar(
                expected,
                found,
                np.sqrt(expected * (1 - expected) / count),
                color=REGIME_COLOURS[name],
                marker="o",
                ms=4,
            )
            title += f": calibration error {error:.3f}"
        ax.set(xlim=(0, 1), ylim=(0, 1))
        finish(ax, "cnn_prob", "share labelled real", title)
    return figure


def scatter_by_sn(sn: Array, scatter: Array) -> Figure:
    figure, ax = panels(1, 1, 6.5)
    number = np.digitize(sn, SN_EDGES)
    points: list[Any] = [
        (SN_EDGES[k - 1 : k + 1].mean(), scatter[number == k].mean(), scatter[number == k].std())
        for k in np.unique(number)
    ]
    ax.errorbar(*np.reshape(points, (-1, 3)).T, color=BLUE, marker="o", ms=4, capsize=2)
    ax.set_ylim(0)
    finish(ax, "S/N", "standard deviation of the score")
    return figure
