"""Trial lines in a survey's own pixels, after a closure test. The survey's files are only read."""

from __future__ import annotations

import dataclasses
import functools
import json
import numbers
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Progress, no_progress
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import InputError, OutputError
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.outputs import new_file
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.resume import FinishedWork
from hetdex_cnn.core.status import Summary, summarised
from hetdex_cnn.cutouts.inputs import Rows, Selection, select
from hetdex_cnn.cutouts.runner import SHOT_COST, Runner, ShotTask
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.cutouts.tasks import require_pixels
from hetdex_cnn.forced.blank import KnownSources
from hetdex_cnn.forced.closure import Closure, Scale, closure_test, describe
from hetdex_cnn.hdf5.files import new_hdf5
from hetdex_cnn.injection.lines import Trials, TrialShot, plant_lines
from hetdex_cnn.injection.stored import InjectionWriter
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.fibers import ShotFibers
from hetdex_cnn.survey.paths import find_shot, shot_folders
from hetdex_cnn.survey.spectra import flux_correction
from hetdex_cnn.tableio.overwrite import check_output

#: Fixed, so that a seed gives the same trials whatever the number of workers.
_TRIALS_PER_TASK = 1500
#: Opening a shot costs as much as several trials, so in a large run a shot gets this many or none.
_LUMP = 25
#: A trial costs as much as cutting out this many detections.
_COST = 8


@dataclass(frozen=True)
class InputShot:
    """A shot of the input: how many of the input's rows it has, and its release's files and habits."""

    shotid: int
    folders: list[Path]
    rows: int
    lines: DetectionFile
    continua: list[DetectionFile]
    scale: Scale
    free_of_refraction: bool
    #: hetdex_api's correction of the release's spectra; None if its table is not found.
    correction: Array | None

    def task(self, n: int, seed: list[int]) -> ShotTask:
        """The task that plants ``n`` lines in it."""
        known = KnownSources.read(self.shotid, [self.lines], self.continua)
        shot = TrialShot(self.shotid, known, self.scale, self.free_of_refraction)
        work = functools.partial(plant_lines, shot=shot, n=n, seed=seed)
        inputs = (dataclasses.astuple(shot), n, seed)
        return ShotTask(self.folders, self.shotid, ShotFibers, work, inputs, _COST * n + SHOT_COST)


def tested_shots(targets: Targets, runner: Runner) -> tuple[list[InputShot], list[Closure]]:
    """The targets' shots, and the closure test of each release. One with no usable shot is left out."""
    shots, closures = [], []
    for file, positions in targets.by_file:
        folders = shot_folders(file.path, targets.sources.shots)
        rows = Counter(targets.shotid[positions].tolist())
        closure = closure_test(file, list(rows), folders, runner)
        if closure is None:
            continue
        closures.append(closure)
        scale = Scale(tuple(closure["sn_scale"]), int(targets.detectid[positions[0]]))
        continua = [
            targets.sources.stack.enter_context(DetectionFile(path)) for path in _continuum_files(file)
        ]
        is_free, correction = (
            closure["free_of_refraction"],
            flux_correction(file, targets.detectid[positions]),
        )
        shots += [
            InputShot(shotid, folders, rows[shotid], file, continua, scale, is_free, correction)
            for shotid in sorted(rows)
        ]
    if not shots:
        raise InputError(
            f"None of the shots that were tried can be used. {next(iter(runner.unusable.values()))}"
        )
    return shots, closures


def plant_in_shots(
    shots: list[InputShot], n: int, seed: int, runner: Runner
) -> Iterator[tuple[Trials, bool]]:
    """Plant ``n`` lines in proportion to the shots' rows. Says of each task whether it was saved."""
    shots = [shot for shot in shots if str(find_shot(shot.folders, shot.shotid)) not in runner.unusable]
    counts = _share_out(n, [shot.rows for shot in shots], np.random.default_rng([seed, 1]))
    tasks = {
        shot.task(part.stop - part.start, [seed, 1, shot.shotid, part.start]): shot
        for shot, count in zip(shots, counts.tolist(), strict=True)
        for part in blocks(count, _TRIALS_PER_TASK)
    }
    return (
        (_corrected(trials, tasks[task].correction), was_saved)
        for task, trials, was_saved in runner.in_order(list(tasks))
        if trials is not None
    )


def _corrected(trials: Trials, correction: Array | None) -> Trials:
    """The trials with their spectra corrected as ``/Spec1D`` must be, or else with none."""
    divisor = np.nan if correction is None else correction
    return trials | {name: trials[name] / divisor for name in ("spectrum", "spectrum_err")}


