"""Catalog columns by our names, from a source catalog, the public catalog or a detection file."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.hdf5.files import is_hdf5, open_hdf5
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.tableio.read import UserTable, read_table
from hetdex_cnn.util.arrays import first_few, match, take

log = logging.getLogger(__name__)

SOURCE_TYPES = ("lae", "oii", "agn", "lzg", "star")


class Field(NamedTuple):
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
    "linewidth": Field("Gaussian sigma of the line", "Angstrom", aliases=("linewidth", "sigma")),
    "continuum": Field("Fitted continuum level, in the input's unit"),
    "apcor": Field("Aperture correction"),
    "weight": Field("Weight of the top fibre"),
    "gmag": Field("SDSS g magnitude", "mag"),
    "plya_classification": Field("ELiXer's confidence that the line is Lyman-alpha"),
    "p_conf": Field("Random-forest confidence; exactly 1 usually means unscored"),
    "source_type": Field("Type of the source", kind="text"),
    "det_type": Field("line or cont", kind="text"),
    "selected_det": Field("Whether the detection represents its source"),
    "flag_best": Field("1 if no quality flag is raised"),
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

    def numbers_for(self, detectid: Array) -> dict[str, Array]:
        at = match(detectid, self.columns["detectid"])
        return {name: take(values, at) for name, values in self.columns.items() if values.dtype.kind == "f"}

    def first_of_each_id(self, among: Array) -> Array:
        """The mask ``among``, without the rows that repeat an id."""
        rows, out = np.flatnonzero(among), np.zeros(len(self), bool)
        out[rows[np.unique(self.columns["detectid"][rows], return_index=True)[1]]] = True
        return out

    @property
    def is_agn(self) -> Array:
        return (self.get("agn_flag") >= 0) | self.is_type("agn")

    def is_type(self, *names: str) -> Array:
        return np.isin(
            self.columns.get("source_type", np.zeros(len(self), "S1")), [name.encode() for name in names]
        )


def _as_table(source: Any, names: list[str]) -> UserTable:
    """The named columns of a detection file are read in one pass."""
    if is_hdf5(source):
        with open_hdf5(source) as h5:
            if "/Detections" in h5:
                file = DetectionFile(h5)
                stored = file.read([name for name in file.columns if name in names or name in file.record])
                rest = functools.cache(lambda: read_table(source))

                def column(i: int) -> Array:
                    return stored[file.columns[i]] if file.columns[i] in stored else rest().column(i)

                return UserTable(str(source), file.columns, column, file.facts)
    return read_table(source)


def read_catalog(source: Any, names: Iterable[str] = FIELDS) -> Catalog:
    fields = {name: FIELDS[name] for name in ("detectid", *names)}
    table = _as_table(source, [alias for name, field in fields.items() for alias in (name, *field.aliases)])
    columns: dict[str, Any] = {}
    for name, field in fields.items():
        if name == "detectid" or table.find(*field.aliases or [name]):
            if field.kind == "id":
                columns[name] = table.ids(name, required=name == "detectid")
            elif field.kind == "text":
                columns[name] = table.text(name, lower=name.endswith("type"))
            else:
                columns[name] = table.measured(*field.aliases or [name], dtype=field.kind, unit=field.unit)
    if "z_hetdex" in fields and "z_hetdex" not in columns and "wave" in columns:
        columns["z_hetdex"] = redshift(columns["wave"])
    catalog = Catalog(table, columns)
    if "source_type" in columns and len(odd := columns["source_type"][~catalog.is_type(*SOURCE_TYPES)]):
        kinds = first_few([repr(kind.decode(errors="replace")) for kind in np.unique(odd)])
        log.warning("%s: %s rows are not LAEs, as their source_type is %s", table.origin, len(odd), kinds)
    return catalog


def log_luminosity(wave: Array, flux: Array) -> Array:
    """log10 of the luminosity in erg/s, if the line is Lyman-alpha; ``flux`` is in 1e-17 erg/s/cm²."""
    from astropy.cosmology import Planck18

    grid = np.linspace(1.5, 4, 51)
    area = np.log10(4 * np.pi) + 2 * np.log10(Planck18.luminosity_distance(grid).to_value("cm"))
    with np.errstate(all="ignore"):
        return np.interp(redshift(wave), grid, area, np.nan, np.nan) + np.log10(flux) - 17


def fwhm_kms(wave: Array, linewidth: Array) -> Array:
    with np.errstate(all="ignore"):
        return 2.3548 * 299_792.458 * linewidth / wave
