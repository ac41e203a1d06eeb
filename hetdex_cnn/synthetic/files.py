"""A simulated survey's HDF5 files, their row types and their columns: releases, or stored cutouts."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.cutouts.batch import WIDTH, Request
from hetdex_cnn.cutouts.writer import STORED_COLUMNS, CutoutWriter
from hetdex_cnn.hdf5.files import new_hdf5
from hetdex_cnn.instrument.extraction import BIN
from hetdex_cnn.survey.constants import SPECTRUM_WAVE, redshift
from hetdex_cnn.survey.detections import HDR3_SN_FACTOR, has_inflated_sn
from hetdex_cnn.survey.paths import detection_path, shot_name
from hetdex_cnn.survey.sky import distance, luminosity
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.frames import MEASURED, Observation
from hetdex_cnn.synthetic.ifu import Ifu, SimulatedShot
from hetdex_cnn.synthetic.plan import Observed
from hetdex_cnn.synthetic.sources import IS_REAL, NAMES


def _row(text: str) -> np.dtype:
    """``"a b:f4 c:S3 d:f4*3*2"``: each type applies to the names since the last one."""
    fields: list[tuple] = []
    names: list[str] = []
    for word in text.split():
        name, _, kind = word.partition(":")
        names.append(name)
        if kind:
            code, *shape = kind.split("*")
            fields += [(name, code, tuple(map(int, shape))) for name in names]
            names = []
    return np.dtype(fields)


DETECTIONS = _row(
    """detectid shotid:i8 ra dec:f4 date obsid:i4 wave wave_err flux flux_err linewidth linewidth_err
    continuum continuum_err sn sn_err chi2 chi2_err:f4 multiframe:S20 fibnum x_raw y_raw:i4 amp:S2 apcor
    chi2fib:f4 expnum:i4 fiber_id:S38 flux_noise_1sigma:f4 ifuid ifuslot:S3 inputid:S40 noise_ratio
    sn_3fib sn_3fib_cen sn_cen:f4 specid:S3 weight x_ifu y_ifu:f4"""
)
FIBERS = _row(
    """detectid:i8 ra dec:f4 multiframe:S20 fiber_id:S38 x_ifu y_ifu:f4 date obsid expnum:i4 distance:f4
    timestamp:S17 wavein:f4 flag:i4 weight:f4 ADC:f4*5 amp:S2 fibnum:i4 ifuid ifuslot specid:S3
    x_raw y_raw:i4"""
)
SPECTRA = _row(
    """detectid:i8 wave1d spec1d spec1d_err counts1d counts1d_err apsum_counts apsum_counts_err apcor flag_pix
    spec1d_ffsky spec1d_nc spec1d_nc_err:f4*1036"""
)
IMAGES = _row(
    """multiframe:S20 amp:S2 clean_image:f4*1032*1032 contid:S8 error:f4*1032*1032 expnum:i4 ifuid ifuslot:S3
    image:f4*1032*1032 obsind:i4 specid:S3"""
)
FIBER_INDEX = _row("multiframe:S20 ra dec:f4 fiber_id:S38 expnum fibidx fibnum:i4 fpx fpy ifux ifuy:f4")
SHOT_FIBERS = _row(
    """multiframe:S20 ra dec:f4 fiber_id:S38 amp:S2 calfib calfib_counts calfib_ffsky calfibe
    calfibe_counts:f4*1036 chi2:f4*1032 contid:S8 error1D:f4*1032 expnum:i4 fiber_to_fiber:f4*1032 fibidx
    fibnum:i4 fpx fpy:f4 ifuid ifuslot:S3 ifux ifuy:f4 obsind:i4 rms sky_spectrum sky_subtracted:f4*1032
    specid:S3 spectrum trace wavelength:f4*1032"""
)
SHOT = _row(
    """shotid:i8 field:S12 objid:S18 date obsid:i4 ra dec pa:f8 n_ifu:i4 fwhm_virus fwhm_virus_err
    response_4540:f4 relflux_virus:f4*3 ambtemp:f4 darktime:f4*3 datevobs:S12 dewpoint:f4 expnum:i4*3
    exptime:f4*3 humidity:f4 mjd:f4*3 nstars_fit:i4*3 nstars_fit_fwhm obsind:i4 pressure structaz:f4 time:S7
    trajcdec trajcpa trajcra:f4 xditherpos xoffset xrms yditherpos yoffset yrms:f4*3"""
)
THROUGHPUT = _row("wavelength throughput:f4")


def rows_of(dtype: np.dtype, n: int, values: dict) -> np.ndarray:
    """``n`` rows with those of ``values`` that the type has a column for, and zeros elsewhere."""
    rows = np.zeros(n, dtype)
    for name in dtype.names or ():
        if name in values:
            rows[name] = values[name]
    return rows


_FAMILY = np.array(NAMES, "S")


def _slot(ifu: Ifu) -> str:
    return f"{ifu.shot.ifu_slot(ifu.number):03d}"


def shot_columns(shot: SimulatedShot, n_ifu: int) -> dict[str, Any]:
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
    ra, dec = shot.true_coordinates(planted["position"])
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


#: The HDF5 files that the simulator writes under its folder.
PATTERNS = (
    "hdr[345]/detect/detect_hdr[345].h5",
    "hdr[345]/survey/survey_hdr[345].h5",
    "hdr[345]/reduction/data/*v???.h5",
    "cutouts.h5",
)


def write_cutouts(folder: Path, survey: Iterable[Observed], n: int, record: Mapping[str, Any]) -> None:
    """``cutouts.h5``, of at most ``n`` candidates. ``record`` is the provenance."""
    written = 0
    with new_hdf5(folder / "cutouts.h5", record) as h5:
        writer = CutoutWriter(h5, n, Request(wave=True, fiber_width=WIDTH))
        for observed in survey:
            cutouts, spectra = observed.cutouts, observed.spectra
            assert cutouts is not None
            if len(cutouts):
                cutouts.detectid = observed.detectid
                detections = detection_records(observed)
                columns = {name: detections[name] for name in ("shotid", *STORED_COLUMNS, "seeing")}
                per_angstrom = spectra.flux / BIN, spectra.error / BIN
                writer.put(written + np.arange(len(cutouts)), cutouts, columns, per_angstrom)
                written += len(cutouts)
        writer.finish(written)


def write_releases(folder: Path, survey: Iterable[Observed], record: Mapping[str, Any]) -> None:
    """Each release's shot files, detection file and survey file. ``record`` is the provenance."""
    shot_rows = []  # a release's survey file also lists the shots of those before it
    for release, of_release in itertools.groupby(survey, lambda observed: observed.release):
        data, survey_folder = folder / release / "reduction" / "data", folder / release / "survey"
        path = detection_path(folder, release)
        for needed in (data, survey_folder, path.parent):
            needed.mkdir(parents=True)
        with new_hdf5(path, record) as h5:
            detections = _DetectionTables(h5)
            for shotid, of_shot in itertools.groupby(of_release, lambda observed: observed.ifu.shot.shotid):
                with new_hdf5(data / shot_name(shotid), record) as shot_h5:
                    shot_rows.append(_write_shot(shot_h5, detections.noting(of_shot)))
            detections.index()
        with new_hdf5(survey_folder / f"survey_{release}.h5", record) as h5:
            h5.create_table("/", "Survey", obj=np.concatenate(shot_rows))


