"""Models against labels: ``metrics.json`` and the report."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, PathLike, Progress, no_progress
from hetdex_cnn.cutouts.catalogs import CatalogSource, DetectionsSource
from hetdex_cnn.cutouts.gather import gather
from hetdex_cnn.cutouts.inputs import open_source, select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.errors import InputError
from hetdex_cnn.labels.tables import Labels, read_labels
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.folder import other_seeds, trained_on
from hetdex_cnn.model.gradcam import grad_cam
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.model.uncertainty import subsample
from hetdex_cnn.provenance import provenance
from hetdex_cnn.report.evaluation import EXAMPLES, OPTIONAL_FIGURES, Evidence, write_evaluation_report
from hetdex_cnn.scores.extra_columns import Uncertainty
from hetdex_cnn.stats import comparison
from hetdex_cnn.stats.calibration import calibration_of, probabilities, reliability
from hetdex_cnn.stats.metrics import confusion, intervals, recovery, table6
from hetdex_cnn.survey.catalog import read_catalog
from hetdex_cnn.survey.constants import redshift, regimes
from hetdex_cnn.training.sample import Sample, labelled_candidates, load_sample
from hetdex_cnn.util.arrays import match
from hetdex_cnn.util.outputs import new_folder
from hetdex_cnn.workflows.outputs import check_output

_COLUMNS = (*comparison.FOREST_COLUMNS, "plya_classification")


def _held_out(models: list[Model], sample: Sample, notes: list[str]) -> tuple[Array, bool]:
    """The rows that no model trained on, and whether that is known of every model."""
    seen, known = np.zeros(len(sample.label), bool), True
    for model in models:
        rows = trained_on(model, sample.cutouts)
        if rows is None:
            known = False
            notes.append(
                f"the rows that {model.name} trained on are unknown; any that are here flatter these figures"
            )
        else:
            seen |= rows
    if seen.all():
        raise InputError(f"All {len(seen):,} labelled rows were trained on, so none is left to evaluate.")
    if seen.any():
        notes.append(f"{seen.sum():,} rows that were trained on are left out")
    return ~seen, known


def _catalog_columns(
    source: Any, catalog: Any, labels: Labels, sample: Sample
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Columns of the labelled rows; and of the whole catalog, if there is one."""
    if catalog is None:
        opened = open_source(source)
        is_file = isinstance(opened, DetectionsSource) and isinstance(source, str | os.PathLike)
        catalog = opened.table if isinstance(opened, CatalogSource) else source if is_file else None
    ids, whole = sample.cutouts.detectid, None if catalog is None else read_catalog(catalog, _COLUMNS)
    columns = read_catalog(labels.table, _COLUMNS).numbers_for(ids) | (
        whole.numbers_for(ids) if whole else {}
    )
    columns = {name: values for name, values in columns.items() if np.isfinite(values).any()}
    return columns | {"sn": sample.sn}, whole.columns if whole else {}


def _baselines(
    columns: dict[str, Array], real: Array, test: Array, jobs: int | None
) -> dict[str, list[Array]]:
    """What needs no pixels. The forest learns from the rows that the models did, or else fold by fold."""
    from sklearn.model_selection import cross_val_predict

    names = {"S/N alone": "sn", "ELiXer": "plya_classification"}
    out = {name: [np.nan_to_num(columns[key][test])] for name, key in names.items() if key in columns}
    features = comparison.forest_features(columns)
    if features.shape[1] > 2 and min(real.sum(), (~real).sum()) >= 10:
        if min(real[~test].sum(), (~real[~test]).sum()) >= 10 and (~test).sum() >= test.sum():
            chance = (
                comparison.forest(jobs=jobs).fit(features[~test], real[~test]).predict_proba(features[test])
            )
        else:
            chance = cross_val_predict(
                comparison.forest(jobs=jobs), features, real, cv=3, method="predict_proba"
            )[test]
        out["random forest"] = [chance[:, 1]]
    return out


def _examples(
    real: Array, score: Array, sn: Array, metrics: dict[str, Any]
) -> tuple[Array, dict[str, Array]]:
    """A few rows of each outcome in each regime; and where each outcome is among them."""
    rng, picks, masks = np.random.default_rng(0), {}, regimes(sn)
    for name in [name for name in ("high", "low") if masks[name].any()] or ["combined"]:
        threshold = metrics[name]["threshold"]
        for outcome, rows in confusion(real, score, 0.5 if threshold is None else threshold).items():
            picks[f"{outcome}\n{name} S/N"] = rng.permutation(np.flatnonzero(rows & masks[name]))[:EXAMPLES]
    rows = np.concatenate(list(picks.values()))
    return rows, {name: match(some, rows) for name, some in picks.items()}


def _confirmed(
    source: Any, selection: Selection, confirmed: Any, model: Model, jobs: int | None, notes: list[str]
) -> tuple[Array, Array, Array]:
    table = read_catalog(confirmed, ["sn", "wave"])
    ids = np.unique(table.columns["detectid"])
    with select(source, dataclasses.replace(selection, detectid=ids, shotid=None, where=None)) as candidates:
        cutouts = gather(candidates, model.request, jobs)
    score, seen, known = model.predict(cutouts, jobs)[0], trained_on(model, cutouts), table.numbers_for(ids)
    keep = np.isfinite(score) & (True if seen is None else ~seen)
    if not keep.all():
        notes.append(
            f"{np.count_nonzero(~keep):,} confirmed sources were trained on or unscored, and are left out"
        )
    own, wave = (known.get(name, np.full(len(ids), np.nan)) for name in ("sn", "wave"))
    return score[keep], np.where(np.isnan(own), candidates.sn, own)[keep], redshift(wave)[keep]


