"""Models against labels: ``metrics.json`` and the report."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np

from hetdex_cnn.calibration.labelled import Scored, score_pixels, take_scores
from hetdex_cnn.calibration.probability import calibration_for
from hetdex_cnn.calibration.purity import reliability
from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Progress, TableLike, no_progress
from hetdex_cnn.core.errors import InputError, ModelError
from hetdex_cnn.core.notes import collecting, tell
from hetdex_cnn.core.provenance import model_facts, provenance
from hetdex_cnn.core.status import SCORE
from hetdex_cnn.cutouts.inputs import Rows, Selection, select
from hetdex_cnn.cutouts.stream import RunOptions, gather
from hetdex_cnn.cutouts.targets import overlaid
from hetdex_cnn.labels.tables import read_labels
from hetdex_cnn.labels.team import Classes
from hetdex_cnn.model.diagnostics import grad_cam, subsample
from hetdex_cnn.model.ensemble import ModelLike
from hetdex_cnn.model.folder import trained_on
from hetdex_cnn.scoring.columns import Uncertainty
from hetdex_cnn.scoring.tables import read_scores
from hetdex_cnn.survey.catalog import read_catalog
from hetdex_cnn.survey.constants import redshift, regimes
from hetdex_cnn.tableio.overwrite import OutputFolder
from hetdex_cnn.training import metrics
from hetdex_cnn.training.metrics import intervals, recovery, sampling_intervals, table6
from hetdex_cnn.training.repeats import purity_by_model
from hetdex_cnn.training.report import (
    OPTIONAL_FIGURES,
    Evidence,
    pick_examples,
    write_evaluation_report,
    write_purity_report,
)


def evaluate(
    source: Input,
    labels: TableLike,
    output: PathLike | None = None,
    model: ModelLike | Sequence[ModelLike] | None = None,
    *,
    scores: TableLike | list[TableLike] | None = None,
    threshold: float | None = None,
    catalog: TableLike | None = None,
    confirmed: TableLike | None = None,
    add: str | Iterable[str] = (),
    real_classes: Classes = None,
    false_classes: Classes = None,
    detectid: Ids = None,
    device: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> dict[str, Any]:
    """Measure models, or finished scores, against labels, on rows that were not trained on.

    Parameters
    ----------
    source
        A catalog, a detection file or stored cutouts, as for `score`. With ``scores`` it needs no pixels,
        and may be None.
    labels
        A table with ``detectid`` and ``label``, a team's file, or the table of `remeasure`.
    output
        A folder for ``metrics.json``, ``report.html`` and the figures.
    model
        One model, or a list to compare. The report is about the first.
    scores
        Measure these finished scores, such as the published ``p_cnn``. A catalog may be its own table.
    threshold
        The default is each regime's threshold of best F1.
    catalog
        Catalog columns for figure 4, ELiXer and the random forest, if ``source`` has none.
    confirmed
        A table of ids that are all real, such as DESI's, whose recovery is reported.
    add
        ``"uncertainty"`` adds figure C.1, at 1,000 scorings for each of up to 13,000 rows.
    real_classes, false_classes
        Which values of a team's ``vis_class`` are real, and which false.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
    device, jobs, progress
        As for `score`.
    overwrite
        Replace an earlier report in ``output``.

    Returns
    -------
    dict
        What ``metrics.json`` holds: the paper's Table 6 under ``high``, ``low`` and ``combined``, its 95%
        intervals under ``errors``, and each model and baseline under ``comparison``. Repeats give
        instead ``purity``: for each model, that of its best tenth of the rows, two tenths, and so on.

    Examples
    --------
    >>> scores = hetdex_cnn.score("demo/source_catalog.fits", root="demo")
    >>> metrics = hetdex_cnn.evaluate("demo/source_catalog.fits", "demo/truth.fits", scores=scores)
    >>> low, high = metrics["errors"]["combined"]["auc"]
    >>> low < metrics["combined"]["auc"] < high
    True
    """
    chosen = Selection.of(detectid, rows)
    inputs = [source, labels, scores, catalog, confirmed, chosen]
    files = ["metrics.json", *OPTIONAL_FIGURES]
    folder = None if output is None else OutputFolder(output, overwrite, files, inputs=inputs)
    names: list[Any] = (list(model) or [None]) if isinstance(model, list | tuple) else [model]
    extras = {add} if isinstance(add, str) else set(add)
    _check_options(source, scores, len(names), threshold, extras)
    with collecting() as notes:
        given = read_labels(labels, real_classes=real_classes, false_classes=false_classes)
        if given.kind == "repeats" and (threshold is not None or confirmed is not None or extras):
            raise InputError(
                f"{given.table.origin} holds repeats, which give the purity at every tenth of the rows. "
                "`threshold=`, `confirmed=` and `add=` need labels of real and false."
            )
        if scores is None:
            scored = score_pixels(
                source,
                given,
                chosen,
                names,
                catalog,
                RunOptions(device, jobs, None, progress),
                to_calibrate=False,
            )
        else:
            scored = take_scores(source, given, chosen, scores, names[0], catalog)

        options = {
            "source": source,
            "labels": labels,
            "scores": scores,
            "threshold": threshold,
            **vars(chosen),
        }
        record = provenance(options, simulated=scored.made_by["simulated"], **model_facts(scored.made_by))
        record |= {
            "labels": given.meaning,
            "training_rows_known": scored.split_known,
            "left_out": int(np.count_nonzero(~scored.held_out)),
        }
        metrics: dict[str, Any]
        if given.kind == "repeats":
            evidence = None
            metrics = {"n": len(scored.score), "purity": purity_by_model(scored), **record}
        else:
            evidence = Evidence(
                real=given.label[scored.index[scored.held_out]] == 1,
                score=scored.score,
                columns=scored.held_out_columns,
                catalog=scored.whole_catalog() if folder else {},
                curves=scored.model.card.get("curves", []) if scored.model else [],
            )
            metrics = {**_measure(scored, evidence.real, threshold, jobs), **record}
            _check_calibration(scored, evidence, metrics)
            if confirmed is not None:
                evidence.confirmed = _confirmed(source, chosen, confirmed, scores, scored, jobs)
                thresholds = {name: metrics[name]["threshold"] for name in regimes(np.zeros(0))}
                metrics["recovery"] = recovery(*evidence.confirmed[:2], thresholds)
    metrics["notes"] = notes
    if folder:
        if evidence:
            _look_at_pixels(scored, evidence, metrics, "uncertainty" in extras, jobs)
        with folder.writing() as partial:
            (partial / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False))
            if evidence:
                write_evaluation_report(partial, evidence, metrics)
            else:
                write_purity_report(partial, metrics)
    return metrics


def _check_options(
    source: Input, scores: Any, models: int, threshold: float | None, extras: set[str]
) -> None:
    if source is None and scores is None:
        raise InputError("`evaluate` needs an input with pixels, or finished scores in `scores=`.")
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"`threshold=` must be 0 to 1, not {threshold}.")
    if extras - {"uncertainty"}:
        raise InputError("`evaluate` can add only uncertainty.")
    if scores is not None and (extras or models > 1):
        raise InputError(
            "Uncertainty, and a comparison of models, need pixels. They do not go with `scores=`."
        )


def _measure(scored: Scored, real: Array, threshold: float | None, jobs: int | None) -> dict[str, Any]:
    """Table 6 of the first model, and the comparison of all with the baselines."""
    labels, sn = scored.labels, scored.held_out_columns["sn"]
    tables = [table6(real, score, sn, threshold) for score in next(iter(scored.scores.values()))]
    baselines = metrics.baselines(scored.columns, labels.label[scored.index] == 1, scored.held_out, jobs)
    rows = labels.row[scored.index[scored.held_out]]
    family = labels.table.text("family")[rows] if labels.table.find("family") else None
    for name, row in tables[0].items():
        if "undefined" in row:
            tell(f"undefined at {name} S/N are {row['undefined']}")
    return {
        **tables[0],
        "errors": {
            name: sampling_intervals(real[rows], scored.score[rows], tables[0][name]["threshold"])
            for name, rows in regimes(sn).items()
        },
        "threshold_given": threshold is not None,
        "seeds": len(tables),
        **({"intervals": intervals(tables)} if len(tables) > 1 else {}),
        "comparison": {
            name: metrics.compare(real, sn, list(values), family)
            for name, values in (scored.scores | baselines).items()
        },
    }


def _check_calibration(scored: Scored, evidence: Evidence, metrics: dict[str, Any]) -> None:
    """Add the calibration error, if the model is calibrated and the labels are a fair sample."""
    fair = scored.labels.may_calibrate[scored.index[scored.held_out]]
    if scored.model is None or not scored.model.card.get("calibration") or not fair.any():
        return
    try:
        calibration = calibration_for(scored.model, scored.made_by)
        probability = calibration.probabilities(
            np.where(fair, evidence.score, np.nan), evidence.columns
        ).values
    except (InputError, ModelError) as error:
        tell(f"the calibration is not checked. {str(error).rstrip('.')}")
        return
    if (known := np.isfinite(probability)).any():
        evidence.probability = probability
        metrics["calibration"] = calibration.made_of
        metrics["calibration_error"] = reliability(probability[known], evidence.real[known])[3]


def _confirmed(
    source: Input, selection: Selection, confirmed: TableLike, scores: Any, scored: Scored, jobs: int | None
) -> tuple[Array, Array, Array]:
    """Score, S/N and redshift of those of an all-real sample that have a score and were not trained on."""
    table = read_catalog(confirmed, ())
    chosen = dataclasses.replace(selection, detectid=np.unique(table.detectid), shotid=None, where=None)
    with select(table if source is None else source, chosen, ["wave"]) as targets:
        columns = overlaid(targets, [table, *scored.catalogs]).columns
        if scores is None and scored.model is not None:
            batch = gather(targets, scored.model.request, jobs)
            score, seen = scored.model.predict(batch, jobs)[0], trained_on(scored.model, batch)
            score = score if seen is None else np.where(seen, np.nan, score)
        else:
            finished = next(one for one in read_scores(scores) if SCORE in one.columns)
            score = np.where(targets.row >= 0, finished.for_ids(targets.detectid)[SCORE], np.nan)
    keep = np.isfinite(score)
    if not keep.all():
        tell(
            f"{np.count_nonzero(~keep):,} confirmed sources were trained on, unscored or not in the "
            f"input, and are left out"
        )
    return score[keep], columns["sn"][keep], redshift(columns["wave"])[keep]


def _look_at_pixels(
    scored: Scored, evidence: Evidence, metrics: dict[str, Any], with_scatter: bool, jobs: int | None
) -> None:
    """Add what only the cutouts can show: examples with their maps, and the scatter under noise."""
    if scored.model is None or scored.cutouts is None:
        return
    sn = evidence.columns["sn"]
    rows, outcomes = pick_examples(evidence, metrics)
    evidence.examples = grad_cam(scored.model, scored.cutouts[rows], jobs), outcomes
    if with_scatter:
        rows = subsample(sn)
        Uncertainty().check(scored.model, sn[rows], True, jobs)
        evidence.scatter = sn[rows], Uncertainty().compute(scored.model, scored.cutouts[rows], jobs)
