"""``hetdex-cnn votes``."""

from __future__ import annotations

from typing import Any

import click

from hetdex_cnn.cli import console, options


@click.command("votes")
@click.argument("export")
@options.table_output
@click.option(
    "--workflow", metavar="NAME|ID", help="The workflow to count.  [default: Dark Energy Explorers' own]"
)
@click.option("--task", metavar="KEY", help="The verdict's task, such as T1.  [default: the one with --keep]")
@click.option("--id-key", metavar="KEY", help="The key of subject_data that holds the detectid.")
@options.several("--keep", metavar="ANSWER", help="An answer that keeps.  [default: Keep this Galaxy]")
@options.several("--throwback", metavar="ANSWER", help="An answer that rejects.  [default: the only other]")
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
    """Count dee_prob from a Zooniverse classification export.

    --keep and --throwback may be repeated.
    """
    from hetdex_cnn.labels.votes import count

    columns, _, tally = count(**given)
    n_votes = columns["n_votes"]
    console.say(f"{given['output']}: {len(n_votes):,} sources, from {n_votes.sum():,} votes")
    for answer, n in tally.answers.items():
        console.say(f"  {n:>10,}  answered {answer!r}: {tally.meanings[answer]}")
    for reason, n in tally.dropped.items():
        console.say(f"  {n:>10,}  votes dropped: {reason}")
