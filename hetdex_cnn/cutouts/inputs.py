"""From anything that users pass as an input to the selected `Targets`."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hetdex_cnn.core import plugins
from hetdex_cnn.core.aliases import Input
from hetdex_cnn.core.errors import HetdexCnnError, InputError
from hetdex_cnn.core.files import is_path, user_path
from hetdex_cnn.cutouts.catalogs import CatalogSource
from hetdex_cnn.cutouts.selection import Selection, read_typed_id
from hetdex_cnn.cutouts.source import Source
from hetdex_cnn.cutouts.stored import StoredCutouts
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.survey.catalog import open_catalog

log = logging.getLogger(__name__)


def _ask(name: str, source: Input) -> Source | None:
    """What one registered function makes of an input. A plugin that is broken costs only a warning."""
    entry, opener = plugins.registered(plugins.SOURCES)[name], plugins.load(plugins.SOURCES, name)
    try:
        opened = opener(source) if opener else None
        if opened is not None and not isinstance(opened, Source):
            raise TypeError(f"it returned {type(opened).__name__}, not a Source")
    except Exception as error:
        if plugins.is_built_in(entry) or isinstance(error, HetdexCnnError):
            raise
        plugins.warn_broken(entry, error)
        return None
    return opened


def open_source(source: Input) -> Source:
    """What the registered sources make of an input; a catalog or list of ids if none knows it.

    Plugins are asked first. An input that both holds cutouts and lists detections counts as cutouts.
    """
    if isinstance(source, Source):
        return source
    source = read_typed_id(source)
    if is_path(source) and os.fspath(source).startswith("~"):
        source = str(user_path(source))
    listing = None
    for name, entry in plugins.registered(plugins.SOURCES).items():
        opened = _ask(name, source)
        if opened is not None and (opened.own_cutouts is not None or not plugins.is_built_in(entry)):
            return opened
        listing = listing or opened
    if is_path(source) and os.path.isdir(source):
        raise InputError(
            f"{source} is a folder with no stored cutouts in it. Name a detection file or a catalog."
        )
    return listing or CatalogSource(open_catalog(source))


def open_stored(cutouts: Input, stack: ExitStack) -> StoredCutouts:
    """The stored cutouts that a selection names, opened."""
    stored = open_source(cutouts).own_cutouts
    if stored is None:
        raise InputError(
            f"`cutouts=` {cutouts} holds no stored cutouts (/FiberImages, /Fiber2DCutouts or arrays)."
        )
    stored.open(stack)
    return stored


@contextmanager
def select(source: Input, selection: Selection) -> Iterator[Targets]:
    """The selected detections of an input. Their files are open until the block ends."""
    opened = open_source(source)
    with ExitStack() as stack:
        stored = None if selection.cutouts is None else open_stored(selection.cutouts, stack)
        targets = opened.select(selection, stored, stack)
        if len(targets) == 0:
            log.warning("no row is in the selection")
        yield targets
