"""The further columns that ``add`` names. The entry points of ``hetdex_cnn.columns`` derive from these."""

from __future__ import annotations

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hetdex_cnn.core import plugins
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import Note, tell
from hetdex_cnn.core.status import SCATTER, SCORE, STATUS
from hetdex_cnn.core.threads import allowed_cores
from hetdex_cnn.cutouts.batch import Cutouts

if TYPE_CHECKING:
    from hetdex_cnn.model.ensemble import Model


class Column(ABC):
    #: The float32 column that it writes. The name begins with ``cnn_``.
    name: str

    def check(self, model: Model, sn: Array, selected: bool, jobs: int | None) -> None:  # noqa: B027
        """Refuse, before the slow work, a model or rows that will not do.

        ``sn`` has one value a row, NaN where unknown; ``selected`` is whether the user chose the rows.
        """


class CutoutColumn(Column):
    """A column that depends on each row's own cutout alone."""

    #: Whether workers may compute it. There the model can only predict, and the cutouts have no ``sn``.
    runs_in_workers = False

    @abstractmethod
    def compute(self, model: Model, cutouts: Cutouts, jobs: int | None) -> Array:
        """One number for each of a batch of scored cutouts."""


class ColumnEstimate(NamedTuple):
    values: Array
    #: What is to be added to the column's provenance.
    record: dict[str, Any]
    notes: list[Note]


class CatalogColumn(Column):
    """A column that depends on the scores and the catalog's columns."""

    #: The catalog columns that `estimate` is given.
    measurements: tuple[str, ...] = ("sn",)

    @abstractmethod
    def compute(self, model: Model, score: Array, sn: Array) -> Array:
        """One number for each of the scored rows."""

    def estimate(
        self, model: Model, score: Array, columns: Mapping[str, Array], made_by: Mapping[str, Any]
    ) -> ColumnEstimate:
        """Override this to use more than S/N, or to record a fit. ``made_by`` is the scores' provenance."""
        return ColumnEstimate(self.compute(model, score, columns["sn"]), {}, [])


class Uncertainty(CutoutColumn):
    """``cnn_score_err``: how much a score moves under fresh noise."""

    name = SCATTER
    runs_in_workers = True
    #: More rows than this need a selection.
    MOST_UNSELECTED = 5000

    def check(self, model: Model, sn: Array, selected: bool, jobs: int | None) -> None:
        if len(sn) < 20:
            return
        start = time.perf_counter()
        self.compute(model, Cutouts.empty(np.zeros(1, np.int64), model.request), 1)
        minutes = (time.perf_counter() - start) * len(sn) / allowed_cores(jobs) / 60
        duration = f"{minutes / 60:,.0f} hours" if minutes > 120 else f"{minutes:.1f} minutes"
        cost = (
            f'`add="uncertainty"` scores each of {len(sn):,} rows 1,000 times, which takes about {duration}'
        )
        if len(sn) > self.MOST_UNSELECTED and not selected:
            raise InputError(f"{cost}. Choose the rows with `where=`, `detectid=` or `shotid=`.")
        tell(cost)

    def compute(self, model: Model, cutouts: Cutouts, jobs: int | None) -> Array:
        from hetdex_cnn.model.diagnostics import score_scatter

        return score_scatter(model, cutouts, jobs)


@dataclass
class ExtraColumns:
    """The columns that a call asked for, by their kind."""

    from_pixels: list[CutoutColumn] = field(default_factory=list)
    from_catalog: list[CatalogColumn] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [column.name for column in (*self.from_pixels, *self.from_catalog)]

    @property
    def measurements(self) -> list[str]:
        """The catalog's columns that they need."""
        return [name for column in self.from_catalog for name in column.measurements]

    def check(self, model: Model, sn: Array, selected: bool, jobs: int | None) -> None:
        """`Column.check`, for each."""
        for column in (*self.from_pixels, *self.from_catalog):
            column.check(model, sn, selected, jobs)


def load_columns(add: str | Iterable[str]) -> ExtraColumns:
    """The registered columns of those names."""
    extras = ExtraColumns()
    for name in dict.fromkeys([add] if isinstance(add, str) else add):
        column = _make(name)
        if isinstance(column, CutoutColumn):
            extras.from_pixels.append(column)
        else:
            extras.from_catalog.append(column)
    return extras


def _make(name: str) -> CutoutColumn | CatalogColumn:
    registered = plugins.registered(plugins.COLUMNS)
    if name not in registered:
        raise InputError(f'`add="{name}"` is not known. There are: {", ".join(registered)}.')
    try:
        column = plugins.load(plugins.COLUMNS, name)()
        if not isinstance(column, CutoutColumn | CatalogColumn):
            raise TypeError("it is neither a CutoutColumn nor a CatalogColumn")
        if not re.fullmatch(r"cnn_[a-z0-9_]{1,40}", column.name) or column.name in (SCORE, STATUS):
            raise ValueError(f"{column.name!r} is not a free name that begins with cnn_")
    except Exception as error:
        if plugins.is_built_in(registered[name]):
            raise
        raise InputError(
            f'`add="{name}"`: its plugin ({registered[name].value}) is broken: {error!r}'
        ) from error
    return column
