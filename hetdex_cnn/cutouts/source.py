"""What an input is: rows to choose from, and a place where their pixels lie."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import Request, Task
from hetdex_cnn.cutouts.selection import Selection


class Pixels(ABC):
    """Where the pixels of some rows lie."""

    @abstractmethod
    def check(self, rows: Array, request: Request) -> None:
        """Refuse now what none of the rows could give."""

    @abstractmethod
    def tasks(self, rows: Array, request: Request) -> Iterator[Task]:
        """Tasks whose ``positions`` index ``rows`` and cover each of them once."""

    def fit(self, request: Request) -> Request:
        """The nearest request that can be met."""
        return request


@dataclass
class Targets:
    """The selected detections, in order."""

    detectid: Array
    #: NaN where unknown.
    sn: Array
    #: 0 where unknown.
    shotid: Array
    simulated: bool
    pixels: Pixels
    #: For each detection, its row in ``pixels``; -1 if it has none.
    rows: Array
    #: Detection files that some of the ids belong to, and that were not found.
    absent_files: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.detectid)

    def __getitem__(self, which: Any) -> Targets:
        names = ("detectid", "sn", "shotid", "rows")
        return dataclasses.replace(self, **{name: getattr(self, name)[which] for name in names})

    def check(self, request: Request) -> None:
        self.pixels.check(self.rows[self.rows >= 0], request)

    def tasks(self, request: Request) -> Iterator[Task]:
        """Tasks for the detections that have a row."""
        present = np.flatnonzero(self.rows >= 0)
        for task in self.pixels.tasks(self.rows[present], request):
            yield dataclasses.replace(task, positions=present[task.positions])


class Source(ABC):
    """An input, as an entry point of ``hetdex_cnn.sources`` returns it."""

    @abstractmethod
    def select(self, selection: Selection, stack: ExitStack) -> Targets:
        """The chosen rows. Whatever must stay open until they are read goes on ``stack``."""
