"""Where HETDEX keeps its files."""

from __future__ import annotations

import os
import re
from pathlib import Path

from hetdex_cnn.aliases import PathLike
from hetdex_cnn.errors import InputError

RELEASES = ("hdr3", "hdr4", "hdr5", "hdr2.1")
#: The roots that hetdex_api's HDRconfig tries, in its order, before the current directory.
SITE_ROOTS = (
    "/scratch/projects/hetdex",
    "/corral-repl/utexas/Hobby-Eberly-Telesco",
    "/home/jovyan/Hobby-Eberly-Telesco",
    "/home/idies/workspace/HETDEX",
    "/mnt/hetdex_release",
)


def parse_shotid(shot: int | str) -> int:
    """``20190208035`` from itself or from ``"20190208v035"``."""
    found = re.fullmatch(r"(\d{8})v?(\d{3})", str(shot).strip())
    if not found:
        raise InputError(f"{shot!r} is not a shot: give it as 20190208035 or 20190208v035.")
    return int(found[1] + found[2])


def shot_name(shotid: int) -> str:
    return f"{shotid // 1000}v{shotid % 1000:03d}.h5"


def detection_path(root: Path, release: str) -> Path:
    return root / release / "detect" / f"detect_{release}.h5"


def shot_folders(detections: Path, shots: PathLike | None = None) -> list[Path]:
    """Where the shot files of a detection file may lie, in the order to try."""
    if shots is None:
        homes = dict.fromkeys([Path(os.path.abspath(detections)).parent, detections.resolve().parent])
        return [home.parent / "reduction" / "data" for home in homes] + list(homes)
    if not Path(shots).is_dir():
        raise InputError(f"--shots {shots} is not a folder.")
    return [Path(shots).absolute()]


def release_files(root: PathLike | None = None) -> list[Path]:
    """The detection files under ``root``; else under ``HETDEX_ROOT``; else where hetdex_api looks."""
    root = root or os.environ.get("HETDEX_ROOT")
    base = Path(root or next((site for site in SITE_ROOTS if os.access(site, os.R_OK)), "."))
    found = []
    for release in RELEASES:
        # The public release keeps all its detection files in one folder.
        places = [detection_path(base, release)]
        places += [base / folder / places[0].name for folder in ("pdr1/detect", "detect", ".")]
        found += [path for path in places if os.path.isfile(path)][:1]
    if not found:
        raise InputError(
            f"No release (such as hdr5/detect/detect_hdr5.h5) lies under {base.absolute()}, so the ids "
            "cannot be looked up. Give the survey's folder with --root or HETDEX_ROOT."
        )
    return found
