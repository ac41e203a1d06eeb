"""Which shots a survey has, where their files are, and where they point."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.survey import sky
from hetdex_cnn.survey.fibers import read_observing
from hetdex_cnn.survey.paths import RELEASES, find_shot, parse_shotid, release_files, root_above, shot_folders

#: No fibre lies farther from a shot's centre, in degrees. hetdex_api looks within 11′.
SHOT_RADIUS = 12 / 60
_SHOT_FILE = re.compile(r"\d{8}v\d{3}\.h5")


@dataclass(frozen=True)
class Archive:
    """A survey's detection files, which may be none, and the folders that hold its shot files."""

    detections: list[Path]
    folders: list[Path]

    @classmethod
    def find(cls, root: PathLike | None, shots: PathLike | None) -> Archive:
        """The releases under ``root``, or where hetdex_api looks; with ``shots``, that folder's shots."""
        if shots is None:
            detections = release_files(root)
            folders = [folder for path in detections for folder in shot_folders(path)]
            return cls(detections, list(dict.fromkeys(folders)))
        folders = shot_folders(Path(), shots)
        if root is not None:
            return cls(release_files(root), folders)
        # The catalog only lends its detectids, so shots can be measured without one.
        for place in (root_above(folders[0]), None):
            with contextlib.suppress(InputError):
                return cls(release_files(place), folders)
        return cls([], folders)

    @functools.cached_property
    def simulated(self) -> bool:
        """Whether its pixels bear the simulator's mark, judged by the first shot that can be read."""
        for shotid in sorted(self._present):
            with contextlib.suppress(InputError), RangeFile(find_shot(self.folders, shotid)) as file:
                return file.simulated
        return False

    def pointings(self, only: Array | None = None) -> dict[int, tuple[float, float] | str]:
        """For each shot, or each that is in ``only``: its ``ra`` and ``dec``, or why they are unknown.

        The survey files list most shots. Any other file in the folders is asked for its own pointing.
        """
        listed = self._listed_pointings()
        wanted = sorted(self._present | set(listed) if only is None else set(only.tolist()))
        return {shotid: listed.get(shotid) or self._own_pointing(shotid) for shotid in wanted}

    @functools.cached_property
    def _present(self) -> set[int]:
        """The shots whose files are in the folders."""
        names = [name for folder in self.folders if folder.is_dir() for name in os.listdir(folder)]
        present = {parse_shotid(name[:-3]) for name in names if _SHOT_FILE.fullmatch(name)}
        if not present:
            raise InputError(
                f"No shot file (such as 20190208v035.h5) is in {self.folders[0]}, so there are no fibres "
                "to measure. Name their folder with `shots=`."
            )
        return present

    def _listed_pointings(self) -> dict[int, tuple[float, float]]:
        centres: dict[int, tuple[float, float]] = {}
        for folder in self.folders:
            for release in RELEASES:
                path = folder.parent.parent / "survey" / f"survey_{release}.h5"
                if path.is_file():
                    with RangeFile(path) as file:
                        table = file.table("/Survey", ["shotid", "ra", "dec"])
                        rows = table.read(np.arange(table.nrows), "shotid", "ra", "dec")
                    pairs = zip(rows["ra"].tolist(), rows["dec"].tolist(), strict=True)
                    centres.update(zip(rows["shotid"].tolist(), pairs, strict=True))
        return centres

    def _own_pointing(self, shotid: int) -> tuple[float, float] | str:
        try:
            with RangeFile(find_shot(self.folders, shotid)) as file:
                return _centre(file)
        except InputError as error:
            return str(error)


def _centre(file: RangeFile) -> tuple[float, float]:
    """A shot's stated pointing, if a few of its fibres bear that out; else the middle of them all."""
    observing, index = read_observing(file), file.table("/Data/FiberIndex", ["ra", "dec"])
    some = index.read(np.arange(0, index.nrows, index.nrows // 4 + 1), "ra", "dec")
    from_stated = sky.offsets(some["ra"], some["dec"], observing.ra, observing.dec)
    if index.nrows and np.all(sky.distance(from_stated) < 3600 * SHOT_RADIUS):
        return observing.ra, observing.dec
    fibers = index.read(np.arange(index.nrows), "ra", "dec")
    placed = np.flatnonzero(np.isfinite(fibers["ra"] + fibers["dec"]))
    if not len(placed):
        raise InputError(f"{file.path}: no fibre in /Data/FiberIndex has a position.")
    ra, dec = fibers["ra"][placed], fibers["dec"][placed]
    offset = sky.offsets(ra, dec, ra[0], dec[0])
    middle_ra, middle_dec = sky.moved(ra[0], dec[0], (offset.min(axis=0) + offset.max(axis=0)) / 2)
    return float(middle_ra), float(middle_dec)
