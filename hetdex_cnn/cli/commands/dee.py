"""``hetdex-cnn dee``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options
from hetdex_cnn.cli.team_options import team_classes


@click.command("dee")
@options.source
@click.option("--votes", required=True, metavar="TABLE", help="detectid and dee_prob.")
@options.table_output
@click.option(
    "--spectra",
    metavar="FILE",
    help="The public release's hetdex_sc2_spec file, in place of detection files.",
)
@click.option("--map", metavar="PATH", help="Keep the map here; if it exists, use it without refitting.")
@click.option("--report", metavar="DIR", help="Also write the figures, and the sources to vote on next.")
@options.several("--team", metavar="FILE", help="The team's verdicts, to check the cut against.")
@team_classes
@options.together(options.seed, options.selection, options.jobs, options.common)
def command(**given: Any) -> None:
    """Spread volunteers' votes over a catalog, as dee_mean."""
    with console.progress_bar("steps") as progress:
        table = hetdex_cnn.dee_table(progress=progress, **given)
    summary = table.meta["summary"]
    console.say(f"{given['output']}: {len(table):,} rows; {summary['below_cut']:,} lie below the cut of 0.2")
    for one in summary["bins"]:
        auc = "undefined" if one["auc"] is None else f"{one['auc']:.3f}"
        console.say(f"  {one['name']}: {one['rows']:,} sources, {one['voted']:,} voted; held-out AUC {auc}")
    for row in summary["team"] or ():
        if row["inspected"]:
            which = "in all" if row["below"] is None else f"below {row['below']}"
            console.say(
                f"  the team calls {row['false']:.0%} of the {row['inspected']:,} inspected {which} false"
            )
