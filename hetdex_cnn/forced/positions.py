"""Lines at any position and wavelength, in each shot that covers them, whether or not they were detected."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, Columns, PathLike
from hetdex_cnn.core.arrays import blocks, end_to_end, groups
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.status import STATUS
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.cutouts.runner import SHOT_COST, Runner, ShotTask
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.forced.blank import NO_ID, KnownSources
from hetdex_cnn.forced.fit import Forcing, KeepCutouts, Outcome, force_shot
from hetdex_cnn.instrument.fit import FIT_REACH, SEARCH_WIDTH
from hetdex_cnn.survey import sky
from hetdex_cnn.survey.catalog import FIELDS, Catalog
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.fibers import ShotFibers
from hetdex_cnn.survey.paths import find_shot, parse_shotid
from hetdex_cnn.survey.pointings import SHOT_RADIUS, Archive

#: The fit needs 6 Å of spectrum on each side of a line.
WAVE_RANGE = (SPECTRUM_WAVE[0] + 6, SPECTRUM_WAVE[-1] - 6)
_POSITIONS_PER_TASK = 1024
#: Measuring a position costs as much as cutting out this many detections.
_COST = 2


def fixed_widths(linewidth: Array) -> Array:
    """A table's widths, with that of the search where it has none."""
    if np.count_nonzero(linewidth > FIT_REACH) > np.count_nonzero(linewidth > 0) / 2:
        raise InputError(
            f"Most of the linewidths are over {FIT_REACH:g}. Give the line's Gaussian sigma in Å, not km/s."
        )
    return np.where(linewidth > 0, linewidth, SEARCH_WIDTH).astype(np.float32)


@dataclass(frozen=True)
class Positions:
    """Where to look: degrees and Å, and each position's shot, or 0 for every shot that covers it.

    ``width`` is the line's sigma in a fit that is not free.
    """

    ra: Array
    dec: Array
    wave: Array
    shotid: Array
    width: Array

    @classmethod
    def of(cls, catalog: Catalog) -> Positions:
        """Those of a table's rows."""
        ra, dec = catalog.table.positions()
        catalog.table.require(*FIELDS["wave"].aliases)
        columns = catalog.numbers(["wave", "shotid", "linewidth"], np.arange(len(ra)))
        shotid = columns.get("shotid", np.zeros(len(ra), np.int64))
        widths = fixed_widths(columns.get("linewidth", np.zeros(len(ra))))
        return cls(ra, dec, columns["wave"].astype(float), shotid, widths)

    def __len__(self) -> int:
        return len(self.ra)

    @property
    def outcome(self) -> Array:
        """What becomes of each position if no shot measures it."""
        is_a_place = np.isfinite(self.ra) & (np.abs(self.dec) <= 90)
        in_range = (self.wave >= WAVE_RANGE[0]) & (self.wave <= WAVE_RANGE[1])
        return np.select(
            [~is_a_place, ~in_range], [Outcome.NO_POSITION, Outcome.OUT_OF_RANGE], Outcome.OFF_FIBERS
        )


@dataclass
class Measured:
    """A row for each position and covering shot, in the positions' order. An uncovered position keeps one."""

    #: ``row``, ``shotid``, ``detectid``, ``outcome``, ``cnn_status``, the `FITTED` columns, and whatever else
    #: the `Forcing` asks for.
    columns: Columns
    simulated: bool
    #: The shot files that could not be used, each with the reason.
    unusable: dict[str, str]
    #: The rows that an earlier run had finished.
    reused: int

    @property
    def cutouts(self) -> Cutouts:
        images: dict[str, Any] = {
            name: self.columns.get(f"cutout_{name}") for name in ("wave", "fibers", "weights")
        }
        detectid, sums, status, sn = (
            self.columns[name] for name in ("detectid", "cutout_images", STATUS, "sn")
        )
        return Cutouts(detectid, sums, status, sn, **images, simulated=self.simulated)

    @property
    def spectrum(self) -> Array:
        """(n, 1036), in 1e-17 erg/s/cm²/Å."""
        return self.columns["spectrum"]

    @property
    def spectrum_err(self) -> Array:
        return self.columns["spectrum_err"]


def measure_positions(
    ra: Any,
    dec: Any,
    wave: Any,
    shotid: Any = None,
    *,
    root: PathLike | None = None,
    shots: PathLike | None = None,
    request: Request | None = None,
    refine: bool = True,
    spectra: bool = True,
    jobs: int | None = 1,
) -> Measured:
    """Fits, cutouts and whole spectra at a few positions, which may be scalars, in any of ``shotid``."""
    ra, dec, wave = np.broadcast_arrays(
        *(np.atleast_1d(np.asarray(values, float)) for values in (ra, dec, wave))
    )
    only = None if shotid is None else np.array([parse_shotid(shot) for shot in np.atleast_1d(shotid)])
    positions = Positions(ra, dec, wave, np.zeros(len(ra), np.int64), np.full(len(ra), SEARCH_WIDTH))
    forcing = Forcing(request or Request(), KeepCutouts(), refine, spectra)
    return measure_all(positions, Archive.find(root, shots), forcing, only, RunOptions(jobs=jobs))


