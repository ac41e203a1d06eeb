"""What every output says about how it was made, and keeping simulated and real data apart."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Literal

from hetdex_cnn.core.errors import InputError
from hetdex_cnn.version import VERSION

Format = Literal["annotation", "table", "cutouts", "model", "map"]
#: The version in which each format is written, which is also the newest that can be read.
FORMAT_VERSIONS: dict[Format, int] = {"annotation": 1, "table": 1, "cutouts": 1, "model": 3, "map": 1}
UNKNOWN = "unknown"
NO_MODEL = {"model": UNKNOWN, "model_sha256": UNKNOWN}
#: The HDF5 attribute that holds provenance as JSON: a file's at its root, our columns' on their table.
RECORD = "hetdex_cnn"
#: The key, in provenance, of the fit behind ``cnn_prob``, as JSON.
PROBABILITY_FIT = "cnn_prob_fit"
#: The columns by which our own tables are known, each with the command that writes it.
WRITTEN_BY = {
    "repeat_sn": "remeasure",
    "label": "label",
    "dee_mean": "dee",
    "dee_prob": "votes",
    "cnn_score": "score",
}

#: HDF5 limits an attribute of fixed length to 64 kB. A longer record is stored with a variable length.
LONGEST_ATTRIBUTE = 60_000
#: Root attribute of the HDF5 files that hold simulated data.
SIMULATED_MARK = "hetdex_cnn_simulated"

#: FITS keywords have eight characters.
FITS_KEYWORDS = {
    "format_version": "HCNNFMT",
    "package_version": "HCNNVER",
    "model": "MODEL",
    "model_sha256": "MODELSHA",
    "options": "OPTIONS",
    "created": "CREATED",
    "simulated": "SIMULATE",
    "simulation": "SETTINGS",
    "cnn_prob_fit": "PROBFIT",
}
#: A list of more numbers than this is data, not an option, and is only described.
_MOST_NUMBERS = 100


def provenance(
    options: Mapping[str, Any], *, simulated: bool, stored_as: Format = "table", **fields: Any
) -> dict[str, Any]:
    """A flat record of strings and numbers, which FITS, ECSV, HDF5 and JSON all keep.

    The ``options`` that are not None become one JSON text, by `plain`. Those ``fields`` that
    are not None are added as they are.
    """
    given = {name: plain(value) for name, value in options.items() if value is not None}
    return {
        "format_version": FORMAT_VERSIONS[stored_as],
        "package_version": VERSION,
        **{name: value for name, value in fields.items() if value is not None},
        "options": json.dumps(given, allow_nan=False),
        "created": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "simulated": bool(simulated),
    }


def model_facts(record: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a record that names its model."""
    return {key: record.get(key, UNKNOWN) for key in NO_MODEL}


def plain(value: Any) -> Any:
    """An option as standard JSON can hold it.

    Text, paths and lists of them are kept whole. Data given in memory (a table, an array, a long list of
    ids) is described in a few words, and an open file by its path.
    """
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return _plain_list(value)
    if _is_table(value):
        return f"{type(value).__name__} of {len(value):,} rows, in memory"
    if hasattr(value, "dtype") and hasattr(value, "ndim"):
        return _plain_array(value)
    if dataclasses.is_dataclass(value) and not hasattr(value, "__len__"):
        return {name: plain(item) for name, item in vars(value).items() if item is not None}
    name = getattr(getattr(value, "hdfile", value), "filename", None) or getattr(value, "name", None)
    return plain(name) if isinstance(name, str | os.PathLike) else f"{type(value).__name__}, in memory"


def _is_table(value: Any) -> bool:
    """Whether it is an astropy Table, a DataFrame or a structured array."""
    has_columns = hasattr(value, "columns") or getattr(getattr(value, "dtype", None), "names", None)
    return bool(has_columns) and hasattr(value, "__len__")


def _plain_array(array: Any) -> Any:
    import numpy as np

    values = np.asarray(array)
    if values.ndim > 1:
        return f"array of shape {values.shape}, in memory"
    if values.ndim == 1:
        return _plain_list(values)
    # By way of its text, a float32 0.7 stays 0.7.
    return plain(float(str(values)) if values.dtype.kind == "f" else values.item())


def _plain_list(items: Collection[Any]) -> Any:
    if len(items) > _MOST_NUMBERS:
        first = next(iter(items))
        if str(first).isdigit() or not isinstance(first, str | os.PathLike):
            return f"{len(items):,} values, in memory; the first is {plain(first)}"
    return [plain(item) for item in items]


def require_known_format(record: Mapping[str, Any], origin: object, stored_as: Format = "table") -> None:
    """Refuse what a later release stored in a format that this one does not know."""
    newest = FORMAT_VERSIONS[stored_as]
    version = record.get("format_version", 1)
    if not isinstance(version, int) or version > newest:
        raise InputError(
            f"{origin} has format version {version}, and hetdex_cnn {VERSION} reads up to {newest}. "
            "Upgrade hetdex_cnn."
        )


def require_same_sky(offered: object, is_simulated: bool, place: object, place_is_simulated: bool) -> None:
    """Refuse to join what is ``offered`` to the rows of ``place``, if only the first is simulated.

    Simulated ids lie in the survey's own ranges, so they would join to real rows without a sign.
    """
    if is_simulated and not place_is_simulated:
        raise InputError(f"{offered} come from simulated data, and {place} is not marked as simulated.")


def settings_of(record: Mapping[str, Any]) -> str | None:
    """The settings of the simulation behind a provenance, as JSON; None if it does not say.

    The simulator's own files have them among their options. The seed and the size make no other population.
    """
    if record.get("simulation"):
        return record["simulation"]
    try:
        options = json.loads(record["options"])
    except (KeyError, TypeError, ValueError):
        return None
    if not isinstance(options, dict) or "noise_excess" not in options:
        return None
    sizes = ("seed", "shots", "cutouts", "ifus")
    return json.dumps({name: float(options[name]) for name in sorted(options) if name not in sizes})


def common_settings(settings: Iterable[str | None]) -> str | None:
    """Those that several files share; None if they differ."""
    distinct = set(settings)
    return distinct.pop() if len(distinct) == 1 else None


def fit_behind(record: Mapping[str, Any]) -> dict[str, Any]:
    """What a provenance says of its ``cnn_prob``. One from before format version 3 has no ``version``."""
    return json.loads(record.get(PROBABILITY_FIT) or "{}")
