"""The evaluation report."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.model.gradcam import Explanation
from hetdex_cnn.report import classification as figures
from hetdex_cnn.report.cutouts import collapsed_spectra, gallery
from hetdex_cnn.report.drawing import REGIME_NAMES
from hetdex_cnn.report.page import Section, figure_files, with_interval, write_page
from hetdex_cnn.report.populations import distributions
from hetdex_cnn.stats.metrics import METRICS, PAPER_RECALL

#: Figures that an earlier report in the same folder may have had, and this one may not.
OPTIONAL_FIGURES = figure_files(
    "elixer", "learning", "gradcam", "gradcam_spectra", "reliability", "recovery", "uncertainty"
)
EXAMPLES = 4


@dataclass
class Evidence:
    """What the report draws, besides the metrics. An optional part that is None is left out."""

    real: Array
    score: Array
    sn: Array
    #: Catalog columns of the same rows, and of the whole catalog.
    columns: dict[str, Array]
    catalog: dict[str, Array]
    #: A few rows of each outcome, and which of them belong to which.
    examples: Explanation
    outcomes: dict[str, Array]
    curves: list = field(default_factory=list)
    probability: Array | None = None
    #: Score, S/N and redshift of an all-real sample.
    confirmed: tuple[Array, Array, Array] | None = None
    #: S/N and the score's scatter.
    scatter: tuple[Array, Array] | None = None


def _table6(metrics: dict[str, Any]) -> Section:
    spreads = metrics.get("intervals", {})
    rows = [
        [
            name.replace("_", " "),
            *(with_interval(metrics[r][name], spreads.get(r, {}).get(name)) for r in REGIME_NAMES),
        ]
        for name in METRICS
    ]
    extras = {
        "rows": "n",
        "labelled real": "n_real",
        "precision at 0.5": "precision_at_0.5",
        "accuracy of always guessing the larger class": "naive_accuracy",
    }
    rows += [[label, *(metrics[r][key] for r in REGIME_NAMES)] for label, key in extras.items()]
    text = "As in Table 6 of Mukae et al. "
    text += (
        "The threshold was given."
        if metrics["threshold_given"]
        else "Each threshold has the best F1 on these same rows."
    )
    text += " Guessing has a balanced accuracy and an AUC of 0.5."
    text += f" In brackets are the central 95% of {metrics['seeds']} seeds." * bool(spreads)
    return Section("Metrics", text, tables=[[["", *REGIME_NAMES.values()], *rows]])


def _comparison(entries: dict[str, dict[str, Any]]) -> Section:
    def show(entry: dict[str, Any], spread: list[float] | None) -> str:
        return with_interval(spread[1] if spread else None, spread if entry["seeds"] > 1 else None)

    header = ["", *(f"AUC, {name}" for name in REGIME_NAMES.values()), "false rate", "precision"]
    rows = [
        [name, *(show(e, s) for s in (*e["auc"].values(), e["false_rate"], e["precision"]))]
        for name, e in entries.items()
    ]
    tables: list[Any] = [[header, *rows]]
    if families := next(iter(entries.values()))["families"]:
        rows = [
            [k, v["rows"], *(show(e, e["families"][k]["false_rate"]) for e in entries.values())]
            for k, v in families.items()
        ]
        tables.append([["false rate by family", "rows", *entries], *rows])
    text = (
        "All on the same rows, as the median over any seeds. The false rate is the share of the false rows "
        f"at S/N 4.8 to 5.5 that pass when {PAPER_RECALL:.1%} of the real ones do, as in the paper; the "
        "precision goes with it."
    )
    return Section("Comparison", text, tables=tables)


def _sections(found: Evidence, metrics: dict[str, Any]) -> Iterator[Section]:
    scored = (found.real, found.score, found.sn)
    yield _table6(metrics)
    drawn = {
        "scores": figures.histograms(*scored, "score", metrics),
        "confusion": figures.confusion_matrices(*scored, metrics),
    }
    text = "As in figures 6 and 7. Dotted lines show what guessing gives."
    yield Section("Classification", text, {**drawn, "curves": figures.curves(*scored, metrics)})
    yield _comparison(metrics["comparison"])
    if "plya_classification" in found.columns:
        figure = figures.histograms(
            found.real, found.columns["plya_classification"], found.sn, "plya_classification"
        )
        text = "ELiXer tells Lyman-alpha from other lines, not lines from noise: a reference, not a rival."
        yield Section("ELiXer", text, {"elixer": figure})
    if found.curves:
        text = "As in figure 5. Dropout acts only in training, so the validation loss may be the lower."
        yield Section("Learning curves", text, {"learning": figures.learning_curves(found.curves)})
    classes = {
        name: {k: v[rows] for k, v in found.columns.items()}
        for name, rows in (("real", found.real), ("false", ~found.real))
    }
    figure = distributions(
        {"whole catalog": found.catalog, **classes}
        if "sn" in found.catalog
        else {"all labelled": found.columns, **classes}
    )
    yield Section("The sample", "As in figure 4, with every line taken as Lyman-alpha.", {"sample": figure})
    text = "Random rows of each outcome, as the network sees them (figure 8). More light is darker."
    yield Section(
        "Examples", text, {"examples": gallery(found.examples, found.outcomes, EXAMPLES, maps=False)}
    )
    if firsts := {name.replace("\n", ", "): int(at[0]) for name, at in found.outcomes.items() if len(at)}:
        drawn = {
            "gradcam": gallery(found.examples, found.outcomes, EXAMPLES, maps=True),
            "gradcam_spectra": collapsed_spectra(found.examples, firsts),
        }
        text = (
            "The same cutouts with each layer's map, from 0 (black) to 1 (figure 9); then the first of each "
            "row, averaged over its rows (figure B.1)."
        )
        yield Section("Grad-CAM++", text, drawn)
    if found.probability is not None:
        text = "cnn_prob against the labels. On the calibration's own rows, this checks only its shape."
        yield Section(
            "Reliability",
            text,
            {"reliability": figures.reliability_figure(found.probability, found.real, found.sn)},
        )
    if found.confirmed is not None:
        rows = [[REGIME_NAMES[name], *row.values()] for name, row in metrics["recovery"].items()]
        figure = figures.recovery_figure(*found.confirmed, metrics["recovery"])
        text = "The share of an all-real sample that reaches each threshold, as in figure 10."
        yield Section(
            "Recovery", text, {"recovery": figure}, [[["", "sources", "threshold", "recovered"], *rows]]
        )
    if found.scatter is not None and np.size(found.scatter):
        text = "The score's deviation under 1,000 draws of noise: mean and scatter by S/N (figure C.1)."
        yield Section("Uncertainty", text, {"uncertainty": figures.scatter_by_sn(*found.scatter)})


def write_evaluation_report(folder: Path, found: Evidence, metrics: dict[str, Any]) -> None:
    write_page(folder, "Evaluation report", metrics, metrics["notes"], _sections(found, metrics))
