"""The survey report of a release."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.release.products import PASSES
from hetdex_cnn.report import populations
from hetdex_cnn.report.page import Section, figure_files, with_interval, write_page

#: Figures that an earlier report in the same folder may have had, and this one may not.
OPTIONAL_FIGURES = figure_files("purity", "redshifts", "redshifts_by_score", "lines", "density")


def _purity(choice: dict[str, Any]) -> Section:
    rows = [
        [
            row["subset"],
            row["selected"],
            *(with_interval(row[k], row[f"{k}_interval"]) for k in ("purity", "completeness")),
        ]
        for row in choice["expected"]
    ]
    fractions = " and ".join(f"{share:.0%} at {name} S/N" for name, share in choice["real_fraction"].items())
    return Section(
        "Purity",
        f"A threshold of {choice['threshold']:.4f} meets the goal of {choice['goal']:g} with the most "
        f"sources. The real share of the candidates is estimated at {fractions}. The intervals hold as far "
        "as the calibration sample is like this catalog. A redshift slice is undefined where that sample "
        "had too few rows, or no wavelengths.",
        {"purity": populations.purity_by_subset(choice["expected"], choice["goal"])},
        [[["subset", "passing", "purity", "completeness"], *rows]],
    )


def _standing_out(groups: dict[str, list[dict]]) -> Section:
    tables = []
    for records in filter(None, groups.values()):
        rows = [
            [str(v) if k == "shotid" else f"{v:+.1f}" if k == "sigma" else v for k, v in r.items()]
            for r in records
        ]
        tables.append([list(records[0]), *rows])
    quiet = ", ".join(name for name, records in groups.items() if not records)
    text = (
        "Groups whose mean score departs from that of other rows of the same S/N, by more than chance and "
        "the usual scatter between groups allow. Low scores point to a fault, such as a noisy amplifier."
    )
    return Section(
        "Shots and amplifiers", text + f" None stands out among: {quiet}." * bool(quiet), tables=tables
    )


def _sections(columns: dict[str, Array], summary: dict[str, Any], n_ifu: int | None) -> Iterator[Section]:
    score, passes = columns["p_cnn"], columns[PASSES] == 1
    sn, z = (columns.get(name, np.full(len(score), np.nan)) for name in ("sn", "z_hetdex"))
    cuts = [[cut["cut"], cut["rows"] if cut["applied"] else "not applied"] for cut in summary["cuts"]]
    text = f"Of {summary['selected']:,} {summary['kind']}, {summary['passed']:,} pass: {summary['rule']}."
    yield Section(
        "Selection", text, tables=[[["after the cut", "rows"], *cuts, ["passing", summary["passed"]]]]
    )
    if summary["purity"]:
        yield _purity(summary["purity"])
    yield Section(
        "Scores",
        "Scores by S/N, as in figure 11 of Mukae et al.",
        {"scores": populations.scores_by_sn(score, sn)},
    )
    if np.isfinite(z).any():
        yield Section(
            "Redshifts",
            "All candidates by S/N (figure 1), then by score (figure 13). False detections bunch at the "
            "sky's blue dips, so a good threshold flattens the spikes.",
            {
                "redshifts": populations.redshifts_by_sn(z, sn),
                "redshifts_by_score": populations.redshifts_by_score(z, score),
            },
        )
    if "sn" in columns:
        measured = {name: columns[name] for name in columns.keys() & {"sn", "wave", "flux", "linewidth"}}
        samples = {
            "all candidates": measured,
            "passing": {name: values[passes] for name, values in measured.items()},
        }
        text = "As in figure 12, with every line taken as Lyman-alpha, in the Planck 2018 cosmology."
        yield Section("Luminosity and line width", text, {"lines": populations.distributions(samples)})
        text = (
            f"The passing rows come to {summary['per_ifu']:.2f} for each IFU."
            if n_ifu
            else "--n-ifu sets these against the target."
        )
        yield Section(
            "Density", f"As in figure 14. {text}", {"density": populations.cumulative(sn, score, n_ifu)}
        )
    if summary["standing_out"]:
        yield _standing_out(summary["standing_out"])


def write_survey_report(folder: Path, table: Any, summary: dict[str, Any], n_ifu: int | None) -> None:
    columns = {name: np.asarray(table[name]) for name in table.colnames}
    write_page(folder, "Survey report", summary, summary["notes"], _sections(columns, summary, n_ifu))
