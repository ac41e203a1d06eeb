"""The commands that need no survey data, for trying the package out."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("demo")
@click.argument("folder", metavar="[DIR]", default="demo")
@options.together(options.seed, options.jobs, options.common)
def demo(**given: Any) -> None:
    """Simulate a small survey (0.8 GB), annotate it, and report on it."""
    with console.progress_bar("shots") as progress:
        paths = hetdex_cnn.demo(progress=progress, **given)
    console.say("Open these:")
    for path in paths:
        console.say(f"  {path}")


_CONDITIONS = {
    "--real-fraction": "The share of the candidates that are real; not with --sparse.  [default: 0.5]",
    "--artifact-fraction": "The artifacts' share of the false ones.  [default: 0.25]",
    "--artifact-tilt": "Scatter of the artifact mix, in logs.  [default: 0]",
    "--seeing": "The median FWHM, arcsec.  [default: 1.8]",
    "--sky": "The sky level, as a multiple of the typical.  [default: 1]",
    "--noise-excess": "The true noise over the assumed. 1.2 gives 10 times the noise peaks.  [default: 1.04]",
    "--density": "With --sparse: lines and artifacts, as a multiple of the sky's own.  [default: 1]",
    "--source-size": "An emitter's FWHM over a star's.  [default: 1]",
    "--psf-beta": "The power of the true Moffat PSF.  [default: 3.9]",
    "--red-wing": "The share of a line's flux in a red wing.  [default: 0]",
    "--lasting-faults": "With --visits: the share of a detector's faults that stay on it.  [default: 0.3]",
}


@click.command("simulate")
@click.argument("folder", metavar="DIR")
@options.seed
@click.option(
    "--shots", "--n-shots", "shots", type=int, metavar="N", help="Shot files, of 115 MB each.  [default: 6]"
)
@click.option("--cutouts", type=int, metavar="N", help="Write N stored cutouts, and no shot files.")
@click.option(
    "--sparse",
    is_flag=True,
    help="Search whole frames blind: 230 MB and about 5 candidates an IFU. With --cutouts, in memory.",
)
@click.option("--ifus", type=int, metavar="N", help="With --sparse: the IFUs in a shot.  [default: 1]")
@click.option(
    "--visits", type=int, metavar="N", help="With --sparse: N shots in a row see one field.  [default: 1]"
)
@options.together(*(click.option(flag, type=float, help=text) for flag, text in _CONDITIONS.items()))
@options.together(options.jobs, options.common)
def simulate(**given: Any) -> None:
    """Write a simulated survey, with truth, catalogs and votes."""
    with console.progress_bar("cutouts" if given["cutouts"] else "IFUs") as progress:
        made = hetdex_cnn.simulate(progress=progress, **{k: v for k, v in given.items() if v is not None})
    console.say(
        f"{made.root}: {made.candidates:,} candidates, {made.real:,} of them real; --n-ifu {made.n_ifu}"
    )


#: In the order of ``--help``.
COMMANDS = [demo, simulate]
