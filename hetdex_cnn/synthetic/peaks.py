"""Fibre spectra that hold a peak which the blind search would find, drawn without waiting for one.

A noise peak turns up once in a million tries. So the noise along the search's template is drawn from
its tail, jointly with the strength of whatever is really there, and the rest of it is ordinary.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.fit import FIT_REACH, SEARCH_WIDTH, SIGNAL_SHARE, unit_line
from hetdex_cnn.instrument.psf import PipelinePSF
from hetdex_cnn.instrument.search import COARSE
from hetdex_cnn.synthetic.families import IS_REAL, NOISE, choose
from hetdex_cnn.synthetic.scene import CENTRE, STRENGTH, Scene

#: The columns that the search and the fit see: 50 Å on each side of a peak, which may move a little.
WINDOW = slice(CENTRE - 29, CENTRE + 30)
#: A lattice of templates stands for the search: its coarse raster, at these Å from the site.
_SHIFTS = np.array([-3.0, -1.5, 0.0, 1.5, 3.0], np.float32)
_MIDDLE_POSITION, _MIDDLE_SHIFT = len(COARSE) // 2, len(_SHIFTS) // 2
#: 98% of the noise peaks in a catalog, and 99% of the lines, exceed this somewhere on the lattice.
_PEAK = 4.55
#: And over 99% of the lines exceed this at their own place. Noise beside a faint one may do the rest.
_LINE_TAIL = 3.3
#: Artifacts have no sky to agree with, so theirs begins where more of the tries succeed.
_ARTIFACT_TAIL = 4.7
_TRIES = 6


class Columns(NamedTuple):
    """What a scene puts in the fibres' extracted columns: (site, fibre, `WINDOW`), electrons."""

    light: Array
    pattern: Array
    #: The true variance without the pattern, and what a pattern of unit amplitude adds to it.
    variance: Array
    pattern_variance: Array


class Lattice:
    """The search's S/N on a lattice about each site. It is linear in the fibres' columns.

    ``gain`` (electrons for unit flux) and ``noise`` (electrons, as assumed) are (site, fibre, `WINDOW`).
    """

    def __init__(self, scene: Scene, psf: PipelinePSF, gain: Array, noise: Array) -> None:
        usable = ~scene.rejected[..., WINDOW]
        from_centre = scene.from_site[:, :, None, WINDOW] - _SHIFTS[:, None]
        line = unit_line(from_centre, SEARCH_WIDTH).astype(np.float32)
        precision = np.square(gain / noise)
        weight = (precision * (np.abs(scene.from_site[..., WINDOW]) < FIT_REACH))[:, :, None]
        # The fit has a free constant, so only the part of the line that a constant cannot mimic counts.
        line -= (weight * line).sum(axis=-1, keepdims=True) / weight.sum(axis=-1, keepdims=True)
        to_flux = weight * line / (weight * line * line).sum(axis=-1, keepdims=True)
        #: (site, fibre, shift, column): from electrons to the line's flux in the fibre.
        self._to_flux = to_flux * (usable / gain)[:, :, None]

        offset = scene.sites.offset[:, None] - COARSE[:, None]
        of_flux, of_variance = (c[..., 0] for c in psf.coefficients(offset, scene.sites.wave[:, None, None]))
        middle = weight.shape[-1] // 2
        under_line = 6 * (1 / precision[..., middle - 3 : middle + 4]).mean(axis=-1) * usable.any(axis=-1)
        #: (site, position, fibre): from the fibres' fluxes to the S/N.
        self._to_sn = SIGNAL_SHARE * of_flux / np.sqrt(of_variance @ under_line[..., None] + 1e-30)
        #: (site, fibre, column): from electrons to the S/N at the site itself.
        self.template = self._to_sn[:, _MIDDLE_POSITION, :, None] * self._to_flux[:, :, _MIDDLE_SHIFT]

    def at_site(self, electrons: Array) -> Array:
        """The S/N (site,) of ``electrons`` (site, fibre, column) at the site itself."""
        return np.einsum("nkc,nkc->n", self.template, electrons)

    def everywhere(self, electrons: Array) -> Array:
        """The S/N (site, try, position, shift) of ``electrons`` (site, fibre, try, column)."""
        flux = electrons @ self._to_flux.swapaxes(-1, -2)
        sn = self._to_sn @ flux.reshape(*flux.shape[:2], -1)
        return sn.reshape(len(sn), len(COARSE), -1, len(_SHIFTS)).swapaxes(1, 2)


