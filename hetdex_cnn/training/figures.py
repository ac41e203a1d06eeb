"""Figures of scores against labels: the paper's figures 4 to 7, 10, A.1 and C.1, and reliability."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import thinned, wilson_interval
from hetdex_cnn.core.drawing import (
    BLUE,
    COLOURS,
    GREY,
    ORANGE,
    REGIME_COLOURS,
    REGIME_NAMES,
    SCORE_BINS,
    finish,
    panels,
    steps,
    with_interval,
)
from hetdex_cnn.model.diagnostics import SN_EDGES
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.survey.sky import fwhm_kms, log_luminosity
from hetdex_cnn.training.metrics import Metrics, Ranking, confusion, ranking

_TWO = ("high", "low")
_FEWEST_FOR_A_MEAN = 5

#: Each model's Table 6, by its name.
Tables = Mapping[str, Mapping[str, Any]]


def _in_colours(models: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Each model's name, its value and its colour."""
    for (name, value), colour in zip(models.items(), itertools.cycle(COLOURS)):
        yield name, value, colour


def _title(title: str, model: str, models: Sized) -> str:
    """A panel's title, under its model's name if there are several."""
    return f"{model}\n{title}".strip() if len(models) > 1 else title


def histograms(
    real: Array, scores: Mapping[str, Array], sn: Array, xlabel: str, tables: Tables | None = None
) -> Figure:
    """For each of the named scores, histograms of real and of false candidates, at low and at high S/N."""
    figure, axes = panels(len(scores), 2, height=0.5 + 2.8 * len(scores), squeeze=False)
    for row, (model, values) in zip(axes, scores.items(), strict=True):
        for ax, name in zip(row, _TWO, strict=True):
            rows = regimes(sn)[name]
            steps(ax, values[rows & real], SCORE_BINS, color=BLUE, label="real")
            steps(ax, values[rows & ~real], SCORE_BINS, color=ORANGE, label="false")
            if tables and (threshold := tables[model][name]["threshold"]) is not None:
                ax.axvline(threshold, color=GREY, ls="--", label=f"threshold, {threshold:.3f}")
            finish(ax, xlabel, "sources", _title(REGIME_NAMES[name], model, scores))
    return figure


def _confusion_matrix(ax: Any, real: Array, score: Array, threshold: float) -> None:
    masks, keys = confusion(real, score, threshold), np.array([["TP", "FN"], ["FP", "TN"]])
    counts = np.array([[masks[key].sum() for key in row] for row in keys])
    enough = counts.sum(axis=1, keepdims=True) >= FEWEST_FOR_A_RATE
    shares = np.where(enough, counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), 0)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (i, j), key in np.ndenumerate(keys):
        share = f" {shares[i, j]:.1%}" if enough[i, 0] else ""
        text = f"{key}{share}\n({counts[i, j]:,})"
        ax.text(j, i, text, ha="center", va="center", color="white" if shares[i, j] > 0.6 else "black")
    ax.set(xticks=[0, 1], yticks=[0, 1], xticklabels=["real", "false"], yticklabels=["real", "false"])


def confusion_matrices(real: Array, scores: Mapping[str, Array], sn: Array, tables: Tables) -> Figure:
    """A confusion matrix for each model and each regime of S/N, at its threshold."""
    figure, axes = panels(len(scores), 3, height=3.1 * len(scores), squeeze=False)
    for row, (model, score) in zip(axes, scores.items(), strict=True):
        for ax, (name, rows) in zip(row, regimes(sn).items(), strict=True):
            if (threshold := tables[model][name]["threshold"]) is None:
                ax.set_axis_off()
                finish(ax, "", "", _title(f"{REGIME_NAMES[name]}: undefined", model, scores))
            else:
                _confusion_matrix(ax, real[rows], score[rows], threshold)
                title = _title(f"{REGIME_NAMES[name]}, at {threshold:.3f}", model, scores)
                finish(ax, "predicted", "label", title)
    return figure


