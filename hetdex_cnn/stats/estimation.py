"""A calibration applied to a catalog: the rows that it covers, their shares and their probabilities."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.stats import shares
from hetdex_cnn.stats.curves import Curve, log_odds
from hetdex_cnn.stats.design import Points, look_up
from hetdex_cnn.stats.estimate import (
    DRAWS,
    FEWEST_TO_FIT,
    FEWEST_TO_TEST,
    FITTED,
    OWN_SHARES,
    PINNED,
    TOO_FEW,
    Estimate,
    Pin,
    thinned,
    too_few_note,
    uncovered_notes,
)
from hetdex_cnn.stats.logistic import reference_chance
from hetdex_cnn.stats.measurements import LEVELS, RATIOS, level_of, well_known
from hetdex_cnn.summary import Note
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.util.arrays import blocks
from hetdex_cnn.util.threads import one_blas_thread

if TYPE_CHECKING:
    from hetdex_cnn.stats.calibration import Calibration

#: Beyond this many rows, the calibration's own error outweighs theirs.
_MOST_FITTED = 150_000
#: The error, in log odds, of taking the sample for one that has been through cuts that it does not record.
_UNKNOWN_CUTS = 0.08
#: The scales of S/N and wavelength have this many parts. Curves are not carried into a part that is empty.
_PARTS = 6


@dataclass(frozen=True)
class _Catalog:
    """A catalog's columns, and the indices of the rows that get a probability."""

    score: Array
    measured: Mapping[str, Array]
    rows: Array

    def place(self, curve: Curve, rows: Array) -> Points:
        return curve.design.place(self.score, self.measured, rows)

    def representative(self) -> Array:
        """The rows to fit. Taking them by score makes the choice independent of the catalog's order."""
        if len(self.rows) <= _MOST_FITTED:
            return self.rows
        return thinned(self.rows[np.argsort(self.score[self.rows])], _MOST_FITTED)


def estimate(
    calibration: Calibration,
    score: Array,
    measured: Mapping[str, Array],
    pin: Pin | None,
    cuts: Sequence[str],
) -> Estimate:
    """See `Calibration.estimate`. ``measured`` holds `measurements.MEASUREMENTS`."""
    record: dict[str, Any] = {
        "calibration": calibration.sha256[:16],
        "made_of": calibration.made_of,
        "kind": calibration.kind,
    }
    earlier = pin if isinstance(pin, dict) else None
    known_cuts = earlier["cuts"] if earlier else [name for name in cuts if name in calibration.cuts]
    sample = calibration
    for name in known_cuts:
        sample = sample.subset(sample.cuts[name])

    catalog = _Catalog(score, measured, np.flatnonzero(np.isfinite(score) & _covered(sample, measured)))
    notes = uncovered_notes(int(np.isfinite(score).sum()) - len(catalog.rows))
    if not len(catalog.rows):
        return Estimate.empty(len(score), record, notes)
    curve, shift, origin = _shares(sample, catalog, pin)
    unknown_cuts = [name for name in cuts if name not in known_cuts]
    # What is used is what the record holds, so that pinning it gives the same numbers.
    shift = shift._replace(coefficients=shift.coefficients.round(4))
    doubt = np.hypot(shift.doubt, _UNKNOWN_CUTS if unknown_cuts else 0)
    coefficients, draws = _shifted(curve, shift, _method(sample).inflation, doubt)

    def redraw(rows: Array) -> Array:
        """Some rows' probabilities under each draw of the fit's errors."""
        with one_blas_thread():
            return reference_chance(log_odds(draws, curve.design.matrix(catalog.place(curve, rows))))

    typical_row = curve.design.matrix(catalog.place(curve, thinned(catalog.rows, 2000))).mean(axis=0)
    record |= {
        "shares": origin,
        "classes": list(sample.classes),
        "measurements": list(curve.design.typical),
        "given": shift.given,
        "cuts": known_cuts,
        "doubt": round(shift.doubt, 4),
        "shift_error": (draws @ typical_row).std(axis=1).round(4).tolist(),
        "shift": shift.coefficients.tolist(),
    }
    notes += [too_few_note(len(catalog.rows))] if origin == TOO_FEW else []
    notes += _doubts(shift, unknown_cuts)
    if "fiber_share" in sample.measured and "fiber_share" not in curve.design.typical:
        notes.append(
            Note(
                "without the columns weight and apcor, which tell the seeing, these probabilities hold only "
                "for shots whose seeing is like the calibration's"
            )
        )
    return Estimate.described(_probability(curve, coefficients, catalog), redraw, record, notes)


