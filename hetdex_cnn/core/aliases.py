"""The type names that every layer uses."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array: TypeAlias = NDArray[Any]
else:
    Array = Any  # so that `--help` does not wait for numpy


#: Arrays by name, with one entry for each row.
Columns: TypeAlias = dict[str, Array]
PathLike: TypeAlias = str | os.PathLike[str]
#: A table as users give it: a path, an astropy Table, a DataFrame, a structured array or a dict of columns.
TableLike: TypeAlias = Any
#: What holds or lists detections: a detection file, stored cutouts, a `TableLike`, ids, or hetdex_api's
#: ``Detections``. Plugins add further kinds, so it cannot be narrower.
Input: TypeAlias = Any
#: One id or several, or a `TableLike` of them.
Ids: TypeAlias = Any
#: One shot or several, each as ``20190208035`` or ``"20190208v035"``.
Shots: TypeAlias = int | str | Iterable[int | str]
#: Called with the work done so far and the total.
Progress: TypeAlias = Callable[[int, int], None]


def no_progress(done: int, total: int) -> None:
    """The default `Progress`, which shows nothing."""
