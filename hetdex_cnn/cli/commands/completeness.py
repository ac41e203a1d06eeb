"""``hetdex-cnn completeness``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("completeness")
@click.argument("injected", metavar="INJECTED")
@options.together(options.output("DIR", "The folder for completeness.fits and report.html."), options.model)
@click.option("--threshold", type=float, metavar="SCORE", help="The cut keeps this cnn_score or more.")
@click.option("--release", metavar="DIR", help="Take the cut of this release.")
@click.option("--weights", is_flag=True, help="Give the mean of cnn_prob.  [default if there is no cut]")
@click.option(
    "--sn-cut",
    type=float,
    default=4.8,
    show_default=True,
    metavar="S/N",
    help="The lowest S/N of a detection.",
)
@options.together(options.jobs, options.device, options.common)
def command(**given: Any) -> None:
    """Measure what share of the real lines a cut keeps.

    INJECTED is a file from `inject`. The result is a function of a line's true flux over the local limit,
    its wavelength and width, and the seeing. In Python, hetdex_cnn.load_completeness(DIR) loads it.
    """
    with console.progress_bar("trials") as progress:
        function = hetdex_cnn.completeness(progress=progress, **given)
    console.say(f"{given['output']}: {function.cut}, for a detected line at 4500 Å with a sigma of 3 Å")
    for brightness in (0.7, 1, 1.5, 2, 3):
        value, error = function(brightness, 1, 4500), function.error(brightness, 1, 4500)
        console.say(f"  {value:.3f} ± {error:.3f}  at {brightness:g} times the flux limit")
