"""``hetdex-cnn``. Commands import the library only when they run, so that ``--help`` is quick."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from hetdex_cnn.cli import candidates, catalogs, training, trying
from hetdex_cnn.cli.console import logging_to_console, say
from hetdex_cnn.core.errors import HetdexCnnError
from hetdex_cnn.version import VERSION

_BY_AUDIENCE = {
    "For anyone with candidates": candidates.COMMANDS,
    "For catalog managers": catalogs.COMMANDS,
    "For people who train models or work with volunteers": training.COMMANDS,
    "For trying it out": trying.COMMANDS,
}
COMMANDS = {str(command.name): command for commands in _BY_AUDIENCE.values() for command in commands}


class _GroupedHelp(click.Group):
    """Its ``--help`` lists the commands by who needs them."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        widest = max(map(len, COMMANDS))
        for audience, commands in _BY_AUDIENCE.items():
            rows = [(f"{one.name:<{widest}}", one.get_short_help_str(formatter.width)) for one in commands]
            with formatter.section(audience):
                formatter.write_dl(rows)


@click.group(
    cls=_GroupedHelp,
    commands=COMMANDS,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda token: token.replace("_", "-"),
    },
)
@click.version_option(VERSION, prog_name="hetdex-cnn")
def cli() -> None:
    """Tell HETDEX's faint Lyman-alpha emitters from noise.

    Exit status: 0 done; 1 refused or failed, with no survey data changed; 2 wrong usage; 3 done, but some
    input file was missing or unreadable, and its rows say so.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command, and exit with its status."""
    stops: list[int] = []

    def stop(number: int, frame: object) -> NoReturn:
        stops.append(number)
        raise SystemExit

    if "numpy" not in sys.modules:
        # These start threads as they are imported, and end the process if one is refused. We use none.
        os.environ.update(OPENBLAS_NUM_THREADS="1", NUMEXPR_NUM_THREADS="1")
        # The libraries make many lasting objects. Search them for garbage seldom, and not at all on exit.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with logging_to_console():
            cli.main(arguments, prog_name="hetdex-cnn")
    except BaseException as error:
        if stops:  # whatever a library has made of our exception on its way up
            say("stopped; the same command goes on from any finished shots or folds", always=True)
            sys.exit(128 + stops[0])
        if not isinstance(error, HetdexCnnError | OSError):
            raise
        say(f"error: {error}", always=True)
        sys.exit(1)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
