"""From anything that users pass as an input to the selected `Targets`."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from hetdex_cnn import plugins
from hetdex_cnn.cutouts.catalogs import CatalogSource
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.source import Source, Targets
from hetdex_cnn.cutouts.stored import StoredCutouts
from hetdex_cnn.errors import HetdexCnnError, InputError
from hetdex_cnn.tableio.read import read_table

log = logging.getLogger(__name__)


def open_source(source: Any) -> Source:
    """What the registered sources make of an input; a catalog or list of ids if none knows it.

    Plugins are asked first. An input that both holds cutouts and lists detections counts as cutouts.
    """
    if isinstance(source, Source):
        return source
    listing = None
    for name, entry in plugins.registered(plugins.SOURCES).items():
        opener, built_in = plugins.load(plugins.SOURCES, name), plugins.is_built_in(entry)
        try:
            found = opener(source) if opener else None
            if found is not None and not isinstance(found, Source):
                raise TypeError(f"it returned {type(found).__name__}, not a Source")
        except Exception as error:
            if built_in or isinstance(error, HetdexCnnError):
                raise
            plugins.warn_broken(entry, error)
            continue
        if isinstance(found, StoredCutouts) or (found is not None and not built_in):
            return found
        listing = listing or found
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        raise InputError(
            f"{source} is a folder with no stored cutouts in it. Name a detection file or a catalog."
        )
    return listing or CatalogSource(read_table(source))


def open_stored(source: Any) -> StoredCutouts:
    found = open_source(source)
    if not isinstance(found, StoredCutouts):
        raise InputError(
            f"--cutouts {source} holds no stored cutouts (/FiberImages, /Fiber2DCutouts or arrays)."
        )
    return found


@contextmanager
def select(source: Any, selection: Selection) -> Iterator[Targets]:
    """The selected detections of an input, with their files open."""
    opened = open_source(source)
    if selection.cutouts is not None:
        if isinstance(opened, StoredCutouts):
            raise InputError(f"{opened.name} holds cutouts itself, so --cutouts has no use with it.")
        selection = dataclasses.replace(selection, cutouts=open_stored(selection.cutouts))
    with ExitStack() as stack:
        candidates = opened.select(selection, stack)
        if len(candidates) == 0:
            log.warning("no row is in the selection")
        yield candidates
