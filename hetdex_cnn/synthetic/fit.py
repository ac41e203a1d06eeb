"""The survey's detection statistic: a Gaussian and a constant, fitted to the PSF-weighted spectrum."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.synthetic import instrument as virus
from hetdex_cnn.synthetic.scene import CENTRE, Scene, X

#: The fit sees this many columns, about 50 Å, on each side.
REACH = 25
WINDOW = slice(CENTRE - REACH, CENTRE + REACH + 1)
_STEPS = np.arange(-1, 1.1, 0.5)
_POSITIONS = np.array([(x, y) for x in _STEPS for y in _STEPS if np.hypot(x, y) < 1.2])


class _Templates:
    """Gaussians of unit sum over a grid of centres and widths, in pixels."""

    def __init__(self, centres: Array, sigmas: Array) -> None:
        self.centre, self.sigma = (grid.ravel() for grid in np.meshgrid(centres, sigmas))
        shapes = np.exp(-0.5 * np.minimum(((X[WINDOW, None] - self.centre) / self.sigma) ** 2, 60))
        self.shapes = shapes / shapes.sum(axis=0)

    def fit(self, spectrum: Array, weight: Array) -> tuple[Array, Array, Array]:
        """For each template: the flux, the constant, and the signed root of the fall in chi-square."""
        total = weight.sum(axis=-1, keepdims=True) + 1e-30
        mean, overlap = (weight * spectrum).sum(axis=-1, keepdims=True) / total, weight @ self.shapes
        information = np.maximum(weight @ self.shapes**2 - overlap**2 / total, 1e-30)
        flux = (weight * (spectrum - mean)) @ self.shapes / information
        return flux, mean - flux * overlap / total, flux * np.sqrt(information)


_SEARCH = _Templates(np.arange(-2, 2.1, 0.5), np.array([1.5]))
_REFINE = _Templates(np.arange(-2.4, 2.5, 0.2), np.geomspace(0.6, 8, 48))


def _combine(fractions: Array, spectra: Array, weights: Array) -> tuple[Array, Array]:
    """Horne's optimal sum over fibres, and its inverse variance."""
    weight = fractions**2 @ weights
    return fractions @ (spectra * weights) / np.maximum(weight, 1e-30), weight


def fit_lines(scene: Scene, spectra: Array, weights: Array) -> dict[str, Array]:
    """Search the position with the width fixed, then free the width.

    ``spectra`` and their inverse variances ``weights`` are (site, fibre, column).
    """
    sites, each = scene.sites, np.arange(len(scene.sites))
    distance = np.linalg.norm(sites.offset[:, None] - _POSITIONS[:, None], axis=-1)
    fractions = (
        virus.fiber_fraction(distance, scene.shot.seeing)
        * (distance < virus.APERTURE)
        * sites.present[:, None]
    )
    best = (
        _SEARCH.fit(*_combine(fractions, spectra[..., WINDOW], weights[..., WINDOW]))[2]
        .max(axis=2)
        .argmax(axis=1)
    )
    fractions = fractions[each, best]
    spectrum, weight = (values[:, 0] for values in _combine(fractions[:, None], spectra, weights))

    flux, constant, significance = _REFINE.fit(spectrum[:, WINDOW], weight[:, WINDOW])
    chosen = significance.argmax(axis=1)
    flux, constant, significance = (values[each, chosen] for values in (flux, constant, significance))
    centre, sigma = _REFINE.centre[chosen], _REFINE.sigma[chosen]
    residual = spectrum[:, WINDOW] - constant[:, None] - flux[:, None] * _REFINE.shapes.T[chosen]
    variance = 1 / np.maximum(weight, 1e-9)
    inside = np.clip(np.maximum(2 * sigma, 3 / scene.step)[:, None] + 0.5 - np.abs(X - centre[:, None]), 0, 1)
    error = np.sqrt((inside * variance).sum(axis=1))
    # Each fibre was sampled at its own fraction of a pixel from the site.
    shift = centre - (fractions**2 * scene.phase).sum(axis=1) / (fractions**2).sum(axis=1)
    unit = virus.electrons_per_flux(sites.wave, scene.shot.throughput)
    density = 1 / (unit * scene.step)[:, None]
    return {
        "position": sites.position + _POSITIONS[best],
        "fractions": fractions,
        "distance": distance[each, best],
        "wave": (sites.wave + shift * scene.step).astype(np.float32),
        "sn": (0.95 * flux / error).astype(np.float32),
        "significance": significance,
        "flux": flux / unit,
        "flux_noise_1sigma": error / unit,
        "linewidth": sigma * scene.step,
        "continuum": constant * density[:, 0],
        "chi2": (residual**2 * weight[:, WINDOW]).sum(axis=1) / (2 * REACH + 1 - 4),
        "spectrum": spectrum * density,
        "spectrum_err": np.sqrt(variance) * density,
        "spectrum_wave": scene.waves + ((shift - centre) * scene.step)[:, None],
    }
