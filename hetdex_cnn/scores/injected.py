"""Scores of injections, and the calibration that they give."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.aliases import Array, PathLike
from hetdex_cnn.column_names import SCORE
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.errors import InputError
from hetdex_cnn.injection import mix
from hetdex_cnn.injection.stored import Injections
from hetdex_cnn.injection.templates import CLASSES, make_templates, suitable_trials
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.scores.run import RunOptions, score_targets
from hetdex_cnn.stats.calibration import Calibration
from hetdex_cnn.stats.estimate import thinned
from hetdex_cnn.summary import Note, Summary

#: So many of the catalog's rows are enough to fit the templates' proportions.
_MOST_CATALOG_ROWS = 20_000


def score_trials(injections: Injections, detectid: Array, model: Model, options: RunOptions) -> Array:
    """The scores of some of the detected trials."""
    with select(injections.path, Selection(detectid)) as targets:
        return score_targets(targets, model, [], options, Summary())[SCORE]


def injected_calibration(
    injected: PathLike, model: Model, catalog: Targets, options: RunOptions
) -> tuple[Calibration, list[Note]]:
    """The calibration of ``model`` for a catalog's rows, from the trials in its shots, and notes on it."""
    injections = Injections.read(injected)
    if injections.simulated != catalog.simulated:
        raise InputError(f"Of {injections.path} and the catalog, only one is marked as simulated.")
    trials, notes = suitable_trials(
        injections, catalog.detectid, catalog.shotid, catalog.columns("wave")["wave"]
    )
    score = score_trials(injections, trials["detectid"], model, options)
    some = catalog[thinned(np.arange(len(catalog)), _MOST_CATALOG_ROWS)]
    catalog_score = score_targets(some, model, [], options, Summary())[SCORE]
    templates = make_templates(trials, score, some.columns(*mix.COLUMNS) | {SCORE: catalog_score})
    calibration = Calibration.from_templates(
        templates.score,
        templates.member,
        templates.columns,
        classes=CLASSES,
        made_of=templates.made_of,
        simulated=injections.simulated,
        variants=templates.variants,
    )
    return calibration, notes
