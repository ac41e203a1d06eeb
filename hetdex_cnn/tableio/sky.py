"""Positions on the sky, under the names and in the notations that archives use."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.tableio.cells import is_missing, is_text

if TYPE_CHECKING:
    from hetdex_cnn.tableio.table import UserTable

#: The best first. VizieR's own ``_RAJ2000`` is in degrees, where a table's ``RAJ2000`` may be in hours.
RA_NAMES = (
    *("ra", "ra_hetdex", "target_ra", "_RAJ2000", "RAJ2000", "ra_icrs"),
    *("alpha_j2000", "ra_corrected", "ra_deg", "right_ascension"),
)
DEC_NAMES = (
    *("dec", "dec_hetdex", "target_dec", "_DEJ2000", "DEJ2000", "decj2000", "de_icrs", "dec_icrs"),
    *("delta_j2000", "dec_corrected", "dec_deg", "de_deg", "declination", "de"),
)
_SEXAGESIMAL = re.compile(r"([-+\u2212]?)(\d{1,3})([hd°: ]) *(\d{1,2})[m'′: ] *(\d{1,2}(?:\.\d*)?)[s\"″]?")


def positions(table: UserTable) -> tuple[Array, Array]:
    """Right ascension and declination in degrees, as float64, with NaN where a row has none."""
    names = []
    for ours, aliases in (("ra", RA_NAMES), ("dec", DEC_NAMES)):
        skycoords = [name for name in table.names if name.endswith(f".{ours}")]
        name = table.find(*aliases) or (skycoords[0] if len(skycoords) == 1 else None)
        names.append(name or table.require(ours))
    ra, dec = _degrees(table, names[0], hours=True), _degrees(table, names[1], hours=False)
    if np.any(np.abs(dec) > 90):
        raise InputError(
            f"{table.origin}: {names[1]} reaches {np.nanmax(np.abs(dec)):g}; positions must be in degrees."
        )
    return ra, dec


def _degrees(table: UserTable, name: str, *, hours: bool) -> Array:
    """A column of angles. With ``hours``, ``10:00:28.6`` is a time, as a right ascension is written."""
    values = table.raw(name)
    given = np.flatnonzero(~is_missing(values))
    if not (is_text(values) and len(given) and _SEXAGESIMAL.fullmatch(table.strings(name)[given[0]])):
        return table.measured(name, dtype=np.float64, unit="deg")
    cells = table.strings(name)
    degrees = np.full(len(values), np.nan)
    for row in given:
        parts = _SEXAGESIMAL.fullmatch(cells[row])
        in_hours = hours and parts is not None and parts[3] not in "d°"
        if parts is None or int(parts[4]) > 59 or float(parts[5]) > 60 or (in_hours and int(parts[2]) > 23):
            raise InputError(
                f"{table.origin}: {name} is {str(cells[row])!r} in row {row + 1}, which is not a sexagesimal "
                "angle like the others. Give positions in degrees."
            )
        angle = int(parts[2]) + int(parts[4]) / 60 + float(parts[5]) / 3600
        degrees[row] = angle * (15 if in_hours else 1) * (1 if parts[1] in "+" else -1)
    return degrees