class _DetectionTables:
    def __init__(self, h5: Any) -> None:
        self._detections = h5.create_table("/", "Detections", DETECTIONS, chunkshape=1069)
        self._fibers = h5.create_table("/", "Fibers", FIBERS, chunkshape=3084)
        self._spectra = h5.create_table("/", "Spectra", SPECTRA, chunkshape=21)

    def noting(self, ifus: Iterable[Observed]) -> Iterator[Observation]:
        """Each IFU's frames, once its candidates are in the tables."""
        for observed in ifus:
            rows = rows_of(DETECTIONS, len(observed.rows), detection_records(observed))
            rows["sn"][has_inflated_sn(rows["detectid"], rows["amp"], rows["fibnum"])] *= HDR3_SN_FACTOR
            self._detections.append(rows)
            fibers = fiber_records(observed)
            self._fibers.append(rows_of(FIBERS, len(fibers["weight"]), fibers))
            self._spectra.append(rows_of(SPECTRA, len(rows), spectra_records(observed)))
            assert observed.observation is not None
            yield observed.observation

    def index(self) -> None:
        self._detections.cols.shotid.create_csindex()
        for table in (self._detections, self._fibers, self._spectra):
            table.cols.detectid.create_csindex()


def _write_shot(h5: Any, observations: Iterable[Observation]) -> Array:
    """Fill a new file with a shot's tables. Returns its row of ``/Shot``."""
    data = h5.create_group("/", "Data")
    images = h5.create_table(data, "Images", IMAGES, chunkshape=1)
    fibers = h5.create_table(data, "Fibers", SHOT_FIBERS, chunkshape=4)
    index = h5.create_table(data, "FiberIndex", FIBER_INDEX, chunkshape=697)
    n_ifu = 0
    for observation in observations:
        ifu = observation.ifu
        n_ifu += 1
        for exposed, clean, sky in zip(ifu.frames(), observation.clean, observation.sky, strict=True):
            names = fiber_columns(ifu, exposed)
            error = np.sqrt(sky + ifu.read_noise[exposed[0]] ** 2)
            frame = {"clean_image": clean, "error": error, "image": clean + sky}
            images.append(rows_of(IMAGES, 1, {name: column[0] for name, column in names.items()} | frame))
            fibers.append(rows_of(SHOT_FIBERS, len(exposed), names | _fiber_spectra(observation, exposed)))
            index.append(rows_of(FIBER_INDEX, len(exposed), names))
    images.cols.multiframe.create_csindex()
    for table in (fibers, index):
        table.cols.multiframe.create_csindex()
        table.cols.ra.create_csindex()
    _write_throughput(h5, ifu.shot)
    row = rows_of(SHOT, 1, shot_columns(ifu.shot, n_ifu))
    h5.create_table("/", "Shot", obj=row)
    return row


