"""``hetdex-cnn release``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("release", cls=options.TakesTables)
@click.argument("catalog")
@options.together(options.output("DIR", "The release's folder."), options.scores)
@click.option("--threshold", type=float, help="The lowest passing score.  [default: 0.5]")
@click.option("--purity", type=float, help="Choose the threshold that meets this goal, such as 0.9.")
@click.option("--min-dee-mean", type=float, help="Also reject rows below this dee_mean, such as 0.2.")
@click.option("--min-p-conf", type=float, help="Also reject rows below this p_conf, such as 0.5.")
@click.option(
    "--n-ifu", type=int, metavar="N", help="IFU observations behind the catalog, for the LAE density."
)
@options.together(options.model, options.common)
def command(**given: Any) -> None:
    """Make a release: catalog, score tables and survey report."""
    made = hetdex_cnn.make_release(**given)
    for cut in made["cuts"]:
        console.say(f"  {cut['rows']:>10,}  {cut['cut']}" + " (not applied)" * (not cut["applied"]))
    console.say(
        f"{given['output']}: {made['passed']:,} of {made['selected']:,} {made['kind']} pass: {made['rule']}"
    )
    if made["purity"]:
        whole = made["purity"]["expected"][0]
        for name in ("purity", "completeness"):
            low, high = whole[f"{name}_interval"]
            console.say(f"  expected {name} {whole[name]:.3f} ({low:.3f} to {high:.3f})")
    console.say_notes(
        [*(hetdex_cnn.Note.warning(note) for note in made["notes"]), f"Open {given['output']}/report.html"]
    )
