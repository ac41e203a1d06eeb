"""The evaluation report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.calibration.calibrate import reliability_figure
from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE, wilson_interval
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import match
from hetdex_cnn.core.drawing import (
    REGIME_NAMES,
    TOO_FEW,
    Section,
    cell,
    figure_files,
    own_style,
    with_interval,
    write_page,
)
from hetdex_cnn.model.diagnostics import Explanation
from hetdex_cnn.model.gallery import collapsed_spectra, gallery
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.training import figures as figures
from hetdex_cnn.training.figures import distributions
from hetdex_cnn.training.metrics import METRICS, PAPER_RECALL, confusion

#: Figures that an earlier report in the same folder may have had, and this one may not.
OPTIONAL_FIGURES = figure_files(
    *("scores", "confusion", "curves", "sample", "purity", "elixer", "learning", "examples"),
    *("gradcam", "gradcam_spectra", "reliability", "recovery", "uncertainty"),
)
EXAMPLES = 4


@dataclass
class Evidence:
    """What the report draws, besides the metrics. An optional part that is None is left out."""

    real: Array
    score: Array
    #: Catalog columns of the same rows, ``sn`` among them; and of the whole catalog.
    columns: dict[str, Array]
    catalog: dict[str, Array]
    #: A few rows of each outcome, and which of them belong to which.
    examples: tuple[Explanation, dict[str, Array]] | None = None
    curves: list = field(default_factory=list)
    probability: Array | None = None
    #: Score, S/N and redshift of an all-real sample.
    confirmed: tuple[Array, Array, Array] | None = None
    #: S/N and the score's scatter.
    scatter: tuple[Array, Array] | None = None


def pick_examples(evidence: Evidence, metrics: Mapping[str, Any]) -> tuple[Array, dict[str, Array]]:
    """A few rows of each outcome in each regime; and where each outcome is among them."""
    rng, masks, picks = np.random.default_rng(0), regimes(evidence.columns["sn"]), {}
    for name in [name for name in ("high", "low") if masks[name].any()] or ["combined"]:
        threshold = metrics[name]["threshold"]
        for outcome, rows in confusion(
            evidence.real, evidence.score, 0.5 if threshold is None else threshold
        ).items():
            picks[f"{outcome}\n{name} S/N"] = rng.permutation(np.flatnonzero(rows & masks[name]))[:EXAMPLES]
    rows = np.concatenate(list(picks.values()))
    return rows, {name: match(some, rows) for name, some in picks.items()}


def _rows_behind(values: Mapping[str, Any], name: str) -> int:
    """The number of rows on which one of Table 6's metrics rests."""
    if name == "accuracy":
        return values["n"]
    if name == "recall":
        return values["n_real"]
    if name == "precision":
        return values["n_passing"]
    return min(values["n_real"], values["n"] - values["n_real"])


def _table6(metrics: Mapping[str, Any]) -> Section:
    def shown(regime: str, name: str) -> str:
        value = metrics[regime][name]
        if (
            name != "threshold"
            and value is not None
            and _rows_behind(metrics[regime], name) < FEWEST_FOR_A_RATE
        ):
            return TOO_FEW
        return with_interval(value, metrics["errors"][regime].get(name))

    header = ["", *REGIME_NAMES.values()]
    rows: list[list[Any]] = [
        [name.replace("_", " "), *(shown(r, name) for r in REGIME_NAMES)] for name in METRICS
    ]
    counts = {"rows": "n", "labelled real": "n_real", "passing": "n_passing"}
    rows += [[label, *(metrics[r][key] for r in REGIME_NAMES)] for label, key in counts.items()]
    extras = {
        "precision at 0.5": "precision_at_0.5",
        "accuracy of always guessing the larger class": "naive_accuracy",
    }
    for label, key in extras.items():
        enough = {
            r: metrics[r]["n_at_0.5" if "0.5" in key else "n"] >= FEWEST_FOR_A_RATE for r in REGIME_NAMES
        }
        rows.append([label, *(metrics[r][key] if enough[r] else TOO_FEW for r in REGIME_NAMES)])
    tables = [[header, *rows]]
    chosen = (
        "The threshold was given."
        if metrics["threshold_given"]
        else "Each threshold has the best F1 on these same rows."
    )
    text = (
        f"As in Table 6 of Mukae et al., against {metrics['labels']}. {chosen} In brackets are 95% "
        "intervals from the number of rows. Guessing has a balanced accuracy and an AUC of 0.5."
    )
    if spreads := metrics.get("intervals"):
        text += f" The second table has the median and the central 95% of {metrics['seeds']} seeds."
        rows = [
            [name.replace("_", " "), *(_over_seeds(spreads[r][name]) for r in REGIME_NAMES)]
            for name in METRICS
        ]
        tables.append([["over seeds", *header[1:]], *rows])
    return Section("Metrics", text, tables=tables)


