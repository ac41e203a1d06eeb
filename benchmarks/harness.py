"""Timing, peak memory, and the tables that go into the manual."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[1]
#: Inputs are kept here between runs. They take 30 GB.
WORK = Path(os.environ.get("HETDEX_CNN_BENCH", REPOSITORY / "build/bench")).absolute()
(WORK / "tables").mkdir(parents=True, exist_ok=True)

# A child's peak memory starts from its parent's, so a small process stands between.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[2:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
open(sys.argv[1], "w").write(f"{time.perf_counter() - start} {usage.ru_maxrss / 1024}")
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    #: The peak resident memory of the largest process.
    megabytes: float
    output: str


def process(*words, **settings):
    with tempfile.NamedTemporaryFile("r") as report:
        line = [sys.executable, "-S", "-c", _MEASURE, report.name, *map(str, words)]
        output = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True, **settings).stdout
        return Cost(*map(float, report.read().split()), output)


def command(*words, **settings):
    # Run elsewhere, so that the checkout does not hide the package that PYTHONPATH names.
    return process(sys.executable, "-m", "hetdex_cnn", *words, cwd=WORK, **settings)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(entries, rounds=3):
    """Each entry's best time. They take turns, so that a slow minute of the machine falls on all."""
    times = [{name: seconds(work) for name, work in entries.items()} for _ in range(rounds)]
    return {name: min(turn[name] for turn in times) for name in entries}


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def evict(*paths):
    """Drop files from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cell(value):
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def table(name, header, rows):
    lines = [header, ["---"] * len(header), *([_cell(value) for value in row] for row in rows)]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    (WORK / "tables" / name).write_text(text)
    print(f"\n{name}\n{text}", flush=True)


def publish():
    """Put each measured table between its marks in the manual."""
    for page in (REPOSITORY / "docs").glob("*.md"):
        text = page.read_text()
        for path in (WORK / "tables").iterdir():
            marks = rf"(<!-- table {path.name} -->\n).*?(<!-- end -->)"
            text = re.sub(marks, rf"\1\n{path.read_text()}\n\2", text, flags=re.DOTALL)
        page.write_text(text)
