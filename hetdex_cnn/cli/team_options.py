"""The options of every command that takes the team's label files."""

from __future__ import annotations

import click

from hetdex_cnn.cli.options import together

team_classes = together(
    click.option(
        "--real-classes", metavar="N,N", help="The vis_class values of real lines.  [default: 4,5,11,12]"
    ),
    click.option("--false-classes", metavar="N,N", help="Those of false detections.  [default: -1,1,2]"),
)
