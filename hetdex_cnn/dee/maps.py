"""Saved maps: plain arrays in an ``.npz`` archive, with no pickle."""

from __future__ import annotations

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, first_few, match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.outputs import new_file
from hetdex_cnn.core.provenance import require_known_format
from hetdex_cnn.dee.inputs import Lines
from hetdex_cnn.dee.statistic import Points, sn_bin

#: An S/N that has been through a text table may have lost this share, and still be the same.
_SAME_SN = 0.002


@dataclass
class SavedMap:
    """The sources that have a place in a map."""

    path: Path
    detectid: Array
    points: Points
    #: Provenance, with the kind of its spectra under ``spectra``.
    record: dict[str, Any]

    def require_unchanged(self, lines: Lines) -> None:
        """Refuse ``lines`` if any that the map holds now has another S/N or spectrum than it had then."""
        if self.record["spectra"] != lines.kind:
            raise InputError(
                f"{self.path} is a map of {self.record['spectra']}, which cannot be mixed with {lines.kind}."
            )
        if self.record["simulated"] != lines.simulated:
            raise InputError(f"Only one of {self.path} and the input is of simulated data. Name another map.")
        for what, changed in (
            ("S/N", self._other_sn(lines)),
            ("spectrum or wave", self._other_spectra(lines)),
        ):
            if len(changed):
                raise InputError(
                    f"{len(changed):,} sources have another {what} than when {self.path} was made: "
                    f"{first_few(changed)}. Name another map, to fit a new one."
                )

    def _other_sn(self, lines: Lines) -> Array:
        at = match(lines.detectid, self.detectid)
        rows = np.flatnonzero((at >= 0) & ~np.isnan(lines.sn))
        sn, former = lines.sn[rows], self.points.sn[at[rows]]
        changed = (sn_bin(sn) != sn_bin(former)) | (np.abs(sn - former) > _SAME_SN * former)
        return lines.detectid[rows[changed]]

    def _other_spectra(self, lines: Lines) -> Array:
        """A spectrum that cannot be had any more is NaN, and counts as unchanged."""
        ids = lines.detectid[lines.rows]
        at = match(ids, self.detectid)
        changed = at >= 0
        for part in blocks(len(ids), 100_000):
            changed[part] &= (np.abs(lines.spectra[part] - self.points.spectra[at[part]]) > 0).any(axis=1)
        return ids[changed]


def all_points(lines: Lines, saved: SavedMap | None) -> tuple[Array, Points]:
    """Each id once, with its point: the saved map's, whose votes count even if unselected, then the rest."""
    ids, sn = lines.detectid[lines.rows], lines.sn[lines.rows]
    if saved is None:
        return ids, Points.unmapped(lines.spectra, sn)
    new = match(ids, saved.detectid) < 0
    points = Points.unmapped(lines.spectra[new], sn[new])
    joined = {name: np.concatenate([old, vars(points)[name]]) for name, old in vars(saved.points).items()}
    return np.concatenate([saved.detectid, ids[new]]), Points(**joined)


def read_map(path: Path) -> SavedMap:
    """Open what `write_map` stored."""
    try:
        with open(path, "rb") as file, np.load(file) as stored:
            record = json.loads(str(stored["dee_map"]))
            require_known_format(record, path, "map")
            points = Points(*(stored[name] for name in ("spectra", "sn", "bin", "xy")))
            return SavedMap(path, stored["detectid"], points, record)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} exists, and is not a map that `dee` saved. Name another file.") from error


def write_map(path: Path, detectid: Array, points: Points, record: dict[str, Any]) -> None:
    """Store the points that have a place, with their provenance."""
    mapped = points.bin > 0
    arrays = {name: values[mapped] for name, values in {"detectid": detectid, **vars(points)}.items()}
    with new_file(path) as partial, open(partial, "wb") as file:
        np.savez(file, dee_map=json.dumps(record), **arrays)
