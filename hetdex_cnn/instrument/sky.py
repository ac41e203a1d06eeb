"""Positions on a flat patch of sky, in arcsec east and north."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.util.arrays import blocks

_PAIRS_AT_ONCE = 1 << 20


def offsets(ra: Array, dec: Array, ra0: Array | float, dec0: Array | float) -> Array:
    """How far (``ra``, ``dec``) lies from (``ra0``, ``dec0``), all in degrees: (..., 2) in arcsec."""
    ra, dec, ra0, dec0 = (np.asarray(angle, np.float64) for angle in (ra, dec, ra0, dec0))
    east = ((ra - ra0 + 180) % 360 - 180) * np.cos(np.radians(dec0))
    return 3600 * np.stack(np.broadcast_arrays(east, dec - dec0), axis=-1)


def moved(ra0: Array | float, dec0: Array | float, offset: Array) -> tuple[Array, Array]:
    """The inverse of `offsets`: the ``ra`` and ``dec`` that lie at ``offset`` from (``ra0``, ``dec0``)."""
    ra0, dec0, offset = (np.asarray(values, np.float64) for values in (ra0, dec0, offset))
    return (ra0 + offset[..., 0] / 3600 / np.cos(np.radians(dec0))) % 360, dec0 + offset[..., 1] / 3600


def direction(position_angle: float) -> Array:
    """The unit vector at a position angle, in degrees east of north."""
    angle = np.radians(position_angle)
    return np.array([np.sin(angle), np.cos(angle)])


def distance(offset: Array) -> Array:
    """The length of each offset."""
    return np.sqrt(offset[..., 0] ** 2 + offset[..., 1] ** 2)


def nearby(fibers: Array, sites: Array, radius: float) -> tuple[Array, Array]:
    """The ``fibers`` (K, 2) within ``radius`` of each of ``sites`` (n, 2).

    Returns their indices (n, k) and offsets (n, k, 2). Spare places have index 0 and offset NaN.
    Every pair is tested, so give it an IFU's fibres and not a whole shot's.
    """
    pairs = [np.empty((2, 0), np.intp)]
    for part in blocks(len(sites), max(1, _PAIRS_AT_ONCE // max(1, len(fibers)))):
        east, north = (fibers[:, axis] - sites[part, axis, None] for axis in (0, 1))
        pairs.append(np.nonzero(east**2 + north**2 < radius**2) + np.array([[part.start], [0]]))
    site, fiber = np.concatenate(pairs, axis=1)
    counts = np.bincount(site, minlength=len(sites))
    place = np.arange(len(site)) - (np.cumsum(counts) - counts)[site]
    index = np.zeros((len(sites), counts.max(initial=1)), np.intp)
    offset = np.full((*index.shape, 2), np.nan, np.float32)
    index[site, place] = fiber
    offset[site, place] = fibers[fiber] - sites[site]
    return index, offset
