"""The evaluation report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.calibration.calibrate import reliability_figure
from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import match, wilson_interval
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
from hetdex_cnn.training import figures
from hetdex_cnn.training.metrics import ERRORS_TO_COUNT, METRICS, PAPER_RECALL, confusion

#: Figures that an earlier report in the same folder may have had, and this one may not.
OPTIONAL_FIGURES = figure_files(
    *("scores", "confusion", "curves", "sample", "purity", "elixer", "learning", "examples"),
    *("gradcam", "gradcam_spectra", "reliability", "recovery", "uncertainty"),
)
EXAMPLES = 4


@dataclass
class ModelEvidence:
    """What the report draws of one model. An optional part that is None is left out."""

    score: Array
    curves: list
    probability: Array | None = None
    #: Score, S/N and redshift of an all-real sample.
    confirmed: tuple[Array, Array, Array] | None = None
    #: S/N and the score's scatter.
    scatter: tuple[Array, Array] | None = None


@dataclass
class Evidence:
    """What the report draws, besides the metrics."""

    #: The labels of the rows that are measured, and their catalog columns, ``sn`` among them.
    real: Array
    columns: dict[str, Array]
    #: The same of all labelled rows, with those that were trained on; and the whole catalog's columns.
    labelled: tuple[Array, dict[str, Array]]
    catalog: dict[str, Array]
    models: dict[str, ModelEvidence]
    #: A few rows of each of the first model's outcomes, and which of them belong to which.
    examples: tuple[Explanation, dict[str, Array]] | None = None


def pick_examples(
    real: Array, score: Array, sn: Array, metrics: Mapping[str, Any]
) -> tuple[Array, dict[str, Array]]:
    """A few rows of each outcome in each regime; and where each outcome is among them."""
    rng, masks, picks = np.random.default_rng(0), regimes(sn), {}
    for name in [name for name in ("high", "low") if masks[name].any()] or ["combined"]:
        threshold = metrics[name]["threshold"]
        for outcome, rows in confusion(real, score, 0.5 if threshold is None else threshold).items():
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


def _table6(model: str, metrics: Mapping[str, Any]) -> list[list[list[Any]]]:
    """One model's table and, if it has several seeds, a second of their spread."""

    def shown(regime: str, name: str) -> str:
        value = metrics[regime][name]
        if (
            name != "threshold"
            and value is not None
            and _rows_behind(metrics[regime], name) < FEWEST_FOR_A_RATE
        ):
            return TOO_FEW
        return with_interval(value, metrics["errors"][regime].get(name))

    header = [model, *REGIME_NAMES.values()]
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
    if spreads := metrics.get("intervals"):
        rows = [
            [name.replace("_", " "), *(_over_seeds(spreads[r][name]) for r in REGIME_NAMES)]
            for name in METRICS
        ]
        tables.append([[f"{model}, over {metrics['seeds']} seeds", *header[1:]], *rows])
    return tables


def _metrics(metrics: Mapping[str, Any]) -> Section:
    text = f"As in Table 6 of Mukae et al., against {metrics['labels']}. "
    if metrics["cut_at"] is not None:
        text += "What needs the rows below the cut is undefined. "
    elif metrics["threshold_given"]:
        text += "The threshold was given. "
    else:
        text += "Each threshold has the best F1 on these same rows. "
    text += "In brackets are 95% intervals from the number of rows."
    if metrics["cut_at"] is None:
        text += " Guessing has a balanced accuracy and an AUC of 0.5."
    if any("intervals" in table for table in metrics["models"].values()):
        text += " A table over seeds has their median and central 95%."
    tables = [rows for model, table in metrics["models"].items() for rows in _table6(model, table)]
    return Section("Metrics", text, tables=tables)


def _lead(metrics: Mapping[str, Any], gain: str, digits: int) -> Section:
    """The best model against each other one. ``gain`` says what the lead is."""

    def shown(lead: list[float] | None) -> str:
        return TOO_FEW if lead is None else f"{lead[0]:+.{digits}f} ± {lead[1]:.{digits}f}"

    rows = [[name, *(shown(lead[r]) for r in REGIME_NAMES)] for name, lead in metrics["lead"].items()]
    text = (
        f"{gain} Each ± is the standard error of the difference, paired on the same rows. A lead of under "
        f"{ERRORS_TO_COUNT} errors may be chance. The error does not cover training again with another seed."
    )
    header = [f"lead of {metrics['best']} over", *REGIME_NAMES.values()]
    return Section("Which is better", text, tables=[[header, *rows]])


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
        "All on the same rows. Each ± is one standard error from the number of rows, of that figure alone. "
        "Over several seeds, the figure is the median, with the central 95% in brackets. "
        f"The false rate is the share of the false rows at S/N 4.8 to 5.5 that pass when {PAPER_RECALL:.1%} "
        "of the real ones do, as in the paper; the precision goes with it."
    )
    return Section("Comparison", text, tables=tables)


def _sample(evidence: Evidence) -> Section:
    real, columns = evidence.labelled
    samples = {"whole catalog": evidence.catalog} if "sn" in evidence.catalog else {"all labelled": columns}
    for name, rows in (("real", real), ("false", ~real)):
        samples[name] = {column: values[rows] for column, values in columns.items()}
    text = (
        f"As in figure 4: all {len(real):,} labelled rows ({real.sum():,} real, {(~real).sum():,} false), "
        "whether trained on or not. Every line is taken as Lyman-alpha."
    )
    return Section("The sample", text, {"sample": figures.distributions(samples)})


