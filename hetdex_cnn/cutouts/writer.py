"""Writing ``/FiberImages`` and ``/Spec1D`` as get_spec2D does, with ``/CutoutInfo`` beside them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import run_starts
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.status import Status, Summary, usable
from hetdex_cnn.cutouts.batch import TOP_FIBERS, Cutouts, Request
from hetdex_cnn.cutouts.spectra import TargetSpectra
from hetdex_cnn.cutouts.stored_hdf5 import CUTOUT_INFO, FIBER_IMAGES
from hetdex_cnn.cutouts.stream import Stream
from hetdex_cnn.survey.catalog import unknown_column

#: The catalog columns that are stored with the cutouts, where the input has them.
STORED_COLUMNS = (
    "ra",
    "dec",
    "wave",
    "linewidth",
    "flux",
    "flux_noise_1sigma",
    "continuum",
    "continuum_err",
    "chi2",
    "weight",
    "apcor",
)
_SPEC1D = np.dtype([("detectid", "<i8"), ("spec1D", "<f4", 1036), ("spec1D_err", "<f4", 1036)])


class CutoutWriter:
    """Fills a new PyTables file with ``n`` rows, which may come in any order. `finish` indexes them."""

    def __init__(self, h5: Any, n: int, request: Request) -> None:
        image = (request.height, request.width)
        columns: list[Any] = [("detectid", "<i8"), ("im_wave", "<f4", image[1:]), ("im_sum", "<f4", image)]
        if request.fiber_width:
            columns.append(("im_array", "<f4", (TOP_FIBERS, *image)))
        self._h5, self._n = h5, n
        self._tables = {FIBER_IMAGES: self._new_table(FIBER_IMAGES, np.dtype(columns))}
        self._info = {name: unknown_column(name, n) for name in ("shotid", "sn")}
        self._info["detectid"] = np.zeros(n, np.int64)
        self._info["status"] = np.full(n, Status.MISSING.value, np.int32)
        self._info["weights"] = np.zeros((n, TOP_FIBERS), np.float32)

    def _new_table(self, name: str, dtype: np.dtype) -> Any:
        table = self._h5.create_table("/", name, dtype, expectedrows=max(self._n, 1))
        table.truncate(self._n)
        return table

    def put(
        self,
        positions: Array,
        cutouts: Cutouts,
        columns: Mapping[str, Array],
        spectra: tuple[Array, Array] | None = None,
    ) -> None:
        """Store some rows: their cutouts, catalog ``columns``, and 1D fluxes and errors per Å."""
        images = {"im_sum": cutouts.images, "im_wave": cutouts.wave, "im_array": cutouts.fibers}
        _write_rows(self._tables[FIBER_IMAGES], positions, detectid=cutouts.detectid, **images)
        if spectra is not None:
            if "Spec1D" not in self._tables:
                self._tables["Spec1D"] = self._new_table("Spec1D", _SPEC1D)
            flux, error = np.nan_to_num(spectra)  # get_spec2D leaves zeros where it has no spectrum
            _write_rows(
                self._tables["Spec1D"], positions, detectid=cutouts.detectid, spec1D=flux, spec1D_err=error
            )
        own = {name: getattr(cutouts, name) for name in ("detectid", "status", "sn", "weights")}
        for name, values in {**own, **columns}.items():
            if values is not None:
                if name not in self._info:
                    self._info[name] = unknown_column(name, self._n)
                self._info[name][positions] = values

    def finish(self, n: int) -> Array:
        """Keep the first ``n`` rows, and return their status."""
        for table in self._tables.values():
            table.truncate(n)
            table.cols.detectid.create_csindex()
        always = ["detectid", "shotid", "status", "sn"]
        if not usable(self._info["status"][:n]).any():
            always.append("weights")  # or a folder with this file in it would count as having none
        filled = [name for name, values in self._info.items() if np.nan_to_num(values).any()]
        info = {name: self._info[name][:n] for name in dict.fromkeys(always + filled)}
        rows = np.zeros(n, [(name, values.dtype, values.shape[1:]) for name, values in info.items()])
        for name, values in info.items():
            rows[name] = values
        self._h5.create_table("/", CUTOUT_INFO, obj=rows)
        return info["status"]


def write_stream(h5: Any, stream: Stream, summary: Summary) -> None:
    """Store a stream's cutouts in a new PyTables file, with their targets' columns and spectra."""
    targets = stream.targets
    writer = CutoutWriter(h5, len(targets), stream.request)
    measured, spectra = targets.columns, TargetSpectra(targets)
    for positions, arrays in stream:
        columns = {name: values[positions] for name, values in measured.items()}
        writer.put(positions, Cutouts.of(arrays), columns, spectra.whole(positions) if spectra else None)
    summary.missing, summary.not_lines = list(stream.unreadable), int(np.count_nonzero(targets.not_lines))
    summary.tally(writer.finish(len(targets)))
    for name in spectra.uncorrected:
        warn(f"/Spec1D is left out, for want of hetdex_api's wdcor.txt: put it beside {name}")


def _write_rows(table: Any, positions: Array, **columns: Array | None) -> None:
    """Write rows at their positions, each run of neighbours in one call. A column of None stays zero."""
    order: Any = slice(None) if np.all(np.diff(positions) > 0) else np.argsort(positions)
    rows, ranked = np.zeros(len(positions), table.dtype), positions[order]
    for name, values in columns.items():
        if values is not None:
            rows[name] = values[order]
    edges = [*run_starts(ranked - np.arange(len(ranked))).tolist(), len(ranked)]
    for low, high in itertools.pairwise(edges):
        table.modify_rows(int(ranked[low]), int(ranked[low]) + high - low, rows=rows[low:high])