def _covered(sample: Calibration, measured: Mapping[str, Array]) -> Array:
    """The rows at whose S/N and wavelength the sample has rows too."""
    masks = regimes(measured["sn"])
    covered = np.zeros(len(measured["sn"]), bool)
    for name in sample.regimes:
        covered |= masks[name]
    for name in {"sn", "wave"} & set(sample.measured) & set(measured):
        part_of_level = np.arange(LEVELS) * _PARTS // LEVELS
        typical = float(np.nanmedian(sample.measured[name])) if len(sample.score) else 0
        filled = (
            np.bincount(part_of_level[level_of(name, sample.measured[name], typical)], minlength=_PARTS) > 1
        )
        if not filled.all():
            covered &= filled[part_of_level][level_of(name, measured[name], typical)]
    return covered


def _method(sample: Calibration) -> shares.Method:
    return shares.TEMPLATES if sample.kind == "templates" else shares.LABELLED


def _shares(sample: Calibration, catalog: _Catalog, pin: Pin | None) -> tuple[Curve, shares.Shift, str]:
    """The curve for the catalog's measurements, the shift, and where the shift comes from."""
    known = well_known(catalog.measured, catalog.rows)
    names = [name for name in sample.measured if name in known]
    if pin is not None:
        return *_pinned(sample, pin, names), PINNED
    if len(catalog.rows) >= FEWEST_TO_TEST:
        curve = sample.curve(names)
        shift = shares.fit_shift(curve, catalog.place(curve, catalog.representative()), _method(sample))
        if len(catalog.rows) >= FEWEST_TO_FIT:
            return curve, shift, FITTED
    return *_pinned(sample, OWN_SHARES, names), TOO_FEW


def _pinned(sample: Calibration, pin: Pin, names: list[str]) -> tuple[Curve, shares.Shift]:
    """The curve and the shift that a pin stands for, in a catalog that has the measurements ``names``."""
    if sample.kind == "templates" and not isinstance(pin, dict):
        sample.require_usable(pin)
        pin = sample.own_fit or pin
    if isinstance(pin, dict):
        if lacking := [name for name in pin["measurements"] if name not in names]:
            columns = ", ".join(RATIOS.get(name, name) for name in lacking)
            raise InputError(f"The fit whose shares are taken used {columns}, which these rows lack.")
        curve = sample.curve(pin["measurements"])
        return curve, shares.fixed_shift(
            curve, pin["given"], np.array(pin["shift"]), np.array(pin["shift_error"])
        )
    curve = sample.curve(names)
    unshifted = np.zeros((len(curve.coefficients), 1))
    if isinstance(pin, str):
        # Nothing is known of this catalog's shares, which may be far from the sample's.
        return curve, shares.fixed_shift(curve, [], unshifted, shares.LABELLED.constant / 2)
    own = sample.membership[0].mean(dtype=float)
    return curve, shares.fixed_shift(curve, [], unshifted + np.log((1 - pin) / pin * own / (1 - own)), 0)


def _shifted(curve: Curve, shift: shares.Shift, inflation: float, doubt: float) -> tuple[Array, Array]:
    """The catalog's coefficients (false classes, columns), and draws (false classes, draws, columns)."""
    rng, columns = np.random.default_rng(0), curve.design.columns_of(shift.given)
    coefficients = curve.coefficients.copy()
    coefficients[:, columns] += shift.coefficients
    normal = inflation * rng.standard_normal((shift.error.shape[1], DRAWS))
    changes = (curve.error @ normal[: len(curve.error)]).reshape(*coefficients.shape, DRAWS)
    changes[:, columns] += (shift.error @ normal).reshape(*shift.coefficients.shape, DRAWS)
    changes[:, 0] += doubt * rng.standard_normal(DRAWS)
    return coefficients, coefficients[:, None] + changes.transpose(0, 2, 1)


def _probability(curve: Curve, coefficients: Array, catalog: _Catalog) -> Array:
    probability = np.full(len(catalog.score), np.nan, np.float32)
    tables = [curve.design.tables(row) for row in coefficients]
    for part in blocks(len(catalog.rows), 1 << 15):
        points = catalog.place(curve, catalog.rows[part])
        probability[catalog.rows[part]] = reference_chance(np.array([look_up(one, points) for one in tables]))
    return probability


def _doubts(shift: shares.Shift, unknown_cuts: list[str]) -> list[Note]:
    notes = []
    if shift.doubt:
        notes.append(
            Note.warning(
                "these rows differ a little from any mixture of the calibration's classes, as with other "
                "artifacts, so the errors are widened"
            )
        )
    if unknown_cuts:
        notes.append(
            Note(
                f"the calibration does not record which of its rows pass {', '.join(unknown_cuts)}, so the "
                "errors are widened. To narrow them, calibrate on a catalog with the same columns and the "
                "same condition"
            )
        )
    return notes
