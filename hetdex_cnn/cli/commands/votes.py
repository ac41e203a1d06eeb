"""``hetdex-cnn votes``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("votes")
@click.argument("export")
@options.table_output
@click.option(
    "--workflow", metavar="NAME|ID", help="The workflow to count.  [default: Dark Energy Explorers' own]"
)
@click.option("--id-key", metavar="KEY", help="The key of subject_data that holds the detectid.")
@click.option(
    "--keep", metavar="ANSWER", default="Keep this Galaxy", show_default=True, help="The answer that keeps."
)
@click.option(
    "--min-votes",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    metavar="N",
    help="The fewest votes for a dee_prob.",
)
@options.common
def command(**given: Any) -> None:
    """Count dee_prob from a Zooniverse classification export."""
    table = hetdex_cnn.count_votes(**given)
    console.say(f"{given['output']}: {len(table):,} sources, from {table['n_votes'].sum():,} votes")
    for reason, n in table.meta["dropped"].items():
        console.say(f"  {n:>10,}  votes dropped: {reason}")
