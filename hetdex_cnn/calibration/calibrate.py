"""A copy of a model that can give probabilities."""

from __future__ import annotations

import dataclasses
import itertools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from matplotlib.figure import Figure

from hetdex_cnn.calibration.labelled import Scored, score_pixels, take_scores
from hetdex_cnn.calibration.probability import labelled_calibration
from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE, reliability
from hetdex_cnn.calibration.sample import KINDS, Calibration, Probabilities
from hetdex_cnn.calibration.stored import save_calibration
from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Progress, TableLike, no_progress
from hetdex_cnn.core.arrays import groups, wilson_interval
from hetdex_cnn.core.drawing import (
    COLOURS,
    GREY,
    REGIME_NAMES,
    finish,
    own_style,
    panels,
    save,
)
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import tell
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.cutouts.inputs import Rows, Selection
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.labels.tables import read_labels
from hetdex_cnn.labels.team import Classes
from hetdex_cnn.model import folder as stored
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.inputs import fit_limits, standardise
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.survey.catalog import read_catalog
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.survey.selection import CUT_COLUMNS, cuts_passed
from hetdex_cnn.tableio.overwrite import OutputFolder

#: Trained rows that no test rows stand for may simply be left out, if they are under this share of the
#: sample.
_HARMLESS = 0.01


