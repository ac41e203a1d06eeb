"""The paper's selection of LAE candidates, and which rows are line detections at all."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.survey.catalog import Catalog
from hetdex_cnn.survey.constants import SN_LIMIT, in_redshift_range, is_continuum_id
from hetdex_cnn.tableio.where import Condition

#: The columns that `paper_cuts` reads.
CUT_COLUMNS = (
    *("source_type", "det_type", "selected_det", "flag_seldet"),
    *("sn", "chi2", "z_hetdex", "flag_best", "agn_flag"),
)
#: A condition on these alone selects by shot, place, score or measurement, which a probability allows for.
_NEUTRAL = {
    *("detectid", "shotid", "field", "date", "flag_shot_cosmology", "ra", "dec", "p_cnn", "cnn_score"),
    *("sn", "wave", "z_hetdex", "linewidth", "sigma", "chi2", "flux_noise_1sigma"),
}
_F4 = np.float32
_REDSHIFT_CUT = "z from 1.88 to 3.52"


class Cut(NamedTuple):
    name: str
    #: The mask of the rows that pass; None if the catalog has nothing to cut on.
    passes: Array | None
    #: Whether it can change how the classes score at given measurements. A calibration must follow it then.
    shapes_classes: bool = True

    @property
    def key(self) -> str:
        """What calibrations call it. Those that are stored know the redshifts as the paper rounds them."""
        return "1.9 < z < 3.5" if self.name == _REDSHIFT_CUT else self.name


def is_line(catalog: Catalog) -> Array:
    """False for stars and other continuum sources."""
    ids = catalog.columns["detectid"]
    continuum = catalog.is_type("star") | is_continuum_id(ids)
    if "det_type" in catalog.columns:
        continuum |= catalog.columns["det_type"] == b"cont"
    return ~continuum


def _has_values(catalog: Catalog, name: str) -> bool:
    values = catalog.columns.get(name)
    return values is not None and bool(
        np.any(values != b"" if values.dtype.kind == "S" else ~np.isnan(values))
    )


def paper_cuts(catalog: Catalog) -> list[Cut]:
    """The paper's cuts, in order. One whose column is absent, or wholly empty, is not made."""

    def given(columns: Iterable[str], passes: Array) -> Array | None:
        return passes if any(_has_values(catalog, name) for name in columns) else None

    z = catalog.get("z_hetdex")
    chosen = "selected_det" if _has_values(catalog, "selected_det") else "flag_seldet"
    # A redshift of the catalog's own also says which line it takes a row for; ours is only the wavelength.
    own_redshift = catalog.table.find("z_hetdex") is not None
    return [
        Cut("line detection", is_line(catalog), False),
        Cut("source_type is lae", given(["source_type"], catalog.is_type("lae"))),
        Cut("selected_det", given([chosen], catalog.get(chosen) == 1)),
        Cut(f"sn >= {SN_LIMIT}", given(["sn"], catalog.get("sn") >= _F4(SN_LIMIT)), False),
        Cut("chi2 < 2.5", given(["chi2"], catalog.get("chi2") < _F4(2.5)), False),
        Cut(_REDSHIFT_CUT, given(["z_hetdex"], in_redshift_range(z)), own_redshift),
        Cut("flag_best", given(["flag_best"], catalog.get("flag_best") == 1)),
        Cut("not an AGN", given(["agn_flag", "source_type"], ~catalog.is_agn)),
    ]


def cuts_passed(detectid: Array, catalogs: Iterable[Catalog]) -> dict[str, Array]:
    """For a calibration's rows, which pass each cut; from the first catalog that can make the cut.

    A row that the catalog lacks fails, since a release of that catalog would lack it too.
    """
    passed: dict[str, Array] = {}
    for catalog in catalogs:
        at = match(detectid, catalog.columns["detectid"])
        for cut in paper_cuts(catalog):
            if cut.passes is not None and cut.shapes_classes and np.mean(at >= 0) > 0.5:
                passed.setdefault(cut.key, cut.passes[at] & (at >= 0))
    return passed


def _users_cut(catalog: Catalog, where: str) -> Cut:
    passes = catalog.table.meets(where)
    names = {name.lower() for name in Condition(where, catalog.table.names).names}
    return Cut(where, passes, not names <= _NEUTRAL)


@dataclass
class Candidates:
    """The rows of a catalog that a release holds."""

    keep: Array
    #: For each cut: its name, whether it was ``applied``, and the ``rows`` left after it.
    counts: list[dict[str, Any]]
    #: The keys of the cuts that were made and shape the classes, each with the number of rows that it took.
    shaping: dict[str, int]


def select_candidates(catalog: Catalog, where: str | None = None) -> Candidates:
    """Make the paper's cuts, then the user's, then keep each id once."""
    if len(catalog) == 0:
        raise InputError(f"{catalog.table.origin} has no rows.")
    cuts = paper_cuts(catalog) + ([] if where is None else [_users_cut(catalog, where)])
    keep, left = np.ones(len(catalog), bool), len(catalog)
    counts, shaping = [{"cut": "input rows", "applied": True, "rows": left}], {}
    for cut in cuts:
        before = left
        if cut.passes is not None:
            keep &= cut.passes
            left = int(np.count_nonzero(keep))
            if left == 0:
                raise InputError(f"No row is left after the cut {cut.name!r}.")
            if cut.shapes_classes:
                shaping[cut.key] = before - left
        counts.append({"cut": cut.name, "applied": cut.passes is not None, "rows": left})
    keep = catalog.first_of_each_id(keep)
    counts.append({"cut": "each detectid once", "applied": True, "rows": int(keep.sum())})
    return Candidates(keep, counts, shaping)
