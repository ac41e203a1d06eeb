"""How a point source's light is shared among fibres: as it really is, and as the pipeline assumes."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.survey.sky import direction, distance, moved

#: A fibre's radius, and the radius within which the pipeline uses fibres, in arcsec.
FIBER_RADIUS, APERTURE = 0.75, 3.5
#: The power of the Moffat profile.
BETA = 3.9
#: The pipeline computes its weights at these wavelengths, and interpolates between them.
NODES = np.array([3500.0, 4000.0, 4500.0, 5000.0, 5500.0])
_ASSUMED_REFRACTION = np.array([-0.74, -0.40, 0.0, 0.08, 0.20])
_REFRACTION_AT_NODES = np.array([-0.74, -0.40, -0.08, 0.08, 0.20])
_TRUE_REFRACTION = np.polynomial.Polynomial.fit(NODES, _REFRACTION_AT_NODES, 3)

#: The pipeline averages over a fibre on a 10 x 10 grid. Our table of its shares is five times finer.
_SAMPLES, _FINER = 10, 5
_TABLE_STEP = 2 * FIBER_RADIUS / (_SAMPLES - 1) / _FINER
_TABLE_REACH = round(APERTURE / _TABLE_STEP) + 1
_TABLE_SIDE = 2 * _TABLE_REACH + 1


def refraction(wave: Array | float) -> Array:
    """How far the atmosphere moves a source along the shot's position angle, in arcsec."""
    return _TRUE_REFRACTION(np.asarray(wave, np.float64))


def catalog_shift(wave: Array) -> Array:
    """How far along the shot's position angle HDR3 centres a line's weights from its position, in arcsec.

    It is `refraction`, but linear between the `NODES`, which fits a real detection's weights better.
    """
    return np.interp(wave, NODES, _REFRACTION_AT_NODES)


def with_refraction(ra: Array, dec: Array, wave: Array, pa: float) -> tuple[Array, Array]:
    """Where to centre the weights, in a shot at ``pa`` degrees, for positions that are free of refraction."""
    return moved(ra, dec, catalog_shift(wave)[..., None] * direction(pa))


def without_refraction(ra: Array, dec: Array, wave: Array, pa: float) -> tuple[Array, Array]:
    """The inverse of `with_refraction`."""
    return with_refraction(ra, dec, wave, pa + 180)


def fwhm_at(wave: Array | float, seeing: float) -> Array:
    """The PSF's FWHM at a wavelength. ``seeing`` is the FWHM at 4550 Å."""
    return seeing * (np.asarray(wave) / 4550) ** -0.2


def _moffat(radius_squared: Array, fwhm: Array | float, beta: float) -> Array:
    """A Moffat profile of unit flux, times a fibre's area."""
    scale = 4 * (2 ** (1 / beta) - 1) / fwhm**2
    return scale * (beta - 1) * FIBER_RADIUS**2 * (1 + scale * radius_squared) ** -beta


class TruePSF:
    """A Moffat PSF that narrows towards the red and is moved by refraction along ``pa`` degrees."""

    _STEP, _REACH = 0.02, 12.0  # arcsec
    _WAVES = np.linspace(3400, 5600, 12)

    def __init__(self, seeing: float, pa: float, beta: float = BETA) -> None:
        self.seeing = seeing
        self._direction = direction(pa)
        # Gauss-Legendre in the square of the radius, and even steps in angle, integrate over a fibre.
        roots, ring_weights = np.polynomial.legendre.leggauss(4)
        angles = (np.arange(6) + 0.5) * np.pi / 6
        points = FIBER_RADIUS * np.sqrt((roots[:, None] + 1) / 2) * np.exp(1j * angles)
        centres = np.arange(0, self._REACH + 2 * self._STEP, self._STEP)
        fwhm = fwhm_at(self._WAVES, seeing)[:, None, None, None]
        light = _moffat(np.abs(centres[:, None, None] - points) ** 2, fwhm, beta)
        self._table = (light.mean(axis=-1) @ ring_weights / 2).astype(np.float32)

    def shares(self, offset: Array, wave: Array | float) -> Array:
        """The share of the light at ``wave`` that a fibre at ``offset`` takes. The two broadcast."""
        radius = distance(offset - refraction(wave)[..., None] * self._direction)
        lit = radius < self._REACH
        ring, outward = _split(np.where(lit, radius, 0) / self._STEP)
        node, redward = _split(np.interp(wave, self._WAVES[:-1], np.arange(len(self._WAVES) - 1)))
        blue, red = (
            _between(self._table[row, ring], self._table[row, ring + 1], outward) for row in (node, node + 1)
        )
        return _between(blue, red, redward) * lit


