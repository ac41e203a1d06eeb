"""The column ``cnn_prob``: which calibration may serve which scores."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.calibration.repeats import RepeatFit
from hetdex_cnn.calibration.sample import COLUMNS, Calibration
from hetdex_cnn.calibration.stored import calibration_of, save_calibration
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError, ModelError
from hetdex_cnn.core.notes import tell
from hetdex_cnn.core.provenance import PROBABILITY_FIT, UNKNOWN, settings_of
from hetdex_cnn.core.status import PROBABILITY
from hetdex_cnn.labels.tables import REPEAT_DEPTH, REPEAT_SN
from hetdex_cnn.scoring.columns import CatalogColumn, ColumnEstimate

if TYPE_CHECKING:
    from hetdex_cnn.labels.tables import Labels
    from hetdex_cnn.model.ensemble import Model


class ForeignScoresError(ModelError):
    """A simulator's calibration was offered for scores that its model is not known to have made."""


def calibration_for(model: Model, made_by: Mapping[str, Any]) -> Calibration:
    """The model's calibration, if it may serve scores that have this provenance.

    The user can vouch that scores of unknown origin are a model's. But a simulated sample says nothing
    of published scores, so there the scores must show it, unless they are as nameless as those that were
    calibrated.
    """
    calibration, weights = calibration_of(model), made_by.get("model_sha256", UNKNOWN)
    if calibration.simulations and weights != model.sha256:
        maker = "an unknown model" if weights == UNKNOWN else f"the model {made_by.get('model')}"
        raise ForeignScoresError(
            f"{model.name} is calibrated on simulated data, and these scores come from {maker}. Calibrate "
            "the scores themselves: `hetdex-cnn calibrate` takes `scores=`."
        )
    calibration.require_serves(bool(made_by.get("simulated")), settings_of(made_by))
    return calibration


class Probability(CatalogColumn):
    """``add="prob"``."""

    name = PROBABILITY
    measurements = COLUMNS

    def compute(self, model: Model, score: Array, sn: Array) -> Array:
        return calibration_of(model).probabilities(score, {"sn": sn}).values

    def estimate(
        self, model: Model, score: Array, columns: Mapping[str, Array], made_by: Mapping[str, Any]
    ) -> ColumnEstimate:
        made = calibration_for(model, made_by).probabilities(score, columns)
        return ColumnEstimate(made.values, {PROBABILITY_FIT: made.record}, made.notes)


def fit_repeats(
    labels: Labels, rows: Array, columns: Mapping[str, Array], score: Array | None = None
) -> RepeatFit:
    """For some ``rows`` of a table of repeats, with the columns and perhaps the scores of the same rows."""
    return RepeatFit.of(labels.column(REPEAT_SN)[rows], labels.column(REPEAT_DEPTH)[rows], columns, score)


def labelled_calibration(
    score: Array,
    labels: Labels,
    rows: Array,
    columns: Mapping[str, Array],
    origin: Mapping[str, Any],
    weight: Array | float = 1,
    cuts: Mapping[str, Array] | None = None,
) -> Calibration:
    """The calibration from some ``rows`` of the labels, with the scores and columns of the same rows.

    ``origin`` is the provenance of their pixels.
    """
    repeats = fit_repeats(labels, rows, columns, score) if labels.kind == "repeats" else None
    return Calibration.of(
        score,
        labels.label[rows] if repeats is None else repeats.evidence,
        columns,
        kind=labels.kind,
        source=f"{os.path.basename(labels.table.origin)}, with {labels.meaning}",
        weight=np.asarray(weight * labels.may_calibrate[rows], float),
        cuts=cuts,
        simulations=[settings_of(origin)] if origin["simulated"] else [],
        doubt=None if repeats is None else repeats.doubt,
    )


def calibrate_on_labels(
    folder: Path,
    score: Array,
    labels: Labels,
    rows: Array,
    columns: Mapping[str, Array],
    origin: Mapping[str, Any],
) -> dict[str, Any] | None:
    """Save a `labelled_calibration` in a new model's folder, and return its description.

    If the labels give none, that is logged and the result is None.
    """
    try:
        if not labels.may_calibrate[rows].any():
            raise InputError(f"Of its labels, {labels.why_not_calibrate}.")
        return save_calibration(labelled_calibration(score, labels, rows, columns, origin), folder)
    except InputError as error:
        tell(f'the model has no calibration for `add="prob"`. {error}')
        return None
