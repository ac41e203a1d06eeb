"""Output files and folders, which appear whole or not at all."""

from __future__ import annotations

import glob
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hetdex_cnn.errors import HetdexCnnError, OutputError


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _partial(path: Path, home: Path) -> Iterator[Path]:
    """A hidden name in ``home`` to build under. It keeps the extension; a killed run's is cleared."""
    partial = home / f".partial-{uuid.uuid4().hex[:8]}-{path.name}"
    try:
        home.mkdir(parents=True, exist_ok=True)
        for stale in home.glob(f".partial-{'?' * 8}-{glob.escape(path.name)}"):
            _remove(stale)
        yield partial
    except HetdexCnnError:
        raise
    except OSError as error:
        raise OutputError(f"{path} could not be written: {error.strerror or error}.") from error
    finally:
        _remove(partial)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes ``path`` when the block ends well."""
    with _partial(path, path.parent) as partial:
        yield partial
        with open(partial, "rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def new_folder(path: Path, replaces: Iterable[str] = ()) -> Iterator[Path]:
    """A folder to fill, whose contents become those of ``path`` when the block ends well.

    Files of the user's that are in ``path`` stay. Earlier outputs, named by the patterns in
    ``replaces``, go.
    """
    existed = path.exists()
    with _partial(path, path if existed else path.parent) as partial:
        partial.mkdir()
        yield partial
        if not existed:
            partial.rename(path)
            return
        for old in [old for pattern in replaces for old in path.glob(pattern) if old != partial]:
            _remove(old)
        for entry in sorted(partial.rglob("*")):
            target = path / entry.relative_to(partial)
            if entry.is_dir():
                target.mkdir(exist_ok=True)
            else:
                entry.replace(target)
