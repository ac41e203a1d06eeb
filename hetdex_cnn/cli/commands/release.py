"""``hetdex-cnn release``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


def _say_expectation(made: Mapping[str, Any]) -> None:
    key = "purity" if made["purity"] else "agreement"
    whole = made[key]["expected"][0]
    for name, label in ((key, made[key]["measures"]), ("completeness", "completeness")):
        if whole[name] is None:
            console.say(f"  expected {label}: too few rows to tell")
        else:
            low, high = whole[f"{name}_interval"]
            console.say(f"  expected {label} {whole[name]:.3f} ({low:.3f} to {high:.3f})")
    console.say(
        f"  dilution with weights {made['weights']['dilution']:.3f} ± "
        f"{made['weights']['dilution_error']:.3f} (one standard error); a power spectrum takes its square"
    )
    densities = made["weights"]["effective_density"]
    console.say(
        f"  effective density: {', '.join(f'{value:.2f} with {use}' for use, value in densities.items())}"
    )


@click.command("release", cls=options.TakesTables)
@click.argument("catalog")
@options.together(options.output("DIR", "The release's folder."), options.scores, options.where)
@options.several("--keep", metavar="NAME...", help="Further columns of the catalog to carry over.")
@click.option("--threshold", type=float, help="The lowest passing value.  [default: 0.5]")
@click.option("--purity", type=float, help="Choose the threshold that aims at this goal, such as 0.9.")
@click.option("--each-slice", is_flag=True, help="Meet that goal in each of four slices of redshift.")
@click.option(
    "--cut-on",
    type=click.Choice(["p_cnn", "cnn_prob"]),
    help="The column that the threshold is on.  [default: cnn_prob with --purity, else p_cnn]",
)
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
        console.say(f"  {cut['rows']:>10,}  {cut['cut']}{'' if cut['applied'] else ' (not applied)'}")
    console.say(
        f"{given['output']}: {made['passed']:,} of {made['selected']:,} {made['kind']} pass: {made['rule']}"
    )
    if changes := made["changes"]:
        console.say(
            f"  against the input's own scores, cut at 0.5: {changes['gained']:,} gained, "
            f"{changes['lost']:,} lost"
        )
    if made["weights"]:
        _say_expectation(made)
    console.say_notes([*made["notes"], f"Open {given['output']}/report.html"])
