"""A whole run of `inject`: the closure test, the trials' shares of the shots, and the tasks."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.errors import InputError
from hetdex_cnn.injection import negatives
from hetdex_cnn.injection.closure import Closure, Scale, closure_test
from hetdex_cnn.injection.known import KnownSources
from hetdex_cnn.injection.lines import plant_lines
from hetdex_cnn.injection.stored import SAMPLE_ROW
from hetdex_cnn.injection.tasks import ShotRunner, ShotTask
from hetdex_cnn.injection.trials import Shot, Trials
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.paths import find_shot, shot_folders
from hetdex_cnn.util.arrays import blocks, end_to_end, groups

#: Fixed, so that a seed gives the same trials whatever the number of workers.
_TRIALS_PER_TASK = 1500
#: Opening a shot costs as much as several trials, so in a large run a shot gets this many or none.
_LUMP = 25
#: Negative peaks are searched for in rounds of tasks: at first of this many, and at most of that many.
_FIRST_ROUND, _LARGEST_ROUND = 24, 1024
_SAMPLE_PER_SHOT = 20
_SEED_OF = {"line": 1, "artifact": 2, "negative": 3}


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


class Injector:
    """Plants trials in shots, in proportion to the input's rows there.

    ``counts`` gathers, for each kind of trial, how many were ``tried``, ``detected``, and ``reused`` from
    an earlier run. ``report`` is called with the trials done so far.
    """

    def __init__(
        self, shots: list[InputShot], runner: ShotRunner, seed: int, report: Callable[[int], None]
    ) -> None:
        self._shots = shots
        self._runner = runner
        self._seed = seed
        self._report = report
        self.counts: dict[str, Counter[str]] = {kind: Counter() for kind in _SEED_OF}

    def lines(self, n: int) -> Iterator[Trials]:
        """Plant and measure ``n`` lines."""
        return self._planted("line", plant_lines, n)

    def artifacts(self, n: int) -> Iterator[Trials]:
        """Plant and measure ``n`` artifacts."""
        from hetdex_cnn.injection.artifacts import plant_artifacts

        return self._planted("artifact", plant_artifacts, n)

    def _planted(
        self, kind: str, plant: Callable[[Shot, int, list[int]], Trials], n: int
    ) -> Iterator[Trials]:
        shots = self._usable()
        counts = _share_out(n, [shot.rows for shot in shots], self._rng(kind))
        tasks = [
            shot.task(plant, part.stop - part.start, [self._seed, _SEED_OF[kind], shot.shotid, part.start])
            for shot, count in zip(shots, counts.tolist(), strict=True)
            for part in blocks(count, _TRIALS_PER_TASK)
        ]
        for trials, was_saved in self._runner.run(tasks):
            if trials is not None:
                self._count(kind, trials["trials"], was_saved)
                yield trials

    def negatives(self, n: int) -> Iterator[Trials]:
        """``n`` negative peaks, or all that the shots hold. Every shot gets a turn before any gets more."""
        rng, shots = self._rng("negative"), self._usable()
        shuffled = [shots[i] for i in rng.permutation(len(shots))]
        waiting = deque((shot, 0) for shot in shuffled)
        size = _FIRST_ROUND
        searched = found = 0
        while waiting and found < n:
            parts = [waiting.popleft() for _ in range(min(size, len(waiting)))]
            results, were_saved = self._search(parts, waiting)
            if results:
                peaks = negatives.fair_sample(end_to_end(results), n - found, rng)
                self._count("negative", peaks["trials"], were_saved)
                found += len(peaks["trials"])
                yield peaks
            searched += len(parts)
            still_needed = 1.1 * searched * (n - found) / (found + 1)
            size = int(np.clip(still_needed, _FIRST_ROUND / 3, _LARGEST_ROUND))

    def _search(
        self, parts: list[tuple[InputShot, int]], waiting: deque[tuple[InputShot, int]]
    ) -> tuple[list[Trials], bool]:
        """The peaks in parts of shots, and whether an earlier run found them all.

        A shot's first part tells how many IFUs it has. Its other parts then join those ``waiting``.
        """
        tasks = [shot.task(negatives.find_negatives, part) for shot, part in parts]
        results, later, were_saved = [], [], True
        for (shot, part), (peaks, was_saved) in zip(parts, self._runner.run(tasks), strict=True):
            if peaks is not None:
                n_parts = min(int(peaks.pop("ifus")), negatives.PARTS)
                later += [(shot, other) for other in range(1, n_parts) if part == 0]
                results.append(peaks)
                were_saved &= was_saved
        waiting.extend(sorted(later, key=lambda entry: entry[1]))
        return results, were_saved

    def _usable(self) -> list[InputShot]:
        return [shot for shot in self._shots if shot.path not in self._runner.unusable]

    def _rng(self, kind: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, _SEED_OF[kind]])

    def _count(self, kind: str, rows: Array, was_saved: bool) -> None:
        detected = int(rows["detected"].sum())
        self.counts[kind].update(tried=len(rows), detected=detected, reused=len(rows) if was_saved else 0)
        self._report(sum(count["tried"] for count in self.counts.values()))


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


def catalog_sample(targets: Targets) -> Array:
    """Rows of `SAMPLE_ROW`: a few of the targets in each shot."""
    targets = targets[np.concatenate([positions for _, positions in targets.by_file])]
    chosen = targets[
        np.concatenate([rows[:: -(-len(rows) // _SAMPLE_PER_SHOT)] for rows in groups(targets.shotid)])
    ]
    sample = np.zeros(len(chosen), SAMPLE_ROW)
    sample["shotid"], sample["detectid"] = chosen.shotid, chosen.detectid
    sample["wave"] = chosen.columns("wave")["wave"]
    return sample
