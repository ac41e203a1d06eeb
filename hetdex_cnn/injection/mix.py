"""The proportions in which templates make up a catalog.

Many artifacts score as faint lines do, so scores alone cannot tell how many there are. Their wavelengths,
widths and S/N can. Here the templates' counts in cells of all four are fitted to the catalog's, by Poisson
maximum likelihood. A calibration starts from the result, and adjusts it to each selection.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import SCORE
from hetdex_cnn.synthetic.virus import SKY_PEAKS

#: The catalog columns that are used, besides the score.
COLUMNS = ("sn", "wave", "linewidth")
_SN_EDGES, _WIDTH_EDGES = [5.1, 5.5, 6.2, 7.5], [2.6, 3.8]
_SCORE_QUANTILES = [0.2, 0.4, 0.6, 0.75, 0.9]
#: A row is on a sky line if it lies within this many Å of one.
_SKY_LINE_REACH = 5
_SHAPE = (len(_SN_EDGES) + 1, len(_WIDTH_EDGES) + 1, 2, len(_SCORE_QUANTILES) + 1)
_STEPS = 300


def _cells(rows: Mapping[str, Array], score_edges: Array) -> Array:
    on_sky_line = (np.abs(rows["wave"][:, None] - list(SKY_PEAKS)) < _SKY_LINE_REACH).any(axis=1)
    places = (np.digitize(rows["sn"], _SN_EDGES), np.digitize(rows["linewidth"], _WIDTH_EDGES), on_sky_line)
    return np.ravel_multi_index((*places, np.digitize(rows[SCORE], score_edges)), _SHAPE)


def fit_mix(
    templates: Mapping[str, Array], group: Array, weights: Array, catalog: Mapping[str, Array]
) -> Array:
    """``weights``, scaled so that the templates add up to the catalog. Both have `COLUMNS` and the score.

    ``group`` is 0 for a line. The lines have an amount of their own at each S/N and width, since the trials'
    spread in those is arbitrary. Every other group has one amount.
    """
    edges = np.quantile(catalog[SCORE], _SCORE_QUANTILES)
    n_cells = int(np.prod(_SHAPE))
    cell, counts = _cells(templates, edges), np.bincount(_cells(catalog, edges), minlength=n_cells)
    amount = np.where(group == 0, group.max() + 1 + cell // (_SHAPE[2] * _SHAPE[3]), group)
    # A catalog that was cut on a column is matched only by the templates within its range.
    is_inside = np.all(
        [
            (templates[name] >= catalog[name].min()) & (templates[name] <= catalog[name].max())
            for name in COLUMNS
        ],
        axis=0,
    )
    shapes = np.zeros((amount.max() + 1, n_cells))
    np.add.at(shapes, (amount[is_inside], cell[is_inside]), weights[is_inside])
    totals = np.maximum(shapes.sum(axis=1), 1e-9)
    factors = np.ones(len(shapes))
    for _ in range(_STEPS):  # expectation maximisation; one row more for each amount keeps it above zero
        explained = factors * (shapes @ (counts / np.maximum(factors @ shapes, 1e-9)))
        factors = (explained + 1) / (totals + 1)
    return weights * factors[amount]
