"""``hetdex-cnn train``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options
from hetdex_cnn.cli.team_options import team_classes


def _settings(ctx: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("write each as KEY=VALUE, such as dropout=0")
    return dict(pair.split("=", 1) for pair in pairs)


@click.command("train")
@options.together(options.source, options.labels, options.output("MODEL", "The model's folder."))
@click.option("--arch", metavar="paper|fibers", help="The network.  [default: paper]")
@click.option("--recipe", metavar="paper|tuned", help="The recipe.  [default: paper; tuned for fibers]")
@click.option(
    "--set", "settings", multiple=True, callback=_settings, metavar="KEY=VALUE", help="A setting of either."
)
@click.option("--max-epochs", type=int, metavar="N", help="The most epochs for a fold.")
@options.seed
@click.option(
    "--seeds", type=int, default=1, metavar="N", help="Train N times on the same split, for intervals."
)
@click.option("--init", "--model", "init", metavar="NAME|DIR", help="Start from this model's weights.")
@options.together(team_classes, options.selection, options.jobs, options.device, options.common)
def command(**given: Any) -> None:
    """Train a model on labelled cutouts."""
    with console.progress_bar("epochs") as progress:
        model = hetdex_cnn.train(progress=progress, **given)
    console.say(f"{given['output']}: trained on {model.card['data']['rows']:,} rows, less this test set:")
    console.say_metrics(model.card["metrics"])
    if "tuning" in model.card:
        _say_tuning(model.card["tuning"]["auc"])


def _say_tuning(auc: dict[str, dict[str, Any]]) -> None:
    """The starting model beside the tuned one."""
    console.say(f"{'AUC':<9}{'n':>10}{'starting model':>20}{'tuned model':>20}{'change':>20}")
    for regime, row in auc.items():
        cells = [
            "-" if row[name] is None else f"{row[name][0]:{sign}.3f} +/- {row[name][1]:.3f}"
            for name, sign in (("start", ""), ("tuned", ""), ("change", "+"))
        ]
        console.say(f"{regime:<9}{row['n']:>10}" + "".join(f"{cell:>20}" for cell in cells))
