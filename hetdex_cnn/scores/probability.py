"""The column ``cnn_prob``."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import PROBABILITY
from hetdex_cnn.errors import InputError
from hetdex_cnn.scores.extra_columns import CatalogColumn

if TYPE_CHECKING:
    from hetdex_cnn.model.ensemble import Model

log = logging.getLogger(__name__)


class Probability(CatalogColumn):
    name = PROBABILITY

    def check(self, model: Model, sn: Array, selected: bool, jobs: int | None) -> None:
        from hetdex_cnn.stats.calibration import calibration_of

        calibration_of(model.card, model.name)
        if len(sn) and np.isnan(sn).all():
            raise InputError(
                "--add prob needs sn, and this input has none. A catalog with --cutouts can give it."
            )

    def compute(self, model: Model, score: Array, sn: Array) -> Array:
        from hetdex_cnn.stats.calibration import calibration_of, probabilities

        values, fractions = probabilities(calibration_of(model.card, model.name), score, sn)
        for regime, fraction in fractions.items():
            log.info("an estimated %.0f%% of the %s-S/N rows are real", 100 * fraction, regime)
        if outside := np.count_nonzero(np.isnan(values)):
            log.warning("%s scored rows lie outside the calibrated S/N, and have no cnn_prob", f"{outside:,}")
        return values
