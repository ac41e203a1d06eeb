"""New HDF5 files that carry their provenance."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.errors import InputError, OutputError
from hetdex_cnn.hdf5.files import require_whole
from hetdex_cnn.provenance import RECORD, SIMULATED_MARK


@contextmanager
def new_hdf5(path: Path, facts: Mapping[str, Any]) -> Iterator[Any]:
    """A new PyTables file with its provenance. A write that fails is an error, even at the close."""
    import tables

    try:
        # With the default cache, PyTables can keep a file that has several indexes locked past close().
        with tables.open_file(path, "w", node_cache_slots=1024) as h5:
            h5.root._v_attrs[RECORD] = np.bytes_(json.dumps(facts))
            if facts["simulated"]:
                h5.root._v_attrs[SIMULATED_MARK] = np.int8(1)  # h5py cannot read a PyTables bool
            yield h5
        with open(path, "rb") as file:
            try:
                require_whole(file.fileno(), path)
            except InputError as error:
                raise tables.HDF5ExtError from error
    except tables.HDF5ExtError as error:
        raise OutputError(f"HDF5 could not write in {path.parent}. Is the disk or the quota full?") from error
