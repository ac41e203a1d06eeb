"""A catalog release."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, PathLike
from hetdex_cnn.column_names import DEE_MEAN, PROBABILITY, SCORE, STATUS
from hetdex_cnn.errors import InputError
from hetdex_cnn.model.locate import model_behind
from hetdex_cnn.provenance import model_facts, provenance
from hetdex_cnn.release import products
from hetdex_cnn.release.selection import select_candidates
from hetdex_cnn.report.survey import OPTIONAL_FIGURES, write_survey_report
from hetdex_cnn.scores.into_catalog import join_scores
from hetdex_cnn.stats.calibration import calibration_of, probabilities
from hetdex_cnn.stats.outliers import standing_out
from hetdex_cnn.stats.purity import choose_threshold
from hetdex_cnn.status import Status
from hetdex_cnn.survey.catalog import Catalog, read_catalog
from hetdex_cnn.util.outputs import new_folder
from hetdex_cnn.workflows.outputs import check_output

DEFAULT_THRESHOLD = 0.5


def _other_cuts(table: Any, lowest: dict[str, float | None]) -> tuple[Array, list[str]]:
    """A row with no value is not cut: these statistics only reject."""
    passes, rules = np.ones(len(table), bool), []
    for name, limit in lowest.items():
        if limit is not None:
            if name not in table.colnames:
                raise InputError(f"There is no {name} to cut on, in the catalog or in --scores.")
            passes &= ~(np.asarray(table[name]) < np.float32(limit))
            rules.append(f"{name} is not below {limit:g}")
    return passes, rules


def _notes(catalog: Catalog, cuts: list[dict[str, Any]], table: Any) -> list[str]:
    notes = []
    if skipped := [cut["cut"] for cut in cuts if not cut["applied"]]:
        notes.append(f"the input lacks the columns for these cuts: {', '.join(skipped)}")
    if "source_type" not in catalog.columns:
        notes.append("without source_type the rows are line candidates, not LAEs")
    if repeated := len(catalog) - len(np.unique(catalog.columns["detectid"])):
        notes.append(f"{repeated:,} rows of the catalog repeat an id")
    if unscored := np.count_nonzero(np.isnan(table["p_cnn"])):
        absent = np.count_nonzero(np.asarray(table[STATUS]) & Status.UNSELECTED.value)
        notes.append(
            f"{unscored:,} selected rows have no score and do not pass; {absent:,} were never scored"
        )
    return notes


def _outliers(table: Any, sn: Array) -> dict[str, list]:
    groups = {
        "shots": ["shotid"],
        "amplifiers": ["multiframe"],
        "amplifiers in one shot": ["shotid", "multiframe"],
    }
    return {
        name: standing_out({key: np.asarray(table[key]) for key in keys}, np.asarray(table["p_cnn"]), sn)
        for name, keys in groups.items()
        if set(keys) <= set(table.colnames)
    }


def make_release(
    catalog: Any,
    output: PathLike,
    *,
    scores: Any = None,
    threshold: float | None = None,
    purity: float | None = None,
    min_dee_mean: float | None = None,
    min_p_conf: float | None = None,
    n_ifu: int | None = None,
    model: Any = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a release folder, whole or not at all, and return what its ``release.json`` holds.

    Parameters
    ----------
    catalog
        A source catalog, the public catalog's ``detinfo`` table, or an annotated detection file.
    scores
        Tables from `score` and `dee_table`. Without them, the catalog's own scores are used.
    threshold
        The lowest score that passes; 0.5 unless ``purity`` is given.
    purity
        Choose the threshold that meets this goal with the most sources. It needs the calibrated
        ``model`` that made the scores.
    n_ifu
        The number of IFU observations behind the catalog, for the density of LAEs.
    """
    path = check_output(output, overwrite, folder=True)
    for name in (products.CATALOG, *products.JOINABLE) if path.exists() else ():
        check_output(
            path / name, True, inputs=[catalog, *(scores if isinstance(scores, list | tuple) else [scores])]
        )
    if threshold is not None and purity is not None:
        raise InputError("Give --threshold or --purity, not both.")
    lowest = {DEE_MEAN: min_dee_mean, "p_conf": min_p_conf}
    if not all(value is None or 0 <= value <= 1 for value in (threshold, *lowest.values())):
        raise InputError("A threshold on a score must be 0 to 1.")
    if n_ifu is not None and n_ifu < 1:
        raise InputError(f"--n-ifu must be 1 or more, not {n_ifu}.")
    known = read_catalog(catalog)
    joined, (keep, cuts) = join_scores(known, scores), select_candidates(known)
    if not keep.any():
        raise InputError(
            f"No row is left after the cut {next(cut['cut'] for cut in cuts if not cut['rows'])!r}."
        )
    table = products.catalog_table(known, joined.columns, keep)
    score, sn, z = joined.columns[SCORE][keep], known.get("sn")[keep], known.get("z_hetdex")[keep]
    if np.isnan(score).all():
        raise InputError(f"None of the {len(score):,} selected rows has a score.")
    simulated = bool(known.table.meta.get("simulated"))
    (passes, rules), choice = _other_cuts(table, lowest), None
    scorer = None if model is None and purity is None else model_behind(joined.facts, model, simulated)
    if scorer and purity is not None:
        calibration = calibration_of(scorer.card, scorer.name)
        choice = {**choose_threshold(calibration, score, sn, z, purity, passes), "calibration": scorer.name}
        products.set_column(table, PROBABILITY, probabilities(calibration, score, sn)[0])
    threshold = choice["threshold"] if choice else DEFAULT_THRESHOLD if threshold is None else threshold
    passes &= score >= np.float32(threshold)
    products.set_column(table, products.PASSES, passes.astype(np.int16))

    options = {"catalog": catalog, "scores": scores, "threshold": threshold, "purity": purity, **lowest}
    table.meta = provenance(options, simulated=simulated, **model_facts(joined.facts))
    parts, unscored = products.joinable_rows(known), np.isnan(joined.columns[SCORE])
    gaps = [
        f"{n:,} of the {rows.sum():,} rows of {name} are unscored, and will fail the collaboration's cut"
        for name, rows in parts.items()
        if (n := np.count_nonzero(rows & unscored))
    ]
    summary = {
        **table.meta,
        "kind": "LAE candidates" if "source_type" in known.columns else "line candidates",
        "selected": len(table),
        "passed": int(passes.sum()),
        "threshold": threshold,
        "rule": " and ".join([f"p_cnn is at least {threshold:.7g}", *rules]),
        "per_ifu": n_ifu and passes.sum() / n_ifu,
        "cuts": cuts,
        "purity": choice,
        "standing_out": _outliers(table, sn),
        "notes": joined.notes + _notes(known, cuts, table) + gaps,
        "tables": {name: int(rows.sum()) for name, rows in parts.items()},
    }
    with new_folder(path, [*products.JOINABLE, *OPTIONAL_FIGURES]) as partial:
        products.write_joinable(partial, parts, known.columns["detectid"], joined.columns[SCORE])
        del known, joined
        products.write_catalog(partial, table)
        products.write_readme(partial, table, summary)
        write_survey_report(partial, table, summary, n_ifu)
        (partial / "release.json").write_text(json.dumps(summary, indent=1))
        products.write_checksums(partial)
    return summary
