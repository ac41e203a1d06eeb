"""Catalog columns by our names, from a source catalog, the public catalog or a detection file."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array, TableLike
from hetdex_cnn.core.arrays import first_few, match, take
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.tableio.read import UserTable, read_table, split_name

log = logging.getLogger(__name__)

SOURCE_TYPES = ("lae", "oii", "agn", "lzg", "star")


class Field(NamedTuple):
    """A column that catalogs may have."""

    description: str
    unit: str | None = None
    #: "id", "text", or the type of a number.
    kind: Any = np.float32
    #: Its names in catalogs, the best first, if there is more than one.
    aliases: tuple[str, ...] = ()


_FLUX = "1e-17 erg / (s cm2)"
FIELDS = {
    "detectid": Field("Identifier of the detection", kind="id"),
    "source_id": Field("Identifier of its source", kind="id"),
    "shotid": Field("Identifier of the observation", kind="id"),
    "multiframe": Field("Amplifier of the fibre of highest weight", kind="text"),
    "field": Field("Survey field", kind="text"),
    "ra": Field("Right ascension (ICRS)", "deg", np.float64, ("ra_det", "ra")),
    "dec": Field("Declination (ICRS)", "deg", np.float64, ("dec_det", "dec")),
    "wave": Field("Line centre, in air", "Angstrom", aliases=("wave", "wavelength_obs")),
    "z_hetdex": Field("Redshift; from wave, as Lyman-alpha, if the input has none"),
    "sn": Field("Line signal-to-noise ratio, as hetdex_api corrects it"),
    "chi2": Field("Reduced chi-square of the line fit"),
    "chi2fib": Field("Chi-square of the fibre profile"),
    "flux": Field("Line flux", _FLUX),
    "flux_err": Field("Error of the line flux", _FLUX),
    "flux_noise_1sigma": Field("Line-flux noise", _FLUX),
    "flux_lya": Field("Dereddened Lyman-alpha flux of the source", _FLUX),
    "flux_lya_err": Field("Error of flux_lya", _FLUX),
    "flux_oii": Field("Dereddened [O II] flux of the source", _FLUX),
    "flux_oii_err": Field("Error of flux_oii", _FLUX),
    "lum_lya": Field("Lyman-alpha luminosity of the source", "erg / s", np.float64),
    "lum_lya_err": Field("Error of lum_lya", "erg / s", np.float64),
    "lum_oii": Field("[O II] luminosity of the source", "erg / s", np.float64),
    "lum_oii_err": Field("Error of lum_oii", "erg / s", np.float64),
    "linewidth": Field("Gaussian sigma of the line", "Angstrom", aliases=("linewidth", "sigma")),
    "continuum": Field("Fitted continuum level, in the input's unit"),
    "continuum_err": Field("Error of the continuum level"),
    "apcor": Field("Aperture correction"),
    "weight": Field("Weight of the top fibre"),
    "gmag": Field("SDSS g magnitude", "mag"),
    "plya_classification": Field("ELiXer's confidence that the line is Lyman-alpha"),
    "p_conf": Field("Random-forest confidence; exactly 1 usually means unscored"),
    "source_type": Field("Type of the source", kind="text"),
    "det_type": Field("line or cont", kind="text"),
    "selected_det": Field("Whether the detection represents its source"),
    "flag_best": Field("1 if no quality flag is raised"),
    "flag_seldet": Field("1 if the detection represents its source"),
    "flag_shot_cosmology": Field("1 if the shot is fit for cosmology"),
    "agn_flag": Field("-1 if the source is not an AGN"),
}


@dataclass
class Catalog:
    """``columns`` holds those of the asked `FIELDS` that ``table`` has, with NaN for a missing number."""

    table: UserTable
    columns: dict[str, Array]

    def __len__(self) -> int:
        return len(self.columns["detectid"])

    def get(self, name: str) -> Array:
        """A column of numbers; NaN throughout if there is none."""
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan, np.float32)

    def require(self, name: str) -> Array:
        """A column, or a refusal that says what the table has instead."""
        if name not in self.columns:
            self.table.require(name)
        return self.columns[name]

    def numbers_for(self, detectid: Array) -> dict[str, Array]:
        """The columns of numbers for these ids, with NaN for an id that is absent."""
        at = match(detectid, self.columns["detectid"])
        return {name: take(values, at) for name, values in self.columns.items() if values.dtype.kind == "f"}

    def first_of_each_id(self, among: Array) -> Array:
        """The mask ``among``, without the rows that repeat an id."""
        rows = np.flatnonzero(among)
        first = np.zeros(len(self), bool)
        first[rows[np.unique(self.columns["detectid"][rows], return_index=True)[1]]] = True
        return first

    @property
    def is_agn(self) -> Array:
        """The mask of the AGN, by ``agn_flag`` or ``source_type``."""
        return (self.get("agn_flag") >= 0) | self.is_type("agn")

    def is_type(self, *names: str) -> Array:
        """The mask of the rows whose ``source_type`` is one of ``names``; none, without that column."""
        return np.isin(
            self.columns.get("source_type", np.zeros(len(self), "S1")), [name.encode() for name in names]
        )


def open_catalog(source: TableLike, soon: Collection[str] = ()) -> UserTable:
    """Any table of detections: what `read_table` reads, and a detection file.

    A detection file gives ``sn`` as hetdex_api corrects it, and the provenance of our scores. Each of its
    columns costs a pass over the file, so ours and those needed ``soon`` are read together.
    """
    table = read_table(source, prefer=("SourceCatalog", "Detections"))
    if table is source or table.place != "/Detections" or "detectid" not in table.names:
        return table
    path = split_name(source)[0]
    with DetectionFile(path) as file:
        table.meta = {**file.score_provenance, **table.meta}
        together = [name for name in table.names if name in ("detectid", *soon, *file.record)]
    loaded: dict[str, Array] = {}

    def column(i: int) -> Array:
        name = table.names[i]
        if name not in loaded:
            with DetectionFile(path) as file:
                loaded.update(file.read(together if name in together else [name]))
        return loaded[name]

    table.column = column
    return table


def read_catalog(source: TableLike, names: Iterable[str] = FIELDS) -> Catalog:
    """Those of the named `FIELDS` that a table or a detection file has, in our units.

    A column that is absent only because a join renamed it is refused, so that no cut on it is skipped.
    """
    fields = {name: FIELDS[name] for name in ("detectid", *names)}
    table = open_catalog(
        source, [alias for name, field in fields.items() for alias in (name, *field.aliases)]
    )
    columns: dict[str, Array] = {}
    for name, field in fields.items():
        aliases = field.aliases or (name,)
        table.refuse_renamed(*aliases)
        if name == "detectid" or table.find(*aliases):
            columns[name] = _read_field(table, name, field)
    if "z_hetdex" in fields and "z_hetdex" not in columns and "wave" in columns:
        columns["z_hetdex"] = redshift(columns["wave"])
    catalog = Catalog(table, columns)
    if "source_type" in columns and len(odd := columns["source_type"][~catalog.is_type(*SOURCE_TYPES)]):
        kinds = first_few([repr(kind.decode(errors="replace")) for kind in np.unique(odd)])
        log.warning("%s: %s rows are not LAEs, as their source_type is %s", table.origin, len(odd), kinds)
    return catalog


def _read_field(table: UserTable, name: str, field: Field) -> Array:
    if field.kind == "id":
        return table.ids(name, required=name == "detectid")
    if field.kind == "text":
        return table.text(name, lower=name.endswith("type"))
    return table.measured(*field.aliases or (name,), dtype=field.kind, unit=field.unit)
