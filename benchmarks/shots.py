"""Scores and cutouts from shot files of real size, beside hetdex_api's get_2Dimage."""

import functools
import shutil
from pathlib import Path

import numpy as np
import tables

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import command, evict, race, seconds, table
from benchmarks.peers import get_2dimage_seconds


def copy_of(det):
    return Path(shutil.copyfile(det, det.with_name("copy.h5")))


def _annotate(det, *options):
    return command("annotate", copy_of(det), "-q", *options)


def _reads(work):
    """Megabytes asked for, calls, and megabytes that came from the disk, in this process."""

    def counters():
        fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return np.array([int(fields[name]) for name in ("rchar", "syscr", "read_bytes")]) / [1e6, 1, 1e6]

    before = counters()
    work()
    return counters() - before


def _per_added_row(one, ten, *options):
    times = [[_annotate(det, *options).seconds for det in (one, ten)] for _ in range(3)]
    return float(np.diff(np.min(times, axis=0))[0]) / (9 * inputs.PER_SHOT)


def _library(det, cold):
    """Seconds and reads for each row of `annotate` on one core. A cold run finds each shot uncached."""
    path, spent, n = copy_of(det), [0.0], hetdex_cnn.info(det)["rows"]
    per_shot = n // len(list((det.parents[1] / "reduction/data").iterdir()))

    def between(done, total):
        if cold and done % per_shot == 0:
            spent[0] += seconds(lambda: evict(inputs.real_size_shot()))

    if not cold:
        hetdex_cnn.score(det)
    work = functools.partial(hetdex_cnn.annotate, path, jobs=1, progress=between)
    reads = _reads(lambda: spent.append(seconds(work)))
    return (spent[1] - spent[0]) / n, *(reads / n).round(3).tolist()


def _drop_in(det):
    with tables.open_file(det) as detects, tables.open_file(inputs.real_size_shot()) as fibers:
        ids = detects.root.Detections.cols.detectid[::10]

        def loop():
            for detectid in ids:
                hetdex_cnn.get_2Dimage(detectid, detects, fibers, 100, 9)

        return race({"": loop})[""] / len(ids)


def main():
    one, ten, candidates = inputs.survey(1), inputs.survey(10), inputs.survey(20, 250)
    scattered = inputs.survey(100, 1)
    hetdex_cnn.score(ten)
    warm = get_2dimage_seconds(one)
    paper, fibres = (_per_added_row(one, ten, "--model", name) for name in ("synthetic", "synthetic-fibers"))
    cases = {
        "command, for each added row, 2 cores": (warm, paper),
        "the same, with the fibre network": (warm, fibres),
        "`get_2Dimage` drop-in, one id at a time": (warm, _drop_in(one)),
        "library, 1 core, whole shots": (warm, *_library(ten, False)),
        "library, 1 core, 250 rows a shot": (warm, *_library(candidates, False)),
        "library, 1 core, 1 row a shot": (
            get_2dimage_seconds(scattered, "reopen"),
            *_library(scattered, False),
        ),
    }
    cold = get_2dimage_seconds(one, "cold")
    cases |= {
        "cold cache, whole shots": (cold, *_library(ten, True)),
        "cold cache, 250 rows a shot": (cold, *_library(candidates, True)),
        "cold cache, 1 row a shot": (
            get_2dimage_seconds(scattered, "reopen", "cold"),
            *_library(scattered, True),
        ),
    }
    header = ["Case", "Rows/s", "hetdex_api, rows/s", "Ratio", "MB a row", "Reads a row", "MB from disk"]
    rows = [
        [name, 1 / ours, 1 / peer, peer / ours, *(rest or [None] * 3)]
        for name, (peer, ours, *rest) in cases.items()
    ]
    table("shots", header, rows)

    cut = race({jobs: functools.partial(hetdex_cnn.get_cutouts, ten, jobs=jobs) for jobs in (1, 2)}, 4)
    start, rows = ["-s", inputs.FIRST_SHOT, "-o", one.with_name("part.fits"), "--overwrite", "-q"], []
    for shots in (1, 10, 100):
        det = inputs.survey(shots)
        whole, task = _annotate(det), command("score", det, *start)
        rows.append([shots, shots * inputs.PER_SHOT, whole.seconds, whole.megabytes, task.seconds])
    table("growth", ["Shots", "Rows", "`annotate`, s", "Peak MB", "One launcher task, s"], rows)
    rows = [[jobs, 10 * inputs.PER_SHOT / spent, cut[1] / spent] for jobs, spent in cut.items()]
    table("workers", ["Workers", "Cutouts/s", "Ratio"], rows)
