"""``hetdex-cnn score``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("score")
@options.together(options.source, options.table_output, options.model, options.selection, options.add)
@click.option("--refine/--no-refine", default=True, help="Move positions to the best S/N nearby, or not.")
@options.together(options.jobs, options.device, options.scheduler, options.common)
def command(**given: Any) -> None:
    """Write scores to a table, and leave the input as it is.

    INPUT is a detection file, stored cutouts, or a catalog or list of detectids. Or it is a table of
    positions: ra, dec, wave, perhaps shotid, and no detectid.
    """
    with console.progress_bar("rows") as progress:
        summary = hetdex_cnn.write_scores(progress=progress, **given)
    console.conclude(summary, "scored", given["output"])