def _over_seeds(spread: list[float] | None) -> str:
    return with_interval(spread[1] if spread else None, spread)


def _comparison(metrics: Mapping[str, Any]) -> Section:
    def shown(entry: Mapping[str, Any], spread: list[float] | None, error: float | None, rows: int) -> str:
        if spread is None:
            return cell(None)
        if rows < FEWEST_FOR_A_RATE or error is None:
            return TOO_FEW
        seeds = f" ({spread[0]:.3f} to {spread[2]:.3f})" if entry["seeds"] > 1 else ""
        return f"{spread[1]:.3f} ± {error:.3f}{seeds}"

    def figures_of(entry: Mapping[str, Any]) -> Iterator[str]:
        for regime in REGIME_NAMES:
            yield shown(
                entry,
                entry["auc"][regime],
                entry["errors"]["auc"][regime],
                _rows_behind(metrics[regime], "auc"),
            )
        for name in ("false_rate", "precision"):
            yield shown(entry, entry[name], entry["errors"].get(name), _rows_behind(metrics["low"], "auc"))

    def by_family(entry: Mapping[str, Any], name: str) -> str:
        rows, rate = entry["families"][name]["rows"], entry["families"][name]["false_rate"]
        return shown(entry, rate, np.ptp(wilson_interval(rate[1], rows)) / 2 / 1.96, rows)

    entries = metrics["comparison"]
    header = ["", *(f"AUC, {name}" for name in REGIME_NAMES.values()), "false rate", "precision"]
    tables: list[Any] = [[header, *([name, *figures_of(entry)] for name, entry in entries.items())]]
    if families := next(iter(entries.values()))["families"]:
        rows = [
            [name, family["rows"], *(by_family(entry, name) for entry in entries.values())]
            for name, family in families.items()
        ]
        tables.append([["false rate by family", "rows", *entries], *rows])
    text = (
        "All on the same rows, with standard errors; over several seeds, the median and the central 95%. "
        f"The false rate is the share of the false rows at S/N 4.8 to 5.5 that pass when {PAPER_RECALL:.1%} "
        "of the real ones do, as in the paper; the precision goes with it."
    )
    return Section("Comparison", text, tables=tables)


def _sample(evidence: Evidence) -> Section:
    samples = (
        {"whole catalog": evidence.catalog}
        if "sn" in evidence.catalog
        else {"all labelled": evidence.columns}
    )
    for name, rows in (("real", evidence.real), ("false", ~evidence.real)):
        samples[name] = {column: values[rows] for column, values in evidence.columns.items()}
    text = "As in figure 4, with every line taken as Lyman-alpha."
    return Section("The sample", text, {"sample": distributions(samples)})


def _examples(maps: Explanation, outcomes: dict[str, Array]) -> Iterator[Section]:
    text = "Random rows of each outcome, as the network sees them (figure 8). More light is darker."
    yield Section("Examples", text, {"examples": gallery(maps, outcomes, EXAMPLES, maps=False)})
    if firsts := {name.replace("\n", ", "): int(at[0]) for name, at in outcomes.items() if len(at)}:
        drawn = {
            "gradcam": gallery(maps, outcomes, EXAMPLES, maps=True),
            "gradcam_spectra": collapsed_spectra(maps, firsts),
        }
        text = (
            "The same cutouts with each layer's map, from 0 (black) to 1 (figure 9); then the first of each "
            "row, averaged over its rows (figure B.1)."
        )
        yield Section("Grad-CAM++", text, drawn)


