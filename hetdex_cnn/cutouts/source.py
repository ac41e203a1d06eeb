"""What an input is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import TYPE_CHECKING

from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.targets import Targets

if TYPE_CHECKING:
    from hetdex_cnn.cutouts.stored import StoredCutouts


class Source(ABC):
    """An input, as an entry point of ``hetdex_cnn.sources`` returns it: rows to choose from."""

    @property
    def own_cutouts(self) -> StoredCutouts | None:
        """The cutouts that it holds. An input that only lists detections has none."""
        return None

    @abstractmethod
    def select(self, selection: Selection, stored: StoredCutouts | None, stack: ExitStack) -> Targets:
        """The chosen rows, with their pixels in ``stored`` or else in the shot files.

        Whatever must stay open until they are read goes on ``stack``.
        """