def _draw_precision(ax: Any, ranks: Ranking, label: str, colour: str) -> Array:
    """Draw the precision against the threshold, and return the places in ``ranks`` that are drawn."""
    passing = ranks.real + ranks.false
    shown = thinned(np.flatnonzero(passing >= FEWEST_FOR_A_RATE), 1000)
    threshold, precision = ranks.threshold[shown], ranks.precision[shown]
    ax.plot(threshold, precision, color=colour, label=label)
    ax.fill_between(threshold, *wilson_interval(precision, passing[shown]), color=colour, alpha=0.15, lw=0)
    return shown


def _draw_curves(
    axes: Any, real: Array, score: Array, values: Metrics, intervals: Metrics, label: str, colour: str
) -> None:
    """One line in each of the three panels of `curves`."""
    if min(real.sum(), (~real).sum()) < FEWEST_FOR_A_RATE:
        return
    (roc, by_recall, by_cut), ranks = axes, ranking(real, score)
    auc, auprc = (with_interval(values[key], intervals[key]) for key in ("auc", "auprc"))
    roc.plot(np.r_[0, ranks.false_rate], np.r_[0, ranks.recall], color=colour, label=f"{label}: {auc}")
    shown = _draw_precision(by_cut, ranks, label, colour)
    by_recall.plot(ranks.recall[shown], ranks.precision[shown], color=colour, label=f"{label}: {auprc}")
    by_recall.axhline(real.mean(), color=colour, ls=":", lw=1)
    passed = score >= np.float32(values["threshold"])
    if passed.sum() >= FEWEST_FOR_A_RATE:
        bars = {
            key: np.abs(np.subtract(intervals[key], values[key]))[:, None] for key in ("precision", "recall")
        }
        dot = {"color": colour, "marker": "o", "ms": 5}
        roc.errorbar(passed[~real].mean(), values["recall"], bars["recall"], **dot)
        by_recall.errorbar(values["recall"], values["precision"], bars["precision"], bars["recall"], **dot)
        by_cut.errorbar(values["threshold"], values["precision"], bars["precision"], **dot)


def curves(real: Array, scores: Mapping[str, Array], sn: Array, tables: Tables) -> Figure:
    """ROC and precision curves. A dot marks each threshold, with its 95% intervals.

    One model's regimes of S/N share the panels. Several models share them, in a row for each regime.
    """
    several = len(scores) > 1
    figure, axes = panels(3 if several else 1, 3, 11, 10 if several else 3.6, squeeze=False)
    for k, (name, rows) in enumerate(regimes(sn).items()):
        for model, score, colour in _in_colours(scores):
            look = (model, colour) if several else (REGIME_NAMES[name], REGIME_COLOURS[name])
            values, intervals = tables[model][name], tables[model]["errors"][name]
            _draw_curves(axes[k if several else 0], real[rows], score[rows], values, intervals, *look)
    for (roc, by_recall, by_cut), name in zip(axes, regimes(sn), strict=False):
        where = f"{REGIME_NAMES[name]}\n" if several else ""
        roc.plot([0, 1], [0, 1], color=GREY, ls=":", lw=1)
        title = f"{where}ROC, with AUC (95% interval)"
        finish(roc, "false positive rate", "true positive rate", title, "lower right")
        title = f"{where}Precision and recall, with AUPRC (95%)"
        finish(by_recall, "recall", "precision", title, "lower left")
        finish(by_cut, "threshold", "precision", f"{where}Precision against threshold", "lower right")
    for ax in figure.axes:
        ax.set(xlim=(0, 1), ylim=(0, 1.02))
    return figure