def evaluate(
    source: Any,
    labels: Any,
    output: PathLike | None = None,
    model: Any = None,
    *,
    threshold: float | None = None,
    catalog: Any = None,
    confirmed: Any = None,
    add: str | Iterable[str] = (),
    device: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **selection: Any,
) -> dict[str, Any]:
    """The paper's Table 6 under ``high``, ``low`` and ``combined``, on rows that were not trained on.

    With ``output``, the result is written there as ``metrics.json``, with ``report.html`` and its figures.

    Parameters
    ----------
    model
        One model, or a list to compare. The report is about the first.
    threshold
        The default is each regime's threshold of best F1.
    catalog
        Catalog columns for figure 4, ELiXer and the random forest, if ``source`` has none.
    confirmed
        A table of ids that are all real, such as DESI's, whose recovery is reported.
    add
        ``"uncertainty"`` adds figure C.1, at 1,000 scorings for each of up to 13,000 rows.
    """
    path = None if output is None else check_output(output, overwrite, folder=True)
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"--threshold must be 0 to 1, not {threshold}.")
    if set([add] if isinstance(add, str) else add) - {"uncertainty"}:
        raise InputError("`evaluate` can add only uncertainty.")
    known, chosen, notes = read_labels(labels), Selection(**selection), list[str]()
    with labelled_candidates(source, known, chosen) as candidates:
        names = (list(model) or [None]) if isinstance(model, list | tuple) else [model]
        models = [load_model(name, device=device, simulated=candidates.simulated) for name in names]
        request = max((one.request for one in models), key=lambda request: request.needs_fibers)
        labelled = load_sample(candidates, known, request, jobs, progress)
    test, split_known = _held_out(models, labelled, notes)
    columns, whole = _catalog_columns(source, catalog, known, labelled)
    scores = {}
    for number, one in enumerate(models, start=1):
        name = one.name if [other.name for other in models].count(one.name) == 1 else f"{one.name} ({number})"
        scores[name] = np.array(
            [seed.predict(labelled.cutouts[test], jobs)[0] for seed in [one, *other_seeds(one)]]
        )
    scorable = np.all([np.isfinite(values[0]) for values in scores.values()], axis=0)
    test[test] = scorable
    entries, sample, first = (
        {name: list(values[:, scorable]) for name, values in scores.items()},
        labelled[test],
        models[0],
    )
    real, seeds = sample.label == 1, next(iter(entries.values()))
    tables = [table6(real, score, sample.sn, threshold) for score in seeds]
    entries |= _baselines(columns, labelled.label == 1, test, jobs)
    family = known.table.text("family")[sample.row] if known.table.find("family") else None
    notes += [f"{n:,} labelled rows are left out: {cause}" for cause, n in sample.dropped.items()]
    notes += [
        f"undefined at {name} S/N are {row['undefined']}"
        for name, row in tables[0].items()
        if "undefined" in row
    ]

    options = {"source": source, "labels": labels, "threshold": threshold, **selection}
    metrics = {
        **tables[0],
        **provenance(options, simulated=sample.cutouts.simulated, **first.facts),
        "threshold_given": threshold is not None,
        "training_rows_known": split_known,
        "left_out": int(np.count_nonzero(~test)),
        "seeds": len(seeds),
        **({"intervals": intervals(tables)} if len(seeds) > 1 else {}),
        "comparison": {
            name: comparison.compare(real, sample.sn, values, family) for name, values in entries.items()
        },
        "notes": notes,
    }
    rows, outcomes = _examples(real, seeds[0], sample.sn, metrics)
    maps = grad_cam(first, sample.cutouts[rows], jobs)
    found = Evidence(
        real,
        seeds[0],
        sample.sn,
        {k: v[test] for k, v in columns.items()},
        whole,
        maps,
        outcomes,
        first.card.get("curves", []),
    )
    if first.card.get("calibration") and not known.by_eye:
        chance = probabilities(calibration_of(first.card, first.name), seeds[0], sample.sn)[0]
        if (has := np.isfinite(chance)).any():
            found.probability, metrics["calibration_error"] = (
                chance,
                reliability(chance[has], sample.label[has])[3],
            )
    if confirmed is not None:
        found.confirmed = _confirmed(source, chosen, confirmed, first, jobs, notes)
        metrics["recovery"] = recovery(
            *found.confirmed[:2], {name: row["threshold"] for name, row in tables[0].items()}
        )
    if add:
        rows = subsample(sample.sn)
        Uncertainty().check(first, sample.sn[rows], True, jobs)
        found.scatter = sample.sn[rows], Uncertainty().compute(first, sample.cutouts[rows], jobs)
    if path:
        with new_folder(path, OPTIONAL_FIGURES) as partial:
            (partial / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False))
            write_evaluation_report(partial, found, metrics)
    return metrics
