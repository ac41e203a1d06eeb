"""New HDF5 files that carry their provenance, and whose failed writes are noticed."""

from __future__ import annotations

import ctypes
import errno
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.provenance import LONGEST_ATTRIBUTE, RECORD, SIMULATED_MARK
from hetdex_cnn.util.failed_writes import CUT_SHORT, guarded_file, hdf5_errno

if TYPE_CHECKING:
    import tables


@contextmanager
def new_hdf5(path: Path, record: Mapping[str, Any]) -> Iterator[tables.File]:
    """A new PyTables file with the provenance ``record``. Use it inside `new_file` or `new_folder`.

    PyTables ignores what HDF5 reports when it flushes or closes. So rows are not cached, which makes a
    failed write of rows fail at once; and a failed write of anything else fails again at the close,
    where we ask HDF5 ourselves. Either is raised as an `OSError`. Store tables or chunked arrays: HDF5
    buffers a plain array, and can lose it unnoticed.
    """
    import tables

    text = json.dumps(record)
    try:
        # With the default node cache, PyTables can keep a file with several indexes locked past close().
        with tables.open_file(path, "w", node_cache_slots=1024, chunk_cache_size=0) as h5:
            if len(text) <= LONGEST_ATTRIBUTE:
                h5.root._v_attrs[RECORD] = np.bytes_(text)
            if record["simulated"]:
                h5.root._v_attrs[SIMULATED_MARK] = np.int8(1)  # h5py cannot read a PyTables bool
            yield h5
        outcome = tables.HDF5ExtError(h5bt=True)  # picks up the errors of HDF5's last call, the close
        if outcome.h5backtrace:
            raise outcome
    except tables.HDF5ExtError as error:
        _avoid_crash_at_exit(tables.hdf5_version)
        number = hdf5_errno(error)
        raise OSError(number or errno.EIO, os.strerror(number) if number else CUT_SHORT) from None
    if len(text) > LONGEST_ATTRIBUTE:
        import h5py

        with guarded_file(path) as file, h5py.File(file, "r+") as reopened:
            reopened.attrs[RECORD] = text  # of variable length, which PyTables can read but not write


def _avoid_crash_at_exit(hdf5_version: str) -> None:
    """After a failed close, HDF5 before 1.14.6 closes the file again at exit, and crashes.

    The C library runs its newest exit handler first. So we add one that ends the process there, with its
    own status, once Python has finished its own cleaning up.
    """
    libc = ctypes.CDLL(None)
    is_affected = [int(part) for part in re.findall(r"\d+", hdf5_version)[:3]] < [1, 14, 6]
    if is_affected and hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
