"""DEE_mean of spectra that are in memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from hetdex_cnn.aliases import Array, Progress, no_progress
from hetdex_cnn.dee.statistic import Points, spread_votes
from hetdex_cnn.errors import InputError
from hetdex_cnn.tableio.cells import MISSING

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def dee_mean(
    spectra: ArrayLike,
    dee_prob: ArrayLike,
    sn: ArrayLike,
    *,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> Array:
    """The mean ``dee_prob`` of each source's 50 nearest voted neighbours in a t-SNE map of the spectra.

    Sources of S/N 4.8 to 5.1, and those above, are mapped apart. A source's own vote counts.

    Parameters
    ----------
    spectra : array, (N, 50)
        The bins about each line, in any one unit.
    dee_prob : array, (N,)
        The share of "keep" votes; NaN or -1 where there are none.
    sn : array, (N,)
        The lines' S/N.
    seed : int
        The same seed and ``jobs`` give the same result on one machine.
    jobs : int, optional
        Cores to use. The default is all that are allowed.
    progress : callable, optional
        Called with the iterations done and their total.

    Returns
    -------
    numpy.ndarray, (N,) float32
        NaN, with a logged count, below S/N 4.8, for a blank, repeated or non-finite spectrum, and in a bin
        with too few rows or votes.

    Examples
    --------
    >>> is_bright = np.arange(120) % 2
    >>> spectra = np.random.default_rng(0).normal(size=(120, 50)) + 3 * is_bright[:, None]
    >>> mean = hetdex_cnn.dee_mean(spectra, is_bright, np.full(120, 6.0), jobs=1)
    >>> bool(np.all((mean > 0.5) == is_bright))
    True
    """
    fluxes, votes, line_sn = (_as_float32(values) for values in (spectra, dee_prob, sn))
    if fluxes.ndim != 2 or fluxes.shape[1] < 2 or not votes.shape == line_sn.shape == fluxes.shape[:1]:
        raise InputError(
            f"Expected shapes (N, 50), (N,) and (N,), not {fluxes.shape}, {votes.shape} and {line_sn.shape}."
        )
    votes = np.where((votes == -1) | (votes == MISSING), np.float32(np.nan), votes)
    if (wrong := (votes < 0) | (votes > 1)).any():
        raise InputError(
            f"dee_prob is {votes[wrong][0]:g} in row {wrong.argmax()}; expected 0 to 1, -1 or NaN."
        )
    return spread_votes(Points.unmapped(fluxes, line_sn), votes, {}, seed, jobs, progress).mean


def _as_float32(values: ArrayLike) -> Array:
    with np.errstate(over="ignore"):
        return np.array(np.ma.filled(np.ma.asarray(values, np.float32), np.nan), order="C")
