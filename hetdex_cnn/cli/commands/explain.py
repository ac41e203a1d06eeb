"""``hetdex-cnn explain``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("explain")
@options.together(
    options.source, options.output("DIR", "The folder for gradcam.npz and the pictures."), options.model
)
@options.together(options.selection, options.jobs, options.device, options.common)
def command(**given: Any) -> None:
    """Show where a model looks, with Grad-CAM++."""
    with console.progress_bar("rows") as progress:
        explanation = hetdex_cnn.explain(progress=progress, **given)
    empty = explanation.empty.all(axis=1).sum()
    console.say(f"{given['output']}: maps of {len(explanation.detectid):,} rows; {empty:,} are empty")
    if (explanation.cnn_status & hetdex_cnn.Status.NO_SHOT.value).any():
        raise SystemExit(console.INCOMPLETE)
