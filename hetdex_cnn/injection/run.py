"""A whole run of `inject`: the closure test, the trials' shares of the shots, and the tasks."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.aliases import Array, Progress
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.injection import negatives
from hetdex_cnn.injection.closure import Closure, Scale, closure_test
from hetdex_cnn.injection.known import KnownSources
from hetdex_cnn.injection.lines import plant_lines
from hetdex_cnn.injection.stored import SAMPLE_ROW
from hetdex_cnn.injection.tasks import ShotRunner, ShotTask
from hetdex_cnn.injection.trials import Shot, Trials, joined
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.survey.paths import find_shot, shot_folders
from hetdex_cnn.util.arrays import blocks, groups

#: Fixed, so that a seed gives the same trials whatever the number of workers.
_TRIALS_PER_TASK = 1500
#: Opening a shot costs as much as several trials, so in a large run a shot gets this many or none.
_LUMP = 25
#: Negative peaks are searched for in rounds of tasks: at first of this many, and at most of that many.
_FIRST_ROUND, _LARGEST_ROUND = 24, 1024
_SAMPLE_PER_SHOT = 20
_SEED_OF = {"line": 1, "artifact": 2, "negative": 3}


@dataclass(frozen=True)
class _Source:
    """A shot of the input: its release's files, and how many of the input's rows it has."""

    shotid: int
    path: str
    rows: int
    lines: DetectionFile
    continua: list[DetectionFile]


class Injector:
    """Plants trials in the shots of some targets, in proportion to their rows there.

    Making one runs the closure test of each release. ``counts`` then gathers, for each kind of trial,
    how many were ``tried``, ``detected``, and ``reused`` from an earlier run.
    """

    def __init__(
        self, targets: Targets, runner: ShotRunner, seed: int, total: int, progress: Progress
    ) -> None:
        self._runner, self._seed = runner, seed
        self._total, self._progress = total, progress
        self.counts: dict[str, Counter[str]] = {kind: Counter() for kind in _SEED_OF}
        self.closures: list[Closure] = []
        self._sources: list[_Source] = []
        self._scales: dict[DetectionFile, Scale] = {}
        for file, positions in targets.by_file:
            folders = shot_folders(file.path, targets.places.shots)
            continua = [
                targets.places.stack.enter_context(DetectionFile(path)) for path in _continuum_files(file)
            ]
            shotid, rows = np.unique(targets.shotid[positions], return_counts=True)
            paths = {shot: str(find_shot(folders, shot).absolute()) for shot in shotid.tolist()}
            self._sources += [
                _Source(shot, paths[shot], n, file, continua)
                for shot, n in zip(paths, rows.tolist(), strict=True)
            ]
            self.closures.append(closure_test(file, paths, runner))
            self._scales[file] = Scale(
                tuple(self.closures[-1]["sn_scale"]), int(targets.detectid[positions[0]])
            )

    def lines(self, n: int) -> Iterator[Trials]:
        return self._planted("line", plant_lines, n)

    def artifacts(self, n: int) -> Iterator[Trials]:
        from hetdex_cnn.injection.artifacts import plant_artifacts

        return self._planted("artifact", plant_artifacts, n)

    def _planted(
        self, kind: str, plant: Callable[[Shot, int, list[int]], Trials], n: int
    ) -> Iterator[Trials]:
        sources = self._usable()
        counts = _share_out(n, [source.rows for source in sources], self._rng(kind))
        tasks = [
            self._task(
                source, plant, part.stop - part.start, [self._seed, _SEED_OF[kind], source.shotid, part.start]
            )
            for source, count in zip(sources, counts.tolist(), strict=True)
            for part in blocks(count, _TRIALS_PER_TASK)
        ]
        for trials, was_saved in self._runner.run(tasks):
            if trials is not None:
                self._count(kind, trials["trials"], len(trials["trials"]) if was_saved else 0)
                yield trials

    def negatives(self, n: int) -> Iterator[Trials]:
        """``n`` negative peaks, or all that the shots hold. Each round searches more of each shot in turn."""
        rng, sources = self._rng("negative"), self._usable()
        order = [sources[i] for i in rng.permutation(len(sources))]
        waiting = [(source, part) for part in range(negatives.PARTS) for source in order]
        size, searched = _FIRST_ROUND, 0
        while waiting and (lacking := n - self.counts["negative"]["tried"]):
            # A round stops at the end of a part, because only then is it known which shots have another.
            chosen = [(source, part) for source, part in waiting[:size] if part == waiting[0][1]]
            tasks = [self._task(source, negatives.find_negatives, part) for source, part in chosen]
            results, ifus, were_saved = [], {}, True
            for (source, _), (peaks, was_saved) in zip(chosen, self._runner.run(tasks), strict=True):
                ifus[source.path] = 0 if peaks is None else int(peaks.pop("ifus"))
                results += [] if peaks is None else [peaks]
                were_saved &= was_saved
            waiting = [
                (source, part)
                for source, part in waiting[len(chosen) :]
                if part < ifus.get(source.path, np.inf)
            ]
            if results:
                peaks = negatives.fair_sample(joined(results), lacking, rng)
                self._count("negative", peaks["trials"], len(peaks["trials"]) if were_saved else 0)
                yield peaks
            searched += len(chosen)
            have = self.counts["negative"]["tried"]
            size = int(np.clip(1.1 * searched * (n - have) / (have + 1), _FIRST_ROUND / 3, _LARGEST_ROUND))

    def _usable(self) -> list[_Source]:
        return [source for source in self._sources if source.path not in self._runner.unusable]

    def _rng(self, kind: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, _SEED_OF[kind]])

    def _task(self, source: _Source, work: Callable[..., Trials], *arguments: object) -> ShotTask:
        known = KnownSources.read(source.shotid, [source.lines], source.continua)
        shot = Shot(source.shotid, source.path, known, self._scales[source.lines])
        inputs = (work.__name__, dataclasses.astuple(shot), arguments)
        return ShotTask(source.path, functools.partial(work, shot, *arguments), inputs)

    def _count(self, kind: str, rows: Array, reused: int) -> None:
        self.counts[kind].update(tried=len(rows), detected=int(rows["detected"].sum()), reused=reused)
        self._progress(sum(count["tried"] for count in self.counts.values()), self._total)


def _continuum_files(file: DetectionFile) -> list[str]:
    """The release's catalog of continuum sources, if it lies beside its detection file."""
    names = ("continuum_sources.h5", file.path.name.replace("detect_", "cont_"))
    paths = [str(file.path.with_name(name)) for name in names if name != file.path.name]
    return [path for path in paths if os.path.isfile(path)][:1]


def _share_out(n: int, weights: list[int], rng: np.random.Generator) -> Array:
    """Whole numbers that add up to ``n``, and are in proportion to ``weights`` on average."""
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