def _fiber_spectra(observation: Observation, exposed: Array) -> dict[str, Array]:
    """The arrays of ``/Data/Fibers``."""
    ifu, fiber = observation.ifu, exposed[:, None]
    wave = ifu.wavelength(fiber, virus.COLUMNS)
    sky, counts = ifu.sky(fiber, wave), observation.counts[exposed]
    calfib, calfibe = observation.calfib[exposed], observation.calfibe[exposed]
    electrons = virus.electrons_per_flux(SPECTRUM_WAVE, ifu.shot.throughput)
    return {
        "trace": ifu.trace(fiber, virus.COLUMNS),
        "wavelength": wave,
        "fiber_to_fiber": ifu.fiber_to_fiber(fiber, wave),
        "sky_spectrum": sky,
        "sky_subtracted": counts,
        "spectrum": (counts + sky) * (counts != 0),
        **dict.fromkeys(["error1D", "rms"], virus.column_noise(sky, ifu.read_noise[fiber]) * (counts != 0)),
        "chi2": observation.chi2[exposed],
        **dict.fromkeys(["calfib", "calfib_ffsky"], calfib),
        "calfibe": calfibe,
        "calfib_counts": calfib * electrons,
        "calfibe_counts": calfibe * electrons,
    }


def _write_throughput(h5: Any, shot: SimulatedShot) -> None:
    curve = {"wavelength": SPECTRUM_WAVE, "throughput": virus.throughput(SPECTRUM_WAVE, shot.throughput)}
    rows = rows_of(THROUGHPUT, len(SPECTRUM_WAVE), curve)
    h5.create_table("/Calibration/Throughput", "throughput", obj=rows, createparents=True)