def measure_all(
    positions: Positions,
    archive: Archive,
    forcing: Forcing,
    only: Array | None,
    options: RunOptions,
) -> Measured:
    """Measure ``positions``. Those that name no shot are looked for in every shot, or in those ``only``."""
    pairs, unplaced = pair_with_shots(positions, archive, only)
    tasks = {
        _task(archive, shotid, positions, rows[part], forcing): rows[part]
        for shotid, rows in pairs.items()
        for part in blocks(len(rows), _POSITIONS_PER_TASK)
    }
    total, work = sum(map(len, tasks.values())), sum(task.cost for task in tasks) * (len(tasks) > 1)
    parts = []
    done = reused = 0
    with Runner(work, options.jobs, options.scheduler, options.saved) as runner:
        catalogs = [runner.enter_context(DetectionFile(path)) for path in archive.detections]
        for task, result, was_saved in runner.run(tasks):
            shotid, rows = task.shotid, tasks[task]
            done += len(rows)
            if result is None:
                result = forcing.unmeasured(np.full(len(rows), Outcome.NO_SHOT))
            else:
                rows = rows[result.pop("covered")]
                result["detectid"] = _catalog_ids(catalogs, shotid, positions, rows, result)
            parts.append(result | {"row": rows, "shotid": np.full(len(rows), shotid)})
            reused += len(rows) if was_saved else 0
            options.progress(done, total)
    return Measured(
        _in_order(positions, parts, forcing), archive.simulated, unplaced | runner.unusable, reused
    )


def pair_with_shots(
    positions: Positions, archive: Archive, only: Array | None
) -> tuple[dict[int, Array], dict[str, str]]:
    """The positions that each shot may cover; and the files whose pointing is unknown, with the reason."""
    valid = np.flatnonzero(positions.outcome == Outcome.OFF_FIBERS)
    valid = valid[np.argsort(positions.dec[valid], kind="stable")]
    named, free = valid[positions.shotid[valid] > 0], valid[positions.shotid[valid] <= 0]
    pairs = {
        int(positions.shotid[named[group[0]]]): named[group] for group in groups(positions.shotid[named])
    }
    unplaced = {}
    north = positions.dec[free]
    for shotid, pointing in archive.pointings(only).items() if len(free) else ():
        if isinstance(pointing, str):
            unplaced[str(find_shot(archive.folders, shotid))] = pointing
            continue
        ra, dec = pointing
        band = free[slice(*np.searchsorted(north, [dec - SHOT_RADIUS, dec + SHOT_RADIUS]))]
        near = band[
            sky.distance(sky.offsets(positions.ra[band], positions.dec[band], ra, dec)) < 3600 * SHOT_RADIUS
        ]
        if len(near):
            pairs[shotid] = np.concatenate([pairs.get(shotid, near[:0]), near])
    return pairs, unplaced


def _task(archive: Archive, shotid: int, positions: Positions, rows: Array, forcing: Forcing) -> ShotTask:
    where: dict[str, Any] = {
        "ra": positions.ra[rows],
        "dec": positions.dec[rows],
        "wave": positions.wave[rows],
        "width": positions.width[rows],
    }
    work, inputs = (
        functools.partial(force_shot, **where, forcing=forcing),
        (list(where.values()), forcing.key),
    )
    return ShotTask(archive.folders, shotid, ShotFibers, work, inputs, _COST * len(rows) + SHOT_COST)


def _catalog_ids(
    catalogs: list[DetectionFile], shotid: int, positions: Positions, rows: Array, fitted: Columns
) -> Array:
    """The catalog's line at each fitted position or, failing that, at the one that was asked for."""
    if not len(rows):
        return fitted["detectid"]
    known = KnownSources.read(shotid, catalogs).current()
    at_fit = known.ids_at(fitted["ra"], fitted["dec"], fitted["wave"])
    return np.where(
        at_fit != NO_ID, at_fit, known.ids_at(positions.ra[rows], positions.dec[rows], positions.wave[rows])
    )


def _in_order(positions: Positions, parts: list[Columns], forcing: Forcing) -> Columns:
    """The shots' rows, with one more for each position that has none, by position and then by shot."""
    has_row = np.zeros(len(positions), bool)
    for part in parts:
        has_row[part["row"]] = True
    rest = np.flatnonzero(~has_row)
    shotid = np.where(positions.shotid[rest] > 0, positions.shotid[rest], NO_ID)
    parts = [*parts, forcing.unmeasured(positions.outcome[rest]) | {"row": rest, "shotid": shotid}]
    columns = end_to_end(parts, names=parts[-1])
    order = np.lexsort((columns["shotid"], columns["row"]))
    return {name: values[order] for name, values in columns.items()}
