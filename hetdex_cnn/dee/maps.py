"""Saved maps: plain arrays in an ``.npz`` archive, with no pickle."""

from __future__ import annotations

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, PathLike
from hetdex_cnn.dee.statistic import Points
from hetdex_cnn.errors import InputError
from hetdex_cnn.provenance import require_known_format
from hetdex_cnn.util.outputs import new_file


@dataclass
class SavedMap:
    detectid: Array
    points: Points
    #: Provenance, with the table of spectra under ``spectra``.
    facts: dict[str, Any]


def read_map(path: PathLike) -> SavedMap:
    try:
        with open(path, "rb") as file, np.load(file) as stored:
            facts = json.loads(str(stored["dee_map"]))
            require_known_format(facts, path)
            return SavedMap(
                stored["detectid"], Points(*(stored[k] for k in ("spectra", "sn", "bin", "xy"))), facts
            )
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} exists, and is not a map that `dee` saved. Name another file.") from error


def write_map(path: Path, detectid: Array, points: Points, facts: dict[str, Any]) -> None:
    mapped = points.bin > 0
    arrays = {name: values[mapped] for name, values in {"detectid": detectid, **vars(points)}.items()}
    with new_file(path) as partial, open(partial, "wb") as file:
        np.savez(file, dee_map=json.dumps(facts), **arrays)