class PipelinePSF:
    """The pipeline's weights for a shot's ``fwhm_virus`` and ``structaz``, faults included."""

    def __init__(self, seeing: float, structaz: float) -> None:
        self.seeing = seeing
        planes = [
            _sampled_shares(float(fwhm_at(wave, seeing)), shift * direction(structaz))
            for wave, shift in zip(NODES, _ASSUMED_REFRACTION, strict=True)
        ]
        self._table = np.stack([*planes, _sampled_shares(seeing, np.zeros(2))], axis=-1).reshape(-1, 6)

    def shares(self, offset: Array) -> Array:
        """Each fibre's share of the light, which is ``/Fibers.weight``; 0 outside the aperture."""
        return self.look_up(offset)[..., -1]

    def look_up(self, offset: Array) -> Array:
        """Each fibre's shares, (..., 6): at the five `NODES`, and then without refraction."""
        inside = distance(offset) < APERTURE
        used = offset[inside].astype(np.float32, copy=False)
        (column, eastward), (row, northward) = (
            _split(used[:, axis] / np.float32(_TABLE_STEP) + _TABLE_REACH) for axis in (0, 1)
        )
        corner = column * _TABLE_SIDE + row
        west, east = (
            _between(self._table.take(at, axis=0), self._table.take(at + 1, axis=0), northward[:, None])
            for at in (corner, corner + _TABLE_SIDE)
        )
        shares = np.zeros((*inside.shape, 6), np.float32)
        shares[inside] = _between(west, east, eastward[:, None])
        return shares

    def weights(self, offset: Array, wave: Array) -> tuple[Array, Array]:
        """The weights (..., k, b) of fibres at ``offset`` (..., k, 2) in bins at ``wave`` (..., b).

        Also returns the aperture correction, (..., b). The weights do not add up to 1.
        """
        shares = self.look_up(offset)
        at_nodes, plain = shares[..., :-1], shares[..., -1:]
        node = np.interp(wave, NODES, np.arange(len(NODES))).astype(np.float32)
        tents = np.maximum(1 - np.abs(node[..., None, :] - np.arange(len(NODES), dtype="f4")[:, None]), 0)
        # A fibre outside the aperture has no share at any wavelength: give it a ratio of 1.
        unused = plain == 0
        ratio = ((at_nodes + unused) / (at_nodes[..., 2:3] + unused)) @ tents
        total = plain.swapaxes(-1, -2) @ ratio
        apcor = (at_nodes.sum(axis=-2, keepdims=True) @ tents)[..., 0, :]
        return plain / (ratio * np.where(total > 0, total, 1)), apcor

    def coefficients(self, offset: Array, wave: Array) -> tuple[Array, Array]:
        """Factors (..., k, b) that sum fibres' fluxes to ``spec1d``, and variances to its variance."""
        return coefficients_of(*self.weights(offset, wave))


def coefficients_of(weights: Array, apcor: Array) -> tuple[Array, Array]:
    """Factors that sum fibres' fluxes to one spectrum, and their variances to its variance.

    ``weights`` and ``apcor``, the aperture correction, are as `PipelinePSF.weights` returns them.
    """
    apcor = np.where(apcor > 0, apcor, np.inf)[..., None, :]
    of_flux = weights / (np.maximum(np.square(weights).sum(axis=-2, keepdims=True), 1e-30) * apcor)
    return of_flux, of_flux / apcor


def _sampled_shares(fwhm: float, shift: Array) -> Array:
    """A table, by a fibre's offset east and north, of the mean over the pipeline's sample points.

    The pipeline moves the points by ``shift`` but not the fibre, and drops those that leave it.
    """
    points = np.linspace(-FIBER_RADIUS, FIBER_RADIUS, _SAMPLES)
    inside = np.hypot(points[:, None] + shift[0], points + shift[1]) < FIBER_RADIUS
    axis = (np.arange(_TABLE_SIDE + (_SAMPLES - 1) * _FINER) - _TABLE_REACH) * _TABLE_STEP - FIBER_RADIUS
    light = _moffat(((axis[:, None] + shift[0]) ** 2 + (axis + shift[1]) ** 2).astype("f4"), fwhm, BETA)
    table = np.zeros((_TABLE_SIDE, _TABLE_SIDE), np.float32)
    for east, north in np.argwhere(inside) * _FINER:
        table += light[east : east + _TABLE_SIDE, north : north + _TABLE_SIDE]
    return table / np.float32(inside.sum())


def _split(values: Array | float) -> tuple[Array, Array]:
    """The whole parts, as indices, and the fractions."""
    whole = np.floor(values)
    return whole.astype(np.intp), (values - whole).astype(np.float32, copy=False)


def _between(low: Array, high: Array, fraction: Array) -> Array:
    return low + (high - low) * fraction
