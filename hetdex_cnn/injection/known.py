"""What the survey's catalogs already hold in a shot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.instrument import sky
from hetdex_cnn.instrument.search import SAME_LINE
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
