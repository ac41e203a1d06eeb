"""Training labels by the rules of Mukae et al., section III.1."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array, PathLike
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.files import require_columns
from hetdex_cnn.labels.tables import BY_EYE
from hetdex_cnn.labels.votes import read_dee_prob
from hetdex_cnn.provenance import provenance
from hetdex_cnn.survey.catalog import Catalog, read_catalog
from hetdex_cnn.survey.constants import SN_LIMIT, redshift, regimes
from hetdex_cnn.tableio.read import UserTable, read_table
from hetdex_cnn.tableio.write import write_table
from hetdex_cnn.workflows.outputs import check_table_output

log = logging.getLogger(__name__)

MATCH_RADIUS = 1.0  # arcsec
SPECZ_TOLERANCE, PHOTOZ_TOLERANCE = 0.02, 0.025
KEEP_AT, THROW_BACK_AT = np.float32(0.7), np.float32(0.1)
_RA, _DEC = (
    ("ra", "raj2000", "alpha_j2000", "ra_corrected"),
    ("dec", "dej2000", "decj2000", "delta_j2000", "dec_corrected"),
)
_Z = {
    "specz": ("specz", "zspec", "redshift", "z"),
    "photoz": ("photoz", "zphot", "lp_zbest", "redshift", "z"),
}


def _each(given: Any) -> list:
    """None, one table or a list of tables, as a list. A list of ids is one table."""
    several = isinstance(given, list) and not any(isinstance(item, int | np.integer) for item in given[:1])
    return [] if given is None else given if several else [given]


def _sky(ra: Array, dec: Array, origin: str) -> tuple[Array, Any]:
    """The rows that have a position, and their coordinates."""
    from astropy.coordinates import SkyCoord

    rows = np.flatnonzero(np.isfinite(ra) & np.isfinite(dec))
    if np.any(np.abs(dec[rows]) > 90):
        raise InputError(f"{origin}: dec reaches {np.abs(dec[rows]).max():g}; positions must be in degrees.")
    return rows, SkyCoord(ra[rows], dec[rows], unit="deg")


class _Matches(NamedTuple):
    #: The detections that have a counterpart within the radius, and those with one that confirms the line.
    near: Array
    confirmed: Array


def _matches(catalog: Catalog, other: UserTable, agrees: Callable[[Array, Array], Array]) -> _Matches:
    """A counterpart confirms a line if ``agrees(wave, rows of other)``."""
    from astropy.coordinates import search_around_sky
    from astropy.units import arcsec

    require_columns(catalog.columns, ["ra", "dec", "wave"], catalog.table.origin)
    wave = catalog.columns["wave"]
    ours, here = _sky(catalog.get("ra"), catalog.get("dec"), catalog.table.origin)
    ra, dec = (other.measured(*names, dtype=np.float64, unit="deg") for names in (_RA, _DEC))
    theirs, there = _sky(ra, dec, other.origin)
    out = _Matches(np.zeros(len(catalog), bool), np.zeros(len(catalog), bool))
    if len(ours) and len(theirs):
        i, j = search_around_sky(here, there, MATCH_RADIUS * arcsec)[:2]
        out.near[ours[i]] = True
        out.confirmed[ours[i][agrees(wave[ours[i]].astype(float), theirs[j])]] = True
    if not out.confirmed.any():
        log.warning("%s confirms no detection; %s lie near one", other.origin, out.near.sum())
    return out


def _by_redshift(catalog: Catalog, source: Any, kind: str, tolerance: float) -> _Matches:
    other = read_table(source, _RA)
    z = other.numbers(*_Z[kind], dtype=np.float64)
    if np.count_nonzero(z > 12) > len(z) / 2:
        raise InputError(f"{other.origin}: {other.find(*_Z[kind])} is no redshift. Name that column {kind}.")
    return _matches(
        catalog, other, lambda wave, rows: np.abs(redshift(wave) - z[rows]) < tolerance * (1 + z[rows])
    )


def _by_narrow_band(catalog: Catalog, source: Any) -> _Matches:
    if (
        isinstance(source, str)
        and not os.path.exists(source)
        and (found := re.fullmatch(r"(.+):(\d+\.?\d*):(\d+\.?\d*)", source))
    ):
        source = (found[1], float(found[2]), float(found[3]))
    other = read_table(source[0] if isinstance(source, tuple) else source, _RA)
    if isinstance(source, tuple):
        centre, width = (np.full(len(other.numbers(*_RA)), value, float) for value in source[1:])
    elif other.find("center", "centre") and other.find("fwhm"):
        centre, width = (
            other.measured("center", "centre", unit="Angstrom"),
            other.measured("fwhm", unit="Angstrom"),
        )
    else:
        raise InputError(
            f"{other.origin} has no columns center and fwhm. Give its filter, in Å, as FILE:CENTER:FWHM."
        )
    if not np.all((centre > 3000) & (centre < 12_000) & (width > 0)):
        raise InputError(f"{other.origin}: every filter needs a centre and a FWHM in Å, such as 3863 and 55.")
    return _matches(catalog, other, lambda wave, rows: np.abs(wave - centre[rows]) <= width[rows])


def _candidates(catalog: Catalog, where: str | None) -> tuple[Array, dict[str, int]]:
    """The rows that can be labelled, and how many are left out by each rule in turn."""
    rules = {
        "outside --where": ~catalog.table.meets(where) if where else np.zeros(len(catalog), bool),
        "AGN": catalog.is_agn,
        "not an LAE candidate": ~catalog.is_type("lae") & ("source_type" in catalog.columns),
        f"no S/N of {SN_LIMIT} or more": ~(catalog.table.numbers("sn") >= np.float32(SN_LIMIT)),
    }
    keep, left_out = np.ones(len(catalog), bool), {}
    for reason, out in rules.items():
        left_out[reason] = int(np.count_nonzero(keep & out))
        keep &= ~out
    first = catalog.first_of_each_id(keep)
    left_out["repeated id"] = int(np.count_nonzero(keep & ~first))
    return first, {reason: n for reason, n in left_out.items() if n}


def make_labels(
    catalog: Any,
    output: PathLike | None = None,
    *,
    votes: Any = None,
    specz: Any = None,
    photoz: Any = None,
    narrowband: Any = None,
    repeats: Any = None,
    where: str | None = None,
    overwrite: bool = False,
) -> Any:
    """A Table of ``detectid``, ``label``, ``sn`` and ``reason`` for the rows that the rules decide.

    ``meta["counts"]`` holds the paper's Tables 2 and 3, as (all, low S/N) for each reason, and
    ``meta["left_out"]`` the other rows. Each ancillary argument is a table or a list of tables.

    Parameters
    ----------
    votes
        ``detectid`` and ``dee_prob``. The default is the catalog's own ``dee_prob``, if it has one.
    specz, photoz
        ``ra``, ``dec`` and ``z``.
    narrowband
        ``ra``, ``dec``, ``center`` and ``fwhm`` (Å); or ``(table, center, fwhm)``.
    repeats
        The ids of vetted repeat detections.
    """
    from astropy.table import Table

    given = {"narrowband": narrowband, "specz": specz, "photoz": photoz, "repeats": repeats, "votes": votes}
    inputs = [catalog, *(source for sources in given.values() for source in _each(sources))]
    target = None if output is None else check_table_output(output, overwrite, inputs)
    known = read_catalog(catalog, ["ra", "dec", "wave", "sn", "source_type", "agn_flag"])
    ids, (eligible, left_out) = known.columns["detectid"], _candidates(known, where)
    if votes is None and known.table.find("dee_prob"):
        votes = known.table
    elif len(inputs) == 1:
        raise InputError(
            "Labels need at least one of --votes, --specz, --photoz, --narrowband and --repeats."
        )
    dee_prob, unknown = (np.full(len(ids), np.nan), 0) if votes is None else read_dee_prob(votes, ids)
    if unknown:
        log.warning("%s voted ids are not in %s", f"{unknown:,}", known.table.origin)
    matches = {
        "narrowband": [_by_narrow_band(known, source) for source in _each(narrowband)],
        "specz": [_by_redshift(known, source, "specz", SPECZ_TOLERANCE) for source in _each(specz)],
        "photoz": [_by_redshift(known, source, "photoz", PHOTOZ_TOLERANCE) for source in _each(photoz)],
    }
    near = np.any(
        [np.zeros(len(ids), bool), *(one.near for some in matches.values() for one in some)], axis=0
    )
    evidence = {
        **{name: [one.confirmed for one in some] for name, some in matches.items()},
        "repeat": [np.isin(ids, read_table(source).ids()) for source in _each(repeats)],
        "keep": [dee_prob >= KEEP_AT],
        "throwback": [(dee_prob <= THROW_BACK_AT) & ~near],
    }
    reasons = {
        name: eligible & np.any([np.zeros(len(ids), bool), *masks], axis=0)
        for name, masks in evidence.items()
    }
    real = np.any([mask for name, mask in reasons.items() if name != "throwback"], axis=0)
    rows = np.flatnonzero(real | reasons["throwback"])
    if len(rows) == 0:
        raise InputError(f"No rule labels any of the {eligible.sum():,} candidates in {known.table.origin}.")
    why = ["+".join(name for name, mask in reasons.items() if mask[row]) for row in rows]
    columns = {
        "detectid": ids[rows],
        "label": real[rows].astype(np.int16),
        "sn": known.get("sn")[rows],
        "reason": why,
    }
    facts = provenance(
        {"catalog": catalog, **given, "where": where}, simulated=bool(known.table.meta.get("simulated"))
    )
    table = Table({**columns, BY_EYE: np.ones(len(rows), np.int16)}, meta=facts)
    if target:
        write_table(table, target)
    totals, low = (
        {**reasons, "likely real": real, "unlikely real": reasons["throwback"] & ~real},
        regimes(known.get("sn"))["low"],
    )
    table.meta["counts"] = {name: [int(mask.sum()), int((mask & low).sum())] for name, mask in totals.items()}
    table.meta["left_out"] = {**left_out, "undecided": int(eligible.sum()) - len(rows)}
    return table
