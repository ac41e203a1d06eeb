"""The column ``cnn_prob``: which calibration may serve which scores, and pinned shares."""

from __future__ import annotations

import dataclasses
import json
import logging
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hetdex_cnn.aliases import Array, TableLike
from hetdex_cnn.column_names import PROBABILITY, PROBABILITY_FIT
from hetdex_cnn.errors import InputError, ModelError
from hetdex_cnn.provenance import UNKNOWN
from hetdex_cnn.scores.extra_columns import CatalogColumn, ColumnEstimate
from hetdex_cnn.stats.calibration import KINDS, Calibration, calibration_of
from hetdex_cnn.stats.estimate import FITTED, OWN_SHARES, Estimate, Pin
from hetdex_cnn.stats.measurements import COLUMNS
from hetdex_cnn.summary import Note
from hetdex_cnn.survey.catalog import open_catalog
from hetdex_cnn.util.files import is_path, user_path

if TYPE_CHECKING:
    from hetdex_cnn.labels.tables import Labels
    from hetdex_cnn.model.ensemble import Model
    from hetdex_cnn.stats.calibration_v1 import HistogramCalibration

log = logging.getLogger(__name__)

#: ``"calibration"``; a real share; or a table, annotated file or release folder that has ``cnn_prob``.
Shares: TypeAlias = str | float | TableLike


class ForeignScoresError(ModelError):
    """A simulator's calibration was offered for scores that its model is not known to have made."""


def read_pin(shares: Shares | None) -> Pin | None:
    """What the user's ``shares`` stands for. It may also be the provenance of a ``cnn_prob``."""
    if shares is None or (isinstance(shares, str) and shares == OWN_SHARES):
        return shares
    if isinstance(shares, str) and shares.replace(".", "", 1).isdigit():
        shares = float(shares)
    if isinstance(shares, numbers.Real):
        if not 0 < float(shares) < 1:
            raise InputError(f"A real share in `shares=` must lie between 0 and 1, not {shares}.")
        return float(shares)
    stored = _provenance_of(shares).get(PROBABILITY_FIT)
    if stored is None:
        name = shares if is_path(shares) else "That table"
        raise InputError(
            f"{name} holds no fit for `shares=`. Give a FITS, ECSV or HDF5 table, or an annotated file, made "
            'with `add="prob"`; or a release that has cnn_prob.'
        )
    return json.loads(stored)


def _provenance_of(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Mapping) and PROBABILITY_FIT in source:
        return source
    if is_path(source) and user_path(source).is_dir():
        source = user_path(source) / "catalog.fits"
    return open_catalog(source).meta


def calibration_for(model: Model, made_by: Mapping[str, Any]) -> Calibration | HistogramCalibration:
    """The model's calibration, if it may serve scores that have this provenance.

    The user can vouch that scores of unknown origin are a model's. But a simulated sample says nothing
    of published scores, so there the scores must show it, unless they are simulated and as nameless as
    those that were calibrated.
    """
    calibration, weights = calibration_of(model), made_by.get("model_sha256", UNKNOWN)
    same_origin = weights == model.sha256 and (weights != UNKNOWN or made_by.get("simulated"))
    if calibration.simulated and not same_origin:
        maker = "an unknown model" if weights == UNKNOWN else f"the model {made_by.get('model')}"
        raise ForeignScoresError(
            f"{model.name} is calibrated on simulated data, and these scores come from {maker}. Calibrate "
            "the scores themselves: `hetdex-cnn calibrate` takes `scores=`."
        )
    return calibration


def describe(estimate: Estimate, simulated_calibration: bool, simulated_rows: bool) -> list[Note]:
    """The estimate's notes, after one that says what the probabilities are and what they come to."""
    record, notes = estimate.record, []
    if record["rows"]:
        real = KINDS[record["kind"]][0]
        text = f"cnn_prob is the probability that a line is {real}, by a calibration of {record['made_of']}"
        if record["shares"] == FITTED:
            text += (
                f". Fitted to these {record['rows']:,} rows, that share is {estimate.real_share:.1%} ± "
                f"{estimate.real_share_error:.1%}"
            )
        notes.append(Note(text + (". The shares are pinned" if record["pinned"] else "")))
    if simulated_calibration and not simulated_rows:
        notes.append(
            Note.warning("the calibration is of simulated data, and these rows are not marked as simulated")
        )
    return notes + estimate.notes


class Probability(CatalogColumn):
    """``add="prob"``. ``shares`` pins the classes' shares, which are otherwise fitted to the rows."""

    name = PROBABILITY
    measurements = COLUMNS

    def __init__(self, shares: Shares | None = None) -> None:
        self._pin = read_pin(shares)

    def check(self, model: Model, sn: Array, selected: bool, jobs: int | None) -> None:
        calibration_of(model).require_usable(self._pin)
        if len(sn) and np.isnan(sn).all():
            raise InputError(
                '`add="prob"` needs sn, and this input has none. A catalog with `cutouts=` can give it.'
            )

    def compute(self, model: Model, score: Array, sn: Array) -> Array:
        return calibration_of(model).estimate(score, {"sn": sn}, self._pin).probability

    def estimate(
        self, model: Model, score: Array, columns: Mapping[str, Array], made_by: Mapping[str, Any]
    ) -> ColumnEstimate:
        calibration = calibration_for(model, made_by)
        estimate = calibration.estimate(score, columns, self._pin)
        notes = describe(estimate, calibration.simulated, bool(made_by.get("simulated")))
        return ColumnEstimate(estimate.probability, {PROBABILITY_FIT: json.dumps(estimate.record)}, notes)


def labelled_calibration(
    score: Array,
    labels: Labels,
    rows: Array,
    columns: Mapping[str, Array],
    simulated: bool,
    cuts: Mapping[str, Array] | None = None,
) -> Calibration:
    """The calibration from some ``rows`` of the labels, with the scores and columns of the same rows."""
    label = labels.label[rows]
    usable = np.where(labels.may_calibrate[rows], score, np.nan)
    is_noise = None
    if labels.table.find("family"):
        is_noise = labels.table.text("family", lower=True)[labels.row[rows]] == b"noise"
    calibration = Calibration.from_labels(
        usable,
        label,
        columns,
        made_of="",
        kind=labels.kind,
        simulated=simulated,
        cuts=cuts,
        is_noise=is_noise,
    )
    made_of = f"{len(calibration.score):,} {'simulated ' if simulated else ''}rows with {labels.meaning}"
    return dataclasses.replace(calibration, made_of=made_of)


def calibrate_on_labels(
    folder: Path, score: Array, labels: Labels, rows: Array, columns: Mapping[str, Array], simulated: bool
) -> dict[str, Any] | None:
    """Save a `labelled_calibration` in a new model's folder, and return its description.

    If the labels give none, that is logged and the result is None.
    """
    try:
        if not labels.may_calibrate[rows].any():
            raise InputError(f"Of its labels, {labels.why_not_calibrate}.")
        return labelled_calibration(score, labels, rows, columns, simulated).save(folder)
    except InputError as error:
        log.info('the model has no calibration for `add="prob"`. %s', error)
        return None
