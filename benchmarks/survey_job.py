"""The survey's real job: 250 candidates a shot, as launcher tasks, on slow storage, and from a cold cache."""

import functools
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import WORK, command, evict, process, seconds, table
from hetdex_cnn.hdf5.ranges import Reader

_IMPORT_TORCH = (sys.executable, "-c", "import torch")


def _file_calls(*words):
    """How many stat and open calls a process makes; None without strace."""
    if not shutil.which("strace"):
        return None
    log = WORK / "strace.txt"
    subprocess.run(
        ["strace", "-f", "-o", log, "-e", "trace=/stat|open", *map(str, words)], check=True, cwd=WORK
    )
    return len(re.findall(r"^\d+ +\w+\(", log.read_text(), re.MULTILINE))


def _launcher_task():
    det = inputs.survey(24, 250)
    words = ["score", det, "-s", inputs.FIRST_SHOT + 7, "-o", WORK / "part.fits", "--overwrite", "-q"]
    entries = {
        "`score -s SHOT`": functools.partial(command, *words),
        '`python -c "import torch"`': functools.partial(process, *_IMPORT_TORCH),
    }
    turns = [[work().seconds for work in entries.values()] for _ in range(5)]
    best = [min(times) for times in zip(*turns, strict=True)]
    calls = [_file_calls(sys.executable, "-m", "hetdex_cnn", *words), _file_calls(*_IMPORT_TORCH)]
    rows = [[name, spent, spent / best[-1], n] for name, spent, n in zip(entries, best, calls, strict=True)]
    table("launcher", ["Process", "Seconds", "Of torch's import", "`stat` and `open` calls"], rows)


def _with_slow_reads(pattern):
    library = WORK / "slow_reads.so"
    source = Path(__file__).with_name("slow_reads.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {**os.environ, "LD_PRELOAD": str(library), "SLOW_READS_OF": pattern}


def _slow_storage():
    rows = []
    # Large enough to start workers.
    cases = [(12, 250, "*/shot.h5"), (30, 50, "*/shot.h5"), (200, 1, "*/shot.h5"), (12, 250, "*.h5")]
    for shots, per_shot, pattern in cases:
        det, slowly, n = inputs.survey(shots, per_shot), _with_slow_reads(pattern), shots * per_shot
        words = ["score", det, "-o", WORK / "scores.fits", "--overwrite", "-q"]
        # The first run fills the cache, so that only the imitated waits count.
        spent = min(command(*words, env=slowly).seconds for _ in range(3))
        with mock.patch.object(Reader, "needs_threads", True):
            sizes = [size for _, size in _ranges_read(det)]
        which = "shots and detections" if pattern == "*.h5" else "shots"
        rows.append([which, shots, per_shot, n / spent, len(sizes) / n, sum(sizes) / n / 1e6])
    table("slow", ["Slow files", "Shots", "Rows a shot", "Rows/s", "Reads a row", "MB a row"], rows)


def _ranges_read(det):
    """Each offset and size that scoring reads of the shot file, in order."""
    ranges, fill, shot = [], Reader.fill, inputs.real_size_shot().stat()

    def noting(reader, buffer, pieces):
        if os.path.samestat(os.fstat(reader._fd), shot):
            ranges.extend(piece[:2] for piece in pieces)
        fill(reader, buffer, pieces)

    with mock.patch.object(Reader, "fill", noting):
        hetdex_cnn.score(det, jobs=1)
    return ranges


def _replay(ranges, threads, hints_ahead):
    """Read the ranges and do nothing with them. Each thread takes a stretch, and may hint what comes."""

    def work(stretch):
        buffer = memoryview(bytearray(max(size for _, size in stretch)))
        for number in range(-hints_ahead, len(stretch)):
            if hints_ahead and number + hints_ahead < len(stretch):
                os.posix_fadvise(fd, *stretch[number + hints_ahead], os.POSIX_FADV_WILLNEED)
            if number >= 0:
                os.preadv(fd, [buffer[: stretch[number][1]]], stretch[number][0])

    with open(inputs.real_size_shot(), "rb") as file, ThreadPoolExecutor(threads) as pool:
        fd, size = file.fileno(), -(-len(ranges) // threads)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        list(pool.map(work, [ranges[start : start + size] for start in range(0, len(ranges), size)]))


def _cold_cache():
    det, n = inputs.survey(24, 250), 24 * 250
    ranges = _ranges_read(det)
    entries = {
        "`score`, default options": functools.partial(hetdex_cnn.score, det),
        "`score`, one core": functools.partial(hetdex_cnn.score, det, jobs=1),
        "replay: 1 thread, with hints": functools.partial(_replay, ranges, 1, 256),
        "replay: 2 threads, with hints": functools.partial(_replay, ranges, 2, 256),
        "replay: 32 threads": functools.partial(_replay, ranges, 32, 0),
    }

    def cold(work):
        evict(inputs.real_size_shot())
        return seconds(work)

    turns = [[cold(work) for work in entries.values()] for _ in range(2)]
    best = dict(zip(entries, map(min, zip(*turns, strict=True)), strict=True))
    disk = min(spent for name, spent in best.items() if name.startswith("replay"))
    rows = [[name, n / spent, f"{disk / spent:.0%}"] for name, spent in best.items()]
    table("cold", ["From a cold cache", "Rows/s", "Of the best replay"], rows)
    print(f"{len(ranges) / n:.1f} reads and {sum(size for _, size in ranges) / n / 1e6:.2f} MB a row")


def _parent():
    """The parent's own processor time for each added row, while two workers do the rest."""
    rows = []
    for few, many, per_shot in ((24, 120, 250), (1, 10, inputs.PER_SHOT)):
        spent = []
        for shots in (few, few, many):  # the first run pays for imports
            det, start = inputs.survey(shots, per_shot), time.process_time()
            hetdex_cnn.write_scores(det, WORK / "scores.fits", overwrite=True, jobs=2)
            spent.append(time.process_time() - start)
        rows.append([per_shot, 1e6 * (spent[2] - spent[1]) / ((many - few) * per_shot)])
    table("parent", ["Rows a shot", "The parent's µs for each added row"], rows)


def main():
    _launcher_task()
    _parent()
    _slow_storage()
    _cold_cache()