def calibrate(
    source: Input,
    labels: TableLike | None = None,
    output: PathLike | None = None,
    model: ModelLike | None = None,
    *,
    scores: TableLike | list[TableLike] | None = None,
    complete: bool = False,
    catalog: TableLike | None = None,
    real_classes: Classes = None,
    false_classes: Classes = None,
    detectid: Ids = None,
    device: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Model:
    """Write a copy of a model that is calibrated, so that its scores give probabilities.

    The sample must be a random one of the catalog that it is to serve. Rows that the model trained on are
    left out, and its test rows stand for them. Status bit 32 then marks cutouts that are unlike the sample.

    Parameters
    ----------
    source
        A catalog, a detection file or stored cutouts, as for `score`. With ``scores`` it needs no pixels,
        and may be None if the score table or the labels have ``sn``.
    labels
        The table of `remeasure`. Or a table with ``label``, a team's file, or all the volunteers'
        ``dee_prob``: the probability is then that of such a label.
    output
        The new model's folder.
    model
        As for `load_model`.
    scores
        Calibrate these finished scores, such as the published ``p_cnn``. Without ``model`` the folder has
        no weights: it serves `make_release`, and `annotate` with ``scores``.
    complete
        Declares that the labels are a complete follow-up of a random sample: each row was found to be real
        or found to be false. Only then, for repeats, or for the simulator's truth, does a release state a
        purity.
    catalog
        A catalog of the same rows, if ``source`` is none. It tells which of them a release would keep.
    real_classes, false_classes
        Which values of a team's ``vis_class`` are real, and which false.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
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
    ['sn', 'wave', 'linewidth', 'chi2', 'continuum_sn', 'fiber_share', 'noise']
    """
    chosen = Selection.of(detectid, rows)
    if output is None:
        raise InputError("`output=` must name the new model's folder.")
    inputs = [source, labels, scores, catalog, chosen, model or os.environ.get("HETDEX_CNN_MODEL")]
    folder = OutputFolder(output, overwrite, stored.CONTENTS, inputs=inputs)
    options = {"source": source, "labels": labels, "scores": scores, "catalog": catalog, **vars(chosen)}
    if labels is None or (source is None and scores is None):
        raise InputError("`calibrate` needs `labels=`, with an input or `scores=`.")
    fair = read_labels(labels, soft=True, real_classes=real_classes, false_classes=false_classes)
    fair = (fair.declared_complete() if complete else fair).for_calibration()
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
    with folder.writing() as partial:
        write_calibrated(partial, scored, chosen.where, options)
    return load_model(folder.path)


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
    weight = _fair_weights(scored)[scored.held_out]
    return labelled_calibration(scored.score, scored.labels, index, columns, scored.made_by, weight, cuts)


def _fair_weights(scored: Scored) -> Array:
    """For how many rows each must stand, once those that the model trained on are gone.

    Training labels are mostly the clear cases, so the other rows alone are no fair sample. But the model's
    test set is a random part of those same labels, in each class and regime of S/N, and can stand for them.
    Where it cannot, as for the rows of the model that this one started from, their whole shots go.
    """
    weight, fold = np.ones(len(scored.index)), scored.fold
    if fold is None:
        return weight
    is_lost, label = fold == -1, np.nan_to_num(scored.labels.label[scored.index])
    for rows in groups(2 * label.round() + regimes(scored.columns["sn"])["high"]):
        tests, trained = rows[fold[rows] == 0], rows[fold[rows] > 0]
        if len(tests):
            weight[tests] += len(trained) / len(tests)
        else:
            is_lost[trained] = True
    if is_lost.mean() > _HARMLESS:
        shotid = scored.columns["shotid"]
        weight[np.isin(shotid, shotid[is_lost])] = 0
        if not weight.any():
            raise InputError(
                f"The model trained on {is_lost.sum():,} of these rows, and without them the others are no "
                f"fair sample. Calibrate on shots that it has not trained on."
            )
        tell(f"{np.sum(weight == 0):,} rows are left out, with the shots that the model trained on")
    return weight


@own_style()
def write_calibrated(folder: Path, scored: Scored, where: str | None, options: dict[str, Any]) -> None:
    """Fill a folder with a copy of the scores' model, calibrated on them. ``where`` chose their rows."""
    model = scored.model or Model(
        scored.made_by["model"], [], {"model_sha256": scored.made_by["model_sha256"]}
    )
    calibration, seen = _from_labels(scored, where), scored.cutouts
    record = provenance(options, simulated=bool(calibration.simulations), stored_as="model")
    card = {
        **record,
        "simulated": False,  # of the weights' training, unless their own card says otherwise
        **model.card,
        "format_version": record["format_version"],
        "calibrated_on": {**record, "rows": len(calibration.score), "model": model.name},
    }
    if seen is not None:
        card["familiar"] = fit_limits(standardise(seen.images)[0])
    card["calibration"] = save_calibration(calibration, folder)
    stored.write_model(folder, dataclasses.replace(model, card=card))
    own = Probabilities(calibration, calibration.variables(calibration.score, calibration.measured), ())
    sn = calibration.measured.get("sn", np.full(len(own.values), np.nan))
    label, meaning = calibration.label, KINDS[calibration.kind].real_means
    if calibration.kind == "repeats":  # a row's chance of being real, once its repeat is known
        label = own.values * label / (own.values * label + (1 - own.values) * (1 - label))
        meaning = "real, given each repeat"
    figure = reliability_figure({model.name: own.values}, label, sn, meaning)
    figure.suptitle(f"On its own sample: {calibration.made_of}", fontsize=10, parse_math=False, wrap=True)
    save(figure, folder / stored.RELIABILITY, record["simulated"])
    for name in (stored.SPLIT, stored.SCATTER, stored.SEEDS):
        if model.folder and (original := model.folder / name).exists():
            (shutil.copytree if original.is_dir() else shutil.copyfile)(original, folder / name)


@own_style()
def reliability_figure(
    probabilities: Mapping[str, Array], real: Array, sn: Array, meaning: str = "labelled real"
) -> Figure:
    """For each model, the share of each well-filled bin that is ``meaning``, with its 95% interval."""
    figure, axes = panels(1, 2, 8, 4)
    for ax, name in zip(axes, ("high", "low"), strict=True):
        ax.plot([0, 1], [0, 1], color=GREY, ls=":")
        for (model, probability), colour in zip(probabilities.items(), itertools.cycle(COLOURS)):
            rows = regimes(sn)[name] & np.isfinite(probability)
            if rows.sum() >= FEWEST_FOR_A_RATE:
                expected, observed, count, error = reliability(probability[rows], real[rows])
                shown, label = count >= FEWEST_FOR_A_RATE, f"{model}: calibration error {error:.3f}"
                bars = np.abs(np.array(wilson_interval(observed, count)) - observed)[:, shown]
                ax.errorbar(
                    expected[shown], observed[shown], bars, color=colour, marker="o", ms=4, label=label
                )
        ax.set(xlim=(0, 1), ylim=(0, 1))
        finish(ax, "cnn_prob", f"share {meaning}", REGIME_NAMES[name], "upper left")
    return figure
