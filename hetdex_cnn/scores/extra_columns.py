"""What ``--add NAME`` writes. The entry points of ``hetdex_cnn.columns`` are subclasses of these."""

from __future__ import annotations

import logging
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from hetdex_cnn import plugins
from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import SCATTER, SCORE, STATUS
from hetdex_cnn.cutouts.batch import Cutouts
from hetdex_cnn.errors import InputError
from hetdex_cnn.util.workers import allowed_cores

if TYPE_CHECKING:
    from hetdex_cnn.model.ensemble import Model

log = logging.getLogger(__name__)


class Column(ABC):
    #: The float32 column that it writes. The name begins with ``cnn_``.
    name: str

    def check(self, model: Model, sn: Array, selected: bool, jobs: int | None) -> None:  # noqa: B027
        """Refuse, before the slow work, a model or rows that will not do.

        ``sn`` has one value a row, NaN where unknown; ``selected`` is whether the user chose the rows.
        """


class CutoutColumn(Column):
    """A column that depends on each row's own cutout alone."""

    @abstractmethod
    def compute(self, model: Model, cutouts: Cutouts, jobs: int | None) -> Array:
        """One number for each of a batch of scored cutouts."""


class CatalogColumn(Column):
    """A column that depends on the scores of the whole catalog."""

    @abstractmethod
    def compute(self, model: Model, score: Array, sn: Array) -> Array:
        """One number for each of the scored rows."""


class Uncertainty(CutoutColumn):
    name = SCATTER
    #: More rows than this need a selection.
    MOST_UNSELECTED = 5000

    def check(self, model: Model, sn: Array, selected: bool, jobs: int | None) -> None:
        if len(sn) < 20:
            return
        probe = Cutouts.empty(np.zeros(1, np.int64), model.request)
        start = time.perf_counter()
        self.compute(model, probe, 1)
        minutes = (time.perf_counter() - start) * len(sn) / allowed_cores(jobs) / 60
        duration = f"{minutes / 60:,.0f} hours" if minutes > 120 else f"{minutes:.1f} minutes"
        cost = f"--add uncertainty scores each of {len(sn):,} rows 1,000 times, which takes about {duration}"
        if len(sn) > self.MOST_UNSELECTED and not selected:
            raise InputError(f"{cost}. Choose the rows with --where, --dets or --shotid.")
        log.info("%s", cost)

    def compute(self, model: Model, cutouts: Cutouts, jobs: int | None) -> Array:
        from hetdex_cnn.model.uncertainty import score_scatter

        return score_scatter(model, cutouts, jobs)


def from_pixels(columns: Iterable[Column]) -> list[str]:
    """The names of all the float columns that a run computes from cutouts."""
    return [SCORE, *(column.name for column in columns if isinstance(column, CutoutColumn))]


def load_columns(names: str | Iterable[str]) -> list[Column]:
    known, columns = plugins.registered(plugins.COLUMNS), list[Column]()
    for name in dict.fromkeys([names] if isinstance(names, str) else names):
        if name not in known:
            raise InputError(f"--add {name} is not known. There are: {', '.join(known)}.")
        try:
            column = plugins.load(plugins.COLUMNS, name)()
            if not isinstance(column, CutoutColumn | CatalogColumn):
                raise TypeError("it is neither a CutoutColumn nor a CatalogColumn")
            if not re.fullmatch(r"cnn_[a-z0-9_]{1,40}", column.name) or column.name in (SCORE, STATUS):
                raise ValueError(f"{column.name!r} is not a free name that begins with cnn_")
        except Exception as error:
            raise InputError(
                f"--add {name}: its plugin ({known[name].value}) is broken: {error!r}"
            ) from error
        columns.append(column)
    return columns
