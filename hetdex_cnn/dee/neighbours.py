"""What the voted neighbours in a map say."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree
from scipy.special import ndtr

from hetdex_cnn.aliases import Array
from hetdex_cnn.util.arrays import blocks, run_starts

NEIGHBOURS = 50
#: House et al. reject what lies below this.
CUT = 0.2
_AT_ONCE = 50_000


@dataclass
class Verdicts:
    #: The mean ``dee_prob`` of the 50 nearest voted sources. A voted source is the first of its own.
    mean: Array
    #: For a voted source, the mean without its own vote; else NaN.
    held_out: Array
    #: For an unvoted source, about how many sources a vote on it may move across the cut; else NaN.
    priority: Array


def consult(xy: Array, dee_prob: Array, cores: int) -> Verdicts:
    """``dee_prob`` is NaN where there are no votes. At least 50 sources have them."""
    voted = np.flatnonzero(~np.isnan(dee_prob))
    tree, votes, k = cKDTree(xy[voted]), dee_prob[voted].astype(float), min(NEIGHBOURS + 1, len(voted))
    out = Verdicts(*(np.full(len(xy), np.nan, np.float32) for _ in range(3)))
    nearest = np.empty(len(xy), np.int64)
    order = cKDTree(xy, balanced_tree=False).indices  # neighbours in turn find the tree in the cache
    for part in blocks(len(xy), _AT_ONCE):
        at = order[part]
        rows = tree.query(xy[at], k, workers=cores)[1]
        near = votes[rows]
        out.mean[at], nearest[at] = near[:, :NEIGHBOURS].mean(axis=1), rows[:, 0]
        out.held_out[at] = (near.sum(axis=1) - dee_prob[at]) / (k - 1)
        out.priority[at] = ndtr(-np.abs(out.mean[at] - CUT) * np.sqrt(NEIGHBOURS) / (near.std(axis=1) + 1e-6))
    out.priority[voted] = np.nan
    _share_out(out.priority, nearest)
    return out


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


def held_out_auc(held_out: Array, dee_prob: Array) -> dict[str, float | None]:
    """How well the neighbours foretell whether most volunteers kept a source, with its error under chance."""
    from sklearn.metrics import roc_auc_score

    voted = ~np.isnan(held_out)
    kept = dee_prob[voted] >= 0.5
    a, b = int(kept.sum()), int((~kept).sum())
    if not (a and b):
        return {"auc": None, "auc_error": None}
    # Each pair of neighbours counts on both sides, which about doubles Mann and Whitney's variance.
    return {
        "auc": float(roc_auc_score(kept, held_out[voted])),
        "auc_error": float(np.sqrt((a + b + 1) / (6 * a * b))),
    }


def team_agreement(dee_mean: Array, vis_class: Array) -> list[dict[str, float | None]]:
    """Of the inspected sources below each of the paper's cuts, the share that the team too called false."""
    inspected = ~np.isnan(dee_mean) & ~np.isnan(vis_class) & (vis_class != 0)
    out: list[dict[str, float | None]] = []
    for cut in (0.1, CUT, None):
        false = vis_class[inspected if cut is None else inspected & (dee_mean < np.float32(cut))] <= 2
        out.append(
            {"below": cut, "inspected": len(false), "false": float(false.mean()) if len(false) else None}
        )
    return out
