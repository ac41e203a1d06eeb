"""The files of a release."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.status import DEE_MEAN, PROBABILITY, SCATTER, SCORE, STATUS, UPSTREAM_SCORE
from hetdex_cnn.release.passing import P_CNN
from hetdex_cnn.survey.catalog import FIELDS, Catalog, Field
from hetdex_cnn.survey.selection import is_line
from hetdex_cnn.tableio.write import write_table

PASSES, CHANGE, PREVIOUS = "flag_pass", "pass_change", "p_cnn_previous"
CATALOG, SHOTS, CHECKSUMS = "catalog.fits", "shots.fits", "SHA256SUMS"
SUMMARY, SCORES, CHANGES = "release.json", "scores.fits", "changes.fits"
MODEL, PASS_TABLE = "model", "cnn_pass.txt"
JOINABLE = LAE_TABLE, OII_TABLE, UNTYPED_TABLE = "cnn_lae.txt", "cnn_oii.txt", "cnn_scores.txt"
#: In the two-column tables 0 means unscored, so no score is written below this.
LOWEST_SCORE = np.float32(1e-7)
#: The columns that the selection has made constant.
_SPENT = ("source_type", "det_type", "selected_det", "flag_seldet", "flag_best", "agn_flag")
_OURS = {
    P_CNN: Field("CNN score, not a probability; NaN if unscored"),
    STATUS: Field("Bits: 1-8 unscored, 16 edge, 32 unfamiliar, 64 narrow"),
    PROBABILITY: Field("Calibrated probability, as the input had it"),
    SCATTER: Field("Standard deviation of p_cnn under fresh noise"),
    DEE_MEAN: Field("Mean dee_prob of the 50 nearest voted spectra"),
    PASSES: Field("1 if the row passes the cuts on the scores, else 0"),
    PREVIOUS: Field("The earlier score; in a published catalog 1 usually means unscored"),
    CHANGE: Field("Against the earlier cut: 1 gained, -1 lost"),
}


def selected_columns(catalog: Catalog, scores: Mapping[str, Array], rows: Array) -> dict[str, Array]:
    """The catalog's columns and the scores, for the selected rows, by the release's names."""
    columns = {**catalog.columns, **scores}
    return {P_CNN if name == SCORE else name: columns[name][rows] for name in columns if name not in _SPENT}


def carried_names(catalog: Catalog, names: Sequence[str]) -> list[str]:
    """The table's own names of the columns to carry over, less those that a release has anyway."""
    held = [name for name in catalog.columns if name not in _SPENT]
    already_there = {catalog.table.find(*FIELDS[name].aliases or (name,)) for name in held}
    own = dict.fromkeys(catalog.table.require(name) for name in names)
    return [name for name in own if not (name in already_there and name.lower() in held)]


def catalog_table(
    columns: Mapping[str, Array], carried: Mapping[str, Array], meta: Mapping[str, Any]
) -> Table:
    """Our columns, with units and descriptions, then the ``carried`` ones."""
    table = Table({**columns, **carried}, meta=dict(meta), copy=False)
    for name in columns:
        field = (FIELDS | _OURS).get(name, Field("Added by a plugin"))
        table[name].unit, table[name].description = field.unit, field.description
    for name in carried:
        table[name].description = table[name].description or "From the input catalog"
    return table


def write_catalog(folder: Path, table: Table) -> None:
    """``catalog.fits``. FITS has no standard keyword for a description; TOPCAT reads TCOMM."""
    descriptions = {f"TCOMM{i}": column.description for i, column in enumerate(table.itercols(), start=1)}
    write_table(table, folder / CATALOG, table.meta | descriptions)


def joinable_tables(catalog: Catalog, score: Array) -> dict[str, dict[str, Array]]:
    """The two-column tables that the collaboration's script joins.

    That script gives 1.0 to an absent or negative score, and a NaN passes the public cut. So every line is
    listed once, selected or not, and an unscored one gets 0. Continuum sources and AGN are left out: the
    network is not meant for them, and a low score would take them out of the public catalog.
    """
    ids, lines = catalog.columns["detectid"], catalog.first_of_each_id(is_line(catalog) & ~catalog.is_agn)
    if "source_type" in catalog.columns:
        nearby = catalog.is_type("oii", "lzg")
        masks = {LAE_TABLE: lines & ~nearby, OII_TABLE: lines & nearby}
    else:
        masks = {UNTYPED_TABLE: lines}
    tables = {}
    for name, mask in masks.items():
        rows = np.flatnonzero(mask)[np.argsort(ids[mask])]
        unscored = np.isnan(score[rows])
        written = np.where(unscored, np.float32(0), np.maximum(score[rows], LOWEST_SCORE))
        tables[name] = {"detectid": ids[rows], UPSTREAM_SCORE: written}
        if unscored.any():
            warn(
                f"{unscored.sum():,} of the {len(rows):,} rows of {name} are unscored. They get 0, and "
                "will fail the collaboration's cut"
            )
    return tables


def pass_table(catalog: Catalog, selected: Array, columns: Mapping[str, Array]) -> dict[str, Array]:
    """The release's own cut for every line, to be joined in the same way. What has no value gets 0."""
    rows = np.r_[np.flatnonzero(selected), np.flatnonzero(is_line(catalog) & ~selected)]
    rows = rows[np.unique(catalog.detectid[rows], return_index=True)[1]]
    table = {"detectid": catalog.detectid[rows]}
    for name in (PROBABILITY, PASSES):
        if name in columns:
            whole = np.zeros(len(catalog), columns[name].dtype)
            whole[selected] = np.nan_to_num(columns[name])
            table[name] = whole[rows]
    return table


def score_table(catalog: Catalog, scores: Mapping[str, Array]) -> dict[str, Array]:
    """Every row's score and status, for a later release to reuse; with what tells that it is the same row."""
    described = {
        name: catalog.columns[name] for name in ("detectid", "shotid", "wave") if name in catalog.columns
    }
    return described | {name: scores[name] for name in (SCORE, STATUS)}


def write_readme(folder: Path, table: Table, summary: Mapping[str, Any]) -> None:
    """Write the release's README.txt, from its summary and the catalog's columns."""
    from jinja2 import Environment, PackageLoader

    templates = Environment(
        loader=PackageLoader("hetdex_cnn.release"), trim_blocks=True, keep_trailing_newline=True
    )
    text = templates.get_template("README.txt").render(columns=table.itercols(), **summary)
    (folder / "README.txt").write_text(text, encoding="utf-8")


def write_checksums(folder: Path) -> None:
    """In the form that ``sha256sum -c`` reads."""
    lines = []
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.relative_to(folder)}\n")
    (folder / CHECKSUMS).write_text("".join(lines))
