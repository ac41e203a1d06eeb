"""A release in a few sentences, for the top of its report, its README and the console."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hetdex_cnn.core.notes import warn

#: The purity that the survey's cosmology needs.
NEEDED_PURITY = 0.9


def answer(summary: Mapping[str, Any]) -> str:
    """How many rows pass, and how pure they are. ``summary`` is ``release.json``."""
    passing = f"{summary['passed']:,} of {summary['selected']:,} {summary['kind']} pass."
    key = "purity" if summary["purity"] else "agreement"
    if not summary[key]:
        return f"{passing} Their purity is unknown, for want of a calibration."
    value, interval = (summary[key]["expected"][0][name] for name in (key, f"{key}_interval"))
    if value is None:
        return f"{passing} Too few of them have a probability to tell their {key}."
    low, high = interval
    within = f"{value:.1%} (95% interval {low:.1%} to {high:.1%})"
    if key == "agreement":
        return (
            f"{passing} Their {summary[key]['measures']} is {within}, which says nothing sure of real lines."
        )
    verdict = (
        "meets"
        if low >= NEEDED_PURITY
        else "falls short of"
        if high < NEEDED_PURITY
        else "may or may not meet"
    )
    stated = f"at least {low:.1%}, with an estimate of {within}" if summary[key]["at_least"] else within
    return f"{passing} Their purity is {stated}, which {verdict} the survey's need of {NEEDED_PURITY:.0%}."


def warn_of_outliers(standing_out: Mapping[str, list[dict[str, Any]]]) -> None:
    """Name the worst of each kind of group that scores low."""
    for kind, records in standing_out.items():
        if low := [record for record in records if record["sigma"] < 0]:
            worst = low[0]
            name = " in ".join(str(worst[key]) for key in ("multiframe", "shotid") if key in worst)
            others = f", and {len(low) - 1} more stand out" if len(low) > 1 else ""
            warn(
                f"among the {kind}, {name} may be faulty: its {worst['rows']:,} rows score "
                f"{worst['score']:.2f} on average, where {worst['expected']:.2f} is usual{others}"
            )
