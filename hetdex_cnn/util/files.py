"""The checks that every input file gets."""

from __future__ import annotations

import os
import stat

from hetdex_cnn.aliases import PathLike
from hetdex_cnn.errors import InputError


def require_file(path: PathLike) -> None:
    """Refuse a path that is not a readable file with something in it."""
    try:
        facts = os.stat(path)
    except OSError as error:
        cause = (
            "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"
        )
        raise InputError(f"{path} {cause}.") from error
    if not stat.S_ISREG(facts.st_mode):
        raise InputError(f"{path} is {'a folder, ' * stat.S_ISDIR(facts.st_mode)}not a file.")
    if not os.access(path, os.R_OK):
        raise InputError(f"{path} cannot be read: permission denied.")
    if facts.st_size == 0:
        raise InputError(f"{path} is empty.")
