"""``hetdex-cnn label``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options
from hetdex_cnn.cli.team_options import team_classes


def _as_mapping(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("write it as z=Z_BEST")
    return {
        ours.strip().lower(): theirs.strip() for ours, theirs in (pair.split("=", 1) for pair in pairs)
    } or None


@click.command("label")
@click.argument("catalog", required=False)
@options.table_output
@click.option("--votes", metavar="TABLE", help="detectid and dee_prob.")
@options.several("--specz", metavar="TABLE", help="ra, dec and a spectroscopic z.")
@options.several("--photoz", metavar="TABLE", help="ra, dec and a photometric z.")
@options.several(
    "--narrowband", metavar="TABLE[:CENTER:FWHM]", help="ra, dec, and the filter's center and fwhm in Å."
)
@options.several("--repeats", metavar="TABLE", help="The ids of vetted repeat detections.")
@options.several("--team", metavar="FILE", help="Verdicts from an ELiXer widget, or from `review`.")
@team_classes
@click.option(
    "--columns",
    "--column",
    multiple=True,
    callback=_as_mapping,
    metavar="OURS=THEIRS",
    help="The counterparts' name for ra, dec, z, center or fwhm.",
)
@options.together(options.where, options.common)
def command(**given: Any) -> None:
    """Make training labels from votes, other catalogs and the team.

    Every source of labels but --votes may be repeated. With only --team, the catalog may be left out.
    """
    table = hetdex_cnn.make_labels(**given)
    console.say(f"{given['output']}: {len(table):,} labels")
    console.say(f"  {'':<14}{'all':>9}{'low S/N':>9}")
    for reason, (total, low) in table.meta["counts"].items():
        console.say(f"  {reason:<14}{total:>9,}{f'{low:,}' if 'sn' in table.colnames else '-':>9}")
    console.say("left out: " + "; ".join(f"{n:,} {reason}" for reason, n in table.meta["left_out"].items()))
    if "team" in table.meta:
        _say_agreement(table.meta["team"])


def _say_agreement(team: dict[str, Any]) -> None:
    console.say("reviewed: " + "; ".join(f"{n:,} by {name}" for name, n in team["reviewers"].items()))
    for pair in team["pairs"]:
        kappa = "" if pair["kappa"] is None else f" (Cohen's kappa {pair['kappa']:.2f})"
        who = " and ".join(pair["reviewers"])
        console.say(f"  {who} agree on {pair['agreement']:.0%} of {pair['rows']:,} shared verdicts{kappa}")
    if len(team["reviewers"]) > 1 and not team["pairs"]:
        console.say("  no two reviewers decided the same row, so their agreement is unknown")
    if team["tied"]:
        console.say(
            f"  {team['tied']:,} rows are tied between real and false, and get no label from the team"
        )
