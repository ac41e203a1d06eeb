"""What the voted neighbours in a map say."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from scipy.spatial import cKDTree
from scipy.special import ndtr

from hetdex_cnn.aliases import Array
from hetdex_cnn.util.arrays import run_starts
from hetdex_cnn.util.threads import in_threads

NEIGHBOURS = 50
#: House et al. reject what lies below this.
CUT = 0.2
_AT_ONCE = 5000


@dataclass
class Verdicts:
    """What its neighbours say of each source."""

    #: The mean ``dee_prob`` of the 50 nearest voted sources. A voted source is the first of its own.
    mean: Array
    #: For a voted source, the mean without its own vote; else NaN.
    held_out: Array
    #: For an unvoted source, about how many sources a vote on it may move across the cut; else NaN.
    priority: Array


def consult(xy: Array, dee_prob: Array, cores: int) -> Verdicts:
    """Ask the neighbours of each point (n, 2). ``dee_prob`` is NaN if unvoted; 50 or more are voted."""
    voted = np.flatnonzero(~np.isnan(dee_prob))
    tree = cKDTree(xy[voted])
    votes = dee_prob[voted].astype(float)
    k = min(NEIGHBOURS + 1, len(voted))
    verdicts = Verdicts(*(np.full(len(xy), np.nan, np.float32) for _ in range(3)))
    nearest = np.empty(len(xy), np.int64)
    order = cKDTree(xy, balanced_tree=False).indices  # neighbours in turn find the tree in the cache

    def ask(part: slice) -> None:
        at = order[part]
        rows = tree.query(xy[at], k)[1]
        near = votes[rows]
        nearest[at] = rows[:, 0]
        verdicts.mean[at] = near[:, :NEIGHBOURS].mean(axis=1)
        verdicts.held_out[at] = (near.sum(axis=1) - dee_prob[at]) / (k - 1)
        error = (near.std(axis=1) + 1e-6) / np.sqrt(NEIGHBOURS)
        verdicts.priority[at] = ndtr(-np.abs(verdicts.mean[at] - CUT) / error)

    in_threads(ask, len(xy), _AT_ONCE, cores)
    verdicts.priority[voted] = np.nan
    _share_out(verdicts.priority, nearest)
    return verdicts


def _share_out(doubt: Array, nearest: Array) -> None:
    """Turn each source's chance of being on the wrong side of the cut into the worth of a vote on it.

    The unvoted sources that share a nearest voted one share their doubt. The first vote among them is
    worth all of it, the second half, and so on, so that the list spreads over the map.
    """
    rows = np.flatnonzero(~np.isnan(doubt))
    rows = rows[np.lexsort((-doubt[rows], nearest[rows]))]
    starts = run_starts(nearest[rows])
    rank = np.arange(len(rows)) - np.repeat(starts, np.diff(starts, append=len(rows)))
    doubt[rows] = np.bincount(nearest[rows], doubt[rows])[nearest[rows]] / (1 + rank)


def held_out_auc(held_out: Array, dee_prob: Array) -> tuple[float, float] | None:
    """How well the neighbours foretell whether most volunteers kept a source, and its error under chance.

    None if all the voted sources were kept, or none was.
    """
    from sklearn.metrics import roc_auc_score

    voted = ~np.isnan(held_out)
    is_kept = dee_prob[voted] >= 0.5
    n_kept, n_thrown = int(is_kept.sum()), int((~is_kept).sum())
    if not (n_kept and n_thrown):
        return None
    # Each pair of neighbours counts on both sides, which about doubles Mann and Whitney's variance.
    error = np.sqrt((n_kept + n_thrown + 1) / (6 * n_kept * n_thrown))
    return float(roc_auc_score(is_kept, held_out[voted])), float(error)


class TeamCheck(TypedDict):
    """Of the inspected sources whose ``dee_mean`` is ``below`` a cut, the share that the team calls false."""

    below: float | None
    inspected: int
    false: float | None


def team_agreement(dee_mean: Array, is_false: Array) -> list[TeamCheck]:
    """The check at each of the paper's cuts, and at none. Both arrays are of the inspected sources."""
    checks = []
    for cut in (0.1, CUT, None):
        verdicts = is_false[dee_mean < np.float32(cut or np.inf)]
        share = float(verdicts.mean()) if len(verdicts) else None
        checks.append(TeamCheck(below=cut, inspected=len(verdicts), false=share))
    return checks
