"""Peaks of the sign-flipped spectra. No source makes one, so they show what the noise alone can do."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.injection.blank import continuum_levels, is_blank
from hetdex_cnn.injection.footprint import LIT_FIBERS, Footprint
from hetdex_cnn.injection.sites import SITES_AT_ONCE, Alteration, ShotSky, Sites, filled
from hetdex_cnn.injection.trials import Shot, Trials, catalog_sn, enter_fits, new_rows, with_pixels
from hetdex_cnn.instrument import sky
from hetdex_cnn.instrument.extraction import Patches, fill_masks
from hetdex_cnn.instrument.fit import FIT_REACH
from hetdex_cnn.instrument.psf import APERTURE
from hetdex_cnn.instrument.search import Measurement, measure_at, search
from hetdex_cnn.survey.fibers import ShotFibers
from hetdex_cnn.util.arrays import blocks, end_to_end

#: A shot's IFUs are searched in this many parts: six IFUs each, for a whole shot.
PARTS = 13
#: A line has echoes within this many arcsec and Å; one of over this S/N, within all of `blank.CLEARANCE`.
_FAINT_ECHO, _BRIGHT_SN = (3.0, FIT_REACH + 5), 10.0
#: Light this many errors high, in a bin of a fibre or a pixel of a cutout, is a source or a cosmic ray.
_SPIKE_IN_SPECTRUM, _SPIKE_IN_FRAME = 5.0, 6.5


def find_negatives(shot: Shot, part: int) -> Trials:
    """The negative peaks that would be catalogued in a part of a shot's IFUs.

    Besides the usual arrays it holds ``per_ifu``, the number from each IFU in turn, and ``ifus``, the number
    of IFUs in the shot.
    """
    with ShotFibers(shot.path) as file:
        file.require_planting()
        view = ShotSky(file)
        per_ifu = [_search_ifu(shot, view, fibers) for fibers in file.ifus[part::PARTS]]
        nothing = _measure(shot, view, view.sites(np.empty(0), np.empty(0), np.empty(0), APERTURE))
        counts = np.array([len(peaks["trials"]) for peaks in per_ifu], np.intp)
        return end_to_end([nothing, *per_ifu]) | {"per_ifu": counts, "ifus": np.array(len(file.ifus))}


def _search_ifu(shot: Shot, view: ShotSky, fibers: Array) -> Trials:
    ra, dec = (view.file.index[name][fibers] for name in ("ra", "dec"))
    centre = (ra[len(ra) // 2], dec[len(dec) // 2])
    flux, error = fill_masks(view.file.whole("calfib", fibers), view.file.whole("calfibe", fibers))
    peaks = search(view.psf, sky.offsets(ra, dec, *centre), -flux, error)
    ra, dec = sky.moved(*centre, peaks.position)
    # A line raises the fit's constant, and a star has absorption lines: both make negative peaks.
    blank = is_blank(view, shot.known.brighter_than(_BRIGHT_SN), ra, dec, peaks.wave)
    blank &= ~shot.known.any_near(ra, dec, peaks.wave, *_FAINT_ECHO)
    sites = view.sites(ra[blank], dec[blank], peaks.wave[blank], APERTURE)
    parts = list(blocks(len(sites), SITES_AT_ONCE)) or [slice(0)]
    return end_to_end([_measure(shot, view, sites[part]) for part in parts])


def _measure(shot: Shot, view: ShotSky, sites: Sites) -> Trials:
    """Fit the flipped spectra at the sites, and keep those that are detected and are no echo."""
    raw = view.raw_patches(sites)
    footprint = Footprint.read(view.file, sites, raw)
    # Only the noise is flipped. Faint continuum, as in the wings of a star, lies under positive peaks too.
    continuum = continuum_levels(view, sites.fiber) * np.median(raw.error, axis=2)
    flipped = dataclasses.replace(raw, flux=(2 * continuum[..., None] - raw.flux) * (raw.flux != 0))
    measured = measure_at(view.psf, filled(flipped), sites.wave)
    rows = new_rows(shot, view, "negative", len(sites))
    enter_fits(rows, shot, view, sites, measured)
    rows["noise"] = measured.spectra.noise(sites.wave)
    rows["detected"] &= ~_has_spike(raw, sites, measured)

    # The pipeline's errors grow with a positive peak and not with a negative one. So the positive peak
    # that mirrors this one, pixel for pixel, would have a lower S/N.
    mirrored = dataclasses.replace(flipped, error=footprint.with_flux(flipped.flux[:, :LIT_FIBERS]).error)
    rows["mirrored_sn"] = catalog_sn(shot, view, sites, measure_at(view.psf, filled(mirrored), sites.wave))

    flipping = functools.partial(_flipping, footprint, footprint.stamps_of(2 * continuum[:, :LIT_FIBERS]))
    peaks = with_pixels(rows, view, sites, measured, flipped, flipping, sign=-1)
    peaks["trials"] = rows[rows["detected"] == 1]
    fibers = peaks["fibers"]
    has_hole = (fibers.min(axis=(2, 3)) < -_SPIKE_IN_FRAME * fibers.std(axis=(2, 3))).any(axis=1)
    return {name: values[~has_hole] for name, values in peaks.items()}


def _has_spike(raw: Patches, sites: Sites, measured: Measurement) -> Array:
    """Whether a fibre that counts has positive light in the fit's range, which flipping turns into a hole."""
    counts = measured.shares > 0.1 * measured.shares.max(axis=1, keepdims=True)
    in_range = np.abs(raw.wave - sites.wave[:, None]) < FIT_REACH
    spikes = (raw.flux > _SPIKE_IN_SPECTRUM * raw.error) & (raw.error > 0)
    return (spikes & counts[..., None] & in_range[:, None]).any(axis=(1, 2))


def _flipping(footprint: Footprint, twice_continuum: Array, rows: Array) -> Alteration:
    """What flips the windows of the sites ``rows`` about their continuum."""
    restore = footprint.adding(twice_continuum, rows)

    def alter(pixels: Array, site: Array, place: Array, row: Array, column: Array) -> None:
        np.negative(pixels, out=pixels)
        restore(pixels, site, place, row, column)

    return alter


def fair_sample(peaks: Trials, n: int, rng: np.random.Generator) -> Trials:
    """At most ``n`` of the joined results of `find_negatives`, at random.

    An IFU with far more peaks than the others is left out. It has a faulty amplifier, whose lines a
    catalog flags, and it would swamp the sample.
    """
    per_ifu = peaks.pop("per_ifu")
    is_faulty = per_ifu > 10 + 10 * np.median(per_ifu) if len(per_ifu) else per_ifu > 0
    chosen = np.sort(rng.permutation(np.flatnonzero(np.repeat(~is_faulty, per_ifu)))[:n])
    return {name: values[chosen] for name, values in peaks.items()}
