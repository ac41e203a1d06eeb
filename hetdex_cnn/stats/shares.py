"""A catalog's own shares of the classes, given its measurements.

The shares are the calibration's, times a smooth factor for each false class: the *shift*, in log odds.
How many rows have which S/N, wavelength, width or fibre share never enters its fit, so a selection on
those changes nothing but the error.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.stats import mixture
from hetdex_cnn.stats.curves import Baseline, Curve, fit_baseline, log_odds
from hetdex_cnn.stats.design import Points
from hetdex_cnn.stats.estimate import MOST_MISFIT, NoMixtureError
from hetdex_cnn.stats.logistic import MOST_STEPS, Fit, Prior, Steps, chances, posterior, response, root

#: The error in log odds for each unit of misfit. Artifacts unlike the calibration's show as a misfit.
_ERROR_PER_MISFIT = 4
_CONTINUUM = "continuum_sn"


class Method(NamedTuple):
    """How a shift is fitted, for one kind of calibration."""

    #: The expected size of each class's constant, in log odds.
    constant: float
    #: The expected size of the other coefficients, as a share of the calibration's own.
    freedom: float
    #: Whether the calibration's errors count as noise in the fit itself, and not only in choosing its priors.
    discounts_errors: bool
    #: The factor on the errors, which are worked out for independent rows.
    inflation: float


#: A labelled sample shows how the shares run with the measurements. Discounting its errors would bias the
#: real share low. Its rows come in shots, and in simulations that adds a quarter to the scatter.
LABELLED = Method(constant=1.5, freedom=0.1, discounts_errors=False, inflation=1.25)
#: Templates come from the catalog's own shots, in about its proportions. With more freedom, classes that
#: score alike would trade places.
TEMPLATES = Method(constant=0.2, freedom=0.1, discounts_errors=True, inflation=1)


class Shift(NamedTuple):
    """Coefficients, (false classes, columns), of the design's columns for the ``given`` measurements."""

    given: list[str]
    coefficients: Array
    #: As in `curves`: its first columns go with the curve's own error.
    error: Array
    #: A further error in every row's log odds, for rows that the mixture does not quite fit.
    doubt: float = 0.0


class _Attempt(NamedTuple):
    """One fit of a shift."""

    coefficients: Array
    error: Array
    #: For the sample's rows, to make them like the catalog's.
    weights: Array
    converged: bool


def fixed_shift(curve: Curve, given: list[str], coefficients: Array, constant_error: Array | float) -> Shift:
    """A shift that owes nothing to the rows in hand, with a standard error for each class's constant."""
    classes, columns = coefficients.shape
    error = np.zeros((classes, columns, len(curve.error) + classes))
    error[:, 0, len(curve.error) :] = np.eye(classes) * constant_error
    return Shift(given, coefficients, error.reshape(coefficients.size, -1))


def fit_shift(curve: Curve, points: Points, method: Method) -> Shift:
    """The shift for a catalog's rows. It is refused if their scores are no mixture of the classes.

    The continuum tells noise peaks from lines about as well as the score does, and few select on it. So
    it counts as evidence of the shares, beside the score, unless the rows show a selection on it.
    """
    matrix, names = curve.design.matrix(points), list(curve.design.typical)
    given = [name for name in names if name != _CONTINUUM]
    fit = _fit_given(curve, given, matrix, method)
    misfit = 0.0
    if _CONTINUUM in names:
        continuum = mixture.compare(points.levels[_CONTINUUM], curve.points.levels[_CONTINUUM], fit.weights)
        misfit = continuum.misfit
        if continuum.cut_away or continuum.is_far_off:
            given, misfit = names, 0.0
            fit = _fit_given(curve, given, matrix, method)
    scores = mixture.compare(points.score, curve.points.score, fit.weights)
    if scores.cut_away:
        raise NoMixtureError(
            f"they run from {points.score.min():.3g} to {points.score.max():.3g}, and a mixture has "
            f"{scores.cut_away:.0%} of its rows beyond"
        )
    if scores.is_far_off:
        raise NoMixtureError(f"{scores.misfit:.0%} of them lie elsewhere, where {MOST_MISFIT:.0%} may")
    if not fit.converged:
        raise NoMixtureError("the fit of their shares does not settle, as when the same rows are repeated")
    return Shift(given, fit.coefficients, fit.error, _ERROR_PER_MISFIT * max(misfit, scores.misfit))


def _fit_given(curve: Curve, given: list[str], matrix: Array, method: Method) -> _Attempt:
    baseline = fit_baseline(curve, tuple(given))
    coefficients, error, converged = _maximise(curve, baseline, matrix, method)
    weights = mixture.matching_weights(curve, baseline, coefficients, matrix)
    return _Attempt(coefficients, error, weights, converged)


def _maximise(curve: Curve, baseline: Baseline, matrix: Array, method: Method) -> tuple[Array, Array, bool]:
    """The most probable shift, its error, and whether it was reached.

    This is Fisher scoring of the likelihood given the baseline's measurements.
    """
    given = matrix.take(baseline.columns, axis=1)
    full_odds, baseline_odds = log_odds(curve.coefficients, matrix), log_odds(baseline.coefficients, given)
    group, width = (values[baseline.columns] for values in curve.design.prior)
    prior = Prior(group, np.r_[method.constant, width[1:] * method.freedom]).for_classes(len(full_odds))
    shift, moved, precision = np.zeros_like(baseline.coefficients), np.zeros_like(full_odds), None
    steps = Steps()
    for _ in range(MOST_STEPS):
        # At the right shift, the evidence raises the chance of a class as much as it lowers it.
        after, before = chances(full_odds + moved), chances(baseline_odds + moved)
        gradients = ((after - before).T[:, :, None] * given[:, None]).reshape(len(given), -1)
        information = (gradients.T @ gradients).astype(float)
        gradient = gradients.sum(axis=0, dtype=float)

        # The calibration's errors upset that balance too, and no number of rows averages them away.
        inherited = -response(given, before, given) @ baseline.error
        inherited[:, : len(curve.error)] += response(given, after, matrix) @ curve.error
        # Counting them as noise keeps a large catalog from widening the priors to chase them.
        noise = information + inherited @ inherited.T + 0.1 * np.eye(len(gradient))
        trust, pull = np.linalg.solve(noise, information).T, information @ shift.ravel() + gradient
        fit = posterior(trust @ information, trust @ pull, prior, precision)
        if not method.discounts_errors:
            trust, covariance = np.eye(len(pull)), np.linalg.inv(information + np.diag(fit.precision))
            fit = Fit(covariance @ pull, covariance, fit.precision)

        step, precision = fit.coefficients.reshape(shift.shape) - shift, fit.precision
        change = log_odds(step, given)
        share = steps.share_of(change)
        shift += share * step
        moved += share * change
        if steps.converged:
            break
    own = root(trust @ information @ trust.T + np.diag(fit.precision))
    return shift, fit.covariance @ np.hstack([trust @ inherited, own]), steps.converged
