"""Stored cutouts as arrays: in memory, in ``.npy`` and ``.npz`` stacks, and one to a file."""

from __future__ import annotations

import os
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import require_file
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.resume import file_stamp
from hetdex_cnn.core.status import Status
from hetdex_cnn.cutouts.batch import Cutouts
from hetdex_cnn.cutouts.stored import StoredCutouts
from hetdex_cnn.tableio.cells import as_ids

_ONE_TO_A_FILE = re.compile(r"(\d{1,18})\.(?:.*\.)?npy|imsum2D_(\d{1,18})\.txt")
#: The arrays that we read of an ``.npz``, and our names for them. Of two for one name, the later wins.
_NPZ_NAMES = {
    "image": "images",
    "id": "detectid",
    **{
        name: name
        for name in ("images", "detectid", "status", "sn", "wave", "fibers", "weights", "simulated")
    },
}
_DAMAGE = (OSError, ValueError, EOFError, zipfile.BadZipFile)


def as_images(images: Any, origin: str = "The images") -> Array:
    """An array of shape (..., height, width) from an array, masked array, torch tensor or list of them."""
    if hasattr(images, "detach"):
        images = images.detach().cpu().float().numpy()
    elif isinstance(images, list | tuple) and any(np.ndim(image) == 2 for image in images[:1]):
        pieces = [as_images(image, origin) for image in images]
        if len({piece.shape for piece in pieces}) > 1:
            raise InputError(
                f"{origin} differ in shape: {first_few(sorted({piece.shape for piece in pieces}))}."
            )
        images = np.ma.stack(pieces)
    try:
        array = np.asarray(images)
    except ValueError as error:
        raise InputError(f"{origin} are not one array: {error}") from error
    if array.ndim < 2 or array.dtype.kind not in "fiu" or 0 in array.shape[-2:]:
        raise InputError(
            f"{origin} must be numbers of shape (..., 9, width), not {array.dtype} {array.shape}."
        )
    mask = getattr(images, "mask", None)
    return np.ma.MaskedArray(array, mask) if isinstance(mask, np.ndarray) and mask.any() else array


class ArrayCutouts(StoredCutouts):
    """A stack of images. ``arrays`` may hold any other array of `Cutouts`; ids default to row numbers."""

    def __init__(
        self, name: str, arrays: dict[str, Any], simulated: bool = False, stamp: object = None
    ) -> None:
        images = as_images(arrays["images"], f"The images of {name}")
        self.name, self.shape, self.simulated, self._stamp = name, images.shape[-2:], simulated, stamp
        self._arrays = arrays = {**arrays, "images": images.reshape(-1, *self.shape)}
        n = len(arrays["images"])
        self.detectid = as_ids(np.atleast_1d(arrays.pop("detectid", np.arange(n))), f"{name}: detectid")
        for key, values in {"detectid": self.detectid, **arrays}.items():
            if np.shape(values)[:1] != (n,):
                raise InputError(f"{name} has {n} images, but its {key} has shape {np.shape(values)}.")
        # One wavelength to a row is the line's, and not those of the columns.
        self._measured = [name for name in ("sn", "wave") if np.ndim(arrays.get(name, 0)) == 1]
        self.holds = frozenset(arrays).intersection(["wave", "fibers", "weights"]).difference(self._measured)

    def facts(self, rows: Array) -> dict[str, Array]:
        return {name: self._arrays[name][rows] for name in self._measured}

    def stamp(self, rows: Array) -> object:
        return self._stamp

    def read(self, rows: Array, wanted: frozenset[str]) -> dict[str, Array]:
        adjacent = bool(np.all(np.diff(rows) == 1))
        pick: Any = slice(rows[0], rows[-1] + 1) if adjacent else rows
        return {k: v[pick] for k, v in self._arrays.items() if k in wanted or k in ("images", "status")}


