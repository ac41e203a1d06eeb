"""From labelled cutouts to a model folder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from hetdex_cnn.calibration.labelled import labelled_rows, load_sample
from hetdex_cnn.calibration.probability import calibrate_on_labels
from hetdex_cnn.core.aliases import Ids, Input, PathLike, Progress, TableLike, no_progress
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import tell
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.resume import FinishedWork
from hetdex_cnn.cutouts.inputs import Rows, Selection
from hetdex_cnn.injection.stored import refuse_as_training
from hetdex_cnn.labels.tables import read_labels
from hetdex_cnn.labels.team import Classes
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.folder import CONTENTS
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.tableio.overwrite import OutputFolder
from hetdex_cnn.training.fitting import usual_settings
from hetdex_cnn.training.recipe import Recipe
from hetdex_cnn.training.run import run_training
from hetdex_cnn.training.schedule import make_plan, training_device


def train(
    source: Input,
    labels: TableLike,
    output: PathLike,
    *,
    arch: str | None = None,
    recipe: Recipe | str | None = None,
    settings: Mapping[str, Any] | None = None,
    max_epochs: int | None = None,
    seed: int = 0,
    seeds: int = 1,
    init: ModelLike | None = None,
    real_classes: Classes = None,
    false_classes: Classes = None,
    detectid: Ids = None,
    device: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Model:
    """Train an ensemble, write its folder, and return it. A killed run's finished folds are reused.

    Parameters
    ----------
    source
        What holds or lists the labelled detections.
    labels
        A table of ``detectid``, ``label`` (1 or 0) and, if ``source`` lacks it, ``sn``; or a
        team's file of ``vis_class``, such as `review`'s page gives; or the table of `remeasure`.
    output
        The model's folder.
    arch
        ``"paper"`` (the default) or ``"fibers"``.
    recipe
        A `Recipe`, ``"paper"`` or ``"tuned"``. The default is ``"paper"`` for the paper's network, and
        else ``"tuned"``.
    settings
        Fields of `Recipe`, and the network's ``dropout``, ``slope``, ``channels``, ``hidden``,
        ``kernel1`` and ``kernel2``, to lay over the recipe.
    max_epochs
        The most epochs for a fold.
    seed
        The same seed gives the same split and weights, on any number of cores.
    seeds
        Train this many ensembles on the same split, for intervals. The first is the model.
    init
        A model whose weights to start from. The card's ``tuning`` then compares the two on the test rows.
    real_classes, false_classes
        For a team's file, the values of ``vis_class`` that mean real and false: see `make_labels`.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
    device
        A torch device. The default is a GPU if there is one.
    overwrite
        Replace a model that is in ``output``.
    jobs
        The cores to use. The default is all that are allowed.
    progress
        Called with the epochs done and their greatest number.

    Returns
    -------
    Model

    Examples
    --------
    >>> quick = hetdex_cnn.Recipe(max_epochs=1, folds=2)
    >>> catalog, truth = "demo/source_catalog.fits", "demo/truth.fits"
    >>> model = hetdex_cnn.train(catalog, truth, "quick_model", recipe=quick, root="demo", where="sn < 5.2")
    >>> len(model.networks)
    2
    """
    selection = Selection.of(detectid, rows)
    folder = OutputFolder(output, overwrite, CONTENTS, inputs=[source, labels, init, selection])
    for given in (source, labels, selection.cutouts):
        refuse_as_training(given)
    settings = dict(settings or {})
    if max_epochs is not None:
        settings["max_epochs"] = max_epochs
    labelled = read_labels(labels, real_classes=real_classes, false_classes=false_classes)
    if labelled.label.min() == labelled.label.max():
        raise InputError(f"{labelled.table.origin} has one class only: every label is {labelled.label[0]:g}.")

    checkpoints = FinishedWork(folder.path)
    runs_on = training_device(device)
    with usual_settings(runs_on):
        plan = make_plan(
            arch=arch, recipe=recipe, settings=settings, seed=seed, seeds=seeds, init=init, device=runs_on
        )
        with labelled_rows(source, labelled, selection) as targets:
            sample = load_sample(targets, labelled, plan.untrained.request, jobs)
        training = run_training(plan, sample, checkpoints, jobs, progress)

        options = {"source": source, "labels": labels, "init": plan.start and plan.start.name}
        card = provenance(
            options | vars(selection),
            simulated=sample.cutouts.simulated,
            simulation=sample.cutouts.simulation,
            stored_as="model",
        )
        card |= training.describe()
        with folder.writing() as partial:
            test, score = training.test, training.test_scores[0]
            card["calibration"] = None
            if why_not := training.why_not_calibrate:
                tell(f'the model has no calibration for `add="prob"`: {why_not}')
            else:
                card["calibration"] = calibrate_on_labels(
                    partial, score, labelled, test.index, test.columns, card
                )
            training.write(partial, card)
    checkpoints.discard()
    for note in card.get("tuning", {}).get("notes", ()):
        tell(note)
    return load_model(folder.path)
