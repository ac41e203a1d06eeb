"""Which outputs may be written, and what ``overwrite`` may replace."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hetdex_cnn.aliases import PathLike
from hetdex_cnn.errors import OutputError
from hetdex_cnn.hdf5.files import is_hdf5
from hetdex_cnn.tableio.names import split_name
from hetdex_cnn.tableio.write import format_of
from hetdex_cnn.util.files import WholeReader, is_path, user_path
from hetdex_cnn.util.outputs import PARTIAL_PREFIX


def check_output(
    target: PathLike, overwrite: bool, *, inputs: Iterable[Any] = (), folder: bool = False
) -> Path:
    """Refuse, before the slow work, an output that cannot or must not be written."""
    if not is_path(target):
        raise OutputError(f"The output must be a path, not {type(target).__name__}.")
    path = Path(os.path.realpath(user_path(target)))
    if path.exists():
        if path.is_dir() != folder or not (folder or path.is_file()):
            raise OutputError(f"{target} exists and is not a {'folder' if folder else 'file'}.")
        if any(os.path.exists(source) and path.samefile(source) for source in _paths_among(inputs)):
            raise OutputError(f"{target} is an input of this run. Name another output.")
        if not overwrite and not (folder and _is_empty(path)):
            raise OutputError(f"{target} exists. Name another output, or pass `overwrite=True`.")
        if not folder and _holds_survey_data(path):
            raise OutputError(f"{target} is, or may be, a survey file, which is never replaced.")
    parent = next(above for above in path.parents if above.exists())
    if not (parent.is_dir() and os.access(path if folder and path.exists() else parent, os.W_OK)):
        raise OutputError(f"{target} cannot be written: {parent} is not a folder that you may write to.")
    return path


def _paths_among(inputs: Iterable[Any]) -> Iterator[Path]:
    """The paths among a call's arguments, also inside lists and a `Selection`."""
    for source in inputs:
        if is_path(source):
            yield split_name(source)[0]
        elif isinstance(source, list | tuple):
            yield from _paths_among(source)
        elif dataclasses.is_dataclass(source):
            yield from _paths_among(vars(source).values())


def _is_empty(folder: Path) -> bool:
    """Whether it holds nothing, apart from what killed runs left."""
    return all(entry.name.startswith(PARTIAL_PREFIX) for entry in folder.iterdir())


def _holds_survey_data(path: Path) -> bool:
    """Whether it is a detection or shot file. One that cannot be read may be, unless it is tiny."""
    if not is_hdf5(path):
        return False
    import h5py

    try:
        with WholeReader(path) as file, h5py.File(file, "r") as h5:  # needs no lock
            return "Detections" in h5 or "Data" in h5
    except (OSError, KeyError, RuntimeError):
        return path.stat().st_size > 1 << 20


def check_table_output(path: PathLike, overwrite: bool, inputs: Iterable[Any] = ()) -> Path:
    """`check_output`, for a file whose name must also give a table's format."""
    checked = check_output(path, overwrite, inputs=inputs)
    format_of(checked)
    return checked
