"""The plain arrays that are derived from a model's torch modules, and the cache that keeps them.

Importing torch takes longer than scoring a shot. So the arrays are stored in each model folder that we
write, and those of any other checkpoints go into the user's cache the first time that they are loaded.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.files import user_path
from hetdex_cnn.core.resume import fingerprint
from hetdex_cnn.model.architectures import Shape
from hetdex_cnn.model.inference import FastFolds, FoldWeights

#: Raise this when `FoldWeights` changes its meaning. Stored arrays are then derived anew.
_LAYOUT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Derived:
    """A model without torch. It is small, and can be pickled for a worker."""

    #: The SHA-256 of the weights, however they were saved.
    sha256: str
    arch: str
    shape: Shape
    folds: list[FoldWeights]

    @property
    def runnable(self) -> FastFolds:
        return _runnable(self)

    # A worker gets a copy with each task, and should make its matrices only once.
    def __eq__(self, other: object) -> bool:
        return getattr(other, "sha256", None) == self.sha256

    def __hash__(self) -> int:
        return hash(self.sha256)


@functools.lru_cache(maxsize=8)
def _runnable(derived: Derived) -> FastFolds:
    return FastFolds(derived.folds, derived.shape)


def cache_folder() -> Path:
    """``HETDEX_CNN_CACHE``, or else our place in the user's own cache folder."""
    import platformdirs

    return user_path(os.environ.get("HETDEX_CNN_CACHE") or platformdirs.user_cache_dir("hetdex_cnn"))


def key_of(checkpoints: Iterable[bytes], arch: str) -> str:
    """A digest of the checkpoints' bytes. Arrays that were derived from other bytes are never used."""
    contents = [np.frombuffer(content, np.uint8) for content in checkpoints]
    return fingerprint(_LAYOUT_VERSION, arch, contents)


def write_derived(path: Path, derived: Derived, key: str) -> None:
    """Store derived weights as an ``.npz`` file, marked with the ``key`` that they belong to."""
    shape = dataclasses.asdict(derived.shape)
    header = {"key": key, "sha256": derived.sha256, "arch": derived.arch, "shape": shape}
    stacks: Any = dict(zip(FoldWeights._fields, zip(*derived.folds, strict=True), strict=True))
    with open(path, "wb") as file:
        np.savez(file, header=json.dumps(header), **stacks)


def read_derived(path: Path, key: str, shape: Shape) -> Derived | None:
    """None if the file is absent, is damaged, or belongs to other weights."""
    try:
        with open(path, "rb") as file, np.load(file) as stored:
            header = json.loads(str(stored["header"]))
            if header["key"] != key or Shape(**header["shape"]) != shape:
                return None
            stacks = [stored[name] for name in FoldWeights._fields]
    except Exception:  # zipfile and numpy raise a dozen types on damage
        return None
    folds = [FoldWeights(*arrays) for arrays in zip(*stacks, strict=True)]
    return Derived(header["sha256"], header["arch"], shape, folds)


def cached_path(key: str) -> Path:
    return cache_folder() / "derived" / f"{key}.npz"


def add_to_cache(derived: Derived, key: str) -> None:
    """Thousands of tasks may do this at once, so each renames a file of its own into place.

    A cache that cannot be written costs only time.
    """
    path = cached_path(key)
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_derived(partial, derived, key)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
