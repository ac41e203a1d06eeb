"""A whole run of `inject`: the closure test, the trials' shares of the shots, and the tasks."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.errors import InputError
from hetdex_cnn.injection.closure import Closure, Scale, closure_test
from hetdex_cnn.injection.known import KnownSources
from hetdex_cnn.injection.lines import plant_lines
from hetdex_cnn.injection.tasks import ShotRunner, ShotTask
from hetdex_cnn.injection.trials import Shot, Trials
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.paths import find_shot, shot_folders
from hetdex_cnn.util.arrays import blocks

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
