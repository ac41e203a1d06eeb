"""``hetdex-cnn calibrate``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options
from hetdex_cnn.cli.team_options import team_classes


@click.command("calibrate", cls=options.TakesTables)
@click.argument("source", metavar="[INPUT]", required=False)
@click.option("--labels", metavar="TABLE", help="detectid with label or dee_prob, or a team's file.")
@options.together(options.output("MODEL", "The new model's folder."), options.model, options.scores)
@click.option("--complete", is_flag=True, help="The labels are a complete follow-up of a random sample.")
@click.option("--catalog", metavar="TABLE", help="A catalog of the same rows, if INPUT is none.")
@options.together(team_classes, options.selection, options.jobs, options.device, options.common)
def command(**given: Any) -> None:
    """Copy a model, calibrated so that it can give probabilities.

    The sample must not have been chosen by eye, as that of `label` is. Use a follow-up sample, a random
    sample that the team has vetted, or all voted sources with their dee_prob. With --scores, finished scores
    are calibrated, and no pixels or weights are needed.
    """
    with console.progress_bar("rows") as progress:
        calibration = hetdex_cnn.calibrate(progress=progress, **given).card["calibration"]
    console.say(f"{given['output']}: calibrated on {calibration['made_of']}; see reliability.png")
    console.say(f"  conditional on {', '.join(['the score', *calibration['measurements']])}")
