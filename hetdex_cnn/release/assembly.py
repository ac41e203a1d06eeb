"""A release in memory, from a catalog and its scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.calibration.probability import ForeignScoresError, calibration_for
from hetdex_cnn.calibration.sample import KINDS, Probabilities
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import match, take
from hetdex_cnn.core.errors import HetdexCnnError, InputError, ModelError
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.provenance import PROBABILITY_FIT, fit_behind, model_facts, provenance
from hetdex_cnn.core.status import DEE_MEAN, PROBABILITY, SCORE, STATUS, Status
from hetdex_cnn.model.locate import model_behind
from hetdex_cnn.release import expectation, products
from hetdex_cnn.release.answer import answer, warn_of_outliers
from hetdex_cnn.release.outliers import standing_out
from hetdex_cnn.release.passing import P_CNN, Criteria, changes, choose_passing
from hetdex_cnn.release.previous import Previous, count_changes
from hetdex_cnn.scoring.tables import CatalogScores
from hetdex_cnn.survey.catalog import FIELDS, Catalog
from hetdex_cnn.survey.selection import Candidates, select_candidates
from hetdex_cnn.tableio.where import Condition

if TYPE_CHECKING:
    from astropy.table import Table

    from hetdex_cnn.model.ensemble import ModelLike

_GROUPINGS = {
    "shots": ["shotid"],
    "amplifiers": ["multiframe"],
    "amplifiers in one shot": ["shotid", "multiframe"],
}


@dataclass
class Release:
    #: ``catalog.fits``, with its provenance.
    table: Table
    #: The columns of each further table, by its file's name.
    tables: dict[str, dict[str, Array]]
    #: ``release.json``.
    summary: dict[str, Any]


def assemble(
    catalog: Catalog,
    joined: CatalogScores,
    criteria: Criteria,
    *,
    previous: Previous | None,
    where: str | None,
    keep: Sequence[str],
    model: ModelLike | None,
    n_ifu: int | None,
    options: Mapping[str, Any],
) -> Release:
    """See `make_release`. ``options`` are recorded in the provenance."""
    candidates = select_candidates(catalog, where)
    if criteria.min_dee_mean is not None and DEE_MEAN not in joined.columns:
        catalog.table.refuse_renamed(DEE_MEAN)
    columns = products.selected_columns(catalog, joined.columns, candidates.keep)
    carried = products.carried_names(catalog, keep)
    if np.isnan(columns[P_CNN]).all():
        raise InputError(f"None of the {len(columns[P_CNN]):,} selected rows has a score.")
    _warn_of_selection(catalog, candidates, columns)

    probabilities, calibrated = _probabilities(columns, candidates, joined.made_by, criteria, model)
    if probabilities:
        columns[PROBABILITY], fit = probabilities.values, probabilities.record
        expectation.state_caveats(probabilities, criteria, candidates)
    else:
        fit = joined.made_by.get(PROBABILITY_FIT, "") if PROBABILITY in columns else ""
        tell(f"no purity is given. {calibrated.rstrip('.')}")
        if PROBABILITY in columns:
            sample = fit_behind(joined.made_by).get("made_of", "unknown rows")
            warn(f"cnn_prob is the input's own, from a calibration of {sample}")
    kind = KINDS[probabilities.calibration.kind if probabilities else "truth"]
    passing = choose_passing(columns, criteria, kind.measures)
    columns[products.PASSES] = passing.mask.astype(np.int16)
    joinable = products.joinable_tables(catalog, joined.columns[SCORE])
    tables = joinable | {
        products.PASS_TABLE: products.pass_table(catalog, candidates.keep, columns),
        products.SCORES: products.score_table(catalog, joined.columns),
    }
    if previous is None:
        changed = _add_changes(catalog, columns, joined, candidates, criteria)
    else:
        listed, kept = previous.changes(candidates.keep, passing.mask, joined.columns[SCORE])
        tables[products.CHANGES] = listed
        changed = {"against": f"the release {previous.folder.resolve().name}", **count_changes(listed, kept)}
        columns[products.PREVIOUS] = previous.scores[SCORE][candidates.keep]
        columns[products.CHANGE] = take(
            listed[products.CHANGE], match(columns["detectid"], listed["detectid"]), 0
        )
    record = provenance(
        options,
        simulated=joined.made_by["simulated"],
        simulation=joined.made_by["simulation"],
        **model_facts(joined.made_by),
    )
    record |= {PROBABILITY_FIT: fit} if fit else {}
    summary = {
        **record,
        "kind": "LAE candidates" if "source_type" in catalog.columns else "line candidates",
        "selected": len(passing.mask),
        "passed": int(passing.mask.sum()),
        "threshold": passing.threshold,
        "slice_thresholds": passing.slice_thresholds,
        "cut_on": criteria.cut_on,
        "rule": passing.rule,
        "per_ifu": None if n_ifu is None else int(passing.mask.sum()) / n_ifu,
        "cuts": candidates.counts,
        "where_scales": _where_scales(catalog, where),
        **dict.fromkeys(["purity", "agreement", "weights"]),
        "changes": changed,
        "standing_out": _outliers(columns),
        "tables": {name: len(table["detectid"]) for name, table in joinable.items()},
    }
    table = products.catalog_table(columns, catalog.carried(carried, candidates.keep, columns), record)
    if probabilities:
        expected = expectation.Expected(probabilities, columns, passing)
        summary[expected.key] = expected.summary(calibrated, criteria.purity)
        summary["weights"] = expected.weights()
        if shots := expected.by_shot():
            tables[products.SHOTS] = shots
        table[PROBABILITY].description = f"Probability that the line is {kind.real_means}; its weight"
    summary["answer"] = answer(summary)
    warn_of_outliers(summary["standing_out"])
    return Release(table, tables, summary)


def _where_scales(catalog: Catalog, where: str | None) -> dict[str, float]:
    """For each column of ``where`` that declares a unit, the factor that turns its numbers into ours.

    `completeness` needs them to apply the condition to planted lines.
    """
    table, scales = catalog.table, {}
    used = [] if where is None else Condition(where, table.names).names
    units = {alias: field.unit for name, field in FIELDS.items() for alias in field.aliases or (name,)}
    for name, unit in units.items():
        if unit and table.find(name) in set(used) & set(table.units):
            theirs, ours = table.measured(name, dtype=float), table.measured(name, dtype=float, unit=unit)
            if (telling := np.isfinite(theirs) & (theirs != 0)).any():
                scales[name] = float(ours[telling][0] / theirs[telling][0])
    return scales


def _warn_of_selection(catalog: Catalog, candidates: Candidates, columns: Mapping[str, Array]) -> None:
    if skipped := [cut["cut"] for cut in candidates.counts if not cut["applied"]]:
        warn(f"the input has no values for these cuts, which are not made: {', '.join(skipped)}")
    if "source_type" not in catalog.columns:
        warn("without source_type the rows are line candidates, not LAEs")
    if repeated := np.count_nonzero(np.diff(np.sort(catalog.detectid)) == 0):
        warn(f"{repeated:,} rows of the catalog repeat an id")
    if unscored := np.count_nonzero(np.isnan(columns[P_CNN])):
        absent = np.count_nonzero(columns[STATUS] & Status.UNSELECTED.value)
        warn(f"{unscored:,} selected rows have no score and do not pass; {absent:,} were never scored")


def with_advice(error: HetdexCnnError) -> HetdexCnnError:
    """The same error, with the way out that only a release has."""
    return (
        type(error)(f"{error} Or give `labels=`, to calibrate on the spot.")
        if isinstance(error, ModelError)
        else error
    )


def _probabilities(
    columns: Mapping[str, Array],
    candidates: Candidates,
    made_by: Mapping[str, Any],
    criteria: Criteria,
    name: ModelLike | None,
) -> tuple[Probabilities | None, str]:
    """The probabilities and their model's name; or None, and why.

    A release can do without them, unless the user counts on them, or has named the wrong model.
    """
    model = None if name is None else model_behind(made_by, name, made_by["simulated"])
    try:
        model = model or model_behind(made_by, None, made_by["simulated"])
        # The rows of an earlier release's catalog have been through its cuts, whose columns are gone.
        cuts = [*candidates.shaping, *fit_behind(made_by).get("cuts", ())]
        made = calibration_for(model, made_by).probabilities(columns[P_CNN], columns, cuts)
        if np.isnan(made.values).all():
            raise ModelError(f"Every row lies beyond the range of the calibration of {model.name}.")
    except (InputError, ModelError) as error:
        if criteria.needs_probabilities or (name is not None and isinstance(error, ForeignScoresError)):
            raise with_advice(error) from error
        return None, str(with_advice(error))
    return made, model.name


def _add_changes(
    catalog: Catalog,
    columns: dict[str, Array],
    joined: CatalogScores,
    candidates: Candidates,
    criteria: Criteria,
) -> dict[str, Any] | None:
    """Where the catalog has scores, mark and count the sources that are gained and lost over its own cut."""
    if joined.previous is None:
        return None
    previous, passes = joined.previous[candidates.keep], columns[products.PASSES] == 1
    if catalog.table.find(products.PASSES):
        against = f"the input's own {products.PASSES}"
        change = passes.astype(np.int16) - (catalog.table.measured(products.PASSES)[candidates.keep] == 1)
    else:
        against, change = "the input's own scores, cut at 0.5", changes(columns, previous, passes, criteria)
    if not joined.replaced and not change.any():
        return None
    columns[products.CHANGE] = change
    if joined.replaced:
        columns[products.PREVIOUS] = previous
    counts = {
        "gained": change > 0,
        "lost": change < 0,
        "kept": passes & (change == 0),
        "lost_for_lack_of_a_score": (change < 0) & np.isnan(columns[P_CNN]),
    }
    return {"against": against} | {name: int(np.count_nonzero(rows)) for name, rows in counts.items()}


def _outliers(columns: Mapping[str, Array]) -> dict[str, list[dict[str, Any]]]:
    sn = columns.get("sn", np.full(len(columns[P_CNN]), np.nan))
    return {
        name: standing_out({key: columns[key] for key in keys}, columns[P_CNN], sn)
        for name, keys in _GROUPINGS.items()
        if set(keys) <= set(columns)
    }
