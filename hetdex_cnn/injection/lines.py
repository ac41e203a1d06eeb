"""Emission lines planted in a shot's frames and spectra, in memory, and then searched for."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.injection.blank import blank_places
from hetdex_cnn.injection.footprint import LIT_FIBERS, Footprint
from hetdex_cnn.injection.sites import Alteration, ShotSky, Sites, filled
from hetdex_cnn.injection.trials import (
    SEARCH_RADIUS,
    Shot,
    Trials,
    batches,
    enter_fits,
    new_rows,
    with_pixels,
)
from hetdex_cnn.instrument.extraction import Patches, extract
from hetdex_cnn.instrument.fit import unit_line
from hetdex_cnn.instrument.limits import flux_limit
from hetdex_cnn.instrument.psf import TruePSF
from hetdex_cnn.instrument.search import measure
from hetdex_cnn.survey.fibers import ShotFibers
from hetdex_cnn.util.arrays import end_to_end

#: The ranges of the lines' wavelength and sigma, in Å. Wavelengths are uniform, and widths log-uniform.
WAVES, WIDTHS = (3500.0, 5500.0), (2.3, 9.0)
#: The lines' flux over the local limit, and the share of them that is fainter. Between these marks it is
#: log-uniform. The brightest reach S/N 25. Noise lifts few of the faintest over the limit, but the sky has
#: so many that they matter to its counts.
_BRIGHTNESS = np.array([0.3, 0.5, 0.8, 1.3, 2.2, 5.3])
_FAINTER = np.array([0.0, 0.15, 0.43, 0.70, 0.88, 1.0])


def plant_lines(shot: Shot, n: int, seed: list[int]) -> Trials:
    """``n`` trial lines at random blank places of a shot."""
    rng = np.random.default_rng(seed)
    wave = rng.uniform(*WAVES, n)
    width = np.exp(rng.uniform(np.log(WIDTHS[0]), np.log(WIDTHS[1]), n))
    brightness = np.exp(np.interp(rng.random(n), _FAINTER, np.log(_BRIGHTNESS)))
    with ShotFibers(shot.path) as file:
        view = ShotSky(file)
        ra, dec, ifu = blank_places(view, shot.known, wave, rng)
        return end_to_end(
            [
                plant_at(shot, view, sites, width[rows], brightness[rows], rng)
                for rows, sites in batches(view, ra, dec, wave, ifu)
            ]
        )


def plant_at(
    shot: Shot, view: ShotSky, sites: Sites, width: Array, brightness: Array, rng: np.random.Generator
) -> Trials:
    """Plant a line of sigma ``width`` Å at each site, with ``brightness`` times the local flux limit."""
    raw = view.raw_patches(sites)
    rows = new_rows(shot, view, len(sites))
    rows["true_ra"], rows["true_dec"] = sites.ra, sites.dec
    rows["true_wave"], rows["true_linewidth"] = sites.wave, width
    rows["noise"] = extract(view.psf, filled(raw)).noise(sites.wave)
    rows["true_flux"] = brightness * flux_limit(rows["noise"], sites.wave, width)

    changed, alteration = add_lines(view, sites, raw, rows["true_flux"], width, rng)
    measured = measure(view.psf, filled(changed), sites.wave, SEARCH_RADIUS)
    enter_fits(rows, shot, view, sites, measured)
    return with_pixels(rows, view, sites, measured, changed, alteration)


def add_lines(
    view: ShotSky, sites: Sites, raw: Patches, flux: Array, width: Array, rng: np.random.Generator
) -> tuple[Patches, Callable[[Array], Alteration]]:
    """The ``raw`` spectra with a line at each site; and, for some of the sites, the same in the frames."""
    footprint = Footprint.read(view.file, sites, raw)
    stamps = _photons(view, sites, footprint, flux, width, rng)
    added = footprint.in_flux(footprint.extracted(stamps))
    return footprint.with_flux(raw.flux[:, :LIT_FIBERS] + added), functools.partial(footprint.adding, stamps)


def _photons(
    view: ShotSky, sites: Sites, footprint: Footprint, flux: Array, width: Array, rng: np.random.Generator
) -> Array:
    """One realisation of each line's electrons, (n, k, rows, columns)."""
    psf = TruePSF(view.file.observing.seeing, view.file.observing.pa)
    shares = psf.shares(sites.offset[:, :LIT_FIBERS], sites.wave[:, None])
    from_centre = footprint.wavelength - sites.wave[:, None, None].astype(np.float32)
    expected = footprint.stamps_of(
        flux[:, None] * shares, unit_line(from_centre, width[:, None, None].astype(np.float32))
    )
    lit = np.flatnonzero(expected > 1e-3)
    stamps = np.zeros(expected.shape, np.float32)
    stamps.ravel()[lit] = rng.poisson(expected.ravel()[lit])
    return stamps
