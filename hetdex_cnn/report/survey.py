"""The survey report of a release."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.release.passing import P_CNN
from hetdex_cnn.release.products import PASSES
from hetdex_cnn.report import expectation, populations
from hetdex_cnn.report.drawing import own_style
from hetdex_cnn.report.page import Section, figure_files, write_page

if TYPE_CHECKING:
    from astropy.table import Table

#: Figures that an earlier report in the same folder may have had, and this one may not.
OPTIONAL_FIGURES = figure_files(*expectation.FIGURES, "redshifts", "redshifts_by_score", "lines", "density")


def _selection(summary: Mapping[str, Any]) -> Section:
    cuts = [[cut["cut"], cut["rows"] if cut["applied"] else "not applied"] for cut in summary["cuts"]]
    text = f"Of {summary['selected']:,} {summary['kind']}, {summary['passed']:,} pass: {summary['rule']}."
    tables = [[["after the cut", "rows"], *cuts, ["passing", summary["passed"]]]]
    if summary["changes"]:
        counts = [[name.replace("_", " "), count] for name, count in summary["changes"].items()]
        tables.append([["against the input's own scores, cut at 0.5", "sources"], *counts])
    return Section("Selection", text, tables=tables)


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
        "the usual scatter between groups allow. Low scores point to a fault, such as a noisy amplifier."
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
    return Section("Luminosity and line width", text, {"lines": populations.distributions(samples)})


def _sections(
    columns: Mapping[str, Array], summary: Mapping[str, Any], n_ifu: int | None
) -> Iterator[Section]:
    score, passes = columns[P_CNN], columns[PASSES] == 1
    sn, z = (columns.get(name, np.full(len(score), np.nan)) for name in ("sn", "z_hetdex"))
    yield _selection(summary)
    yield from expectation.sections(columns, summary)
    thresholds = populations.thresholds_of(summary) if summary["cut_on"] == P_CNN else []
    figure = populations.scores_by_sn(score, sn, passes, thresholds)
    yield Section("Scores", "Scores by S/N, as in figure 11 of Mukae et al.", {"scores": figure})
    if np.isfinite(z).any():
        text = (
            "All candidates by S/N (figure 1), then by score (figure 13), over a model of the sky. False "
            "detections bunch at the sky's blue dips, which are shaded, so a good cut flattens the spikes."
        )
        figures = {
            "redshifts": populations.redshifts_by_sn(z, sn),
            "redshifts_by_score": populations.redshifts_by_score(z, score, passes),
        }
        yield Section("Redshifts", text, figures)
    if "sn" in columns:
        yield _lines(columns, passes)
        text = "As in figure 14. Given the number of IFUs, it shows the survey's target too."
        if n_ifu:
            text = f"As in figure 14. The passing rows come to {summary['per_ifu']:.2f} for each IFU."
        yield Section("Density", text, {"density": populations.cumulative(sn, score, passes, n_ifu)})
    if summary["standing_out"]:
        yield _standing_out(summary["standing_out"])


@own_style()
def write_survey_report(folder: Path, table: Table, summary: Mapping[str, Any], n_ifu: int | None) -> None:
    columns = {name: np.asarray(table[name]) for name in table.colnames}
    write_page(folder, "Survey report", summary, summary["notes"], _sections(columns, summary, n_ifu))
