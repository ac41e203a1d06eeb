"""The one rule for what ``overwrite`` may replace.

It replaces only files under the names that the command writes. It never removes a folder with its contents,
an input of the run, a file of the survey, or an HDF5 file that we did not write.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from hetdex_cnn.core.aliases import PathLike
from hetdex_cnn.core.errors import OutputError
from hetdex_cnn.core.files import WholeReader, is_path, user_path
from hetdex_cnn.core.outputs import PARTIAL_PREFIX, new_folder
from hetdex_cnn.core.provenance import RECORD, SIMULATED_MARK
from hetdex_cnn.hdf5.files import is_hdf5
from hetdex_cnn.hdf5.journal import find_superblock
from hetdex_cnn.tableio.read import split_name
from hetdex_cnn.tableio.write import format_of

#: Any of these nodes makes an HDF5 file one of the survey's.
_SURVEY_NODES = ("Detections", "Data", "Survey", "SourceCatalog", "DetectIndex")


def check_output(target: PathLike, overwrite: bool, *, inputs: Iterable[Any]) -> Path:
    """Refuse, before the slow work, a file that cannot or must not be written."""
    path = _writable(target, folder=False)
    if path.exists():
        _require_replaceable(path, list(_paths_among(inputs)), name=target)
        if not overwrite:
            raise _exists(target)
    return path


def check_table_output(path: PathLike, overwrite: bool, inputs: Iterable[Any]) -> Path:
    """`check_output`, for a file whose name must also give a table's format."""
    checked = check_output(path, overwrite, inputs=inputs)
    format_of(checked)
    return checked


class OutputFolder:
    """A folder that a command will write to. Making this refuses, before the slow work, one that it must not.

    ``files`` are patterns for what the command writes there. The first is written by every run, and by no
    other command. Where it exists, the others are an earlier run's too, and go even if this run has none to
    put in their place: they would pass for its own. Only the simulator ``replaces_surveys``, if simulated.
    """

    def __init__(
        self,
        target: PathLike,
        overwrite: bool,
        files: Sequence[str] = (),
        *,
        inputs: Iterable[Any],
        replaces_surveys: bool = False,
    ) -> None:
        self.path = _writable(target, folder=True)
        self._files, self._replaces_surveys = files, replaces_surveys
        self._inputs = list(_paths_among(inputs))
        if self.path.exists():
            _require_no_input(self.path, self._inputs, target)
            if not overwrite and self.holds_files:
                raise _exists(target)
            for old in self._earlier():
                self._guard(old)

    @property
    def holds_files(self) -> bool:
        """Whether there is anything in it, apart from what killed runs left."""
        return any(not entry.name.startswith(PARTIAL_PREFIX) for entry in self.path.glob("*"))

    def _earlier(self) -> Iterator[Path]:
        if self._files and (self.path / self._files[0]).exists():
            yield from (old for pattern in self._files for old in self.path.glob(pattern) if old.is_file())

    def _guard(self, old: Path) -> None:
        if old.exists():
            _require_replaceable(old, self._inputs, name=old, even_surveys=self._replaces_surveys)

    def writing(self) -> AbstractContextManager[Path]:
        """A folder to fill, whose files go into this one, all or none, when the block ends."""
        return new_folder(self.path, self._earlier(), self._guard)


def _exists(target: PathLike) -> OutputError:
    return OutputError(f"{target} exists. Name another output, or pass `overwrite=True`.")


def _writable(target: PathLike, folder: bool) -> Path:
    if not is_path(target):
        raise OutputError(f"The output must be a path, not {type(target).__name__}.")
    path = Path(os.path.realpath(user_path(target)))
    if path.exists() and not (path.is_dir() if folder else path.is_file()):
        raise OutputError(f"{target} exists and is not a {'folder' if folder else 'file'}.")
    parent = next(above for above in path.parents if above.exists())
    if not (parent.is_dir() and os.access(path if folder and path.exists() else parent, os.W_OK)):
        raise OutputError(f"{target} cannot be written: {parent} is not a folder that you may write to.")
    return path


def _paths_among(inputs: Iterable[Any]) -> Iterator[Path]:
    """The paths among a call's arguments: also in lists and a `Selection`, and of models and open files."""
    for source in inputs:
        if is_path(source):
            yield split_name(source)[0].absolute()
        elif isinstance(source, list | tuple):
            yield from _paths_among(source)
        elif hasattr(source, "networks"):
            yield from _paths_among([source.folder])
        elif dataclasses.is_dataclass(source):
            yield from _paths_among(vars(source).values())
        elif is_path(name := getattr(getattr(source, "hdfile", source), "filename", None)):
            yield Path(name).absolute()


def _require_no_input(path: Path, inputs: Iterable[Path], name: PathLike) -> None:
    if any(os.path.exists(source) and path.samefile(source) for source in inputs):
        raise OutputError(f"{name} is an input of this run. Name another output.")


def _require_replaceable(
    path: Path, inputs: Iterable[Path], *, name: PathLike, even_surveys: bool = False
) -> None:
    _require_no_input(path, inputs, name)
    if is_hdf5(path) and not _may_replace_hdf5(path, even_surveys):
        raise OutputError(
            f"{name} is a survey file, or an HDF5 file that hetdex_cnn did not write, and is never replaced. "
            "Name another output."
        )


def _may_replace_hdf5(path: Path, even_surveys: bool) -> bool:
    import h5py

    try:
        with WholeReader(path) as file:
            if find_superblock(file.fileno()) is None:  # HDF5 only by name, unless its start is lost
                return path.stat().st_size <= 1 << 20
            with h5py.File(file, "r") as h5:  # through our own file, it needs no lock
                if any(node in h5 for node in _SURVEY_NODES):
                    return even_surveys and SIMULATED_MARK in h5.attrs
                is_our_table = "Table" in h5 and "package_version" in h5["Table"].attrs
                return is_our_table or RECORD in h5.attrs or SIMULATED_MARK in h5.attrs
    except (OSError, KeyError, RuntimeError):
        return False
