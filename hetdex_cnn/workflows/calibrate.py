"""A copy of a model that can give probabilities."""

from __future__ import annotations

import dataclasses
import logging
import os
import shutil
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Ids, Input, PathLike, Progress, Shots, TableLike, no_progress
from hetdex_cnn.cutouts.batch import Cutouts
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.stream import gather
from hetdex_cnn.errors import InputError
from hetdex_cnn.labels.tables import read_labels
from hetdex_cnn.labels.team import Classes
from hetdex_cnn.model import folder as stored
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.familiarity import fit_limits
from hetdex_cnn.model.inputs import standardise
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.provenance import provenance
from hetdex_cnn.release.selection import CUT_COLUMNS, cuts_passed
from hetdex_cnn.report.classification import reliability_figure
from hetdex_cnn.report.drawing import own_style, save
from hetdex_cnn.scores.probability import describe, labelled_calibration
from hetdex_cnn.scores.run import RunOptions, choose_model
from hetdex_cnn.stats.calibration import KINDS, Calibration
from hetdex_cnn.stats.estimate import thinned
from hetdex_cnn.stats.measurements import COLUMNS
from hetdex_cnn.survey.catalog import read_catalog
from hetdex_cnn.workflows.labelled import Scored, score_pixels, take_scores
from hetdex_cnn.workflows.outputs import OutputFolder

log = logging.getLogger(__name__)

#: Of a larger catalog, this many rows are scored to give a calibration from injections its own shares.
_MOST_FOR_OWN_SHARES = 20_000


