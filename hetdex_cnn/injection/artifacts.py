"""The simulator's artifacts, planted in a shot's own noise and then searched for."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.injection.blank import blank_places
from hetdex_cnn.injection.footprint import LIT_FIBERS, STAMP_COLUMNS, Footprint
from hetdex_cnn.injection.sites import ShotSky, Sites, filled
from hetdex_cnn.injection.trials import (
    SEARCH_RADIUS,
    Shot,
    Trials,
    batches,
    enter_fits,
    new_rows,
    with_pixels,
)
from hetdex_cnn.instrument import sky
from hetdex_cnn.instrument.detector import READ_NOISE, resample
from hetdex_cnn.instrument.extraction import Patches, extract
from hetdex_cnn.instrument.search import Measurement, measure
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER
from hetdex_cnn.survey.fibers import ShotFibers
from hetdex_cnn.synthetic import families, reduction, scene
from hetdex_cnn.synthetic.candidates import WORST_CHI2FIB
from hetdex_cnn.util.arrays import end_to_end

#: Fainter artifacts, by their S/N without noise, are too seldom detected to be worth a trial.
_WEAKEST = 3.0
#: Where a stamp has no fibre, or a fibre has no neighbour, the simulator is given one this far off.
_FAR = 100.0


def plant_artifacts(shot: Shot, n: int, seed: list[int]) -> Trials:
    """``n`` trial artifacts, of every family that adds light, at random blank places of a shot."""
    rng = np.random.default_rng(seed)
    shares = np.array([families.ARTIFACTS[name].share for name in families.PLANTABLE])
    family = rng.choice(families.PLANTABLE, n, p=shares / shares.sum())
    wave = np.empty(n)
    for name in np.unique(family):
        weights = families.ARTIFACTS[name].wavelengths(families.WAVE)
        wave[family == name] = families.draw_wavelengths(weights, int(np.sum(family == name)), rng)
    with ShotFibers(shot.path) as file:
        view = ShotSky(file)
        ra, dec, ifu = blank_places(view, shot.known, wave, rng)
        return end_to_end(
            [
                _plant(shot, view, sites, family[rows], rng)
                for rows, sites in batches(view, ra, dec, wave, ifu)
            ]
        )


def _plant(shot: Shot, view: ShotSky, sites: Sites, family: Array, rng: np.random.Generator) -> Trials:
    raw = view.raw_patches(sites)
    footprint = Footprint.read(view.file, sites, raw)
    rows = new_rows(shot, view, "artifact", len(sites))
    rows["family"], rows["true_wave"] = family, sites.wave
    rows["true_ra"], rows["true_dec"] = sites.ra, sites.dec
    rows["noise"] = extract(view.psf, filled(raw)).noise(sites.wave)

    stamps, reduced = _draw(view, sites, footprint, family, rng)
    changed = footprint.with_flux(raw.flux[:, :LIT_FIBERS] + footprint.in_flux(footprint.extracted(stamps)))
    changed = _masked(changed, footprint, reduced.rejected)
    measured = measure(view.psf, filled(changed), sites.wave, SEARCH_RADIUS)
    enter_fits(rows, shot, view, sites, measured)
    rows["detected"] &= _chi2fib(footprint, reduced.chi2, measured) < WORST_CHI2FIB
    adding = functools.partial(footprint.adding, stamps, rejected=reduced.rejected)
    return with_pixels(rows, view, sites, measured, changed, adding)


def _draw(
    view: ShotSky, sites: Sites, footprint: Footprint, family: Array, rng: np.random.Generator
) -> tuple[Array, reduction.Extracted]:
    """Each artifact's electrons (n, k, rows, columns), and what the reduction would make of them."""
    profile = footprint.own_profile[..., None]
    variance = READ_NOISE**2 + profile * np.maximum(footprint.sky[:, :, None], 0)
    weights = profile[:, 0, :, 0] / np.square(profile[:, 0, :, 0]).sum(axis=1, keepdims=True)
    column_noise = np.sqrt((weights**2 * variance[:, 0, :, STAMP_COLUMNS // 2]).sum(axis=1))
    stamps, rejected = families.plant_artifacts(
        _scene_sites(view, sites, footprint), family, view.file.observing.seeing, column_noise, rng, _WEAKEST
    )
    stamps[:, :, scene.OWN_ROWS + 1 :] = 0  # the last row is the next fibre's, as in the simulator's frames
    photon_noise = np.sqrt(np.maximum(stamps, 0))
    stamps += photon_noise * rng.standard_normal(stamps.shape, np.float32)

    # The reduction masks a column that does not look like the fibre's profile. Noise like the frames' own
    # stands in for theirs in that test.
    own = np.s_[:, :, : scene.OWN_ROWS]
    noisy = stamps[own] + rng.standard_normal(stamps[own].shape, np.float32) * np.sqrt(variance[own])
    return stamps, reduction.extract(noisy, profile[own], variance[own], rejected)


def _chi2fib(footprint: Footprint, chi2: Array, measured: Measurement) -> Array:
    """The worst ``chi2`` (n, k, columns) of the brightest fibre within a column of the line."""
    brightest = (np.arange(len(chi2)), measured.shares[:, :LIT_FIBERS].argmax(axis=1))
    column = np.abs(footprint.wavelength[brightest] - measured.wavein[:, None]).argmin(axis=1)
    at_line = np.abs(np.arange(STAMP_COLUMNS) - column[:, None]) <= 1
    return (chi2[brightest] * at_line).max(axis=1)


def _masked(patches: Patches, footprint: Footprint, rejected: Array) -> Patches:
    """``patches`` with zeros in the bins that lie between two ``rejected`` columns."""
    lost = (resample(1.0 - rejected, footprint.bin_column) == 0) & np.isfinite(footprint.bin_column)
    flux = patches.flux.copy()
    flux[:, :LIT_FIBERS][lost] = 0
    return dataclasses.replace(patches, flux=flux)


def _scene_sites(view: ShotSky, sites: Sites, footprint: Footprint) -> scene.Sites:
    """The sites as the simulator describes them."""
    index, lit = view.file.index, sites.nearest(LIT_FIBERS)
    amplifier = np.unique(index["multiframe"][lit.fiber], return_inverse=True)[1].reshape(lit.fiber.shape)
    following = np.minimum(lit.fiber + 1, len(index["ra"]) - 1)
    has_next = index["fibidx"][following] == index["fibidx"][lit.fiber] + 1
    next_offset = sky.offsets(
        index["ra"][following], index["dec"][following], sites.ra[:, None], sites.dec[:, None]
    )
    column = np.clip(np.rint(footprint.column).astype(np.intp), 0, view.file.shape[1] - 1)
    next_trace = view.file.pieces("trace", following, column, 1)[..., 0]
    return scene.Sites(
        wave=sites.wave,
        fiber=FIBERS_PER_AMPLIFIER * amplifier + index["fibidx"][lit.fiber],
        dither=index["expnum"][lit.fiber] - 1,
        offset=np.nan_to_num(lit.offset, nan=_FAR),
        column=footprint.column,
        trace=footprint.trace,
        next_offset=np.nan_to_num(next_offset, nan=_FAR),
        next_trace=np.where(has_next & np.isfinite(next_trace), next_trace, footprint.trace + _FAR),
    )
