"""An IFU's fibres and candidates as columns of the survey's tables."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.sky import distance
from hetdex_cnn.survey.constants import SPECTRUM_WAVE, redshift
from hetdex_cnn.survey.paths import shot_name
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.candidates import MEASURED
from hetdex_cnn.synthetic.families import IS_REAL, NAMES
from hetdex_cnn.synthetic.ifu import Ifu
from hetdex_cnn.synthetic.plan import Observed
from hetdex_cnn.synthetic.shot import Shot
from hetdex_cnn.synthetic.sources import luminosity

#: The slot of a shot's first IFU.
IFU_SLOT = 21
_FAMILY = np.array(NAMES, "S")


def _slot(ifu: Ifu) -> str:
    return f"{IFU_SLOT + ifu.number:03d}"


def shot_columns(shot: Shot, n_ifu: int) -> dict[str, Any]:
    """The row of ``/Shot``."""
    return {
        "shotid": shot.shotid,
        "date": shot.shotid // 1000,
        "obsid": shot.shotid % 1000,
        "field": "simulated",
        "datevobs": shot_name(shot.shotid).removesuffix(".h5"),
        "ra": shot.ra,
        "dec": shot.dec,
        "pa": shot.pa,
        "structaz": shot.structaz,
        "n_ifu": n_ifu,
        "fwhm_virus": shot.seeing,
        "response_4540": shot.throughput,
        "expnum": [1, 2, 3],
        "exptime": 360,
        "relflux_virus": shot.relflux,
        "xditherpos": virus.DITHERS[:, 0],
        "yditherpos": virus.DITHERS[:, 1],
    }


def fiber_columns(ifu: Ifu, exposed: Array) -> dict[str, Array]:
    """The columns that name exposed fibres and place them, in every table that has them."""
    shotid, slot = ifu.shot.shotid, _slot(ifu)
    amp = np.array(virus.AMPLIFIERS)[ifu.amplifier[exposed]]
    expnum, fibnum = ifu.dither[exposed] + 1, ifu.fibidx[exposed] + 1
    multiframe = [f"multi_315_{slot}_073_{name}" for name in amp]
    fiber_id = [f"{shotid}_{e}_{m}_{f:03d}" for e, m, f in zip(expnum, multiframe, fibnum, strict=True)]
    ra, dec = ifu.shot.coordinates(ifu.position[exposed])
    x, y = virus.FIBERS[ifu.fiber[exposed]].T
    shared: dict[str, Any] = {"shotid": shotid, "date": shotid // 1000, "obsid": shotid % 1000}
    shared |= {"specid": b"315", "ifuslot": slot.encode(), "ifuid": b"073"}
    return {
        **{name: np.full(len(exposed), value) for name, value in shared.items()},
        "amp": amp.astype("S2"),
        "multiframe": np.array(multiframe, "S20"),
        "fiber_id": np.array(fiber_id, "S38"),
        "expnum": expnum,
        "fibidx": fibnum - 1,
        "fibnum": fibnum,
        "ra": ra,
        "dec": dec,
        **dict.fromkeys(["ifux", "x_ifu"], x),
        **dict.fromkeys(["ifuy", "y_ifu"], y),
        "fpx": x + ifu.centre[0],
        "fpy": y + ifu.centre[1],
    }


def _used_fibers(observed: Observed, candidate: Array, place: Array) -> dict[str, Array]:
    """`fiber_columns` of the fibre at each ``place`` of a ``candidate``'s row, and its part in the fit."""
    ifu, rows = observed.ifu, observed.rows
    exposed, wavein = rows["exposed"][candidate, place], rows["wavein"][candidate]
    column = np.rint(ifu.column(exposed, wavein))
    return {
        **fiber_columns(ifu, exposed),
        "detectid": observed.detectid[candidate],
        "wavein": wavein,
        "weight": rows["shares"][candidate, place],
        "distance": distance(ifu.position[exposed] - rows["position"][candidate]),
        "x_raw": column + 1,
        "y_raw": np.rint(ifu.trace(exposed, column)),
        "flag": np.ones(len(exposed), int),
    }


def fiber_records(observed: Observed) -> dict[str, Array]:
    """The columns of ``/Fibers``, in the pipeline's order: by exposure and number, not by weight."""
    candidate, place = np.nonzero(observed.rows["shares"])
    exposed = observed.rows["exposed"][candidate, place]
    order = np.lexsort((observed.ifu.fiber[exposed], observed.ifu.dither[exposed], candidate))
    return _used_fibers(observed, candidate[order], place[order])


def detection_records(observed: Observed) -> dict[str, Array]:
    """The columns of ``/Detections``, and the truth."""
    rows, shot = observed.rows, observed.ifu.shot
    ra, dec = shot.coordinates(rows["position"])
    return {
        **_used_fibers(observed, np.arange(len(rows)), rows["shares"].argmax(axis=1)),
        **{name: rows[name].copy() for name in (*MEASURED, "true_flux")},
        "ra": ra,
        "dec": dec,
        "inputid": np.array([f"{shot.shotid}_{_slot(observed.ifu)}_{i}" for i in range(len(rows))], "S40"),
        "family": _FAMILY[rows["family"]],
        "label": IS_REAL[rows["family"]].astype(np.int16),
        "seeing": np.full(len(rows), shot.seeing, np.float32),
    }


def spectra_records(observed: Observed) -> dict[str, Array]:
    """The columns of ``/Spectra``, for each 2 Å bin."""
    spectra = observed.spectra
    return {
        "detectid": observed.detectid,
        "wave1d": SPECTRUM_WAVE,
        "apcor": spectra.apcor,
        **dict.fromkeys(["spec1d", "spec1d_ffsky"], spectra.flux),
        "spec1d_err": spectra.error,
        "spec1d_nc": spectra.flux * spectra.apcor,
        "spec1d_nc_err": spectra.error * spectra.apcor,
    }


def planted_records(observed: Observed) -> dict[str, Array]:
    """The columns of ``planted.fits``: all that was planted in a sparse IFU, detected or not."""
    planted, shot = observed.planted, observed.ifu.shot
    assert planted is not None
    ra, dec = shot.coordinates(planted["position"])
    detected = planted["candidate"] >= 0
    is_listed = detected & (planted["candidate"] < len(observed.rows))  # `cutouts=` cuts the last IFU short
    is_lae = planted["family"] == NAMES.index("lae")
    return {
        "shotid": np.full(len(planted), shot.shotid),
        "ifuslot": np.full(len(planted), _slot(observed.ifu).encode()),
        "family": _FAMILY[planted["family"]],
        "label": IS_REAL[planted["family"]].astype(np.int16),
        "ra": ra,
        "dec": dec,
        **{name: planted[name] for name in ("wave", "flux", "linewidth")},
        "z": np.where(is_lae, redshift(planted["wave"]), np.nan),
        "luminosity": np.where(is_lae, luminosity(planted["wave"], planted["flux"]), np.nan),
        "detected": detected.astype(np.int16),
        "detectid": np.where(is_listed, observed.first_id + planted["candidate"], -999),
    }
