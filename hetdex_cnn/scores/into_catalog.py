"""A catalog's scores: from score tables, or from its own columns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import DEE_MEAN, SCORE, STATUS, UPSTREAM_SCORE
from hetdex_cnn.errors import InputError
from hetdex_cnn.provenance import NO_MODEL
from hetdex_cnn.scores.tables import Scores, model_columns, read_fraction, read_scores
from hetdex_cnn.simulation_mark import require_same_sky, settings_of
from hetdex_cnn.status import is_rough
from hetdex_cnn.summary import Note
from hetdex_cnn.survey.catalog import Catalog
from hetdex_cnn.survey.detections import require_some
from hetdex_cnn.util.arrays import match


@dataclass
class CatalogScores:
    """Columns row for row with a catalog."""

    columns: dict[str, Array] = field(default_factory=dict)
    #: The provenance of the scores.
    made_by: dict[str, Any] = field(default_factory=dict)
    #: The catalog's own scores as they stand in it, placeholders and all; None if it has none.
    previous: Array | None = None
    #: Whether a table has replaced those.
    replaced: bool = False
    notes: list[Note] = field(default_factory=list)


def join_scores(catalog: Catalog, sources: Any) -> CatalogScores:
    """The scores and ``dee_mean`` of the tables in ``sources``; where those have none, the catalog's own."""
    table, simulated = catalog.table, bool(catalog.table.meta.get("simulated"))
    tables = [] if sources is None else read_scores(sources)
    joined = CatalogScores()
    has_new = any(SCORE in scores.columns for scores in tables)
    if own := table.find(SCORE, UPSTREAM_SCORE, "p_cnn"):
        joined.previous, joined.replaced = table.measured(own), has_new
        if table.find(STATUS):
            joined.previous[is_rough(np.nan_to_num(table.measured(STATUS)).astype(np.int32))] = np.nan
        joined.notes += _already_cut(catalog, joined.previous)
    if not has_new:
        table.refuse_renamed(SCORE, UPSTREAM_SCORE, "p_cnn")
        if not own:
            raise InputError(
                f"{table.origin} has no scores. Run `hetdex-cnn score` on it, and pass the table in "
                "`scores=`."
            )
        joined.columns, joined.made_by = model_columns(table), {**NO_MODEL, **table.meta}
    if table.find(DEE_MEAN):
        joined.columns[DEE_MEAN] = read_fraction(table, DEE_MEAN)
    for scores in tables:
        require_same_sky("These scores", bool(scores.provenance.get("simulated")), table.origin, simulated)
        joined.notes += _unmatched(scores, catalog)
        joined.columns |= scores.for_ids(catalog.columns["detectid"])
        if SCORE in scores.columns:
            joined.made_by = scores.provenance
    settings = settings_of(table.meta) or settings_of(joined.made_by)
    joined.made_by = {**joined.made_by, "simulated": simulated, "simulation": settings}
    return joined


def _already_cut(catalog: Catalog, score: Array) -> list[Note]:
    if not catalog.table.find("p_cnn") or catalog.table.find("selected_det", "package_version", STATUS):
        return []
    candidates = score[catalog.is_type("lae") & (score < 1)]
    if not len(candidates) or candidates.min() < 0.5:
        return []
    return [
        Note.warning(
            "this looks like the public source table, which is already cut at p_cnn 0.5: use the "
            "hetdex_sc2_detinfo table, which has the low scores too"
        )
    ]


def _unmatched(scores: Scores, catalog: Catalog) -> list[Note]:
    """A note on the ids that the catalog lacks. If it lacks them all, the table is refused."""
    in_catalog = match(scores.detectid, catalog.columns["detectid"]) >= 0
    require_some(in_catalog, scores.detectid, catalog.table.origin)
    if in_catalog.all():
        return []
    column = next(iter(scores.columns))
    return [
        Note.warning(f"{np.count_nonzero(~in_catalog):,} ids of the {column} tables are not in the catalog")
    ]
