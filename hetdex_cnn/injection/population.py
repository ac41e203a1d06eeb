"""Making trial lines like the sky's in their true fluxes.

The sky has many more faint lines than bright ones. So a line that is fitted at S/N 5 is most often a
fainter one that noise has lifted, and looks more like noise than a trial line of the same S/N does. The
trials are therefore weighted to a Schechter function, whose knee is fitted to the catalog.
"""

from __future__ import annotations

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.injection.lines import trial_density

#: The faint-end slope of Lyman-alpha emitters.
_ALPHA = -1.65
#: The knees that are tried, as a flux over the local limit; and what is expected of the knee's logarithm.
_KNEES = np.geomspace(0.15, 5, 50)
_EXPECTED_LOG_KNEE, _LOG_KNEE_SPREAD = np.log(0.5), 0.7
#: The knee is fitted to the counts between these S/N. Higher up, artifacts and AGN flatten them.
_SN_EDGES = np.array([5.1, 5.4, 5.8, 6.3, 7.0])
#: No trial stands for more lines than this many of the others at its S/N.
_HEAVIEST = 8


def _sky_over_trials(brightness: Array, knee: Array | float) -> Array:
    return brightness ** (1 + _ALPHA) * np.exp(-brightness / knee) / trial_density(brightness)


def fit_knee(brightness: Array, sn: Array, score: Array, catalog_sn: Array, catalog_score: Array) -> float:
    """The knee at which detected trial lines fall with S/N as a catalog's rows do.

    Both are cut at the score that the better two thirds of these trials reach, which leaves few false rows.
    """
    catalog_sn, catalog_score = catalog_sn[catalog_sn > 0], catalog_score[catalog_sn > 0]
    # A catalog that was cut on S/N has counts only within its own range.
    edges = _SN_EDGES[
        (catalog_sn.min(initial=np.inf) <= _SN_EDGES) & (catalog_sn.max(initial=0) >= _SN_EDGES)
    ]
    if len(edges) < 3:
        return float(np.exp(_EXPECTED_LOG_KNEE))
    in_range = (sn >= edges[0]) & (sn < edges[-1])
    lowest = np.nanquantile(score[in_range], 1 / 3)
    counts = np.histogram(catalog_sn[catalog_score >= lowest], edges)[0]
    good = in_range & (score >= lowest)
    expected = np.array(
        [
            np.histogram(sn[good], edges, weights=_sky_over_trials(brightness[good], knee))[0]
            for knee in _KNEES
        ]
    )
    log_likelihood = np.log(expected / expected.sum(axis=1, keepdims=True) + 1e-9) @ counts
    log_prior = -0.5 * ((np.log(_KNEES) - _EXPECTED_LOG_KNEE) / _LOG_KNEE_SPREAD) ** 2
    return float(_KNEES[np.argmax(log_likelihood + log_prior)])


def sky_weights(brightness: Array, sn: Array, knee: float) -> Array:
    """Weights that give the trials, at each fitted S/N, the sky's true fluxes. Their mean there is 1."""
    weights = _sky_over_trials(brightness.astype(float), knee)
    slices = np.array_split(np.argsort(sn), 12)
    typical = np.interp(
        sn, [np.median(sn[rows]) for rows in slices], [np.log(weights[rows].mean()) for rows in slices]
    )
    return np.minimum(weights / np.exp(typical), _HEAVIEST)


def copies(weights: Array) -> Array:
    """Whole numbers of copies of each trial that follow the weights as closely as whole numbers can."""
    return np.diff(np.floor(np.r_[0, np.cumsum(weights)] + 0.5)).astype(int)
