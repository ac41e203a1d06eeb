"""What a second night's measurement says of a candidate: evidence, in the sense of `curve`.

A false row's ``repeat_sn`` is normal, with mean 0 and deviation 1. A real row's has the mean a d, where d is
``repeat_depth`` and a is the line's true flux over the first night's error. Noise has lifted the first fit,
so a is unknown: ln a is taken to be normal, with a mean that is linear in ln S/N, ln width and the score.
Those few numbers are fitted to the rows themselves, together with a plain logistic for being real.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.calibration.curve import chance, loss
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import thinned
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.threads import one_blas_thread

#: Fewer rows cannot tell faint real lines from false ones.
FEWEST_REPEATS = 500
#: A real line can be too faint for the second night, and then counts as false. Intervals of a real share
#: reach higher by this part of it. It is about the largest such bias in the simulations of the manual.
UNSEEN = 0.05

#: ln a is summed over these steps of its deviation, with these weights.
_NODES = np.linspace(-3, 3, 19, dtype=np.float32)
_NODE_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
#: Two nights' fluxes differ by this share. And any row may have a wild value, with this density.
_FLUX_ERROR, _WILD = 0.08, 1e-4
#: The priors' means and deviations: for the log of the deviation of ln a; for ln a at S/N 5; and for its
#: slopes in ln S/N, ln width and the score's log odds.
_AMPLITUDE_PRIOR = np.array([[-1.0, 0.4], [1.2, 0.5], [1.0, 0.5], [0.0, 0.3], [0.0, 0.05]])
_LOGISTIC_PRIOR = 3.0
#: More rows than this would not improve so few numbers.
_MOST_FITTED = 30_000


def _known(values: Array) -> Array:
    """With the mean of the others in place of what is unknown."""
    is_known = np.isfinite(values)
    return np.where(is_known, values, values[is_known].mean() if is_known.any() else 0).astype(np.float32)


def _log_ratio(amplitude: Array, repeat_sn: Array, depth: Array, terms: Array) -> tuple[Array, Array]:
    """Each row's log likelihood if real, less that if false; and its derivatives by ``amplitude``."""
    deviation, *slopes = np.r_[np.exp(amplitude[0]), amplitude[1:]].astype(np.float32)
    mean = depth[:, None] * np.exp(np.clip((terms @ slopes)[:, None] + deviation * _NODES, -10, 10))
    extra = (_FLUX_ERROR * mean) ** 2
    pull = (repeat_sn[:, None] - mean) / (1 + extra)
    density = _NODE_WEIGHTS * np.exp(-np.minimum(pull**2 * (1 + extra), 100) / 2) / np.sqrt(1 + extra)
    if_real, if_false = density.sum(axis=1) + _WILD, np.exp(-np.minimum(repeat_sn**2, 100) / 2) + _WILD
    by_log_mean = density * (pull * mean + extra * (pull**2 - 1 / (1 + extra))) / if_real[:, None]
    derivatives = np.column_stack(
        [deviation * by_log_mean @ _NODES, by_log_mean.sum(axis=1)[:, None] * terms]
    )
    return np.log(if_real / if_false), derivatives


def _between_shots(derivatives: Array, covariance: Array, shot: Array) -> Array:
    """The parameters' variances by the sandwich rule, with shots as the independent units.

    The real share differs much from shot to shot, and a shot's pairs are mostly on one IFU or mostly not.
    """
    pulls = np.zeros((shot.max() + 1, len(covariance)))
    np.add.at(pulls, shot, derivatives)
    return np.square(pulls @ covariance).sum(axis=0)


