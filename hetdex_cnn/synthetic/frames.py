"""Whole detector frames with candidates packed into them, written as a shot file."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER
from hetdex_cnn.survey.paths import shot_name
from hetdex_cnn.synthetic import formats
from hetdex_cnn.synthetic import instrument as virus
from hetdex_cnn.synthetic.fit import REACH, WINDOW
from hetdex_cnn.synthetic.records import IFU_SLOT, fiber_columns
from hetdex_cnn.synthetic.scene import OWN_ROWS, ROWS
from hetdex_cnn.synthetic.shot import Shot, Sites

_COLUMNS = np.arange(virus.DETECTOR)
_POSITIONS_TO_TRY = 1500


def pack(shot: Shot, wave: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Positions for lines at ``wave``, so that no two share the pixels that their fits see.

    Returns the positions, and which of the lines found room.
    """
    options = shot.sites(shot.random_positions(_POSITIONS_TO_TRY, rng), np.full(_POSITIONS_TO_TRY, 4500.0))
    # A spare place stands for the fibres outside the aperture.
    spare = 3 * len(virus.FIBERS)
    fibers = np.where(options.present, 3 * options.fiber + options.dither, spare)
    taken = np.zeros((virus.DETECTOR + 400, spare + 1), bool)
    chosen = np.full(len(wave), -1)
    for i, column in enumerate(np.rint(virus.column_of(wave)).astype(int) + 200):
        free = np.flatnonzero(~taken[column][fibers].any(axis=1))
        if len(free):
            chosen[i] = rng.choice(free)
            taken[column - 2 * REACH - 2 : column + 2 * REACH + 3, fibers[chosen[i]]] = True
            taken[:, spare] = False
    return options.position[chosen], chosen >= 0


def _fibers_on(amplifier: int) -> Array:
    return amplifier * FIBERS_PER_AMPLIFIER + np.arange(FIBERS_PER_AMPLIFIER)


def blank_frame(shot: Shot, amplifier: int, rng: np.random.Generator) -> dict[str, Array]:
    """One exposure of empty sky: ``clean_image``, ``error``, and the ``sky`` that was taken off."""
    fibers = _fibers_on(amplifier)[:, None]
    trace, fiber_sky = (
        shot.trace(fibers, _COLUMNS),
        shot.sky_level * virus.sky(shot.wavelength(fibers, _COLUMNS)),
    )
    sky = np.zeros((virus.DETECTOR + 40, virus.DETECTOR), np.float32)
    rounded = np.rint(trace).astype(int)
    for step in range(-6, 5):
        sky[rounded + step, _COLUMNS] += fiber_sky * virus.profile(rounded + step - trace + shot.trace_offset)
    error = np.sqrt(sky + np.float32(shot.read_noise**2))
    excess = (shot.excess * virus.noise_excess(virus.wavelength(_COLUMNS))).astype(np.float32)
    clean = rng.standard_normal(sky.shape, np.float32) * error * excess
    fiber, column = np.nonzero(np.diff(rounded, axis=0) < ROWS)
    clean[rounded[fiber, column] - ROWS // 2 + OWN_ROWS, column] = 0
    return {
        name: frame[: virus.DETECTOR]
        for name, frame in {"clean_image": clean, "error": error, "sky": sky}.items()
    }


def paste(image: Array, amplifier: int, dither: int, sites: Sites, frames: Array) -> None:
    """Put into an image the pixels that each candidate's fit saw."""
    here = sites.present & (sites.fiber // FIBERS_PER_AMPLIFIER == amplifier) & (sites.dither == dither)
    rows = np.rint(sites.trace[here]).astype(int)[:, None, None] + np.arange(ROWS)[:, None] - ROWS // 2
    columns = np.rint(sites.column[here]).astype(int)[:, None, None] + np.arange(-REACH, REACH + 1)
    rows, columns = np.broadcast_arrays(rows, columns)
    on = (columns >= 0) & (columns < virus.DETECTOR) & (rows < virus.DETECTOR)
    own = (np.arange(ROWS) < OWN_ROWS)[:, None]
    stamps = frames[here][..., WINDOW]
    for part in (on & ~own, on & own):  # a stamp's top row may be the next fibre's first
        image[rows[part], columns[part]] = stamps[part]


def write_shot(
    h5: Any, shot: Shot, frame: Callable[[int, int], dict[str, Array]], slots: Iterable[int] = (IFU_SLOT,)
) -> None:
    """Fill a new file with a shot's tables. ``frame(amplifier, dither)`` gives each exposure."""
    data = h5.create_group("/", "Data")
    images = h5.create_table(data, "Images", formats.IMAGES, chunkshape=1)
    fibers = h5.create_table(data, "Fibers", formats.SHOT_FIBERS, chunkshape=4)
    index = h5.create_table(data, "FiberIndex", formats.FIBER_INDEX, chunkshape=697)
    slots = list(slots)
    for amplifier in shot.amplifiers:
        numbers = _fibers_on(amplifier)
        wave = shot.wavelength(numbers[:, None], _COLUMNS)
        spectra = {"trace": shot.trace(numbers[:, None], _COLUMNS), "wavelength": wave, "fiber_to_fiber": 1}
        spectra["sky_spectrum"] = shot.sky_level * virus.sky(wave)
        for dither in range(len(virus.DITHERS)):
            pixels = frame(amplifier, dither)
            for slot in slots:
                names = fiber_columns(shot, numbers, np.full(len(numbers), dither), slot)
                first = {name: values[0] if np.ndim(values) else values for name, values in names.items()}
                raw = pixels["clean_image"] + pixels["sky"]
                images.append(formats.rows_of(formats.IMAGES, 1, {**first, **pixels, "image": raw}))
                fibers.append(formats.rows_of(formats.SHOT_FIBERS, len(numbers), {**names, **spectra}))
                index.append(formats.rows_of(formats.FIBER_INDEX, len(numbers), names))
    for column in (
        images.cols.multiframe,
        *(getattr(t.cols, c) for t in (fibers, index) for c in ("multiframe", "ra")),
    ):
        column.create_csindex()
    facts = {
        "shotid": shot.shotid,
        "date": shot.shotid // 1000,
        "obsid": shot.shotid % 1000,
        "field": "simulated",
        "datevobs": shot_name(shot.shotid)[:-3],
        "ra": shot.ra,
        "dec": shot.dec,
        "n_ifu": len(slots),
        "fwhm_virus": shot.seeing,
        "response_4540": shot.throughput,
        "expnum": [1, 2, 3],
        "exptime": 360,
        "relflux_virus": 1,
        "xditherpos": virus.DITHERS[:, 0],
        "yditherpos": virus.DITHERS[:, 1],
    }
    h5.create_table("/", "Shot", obj=formats.rows_of(formats.SHOT, 1, facts))
