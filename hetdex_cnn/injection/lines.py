"""Emission lines planted in a shot's frames and spectra, in memory, and then searched for."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, end_to_end, groups
from hetdex_cnn.core.status import usable
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Request
from hetdex_cnn.forced.blank import KnownSources, blank_places
from hetdex_cnn.forced.closure import Scale
from hetdex_cnn.forced.footprint import LIT_FIBERS, Footprint
from hetdex_cnn.forced.sites import SITES_AT_ONCE, ShotSky, Sites, filled
from hetdex_cnn.instrument.extraction import BIN, extract
from hetdex_cnn.instrument.fit import in_catalog
from hetdex_cnn.instrument.limits import flux_limit
from hetdex_cnn.instrument.psf import TruePSF, without_refraction
from hetdex_cnn.instrument.search import PEAK_SN, REFINE_REACH, Measurement, measure
from hetdex_cnn.survey import sky
from hetdex_cnn.survey.fibers import ShotFibers

#: A row of ``/Injections``. Fluxes and ``noise`` are in 1e-17 erg/s/cm², and ``seeing`` in arcsec.
TRIAL = np.dtype(
    [("detectid", "<i8"), ("kind", "S8"), ("shotid", "<i8")]
    + [(name, "<f8") for name in ("true_ra", "true_dec")]
    + [(name, "<f4") for name in ("true_flux", "true_wave", "true_linewidth")]
    + [("detected", "<i4"), ("ra", "<f8"), ("dec", "<f8")]
    + [(name, "<f4") for name in ("sn", "flux", "wave", "linewidth", "continuum", "continuum_err", "chi2")]
    + [(name, "<f4") for name in ("noise", "seeing", "throughput")]
)
#: The cutouts that are stored: all that any model reads.
REQUEST = Request(HEIGHT, WIDTH, wave=True, fiber_width=WIDTH)
#: The blind search is repeated within this many arcsec of what was planted.
SEARCH_RADIUS = 1.5
#: With this many trials in one IFU, it is cheaper to read the IFU whole.
_WORTH_HOLDING = 80
#: The ranges of the lines' wavelength and sigma, in Å. Wavelengths are uniform, and widths log-uniform.
WAVES, WIDTHS = (3500.0, 5500.0), (2.3, 9.0)
#: The lines' flux over the local limit, and the share of them that is fainter. Between these marks it is
#: log-uniform. The brightest reach S/N 25. Noise lifts few of the faintest over the limit, but the sky has
#: so many that they matter to its counts.
_BRIGHTNESS = np.array([0.3, 0.5, 0.8, 1.3, 2.2, 5.3])
_FAINTER = np.array([0.0, 0.15, 0.43, 0.70, 0.88, 1.0])

#: ``trials``, of the type `TRIAL`; and, for each detected one in turn, the arrays of `Cutouts`,
#: ``spectrum`` and ``spectrum_err``. Plain arrays, so that a run can keep them to resume from.
Trials: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class TrialShot:
    """What a worker needs to know of a shot."""

    shotid: int
    known: KnownSources
    scale: Scale
    #: Whether its catalog's positions are free of refraction.
    free_of_refraction: bool = False


def plant_lines(file: ShotFibers, shot: TrialShot, n: int, seed: list[int]) -> Trials:
    """``n`` trial lines at random blank places of a shot."""
    rng = np.random.default_rng(seed)
    wave = rng.uniform(*WAVES, n)
    width = np.exp(rng.uniform(np.log(WIDTHS[0]), np.log(WIDTHS[1]), n))
    brightness = np.exp(np.interp(rng.random(n), _FAINTER, np.log(_BRIGHTNESS)))
    view = ShotSky(file)
    ra, dec, ifu = blank_places(view, shot.known, wave, rng)
    return end_to_end(
        [
            _trials(shot, view, sites, width[rows], brightness[rows], rng)
            for rows, sites in _batches(view, ra, dec, wave, ifu)
        ]
    )


def _batches(view: ShotSky, ra: Array, dec: Array, wave: Array, ifu: Array) -> Iterator[tuple[Array, Sites]]:
    """`blank_places` in batches, as their indices and their `Sites`, in an order that is cheap to read."""

    def in_batches(rows: Array) -> Iterator[tuple[Array, Sites]]:
        for part in blocks(len(rows), SITES_AT_ONCE):
            some = rows[part]
            yield some, view.sites(ra[some], dec[some], wave[some], REFINE_REACH + SEARCH_RADIUS)

    scattered = [np.empty(0, np.intp)]
    placed = np.flatnonzero(ifu >= 0)
    for group in groups(ifu[placed]):
        rows = placed[group]
        if len(rows) < _WORTH_HOLDING:
            scattered.append(rows)
            continue
        with view.file.holding(view.file.ifus[ifu[rows[0]]]):
            yield from in_batches(rows)
    yield from in_batches(np.concatenate(scattered))


def _trials(
    shot: TrialShot, view: ShotSky, sites: Sites, width: Array, brightness: Array, rng: np.random.Generator
) -> Trials:
    """Plant a line of sigma ``width`` Å at each site, with ``brightness`` times the local flux limit.

    A trial whose cutout cannot be made counts as not detected.
    """
    raw = view.raw_patches(sites)
    rows = _new_rows(shot, view, len(sites))
    rows["true_ra"], rows["true_dec"] = sites.ra, sites.dec
    rows["true_wave"], rows["true_linewidth"] = sites.wave, width
    rows["noise"] = extract(view.psf, filled(raw)).noise(sites.wave)
    rows["true_flux"] = brightness * flux_limit(rows["noise"], sites.wave, width)

    footprint = Footprint.read(view.file, sites, raw)
    stamps = draw_electrons(view, sites, footprint, rows["true_flux"], width, rng)
    changed = footprint.spectra_with(stamps)
    measured = measure(view.psf, filled(changed), sites.wave, SEARCH_RADIUS)
    _enter_fits(rows, shot, view, sites, measured)

    detected = np.flatnonzero(rows["detected"])
    cutouts = view.cutouts(sites[detected], measured[detected], REQUEST, footprint.adding(stamps, detected))
    rows["detected"][detected] = usable(cutouts.status)
    cutouts, detected = cutouts[usable(cutouts.status)], detected[usable(cutouts.status)]
    spectra = view.whole_spectra(sites[detected], measured.position[detected], changed[detected])
    return {
        "trials": rows,
        **cutouts.arrays(),
        "spectrum": spectra.flux / BIN,
        "spectrum_err": spectra.error / BIN,
    }


def draw_electrons(
    view: ShotSky, sites: Sites, footprint: Footprint, flux: Array, width: Array, rng: np.random.Generator
) -> Array:
    """One realisation of each site's line, in the stamps of its ``footprint``: (n, k, rows, columns)."""
    psf = TruePSF(view.file.observing.seeing, view.file.observing.pa)
    shares = psf.shares(sites.offset[:, :LIT_FIBERS], sites.wave[:, None])
    expected = footprint.line(flux[:, None] * shares, sites.wave, width)
    lit = np.flatnonzero(expected > 1e-3)
    stamps = np.zeros(expected.shape, np.float32)
    stamps.ravel()[lit] = rng.poisson(expected.ravel()[lit])
    return stamps


