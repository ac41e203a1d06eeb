"""Which rows of an input to take, and where their pixels are."""

from __future__ import annotations

import dataclasses
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Shots
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.survey.catalog import open_catalog
from hetdex_cnn.survey.paths import parse_shotid


def read_typed_id(source: Any) -> Any:
    """A detectid that was typed where a file's name goes, as a list of one id. All else stays as it is."""
    is_id = isinstance(source, str) and re.fullmatch(r"\d{10}|\d{14}", source)
    return [int(source)] if is_id and not os.path.exists(source) else source


@dataclass(frozen=True)
class Selection:
    """Which rows of an input to take, and where their pixels are. Every field is optional.

    Each field is also a keyword of the calls that select rows. They take a whole one as ``selection``.

    Attributes
    ----------
    detectid
        Ids, or a table or file of them. Results follow their order.
    shotid
        One shot or several, as ``20190208035`` or ``"20190208v035"``.
    where
        A condition in PyTables' syntax, such as ``"(sn >= 4.8) & (chi2 < 2.5)"``.
    root
        The survey's folder, in which ids are looked up.
    shots
        The folder of the shot files.
    cutouts
        Stored cutouts to use in place of the shot files.
    """

    detectid: Ids = None
    shotid: Shots | None = None
    where: str | None = None
    root: PathLike | None = None
    shots: PathLike | None = None
    cutouts: Input = None

    @classmethod
    def of(cls, selection: Selection | None, **keywords: Any) -> Selection:
        """A call's ``selection``, with those of its other keywords that were given laid over it."""
        if selection is not None and not isinstance(selection, cls):
            raise InputError(f"`selection=` takes a Selection, not {type(selection).__name__}.")
        given = {name: value for name, value in keywords.items() if value is not None}
        return dataclasses.replace(selection or cls(), **given)

    @property
    def chooses_rows(self) -> bool:
        """Whether it may leave some of an input's rows out."""
        return any(value is not None for value in (self.detectid, self.shotid, self.where))

    def ids(self) -> Array | None:
        """The ids in ``detectid``, or None if it is not given."""
        return None if self.detectid is None else open_catalog(read_typed_id(self.detectid)).ids()

    def shotids(self) -> Array | None:
        """The shots in ``shotid`` as numbers, or None if it is not given."""
        if self.shotid is None:
            return None
        shots: Any = [self.shotid] if np.isscalar(self.shotid) else self.shotid
        return np.array([parse_shotid(shot) for shot in shots], np.int64)
