"""``hetdex-cnn review``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("review")
@options.together(options.source, options.output("PAGE.html", "The page to write."))
@click.option("-n", type=int, metavar="N", help="How many, up to 5,000.  [default: 300, or all of a list]")
@click.option(
    "--pick",
    metavar="WAY",
    help="doubtful, range, list or random.  [default: range with --between; list for ids; else doubtful]",
)
@click.option("--between", type=float, nargs=2, metavar="LOW HIGH", help="Pick from this range of scores.")
@click.option(
    "--threshold", type=float, default=0.5, metavar="T", help="The most doubtful score.  [default: 0.5]"
)
@click.option("--shuffle/--no-shuffle", default=True, help="Random order, or the order of picking.")
@click.option("--show-scores", is_flag=True, help="Show each score before the verdict too.")
@click.option("--maps", is_flag=True, help="Add Grad-CAM++ maps.")
@click.option("--reviewer", metavar="NAME", help="The reviewer.  [default: the page asks]")
@options.together(options.seed, options.model, options.selection, options.jobs, options.common)
def command(**given: Any) -> None:
    """Write a page on which to vet candidates in a browser."""
    with console.progress_bar("rows") as progress:
        page = hetdex_cnn.review(progress=progress, **given)
    console.say(f"{given['output']}: {page.about} Open it in a browser.")
    if without_pixels := sum(card.image is None for card in page.cards):
        console.say(f"warning: {without_pixels:,} of them have no cutout, and say why", always=True)
    if any(card.cnn_status & hetdex_cnn.Status.NO_SHOT for card in page.cards):
        raise SystemExit(console.INCOMPLETE)