def _continuum_files(file: DetectionFile) -> list[str]:
    """The release's catalog of continuum sources, if it lies beside its detection file."""
    names = ("continuum_sources.h5", file.path.name.replace("detect_", "cont_"))
    paths = [str(file.path.with_name(name)) for name in names if name != file.path.name]
    return [path for path in paths if os.path.isfile(path)][:1]


def _share_out(n: int, weights: list[int], rng: np.random.Generator) -> Array:
    """Whole numbers that add up to ``n``, and are in proportion to ``weights`` on average."""
    if not weights:
        return np.zeros(0, int)
    lump = int(np.clip(n // 400, 1, _LUMP))
    sizes = [part.stop - part.start for part in blocks(n, lump)]
    # Systematic sampling: evenly spaced marks along the weights, from a random start.
    marks = (rng.random() + np.arange(len(sizes))) / max(len(sizes), 1) * sum(weights)
    owners = np.searchsorted(np.cumsum(weights), marks, side="right")
    return np.bincount(owners, sizes, len(weights)).astype(int)


#: A detected trial takes 27 kB of the output.
MOST_TRIALS = 2_000_000


def inject(
    source: Input,
    output: PathLike,
    *,
    n: int = 10_000,
    seed: int = 0,
    detectid: Ids = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Summary:
    """Plant trial lines in the shots of a catalog's rows, and search for them as the pipeline would.

    A closure test comes first: a release whose own detections our fit does not reproduce is refused.
    A killed run resumes where it stopped.

    Parameters
    ----------
    source
        A detection file, a catalog or ids. Each shot gets trials in proportion to its selected rows.
    output
        An HDF5 file: stored cutouts of all that was detected, and ``/Injections``, a row for each trial.
    n
        The trial lines in all. About half are detected.
    seed
        The same seed gives the same trials, whatever the number of workers.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
    overwrite
        Replace ``output`` if it exists.
    jobs, scheduler
        As for `score`.
    progress
        Called with the trials done and the total.

    Returns
    -------
    Summary
        ``rows`` counts the trials and ``good`` the detected ones. ``missing`` names the unusable shots.

    Examples
    --------
    >>> hetdex_cnn.inject("demo/hdr5/detect/detect_hdr5.h5", "forty_trials.h5", n=40, jobs=1).rows
    40
    """
    selection = Selection.of(detectid, rows)
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or not 1 <= n <= MOST_TRIALS:
        raise InputError(f"`n=` must be a whole number from 1 to {MOST_TRIALS:,}, not {n!r}.")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"`seed=` must be a whole number from 0 up, not {seed!r}.")
    path = check_output(output, overwrite, inputs=[source, selection])
    if path.suffix.lower() not in (".h5", ".hdf5"):
        raise OutputError(f"{output}: injections are written as HDF5, so the name must end in .h5.")

    saved, counts = FinishedWork(path), Counter[str]()
    with (
        summarised() as summary,
        select(source, selection) as targets,
        Runner(_COST * n, jobs, scheduler, saved) as runner,
    ):
        _require_shots(targets)
        try:
            usable, closures = tested_shots(targets, runner)
        except InputError:
            saved.discard(everything=False)
            raise
        options = {"source": source, **vars(selection), "n": n, "seed": seed}
        record = provenance(options, **targets.origin, stored_as="cutouts", closure=json.dumps(closures))
        with new_file(path) as partial, new_hdf5(partial, record) as h5:
            writer = InjectionWriter(h5, n, closures)
            for trials, was_saved in plant_in_shots(usable, n, seed, runner):
                writer.put(trials)
                made = trials["trials"]
                counts.update(
                    tried=len(made), detected=int(made["detected"].sum()), reused=len(made) * was_saved
                )
                progress(counts["tried"], n)
            if not counts["tried"]:
                saved.discard(everything=False)
                raise InputError(f"No trial could be made. {next(iter(runner.unusable.values()), '')}")
            writer.finish()
        for closure in closures:
            tell(describe(closure))
        for name in dict.fromkeys(shot.lines.name for shot in usable if shot.correction is None):
            warn(
                f"the trials' /Spec1D is left zero, for want of hetdex_api's wdcor.txt: put it beside {name}"
            )
        if lost := n - counts["tried"]:
            warn(f"{lost:,} of the {n:,} lines fell in unusable shots, or found no blank sky")
    saved.discard()
    progress(n, n)
    summary.rows, summary.good, summary.reused = counts["tried"], counts["detected"], counts["reused"]
    summary.missing = list(runner.unusable)
    return summary


def _require_shots(targets: Targets) -> None:
    if targets.sources.stored is not None:
        raise InputError(
            f"{targets.sources.stored.name} holds cutouts, and lines are planted in whole shots. Give a "
            "detection file or a catalog."
        )
    if not len(targets):
        raise InputError("No row is selected, so there is no shot to plant in.")
    require_pixels(targets)
