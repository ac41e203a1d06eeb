"""Finished pieces of a long run, saved so that a kill loses only the pieces in hand."""

from __future__ import annotations

import contextlib
import hashlib
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import make_shared_folder
from hetdex_cnn.core.notes import warn
from hetdex_cnn.version import VERSION

Result = TypeVar("Result")


def fingerprint(*parts: Any) -> str:
    """A digest of arrays, by their bytes, and of anything else, by its ``repr``, in any nesting."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            data = part.tobytes()
        else:
            data = (fingerprint(*part) if isinstance(part, tuple | list) else repr(part)).encode()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def file_stamp(path: PathLike) -> tuple[int, ...]:
    """What tells a file, and this version of it, by whatever path it is reached. Empty if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_unchanged(path: PathLike, read: Callable[[], Result]) -> tuple[Result, tuple[int, ...]]:
    """What ``read`` makes of one version of a file, and that version's `file_stamp`.

    If the file changes meanwhile, as when it is copied in anew, it is read again.
    """
    after = file_stamp(path)
    for _ in range(3):
        before, result = after, read()
        if (after := file_stamp(path)) == before:
            return result, before
    raise InputError(f"{path} keeps changing while it is read. Run again once it is whole.")


class FinishedWork:
    """A folder beside ``output`` with one file a piece, named by a digest of all that went into it."""

    def __init__(self, output: Path) -> None:
        self.folder = output.with_name(output.name + ".hetdex-cnn-work")
        self._writable, self._asked = True, set[Path]()

    def _path(self, key: object) -> Path:
        return self.folder / f"{fingerprint(VERSION, key)[:32]}.npz"

    def exists(self) -> bool:
        """Whether an earlier run left any pieces."""
        return self.folder.is_dir()

    def get(self, key: object) -> dict[str, Array] | None:
        self._asked.add(self._path(key))
        try:
            with open(self._path(key), "rb") as file, np.load(file) as piece:
                return dict(piece)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None  # never finished, or torn by a kill: the archive's checksums tell

    def put(self, key: object, arrays: Mapping[str, Any]) -> None:
        if not self._writable:
            return
        self._asked.add(self._path(key))
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            make_shared_folder(self.folder)
            np.savez(self._path(key), **arrays)
        except OSError as error:
            self._writable = False
            warn(f"{self.folder}: {error.strerror}, so this run cannot be resumed if it is killed")

    def discard(self, *, everything: bool = True) -> None:
        """Remove all the pieces, or only those that this run asked for."""
        with contextlib.suppress(OSError):
            for piece in self.folder.glob("*.npz") if everything else self._asked:
                piece.unlink(missing_ok=True)
            self.folder.rmdir()
