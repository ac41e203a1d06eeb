"""A simulated survey's HDF5 files: releases of shots and detections, or stored cutouts."""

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
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.detections import HDR3_SN_FACTOR, has_inflated_sn
from hetdex_cnn.survey.paths import detection_path, shot_name
from hetdex_cnn.synthetic import formats, records, virus
from hetdex_cnn.synthetic.formats import rows_of
from hetdex_cnn.synthetic.frames import Observation
from hetdex_cnn.synthetic.plan import Observed
from hetdex_cnn.synthetic.shot import Shot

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
                detections = records.detection_records(observed)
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
        self._detections = h5.create_table("/", "Detections", formats.DETECTIONS, chunkshape=1069)
        self._fibers = h5.create_table("/", "Fibers", formats.FIBERS, chunkshape=3084)
        self._spectra = h5.create_table("/", "Spectra", formats.SPECTRA, chunkshape=21)

    def noting(self, ifus: Iterable[Observed]) -> Iterator[Observation]:
        """Each IFU's frames, once its candidates are in the tables."""
        for observed in ifus:
            rows = rows_of(formats.DETECTIONS, len(observed.rows), records.detection_records(observed))
            rows["sn"][has_inflated_sn(rows["detectid"], rows["amp"], rows["fibnum"])] *= HDR3_SN_FACTOR
            self._detections.append(rows)
            fibers = records.fiber_records(observed)
            self._fibers.append(rows_of(formats.FIBERS, len(fibers["weight"]), fibers))
            self._spectra.append(rows_of(formats.SPECTRA, len(rows), records.spectra_records(observed)))
            assert observed.observation is not None
            yield observed.observation

    def index(self) -> None:
        self._detections.cols.shotid.create_csindex()
        for table in (self._detections, self._fibers, self._spectra):
            table.cols.detectid.create_csindex()


def _write_shot(h5: Any, observations: Iterable[Observation]) -> Array:
    """Fill a new file with a shot's tables. Returns its row of ``/Shot``."""
    data = h5.create_group("/", "Data")
    images = h5.create_table(data, "Images", formats.IMAGES, chunkshape=1)
    fibers = h5.create_table(data, "Fibers", formats.SHOT_FIBERS, chunkshape=4)
    index = h5.create_table(data, "FiberIndex", formats.FIBER_INDEX, chunkshape=697)
    n_ifu = 0
    for observation in observations:
        ifu = observation.ifu
        n_ifu += 1
        for exposed, clean, sky in zip(ifu.frames(), observation.clean, observation.sky, strict=True):
            names = records.fiber_columns(ifu, exposed)
            error = np.sqrt(sky + ifu.read_noise[exposed[0]] ** 2)
            frame = {"clean_image": clean, "error": error, "image": clean + sky}
            images.append(
                rows_of(formats.IMAGES, 1, {name: column[0] for name, column in names.items()} | frame)
            )
            fibers.append(
                rows_of(formats.SHOT_FIBERS, len(exposed), names | _fiber_spectra(observation, exposed))
            )
            index.append(rows_of(formats.FIBER_INDEX, len(exposed), names))
    images.cols.multiframe.create_csindex()
    for table in (fibers, index):
        table.cols.multiframe.create_csindex()
        table.cols.ra.create_csindex()
    _write_throughput(h5, ifu.shot)
    row = rows_of(formats.SHOT, 1, records.shot_columns(ifu.shot, n_ifu))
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


def _write_throughput(h5: Any, shot: Shot) -> None:
    curve = {"wavelength": SPECTRUM_WAVE, "throughput": virus.throughput(SPECTRUM_WAVE, shot.throughput)}
    rows = rows_of(formats.THROUGHPUT, len(SPECTRUM_WAVE), curve)
    h5.create_table("/Calibration/Throughput", "throughput", obj=rows, createparents=True)
