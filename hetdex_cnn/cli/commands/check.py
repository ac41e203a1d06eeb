"""``hetdex-cnn check``."""

from __future__ import annotations

import math
import re
from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options
from hetdex_cnn.core.errors import printable


def _input_and_ids(words: tuple[str, ...]) -> tuple[str | None, list[int]]:
    """Numbers are ids, also in a list that was pasted with its commas. Any other word is the input."""
    numbers = [word for word in words if re.fullmatch(r"[\[\s,]*[0-9][0-9\s,]*\]?", word)]
    inputs = [word for word in words if word not in numbers]
    if len(inputs) > 1:
        raise click.UsageError(f"{inputs[0]} and {inputs[1]} are not ids, and only one can be the input.")
    return next(iter(inputs), None), [int(digits) for digits in re.findall("[0-9]+", " ".join(numbers))]


@click.command("check")
@click.argument("words", nargs=-1, metavar="[INPUT] [ID]...")
@click.option("--at", type=float, nargs=3, metavar="RA DEC WAVE", help="A position, in degrees and Å.")
@click.option("-o", "--output", "--outfile", "output", metavar="DIR", help="Save each card as a picture.")
@click.option("--maps", is_flag=True, help="Add Grad-CAM++ maps to the pictures.")
@options.together(options.model, options.selection, options.jobs, options.common)
def command(words: tuple[str, ...], detectid: Any, **given: Any) -> None:
    """Say of a few ids, or of a position, whether the line looks real.

    Ids are looked up in the survey under --root. With a catalog as INPUT, its stored or published scores
    are shown beside the new ones.
    """
    source, ids = _input_and_ids(words)
    if ids and detectid is not None:
        raise click.UsageError("Give the ids either as arguments or with --dets.")
    with console.progress_bar("cards") as progress:
        cards = hetdex_cnn.check(source, detectid=ids or detectid, progress=progress, **given)
    for card in cards:
        click.echo(printable(str(card)))
    if models := {card.model for card in cards if not math.isnan(card.cnn_score)}:
        simulated = ", on simulated data" if any(card.simulated for card in cards) else ""
        console.say(f"scores by the model {models.pop()}{simulated}")
    console.say_notes({card.calibration for card in cards if card.calibration})
    if given["output"]:
        console.say(f"{given['output']}: a picture of each card")
    lacking = hetdex_cnn.Status.NO_SHOT
    if not given["at"]:  # that no fibre covers a position is a whole answer
        lacking |= hetdex_cnn.Status.MISSING
    if any(card.cnn_status & lacking and not card.is_not_a_line for card in cards):
        raise SystemExit(console.INCOMPLETE)
