"""Offsets on a flat patch of sky, in arcsec east and north; and a line's luminosity and width in km/s."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, expand
from hetdex_cnn.survey.constants import redshift

_PAIRS_AT_ONCE = 1 << 17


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
    """The ``fibers`` (K, 2) within ``radius`` of each of ``sites`` (n, 2), the nearest first.

    Returns their indices (n, k) and offsets (n, k, 2). Spare places repeat the first index, with offset NaN.
    """
    order = np.argsort(fibers[:, 1])

    def between(fiber: Array, site: Array) -> Array:
        return fibers[order[fiber]] - sites[site]

    index, offset = _within(fibers[order, 1], sites[:, 1], radius, between)
    return order[index], offset


class Neighbourhood:
    """Things on the sky, such as a shot's fibres, sorted so that those near a place are found fast."""

    def __init__(self, ra: Array, dec: Array) -> None:
        self._order = np.argsort(dec)
        self._ra, self._dec = (np.asarray(angle, np.float64)[self._order] for angle in (ra, dec))

    def around(self, ra: Array, dec: Array, radius: float) -> tuple[Array, Array]:
        """`nearby`, for places in degrees. ``radius`` and the offsets are in arcsec."""

        def between(thing: Array, place: Array) -> Array:
            return offsets(self._ra[thing], self._dec[thing], ra[place], dec[place])

        index, offset = _within(3600 * self._dec, 3600 * np.asarray(dec, np.float64), radius, between)
        return self._order[index] if len(self._order) else index, offset


def _within(
    north: Array, site_north: Array, radius: float, between: Callable[[Array, Array], Array]
) -> tuple[Array, Array]:
    """`nearby`, for things sorted by ``north``. ``between`` gives the offsets of pairs of thing and site."""
    first, last = (np.searchsorted(north, site_north + reach) for reach in (-radius, radius))
    in_band = last - first
    pairs = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty((0, 2)))]
    for part in blocks(len(site_north), max(1, _PAIRS_AT_ONCE // in_band.max(initial=1))):
        thing = expand(first[part], in_band[part])
        site = np.repeat(np.arange(part.start, part.stop), in_band[part])
        apart = between(thing, site)
        near = np.flatnonzero(distance(apart) < radius)
        near = near[np.lexsort((distance(apart[near]), site[near]))]
        pairs.append((thing[near], site[near], apart[near]))
    thing, site, apart = (np.concatenate(column) for column in zip(*pairs, strict=True))

    counts = np.bincount(site, minlength=len(site_north))
    place = expand(np.zeros_like(counts), counts)
    index = np.zeros((len(site_north), counts.max(initial=1)), np.intp)
    offset = np.full((*index.shape, 2), np.nan, np.float32)
    index[site[place == 0]] = thing[place == 0, None]
    index[site, place] = thing
    offset[site, place] = apart
    return index, offset


#: The redshifts at which the cosmology is tabulated. They hold those of Lyman-alpha in VIRUS.
REDSHIFTS = np.linspace(1.5, 4, 51)


@functools.cache
def _luminosity_distances() -> Array:
    """At each of `REDSHIFTS`, in cm."""
    from astropy.cosmology import Planck18

    return Planck18.luminosity_distance(REDSHIFTS).to_value("cm")


def luminosity(wave: Array, flux: Array | float) -> Array:
    """The luminosity in erg/s of a Lyman-alpha line seen at ``wave`` Å with ``flux`` 1e-17 erg/s/cm².

    It is NaN beyond `REDSHIFTS`.
    """
    centimetres = np.interp(redshift(wave), REDSHIFTS, _luminosity_distances(), np.nan, np.nan)
    return 4 * np.pi * centimetres**2 * 1e-17 * flux


def log_luminosity(wave: Array, flux: Array) -> Array:
    """The decimal log of `luminosity`; not finite unless the flux is positive."""
    with np.errstate(all="ignore"):
        return np.log10(luminosity(wave, flux))


def fwhm_kms(wave: Array, linewidth: Array) -> Array:
    """The full width at half maximum in km/s, from the centre and the Gaussian sigma in Å."""
    with np.errstate(all="ignore"):
        return 2.3548 * 299_792.458 * linewidth / wave