def precision_figure(real: Array, scores: Mapping[str, Array], sn: Array) -> Figure:
    """For each model, the one panel of `curves` that rows which were cut on the score can give."""
    figure, axes = panels(1, len(scores), 1 + 5 * len(scores), squeeze=False)
    for ax, (model, score) in zip(axes[0], scores.items(), strict=True):
        for name, rows in regimes(sn).items():
            if rows.sum() >= FEWEST_FOR_A_RATE:
                ranks = ranking(real[rows], score[rows])
                _draw_precision(ax, ranks, REGIME_NAMES[name], REGIME_COLOURS[name])
        ax.set(xlim=(0, 1), ylim=(0, 1.02))
        finish(ax, "threshold", "precision", _title("", model, scores), "lower left")
    return figure


def learning_curves(models: Mapping[str, Sequence[Mapping[str, list[float]]]]) -> Figure:
    """For each model, each fold's loss and, unless it learnt from repeats, its accuracy by epoch."""
    figure, axes = panels(len(models), 2, height=3.3 * len(models), squeeze=False)
    for row, (model, folds) in zip(axes, models.items(), strict=True):
        for ax, what in zip(row, ("loss", "accuracy"), strict=True):
            if f"train_{what}" not in folds[0]:
                ax.set_axis_off()
                continue
            for k, (fold, colour) in enumerate(zip(folds, itertools.cycle(COLOURS)), start=1):
                for part, style in (("train", "--"), ("validation", "-")):
                    values = fold[f"{part}_{what}"]
                    look = {"ls": style, "marker": "o" if len(values) == 1 else None, "color": colour}
                    ax.plot(np.arange(len(values)) + 1, values, lw=1.2, label=f"fold {k}, {part}", **look)
            finish(ax, "epoch", what, model, legend="best" if what == "loss" else None)
    return figure


def purity_figure(purity: Mapping[str, Sequence[Metrics]]) -> Figure:
    """Each model's purity against the rows kept, with its interval, and the floor of the same rows."""
    figure, ax = panels(1, 1, 7, 4.2)
    for name, cuts, colour in _in_colours(purity):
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


def recovery_figure(confirmed: Mapping[str, tuple[Array, Array, Array]], tables: Tables) -> Figure:
    """For each model, histograms of the confirmed sources' score, S/N and redshift, at low and high S/N."""
    bins = {"score": SCORE_BINS, "S/N": np.linspace(4.8, 15, 35)}
    if any(np.isfinite(z).any() for _, _, z in confirmed.values()):
        bins["redshift"] = np.linspace(1.9, 3.5, 17)
    figure, axes = panels(len(confirmed), len(bins), height=0.5 + 2.8 * len(confirmed), squeeze=False)
    for row, (model, (score, sn, z)) in zip(axes, confirmed.items(), strict=True):
        for ax, xlabel, values in zip(row, bins, (score, sn, z), strict=False):
            for name in _TWO:
                colour, threshold = REGIME_COLOURS[name], tables[model]["recovery"][name]["threshold"]
                steps(ax, values[regimes(sn)[name]], bins[xlabel], color=colour, label=REGIME_NAMES[name])
                if values is score and threshold is not None:
                    ax.axvline(threshold, color=colour, ls="--", lw=1)
            legend = "upper right" if values is sn else None
            finish(ax, xlabel, "confirmed sources", _title("", model, confirmed), legend)
    return figure


def scatter_by_sn(scatters: Mapping[str, tuple[Array, Array]]) -> Figure:
    """Each model's mean scatter of scores under fresh noise, in bins of S/N: the paper's figure C.1."""
    figure, ax = panels(1, 1, 6.5)
    for model, (sn, scatter), colour in _in_colours(scatters):
        number = np.digitize(sn, SN_EDGES)
        points: list[Any] = [
            (SN_EDGES[k - 1 : k + 1].mean(), scatter[number == k].mean(), scatter[number == k].std())
            for k in np.flatnonzero(np.bincount(number) >= _FEWEST_FOR_A_MEAN)
        ]
        ax.errorbar(*np.reshape(points, (-1, 3)).T, color=colour, marker="o", ms=4, capsize=2, label=model)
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
        ax.minorticks_off()
        ax.yaxis.set_major_formatter("{x:,.0f}")
        finish(ax, xlabel, "sources", legend="upper right")
    return figure
