"""Pixels that lie in shot files: one task for each shot, or for each part of a crowded one."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hetdex_cnn.aliases import Array, PathLike
from hetdex_cnn.cutouts.batch import TOP_FIBERS, Request, Task
from hetdex_cnn.cutouts.extract import cut_shot, rank_fibers
from hetdex_cnn.cutouts.source import Pixels
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.files import require_table
from hetdex_cnn.survey.detections import DetectionFile, Located
from hetdex_cnn.survey.paths import shot_folders, shot_name
from hetdex_cnn.util.arrays import blocks, expand, groups
from hetdex_cnn.util.resume import file_stamp

#: Fixed, so that a resumed run has the same tasks whatever its number of workers.
PIXELS_PER_TASK = 1024 * 900


def fibers_of(file: DetectionFile, detectid: Array) -> tuple[Array, Array]:
    """`DetectionFile.fibers`, for ids in any order and with repeats."""
    distinct, back = np.unique(detectid, return_inverse=True)
    counts, fibers = file.fibers(distinct)
    if np.array_equal(distinct, detectid):
        return counts, fibers
    return counts[back], fibers[expand((np.cumsum(counts) - counts)[back], counts[back])]


def top_weights(located: Located) -> Array:
    """The shares of each detection's four brightest fibres; zeros if it has no fibres."""
    out = np.zeros((len(located.detectid), TOP_FIBERS), np.float32)
    for file, at in located.by_file():
        counts, fibers = fibers_of(file, located.detectid[at])
        if counts.any():
            out[at[counts > 0]] = rank_fibers(counts[counts > 0], fibers["weight"])[1][:, :TOP_FIBERS]
    return out


class ShotPixels(Pixels):
    """Its rows are those of ``located``."""

    def __init__(self, located: Located, shotid: Array, shots: PathLike | None) -> None:
        self._located, self._shotid = located, shotid
        self._folders = [shot_folders(file.path, shots) for file in located.files]

    def _path(self, file: int, shotid: int) -> Path:
        places = [folder / shot_name(shotid) for folder in self._folders[file]]
        return next((path for path in places if os.path.exists(path)), places[0])

    def check(self, rows: Array, request: Request) -> None:
        used = np.unique(self._located.file[rows]).tolist()
        for file in [self._located.files[i] for i in used]:
            require_table(file.h5, "/Detections", ["shotid"])
            _ = file.fiber_table
        folders = [folder for i in used for folder in self._folders[i]]
        pattern = "[0-9]" * 8 + "v" + "[0-9]" * 3 + ".h5"
        if folders and not any(next(folder.glob(pattern), None) for folder in folders):
            raise InputError(
                f"There are no pixels to cut: no shot file (such as {shot_name(self._shotid[rows[0]])}) is "
                f"in {' or '.join(map(str, dict.fromkeys(folders)))}. Name their folder with --shots, or "
                "stored cutouts with --cutouts. The public release has neither: use its published p_cnn."
            )

    def tasks(self, rows: Array, request: Request) -> Iterator[Task]:
        size = max(1, PIXELS_PER_TASK // (request.height * request.width))
        files = self._located.file[rows]
        for shot in groups(self._shotid[rows] * len(self._folders) + files):
            file = int(files[shot[0]])
            path = str(self._path(file, int(self._shotid[rows[shot[0]]])))
            shot = shot[np.argsort(self._located.detectid[rows[shot]], kind="stable")]
            for part in blocks(len(shot), size):
                detectid = self._located.detectid[rows[shot[part]]]
                counts, fibers = fibers_of(self._located.files[file], detectid)
                run = functools.partial(cut_shot, path, detectid, counts, fibers, request)
                yield Task(shot[part], run, (path, file_stamp(path), detectid, counts, fibers), shot=path)
