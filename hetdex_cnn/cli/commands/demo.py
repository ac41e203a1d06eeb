"""``hetdex-cnn demo``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("demo")
@click.argument("folder", metavar="[DIR]", default="demo")
@options.together(options.seed, options.jobs, options.common)
def command(**given: Any) -> None:
    """Simulate a small survey (0.8 GB), annotate it, and report on it."""
    with console.progress_bar("shots") as progress:
        paths = hetdex_cnn.demo(progress=progress, **given)
    console.say("Open these:")
    for path in paths:
        console.say(f"  {path}")