def calibrate(
    source: Input,
    labels: TableLike | None = None,
    output: PathLike | None = None,
    model: ModelLike | None = None,
    *,
    scores: TableLike | list[TableLike] | None = None,
    injected: PathLike | None = None,
    catalog: TableLike | None = None,
    real_classes: Classes = None,
    false_classes: Classes = None,
    detectid: Ids = None,
    shotid: Shots | None = None,
    where: str | None = None,
    root: PathLike | None = None,
    shots: PathLike | None = None,
    cutouts: Input = None,
    selection: Selection | None = None,
    device: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> Model:
    """Write a copy of a model that is calibrated, so that its scores give probabilities.

    The sample must not have been chosen by its scores, or by how its cutouts look. Rows that the model
    trained on are left out. Status bit 32 then marks cutouts that are unlike the sample.

    Parameters
    ----------
    source
        A catalog, a detection file or stored cutouts, as for `score`. With ``scores`` it needs no pixels,
        and may be None if the score table or the labels have ``sn``.
    labels
        A table with ``label``, a team's file, or all the volunteers' ``dee_prob``. The probability is then
        that of such a label.
    output
        The new model's folder.
    model
        As for `load_model`.
    scores
        Calibrate these finished scores, such as the published ``p_cnn``. Without ``model`` the folder has
        no weights: it serves `make_release`, and `annotate` with ``scores``.
    injected
        In place of ``labels``: a file from `inject`, made in the shots of ``source``. Its planted lines,
        negative peaks and artifacts are the three classes.
    catalog
        A catalog of the same rows, if ``source`` is none. It tells which of them a release would keep.
    real_classes, false_classes
        Which values of a team's ``vis_class`` are real, and which false.
    detectid, shotid, where, root, shots, cutouts, selection
        Which rows to take, and where their pixels are: see `Selection`.
    device, jobs, progress
        As for `score`.
    overwrite
        Replace an earlier model in ``output``.

    Returns
    -------
    Model
        The new model. ``card["calibration"]`` describes its calibration.

    Examples
    --------
    >>> model = hetdex_cnn.calibrate("demo/source_catalog.fits", "demo/truth.fits", "my_model", root="demo")
    >>> model.card["calibration"]["measurements"]
    ['sn', 'wave', 'linewidth', 'continuum_sn', 'fiber_share']
    """
    chosen = Selection.of(
        selection, detectid=detectid, shotid=shotid, where=where, root=root, shots=shots, cutouts=cutouts
    )
    if output is None:
        raise InputError("`output=` must name the new model's folder.")
    inputs = [source, labels, scores, catalog, chosen, model or os.environ.get("HETDEX_CNN_MODEL")]
    path = OutputFolder(output, overwrite, stored.CONTENTS, inputs=inputs)
    options = {"source": source, "labels": labels, "scores": scores, "injected": injected, "catalog": catalog}
    options |= vars(chosen)
    if injected is not None:
        if source is None or any(value is not None for value in (labels, scores, catalog)):
            raise InputError("`injected=` needs an input, and takes no `labels=`, `scores=` or `catalog=`.")
        _write(
            path,
            *_from_injections(source, chosen, injected, model, RunOptions(device, jobs, None, progress)),
            options,
        )
        return load_model(path.path)
    if labels is None or (source is None and scores is None):
        raise InputError("`calibrate` needs an input or `scores=`, with `labels=` or `injected=`.")
    fair = read_labels(
        labels, soft=True, real_classes=real_classes, false_classes=false_classes
    ).for_calibration()
    if scores is None:
        scored = score_pixels(
            source,
            fair,
            chosen,
            [model],
            catalog,
            RunOptions(device, jobs, None, progress),
            to_calibrate=True,
        )
    else:
        scored = take_scores(source, fair, chosen, scores, model, catalog)
    for note in scored.notes:
        log.log(note.level, "%s", note)
    nameless = Model(scored.made_by["model"], [], {"model_sha256": scored.made_by["model_sha256"]})
    _write(path, scored.model or nameless, _from_labels(scored, chosen.where), scored.cutouts, options)
    return load_model(path.path)


def _from_labels(scored: Scored, where: str | None) -> Calibration:
    index, columns = scored.index[scored.held_out], scored.held_out_columns
    ids = scored.labels.detectid[index]
    # The label table, and at last the input's own columns, may know of a cut that no catalog does.
    others = [
        read_catalog(table, CUT_COLUMNS) for table in (scored.labels.table, {"detectid": ids, **columns})
    ]
    cuts = cuts_passed(ids, [*scored.catalogs, *others])
    if where is not None:
        cuts[where] = np.ones(len(ids), bool)  # a release with the same condition is then followed
    calibration = labelled_calibration(
        scored.score, scored.labels, index, columns, scored.made_by["simulated"], cuts
    )
    for regime in {"low", "high"} - set(calibration.regimes):
        log.warning("too few rows of a class at %s S/N, which stays uncalibrated", regime)
    return calibration


def _from_injections(
    source: Input, selection: Selection, injected: PathLike, name: ModelLike | None, how: RunOptions
) -> tuple[Model, Calibration, Cutouts]:
    """The model; its calibration from the injections; and some of the catalog's usable cutouts.

    Templates have no shares of their own, so those of the catalog are fitted now, and kept for inputs of a
    few rows. That also refuses templates of which the catalog is no mixture.
    """
    from hetdex_cnn.scores.injected import injected_calibration

    with select(source, selection) as targets:
        model = choose_model(targets, name, how.device)
        calibration, notes = injected_calibration(injected, model, targets, how)
        some = targets[thinned(np.arange(len(targets)), _MOST_FOR_OWN_SHARES)]
        batch, columns = gather(some, model.request, how.jobs, None, how.progress), some.columns(*COLUMNS)
    score = model.predict(batch, how.jobs)[0]
    estimate = calibration.estimate(score, columns)
    for note in notes + describe(estimate, calibration.simulated, batch.simulated):
        log.log(note.level, "%s", note)
    return model, dataclasses.replace(calibration, own_fit=estimate.record), batch[np.isfinite(score)]


@own_style()
def _write(
    path: OutputFolder, model: Model, calibration: Calibration, seen: Cutouts | None, options: dict[str, Any]
) -> None:
    """Write the calibrated copy. ``seen`` are cutouts of the kind that it is to count as familiar."""
    record = provenance(options, simulated=calibration.simulated, stored_as="model")
    card = {
        **record,
        "simulated": False,  # of the weights' training, unless their own card says otherwise
        **model.card,
        "format_version": record["format_version"],
        "calibrated_on": {**record, "rows": len(calibration.score), "model": model.name},
    }
    if seen is not None:
        card["familiar"] = fit_limits(standardise(seen.images)[0])
    with path.writing() as partial:
        card["calibration"] = calibration.save(partial)
        stored.write_model(partial, dataclasses.replace(model, card=card))
        figure = reliability_figure(
            calibration.own_probabilities(),
            calibration.membership[0],
            calibration.measured["sn"],
            KINDS[calibration.kind][0],
        )
        figure.suptitle(f"On its own sample: {calibration.made_of}", fontsize=10, parse_math=False, wrap=True)
        save(figure, partial / stored.RELIABILITY, calibration.simulated)
        for name in (stored.SPLIT, stored.SCATTER, stored.SEEDS):
            if model.folder and (original := model.folder / name).exists():
                (shutil.copytree if original.is_dir() else shutil.copyfile)(original, partial / name)
