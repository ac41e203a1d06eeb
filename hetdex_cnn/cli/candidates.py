"""The commands for anyone who has candidates: are they real, and why does the model say so?"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import re
from collections.abc import Iterator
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


@contextlib.contextmanager
def _notes_afterwards() -> Iterator[None]:
    """Hold back what the library says until the block ends, so that the answer comes first."""
    log = logging.getLogger("hetdex_cnn")
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    log.addFilter(hold)
    try:
        yield
    finally:
        log.removeFilter(hold)
        for record in held:
            log.handle(record)


@click.command("check")
@click.argument("words", nargs=-1, metavar="[INPUT] [ID]...")
@click.option(
    "--at",
    nargs=3,
    metavar="RA DEC WAVE",
    help="RA DEC WAVE: degrees or sexagesimal; Å, or z=REDSHIFT of Lyman-alpha.",
)
@options.output("DIR", "Save each card as a picture.", required=False)
@options.maps
@options.together(options.model, options.selection, options.jobs, options.common)
def check(words: tuple[str, ...], detectid: Any, **given: Any) -> None:
    """Say of a few ids, or of a position, whether the line is real and how bright.

    Ids are looked up in the survey under --root. With a catalog as INPUT, its stored or published scores
    are shown beside the new ones. With no survey, such a catalog answers alone.
    """
    source, ids = _input_and_ids(words)
    if ids and detectid is not None:
        raise click.UsageError("Give the ids either as arguments or with --dets.")
    with _notes_afterwards():
        with console.progress_bar("cards") as progress:
            cards = hetdex_cnn.check(source, detectid=ids or detectid, progress=progress, **given)
        for card in cards:
            console.say(f"{card.name}: {card.answer()}")
            click.echo(printable(str(card)))
    if models := {card.model for card in cards if not math.isnan(card.cnn_score)}:
        simulated = ", on simulated data" if any(card.simulated for card in cards) else ""
        console.say(f"scores by the model {models.pop()}{simulated}")
    if given["at"] and any(
        card.detectid and not card.from_table and math.isnan(card.cnn_prob) for card in cards
    ):
        console.say("a position gets no probability. For that of the catalog's line, check its id")
    if given["output"]:
        console.say(f"{given['output']}: a picture of each card")
    lacking = hetdex_cnn.Status.NO_SHOT
    if not given["at"]:  # that no fibre covers a position is a whole answer
        lacking |= hetdex_cnn.Status.MISSING
    if any(card.cnn_status & lacking and not (card.is_not_a_line or card.from_table) for card in cards):
        raise SystemExit(console.INCOMPLETE)


@click.command("score")
@click.argument("sources", metavar="INPUT...", nargs=-1, required=True)
@options.together(options.table_output, options.model, options.selection, options.add())
@click.option("--refine/--no-refine", default=True, help="Move positions to the best S/N nearby, or not.")
@options.together(options.jobs, options.device, options.scheduler, options.common)
def score(sources: tuple[str, ...], **given: Any) -> None:
    """Write scores to a table, and leave the input as it is.

    INPUT is one or more detection files, stored cutouts, or a catalog or list of detectids. Or it is a table
    of positions: ra, dec, wave, perhaps shotid, and no detectid.
    """
    source = sources[0] if len(sources) == 1 else list(sources)
    with console.progress_bar("rows") as progress:
        summary = hetdex_cnn.write_scores(source, progress=progress, **given)
    console.conclude(summary, "scored", given["output"])


@click.command("explain")
@options.together(
    options.source, options.output("DIR", "The folder for gradcam.npz and the pictures."), options.model
)
@options.together(options.selection, options.jobs, options.device, options.common)
def explain(**given: Any) -> None:
    """Show where a model looks, with Grad-CAM++."""
    with console.progress_bar("rows") as progress:
        explanation = hetdex_cnn.explain(progress=progress, **given)
    empty = explanation.empty.all(axis=1).sum()
    console.say(f"{given['output']}: maps of {len(explanation.detectid):,} rows; {empty:,} are empty")
    if (explanation.cnn_status & hetdex_cnn.Status.NO_SHOT.value).any():
        raise SystemExit(console.INCOMPLETE)


@click.command("review")
@options.together(options.source, options.output("PAGE.html", "The page to write."))
@click.option("-n", type=int, metavar="N", help="How many, up to 5,000.  [default: 300, or all of a list]")
@click.option(
    "--pick",
    metavar="WAY",
    help="doubtful, range, list or random.  [default: range with --between; list for ids; else doubtful]",
)
@click.option("--between", type=float, nargs=2, metavar="LOW HIGH", help="Pick from this range of scores.")
@options.threshold(default=0.5, help="The most doubtful score.  [default: 0.5]")
@click.option("--shuffle/--no-shuffle", default=True, help="Random order, or the order of picking.")
@click.option("--show-scores", is_flag=True, help="Show each score before the verdict too.")
@options.maps
@click.option("--reviewer", metavar="NAME", help="The reviewer.  [default: the page asks]")
@options.together(options.seed, options.model, options.selection, options.jobs, options.common)
def review(**given: Any) -> None:
    """Write a page on which to vet candidates in a browser."""
    with console.progress_bar("rows") as progress:
        page = hetdex_cnn.review(progress=progress, **given)
    console.say(f"{given['output']}: {page.about} Open it in a browser.")
    if without_pixels := sum(card.image is None for card in page.cards):
        console.say(f"warning: {without_pixels:,} of them have no cutout, and say why", always=True)
    if any(card.cnn_status & hetdex_cnn.Status.NO_SHOT for card in page.cards):
        raise SystemExit(console.INCOMPLETE)


@click.command("cutouts")
@options.together(options.source, options.output("OUT.h5", "The file to write."), options.selection)
@click.option("--width", "-dx", type=int, default=100, show_default=True, help="Columns, along wavelength.")
@click.option("--height", "-dy", type=int, default=9, show_default=True, help="Rows, across the fibres.")
@options.together(options.jobs, options.scheduler, options.common)
def cutouts(**given: Any) -> None:
    """Write /FiberImages and /Spec1D as get_spec2D does."""
    with console.progress_bar("rows") as progress:
        summary = hetdex_cnn.write_cutouts(progress=progress, **given)
    console.conclude(summary, "cut", given["output"])


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _show(description: dict[str, Any], indent: str = "") -> None:
    for name, value in description.items():
        if not isinstance(value, dict):
            click.echo(printable(f"{indent}{name}: {_as_text(value)}"))
        elif value:
            click.echo(printable(f"{indent}{name}:"))
            _show(value, indent + "  ")


@click.command("info")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.quiet
def info(path: str, as_json: bool) -> None:
    """Say what a file or a model holds."""
    description = hetdex_cnn.info(path)
    if as_json:
        click.echo(json.dumps(description, indent=1, default=str))
    else:
        _show(description)


@click.command("fetch-model")
@click.option("--url", metavar="URL", help="A mirror of the folder that holds the three checkpoints.")
@options.common
def fetch_model(**given: Any) -> None:
    """Download the collaboration's weights into the cache."""
    folder = hetdex_cnn.fetch_model(**given)
    console.say(f"the weights are in {folder} (SHA-256 {hetdex_cnn.load_model(folder).sha256})")


#: In the order of ``--help``.
COMMANDS = [check, score, explain, review, cutouts, info, fetch_model]
