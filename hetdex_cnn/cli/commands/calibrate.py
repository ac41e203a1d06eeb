"""``hetdex-cnn calibrate``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("calibrate")
@options.together(
    options.source, options.labels, options.output("MODEL", "The new model's folder."), options.model
)
@options.together(options.selection, options.jobs, options.device, options.common)
def command(**given: Any) -> None:
    """Copy a model, calibrated so that it can give probabilities.

    The sample must not have been chosen by eye, as that of `label` is. Use a follow-up sample, injected
    sources, or all voted sources with their dee_prob.
    """
    with console.progress_bar("rows") as progress:
        model = hetdex_cnn.calibrate(progress=progress, **given)
    console.say(
        f"{given['output']}: calibrated on {model.card['calibrated_on']['rows']:,} rows; see reliability.png"
    )
