"""``hetdex-cnn info``."""

from __future__ import annotations

import json
from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import options


def _show(facts: dict[str, Any], indent: str = "") -> None:
    for name, value in facts.items():
        if isinstance(value, dict):
            if value:
                click.echo(f"{indent}{name}:")
                _show(value, indent + "  ")
        else:
            text = (
                " ".join(map(str, value))
                if isinstance(value, list)
                else f"{value:.4g}"
                if isinstance(value, float)
                else value
            )
            click.echo(f"{indent}{name}: {text}")


@click.command("info")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.quiet
def command(path: str, as_json: bool) -> None:
    """Say what a file or a model holds."""
    facts = hetdex_cnn.info(path)
    if as_json:
        click.echo(json.dumps(facts, indent=1, default=str))
    else:
        _show(facts)
