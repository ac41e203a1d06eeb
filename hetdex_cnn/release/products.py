"""The files of a release."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table

from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import DEE_MEAN, SCORE, STATUS, UPSTREAM_SCORE
from hetdex_cnn.release.selection import is_line
from hetdex_cnn.survey.catalog import FIELDS, Catalog, Field
from hetdex_cnn.tableio.write import write_table

PASSES, CHECKSUMS = "flag_pass", "SHA256SUMS"
JOINABLE = ("cnn_lae.txt", "cnn_oii.txt", "cnn_scores.txt")
CATALOG = "catalog.fits"
#: The columns that the selection has made constant.
_SPENT = ("source_type", "det_type", "selected_det", "flag_best", "agn_flag")
_OURS = {
    "p_cnn": Field("CNN score, not a probability; NaN if unscored"),
    STATUS: Field("Bits: 1-8 unscored, 16 edge, 32 unfamiliar, 64 narrow"),
    "cnn_prob": Field("Calibrated probability that the line is real"),
    "cnn_score_err": Field("Standard deviation of p_cnn under fresh noise"),
    DEE_MEAN: Field("Mean dee_prob of the 50 nearest voted spectra"),
    PASSES: Field("1 if the row passes the cuts on the scores, else 0"),
}


def set_column(table: Any, name: str, values: Array) -> None:
    """Add or replace a column, with its unit and description."""
    field = (FIELDS | _OURS).get(name, Field("Added by a plugin"))
    table[name] = values
    table[name].unit, table[name].description = field.unit, field.description


def catalog_table(catalog: Catalog, scores: dict[str, Array], rows: Array) -> Any:
    table = Table()
    for name, values in (catalog.columns | scores).items():
        if name not in _SPENT:
            set_column(table, "p_cnn" if name == SCORE else name, values[rows])
    return table


def write_catalog(folder: Path, table: Any) -> None:
    """``catalog.fits``. FITS has no standard keyword for a description; TOPCAT reads TCOMM."""
    table = table.copy(copy_data=False)
    table.meta |= {f"TCOMM{i}": column.description for i, column in enumerate(table.itercols(), start=1)}
    write_table(table, folder / CATALOG)


def joinable_rows(catalog: Catalog) -> dict[str, Array]:
    """The rows of each two-column table that the collaboration's script joins.

    That script gives 1.0 to an absent or negative score. So every line detection is listed, once, cut or
    not, and an unscored one as ``nan``. Continuum sources are left out, as the script expects.
    """
    lines = catalog.first_of_each_id(is_line(catalog))
    if "source_type" not in catalog.columns:
        return {JOINABLE[2]: lines}
    nearby = catalog.is_type("oii", "lzg")
    return {JOINABLE[0]: lines & ~nearby, JOINABLE[1]: lines & nearby}


def write_joinable(folder: Path, parts: dict[str, Array], ids: Array, score: Array) -> None:
    for name, mask in parts.items():
        rows = np.flatnonzero(mask)[np.argsort(ids[mask])]
        write_table(Table({"detectid": ids[rows], UPSTREAM_SCORE: score[rows]}), folder / name)


def write_readme(folder: Path, table: Any, summary: dict[str, Any]) -> None:
    from jinja2 import Environment, PackageLoader

    templates = Environment(
        loader=PackageLoader("hetdex_cnn.release"), trim_blocks=True, keep_trailing_newline=True
    )
    text = templates.get_template("README.txt").render(columns=table.itercols(), facts=table.meta, **summary)
    (folder / "README.txt").write_text(text, encoding="utf-8")


def write_checksums(folder: Path) -> None:
    """In the form that ``sha256sum -c`` reads."""
    lines = []
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.relative_to(folder)}\n")
    (folder / CHECKSUMS).write_text("".join(lines))
