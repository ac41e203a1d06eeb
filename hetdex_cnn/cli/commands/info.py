"""``hetdex-cnn info``."""

from __future__ import annotations

import json
from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import options
from hetdex_cnn.core.errors import printable


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _show(description: dict[str, Any], indent: str = "") -> None:
    for name, value in description.items():
        if not isinstance(value, dict):
            click.echo(printable(f"{indent}{name}: {_as_text(value)}"))
        elif value:
            click.echo(printable(f"{indent}{name}:"))
            _show(value, indent + "  ")


@click.command("info")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.quiet
def command(path: str, as_json: bool) -> None:
    """Say what a file or a model holds."""
    description = hetdex_cnn.info(path)
    if as_json:
        click.echo(json.dumps(description, indent=1, default=str))
    else:
        _show(description)
