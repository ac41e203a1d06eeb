"""The pipeline's fit, forced at given places in one shot: what a worker runs for a table of positions."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array, Columns
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.status import STATUS, Status
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.cutouts.tasks import Step
from hetdex_cnn.forced.blank import NO_ID
from hetdex_cnn.forced.sites import SITES_AT_ONCE, ShotSky, Sites, filled
from hetdex_cnn.instrument.extraction import BIN, Patches
from hetdex_cnn.instrument.fit import SEARCH_WIDTH, fit_fixed_line
from hetdex_cnn.instrument.psf import APERTURE
from hetdex_cnn.instrument.search import REFINE_REACH, Measurement, measure, measure_at
from hetdex_cnn.survey import sky
from hetdex_cnn.survey.constants import SN_LIMIT, SPECTRUM_WAVE
from hetdex_cnn.survey.fibers import ShotFibers

FITTED = ("ra", "dec", "wave", "sn", "flux", "flux_err", "linewidth", "continuum", "chi2", "seeing")
#: A refinement begins at the best of the blind search's positions within this many arcsec.
REFINE_RADIUS = 0.75


class Outcome(enum.IntEnum):
    """What became of a position in a shot."""

    MEASURED = 0
    NO_POSITION = 1
    OUT_OF_RANGE = 2
    OFF_FIBERS = 3
    MASKED = 4
    NO_SHOT = 5


#: The ``cnn_status`` of each `Outcome`.
_STATUS = np.array(
    [0, Status.MISSING, Status.MISSING, Status.MISSING, Status.BLANK, Status.NO_SHOT], np.int32
)


class KeepCutouts(Step):
    """The step that gives the cutouts themselves, under names that no fitted column has."""

    def __call__(self, cutouts: Cutouts, jobs: int | None) -> Columns:
        arrays = cutouts.arrays()
        pixels = {
            f"cutout_{name}": arrays[name]
            for name in ("images", "wave", "fibers", "weights")
            if name in arrays
        }
        return pixels | {STATUS: cutouts.status}


@dataclass(frozen=True)
class Forcing:
    """How to measure, and what to give besides the fit: what ``step`` makes of the cutouts, and spectra."""

    request: Request
    step: Step
    refine: bool = True
    spectra: bool = False

    @property
    def key(self) -> tuple:
        return (self.request, self.step.key, self.refine, self.spectra)

    def unmeasured(self, outcome: Array) -> Columns:
        """Rows without values, with the status that goes with each ``outcome``."""
        n = len(outcome)
        no_cutout = self.step(Cutouts.empty(np.array([NO_ID]), self.request, Status.MISSING), 1)
        columns = {name: np.repeat(values, n, axis=0) for name, values in no_cutout.items()}
        columns |= {name: np.full(n, np.nan, "f8" if name in ("ra", "dec") else "f4") for name in FITTED}
        columns |= {"detectid": np.full(n, NO_ID), "outcome": outcome, STATUS: _STATUS[outcome]}
        for name in ("spectrum", "spectrum_err") if self.spectra else ():
            columns[name] = np.full((n, len(SPECTRUM_WAVE)), np.nan, np.float32)
        return columns


def force_shot(
    file: ShotFibers, ra: Array, dec: Array, wave: Array, width: Array, forcing: Forcing
) -> Columns:
    """Columns for those of the places that the shot covers, and their indices as ``covered``.

    ``width`` is each line's sigma, where the fit is not free.
    """
    view = ShotSky(file)
    sites = view.sites(ra, dec, wave, REFINE_REACH + REFINE_RADIUS if forcing.refine else APERTURE)
    covered = np.flatnonzero(sites.covered)
    covered = covered[np.argsort(sites.fiber[covered, 0], kind="stable")]  # neighbours share their reads
    columns = forcing.unmeasured(np.full(len(covered), Outcome.MASKED))
    for part in blocks(len(covered), SITES_AT_ONCE):
        some = sites[covered[part]]
        raw = view.raw_patches(some)
        clear = np.flatnonzero(~_is_masked(view, some, raw))
        if len(clear):
            for name, values in _measure(
                view, some[clear], raw[clear], width[covered[part]][clear], forcing
            ).items():
                columns[name][part.start + clear] = values
    return columns | {"covered": covered}


def _is_masked(view: ShotSky, sites: Sites, raw: Patches) -> Array:
    """Whether the nearest fibre is masked all across the line, or most of the weight is at its centre."""
    masked = (raw.flux == 0) | (raw.error == 0)
    from_line = np.abs(raw.wave - sites.wave[:, None])
    nearest_is_lost = (masked[:, 0] | (from_line > 2 * SEARCH_WIDTH)).all(axis=1)
    shares = view.psf.shares(sites.offset)
    at_centre = (masked | (from_line > BIN)[:, None]).all(axis=2)
    return nearest_is_lost | ((shares * at_centre).sum(axis=1) > 0.5 * shares.sum(axis=1))


def _measure(view: ShotSky, sites: Sites, raw: Patches, width: Array, forcing: Forcing) -> Columns:
    if forcing.refine:
        measured = measure(view.psf, filled(raw), sites.wave, REFINE_RADIUS)
    else:
        measured = measure_at(view.psf, filled(raw), sites.wave)
    columns = _fitted_columns(sites, measured, width, forcing.refine) | {
        "outcome": np.full(len(sites), Outcome.MEASURED)
    }
    columns["seeing"] = np.full(len(sites), view.file.observing.seeing)
    cutouts = view.cutouts(sites, measured, forcing.request)
    cutouts.sn = columns["sn"].astype(np.float32)
    columns |= forcing.step(cutouts, 1)
    # A model's familiar cutouts all hold a peak. Blank sky is unlike them, and that is no news.
    columns[STATUS][~(cutouts.sn >= SN_LIMIT)] &= ~Status.UNFAMILIAR.value
    if forcing.spectra:
        whole = view.whole_spectra(sites, measured.position)
        columns |= {"spectrum": whole.flux / BIN, "spectrum_err": whole.error / BIN}
    return columns


def _fitted_columns(sites: Sites, measured: Measurement, width: Array, is_free: bool) -> Columns:
    """A fit of the flux alone; or, if it ``is_free``, the pipeline's fit wherever that found this line."""
    fit = measured.fit
    is_a_line = is_free & (fit.flux > 0) & (fit.linewidth > 1) & (fit.linewidth < 50) & np.isfinite(fit.sn)
    is_a_line &= np.abs(fit.wave - measured.wavein) < np.maximum(2 * SEARCH_WIDTH, fit.linewidth)
    fixed: dict[str, Array | float] = fit_fixed_line(measured.spectra, measured.wavein, width)._asdict()
    fixed |= {"wave": measured.wavein, "linewidth": width, "chi2": np.nan}
    ra, dec = sky.moved(sites.ra, sites.dec, measured.position)
    return {"ra": ra, "dec": dec} | {
        name: np.where(is_a_line, getattr(fit, name), fixed[name]) for name in fixed
    }
