"""``hetdex-cnn simulate``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("simulate")
@click.argument("folder", metavar="DIR")
@options.seed
@click.option(
    "--shots", "--n-shots", "shots", type=int, metavar="N", help="Shot files, of 115 MB each.  [default: 6]"
)
@click.option("--cutouts", type=int, metavar="N", help="Write N stored cutouts, and no shot files.")
@click.option(
    "--real-fraction", type=float, help="The share of the candidates that are real.  [default: 0.5]"
)
@click.option(
    "--artifact-fraction", type=float, help="The artifacts' share of the false ones.  [default: 0.35]"
)
@click.option("--artifact-tilt", type=float, help="Scatter of the artifact mix, in logs.  [default: 0]")
@click.option("--seeing", type=float, help="The median FWHM, arcsec.  [default: 1.8]")
@click.option("--sky", type=float, help="The sky level, as a multiple of the typical.  [default: 1]")
@options.together(options.jobs, options.common)
def command(**given: Any) -> None:
    """Write a simulated survey, with truth, catalogs and votes."""
    with console.progress_bar("shots") as progress:
        made = hetdex_cnn.simulate(progress=progress, **{k: v for k, v in given.items() if v is not None})
    console.say(
        f"{made.root}: {made.candidates:,} candidates, {made.real:,} of them real; --n-ifu {made.n_ifu}"
    )
