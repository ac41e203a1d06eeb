"""``hetdex-cnn fetch-model``."""

from __future__ import annotations

from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("fetch-model")
@click.option("--url", metavar="URL", help="A mirror of the folder that holds the three checkpoints.")
@options.common
def command(**given: Any) -> None:
    """Download the collaboration's weights into the cache."""
    folder = hetdex_cnn.fetch_model(**given)
    console.say(f"the weights are in {folder} (SHA-256 {hetdex_cnn.load_model(folder).sha256})")
