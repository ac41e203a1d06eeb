"""What every output says about how it was made."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from hetdex_cnn.errors import InputError
from hetdex_cnn.version import VERSION

#: The version of every stored format: annotated files, tables, cutouts, model folders and maps.
FORMAT_VERSION = 1
UNKNOWN = "unknown"
NO_MODEL = {"model": UNKNOWN, "model_sha256": UNKNOWN}
#: The HDF5 attribute that holds provenance as JSON: a file's at its root, our columns' on their table.
RECORD = "hetdex_cnn"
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
}
_LONGEST_OPTION = 160


def provenance(options: Mapping[str, Any], *, simulated: bool, **facts: Any) -> dict[str, Any]:
    """A flat record of strings and numbers, which FITS, ECSV, HDF5 and JSON all keep."""
    given = {name: _brief(value) for name, value in options.items() if value is not None}
    return {
        "format_version": FORMAT_VERSION,
        "package_version": VERSION,
        **facts,
        "options": json.dumps(given),
        "created": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "simulated": bool(simulated),
    }


def model_facts(record: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a record that names its model."""
    return {key: record.get(key, UNKNOWN) for key in NO_MODEL}


def _brief(value: Any) -> Any:
    if isinstance(value, bool | int | float):
        return value
    text = " ".join(str(value).split())
    return text if len(text) <= _LONGEST_OPTION else text[:_LONGEST_OPTION] + "..."


def require_known_format(record: Mapping[str, Any], origin: object) -> None:
    """Refuse what a later release stored in a format that this one does not know."""
    version = record.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f"{origin} has format version {version}, and hetdex_cnn {VERSION} reads up to "
            f"{FORMAT_VERSION}. Upgrade hetdex_cnn."
        )
