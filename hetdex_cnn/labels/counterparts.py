"""Which lines another survey's catalog confirms, by the rules of Mukae et al., section III.1."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

import numpy as np

from hetdex_cnn.core.aliases import Array, TableLike
from hetdex_cnn.core.arrays import drop_by_reason
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.survey.catalog import Catalog
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.tableio.cells import plain
from hetdex_cnn.tableio.read import UserTable, read_table
from hetdex_cnn.tableio.sky import RA_NAMES

RedshiftKind: TypeAlias = Literal["specz", "photoz"]

MATCH_RADIUS = 1.0  # arcsec
#: The largest difference in redshift, over 1 + z.
TOLERANCES: dict[RedshiftKind, float] = {"specz": 0.02, "photoz": 0.025}
#: The best first.
_REDSHIFT_NAMES: dict[RedshiftKind, tuple[str, ...]] = {
    "specz": ("specz", "zspec", "vi_z", "redshift", "z"),
    "photoz": ("photoz", "zphot", "lp_zbest", "ez_z_phot", "redshift", "z"),
}
#: The columns in which catalogs judge their redshifts, and which of their values are good. DESI-HETDEX's
#: are about the redshift from visual inspection, DESI's about its pipeline's, and COSMOS2020's about any.
_INSPECTION_FLAGS: dict[str, Callable[[Array], Array]] = {
    "vi_quality": lambda quality: quality >= 3,
    "dex_flag": lambda flag: flag == 1,
}
_PIPELINE_FLAGS: dict[str, Callable[[Array], Array]] = {"zwarn": lambda bits: bits == 0}
_PHOTOMETRY_FLAGS: dict[str, Callable[[Array], Array]] = {
    "flag_combined": lambda flag: flag == 0,
    "lp_type": lambda kind: (kind >= 0) & (kind != 1),  # 1 is a star
}


def open_counterparts(source: TableLike, columns: Mapping[str, str]) -> UserTable:
    """A table of positions. ``columns`` gives the user's names for ``ra``, ``z`` and so on."""
    return read_table(source, RA_NAMES, columns=columns)


def split_filter(source: TableLike) -> tuple[TableLike, tuple[float, float] | None]:
    """A narrow-band table, and the centre and FWHM that come with it as a tuple or as FILE:CENTER:FWHM."""
    if isinstance(source, tuple):
        if len(source) != 3:
            raise InputError("A narrow-band table with its filter is (table, center, fwhm).")
        return source[0], (float(source[1]), float(source[2]))
    if isinstance(source, str) and not os.path.exists(source):  # noqa: SIM102
        if parts := re.fullmatch(r"(.+):(\d+\.?\d*):(\d+\.?\d*)", source):
            return parts[1], (float(parts[2]), float(parts[3]))
    return source, None


def confirmed_by_redshift(catalog: Catalog, other: UserTable, kind: RedshiftKind) -> Array:
    """The mask of the lines that are Lyman-alpha at the redshift of a counterpart."""
    name = other.find(*_REDSHIFT_NAMES[kind]) or other.require("z", *_REDSHIFT_NAMES[kind])
    z = other.measured(name, dtype=np.float64)
    if np.count_nonzero(z > 12) > np.count_nonzero(z > 0) / 2:
        raise InputError(f"{other.origin}: {name} is no redshift. Name the right one, with `columns=z=NAME`.")
    z[~_vouched_for(other, name, len(z))] = np.nan
    return _confirmed(
        catalog, other, lambda wave, rows: np.abs(redshift(wave) - z[rows]) < TOLERANCES[kind] * (1 + z[rows])
    )


def _vouched_for(other: UserTable, name: str, n_rows: int) -> Array:
    """The rows whose redshift, in the column ``name``, passes each of the catalog's own flags."""
    flags = dict(_PHOTOMETRY_FLAGS)
    is_inspected = plain(name) == plain("vi_z")
    if is_inspected or not other.find("vi_z"):
        flags |= _INSPECTION_FLAGS
    if not is_inspected:
        flags |= _PIPELINE_FLAGS
    for flag in flags:
        other.refuse_renamed(flag)
    bad = {
        other.require(flag): ~is_good(other.measured(flag))
        for flag, is_good in flags.items()
        if other.find(flag)
    }
    good, counts = drop_by_reason(bad, np.ones(n_rows, bool))
    if counts:
        by_flag = ", ".join(f"{n:,} by {flag}" for flag, n in counts.items())
        tell(f"{other.origin} flags some redshifts as bad, and they confirm nothing: {by_flag}")
    return good


def confirmed_by_narrow_band(catalog: Catalog, other: UserTable, band: tuple[float, float] | None) -> Array:
    """The mask of the lines that lie within one FWHM of the centre of a counterpart's filter."""
    if band is not None:
        centre, width = (np.full(len(other), value) for value in band)
    elif other.find("center", "centre") and other.find("fwhm"):
        centre = other.measured("center", "centre", unit="Angstrom")
        width = other.measured("fwhm", unit="Angstrom")
    else:
        raise InputError(
            f"{other.origin} has no columns center and fwhm. Give its filter, in Å, as FILE:CENTER:FWHM."
        )
    if not np.all((centre > 3000) & (centre < 12_000) & (width > 0)):
        raise InputError(f"{other.origin}: every filter needs a centre and a FWHM in Å, such as 3863 and 55.")
    return _confirmed(catalog, other, lambda wave, rows: np.abs(wave - centre[rows]) <= width[rows])


def _confirmed(catalog: Catalog, other: UserTable, agrees: Callable[[Array, Array], Array]) -> Array:
    """The mask of the lines with a counterpart in `MATCH_RADIUS` for which ``agrees(wave, its row)``."""
    ra, dec, wave = (catalog.require(name) for name in ("ra", "dec", "wave"))
    if np.any(np.abs(dec) > 90):
        raise InputError(f"{catalog.table.origin}: dec is beyond 90; positions must be in degrees.")
    ours, theirs = _pairs_within((ra, dec), other.positions(), MATCH_RADIUS)
    confirmed = np.zeros(len(catalog), bool)
    confirmed[ours[agrees(wave[ours].astype(float), theirs)]] = True
    if not confirmed.any():
        warn(f"{other.origin} confirms no detection; {len(np.unique(ours))} lie near one")
    return confirmed


def _pairs_within(
    first: tuple[Array, Array], second: tuple[Array, Array], arcsec: float
) -> tuple[Array, Array]:
    """The rows of every pair of positions, one from each list of (ra, dec), that lie this close."""
    from scipy.spatial import cKDTree

    rows, trees = [], []
    for ra, dec in (first, second):
        rows.append(np.flatnonzero(np.isfinite(ra) & np.isfinite(dec)))
        lon, lat = np.radians(ra[rows[-1]]), np.radians(dec[rows[-1]])
        vectors = np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
        trees.append(cKDTree(vectors, balanced_tree=False))
    chord = 2 * np.sin(np.radians(arcsec / 3600) / 2)
    pairs = trees[0].sparse_distance_matrix(trees[1], chord, output_type="ndarray")
    return rows[0][pairs["i"]], rows[1][pairs["j"]]