@dataclass(frozen=True)
class RepeatFit:
    """The fit to some rows' repeats. Make one with `of`."""

    #: For each row, from 0 to 1.
    evidence: Array
    #: (rows, 5): how the log odds of the evidence move with each independent error of the fit.
    doubt: Array
    #: The plain logistic's mean over the rows, and its standard error.
    real_share: tuple[float, float]
    #: By variable, the logistic's slope over its standard error, which allows for what a shot's rows share.
    significance: dict[str, float]

    @classmethod
    def of(
        cls, repeat_sn: Array, depth: Array, columns: Mapping[str, Array], score: Array | None = None
    ) -> RepeatFit:
        """``columns`` may have ``sn``, ``linewidth``, ``chi2``, ``shotid`` and ``same_ifu``."""
        from scipy.optimize import minimize

        n = len(repeat_sn)
        if n < FEWEST_REPEATS:
            raise InputError(
                f"{n:,} repeated candidates are too few to learn from; it takes {FEWEST_REPEATS}."
            )
        repeat_sn, depth = (np.asarray(values, np.float32) for values in (repeat_sn, depth))
        with np.errstate(all="ignore"):
            logs = {
                name: _known(np.log(columns[name] / usual)) if name in columns else np.zeros(n, np.float32)
                for name, usual in (("sn", 5), ("linewidth", 3), ("chi2", 1))
            }
            odds = (
                np.zeros(n, np.float32) if score is None else _known(np.log(score / (1 - score)).clip(-8, 8))
            )
        terms = np.column_stack([np.ones(n, np.float32), logs["sn"], logs["linewidth"], odds])
        variables = logs | {"score": odds, "faintness": np.exp(-6 * logs["sn"].clip(-0.1))}
        variables |= {"same_ifu": _known(columns["same_ifu"])} if "same_ifu" in columns else {}
        standard = [(values - values.mean()) / (values.std() + 1e-3) for values in variables.values()]
        logistic = np.column_stack([np.ones(n, np.float32), *standard])

        shot = np.unique(columns.get("shotid", np.arange(n)), return_inverse=True)[1]
        k, few = len(_AMPLITUDE_PRIOR), thinned(np.arange(n), _MOST_FITTED)
        centre, spread = np.r_[_AMPLITUDE_PRIOR, [[0, _LOGISTIC_PRIOR]] * logistic.shape[1]].T

        def by_row(parameters: Array) -> tuple[Array, Array]:
            """Each fitted row's negative log likelihood, and its derivatives."""
            ratio, derivatives = _log_ratio(parameters[:k], repeat_sn[few], depth[few], terms[few])
            log_odds = logistic[few] @ parameters[k:]
            real = chance(log_odds + ratio)
            slopes = loss(log_odds, chance(ratio))[1]
            minus_log = np.logaddexp(0, log_odds) - np.logaddexp(0, log_odds + ratio)
            return minus_log, np.column_stack([-real[:, None] * derivatives, slopes[:, None] * logistic[few]])

        def objective(parameters: Array) -> tuple[float, Array]:
            minus_log, derivatives = by_row(parameters)
            pull = (parameters - centre) / spread
            return minus_log.sum() + pull @ pull / 2, derivatives.sum(axis=0) + pull / spread

        with one_blas_thread():
            best = minimize(objective, centre, jac=True, method="L-BFGS-B").x
            derivatives = by_row(best)[1]
            covariance = np.linalg.inv(derivatives.T @ derivatives + np.diag(spread**-2.0))
            ratio, by_amplitude = _log_ratio(best[:k], repeat_sn, depth, terms)
            real = chance(logistic @ best[k:])
            by_logistic = real * (1 - real) @ logistic / n
            errors = np.sqrt(
                np.maximum(np.diag(covariance), _between_shots(derivatives, covariance, shot[few]))
            )
            return cls(
                chance(ratio).astype(np.float32),
                (by_amplitude @ np.linalg.cholesky(covariance[:k, :k])).astype(np.float32),
                (float(real.mean()), float(np.sqrt(by_logistic @ covariance[k:, k:] @ by_logistic))),
                dict(zip(variables, (best / errors)[k + 1 :].tolist(), strict=True)),
            )


def floor(repeat_sn: Array) -> tuple[float, float]:
    """The least real share that needs no model, and its standard error: half the false rows are below 0."""
    below = float(np.mean(repeat_sn < 0))
    return 1 - 2 * below, 2 * float(np.sqrt(max(below * (1 - below), 1 / len(repeat_sn)) / len(repeat_sn)))