def _new_rows(shot: TrialShot, view: ShotSky, n: int) -> Array:
    """``n`` rows of `TRIAL` in this shot, with NaN for all that is still unknown."""
    rows = np.zeros(n, TRIAL)
    for name in TRIAL.names or ():
        if TRIAL[name].kind == "f":
            rows[name] = np.nan
    rows["kind"], rows["shotid"] = "line", shot.shotid
    rows["seeing"], rows["throughput"] = view.file.observing.seeing, view.file.observing.throughput
    return rows


def _enter_fits(rows: Array, shot: TrialShot, view: ShotSky, sites: Sites, measured: Measurement) -> None:
    """Fill in the fitted columns of ``rows``, and ``detected`` by the search's and the catalog's cuts.

    The S/N and the position are those that this shot's catalog would give.
    """
    heaviest = sites.fiber[np.arange(len(sites)), measured.shares.argmax(axis=1)]
    multiframe, fibidx = (view.file.index[name][heaviest] for name in ("multiframe", "fibidx"))
    sn = shot.scale.catalog_sn(measured.fit.sn, measured.fit.wave, multiframe, fibidx + 1)
    fit = dataclasses.replace(measured.fit, sn=sn)
    place = sky.moved(sites.ra, sites.dec, measured.position)
    if shot.free_of_refraction:
        place = without_refraction(*place, measured.wavein, view.file.observing.pa)
    rows["ra"], rows["dec"] = place
    for name in ("sn", "flux", "wave", "linewidth", "continuum", "continuum_err", "chi2"):
        rows[name] = np.where(fit.accepted, getattr(fit, name), np.nan)
    rows["detected"] = in_catalog(fit) & ~(measured.search_sn * shot.scale.at(measured.wavein) <= PEAK_SN)
