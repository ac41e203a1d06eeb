"""The survey report of a release."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.drawing import (
    TOO_FEW,
    Section,
    figure_files,
    own_style,
    with_interval,
    write_page,
)
from hetdex_cnn.release import figures
from hetdex_cnn.release.figures import Row
from hetdex_cnn.release.outliers import LEAST_GAP
from hetdex_cnn.release.passing import P_CNN
from hetdex_cnn.release.products import PASSES
from hetdex_cnn.training.figures import distributions

if TYPE_CHECKING:
    from astropy.table import Table

#: Figures that an earlier report in the same folder may have had, and this one may not.
OPTIONAL_FIGURES = figure_files(
    "purity", "trade_off", "contamination", "weights", "redshifts", "redshifts_by_score", "lines", "density"
)


def _rate(row: Row, name: str) -> str:
    return TOO_FEW if row[name] is None else with_interval(row[name], row[f"{name}_interval"])


def _explanation(expectation: Row, each_slice: bool) -> str:
    sentences = [
        f"The calibration ({expectation['calibration']}) is of {expectation['made_of']}.",
        f"By it, the mean probability of the candidates is {expectation['real_share']:.3f} "
        f"± {expectation['real_share_error']:.3f} (one standard error).",
        "The 95% intervals cover the calibration's sample, and the chance of this catalog's shots and rows.",
    ]
    sentences.append("Completeness is the share that passes of the real lines among the candidates.")
    if expectation["goal"] is not None:
        place = "in each slice of redshift" if each_slice else "over the whole catalog"
        goal = f"the goal of {expectation['goal']:g} {place}"
        if expectation["goal_is_met"]:
            sentences.insert(0, f"The cut meets {goal} with the most sources.")
        else:
            sentences.insert(0, f"The cut aims at {goal}, but is not known to meet it: quote the interval.")
    if expectation["at_least"] and (interval := expectation["expected"][0]["purity_interval"]):
        reason = "a line too faint for the second night counts as false"
        sentences.insert(0, f"The purity is at least {interval[0]:.1%}. Repeats err low, since {reason}.")
    return " ".join(sentences)


def _expected(columns: Mapping[str, Array], summary: Row) -> Iterator[Section]:
    """The sections of the survey report that need probabilities; none if too few rows have one."""
    key = "purity" if summary["purity"] else "agreement"
    expectation = summary[key]
    if not expectation or not summary["weights"]:
        return
    bins = expectation["by_wide_redshift"]
    subsets = [row for row in expectation["expected"] if bins or not row["subset"].startswith("z")]
    subsets += expectation["by_depth"]
    rows = [[row["subset"], row["selected"], _rate(row, key), _rate(row, "completeness")] for row in subsets]
    if public := expectation["public_cut"]:
        rows.append(
            [
                "instead, p_cnn of 0.5 or more",
                public["selected"],
                _rate(public, key),
                _rate(public, "completeness"),
            ]
        )
    yield Section(
        expectation["measures"].capitalize(),
        _explanation(expectation, bool(summary["slice_thresholds"])),
        {
            "purity": figures.by_subset(subsets, key, expectation["goal"]),
            "trade_off": figures.trade_off(columns, summary, key),
        },
        [[["subset", "passing", key, "completeness"], *rows]],
    )
    if any(row["contamination"] is not None for row in bins):
        text = (
            f"The passing rows in bins of {np.ptp(bins[0]['z']):.3g}, with 95% intervals. A bin that has "
            f"fewer than {FEWEST_FOR_A_RATE} is left empty."
        )
        yield Section("By redshift", text, {"contamination": figures.contamination(bins, key)})
    text = (
        "The effective density is that of a perfect catalog with the same shot noise, as a share of that "
        f"of all the real lines. The best cut on p_cnn is at {summary['weights']['best_threshold']:.3f}. "
        "Weights change the mean density with wavelength and with depth, so the randoms must follow both: "
        "shots.fits has each shot's mean weight. False rows dilute the weighted field by "
        f"{summary['weights']['dilution']:.3f} ± {summary['weights']['dilution_error']:.3f} (one standard "
        f"error), and a power spectrum by the square of that."
    )
    densities = [
        ["use of the catalog", "expected effective density"],
        *summary["weights"]["effective_density"].items(),
    ]
    has_weights = any(row["mean_weight"] is not None for row in bins)
    yield Section(
        "Weights", text, {"weights": figures.mean_weights(bins)} if has_weights else {}, [densities]
    )


def _selection(summary: Mapping[str, Any]) -> Section:
    cuts = [[cut["cut"], cut["rows"] if cut["applied"] else "not applied"] for cut in summary["cuts"]]
    text = f"After these cuts, a row passes if {summary['rule']}."
    tables = [[["after the cut", "rows"], *cuts, ["passing", summary["passed"]]]]
    return Section("Selection", text, tables=tables)


def _changes(changes: Mapping[str, Any]) -> Section:
    rows: list[list[Any]] = [["change", "sources"]]
    for way in ("gained", "lost", "kept", "lost_for_lack_of_a_score"):
        rows += [[way.replace("_", " "), changes[way]]] if way in changes else []
        rows += [[f"{way}: {why}", count] for why, count in changes.get("reasons", {}).get(way, {}).items()]
    listed = " changes.fits lists each, with its reason." if "reasons" in changes else ""
    return Section("Changes", f"Against {changes['against']}.{listed}", tables=[rows])


def _standing_out(groups: Mapping[str, list[dict]]) -> Section:
    def shown(name: str, value: Any) -> Any:
        if name == "shotid":
            return str(value)
        return f"{value:+.1f}" if name == "sigma" else value

    tables = [
        [list(records[0]), *([shown(*item) for item in record.items()] for record in records)]
        for records in groups.values()
        if records
    ]
    text = (
        "Groups whose mean score departs from that of other rows of the same S/N, by more than chance and "
        f"the usual scatter between groups allow, and by at least {LEAST_GAP}. "
        "Low scores point to a fault, such as a noisy amplifier."
    )
    if quiet := [name for name, records in groups.items() if not records]:
        text += f" None stands out among: {', '.join(quiet)}."
    return Section("Shots and amplifiers", text, tables=tables)


def _lines(columns: Mapping[str, Array], passes: Array) -> Section:
    measured = {name: columns[name] for name in ("sn", "wave", "flux", "linewidth") if name in columns}
    samples = {
        "all candidates": measured,
        "passing": {name: values[passes] for name, values in measured.items()},
    }
    text = "As in figure 12, with every line taken as Lyman-alpha, in the Planck 2018 cosmology."
    return Section("Luminosity and line width", text, {"lines": distributions(samples)})


def _sections(
    columns: Mapping[str, Array], summary: Mapping[str, Any], n_ifu: int | None
) -> Iterator[Section]:
    score, passes = columns[P_CNN], columns[PASSES] == 1
    sn, z = (columns.get(name, np.full(len(score), np.nan)) for name in ("sn", "z_hetdex"))
    yield _selection(summary)
    if summary["changes"]:
        yield _changes(summary["changes"])
    yield from _expected(columns, summary)
    if summary["standing_out"]:
        yield _standing_out(summary["standing_out"])
    thresholds = figures.thresholds_of(summary) if summary["cut_on"] == P_CNN else []
    figure = figures.scores_by_sn(score, sn, passes, thresholds)
    yield Section("Scores", "Scores by S/N, as in figure 11 of Mukae et al.", {"scores": figure})
    if np.isfinite(z).any():
        text = (
            "All candidates by S/N (figure 1), then by score (figure 13), over a model of the sky. False "
            "detections bunch at the sky's blue dips, which are shaded, so a good cut flattens the spikes."
        )
        drawn = {
            "redshifts": figures.redshifts_by_sn(z, sn),
            "redshifts_by_score": figures.redshifts_by_score(z, score, passes),
        }
        yield Section("Redshifts", text, drawn)
    if "sn" in columns:
        yield _lines(columns, passes)
        text = "As in figure 14. Given the number of IFUs, it shows the survey's target too."
        if n_ifu:
            text = f"As in figure 14. The passing rows come to {summary['per_ifu']:.2f} for each IFU."
        yield Section("Density", text, {"density": figures.cumulative(sn, score, passes, n_ifu)})


@own_style()
def write_survey_report(folder: Path, table: Table, summary: Mapping[str, Any], n_ifu: int | None) -> None:
    columns = {name: np.asarray(table[name]) for name in table.colnames}
    write_page(
        folder,
        "Survey report",
        summary["answer"],
        summary,
        summary["notes"],
        _sections(columns, summary, n_ifu),
    )
