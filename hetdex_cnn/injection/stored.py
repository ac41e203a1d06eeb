"""The file that `inject` writes: stored cutouts of all that was detected, and a table of every trial."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import is_path, require_file
from hetdex_cnn.core.provenance import RECORD, require_known_format
from hetdex_cnn.cutouts.batch import Cutouts
from hetdex_cnn.cutouts.writer import CutoutWriter
from hetdex_cnn.forced.closure import RATIOS, Closure
from hetdex_cnn.hdf5.files import is_hdf5
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.injection.lines import REQUEST, TRIAL, Trials

INJECTIONS, CLOSURE = "Injections", "Closure"
#: Trials are numbered from here. No release's ids begin with 9.
FIRST_ID = 9_000_000_001
_CLOSURE_ROW = np.dtype(
    [
        ("release", "S32"),
        ("wave_min", "<f4"),
        ("wave_max", "<f4"),
        ("rows", "<i4"),
        *((name, "<f4") for name in RATIOS),
    ]
)
_MEASURED = ("shotid", "sn", "ra", "dec", "wave", "linewidth", "flux", "continuum", "continuum_err", "chi2")


class InjectionWriter:
    """Fills a new PyTables file with at most ``most`` trials, and numbers them as they come."""

    def __init__(self, h5: Any, most: int, closures: Sequence[Closure]) -> None:
        self._cutouts = CutoutWriter(h5, most, REQUEST)
        self._table = h5.create_table("/", INJECTIONS, TRIAL, expectedrows=max(most, 1))
        self._detected = 0
        rows = [
            (
                closure["release"],
                *(
                    np.nan if part[name] is None else part[name]
                    for name in ("wave_min", "wave_max", "rows", *RATIOS)
                ),
            )
            for closure in closures
            for part in closure["by_wavelength"]
        ]
        h5.create_table("/", CLOSURE, obj=np.array(rows, _CLOSURE_ROW))

    def put(self, trials: Trials) -> None:
        rows = trials["trials"].copy()
        rows["detectid"] = FIRST_ID + self._table.nrows + np.arange(len(rows))
        self._table.append(rows)
        detected = rows[rows["detected"] == 1]
        if len(detected):
            pixels: dict[str, Any] = {
                name: trials[name] for name in ("images", "status", "wave", "fibers", "weights")
            }
            columns = {name: detected[name] for name in _MEASURED} | {"flux_noise_1sigma": detected["noise"]}
            self._cutouts.put(
                self._detected + np.arange(len(detected)),
                Cutouts(detected["detectid"], **pixels),
                columns,
                (trials["spectrum"], trials["spectrum_err"]),
            )
            self._detected += len(detected)

    def finish(self) -> None:
        self._table.flush()
        self._cutouts.finish(self._detected)


@dataclass(frozen=True)
class Injections:
    """The tables of a file of injections. Its cutouts are read like any others."""

    path: Path
    trials: Mapping[str, Array]  #: ``/Injections``. A stored file may have other kinds than lines.
    record: Mapping[str, Any]  #: the provenance

    @classmethod
    def read(cls, source: PathLike) -> Injections:
        if not is_path(source):
            raise InputError(
                f"Injections are given as the path of their file, not as {type(source).__name__}."
            )
        path = require_file(source)
        if not is_injections(path):
            raise InputError(f"{path} was not written by `inject`: it has no /{INJECTIONS} table.")
        with RangeFile(path) as file:
            record = json.loads(file.attribute("/", RECORD) or "{}")
            require_known_format(record, path, "cutouts")
            table = file.table(f"/{INJECTIONS}", TRIAL.names or ())
            return cls(path, table.read(np.arange(table.nrows), *TRIAL.names or ()), record)

    @property
    def simulated(self) -> bool:
        return bool(self.record.get("simulated"))

    @property
    def closures(self) -> list[Closure]:
        """The results of the closure tests that ran before the injection."""
        return json.loads(self.record.get("closure", "[]"))


def is_injections(source: Any) -> bool:
    """Whether ``source`` is a file that `inject` wrote, by its path or open in PyTables."""
    if hasattr(source, "get_node"):
        return f"/{INJECTIONS}" in source
    if not (is_path(source) and is_hdf5(source)):
        return False
    with RangeFile(source) as file:
        return INJECTIONS in file


def refuse_as_training(source: Any) -> None:
    """Raise `InputError` if ``source`` is a file of injections."""
    if is_injections(source):
        raise InputError(
            f"{getattr(source, 'filename', source)} holds injections, which are no training labels: a "
            "network would learn how planted lines differ from the sky's, and not how lines differ from "
            "noise. Use them for `completeness`."
        )