class Drawn(NamedTuple):
    """The sites at which a peak was drawn, and for each of them what it is."""

    site: Array
    amplitude: Array  #: of the scene's pattern
    electrons: Array  #: (site, fibre, `WINDOW`)
    #: The lattice's highest point: arcsec and Å from the site.
    position: Array
    shift: Array

    def take(self, which: Array) -> Drawn:
        return Drawn(*(values[which] for values in self))


def draw_peaks(
    lattice: Lattice, columns: Columns, prior: Array, family: Array, rng: np.random.Generator
) -> Drawn:
    """Try each site a few times, and keep its first peak.

    ``prior`` (site, len(`STRENGTH`)) is how common each strength of the pattern is: all zero for noise.
    """
    is_noise = ~prior.any(axis=1, keepdims=True)
    tail = np.select([IS_REAL[family], family == NOISE], [_LINE_TAIL, _PEAK], _ARTIFACT_TAIL)
    amplitude, electrons = _draw_tails(lattice, columns, prior, tail, rng)
    sn = lattice.everywhere(electrons).reshape(len(prior), _TRIES, -1)
    position, shift = np.divmod(sn.argmax(axis=-1), len(_SHIFTS))
    # A noise peak may exceed the limit at several points, and would be drawn from each of them. It
    # belongs to its highest. A source has one place, wherever its peak lies.
    is_highest = (position == _MIDDLE_POSITION) & (shift == _MIDDLE_SHIFT)
    is_peak = (sn.max(axis=-1) > _PEAK) & (is_highest | ~is_noise)
    site = np.flatnonzero(is_peak.any(axis=1))
    first = is_peak.argmax(axis=1)[site]
    return Drawn(
        site,
        amplitude[site, first],
        electrons[site, :, first],
        COARSE[position[site, first]],
        _SHIFTS[shift[site, first]],
    )


def _draw_tails(
    lattice: Lattice, columns: Columns, prior: Array, tail: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Amplitudes (site, try) and electrons (site, fibre, try, column), given an S/N over ``tail``."""
    template = lattice.template
    lacking = (tail - lattice.at_site(columns.light))[:, None]
    scatter = np.sqrt(lattice.at_site(template * columns.variance))[:, None] + 1e-9
    odds = prior * ndtr((STRENGTH - lacking) / scatter)
    strength = STRENGTH[choose(odds, rng, _TRIES)] * odds.any(axis=1, keepdims=True)
    amplitude = (strength / np.maximum(lattice.at_site(columns.pattern), 1e-30)[:, None]).astype(np.float32)
    in_tail = (1 - rng.random(strength.shape)) * ndtr((strength - lacking) / scatter)
    deviations = -ndtri(in_tail.clip(1e-300, 1 - 1e-12))

    def of_try(values: Array) -> Array:
        return values.astype(np.float32)[:, None, :, None]

    variance = columns.variance[:, :, None] + of_try(amplitude) * columns.pattern_variance[:, :, None]
    noise = rng.standard_normal(variance.shape, np.float32) * np.sqrt(variance)
    # Replace the noise's part along the template with the one from the tail.
    direction = variance * template[:, :, None]
    along_variance = np.einsum("nktc,nkc->nt", direction, template) + 1e-18
    along = np.einsum("nktc,nkc->nt", noise, template)
    noise += direction * of_try((deviations * np.sqrt(along_variance) - along) / along_variance)
    return amplitude, noise + columns.light[:, :, None] + of_try(amplitude) * columns.pattern[:, :, None]