def _recovery(confirmed: tuple[Array, Array, Array], recovered: Mapping[str, Any]) -> Section:
    rows: list[list[Any]] = [["", "sources", "threshold", "recovered"]]
    for name, row in recovered.items():
        rate = with_interval(row["recovered"], row["interval"]) if row["n"] >= FEWEST_FOR_A_RATE else TOO_FEW
        rows.append([REGIME_NAMES[name], row["n"], row["threshold"], rate])
    text = "The share of an all-real sample that reaches each threshold, as in figure 10."
    return Section("Recovery", text, {"recovery": figures.recovery_figure(*confirmed, recovered)}, [rows])


def _sections(evidence: Evidence, metrics: Mapping[str, Any]) -> Iterator[Section]:
    real, sn = evidence.real, evidence.columns["sn"]
    yield _table6(metrics)
    drawn = {
        "scores": figures.histograms(real, evidence.score, sn, "score", metrics),
        "confusion": figures.confusion_matrices(real, evidence.score, sn, metrics),
        "curves": figures.curves(real, evidence.score, sn, metrics),
    }
    text = (
        "As in figures 6 and 7. Dots mark the thresholds, with 95% intervals; dotted lines show what "
        "guessing gives."
    )
    yield Section("Classification", text, drawn)
    yield _comparison(metrics)
    if "plya_classification" in evidence.columns:
        figure = figures.histograms(real, evidence.columns["plya_classification"], sn, "plya_classification")
        text = "ELiXer tells Lyman-alpha from other lines, not lines from noise: a reference, not a rival."
        yield Section("ELiXer", text, {"elixer": figure})
    if evidence.curves:
        text = "As in figure 5. Dropout acts only in training, so the validation loss may be the lower."
        yield Section("Learning curves", text, {"learning": figures.learning_curves(evidence.curves)})
    yield _sample(evidence)
    if evidence.examples is not None:
        yield from _examples(*evidence.examples)
    if evidence.probability is not None:
        text = (
            f"cnn_prob against the labels. The calibration is of {metrics['calibration']}. On those same "
            "rows, this checks only its shape."
        )
        yield Section(
            "Reliability", text, {"reliability": reliability_figure(evidence.probability, real, sn)}
        )
    if evidence.confirmed is not None:
        yield _recovery(evidence.confirmed, metrics["recovery"])
    if evidence.scatter is not None and np.size(evidence.scatter):
        text = "The score's deviation under 1,000 draws of noise: mean and scatter by S/N (figure C.1)."
        yield Section("Uncertainty", text, {"uncertainty": figures.scatter_by_sn(*evidence.scatter)})


@own_style()
def write_evaluation_report(folder: Path, evidence: Evidence, metrics: Mapping[str, Any]) -> None:
    write_page(folder, "Evaluation report", "", metrics, metrics["notes"], _sections(evidence, metrics))


@own_style()
def write_purity_report(folder: Path, metrics: Mapping[str, Any]) -> None:
    """The report for a table of repeats."""
    tables = []
    for name, cuts in metrics["purity"].items():
        rows: list[list[Any]] = [[f"{name}: rows kept", "threshold", "purity", "floor"]]
        for cut in cuts:
            purity = with_interval(cut["purity"], cut["purity_interval"])
            rows.append(
                [cut["kept"], cut["threshold"], purity, f"{cut['floor']:.3f} ± {cut['floor_error']:.3f}"]
            )
        tables.append(rows)
    text = (
        f"From {metrics['labels']} of {metrics['n']:,} candidates. At the same number of rows, the purer "
        "model is the better. Bands and brackets are 95% intervals; the purity tends to err low, as a very "
        "faint line cannot be told from none. The floor, with its standard error, rests on no fit: it is 1 "
        "less twice the share of the kept rows whose repeat is negative."
    )
    section = Section("Purity", text, {"purity": figures.purity_figure(metrics["purity"])}, tables)
    write_page(folder, "Evaluation report", "", metrics, metrics["notes"], [section])
