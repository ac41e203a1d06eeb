"""Trial lines in a survey's own pixels, after a closure test. The survey's files are only read."""

from __future__ import annotations

import dataclasses
import functools
import json
import numbers
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Progress, Shots, no_progress
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import InputError, OutputError
from hetdex_cnn.core.outputs import new_file
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.resume import FinishedWork
from hetdex_cnn.core.status import Note, Summary
from hetdex_cnn.core.workers import Workers
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.forced.blank import KnownSources
from hetdex_cnn.forced.closure import Closure, Scale, closure_test, describe
from hetdex_cnn.forced.tasks import ShotRunner, ShotTask
from hetdex_cnn.hdf5.files import new_hdf5
from hetdex_cnn.injection.lines import REQUEST, Trials, plant_lines
from hetdex_cnn.injection.lines import TrialShot as Shot
from hetdex_cnn.injection.stored import InjectionWriter
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.paths import find_shot, shot_folders
from hetdex_cnn.tableio.overwrite import check_output

#: Fixed, so that a seed gives the same trials whatever the number of workers.
_TRIALS_PER_TASK = 1500
#: Opening a shot costs as much as several trials, so in a large run a shot gets this many or none.
_LUMP = 25


@dataclass(frozen=True)
class InputShot:
    """A shot of the input: how many of the input's rows it has, and its release's files and scale."""

    shotid: int
    path: str
    rows: int
    lines: DetectionFile
    continua: list[DetectionFile]
    scale: Scale

    def task(self, work: Callable[..., Trials], *arguments: object) -> ShotTask:
        known = KnownSources.read(self.shotid, [self.lines], self.continua)
        shot = Shot(self.shotid, self.path, known, self.scale)
        inputs = (work.__name__, dataclasses.astuple(dataclasses.replace(shot, path="")), arguments)
        return ShotTask(self.path, functools.partial(work, shot, *arguments), inputs)


def tested_shots(targets: Targets, runner: ShotRunner) -> tuple[list[InputShot], list[Closure]]:
    """The targets' shots, and the closure test of each release. One with no usable shot is left out."""
    shots, closures = [], []
    for file, positions in targets.by_file:
        folders = shot_folders(file.path, targets.places.shots)
        rows = Counter(targets.shotid[positions].tolist())
        paths = {shotid: str(find_shot(folders, shotid).absolute()) for shotid in sorted(rows)}
        closure = closure_test(file, paths, runner)
        if closure is None:
            continue
        closures.append(closure)
        scale = Scale(tuple(closure["sn_scale"]), int(targets.detectid[positions[0]]))
        continua = [
            targets.places.stack.enter_context(DetectionFile(path)) for path in _continuum_files(file)
        ]
        shots += [
            InputShot(shotid, path, rows[shotid], file, continua, scale) for shotid, path in paths.items()
        ]
    if not shots:
        raise InputError(
            f"None of the shots that were tried can be used. {next(iter(runner.unusable.values()))}"
        )
    return shots, closures


def plant_in_shots(
    shots: list[InputShot], n: int, seed: int, runner: ShotRunner
) -> Iterator[tuple[Trials, bool]]:
    """Plant ``n`` lines in proportion to the shots' rows. Says of each task whether it was saved."""
    shots = [shot for shot in shots if shot.path not in runner.unusable]
    counts = _share_out(n, [shot.rows for shot in shots], np.random.default_rng([seed, 1]))
    tasks = [
        shot.task(plant_lines, part.stop - part.start, [seed, 1, shot.shotid, part.start])
        for shot, count in zip(shots, counts.tolist(), strict=True)
        for part in blocks(count, _TRIALS_PER_TASK)
    ]
    return ((trials, was_saved) for trials, was_saved in runner.run(tasks) if trials is not None)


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
    shotid: Shots | None = None,
    where: str | None = None,
    root: PathLike | None = None,
    shots: PathLike | None = None,
    selection: Selection | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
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
    detectid, shotid, where, root, shots, selection
        Which rows, and where their files are: see `Selection`.
    overwrite
        Replace ``output`` if it exists.
    jobs
        The cores to use. The default is all that the allocation allows.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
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
    start = time.monotonic()
    selection = Selection.of(selection, detectid=detectid, shotid=shotid, where=where, root=root, shots=shots)
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or not 1 <= n <= MOST_TRIALS:
        raise InputError(f"`n=` must be a whole number from 1 to {MOST_TRIALS:,}, not {n!r}.")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"`seed=` must be a whole number from 0 up, not {seed!r}.")
    path = check_output(output, overwrite, inputs=[source, selection])
    if path.suffix.lower() not in (".h5", ".hdf5"):
        raise OutputError(f"{output}: injections are written as HDF5, so the name must end in .h5.")

    saved, counts = FinishedWork(path), Counter[str]()
    with select(source, selection) as targets, Workers(jobs, scheduler) as workers:
        _require_shots(targets)
        runner = ShotRunner(workers, saved)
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
                rows = trials["trials"]
                counts.update(
                    tried=len(rows), detected=int(rows["detected"].sum()), reused=len(rows) * was_saved
                )
                progress(counts["tried"], n)
            if not counts["tried"]:
                saved.discard(everything=False)
                raise InputError(f"No trial could be made. {next(iter(runner.unusable.values()), '')}")
            writer.finish()
    saved.discard()
    progress(n, n)
    notes = [Note(describe(closure)) for closure in closures]
    if lost := n - counts["tried"]:
        notes.append(
            Note.warning(f"{lost:,} of the {n:,} lines fell in unusable shots, or found no blank sky")
        )
    return Summary(
        rows=counts["tried"],
        good=counts["detected"],
        reused=counts["reused"],
        missing=list(runner.unusable),
        notes=notes,
        seconds=time.monotonic() - start,
    )


def _require_shots(targets: Targets) -> None:
    if targets.places.stored is not None:
        raise InputError(
            f"{targets.places.stored.name} holds cutouts, and lines are planted in whole shots. Give a "
            "detection file or a catalog."
        )
    if not len(targets):
        raise InputError("No row is selected, so there is no shot to plant in.")
    targets.check(REQUEST)
