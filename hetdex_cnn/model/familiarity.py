"""Status bit 32: whether a cutout looks like those that a model has seen."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.model.inputs import CROP

#: Each trait, and the least by which its limits are widened.
TRAITS = {"core": 0.0, "stripes": 0.0, "contrast": 0.0, "flat": 4.0, "ties": 2.0}
#: The share of the known cutouts that lies beyond each limit, before the limits are widened by this
#: share of their distance from the median.
_TAIL, _MARGIN = 0.002, 0.1
#: A line of about S/N 17 has this ``core``. Brighter ones are too rare for a sample to show their range, and
#: their own light raises the first three traits, so those have no upper limit for them.
_BRIGHT = 3.0
#: Ordinary data have under 1% of their rows marked. Above this share, the whole input has drifted.
DRIFT_SHARE = 0.05

Limits = dict[str, list[float]]


def traits(crops: Array) -> Array:
    """(n, traits) of standardised crops.

    They are the light at the line; the variance on the trace over that in the gap above it; the crop's
    share of the window's variance; how many pixels equal their neighbour; and how many share the
    highest value.
    """
    flat = crops.reshape(len(crops), -1)
    power = np.einsum("nij,nij->ni", crops, crops)
    scatter = np.maximum(power - np.einsum("nij->ni", crops) ** 2 / CROP, 1e-6)  # blind to a continuum
    out = np.empty((len(crops), len(TRAITS)), np.float32)
    out[:, 0] = np.einsum("nij->n", crops[:, 1:6, CROP // 2 - 2 : CROP // 2 + 3]) / 25
    out[:, 1] = np.log(scatter[:, 1:5].sum(axis=1) / scatter[:, 7:].sum(axis=1))
    out[:, 2] = power.sum(axis=1) / flat.shape[1]
    out[:, 3] = (flat[:, 1:] == flat[:, :-1]).sum(axis=1, dtype=np.uint16)
    out[:, 4] = (flat == flat.max(axis=1, keepdims=True)).sum(axis=1, dtype=np.uint16)
    return out


def fit_limits(crops: Array) -> Limits:
    """For each of the `traits`, the range outside which a cutout is unlike these training cutouts."""
    low, middle, high = np.quantile(traits(crops), [_TAIL, 0.5, 1 - _TAIL], axis=0)
    # A small sample has not seen its own tails.
    margin, least = _MARGIN + 30 / len(crops), list(TRAITS.values())
    low, high = (
        low - np.maximum(margin * (middle - low), least),
        high + np.maximum(margin * (high - middle), least),
    )
    return {name: [float(a), float(b)] for name, a, b in zip(TRAITS, low, high, strict=True)}


def unfamiliar(crops: Array, limits: Limits) -> Array:
    """True for each cutout that has one of its `traits` outside the limits."""
    values, (low, high) = traits(crops), np.array([limits[name] for name in TRAITS], np.float32).T
    above = values > high
    above[values[:, 0] > _BRIGHT, :3] = False
    return ((values < low) | above).any(axis=1)
