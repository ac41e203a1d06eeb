"""Finished scores, from one table or from thousands of parts, and joined to a catalog."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, Progress, no_progress
from hetdex_cnn.core.arrays import first_few, match, run_starts, take
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import is_path, user_path
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.provenance import (
    NO_MODEL,
    PROBABILITY_FIT,
    UNKNOWN,
    common_settings,
    require_same_sky,
    settings_of,
)
from hetdex_cnn.core.status import (
    DEE_MEAN,
    HIGHEST_SCORE,
    PROBABILITY,
    SCATTER,
    SCORE,
    STATUS,
    UPSTREAM_SCORE,
    WHY_NOT_ROUGH,
    Status,
    flag,
    from_model,
    is_rough,
    usable,
)
from hetdex_cnn.survey.catalog import Catalog, holds_scored_positions, read_catalog
from hetdex_cnn.survey.detections import require_some
from hetdex_cnn.tableio.table import UserTable
from hetdex_cnn.tableio.write import tables_in

#: Two runs of one model on the same pixels agree within this.
SAME = 1e-5


@dataclass
class Scores:
    """Columns for distinct, rising ids, with the provenance of each."""

    detectid: Array
    columns: dict[str, Array]
    provenance: dict[str, Any]
    #: How many tables they came from.
    parts: int

    def for_ids(self, detectid: Array) -> dict[str, Array]:
        """The columns for these ids. One that is absent gets NaN, and the status `Status.UNSELECTED`."""
        at = match(detectid, self.detectid)
        return {
            name: take(values, at, Status.UNSELECTED.value if name == STATUS else np.nan)
            for name, values in self.columns.items()
        }


@dataclass
class _Parts:
    """The tables of one kind, as they are read."""

    ids: list[Array] = field(default_factory=list)
    columns: list[dict[str, Array]] = field(default_factory=list)
    records: list[dict[str, Any]] = field(default_factory=list)

    def add(self, ids: Array, columns: dict[str, Array], table: UserTable) -> None:
        self.ids.append(ids)
        self.columns.append(columns)
        self.records.append({"origin": table.origin, **table.meta})


def read_scores(
    sources: Any, progress: Progress = no_progress, check: Callable[[Catalog], None] | None = None
) -> list[Scores]:
    """The CNN's columns and ``dee_mean``, as far as the tables (or folders of tables) hold them.

    ``check`` is shown each table, and may refuse it.
    """
    tables: list[Any] = []
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        folder = is_path(source) and user_path(source).is_dir()
        tables += tables_in(user_path(source)) if folder else [source]
    if not tables:
        raise InputError("`scores=` names no table.")
    cnn, dee = _Parts(), _Parts()
    for done, source in enumerate(tables, start=1):
        catalog = read_catalog(source, ())
        table, ids, columns = catalog.table, catalog.detectid, model_columns(catalog.table)
        if columns:
            cnn.add(ids, columns, table)
        if table.find(DEE_MEAN):
            dee.add(ids, {DEE_MEAN: read_fraction(table, DEE_MEAN)}, table)
        elif not columns:
            table.refuse_renamed(SCORE, UPSTREAM_SCORE, "p_cnn", DEE_MEAN)
            raise InputError(
                f"{table.origin} has no column {SCORE}, {UPSTREAM_SCORE}, p_cnn or "
                f"{DEE_MEAN}.{table.hint(SCORE)}"
            )
        if check is not None:
            check(catalog)
        progress(done, len(tables))
    return [_merge(parts, modelled=parts is cnn) for parts in (cnn, dee) if parts.ids]


def unit_interval(values: Array) -> Array:
    """``values``, with NaN for the placeholders (-1, -999) that lie outside 0 to 1."""
    return np.where((values >= 0) & (values <= 1), values, np.float32(np.nan))


def read_fraction(table: UserTable, name: str, dtype: type = np.float32) -> Array:
    """A column that runs from 0 to 1, with NaN for its placeholders. One in percent is refused."""
    values = table.measured(name, dtype=dtype)
    if np.count_nonzero(values > 1) > np.count_nonzero(values > 0) / 2:
        raise InputError(f"{table.origin}: most values of {name} are above 1. They must be 0 to 1.")
    return unit_interval(values)


def _read_score(table: UserTable, name: str) -> Array:
    """The score in the column ``name``, with NaN where its maker meant "unscored"."""
    # Upstream's "unscored" is exactly 1, which a true score may also become once it is rounded.
    precise = read_fraction(table, name, np.float64)
    if not table.find(SCORE, f"{UPSTREAM_SCORE}_Fold_1"):
        precise[precise == 1] = np.nan
        # A release gives its unscored lines 0 in this column, so that they fail a cut.
        if name == table.find(UPSTREAM_SCORE):
            precise[precise == 0] = np.nan
    if dropped := np.count_nonzero(np.isnan(precise) & ~np.isnan(table.numbers(name))):
        warn(f"{table.origin}: {dropped} values of {name} are placeholders, and were read as unscored")
    return precise.astype(np.float32)


def model_columns(table: UserTable, *, on_record: bool = True) -> dict[str, Array]:
    """The table's ``cnn_`` columns, with score and status made to agree; none if it has no score.

    What goes ``on_record`` must be a detection's own score, at the cutout's full width.
    """
    name = table.find(SCORE, UPSTREAM_SCORE, "p_cnn")
    if name is None:
        return {}
    if on_record and holds_scored_positions(table):
        raise InputError(
            f"{table.origin} holds the scores of positions, which are not those of the detections near "
            f"them. Run `hetdex-cnn score` on its detectids."
        )
    score = _read_score(table, name)
    table.refuse_renamed(STATUS)
    status = np.zeros(len(score), np.int32)
    if table.find(STATUS):
        status = np.nan_to_num(table.measured(STATUS)).astype(np.int32)
    if on_record and (rough := is_rough(status) & ~np.isnan(score)).any():
        if rough.sum() == np.count_nonzero(~np.isnan(score)):
            raise InputError(f"{table.origin} has only rough scores. {WHY_NOT_ROUGH}")
        warn(f"{table.origin}: {rough.sum():,} rough scores are left out. {WHY_NOT_ROUGH}")
        status[rough] = Status.MISSING
    flag(status, np.isnan(score) & usable(status), Status.MISSING)
    score[~usable(status)] = np.nan
    columns = {SCORE: np.minimum(score, HIGHEST_SCORE), STATUS: status}
    for extra in _added_columns(table):
        columns[extra] = np.where(usable(status), table.measured(extra), np.float32(np.nan))
    return columns


def _added_columns(table: UserTable) -> list[str]:
    """What ``--add`` wrote: our own columns, and any other ``cnn_`` column in a table that we made."""
    ours = [name for name in table.names if from_model(name)] if "package_version" in table.meta else []
    named = [name for name in (PROBABILITY, SCATTER) if table.find(name)]
    return [name for name in dict.fromkeys(named + ours) if name not in (SCORE, STATUS)]


def _merge(parts: _Parts, *, modelled: bool) -> Scores:
    """One table from the parts, which must all come from one model if they are ``modelled``."""
    record = _one_origin(parts.records) if modelled else parts.records[0]
    names = dict.fromkeys(name for columns in parts.columns for name in columns)
    fits = {
        part.get(PROBABILITY_FIT)
        for part, columns in zip(parts.records, parts.columns, strict=True)
        if PROBABILITY in columns
    }
    if fits:
        record[PROBABILITY_FIT] = fits.pop()
        # Before version 3, a probability depended on the other rows of its part.
        is_by_row = "version" in json.loads(record[PROBABILITY_FIT] or "{}")
        if fits or (len(parts.ids) > 1 and not is_by_row):
            warn('cnn_prob is left out, as the parts do not name one calibration. `add="prob"` makes it')
            del names[PROBABILITY]
    sizes = [len(ids) for ids in parts.ids]
    ids = _joined(parts.ids)
    columns = {
        name: _joined(
            [
                part.pop(name) if name in part else np.full(n, np.nan, "f4")
                for part, n in zip(parts.columns, sizes, strict=True)
            ]
        )
        for name in names
    }
    if not np.all(ids[1:] > ids[:-1]):
        order = np.argsort(ids, kind="stable")
        ids, columns = ids[order], {name: values[order] for name, values in columns.items()}
    if np.any(ids[1:] == ids[:-1]):
        ids, columns = _without_repeats(ids, columns, next(iter(names)))
    recorded = [*NO_MODEL, "options", *([PROBABILITY_FIT] if PROBABILITY in columns else [])]
    record = {key: record[key] for key in recorded if record.get(key) is not None}
    if any(part.get("simulated") for part in parts.records):
        record["simulated"] = True
        record["simulation"] = common_settings(map(settings_of, parts.records))
    return Scores(ids, columns, record, len(sizes))


def _joined(arrays: list[Array]) -> Array:
    """One array. The list is emptied, so that survey-sized parts are not held twice for long."""
    whole = np.concatenate(arrays)
    arrays.clear()
    return whole


def _one_origin(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The provenance that the parts share. Parts from different models are refused."""
    by_model = {part.get("model_sha256", UNKNOWN): part for part in records}
    if len(by_model) > 1:
        made = "; ".join(
            f"{p.get('model', UNKNOWN)} ({sha[:8]}) made {p['origin']}" for sha, p in by_model.items()
        )
        raise InputError(
            f"The score tables come from {len(by_model)} models, which one column never mixes: {made}."
        )
    if UNKNOWN in by_model and len(records) > 1:
        warn(f"these {len(records)} tables record no model, and are taken to come from one")
    return {**NO_MODEL, **records[0]}


