"""Writing a table in the format that its name asks for."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

from hetdex_cnn.aliases import PathLike
from hetdex_cnn.errors import OutputError
from hetdex_cnn.provenance import FITS_KEYWORDS
from hetdex_cnn.util.outputs import new_file

_WRITERS: dict[str, dict[str, Any]] = {
    **{suffix: {"format": "fits"} for suffix in (".fits", ".fit", ".fits.gz")},
    **{suffix: {"format": "hdf5", "path": "Table"} for suffix in (".h5", ".hdf5")},
    **{suffix: {"sep": " "} for suffix in (".txt", ".dat", ".tab")},
    ".ecsv": {"format": "ascii.ecsv"},
    ".csv": {"sep": ","},
    ".tsv": {"sep": "\t"},
}


def format_of(path: PathLike) -> dict[str, Any]:
    for suffix, options in _WRITERS.items():
        if os.fspath(path).lower().endswith(suffix):
            return options
    raise OutputError(f"{path}: a table's name must end in one of {', '.join(_WRITERS)}.")


def tables_in(folder: Path) -> list[Path]:
    """A folder's tables, without its hidden files and job logs."""
    return sorted(p for p in folder.glob("[!.]*") if p.is_file() and p.name.lower().endswith(tuple(_WRITERS)))


def write_table(table: Any, path: Path) -> None:
    """Write an astropy Table in the format of its extension, whole or not at all."""
    options, table = format_of(path), table.copy(copy_data=False)
    if options.get("format") == "fits":
        table.meta = {
            FITS_KEYWORDS.get(key, key): value.encode("unicode_escape").decode()
            if isinstance(value, str) and not (value.isascii() and value.isprintable())
            else value
            for key, value in table.meta.items()
        }
    with new_file(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "table contains column.s. with defined")  # units, in HDF5
        if "sep" in options:  # astropy would widen a float32 0.7 to 0.699999988, which fails a cut at 0.7
            table.convert_bytestring_to_unicode()
            table.to_pandas().to_csv(partial, index=False, na_rep="nan", **options)
        else:
            table.write(partial, **options)
