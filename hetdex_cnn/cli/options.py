"""Options that several commands share. Each is named as the library's parameter is."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import click

from hetdex_cnn.cli.console import set_quiet

Decorator = Callable[[Any], Any]


def together(*decorators: Decorator) -> Decorator:
    """One decorator that adds several options, in the order given."""

    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def several(*names: str, **settings: Any) -> Decorator:
    """An option that may be repeated: a list, or None if it is not given."""
    return click.option(
        *names, multiple=True, callback=lambda ctx, option, values: list(values) or None, **settings
    )


class TakesTables(click.Command):
    """An option whose metavar ends in ... takes all the words up to the next option, as a wildcard gives."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        greedy = {
            name for option in self.params if str(option.metavar).endswith("...") for name in option.opts
        }
        words: list[str] = []
        taking = None
        for word in args:
            if word.startswith("-"):
                taking = word if word in greedy else None
            elif taking and words[-1] != taking:
                words.append(taking)
            words.append(word)
        return super().parse_args(ctx, words)


def output(metavar: str, text: str, *, required: bool = True) -> Decorator:
    """The ``-o`` option."""
    return click.option(
        "-o", "--output", "--outfile", "output", required=required, metavar=metavar, help=text
    )


source = click.argument("source", metavar="INPUT")
optional_source = click.argument("source", metavar="[INPUT]", required=False)
table_output = output("TABLE", "The table to write: .fits, .ecsv, .csv, .txt or .h5.")
scores = several("--scores", metavar="TABLE...", help="Finished tables, or a folder of them.")
model = click.option("--model", metavar="NAME|DIR", help="A registered model, or a model's folder.")
device = click.option("--device", metavar="NAME", help="A torch device, such as cuda.")
maps = click.option("--maps", is_flag=True, help="Add Grad-CAM++ maps to the pictures.")
jobs = click.option(
    "-j", "--jobs", type=click.IntRange(1), metavar="N", help="Cores to use.  [default: all allowed]"
)
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Do the work on this Dask cluster.")
seed = click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="The same seed gives the same result."
)
where = click.option("--where", metavar="EXPR", help='A condition, such as "(sn >= 4.8) & (chi2 < 2.5)".')
quiet = click.option(
    "-q",
    "--quiet",
    is_flag=True,
    expose_value=False,
    callback=lambda ctx, option, on: set_quiet(on),
    help="Print only warnings and errors.",
)
common = together(click.option("--overwrite", is_flag=True, help="Replace what exists."), quiet)
files = together(
    click.option(
        "--root", metavar="DIR", help="The survey's folder, for looking ids up.  [default: HETDEX_ROOT]"
    ),
    click.option("--shots", metavar="DIR", help="The folder of the shot files."),
    click.option("--cutouts", metavar="PATH", help="Stored cutouts to use in place of the shot files."),
)
selection = together(
    several(
        "-s",
        "--shotid",
        "-shotid",
        "shotid",
        metavar="SHOT",
        help="Only this shot: 20190208035 or 20190208v035.",
    ),
    click.option("--dets", "-dets", "detectid", metavar="FILE", help="Only the ids in this list or table."),
    where,
    files,
)
team_classes = together(
    click.option(
        "--real-classes", metavar="N,N", help="The vis_class values of real lines.  [default: 4,5,11,12]"
    ),
    click.option("--false-classes", metavar="N,N", help="Those of false detections.  [default: -1,1,2]"),
)

# A command calls these with what is its own: the help, a default, or that the option is required.
add = partial(
    click.option,
    "--add",
    multiple=True,
    metavar="NAME",
    help="Also write prob, uncertainty or a plugin's column.",
)
catalog = partial(click.option, "--catalog", metavar="TABLE")
labels = partial(click.option, "--labels", metavar="TABLE")
team = partial(several, "--team", metavar="FILE...")
threshold = partial(click.option, "--threshold", type=float, metavar="SCORE")
votes = partial(click.option, "--votes", metavar="TABLE", help="detectid and dee_prob.")

required_labels = labels(required=True, help="detectid, label and sn; or the table of `remeasure`.")