def _without_repeats(ids: Array, columns: dict[str, Array], main: str) -> tuple[Array, dict[str, Array]]:
    """One row an id. A value beats none; two values that disagree are refused."""
    values, first = columns[main], run_starts(ids)
    clash = np.fmax.reduceat(values, first) - np.fmin.reduceat(values, first) > SAME
    if clash.any():
        raise InputError(
            f"{clash.sum():,} ids are repeated with different {main}: {first_few(ids[first[clash]])}."
        )
    warn(f"{len(ids) - len(first):,} repeated rows of {main} agree, and were used once")
    best = np.lexsort((np.isnan(values), ids))[first]
    return ids[best], {name: column[best] for name, column in columns.items()}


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
    #: Whether the scores came from tables, and not from the catalog.
    from_tables: bool = False


def join_scores(catalog: Catalog, sources: Any) -> CatalogScores:
    """The scores and ``dee_mean`` of the tables in ``sources``; where those have none, the catalog's own.

    If there are no scores at all, ``columns`` has none.
    """
    table, simulated = catalog.table, bool(catalog.table.meta.get("simulated"))
    tables = [] if sources is None else read_scores(sources)
    joined = CatalogScores()
    joined.from_tables = has_new = any(SCORE in scores.columns for scores in tables)
    if own := table.find(SCORE, UPSTREAM_SCORE, "p_cnn"):
        joined.previous, joined.replaced = table.measured(own), has_new
        if table.find(STATUS):
            joined.previous[is_rough(np.nan_to_num(table.measured(STATUS)).astype(np.int32))] = np.nan
        _warn_if_cut(catalog, joined.previous)
    if not has_new:
        table.refuse_renamed(SCORE, UPSTREAM_SCORE, "p_cnn")
        joined.columns, joined.made_by = model_columns(table), {**NO_MODEL, **(table.meta if own else {})}
    if table.find(DEE_MEAN):
        joined.columns[DEE_MEAN] = read_fraction(table, DEE_MEAN)
    for scores in tables:
        require_same_sky("These scores", bool(scores.provenance.get("simulated")), table.origin, simulated)
        _count_unmatched(scores, catalog)
        joined.columns |= scores.for_ids(catalog.columns["detectid"])
        if SCORE in scores.columns:
            joined.made_by = scores.provenance
    settings = settings_of(table.meta) or settings_of(joined.made_by)
    joined.made_by = {**joined.made_by, "simulated": simulated, "simulation": settings}
    return joined


def _warn_if_cut(catalog: Catalog, score: Array) -> None:
    if not catalog.table.find("p_cnn") or catalog.table.find("selected_det", "package_version", STATUS):
        return
    candidates = score[catalog.is_type("lae") & (score < 1)]
    if len(candidates) and candidates.min() >= 0.5:
        warn(
            "this looks like the public source table, which is already cut at p_cnn 0.5: use the "
            "hetdex_sc2_detinfo table, which has the low scores too"
        )


def _count_unmatched(scores: Scores, catalog: Catalog) -> None:
    """Warn of the ids that the catalog lacks. If it lacks them all, the table is refused."""
    in_catalog = catalog.rows_of(scores.detectid) >= 0
    require_some(in_catalog, scores.detectid, catalog.name)
    if absent := np.count_nonzero(~in_catalog):
        warn(f"{absent:,} ids of the {next(iter(scores.columns))} tables are not in the catalog")
