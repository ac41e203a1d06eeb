"""Where HETDEX keeps its files."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from pathlib import Path

from hetdex_cnn.core.aliases import PathLike
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import user_path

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
    parts = re.fullmatch(r"(\d{8})v?(\d{3})", str(shot).strip())
    if not parts:
        raise InputError(f"{shot!r} is not a shot: give it as 20190208035 or 20190208v035.")
    return int(parts[1] + parts[2])


def shot_name(shotid: int) -> str:
    return f"{shotid // 1000}v{shotid % 1000:03d}.h5"


def detection_path(root: Path, release: str) -> Path:
    return root / release / "detect" / f"detect_{release}.h5"


def shot_folders(detections: Path, shots: PathLike | None = None) -> list[Path]:
    """Where the shot files of a detection file may lie, in the order to try."""
    if shots is None:
        homes = dict.fromkeys([Path(os.path.abspath(detections)).parent, detections.resolve().parent])
        return [home.parent / "reduction" / "data" for home in homes] + list(homes)
    if not user_path(shots).is_dir():
        raise InputError(f"`shots=` {shots} is not a folder.")
    return [user_path(shots).absolute()]


def find_shot(folders: list[Path], shotid: int) -> Path:
    """A shot's file in the first of the folders that has it; if none has, where it was looked for first."""
    paths = [folder / shot_name(shotid) for folder in folders]
    return next((path for path in paths if os.path.exists(path)), paths[0])


def holds_shots(folder: Path) -> bool:
    """Whether there is any shot file in a folder. It stops at the first, since there may be thousands."""
    try:
        with os.scandir(folder) as entries:
            return any(re.fullmatch(r"\d{8}v\d{3}\.h5", entry.name) for entry in entries)
    except OSError:
        return False


def root_above(path: Path) -> Path:
    """The survey's folder, if ``path`` lies as hetdex_api has it: in ``<root>/<release>/<kind>/``."""
    return path.absolute().parent.parent.parent


def package_folders(name: str) -> list[Path]:
    """Where one of the collaboration's packages is installed, if it is. It is not imported."""
    loaded = sys.modules.get(name)
    spec = None if loaded else importlib.util.find_spec(name)
    homes = getattr(loaded, "__path__", None) or getattr(spec, "submodule_search_locations", None) or []
    return [Path(home) for home in homes]


def api_checkouts(detections: Path) -> list[Path]:
    """Where hetdex_api's repository may lie: in the survey's folder, as at TACC, or where it is installed.

    A detection file may be a link to the survey's, or a copy of it, so the sites' own folders are tried too.
    """
    roots = [root_above(detections), root_above(detections.resolve()), *map(Path, SITE_ROOTS)]
    shared = [root / folder / "hetdex_api" for root in roots for folder in (".", "hdrX/software")]
    return shared + [home.parent for home in package_folders("hetdex_api")]


def release_files(root: PathLike | None = None) -> list[Path]:
    """The detection files under ``root``; else under ``HETDEX_ROOT``; else where hetdex_api looks."""
    root = root or os.environ.get("HETDEX_ROOT")
    base = user_path(root or next((site for site in SITE_ROOTS if os.access(site, os.R_OK)), "."))
    files = []
    for release in RELEASES:
        # The public release keeps all its detection files in one folder.
        places = [detection_path(base, release)]
        places += [base / folder / places[0].name for folder in ("pdr1/detect", "detect", ".")]
        files += [path for path in places if os.path.isfile(path)][:1]
    if not files:
        raise InputError(
            f"No release (such as hdr5/detect/detect_hdr5.h5) lies under {base.absolute()}, so the ids "
            "cannot be looked up. Give the survey's folder with `root=` or HETDEX_ROOT."
        )
    return files
