"""The one reader of a catalog, or of a table of positions: its columns by our names and in our units."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array, TableLike
from hetdex_cnn.core.arrays import first_few, match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.provenance import settings_of
from hetdex_cnn.core.status import SCORE, UPSTREAM_SCORE
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.survey.detections import DetectionFile, catalog_record, score_record
from hetdex_cnn.survey.paths import parse_shotid
from hetdex_cnn.tableio.cells import MISSING
from hetdex_cnn.tableio.read import UserTable, read_table, split_name
from hetdex_cnn.tableio.sky import RA_NAMES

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
    "shotid": Field("Identifier of the observation", kind="id", aliases=("shotid", "datevobs")),
    "multiframe": Field("Amplifier of the fibre of highest weight", kind="text"),
    "field": Field("Survey field", kind="text"),
    "ra": Field("Right ascension (ICRS)", "deg", np.float64, ("ra_det", "ra")),
    "dec": Field("Declination (ICRS)", "deg", np.float64, ("dec_det", "dec")),
    "wave": Field(
        "Line centre, in air",
        "Angstrom",
        aliases=("wave", "wavelength", "wave_obs", "wavelength_obs", "lambda", "lambda_obs"),
    ),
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


#: Columns that are read only when they are asked for. In upstream's scores exactly 1 means unscored, and a
#: true score may round to that in single precision.
_OTHER_FIELDS = {
    "seeing": Field("Seeing FWHM", aliases=("seeing", "fwhm_virus", "fwhm")),
    **dict.fromkeys(["p_cnn", UPSTREAM_SCORE], Field("The published score", kind=np.float64)),
}
#: Where a table only describes rows, it is refused if one of these cannot be read. Any other is left out.
_ESSENTIAL = ("shotid", "ra", "dec", "sn", "wave")


def _field(name: str) -> Field:
    return FIELDS.get(name) or _OTHER_FIELDS.get(name, Field(""))


def unknown_column(name: str, n: int) -> Array:
    """A column of numbers in its usual type, with no values: 0 for ``shotid``, and else NaN."""
    return np.zeros(n, np.int64) if name == "shotid" else np.full(n, np.nan, _field(name).kind)


def is_known(values: Array) -> Array:
    """The mask of the rows of an `unknown_column` that have been given a value."""
    return values > 0 if values.dtype.kind == "i" else ~np.isnan(values)


class Catalog:
    """A user's table of detections, or of positions.

    ``columns`` holds those that `read_catalog` was asked for. A missing number is NaN, and a missing id -999.
    """

    def __init__(self, table: UserTable, columns: dict[str, Array]) -> None:
        self.table, self.columns, self.name = table, columns, table.origin
        self.simulated, self.simulation = bool(table.meta.get("simulated")), settings_of(table.meta)
        #: Whether it lists places on the sky, which have no ``detectid``.
        self.is_positions = "detectid" not in columns
        #: A plain RA may be the source's, as in the public catalog.
        self.has_own_positions = table.find("ra_det") is not None
        self._read: dict[str, Array | None] = {}

    def __len__(self) -> int:
        return len(self.table if self.is_positions else self.detectid)

    @property
    def detectid(self) -> Array:
        return self.columns["detectid"]

    def read(self, name: str) -> Array | None:
        """A column in any of its spellings; None if the table has none."""
        if name not in self._read:
            self._read |= self._in_any_spelling(name)
        return self._read[name]

    def _in_any_spelling(self, name: str) -> dict[str, Any]:
        table, field = self.table, _field(name)
        if name in ("ra", "dec") and table.has_positions:
            return dict(zip(("ra", "dec"), table.positions(), strict=True))
        own_name = table.find(*field.aliases or (name,))
        if own_name is None:
            return {name: None}
        if name == "shotid":
            return {name: _read_shots(table, own_name)}
        if field.kind == "id":
            return {name: table.ids(name, required=False)}
        if field.kind == "text":
            return {name: table.text(name, lower=name.endswith("type"))}
        values = table.measured(*field.aliases or (name,), dtype=field.kind, unit=field.unit)
        if name == "wave" and np.any(values > 0) and np.nanmax(values) < 1000:
            raise InputError(
                f"{table.origin}: no wavelength is over {np.nanmax(values):g}. They must be in Å."
            )
        return {name: values}

    def rows_of(self, detectid: Array) -> Array:
        """The first row that holds each id, or -1."""
        return match(detectid, self.detectid)

    def meets(self, where: str, rows: Array) -> Array:
        """Which of some rows meet a condition."""
        return self.table.meets(where)[rows]

    def numbers(self, names: Iterable[str], rows: Array) -> dict[str, Array]:
        """Those of the columns that it has, in some rows, as they describe its detections."""
        if holds_scored_positions(self.table):
            return {}
        columns = {}
        for name in names:
            try:
                values = self.read(name)
            except InputError as error:
                if name in _ESSENTIAL:
                    raise
                warn(f"the catalog's {name} is not used. {error}")
                self._read[name] = values = None
            if values is not None:
                columns[name] = values[rows].clip(0) if name == "shotid" else values[rows]
        return columns

    def carried(self, names: Iterable[str], rows: Array, taken: Iterable[str]) -> dict[str, Array]:
        """Some of the table's own columns, with their types, nulls and units, to stand beside others.

        One whose name is ``taken`` gets the ending ``_input``. FITS ignores the case of names.
        """
        table, columns = self.table, {}
        taken = {name.lower() for name in taken}
        for name in names:
            values = table.raw(name)[rows]
            if values.dtype.kind in "OU":
                values = table.text(name)[rows]
            if name in table.units or name in table.descriptions or np.ma.is_masked(values):
                from astropy.table import Column, MaskedColumn

                kind = MaskedColumn if np.ma.is_masked(values) else Column
                values = kind(values, unit=table.units.get(name), description=table.descriptions.get(name))
            free = name.encode("ascii", "backslashreplace").decode()
            while free.lower() in taken:
                free += "_input"
            taken.add(free.lower())
            columns[free] = values
        return columns

    def get(self, name: str) -> Array:
        """A column of numbers; NaN throughout if there is none."""
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan, np.float32)

    def require(self, name: str) -> Array:
        """A column, or a refusal that says what the table has instead."""
        if name not in self.columns:
            self.table.require(name)
        return self.columns[name]

    def first_of_each_id(self, among: Array) -> Array:
        """The mask ``among``, without the rows that repeat an id."""
        rows = np.flatnonzero(among)
        first = np.zeros(len(self), bool)
        first[rows[np.unique(self.detectid[rows], return_index=True)[1]]] = True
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


def open_catalog(
    source: TableLike, soon: Collection[str] = (), keys: Sequence[str] = ("detectid",)
) -> UserTable:
    """Any table of detections: what `read_table` reads, and a detection file.

    A detection file gives ``sn`` as hetdex_api corrects it, and the provenance of our scores. Each of its
    columns costs a pass over the file, so ours and those needed ``soon`` are read together.
    """
    table = read_table(source, keys, prefer=("SourceCatalog", "Detections"))
    if table is not source and (made_by := score_record(catalog_record(table, source))):  # by `annotate`
        table.meta = {**table.meta, **made_by, "simulation": settings_of(table.meta) or settings_of(made_by)}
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


def read_catalog(source: TableLike, names: Iterable[str] = FIELDS, *, or_positions: bool = False) -> Catalog:
    """Those of the named `FIELDS` that a table or a detection file has.

    With ``or_positions``, a table that has positions and no ids is read as one of positions. A column that is
    absent only because a join renamed it is refused, so that no cut on it is skipped.
    """
    fields = {name: FIELDS[name] for name in names if name != "detectid"}
    soon = [alias for name, field in fields.items() for alias in (name, *field.aliases)]
    of_positions = (*RA_NAMES, *FIELDS["wave"].aliases) if or_positions else ()
    table = open_catalog(source, soon, ("detectid", *of_positions))
    table.refuse_renamed("detectid")
    is_positions = (
        or_positions
        and not table.find("detectid")
        and (table.has_positions or table.find(*FIELDS["wave"].aliases))
    )
    catalog = Catalog(table, {} if is_positions else {"detectid": table.ids()})
    columns = catalog.columns
    for name, field in fields.items():
        table.refuse_renamed(*field.aliases or (name,))
        if (values := catalog.read(name)) is not None:
            columns[name] = values
    if "z_hetdex" in fields and "z_hetdex" not in columns and "wave" in columns:
        columns["z_hetdex"] = redshift(columns["wave"])
    if "source_type" in columns and len(odd := columns["source_type"][~catalog.is_type(*SOURCE_TYPES)]):
        kinds = first_few([repr(kind.decode(errors="replace")) for kind in np.unique(odd)])
        warn(f"{table.origin}: {len(odd)} rows are not LAEs, as their source_type is {kinds}")
    return catalog


def _read_shots(table: UserTable, name: str) -> Array:
    """Each row's shot, written as 20190208035 or as 20190208v035."""
    if table.raw(name).dtype.kind not in "SUO" or not np.any(np.char.find(table.text(name), b"v") >= 0):
        return table.ids(name, required=False)
    given, which = np.unique(table.strings(name), return_inverse=True)
    try:
        return np.array([MISSING if shot in ("", "-999") else parse_shotid(shot) for shot in given.tolist()])[
            which
        ]
    except InputError as error:
        raise InputError(f"{table.origin}: in {name}, {error}") from error


def holds_scored_positions(table: UserTable) -> bool:
    """Whether `score` made it of positions.

    Its ids are those of lines nearby, and its numbers are not theirs.
    """
    return table.names[:1] == ["row"] and all(map(table.find, ("detectid", SCORE)))
