"""``hetdex-cnn inject``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("inject")
@options.together(options.source, options.output("OUT.h5", "The file to write."))
@click.option(
    "-n", "--n", "n", default=10_000, show_default=True, help="Trial lines in all.", type=int, metavar="N"
)
@options.together(options.seed, options.selection, options.jobs, options.scheduler, options.common)
def command(cutouts: str | None, **given: Any) -> None:
    """Plant trial lines in the survey's own pixels.

    The lines go into the shots of INPUT's rows, in memory, and are searched for as the pipeline would.
    INPUT is a detection file, or a catalog or list of detectids. The output serves `completeness`.
    """
    with console.progress_bar("trials") as progress:
        summary = hetdex_cnn.inject(
            selection=hetdex_cnn.Selection(cutouts=cutouts), progress=progress, **given
        )
    console.conclude(summary, "detected", given["output"])