class FileCutouts(StoredCutouts):
    """The collaboration's ``<detectid>.npy``, or get_spec2D's ``imsum2D_<detectid>.txt``."""

    def __init__(self, name: str, files: dict[int, str]) -> None:
        self.name, self.detectid = name, np.array(sorted(files), np.int64)
        self._paths = [files[detectid] for detectid in self.detectid.tolist()]
        self.holds = frozenset(["wave"] if all(path.endswith(".txt") for path in self._paths) else [])
        shapes = [one["images"].shape for one in map(_read_one, self._paths[:50]) if one]
        if not shapes:
            raise InputError(f"{self._paths[0]} is not a cutout: expected one image of numbers.")
        self.shape = max(shapes, key=shapes.count)

    def stamp(self, rows: Array) -> object:
        return [file_stamp(self._paths[row]) for row in rows.tolist()]

    def read(self, rows: Array, wanted: frozenset[str]) -> dict[str, Array]:
        arrays = {
            "images": np.zeros((len(rows), *self.shape), np.float32),
            "status": np.zeros(len(rows), np.int32),
        }
        arrays |= {name: np.zeros((len(rows), self.shape[1]), np.float32) for name in wanted}
        for i, row in enumerate(rows.tolist()):
            one = _read_one(self._paths[row])
            if one and one["images"].shape == self.shape:
                for name in ("images", *wanted):
                    arrays[name][i] = one[name]
            else:
                arrays["status"][i] = Status.NO_SHOT
        bad = [self._paths[row] for row in rows[arrays["status"] > 0]]
        if bad:
            warn(f"{len(bad)} files are not cutouts of shape {self.shape}: {first_few(bad, 3)}")
        return arrays


def _read_one(path: str) -> dict[str, Array] | None:
    """The ``images`` and perhaps ``wave`` of a one-cutout file; None if it is not one."""
    try:
        if path.endswith(".txt"):
            lines = np.loadtxt(path, ndmin=2)
            return {"wave": lines[0], "images": lines[1:]} if len(lines) > 1 else None
        image = np.squeeze(np.load(path))
    except _DAMAGE:
        return None
    return {"images": image} if image.ndim == 2 and image.dtype.kind in "fiu" else None


def _read_stack(path: Path) -> StoredCutouts | None:
    stamp = file_stamp(require_file(path))
    try:
        stored = np.load(path, mmap_mode="r")
        if isinstance(stored, np.ndarray):
            if stored.ndim == 1 and (stored.dtype.kind in "iu" or stored.dtype.names):
                return None
            return ArrayCutouts(str(path), {"images": stored}, stamp=stamp)
        with stored:
            names = list(stored)
            arrays = {ours: stored[name] for name, ours in _NPZ_NAMES.items() if name in names}
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is not a readable NumPy file: {error}") from error
    if "images" not in arrays:
        raise InputError(f"{path} has no array named images; it has {first_few(names, 10)}.")
    return ArrayCutouts(str(path), arrays, bool(arrays.pop("simulated", False)), stamp)


def _files_by_id(path: Path) -> dict[int, str]:
    """The one-cutout files in a tree, or the one that ``path`` is. Two that differ may not share an id."""
    folders = [(home, names) for home, _, names in os.walk(path)] or [(str(path.parent), [path.name])]
    files: dict[int, str] = {}
    for home, names in sorted(folders):
        for parts in filter(None, map(_ONE_TO_A_FILE.fullmatch, sorted(names))):
            detectid, file = int(parts[1] or parts[2]), os.path.join(home, parts[0])
            first = files.setdefault(detectid, file)
            if first != file and not _hold_the_same_image(first, file):
                raise InputError(
                    f"{first} and {file} are different cutouts with one id, {detectid}. Move one away."
                )
    return files


def _hold_the_same_image(*paths: str) -> bool:
    one, other = ((_read_one(path) or {}).get("images") for path in paths)
    if one is None or other is None or one.shape != other.shape:
        return False
    return np.allclose(one, other, rtol=1e-6, equal_nan=True)


def open_array_cutouts(source: Any) -> StoredCutouts | None:
    """A `Cutouts`, an array of images, a NumPy file, or a tree of one-cutout files."""
    if isinstance(source, Cutouts):
        batch = ArrayCutouts("the batch", source.arrays(), source.simulated)
        batch.simulation = source.simulation
        return batch
    if not isinstance(source, str | os.PathLike):
        is_stack = len(getattr(source, "shape", ())) >= 3
        return ArrayCutouts("the array", {"images": source}) if is_stack else None
    path = Path(source)
    files = _files_by_id(path)
    if path.is_dir():
        return FileCutouts(str(path), files) if files else None
    if files and _read_one(str(path)):
        return FileCutouts(str(path), files)
    return _read_stack(path) if path.suffix.lower() in (".npy", ".npz") else None
