"""A catalog's scores: from score tables, or from its own columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import DEE_MEAN, SCORE, STATUS
from hetdex_cnn.errors import InputError
from hetdex_cnn.provenance import NO_MODEL
from hetdex_cnn.scores.tables import model_columns, read_scores, unit_interval
from hetdex_cnn.status import Status
from hetdex_cnn.survey.catalog import Catalog
from hetdex_cnn.survey.detections import require_some
from hetdex_cnn.util.arrays import match, take


@dataclass
class CatalogScores:
    """Columns row for row with the catalog, the model that made the scores, and what did not match."""

    columns: dict[str, Array]
    facts: dict[str, Any]
    notes: list[str]


def join_scores(catalog: Catalog, sources: Any) -> CatalogScores:
    table, ids = catalog.table, catalog.columns["detectid"]
    tables = [] if sources is None else read_scores(sources)
    own = {} if any(SCORE in scores.columns for scores in tables) else model_columns(table)
    out = CatalogScores(own, {**NO_MODEL, **(table.meta if own else {})}, [])
    if own and table.find("p_cnn") and not table.find("selected_det", "package_version", STATUS):
        candidates = own[SCORE][catalog.is_type("lae")]
        if np.isfinite(candidates).any() and np.nanmin(candidates) >= 0.5:
            out.notes.append(
                "this looks like the public source table, which is already cut at p_cnn 0.5: use the "
                "hetdex_sc2_detinfo table, which has the low scores too"
            )
    if table.find(DEE_MEAN):
        out.columns[DEE_MEAN] = unit_interval(table.numbers(DEE_MEAN))
    for scores in tables:
        scores.require_same_sky(bool(table.meta.get("simulated")), table.origin)
        at = match(ids, scores.detectid)
        require_some(at >= 0, scores.detectid, table.origin)
        if unknown := np.count_nonzero(match(scores.detectid, ids) < 0):
            out.notes.append(
                f"{unknown:,} ids of the {next(iter(scores.columns))} tables are not in the catalog"
            )
        for name, values in scores.columns.items():
            out.columns[name] = take(values, at, Status.UNSELECTED.value if name == STATUS else np.nan)
        if SCORE in scores.columns:
            out.facts = scores.facts
    if SCORE not in out.columns:
        raise InputError(
            f"{table.origin} has no scores. Run `hetdex-cnn score` on it, and pass the table as --scores."
        )
    return out
