"""The paper's selection of LAE candidates, and which rows are line detections at all."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.survey.catalog import Catalog
from hetdex_cnn.survey.constants import SN_LIMIT

_F4 = np.float32


def is_line(catalog: Catalog) -> Array:
    """False for stars and other continuum sources, whose ids begin 309, 409 and so on."""
    ids = catalog.columns["detectid"]
    continuum = catalog.is_type("star") | np.isin(ids // 10**7, (219, 309, 409, 509))
    if "det_type" in catalog.columns:
        continuum |= catalog.columns["det_type"] == b"cont"
    return ~continuum


def select_candidates(catalog: Catalog) -> tuple[Array, list[dict[str, Any]]]:
    """The selected rows, and the count after each cut. A cut whose column is absent has ``applied`` False."""
    z = catalog.get("z_hetdex")
    cuts = [
        ("line detection", "detectid", is_line(catalog)),
        ("source_type is lae", "source_type", catalog.is_type("lae")),
        ("selected_det", "selected_det", catalog.get("selected_det") == 1),
        (f"sn >= {SN_LIMIT}", "sn", catalog.get("sn") >= _F4(SN_LIMIT)),
        ("chi2 < 2.5", "chi2", catalog.get("chi2") < _F4(2.5)),
        ("1.9 < z < 3.5", "z_hetdex", (z > _F4(1.9)) & (z < _F4(3.5))),
        ("flag_best", "flag_best", catalog.get("flag_best") == 1),
        ("not an AGN", "agn_flag", ~catalog.is_agn),
    ]
    keep = np.ones(len(catalog), bool)
    counts = [{"cut": "input rows", "applied": True, "rows": len(catalog)}]
    for name, column, passes in cuts:
        if column in catalog.columns:
            keep &= passes
        counts.append({"cut": name, "applied": column in catalog.columns, "rows": int(keep.sum())})
    keep = catalog.first_of_each_id(keep)
    return keep, [*counts, {"cut": "each detectid once", "applied": True, "rows": int(keep.sum())}]
