"""The version, and the type names that every layer uses."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array: TypeAlias = NDArray[Any]
else:
    Array = Any  # so that `--help` does not wait for numpy

VERSION = "0.1.0"

PathLike: TypeAlias = str | os.PathLike[str]
#: Called with the work done so far and the total.
Progress: TypeAlias = Callable[[int, int], None]


def no_progress(done: int, total: int) -> None:
    """The default `Progress`, which shows nothing."""
