"""``hetdex-cnn cutouts``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("cutouts")
@options.together(options.source, options.output("OUT.h5", "The file to write."), options.selection)
@click.option("--width", "-dx", type=int, default=100, show_default=True, help="Columns, along wavelength.")
@click.option("--height", "-dy", type=int, default=9, show_default=True, help="Rows, across the fibres.")
@options.together(options.jobs, options.scheduler, options.common)
def command(**given: Any) -> None:
    """Write /FiberImages and /Spec1D as get_spec2D does."""
    with console.progress_bar("rows") as progress:
        summary = hetdex_cnn.write_cutouts(progress=progress, **given)
    console.conclude(summary, "cut", given["output"])