def _examples(model: str, maps: Explanation, outcomes: dict[str, Array]) -> Iterator[Section]:
    text = f"Random rows of each outcome of {model}, as it sees them (figure 8). More light is darker."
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


def _recovery(confirmed: Mapping[str, tuple[Array, Array, Array]], models: Mapping[str, Any]) -> Section:
    tables = []
    for model, table in models.items():
        rows: list[list[Any]] = [[model, "sources", "threshold", "recovered"]]
        for name, row in table["recovery"].items():
            rate = with_interval(row["recovered"], row["interval"])
            rows.append(
                [
                    REGIME_NAMES[name],
                    row["n"],
                    row["threshold"],
                    rate if row["n"] >= FEWEST_FOR_A_RATE else TOO_FEW,
                ]
            )
        tables.append(rows)
    text = (
        "The share of an all-real sample that reaches each threshold, as in figure 10, with its 95% interval."
    )
    return Section("Recovery", text, {"recovery": figures.recovery_figure(confirmed, models)}, tables)


def _classification(evidence: Evidence, metrics: Mapping[str, Any]) -> Section:
    real, sn, tables = evidence.real, evidence.columns["sn"], metrics["models"]
    scores = {name: model.score for name, model in evidence.models.items()}
    drawn = {"scores": figures.histograms(real, scores, sn, "score", tables)}
    if metrics["cut_at"] is None:
        drawn["confusion"] = figures.confusion_matrices(real, scores, sn, tables)
        drawn["curves"] = figures.curves(real, scores, sn, tables)
        text = (
            "As in figures 6 and 7. Dots mark the thresholds. Bars and bands are 95% intervals; dotted lines "
            "show what guessing gives."
        )
    else:
        drawn["curves"] = figures.precision_figure(real, scores, sn)
        text = "The rows that the cut left: their scores, and the precision with its 95% interval."
    return Section("Classification", text, drawn)


def _sections(evidence: Evidence, metrics: Mapping[str, Any]) -> Iterator[Section]:
    real, sn, models = evidence.real, evidence.columns["sn"], evidence.models.items()
    if "best" in metrics:
        yield _lead(metrics, f"By how much the AUC of {metrics['best']} is the higher.", 3)
    yield _metrics(metrics)
    yield _classification(evidence, metrics)
    if metrics["comparison"]:
        yield _comparison(metrics)
    if "plya_classification" in evidence.columns:
        elixer = {"ELiXer": evidence.columns["plya_classification"]}
        text = "ELiXer tells Lyman-alpha from other lines, not lines from noise: a reference, not a rival."
        yield Section("ELiXer", text, {"elixer": figures.histograms(real, elixer, sn, "plya_classification")})
    if curves := {name: model.curves for name, model in models if model.curves}:
        text = "As in figure 5. Dropout acts only in training, so the validation loss may be the lower."
        yield Section("Learning curves", text, {"learning": figures.learning_curves(curves)})
    yield _sample(evidence)
    if evidence.examples is not None:
        yield from _examples(next(iter(evidence.models)), *evidence.examples)
    if chances := {name: model.probability for name, model in models if model.probability is not None}:
        made_of = " ".join(
            f"The calibration of {name} is of {metrics['models'][name]['calibration']}." for name in chances
        )
        text = (
            f"cnn_prob against the labels, with 95% intervals. {made_of} On a calibration's own rows, this "
            "checks only its shape."
        )
        yield Section("Reliability", text, {"reliability": reliability_figure(chances, real, sn)})
    if confirmed := {name: model.confirmed for name, model in models if model.confirmed is not None}:
        yield _recovery(confirmed, metrics["models"])
    if scatters := {
        name: model.scatter for name, model in models if model.scatter and np.size(model.scatter)
    }:
        text = (
            "The score's deviation under 1,000 draws of noise (figure C.1): its mean in each bin of S/N, and "
            "as a bar its standard deviation between rows."
        )
        yield Section("Uncertainty", text, {"uncertainty": figures.scatter_by_sn(scatters)})


@own_style()
def write_evaluation_report(folder: Path, evidence: Evidence, metrics: Mapping[str, Any]) -> None:
    sections = _sections(evidence, metrics)
    write_page(folder, "Evaluation report", metrics["answer"], metrics, metrics["notes"], sections)


@own_style()
def write_purity_report(folder: Path, metrics: Mapping[str, Any]) -> None:
    """The report for a table of repeats."""
    tables = []
    for name, cuts in metrics["purity"].items():
        rows: list[list[Any]] = [
            [f"{name}: rows kept", "threshold", "purity (95% interval)", "floor ± standard error"]
        ]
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
    sections = [Section("Purity", text, {"purity": figures.purity_figure(metrics["purity"])}, tables)]
    if "best" in metrics:
        gain = (
            f"By how much the loss of {metrics['best']} is the lower. The loss is the mean negative log "
            "likelihood of a row's repeat, given its score."
        )
        sections.insert(0, _lead(metrics, gain, 4))
    write_page(folder, "Evaluation report", metrics["answer"], metrics, metrics["notes"], sections)
