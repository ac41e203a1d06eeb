"""Emission lines planted in a shot's frames and spectra, in memory, and then searched for."""

from __future__ import annotations

import functools

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.injection.blank import blank_places
from hetdex_cnn.injection.footprint import LIT_FIBERS, Footprint
from hetdex_cnn.injection.sites import ShotSky, Sites, filled
from hetdex_cnn.injection.trials import (
    SEARCH_RADIUS,
    Shot,
    Trials,
    batches,
    enter_fits,
    joined,
    new_rows,
    with_pixels,
)
from hetdex_cnn.instrument.extraction import extract
from hetdex_cnn.instrument.fit import unit_line
from hetdex_cnn.instrument.limits import flux_limit
from hetdex_cnn.instrument.psf import TruePSF
from hetdex_cnn.instrument.search import measure
from hetdex_cnn.survey.fibers import ShotFibers

#: The ranges of the lines' wavelength and sigma, in Å. Wavelengths are uniform, and widths log-uniform.
WAVES, WIDTHS = (3500.0, 5500.0), (2.3, 9.0)
#: The range of their flux over the local limit. The brightest reach S/N 25.
BRIGHTNESS = (0.5, 5.3)
#: Counts for each factor in flux fall with this power of it, as the sky's do about the limit.
_SLOPE = 1.2


def plant_lines(shot: Shot, n: int, seed: list[int]) -> Trials:
    """``n`` trial lines at random blank places of a shot."""
    rng = np.random.default_rng(seed)
    wave = rng.uniform(*WAVES, n)
    width = np.exp(rng.uniform(*np.log(WIDTHS), n))
    faintest, brightest = np.power(BRIGHTNESS, -_SLOPE)
    brightness = rng.uniform(brightest, faintest, n) ** (-1 / _SLOPE)
    with ShotFibers(shot.path) as file:
        view = ShotSky(file)
        ra, dec, ifu = blank_places(view, shot.known, wave, rng)
        return joined(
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
    footprint = Footprint.read(view.file, sites, raw)
    rows = new_rows(shot, view, "line", len(sites))
    rows["true_ra"], rows["true_dec"] = sites.ra, sites.dec
    rows["true_wave"], rows["true_linewidth"] = sites.wave, width
    rows["noise"] = extract(view.psf, filled(raw)).noise(sites.wave)
    rows["true_flux"] = brightness * flux_limit(rows["noise"], sites.wave, width)

    stamps = _photons(view, sites, footprint, rows["true_flux"], width, rng)
    added = footprint.in_flux(footprint.extracted(stamps))
    changed = footprint.with_flux(raw.flux[:, :LIT_FIBERS] + added)
    measured = measure(view.psf, filled(changed), sites.wave, SEARCH_RADIUS)
    enter_fits(rows, shot, view, sites, measured)
    return with_pixels(rows, view, sites, measured, changed, functools.partial(footprint.adding, stamps))


def _photons(
    view: ShotSky, sites: Sites, footprint: Footprint, flux: Array, width: Array, rng: np.random.Generator
) -> Array:
    """One realisation of each line's electrons, (n, k, rows, columns)."""
    psf = TruePSF(view.file.observing.seeing, view.file.observing.pa)
    shares = psf.shares(sites.offset[:, :LIT_FIBERS], sites.wave[:, None])
    in_fiber = (flux[:, None] * shares * footprint.gain).astype(np.float32)
    # A stamp also catches the edge of its neighbours' light, whose wavelengths differ too little to matter.
    in_row = footprint.profiles @ in_fiber[:, None, :, None]
    from_centre = footprint.wavelength - sites.wave[:, None, None].astype(np.float32)
    in_column = unit_line(from_centre, width[:, None, None].astype(np.float32)) * footprint.response
    expected = in_row * in_column[:, :, None].astype(np.float32)
    lit = np.flatnonzero(expected > 1e-3)
    stamps = np.zeros(expected.shape, np.float32)
    stamps.ravel()[lit] = rng.poisson(expected.ravel()[lit])
    return stamps
