"""``hetdex-cnn evaluate``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options
from hetdex_cnn.cli.team_options import team_classes


@click.command("evaluate", cls=options.TakesTables)
@click.argument("source", metavar="[INPUT]", required=False)
@options.together(options.labels, options.output("DIR", "The report's folder."), options.scores)
@options.several("--model", metavar="NAME|DIR", help="The model. Repeat it to compare several.")
@click.option("--threshold", type=float, help="The lowest passing score.  [default: that of best F1]")
@click.option("--catalog", metavar="TABLE", help="Catalog columns, for figure 4, ELiXer and a random forest.")
@click.option("--confirmed", metavar="TABLE", help="Ids that are all real, whose recovery is reported.")
@click.option("--add", multiple=True, metavar="uncertainty", help="Also draw the paper's figure C.1.")
@options.together(team_classes, options.selection, options.jobs, options.device, options.common)
def command(**given: Any) -> None:
    """Measure models against labels: metrics.json and report.html.

    With --scores, finished scores are measured, and no pixels are needed.
    """
    with console.progress_bar("rows") as progress:
        metrics = hetdex_cnn.evaluate(progress=progress, **given)
    console.say_metrics(metrics)
    console.say_notes([*metrics["notes"], f"Open {given['output']}/report.html"])
