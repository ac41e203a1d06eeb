"""The speed of `score POSITIONS` beside hetdex_api's get_spectra, and of `inject`, on one core."""

import functools
import os
import shutil
import time

import numpy as np
from astropy.table import Table

import hetdex_cnn
from benchmarks.harness import REPOSITORY, WORK, bytes_read, command, process, seconds, table
from hetdex_cnn.core.threads import one_blas_thread
from hetdex_cnn.forced.blank import KnownSources
from hetdex_cnn.forced.closure import Scale
from hetdex_cnn.injection.lines import TrialShot, plant_lines
from hetdex_cnn.survey.fibers import ShotFibers

SKY = WORK / "positions"
DETECTIONS = SKY / "hdr5/detect/detect_hdr5.h5"
IFUS = 4


def random_positions(n):
    """A file of positions on the fibres, and its table."""
    planted = Table.read(SKY / "planted.fits")
    lines = planted[planted["detected"] == 1]
    rng = np.random.default_rng(n)
    positions = lines[rng.integers(len(lines), size=n)]["ra", "dec"]
    positions["wave"] = rng.uniform(3550, 5450, n)
    for name in ("ra", "dec"):
        positions[name] += rng.normal(0, 0.4 / 3600, n)
    positions.write(SKY / f"{n}.fits", overwrite=True)
    return SKY / f"{n}.fits", positions


def get_spectra_seconds(positions):
    """The call's own time, and the whole script's."""
    folder = SKY / "upstream"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    np.savetxt(folder / "positions.txt", np.column_stack([positions["ra"], positions["dec"]]))
    words = [
        REPOSITORY / ".venv-upstream/bin/python",
        REPOSITORY / "tests/upstream/get_spectra.py",
        SKY / "hdr5",
        "positions.txt",
    ]
    whole = process(*words, cwd=folder, env={**os.environ, "HOME": str(folder)}).seconds
    return float(np.load(folder / "spectra.npz")["seconds"]), whole


def positions_table():
    rows = []
    hetdex_cnn.score(random_positions(2)[0], root=SKY, jobs=1)
    for n in (10, 200, 10_000):
        path, positions = random_positions(n)
        work = functools.partial(hetdex_cnn.score, path, root=SKY, jobs=1)
        call = min(seconds(work) for _ in range(3 if n < 1000 else 1))
        whole = command("score", path, "--root", SKY, "-o", SKY / "scores.fits", "-j", 1, "--overwrite", "-q")
        theirs = get_spectra_seconds(positions) if n < 1000 else (None, None)
        rows.append(
            [
                n,
                call,
                theirs[0],
                theirs[0] and f"{theirs[0] / call:.0f}×",
                whole.seconds,
                theirs[1],
                whole.megabytes,
            ]
        )
    header = [
        "Positions",
        "`score`, s",
        "`get_spectra`, s",
        "Ratio",
        "Our command, s",
        "Their script, s",
        "Our peak, MB",
    ]
    table("positions", header, rows)


def cost(work):
    """The seconds that ``work`` takes, and the megabytes that it reads."""

    before, start = bytes_read(), time.perf_counter()
    with one_blas_thread():
        work()
    return time.perf_counter() - start, (bytes_read() - before) / 1e6


def inject_table():
    path = next(SKY.glob("hdr5/reduction/data/*.h5"))
    shot = TrialShot(0, KnownSources.read(0, []), Scale())

    def plant(n):
        with ShotFibers(path) as file:
            plant_lines(file, shot, n, [0])

    scattered, crowded = (cost(functools.partial(plant, n)) for n in (20 * IFUS, 250 * IFUS))
    whole = command("inject", DETECTIONS, "-o", SKY / "injected.h5", "-n", 3000, "-j", 1, "--overwrite", "-q")
    table(
        "inject_speed",
        ["Work", "Speed", "Read"],
        [
            [
                "20 trials in an IFU",
                f"{20 * IFUS / scattered[0]:.0f} trials/s",
                f"{scattered[1] / 20 / IFUS:.1f} MB a trial",
            ],
            [
                "250 trials in an IFU",
                f"{250 * IFUS / crowded[0]:.0f} trials/s",
                f"{crowded[1] / IFUS:.0f} MB an IFU",
            ],
            [
                f"`inject -n 3000`, start to end ({whole.megabytes:.0f} MB of memory)",
                f"{3000 / whole.seconds:.0f} trials/s",
                None,
            ],
        ],
    )


def main():
    if not DETECTIONS.exists():
        hetdex_cnn.simulate(SKY, sparse=True, shots=1, ifus=IFUS, density=10, seed=710, overwrite=True)
    positions_table()
    inject_table()
