"""From a catalog and its scores to everything that a release holds, in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.calibration.sample import KINDS, Probabilities
from hetdex_cnn.column_names import DEE_MEAN, PROBABILITY, PROBABILITY_FIT, SCORE, STATUS
from hetdex_cnn.errors import InputError, ModelError
from hetdex_cnn.model.locate import model_behind
from hetdex_cnn.provenance import model_facts, provenance
from hetdex_cnn.release import expectation, products
from hetdex_cnn.release.passing import P_CNN, Criteria, changes, choose_passing
from hetdex_cnn.release.selection import Candidates, select_candidates
from hetdex_cnn.scores.into_catalog import CatalogScores, join_scores
from hetdex_cnn.scores.probability import ForeignScoresError, calibration_for, fit_behind
from hetdex_cnn.stats.outliers import standing_out
from hetdex_cnn.status import Status
from hetdex_cnn.summary import Note
from hetdex_cnn.survey.catalog import Catalog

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
    #: The columns of each two-column table, by its file's name.
    joinable: dict[str, dict[str, Array]]
    #: The columns of ``shots.fits``, if there is one.
    shots: dict[str, Array] | None
    #: ``release.json``.
    summary: dict[str, Any]


def assemble(
    catalog: Catalog,
    criteria: Criteria,
    *,
    scores: Any,
    where: str | None,
    keep: Sequence[str],
    model: ModelLike | None,
    n_ifu: int | None,
    options: Mapping[str, Any],
) -> Release:
    """See `make_release`. ``options`` are recorded in the provenance."""
    joined, candidates = join_scores(catalog, scores), select_candidates(catalog, where)
    if criteria.min_dee_mean is not None and DEE_MEAN not in joined.columns:
        catalog.table.refuse_renamed(DEE_MEAN)
    columns = products.selected_columns(catalog, joined.columns, candidates.keep)
    carried = products.carried_columns(catalog, keep, candidates.keep)
    if np.isnan(columns[P_CNN]).all():
        raise InputError(f"None of the {len(columns[P_CNN]):,} selected rows has a score.")
    notes = joined.notes + _selection_notes(catalog, candidates, columns)

    probabilities, calibrated = _probabilities(columns, candidates, joined.made_by, criteria, model)
    if probabilities:
        columns[PROBABILITY], fit = probabilities.values, probabilities.record
        notes += probabilities.notes + expectation.caveats(probabilities, criteria, candidates)
    else:
        fit = joined.made_by.get(PROBABILITY_FIT, "") if PROBABILITY in columns else ""
        notes += _without_purity(calibrated, joined.made_by if PROBABILITY in columns else None)
    kind = KINDS[probabilities.calibration.kind if probabilities else "truth"]
    passing = choose_passing(columns, criteria, kind.measures)
    columns[products.PASSES] = passing.mask.astype(np.int16)
    changed = _add_changes(columns, joined, candidates, criteria)
    joinable, gaps = products.joinable_tables(catalog, joined.columns[SCORE])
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
        **dict.fromkeys(["purity", "agreement", "weights"]),
        "changes": changed,
        "standing_out": _outliers(columns),
        "notes": notes + passing.notes + gaps,
        "tables": {name: len(table["detectid"]) for name, table in joinable.items()},
    }
    table, shots = products.catalog_table(columns, carried, record), None
    if probabilities:
        expected = expectation.Expected(probabilities, columns, passing)
        summary[expected.key], doubts = expected.summary(calibrated, criteria.purity)
        summary["notes"] += doubts
        summary["weights"], shots = expected.weights(), expected.by_shot()
        table[PROBABILITY].description = f"Probability that the line is {kind.real_means}; its weight"
    return Release(table, joinable, shots, summary)


def _selection_notes(catalog: Catalog, candidates: Candidates, columns: Mapping[str, Array]) -> list[Note]:
    notes = []
    if skipped := [cut["cut"] for cut in candidates.counts if not cut["applied"]]:
        notes.append(f"the input has no values for these cuts, which are not made: {', '.join(skipped)}")
    if "source_type" not in catalog.columns:
        notes.append("without source_type the rows are line candidates, not LAEs")
    if repeated := len(catalog) - len(np.unique(catalog.columns["detectid"])):
        notes.append(f"{repeated:,} rows of the catalog repeat an id")
    if unscored := np.count_nonzero(np.isnan(columns[P_CNN])):
        absent = np.count_nonzero(columns[STATUS] & Status.UNSELECTED.value)
        notes.append(
            f"{unscored:,} selected rows have no score and do not pass; {absent:,} were never scored"
        )
    return [Note.warning(note) for note in notes]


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
        made = calibration_for(model, made_by).probabilities(
            columns[P_CNN], columns, list(candidates.shaping)
        )
        if np.isnan(made.values).all():
            raise ModelError(f"Every row lies beyond the range of the calibration of {model.name}.")
    except (InputError, ModelError) as error:
        if criteria.needs_probabilities or (name is not None and isinstance(error, ForeignScoresError)):
            raise
        return None, str(error)
    return made, model.name


def _without_purity(cause: str, made_by: Mapping[str, Any] | None) -> list[Note]:
    """``made_by`` is the provenance of the input's own ``cnn_prob``, if it has one."""
    notes = [Note(f"no purity is given. {cause.rstrip('.')}")]
    if made_by is not None:
        sample = fit_behind(made_by).get("made_of", "unknown rows")
        notes.append(Note.warning(f"cnn_prob is the input's own, from a calibration of {sample}"))
    return notes


def _add_changes(
    columns: dict[str, Array], joined: CatalogScores, candidates: Candidates, criteria: Criteria
) -> dict[str, int] | None:
    """Where the catalog has scores, mark and count the sources that are gained and lost over its own cut."""
    if joined.previous is None:
        return None
    previous, passes = joined.previous[candidates.keep], columns[products.PASSES] == 1
    change = changes(columns, previous, passes, criteria)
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
    return {name: int(np.count_nonzero(rows)) for name, rows in counts.items()}


def _outliers(columns: Mapping[str, Array]) -> dict[str, list[dict[str, Any]]]:
    sn = columns.get("sn", np.full(len(columns[P_CNN]), np.nan))
    return {
        name: standing_out({key: columns[key] for key in keys}, columns[P_CNN], sn)
        for name, keys in _GROUPINGS.items()
        if set(keys) <= set(columns)
    }
