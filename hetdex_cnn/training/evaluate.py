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
from hetdex_cnn.core.notes import collecting, tell, warn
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
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.scoring.columns import Uncertainty
from hetdex_cnn.scoring.tables import read_scores
from hetdex_cnn.survey.catalog import read_catalog
from hetdex_cnn.survey.constants import redshift, regimes
from hetdex_cnn.tableio.overwrite import OutputFolder
from hetdex_cnn.training.answers import answer_on_labels, answer_on_repeats
from hetdex_cnn.training.metrics import (
    above_a_cut,
    auc_leads,
    baselines,
    compare,
    cut_at,
    intervals,
    recovery,
    sampling_intervals,
    table6,
)
from hetdex_cnn.training.repeats import loss_leads, purity_by_model
from hetdex_cnn.training.report import (
    OPTIONAL_FIGURES,
    Evidence,
    ModelEvidence,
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

    Rows that look cut on the score, as the public source table is, give only a precision.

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
        One model, or a list to compare on the same rows.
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
        What ``metrics.json`` holds: the ``answer`` in words; the first model's Table 6 under ``high``,
        ``low`` and ``combined``, with its 95% intervals under ``errors``; the same for each model under
        ``models``; and each model and baseline under ``comparison``. Repeats give instead ``purity``: for
        each model, that of its best tenth of the rows, two tenths, and so on. Several models add the
        ``best``, and its ``lead`` over each other one, with the paired standard error.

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
            if len(names) > 1:
                metrics |= loss_leads(scored)
            answer = answer_on_repeats(metrics)
        else:
            each = _by_model(scored, names, device)
            evidence = _evidence(scored, each, with_catalog=folder is not None)
            cut = _find_cut(_published(scored) if scores is None else scored.score, threshold)
            tables = {name: _table(one, evidence.real, threshold, cut) for name, one in each.items()}
            for name, one in each.items():
                drawn, table = evidence.models[name], tables[name]
                _check_calibration(one, evidence.real, drawn, table)
                if confirmed is not None:
                    drawn.confirmed = _confirmed(source, chosen, confirmed, scores, one, jobs)
                    table["recovery"] = _recovery(*drawn.confirmed[:2], table, cut)
            metrics = {**next(iter(tables.values())), "models": tables, "cut_at": cut, **record}
            metrics["threshold_given"] = threshold is not None
            metrics |= _compare(scored, evidence.real, jobs) if cut is None else {"comparison": {}}
            answer = answer_on_labels(metrics)
    metrics = {"answer": answer, **metrics, "notes": list(dict.fromkeys(notes))}
    if folder:
        if evidence:
            _look_at_pixels(each, evidence, metrics, "uncertainty" in extras, jobs)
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


def _by_model(scored: Scored, names: Sequence[Any], device: str | None) -> dict[str, Scored]:
    """The same rows, as each model alone scored them."""
    each = {}
    for number, (name, seeds) in enumerate(scored.scores.items()):
        each[name] = dataclasses.replace(scored, scores={name: seeds})
        if number > 0:
            model = load_model(names[number], device=device, simulated=scored.made_by["simulated"])
            each[name].model, each[name].made_by = model, scored.made_by | model.facts
    return each


def _evidence(scored: Scored, each: dict[str, Scored], with_catalog: bool) -> Evidence:
    real = scored.labels.label[scored.index] == 1
    return Evidence(
        real=real[scored.held_out],
        columns=scored.held_out_columns,
        labelled=(real, scored.columns),
        catalog=scored.whole_catalog() if with_catalog else {},
        models={
            name: ModelEvidence(one.score, one.model.card.get("curves", []) if one.model else [])
            for name, one in each.items()
        },
    )


def _published(scored: Scored) -> Array:
    """The scores that a catalog itself gives to the labelled rows, less its placeholders of 0 and 1."""
    for catalog in scored.catalogs:
        if (score := catalog.read("p_cnn")) is not None:
            labelled = np.isin(catalog.detectid, scored.labels.detectid[scored.index])
            return score[labelled & (score > 0) & (score < 1)]
    return np.zeros(0)


def _find_cut(score: Array, threshold: float | None) -> float | None:
    """Where finished scores were cut, if they were, with a warning of what that hides."""
    if (cut := cut_at(score)) is None:
        return None
    warn(
        f"none of the {len(score):,} labelled rows scores below {cut:g}, so they look cut on the score, as "
        "the public source table is. They give no recall, F1, accuracy, AUC or AUPRC. For those, give "
        "scores and labels from before the cut, such as the public detection table's"
    )
    if threshold is not None and threshold < cut:
        warn(f"the threshold of {threshold:g} lies below that cut, so the precision is given at {cut:g}")
    return cut


def _table(scored: Scored, real: Array, threshold: float | None, cut: float | None) -> dict[str, Any]:
    """One model's Table 6, with its intervals from the number of rows and, if it has several, of seeds."""
    sn, ((model, seeds),) = scored.held_out_columns["sn"], scored.scores.items()
    if cut is not None:
        threshold = max(threshold or 0, cut)
    tables = [table6(real, score, sn, threshold) for score in seeds]
    table, errors = tables[0], {}
    for name, rows in regimes(sn).items():
        if cut is not None:
            table[name] = above_a_cut(table[name], cut)
        elif "undefined" in table[name]:
            tell(f"for {model}, undefined at {name} S/N are {table[name]['undefined']}")
        found = sampling_intervals(real[rows], scored.score[rows], table[name]["threshold"])
        errors[name] = {key: ends for key, ends in found.items() if table[name][key] is not None}
    over_seeds = {"intervals": intervals(tables)} if len(tables) > 1 else {}
    return {**table, "errors": errors, "seeds": len(tables), **over_seeds}


def _compare(scored: Scored, real: Array, jobs: int | None) -> dict[str, Any]:
    """All models beside the baselines and, if there are several, the best one's lead."""
    labels, sn = scored.labels, scored.held_out_columns["sn"]
    simpler = baselines(scored.columns, labels.label[scored.index] == 1, scored.held_out, jobs)
    rows = labels.row[scored.index[scored.held_out]]
    family = labels.table.text("family")[rows] if labels.table.find("family") else None
    comparison = {
        name: compare(real, sn, list(seeds), family) for name, seeds in (scored.scores | simpler).items()
    }
    firsts = {name: seeds[0] for name, seeds in scored.scores.items()}
    return {"comparison": comparison, **(auc_leads(real, firsts, sn) if len(firsts) > 1 else {})}


def _check_calibration(scored: Scored, real: Array, drawn: ModelEvidence, table: dict[str, Any]) -> None:
    """Add the calibration error, if the model is calibrated and the labels are a fair sample."""
    fair = scored.labels.may_calibrate[scored.index[scored.held_out]]
    if scored.model is None or not scored.model.card.get("calibration") or not fair.any():
        return
    try:
        calibration = calibration_for(scored.model, scored.made_by)
        probability = calibration.probabilities(
            np.where(fair, scored.score, np.nan), scored.held_out_columns
        ).values
    except (InputError, ModelError) as error:
        tell(f"the calibration of {scored.model.name} is not checked. {str(error).rstrip('.')}")
        return
    if (known := np.isfinite(probability)).any():
        drawn.probability = probability
        table["calibration"] = calibration.made_of
        table["calibration_error"] = reliability(probability[known], real[known])[3]


def _recovery(score: Array, sn: Array, table: dict[str, Any], cut: float | None) -> dict[str, Any]:
    """The recovery of confirmed sources. It is a recall, so a cut leaves it undefined."""
    thresholds = {name: table[name]["threshold"] if cut is None else None for name in regimes(sn)}
    return recovery(score, sn, thresholds)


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
    each: dict[str, Scored], evidence: Evidence, metrics: dict[str, Any], with_scatter: bool, jobs: int | None
) -> None:
    """Add what only the cutouts can show: the first model's examples, and the scatter under noise."""
    sn = evidence.columns["sn"]
    for name, scored in each.items():
        if scored.model is None or scored.cutouts is None:
            return
        if evidence.examples is None:
            rows, outcomes = pick_examples(evidence.real, scored.score, sn, metrics)
            evidence.examples = grad_cam(scored.model, scored.cutouts[rows], jobs), outcomes
        if with_scatter:
            rows = subsample(sn)
            Uncertainty().check(scored.model, sn[rows], True, jobs)
            scatter = Uncertainty().compute(scored.model, scored.cutouts[rows], jobs)
            evidence.models[name].scatter = sn[rows], scatter
