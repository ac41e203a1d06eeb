"""A catalog release: from a catalog and its scores to its folder."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.calibration.probability import ForeignScoresError, calibration_for
from hetdex_cnn.calibration.sample import KINDS, Probabilities
from hetdex_cnn.core.aliases import Array, PathLike, TableLike
from hetdex_cnn.core.errors import InputError, ModelError
from hetdex_cnn.core.notes import collecting, tell, warn
from hetdex_cnn.core.provenance import PROBABILITY_FIT, fit_behind, model_facts, provenance
from hetdex_cnn.core.status import DEE_MEAN, PROBABILITY, SCORE, STATUS, Status
from hetdex_cnn.model.locate import model_behind
from hetdex_cnn.release import expectation, products
from hetdex_cnn.release.outliers import standing_out
from hetdex_cnn.release.passing import P_CNN, Criteria, changes, choose_passing
from hetdex_cnn.release.report import OPTIONAL_FIGURES, write_survey_report
from hetdex_cnn.scoring.tables import CatalogScores, join_scores
from hetdex_cnn.survey.catalog import FIELDS, Catalog, read_catalog
from hetdex_cnn.survey.selection import Candidates, select_candidates
from hetdex_cnn.tableio.overwrite import OutputFolder
from hetdex_cnn.tableio.where import Condition
from hetdex_cnn.tableio.write import write_table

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
    changed = _add_changes(columns, joined, candidates, criteria)
    joinable = products.joinable_tables(catalog, joined.columns[SCORE])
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
    table, shots = (
        products.catalog_table(columns, catalog.carried(carried, candidates.keep, columns), record),
        None,
    )
    if probabilities:
        expected = expectation.Expected(probabilities, columns, passing)
        summary[expected.key] = expected.summary(calibrated, criteria.purity)
        summary["weights"], shots = expected.weights(), expected.by_shot()
        table[PROBABILITY].description = f"Probability that the line is {kind.real_means}; its weight"
    return Release(table, joinable, shots, summary)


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
    if repeated := len(catalog) - len(np.unique(catalog.columns["detectid"])):
        warn(f"{repeated:,} rows of the catalog repeat an id")
    if unscored := np.count_nonzero(np.isnan(columns[P_CNN])):
        absent = np.count_nonzero(columns[STATUS] & Status.UNSELECTED.value)
        warn(f"{unscored:,} selected rows have no score and do not pass; {absent:,} were never scored")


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


def make_release(
    catalog: TableLike,
    output: PathLike,
    *,
    scores: TableLike | list[TableLike] | None = None,
    where: str | None = None,
    keep: str | Iterable[str] | None = None,
    threshold: float | None = None,
    purity: float | None = None,
    each_slice: bool = False,
    cut_on: str | None = None,
    min_dee_mean: float | None = None,
    min_p_conf: float | None = None,
    n_ifu: int | None = None,
    model: ModelLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a release folder, whole or not at all.

    If the model behind the scores is calibrated, the release also has ``cnn_prob``, and the purity and
    completeness of the rows that pass.

    Parameters
    ----------
    catalog
        A source catalog, the public catalog's ``detinfo`` table, or an annotated detection file.
    output
        The release's folder.
    scores
        Tables from `score` and `dee_table`, or a folder of them. Without them, the catalog's own scores
        are used.
    where
        A condition on the catalog's columns, which the rows must meet besides the paper's cuts.
    keep
        Further columns of the catalog to carry over.
    threshold
        The lowest value that passes; 0.5 unless ``purity`` is given.
    purity
        Choose the threshold that is expected to meet this goal with the most sources. It needs a calibrated
        model. The result's ``goal_is_met`` is False if the purity's interval leaves that open.
    each_slice
        Meet that goal in each of four slices of redshift, with a threshold for each.
    cut_on
        The column that the threshold is on: ``"p_cnn"`` or ``"cnn_prob"``. With ``purity`` the default is the
        probability, which keeps more lines, and keeps shallow shots purer.
    min_dee_mean, min_p_conf
        Also reject the rows below these. A row with no such value is not cut.
    n_ifu
        The number of IFU observations behind the catalog, for the density of LAEs.
    model
        The calibrated model that made the scores, if they do not name it, or a calibration of them.
    overwrite
        Replace an earlier release in ``output``.

    Returns
    -------
    dict
        What ``release.json`` holds.

    Examples
    --------
    >>> scores = hetdex_cnn.score("demo/source_catalog.fits", root="demo")
    >>> made = hetdex_cnn.make_release("demo/source_catalog.fits", "pure_release", scores=scores, purity=0.8)
    >>> made["purity"]["expected"][0]["purity"] >= 0.8
    True
    """
    files = ["release.json", products.CATALOG, products.SHOTS, *products.JOINABLE, *OPTIONAL_FIGURES]
    folder = OutputFolder(output, overwrite, files, inputs=[catalog, scores, model])
    criteria = Criteria(
        threshold,
        purity,
        each_slice,
        cut_on or (P_CNN if purity is None else PROBABILITY),
        min_dee_mean,
        min_p_conf,
    )
    if n_ifu is not None and n_ifu < 1:
        raise InputError(f"`n_ifu=` must be 1 or more, not {n_ifu}.")
    names = [keep] if isinstance(keep, str) else list(keep or ())
    options = {"catalog": catalog, "scores": scores, "where": where, "keep": names or None, **vars(criteria)}
    with collecting() as notes:
        release = assemble(
            read_catalog(catalog),
            criteria,
            scores=scores,
            where=where,
            keep=names,
            model=model,
            n_ifu=n_ifu,
            options={**options, "n_ifu": n_ifu, "model": model},
        )
    release.summary["notes"] = notes
    with folder.writing() as partial:
        products.write_joinable(partial, release.joinable)
        products.write_catalog(partial, release.table)
        if release.shots:
            write_table(release.shots, partial / products.SHOTS, release.table.meta)
        products.write_readme(partial, release.table, release.summary)
        write_survey_report(partial, release.table, release.summary, n_ifu)
        (partial / "release.json").write_text(json.dumps(release.summary, indent=1, allow_nan=False))
        products.write_checksums(partial)
    return release.summary
