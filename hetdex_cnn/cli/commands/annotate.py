"""``hetdex-cnn annotate``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("annotate", cls=options.TakesTables)
@click.argument("path", metavar="DET.h5")
@options.together(options.model, options.selection, options.add, options.scores)
@click.option("--remove", is_flag=True, help="Take our columns out again.")
@click.option("--recover", is_flag=True, help="Only clear what a killed run left, also on another host.")
@click.option("--lock/--no-lock", default=True, help="--no-lock is for file systems that have no locks.")
@options.together(options.jobs, options.device, options.scheduler, options.common)
def command(path: str, **given: Any) -> None:
    """Add cnn_score and cnn_status to a detection file, in place.

    Rows that have no score yet are scored, so running it again resumes. Nothing else in the file changes,
    even if the run is killed. Scores from another model need --overwrite.
    """
    with console.progress_bar("tables" if given["scores"] else "rows") as progress:
        summary = hetdex_cnn.annotate(path, progress=progress, **given)
    console.conclude(summary, "scored", path)
