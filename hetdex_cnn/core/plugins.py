"""The three entry-point groups. Our own sources, models and columns are found the same way."""

from __future__ import annotations

import functools
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from hetdex_cnn.core.notes import warn

SOURCES, MODELS, COLUMNS = "hetdex_cnn.sources", "hetdex_cnn.models", "hetdex_cnn.columns"


def is_built_in(entry: EntryPoint) -> bool:
    return entry.value.startswith("hetdex_cnn.")


@functools.cache
def registered(group: str) -> dict[str, EntryPoint]:
    """The group's entries by name, plugins first. A plugin cannot take a built-in name."""
    entries = entry_points(group=group)
    built_in = {entry.name: entry for entry in entries if is_built_in(entry)}
    return {entry.name: entry for entry in entries if entry.name not in built_in} | built_in


@functools.cache
def load(group: str, name: str) -> Any:
    """The registered object; None, after one warning, if the plugin cannot be imported."""
    entry = registered(group)[name]
    try:
        return entry.load()
    except (Exception, SystemExit) as error:
        if is_built_in(entry):
            raise
        warn_broken(entry, error)
        return None


def warn_broken(entry: EntryPoint, error: BaseException) -> None:
    warn(f"plugin {entry.name!r} ({entry.value}) is broken and was skipped: {error!r}")
