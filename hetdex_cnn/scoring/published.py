"""The collaboration's own scores, as the survey's catalogs carry them, and whether ours agree."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.status import UPSTREAM_SCORE, is_rough
from hetdex_cnn.cutouts.targets import Targets, described
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.scoring.tables import SAME

_NAMES = ("p_cnn", UPSTREAM_SCORE)


def published_scores(targets: Targets) -> Array:
    """The input's published scores, with NaN where it has none. Exactly 1 and exactly 0 mean unscored."""
    public, internal = map(described(targets, _NAMES).columns.__getitem__, _NAMES)
    published = np.where(np.isnan(public), internal, public)
    return np.where((published > 0) & (published < 1), published, np.nan)


def _rounding(published: Array) -> float:
    """The most by which the way that they were stored has moved these scores."""
    for decimals in range(1, 6):
        if np.abs(published - published.round(decimals)).max() < 1e-7:
            return 0.5 * 10.0**-decimals
    return 2.0**-12 if np.array_equal(published, published.astype(np.float16)) else 0.0


def compare_with_published(targets: Targets, model: Model, score: Array, status: Array) -> None:
    """For the collaboration's weights on a catalog that has their scores, say how many of ours agree."""
    catalog = targets.sources.catalog
    is_theirs = (
        catalog is not None and catalog.table.find(*_NAMES) and "model_sha256" not in catalog.table.meta
    )
    if not (is_theirs and model.is_collaborations):
        return
    published = published_scores(targets)
    rows = np.flatnonzero(np.isfinite(published) & np.isfinite(score) & ~is_rough(status))
    if not len(rows):
        return
    gap, limit = np.abs(score[rows] - published[rows]), _rounding(published[rows]) + SAME
    agree, worst = np.count_nonzero(gap <= limit), rows[gap.argmax()]
    text = (
        f"{agree:,} of {len(rows):,} scores agree with the catalog's own, to its precision of {limit:.2g}. "
        f"The largest gap is {gap.max():.2g}, at {targets.detectid[worst]}: {score[worst]:.6f} against "
        f"{published[worst]:.6f}"
    )
    if agree == len(rows):
        tell(text)
    else:
        warn(f"only {text}. Were those made by other weights, or from another reduction?")
