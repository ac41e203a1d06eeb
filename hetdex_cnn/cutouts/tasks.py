"""The pieces into which a run is split, and what splits it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.cutouts.batch import Cutouts, Request

if TYPE_CHECKING:
    from hetdex_cnn.core.workers import Workers
    from hetdex_cnn.cutouts.targets import Targets


@dataclass
class Report:
    """What a task has to say besides its rows."""

    #: Everything that its pixels depended on; None if its result must not be saved for a later run.
    key: object = None
    #: The file that could not be read, and why.
    unreadable: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    #: Whether each of its reads had to wait, so that the next tasks had better overlap.
    storage_is_slow: bool = False


class Task(ABC):
    """One self-contained piece of a run, from ids to cutouts."""

    #: The places among the targets that it fills.
    positions: Array
    detectid: Array
    #: What to call it in a message.
    name: str
    #: Set where the task before it has found the storage to be slow.
    storage_is_slow = False

    @abstractmethod
    def cut(self) -> tuple[Cutouts, Report]:
        """Its cutouts. A file that cannot be read costs its rows, and is no error."""

    @abstractmethod
    def key(self) -> object:
        """The `Report.key` that `cut` would give now, without reading any pixels."""


class Pixels(ABC):
    """Where the pixels of some targets lie."""

    #: Whether its tasks can be pickled, and are worth a worker.
    suits_workers = False

    @abstractmethod
    def holds_rows(self, targets: Targets) -> Array:
        """The mask of the targets that it has an entry for."""

    @abstractmethod
    def check(self, targets: Targets, request: Request) -> None:
        """Refuse now what none of the targets could give."""

    @abstractmethod
    def tasks(self, targets: Targets, request: Request, workers: Workers) -> Iterator[Task]:
        """Tasks that cover, once, each target that it holds."""

    def absent_files(self, targets: Targets) -> list[str]:
        """Files that would hold some of the targets, and were not found."""
        return []

    def fit(self, request: Request) -> Request:
        """The nearest request that can be met."""
        return request
