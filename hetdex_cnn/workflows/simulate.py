"""A whole simulated survey: in shot and detection files, or as stored cutouts alone."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table
from threadpoolctl import threadpool_limits

from hetdex_cnn.aliases import Array, PathLike, Progress, no_progress
from hetdex_cnn.cutouts.batch import WIDTH, Request
from hetdex_cnn.cutouts.writer import CutoutWriter
from hetdex_cnn.errors import InputError, OutputError
from hetdex_cnn.hdf5.new_file import new_hdf5
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.provenance import provenance
from hetdex_cnn.survey.constants import FIBERS_PER_AMPLIFIER, SPECTRUM_WAVE
from hetdex_cnn.survey.detections import HDR3_SN_FACTOR, has_inflated_sn
from hetdex_cnn.survey.paths import detection_path, shot_name
from hetdex_cnn.synthetic import formats, frames, records
from hetdex_cnn.synthetic.ancillary import write_tables
from hetdex_cnn.synthetic.candidates import Found, cut_out, joined, realise
from hetdex_cnn.synthetic.families import NAMES, draw_wavelengths, family_shares
from hetdex_cnn.synthetic.shot import Conditions, Shot, Sites
from hetdex_cnn.util.arrays import blocks
from hetdex_cnn.util.outputs import new_folder
from hetdex_cnn.util.workers import allowed_cores
from hetdex_cnn.workflows.outputs import check_output

#: Each release's first id, and the year of its simulated shots.
_RELEASES = {"hdr3": (3_000_000_000, 2020), "hdr4": (4_013_843_051, 2022), "hdr5": (5_000_000_001, 2024)}
#: Lines offered to a shot file (about 300 find room), and candidates in a shot of stored cutouts.
_OFFERED, _PER_SHOT = 330, 200
MOST_SHOTS, MOST_CUTOUTS = 300, 5_000_000
#: The real catalog has this many candidates to an IFU; ours are packed far more densely.
CANDIDATES_PER_IFU = 3.8
_MANIFEST = "simulation.json"
_OURS = ("hdr[345]/detect/detect_hdr[345].h5", "hdr[345]/reduction/data/*v???.h5", "cutouts.h5")


@dataclass
class Simulation:
    """Where a simulated survey lies, and what it holds.

    Attributes
    ----------
    root : Path
    candidates, real : int
    n_ifu : int
        The number of IFU observations in which the real survey finds as many candidates.
    """

    root: Path
    candidates: int
    real: int
    n_ifu: int


@dataclass
class _Observed:
    shot: Shot
    sites: Sites
    found: Found
    family: Array
    rng: np.random.Generator


@dataclass
class _Plan:
    seed: int
    conditions: Conditions
    shots: int
    facts: dict[str, Any]
    cores: int
    progress: Progress

    def release(self, number: int) -> str:
        return list(_RELEASES)[number * len(_RELEASES) // self.shots]

    def observe(self, number: int, count: int | None) -> _Observed:
        """One shot, from its own random stream: ``count`` candidates, or as many as its frames hold."""
        rng = np.random.Generator(np.random.SFC64([self.seed, 1, number]))  # the quickest of NumPy's
        shares = family_shares(self.conditions, self.stream(0))
        day = number // 100
        date = _RELEASES[self.release(number)][1] * 10_000 + (1 + day // 28) * 100 + 1 + day % 28
        shot = Shot(date * 1000 + 1 + number % 100, self.conditions, rng, range(4 if count else 2))
        n = _OFFERED if count is None else count + 10 + count // 10
        family = rng.choice(len(shares), n, p=shares / shares.sum())
        wave = draw_wavelengths(shot, family, rng)
        position, placed = (
            (shot.random_positions(n, rng), np.ones(n, bool)) if count else frames.pack(shot, wave, rng)
        )
        sites, family = shot.sites(position[placed], wave[placed]), family[placed]
        if number % 25 == 3 and shares[NAMES.index("bad_amplifier")] > 0:  # one amplifier has a bad night
            struck = (sites.fiber[:, 0] < FIBERS_PER_AMPLIFIER) & (rng.random(len(sites)) < 0.7)
            family[struck] = NAMES.index("bad_amplifier")
        found = joined(list(realise(shot, sites, family, rng)))
        keep = np.argsort(found["site"])[:count]
        found = {name: values[keep] for name, values in found.items()}
        return _Observed(shot, sites[found["site"]], found, family[found["site"]], rng)

    def stream(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, 0, purpose])

    def observations(self, counts: list[Any]) -> Iterator[tuple[str, _Observed]]:
        """Each shot in turn, with its release, and with ids for its candidates."""
        next_id = {release: first for release, (first, _) in _RELEASES.items()}
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(self.cores) as pool:
            for part in blocks(self.shots, 4 * self.cores):
                numbers = range(part.start, part.stop)
                for number, seen in zip(numbers, pool.map(self.observe, numbers, counts[part]), strict=True):
                    release = self.release(number)
                    seen.found["detectid"] = next_id[release] + np.arange(len(seen.sites))
                    next_id[release] += len(seen.sites)
                    yield release, seen
                    self.progress(number + 1, self.shots)


def simulate(
    folder: PathLike,
    *,
    seed: int = 0,
    shots: int = 6,
    cutouts: int | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **conditions: float,
) -> Simulation:
    """Write a simulated survey, with its truth, source catalog, votes and ancillary catalogs.

    Parameters
    ----------
    shots
        How many shot files, of 115 MB and about 280 candidates each, shared among three releases.
    cutouts
        Write this many stored cutouts, from the same physics, and no shot or detection files.
    **conditions
        The fields of `Conditions`.
    """
    if seed < 0 or not 1 <= shots <= MOST_SHOTS or not (cutouts is None or 1 <= cutouts <= MOST_CUTOUTS):
        raise InputError(
            f"Give a seed of 0 or more, and 1 to {MOST_SHOTS} shots or 1 to {MOST_CUTOUTS:,} cutouts."
        )
    root, weather = check_output(folder, overwrite, folder=True), Conditions(**conditions)
    if root.exists() and any(root.iterdir()) and not _is_simulation(root):
        raise OutputError(f"{folder} holds files that the simulator did not write. Name another folder.")
    counts: list[Any] = (
        [None] * shots if cutouts is None else [b.stop - b.start for b in blocks(cutouts, _PER_SHOT)]
    )
    options = {
        "seed": seed,
        "shots": None if cutouts else shots,
        "cutouts": cutouts,
        **dataclasses.asdict(weather),
    }
    plan = _Plan(
        seed, weather, len(counts), provenance(options, simulated=True), allowed_cores(jobs), progress
    )
    with new_folder(root, _OURS) as partial:
        known = (_write_cutouts if cutouts else _write_releases)(partial, plan, counts)
        columns = [name for name, values in known[0].items() if np.ndim(values) == 1]
        table = Table({name: np.concatenate([shot[name] for shot in known]) for name in columns})
        write_tables(partial, table, plan.facts, plan.stream(1))
        made = Simulation(
            root, len(table), int(table["label"].sum()), max(1, round(len(table) / CANDIDATES_PER_IFU))
        )
        manifest = {**plan.facts, "candidates": made.candidates, "real": made.real, "n_ifu": made.n_ifu}
        (partial / _MANIFEST).write_text(json.dumps(manifest, indent=1))
    return made


def _is_simulation(root: Path) -> bool:
    """Whether replacing our outputs in ``root`` can cost no real data."""
    if not (root / _MANIFEST).is_file():
        return all(entry.name.startswith(".partial-") for entry in root.iterdir())
    for path in [path for pattern in _OURS for path in root.glob(pattern)]:
        with RangeFile(path) as file:
            if not file.simulated:
                return False
    return True


def _write_cutouts(folder: Path, plan: _Plan, counts: list[int]) -> list[dict[str, Any]]:
    known, done = [], 0
    with new_hdf5(folder / "cutouts.h5", plan.facts) as h5:
        writer = CutoutWriter(h5, sum(counts), Request(wave=True, fiber_width=WIDTH))
        spectra = h5.create_table("/", "Spec1D", formats.SPEC1D, expectedrows=sum(counts))
        for _, seen in plan.observations(counts):
            batch = cut_out(seen.shot, seen.sites, seen.found)
            batch.detectid = seen.found["detectid"]
            writer.put(done + np.arange(len(batch)), batch, np.full(len(batch), seen.shot.shotid))
            flux, error = records.spectra(seen.shot, seen.found, seen.rng)
            values = {"detectid": batch.detectid, "spec1D": flux, "spec1D_err": error}
            spectra.append(formats.rows_of(formats.SPEC1D, len(batch), values))
            known.append(records.detection_records(seen.shot, seen.sites, seen.found, seen.family))
            done += len(batch)
        writer.finish(done)
    return known


def _write_releases(folder: Path, plan: _Plan, counts: list[None]) -> list[dict[str, Any]]:
    known = []
    for release, group in itertools.groupby(plan.observations(counts), lambda pair: pair[0]):
        data, path = folder / release / "reduction" / "data", detection_path(folder, release)
        data.mkdir(parents=True)
        path.parent.mkdir()
        with new_hdf5(path, plan.facts) as h5:
            detections = h5.create_table("/", "Detections", formats.DETECTIONS, chunkshape=1069)
            fibers = h5.create_table("/", "Fibers", formats.FIBERS, chunkshape=3084)
            spectra = h5.create_table("/", "Spectra", formats.SPECTRA, chunkshape=21)
            for _, seen in group:
                _write_shot(data / shot_name(seen.shot.shotid), seen, plan.facts)
                known.append(records.detection_records(seen.shot, seen.sites, seen.found, seen.family))
                rows = formats.rows_of(formats.DETECTIONS, len(seen.sites), known[-1])
                rows["sn"][has_inflated_sn(rows["detectid"], rows["amp"], rows["fibnum"])] *= HDR3_SN_FACTOR
                detections.append(rows)
                columns = records.fiber_records(seen.shot, seen.sites, seen.found)
                fibers.append(formats.rows_of(formats.FIBERS, len(columns["weight"]), columns))
                spectra.append(_spectra_rows(seen, rows["apcor"][:, None]))
            for column in (
                detections.cols.shotid,
                *(table.cols.detectid for table in (detections, fibers, spectra)),
            ):
                column.create_csindex()
    return known


def _write_shot(path: Path, seen: _Observed, facts: dict[str, Any]) -> None:
    def frame(amplifier: int, dither: int) -> dict[str, Array]:
        pixels = frames.blank_frame(seen.shot, amplifier, seen.rng)
        frames.paste(pixels["clean_image"], amplifier, dither, seen.sites, seen.found["frames"])
        return pixels

    with new_hdf5(path, facts) as h5:
        frames.write_shot(h5, seen.shot, frame)


def _spectra_rows(seen: _Observed, apcor: Array) -> Array:
    flux, error = (2 * values for values in records.spectra(seen.shot, seen.found, seen.rng))  # per 2 Å bin
    values = {"detectid": seen.found["detectid"], "wave1d": SPECTRUM_WAVE, "apcor": apcor}
    values |= {"spec1d": flux, "spec1d_ffsky": flux, "spec1d_err": error}
    values |= {"spec1d_nc": flux * apcor, "spec1d_nc_err": error * apcor}
    return formats.rows_of(formats.SPECTRA, len(flux), values)
