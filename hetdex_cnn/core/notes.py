"""The one way to say something to the user without stopping: `warn`, or `tell`.

Each message is logged at once, under the logger ``hetdex_cnn``. A call that returns its notes collects them
too.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hetdex_cnn.core.errors import printable

_log = logging.getLogger("hetdex_cnn")
_collections: ContextVar[tuple[list[Note], ...]] = ContextVar("collections", default=())


class Note(str):
    """A remark on a run. It is its own text, and has a level.

    Attributes
    ----------
    level : int
        ``logging.INFO``, or ``logging.WARNING`` for what the user should act on.
    """

    level: int

    def __new__(cls, text: str, level: int = logging.INFO) -> Note:
        note = super().__new__(cls, printable(text))
        note.level = level
        return note

    @classmethod
    def warning(cls, text: str) -> Note:
        """A note of the level ``logging.WARNING``."""
        return cls(text, logging.WARNING)


def tell(text: str) -> None:
    """Say what is worth knowing. A `Note` keeps its own level."""
    note = text if isinstance(text, Note) else Note(text)
    for notes in _collections.get():
        notes.append(note)
    _log.log(note.level, "%s", note)


def warn(text: str) -> None:
    """Say what the user should act on."""
    tell(Note.warning(text))


@contextmanager
def collecting() -> Iterator[list[Note]]:
    """A list that receives all that this thread says until the block ends."""
    notes: list[Note] = []
    token = _collections.set((*_collections.get(), notes))
    try:
        yield notes
    finally:
        _collections.reset(token)
