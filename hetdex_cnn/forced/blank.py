"""What the catalogs already hold in a shot, and the blank sky between."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.forced.sites import ShotSky
from hetdex_cnn.instrument.search import SAME_LINE
from hetdex_cnn.survey import sky
from hetdex_cnn.survey.constants import FIRST_CURRENT_ID
from hetdex_cnn.survey.detections import DetectionFile

#: The catalogs' value for an id that does not exist.
NO_ID = -999


@dataclass(frozen=True)
class KnownSources:
    """A shot's catalogued sources. ``wave`` and ``sn`` are NaN for a continuum source."""

    detectid: Array
    ra: Array
    dec: Array
    wave: Array
    sn: Array

    @classmethod
    def read(
        cls, shotid: int, lines: Sequence[DetectionFile], continua: Sequence[DetectionFile] = ()
    ) -> KnownSources:
        """A shot's rows in files of emission ``lines``, and of continuum sources."""
        parts = [(np.empty(0, np.int64), *np.empty((4, 0)))]
        for file in [*lines, *continua]:
            rows = file.select(None, np.array([shotid]), None)
            detectid, ra, dec = file.read(["detectid", "ra", "dec"], rows).values()
            fitted = (
                file.read(["wave", "sn"], rows).values() if file in lines else np.full((2, len(ra)), np.nan)
            )
            parts.append((detectid, ra, dec, *fitted))
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def current(self) -> KnownSources:
        """Without hdr2.1's sources, if a later release has the shot too."""
        is_current = self.detectid >= FIRST_CURRENT_ID
        if not is_current.any():
            return self
        return KnownSources(*(values[is_current] for values in vars(self).values()))

    def any_near(self, ra: Array, dec: Array, wave: Array, radius: float, wave_range: float) -> Array:
        """Which places have a continuum source within ``radius``, or a line also within ``wave_range``."""
        _, arcsec, angstrom = self._around(ra, dec, wave, radius)
        return np.count_nonzero(np.isfinite(arcsec) & ~(angstrom >= wave_range), axis=1) > 0

    def ids_at(self, ra: Array, dec: Array, wave: Array) -> Array:
        """The id of the nearest line within `SAME_LINE` of each place, or `NO_ID`."""
        radius, wave_range = SAME_LINE
        detectid, arcsec, angstrom = self._around(ra, dec, wave, radius)
        apart = np.where(
            np.isfinite(arcsec) & (angstrom < wave_range),
            np.hypot(arcsec / radius, angstrom / wave_range),
            np.inf,
        )
        nearest = (np.arange(len(apart)), apart.argmin(axis=1))
        return np.where(np.isfinite(apart[nearest]), detectid[nearest], NO_ID)

    def _around(self, ra: Array, dec: Array, wave: Array, radius: float) -> tuple[Array, Array, Array]:
        """The ids (n, k) of the sources within ``radius``, and how far off they are, in arcsec and in Å."""
        index, offset = sky.Neighbourhood(self.ra, self.dec).around(ra, dec, radius)
        # One more entry gives the spare places something to point to, even in a shot without sources.
        ids, waves = np.append(self.detectid, NO_ID), np.append(self.wave, np.nan)
        return ids[index], sky.distance(offset), np.abs(waves[index] - wave[:, None])


#: A site is not blank within both this many arcsec and this many Å of a known line.
CLEARANCE = (6.0, 100.0)
#: Nor within this many arcsec of a fibre whose mean flux is over this share of its error: about g = 24.
_CONTINUUM_REACH, _CONTINUUM_LEVEL = 3.0, 0.25
#: Sites scatter about fibres by this many arcsec, which leaves no trace of the fibres' pattern.
_SCATTER = 0.75
_MOST_DRAWS = 20


def is_blank(shot: ShotSky, known: KnownSources, ra: Array, dec: Array, wave: Array) -> Array:
    """Which places lie on the fibres, and clear of ``known`` sources and of any continuum in the fibres."""
    sites = shot.sites(ra, dec, wave, _CONTINUUM_REACH)
    blank = sites.covered & ~known.any_near(ra, dec, wave, *CLEARANCE)
    blank[blank] = (continuum_levels(shot, sites.fiber[blank]) <= _CONTINUUM_LEVEL).all(axis=1)
    return blank


def continuum_levels(shot: ShotSky, fibers: Array) -> Array:
    """Each fibre's mean flux over its whole spectrum, in units of its error. Lines count for little."""
    shot.file.require_spectra()
    distinct, which = np.unique(fibers, return_inverse=True)
    level = np.zeros(len(distinct), np.float32)
    for part in blocks(len(distinct), 512):
        flux, error = (shot.file.whole(name, distinct[part]) for name in ("calfib", "calfibe"))
        good = (error > 0) & np.isfinite(flux)
        deviations = np.clip(np.where(good, flux, 0) / np.where(good, error, 1), -3, 3)
        level[part] = deviations.sum(axis=1) / np.maximum(good.sum(axis=1), 1)
    return level[which].reshape(fibers.shape)


def blank_places(
    shot: ShotSky, known: KnownSources, wave: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """For each wavelength a blank place, uniform over the shot's fibres: ``ra``, ``dec`` and the IFU.

    The IFU is -1 for a wavelength at which known sources leave no room.
    """
    shot.file.require_planting()
    fibers = np.concatenate(shot.file.ifus)
    ifu_of = np.repeat(np.arange(len(shot.file.ifus)), [len(rows) for rows in shot.file.ifus])
    ra, dec, ifu = np.empty(len(wave)), np.empty(len(wave)), np.full(len(wave), -1)
    waiting = np.arange(len(wave))
    for draw in range(_MOST_DRAWS):
        # A wavelength that is hard to place gets more and more tries.
        tries = np.repeat(waiting, min(2**draw, max(1, 4096 // len(waiting))))
        chosen = rng.integers(len(fibers), size=len(tries))
        fiber_ra, fiber_dec = (shot.file.index[name][fibers[chosen]] for name in ("ra", "dec"))
        place = sky.moved(fiber_ra, fiber_dec, rng.normal(0, _SCATTER, (len(tries), 2)))
        good = is_blank(shot, known, *place, wave[tries])
        for column, values in zip((ra, dec, ifu), (*place, ifu_of[chosen]), strict=True):
            column[tries[good]] = values[good]
        waiting = np.setdiff1d(waiting, tries[good])
        if not len(waiting):
            break
    if len(waiting) == len(wave):
        raise InputError(f"{shot.file.path} has no blank sky: sources cover nearly all of its fibres.")
    return ra, dec, ifu
