"""A shot's candidates as rows of the survey's tables."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER, SPECTRUM_WAVE
from hetdex_cnn.synthetic import instrument as virus
from hetdex_cnn.synthetic.candidates import Found
from hetdex_cnn.synthetic.families import IS_REAL, NAMES
from hetdex_cnn.synthetic.shot import Shot, Sites

IFU_SLOT = 21


def fiber_columns(shot: Shot, fiber: Array, dither: Array, slot: int = IFU_SLOT) -> dict[str, Any]:
    """The columns that name a fibre and place it, in every table that has them."""
    amp, fibidx = np.array(virus.AMPLIFIERS)[fiber // FIBERS_PER_AMPLIFIER], fiber % FIBERS_PER_AMPLIFIER
    multiframe = [f"multi_315_{slot:03d}_073_{name}" for name in amp]
    ids = [
        f"{shot.shotid}_{d + 1}_{m}_{i + 1:03d}" for d, m, i in zip(dither, multiframe, fibidx, strict=True)
    ]
    centre = virus.FIBERS[fiber] + virus.DITHERS[dither]
    ra, dec = shot.sky_position(centre)
    return {
        "shotid": shot.shotid,
        "date": shot.shotid // 1000,
        "obsid": shot.shotid % 1000,
        "specid": "315",
        "ifuslot": f"{slot:03d}",
        "ifuid": "073",
        "amp": amp,
        "multiframe": np.array(multiframe, "S20"),
        "fiber_id": np.array(ids, "S38"),
        "expnum": dither + 1,
        "fibidx": fibidx,
        "fibnum": fibidx + 1,
        "ra": ra,
        "dec": dec,
        **dict.fromkeys(["ifux", "x_ifu", "fpx"], centre[:, 0]),
        **dict.fromkeys(["ifuy", "y_ifu", "fpy"], centre[:, 1]),
    }


def _placed(shot: Shot, sites: Sites, found: Found, which: tuple[Array, Array]) -> dict[str, Any]:
    return {
        **fiber_columns(shot, sites.fiber[which], sites.dither[which]),
        "detectid": found["detectid"][which[0]],
        "wavein": found["wave"][which[0]],
        "weight": found["fractions"][which],
        "distance": found["distance"][which],
        "x_raw": np.rint(sites.column[which]) + 1,
        "y_raw": np.rint(sites.trace[which]),
        "flag": 1,
    }


def fiber_records(shot: Shot, sites: Sites, found: Found) -> dict[str, Any]:
    """Each detection's fibres, in the pipeline's order: by exposure and number, not by weight."""
    site, k = np.nonzero(found["fractions"])
    order = np.lexsort((sites.fiber[site, k], sites.dither[site, k], site))
    return _placed(shot, sites, found, (site[order], k[order]))


def detection_records(shot: Shot, sites: Sites, found: Found, family: Array) -> dict[str, Any]:
    """The columns of ``/Detections``, and the truth."""
    n = len(sites)
    top = _placed(shot, sites, found, (np.arange(n), found["fractions"].argmax(axis=1)))
    position = found["position"] - np.stack([virus.refraction(found["wave"]), np.zeros(n)], axis=1)
    ra, dec = shot.sky_position(position)
    fitted = ("wave", "sn", "flux", "flux_noise_1sigma", "linewidth", "continuum", "chi2", "chi2fib")
    return {
        **top,
        **{name: found[name].astype(np.float32) for name in fitted},
        "shotid": np.full(n, shot.shotid),
        "ra": ra,
        "dec": dec,
        "apcor": found["fractions"].sum(axis=1),
        "flux_err": found["flux"] / found["significance"],
        **dict.fromkeys(
            ["wave_err", "linewidth_err"], found["linewidth"] * np.sqrt(2) / found["significance"]
        ),
        "continuum_err": np.median(found["spectrum_err"], axis=1) / 7,
        "inputid": [f"{shot.shotid}_{i}" for i in range(n)],
        "family": np.array(NAMES, "S")[family],
        "label": IS_REAL[family].astype(np.int16),
        "true_flux": np.where(IS_REAL[family], found["true_flux"], 0).astype(np.float32),
        "seeing": np.full(n, shot.seeing, np.float32),
    }


def spectra(shot: Shot, found: Found, rng: np.random.Generator) -> tuple[Array, Array]:
    """Whole 1D spectra and their errors, per Å: the fitted stretch, and fresh noise on either side of it."""

    def relative_error(wave: Array) -> Array:
        noise = np.sqrt(6.2 * shot.read_noise**2 + shot.sky_level * virus.sky(wave))
        return noise / virus.electrons_per_flux(wave, shot.throughput)

    level = np.median(found["spectrum_err"], axis=1) / relative_error(found["wave"])
    errors = (level[:, None] * relative_error(SPECTRUM_WAVE)).astype(np.float32)
    flux = rng.standard_normal(errors.shape, np.float32) * errors * virus.noise_excess(SPECTRUM_WAVE)
    flux += found["continuum"][:, None]
    for row, wave, values in zip(flux, found["spectrum_wave"], found["spectrum"], strict=True):
        inside = slice(*np.searchsorted(SPECTRUM_WAVE, wave[[0, -1]]))
        row[inside] = np.interp(SPECTRUM_WAVE[inside], wave, values)
    flux[:, virus.wavelength(np.zeros(1)) > SPECTRUM_WAVE] = 0
    return flux.astype(np.float32), errors
