"""``hetdex-cnn label``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("label")
@click.argument("catalog")
@options.table_output
@click.option("--votes", metavar="TABLE", help="detectid and dee_prob.")
@options.several("--specz", metavar="TABLE", help="ra, dec and a spectroscopic z.")
@options.several("--photoz", metavar="TABLE", help="ra, dec and a photometric z.")
@options.several(
    "--narrowband", metavar="TABLE[:CENTER:FWHM]", help="ra, dec, and the filter's center and fwhm in Å."
)
@options.several("--repeats", metavar="TABLE", help="The ids of vetted repeat detections.")
@options.together(options.where, options.common)
def command(**given: Any) -> None:
    """Make training labels from votes and ancillary catalogs.

    Each ancillary option may be repeated.
    """
    table = hetdex_cnn.make_labels(**given)
    console.say(f"{given['output']}: {len(table):,} labels\n  {'':<14}{'all':>9}{'low S/N':>9}")
    for reason, (total, low) in table.meta["counts"].items():
        console.say(f"  {reason:<14}{total:>9,}{low:>9,}")
    console.say("left out: " + "; ".join(f"{n:,} {reason}" for reason, n in table.meta["left_out"].items()))
