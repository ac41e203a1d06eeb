"""What is recorded of a trial: its fit, whether it is detected, and its pixels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Request
from hetdex_cnn.injection.closure import Scale
from hetdex_cnn.injection.known import KnownSources
from hetdex_cnn.injection.sites import SITES_AT_ONCE, Alteration, ShotSky, Sites
from hetdex_cnn.instrument import sky
from hetdex_cnn.instrument.extraction import BIN, Patches
from hetdex_cnn.instrument.fit import in_catalog
from hetdex_cnn.instrument.search import PEAK_SN, REFINE_REACH, Measurement
from hetdex_cnn.status import usable
from hetdex_cnn.util.arrays import blocks, groups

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

#: ``trials``, of the type `TRIAL`; and, for each detected one in turn, the arrays of `Cutouts`,
#: ``spectrum`` and ``spectrum_err``. Plain arrays, so that a run can keep them to resume from.
Trials: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Shot:
    """What a worker needs to know of a shot."""

    shotid: int
    path: str
    known: KnownSources
    scale: Scale


def new_rows(shot: Shot, view: ShotSky, n: int) -> Array:
    """``n`` rows of `TRIAL` in this shot, with NaN for all that is still unknown."""
    rows = np.zeros(n, TRIAL)
    for name in TRIAL.names or ():
        if TRIAL[name].kind == "f":
            rows[name] = np.nan
    rows["kind"], rows["shotid"] = "line", shot.shotid
    rows["seeing"], rows["throughput"] = view.file.observing.seeing, view.file.observing.throughput
    return rows


def catalog_sn(shot: Shot, view: ShotSky, sites: Sites, measured: Measurement) -> Array:
    """The fitted S/N as this shot's catalog would give it."""
    heaviest = sites.fiber[np.arange(len(sites)), measured.shares.argmax(axis=1)]
    multiframe, fibidx = (view.file.index[name][heaviest] for name in ("multiframe", "fibidx"))
    return shot.scale.catalog_sn(measured.fit.sn, measured.fit.wave, multiframe, fibidx + 1)


def enter_fits(rows: Array, shot: Shot, view: ShotSky, sites: Sites, measured: Measurement) -> None:
    """Fill in the fitted columns of ``rows``, and ``detected`` by the search's and the catalog's cuts."""
    fit = dataclasses.replace(measured.fit, sn=catalog_sn(shot, view, sites, measured))
    rows["ra"], rows["dec"] = sky.moved(sites.ra, sites.dec, measured.position)
    for name in ("sn", "flux", "wave", "linewidth", "continuum", "continuum_err", "chi2"):
        rows[name] = np.where(fit.accepted, getattr(fit, name), np.nan)
    rows["detected"] = in_catalog(fit) & ~(measured.search_sn * shot.scale.at(measured.wavein) <= PEAK_SN)


def with_pixels(
    rows: Array,
    view: ShotSky,
    sites: Sites,
    measured: Measurement,
    changed: Patches,
    alteration: Callable[[Array], Alteration],
) -> Trials:
    """``rows`` with the cutouts and whole spectra of the detected ones.

    ``changed`` are the raw patches that were measured, and ``alteration(detected rows)`` makes the same
    change in the frames. A trial whose cutout cannot be made counts as not detected.
    """
    detected = np.flatnonzero(rows["detected"])
    cutouts = view.cutouts(sites[detected], measured[detected], REQUEST, alteration(detected))
    rows["detected"][detected] = usable(cutouts.status)
    cutouts, detected = cutouts[usable(cutouts.status)], detected[usable(cutouts.status)]
    spectra = view.whole_spectra(sites[detected], measured.position[detected], changed[detected])
    return {
        "trials": rows,
        **cutouts.arrays(),
        "spectrum": spectra.flux / BIN,
        "spectrum_err": spectra.error / BIN,
    }


def batches(view: ShotSky, ra: Array, dec: Array, wave: Array, ifu: Array) -> Iterator[tuple[Array, Sites]]:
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
