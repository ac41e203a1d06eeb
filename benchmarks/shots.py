"""Scores and cutouts from shot files of real size, beside hetdex_api's get_2Dimage."""

import shutil
from pathlib import Path

import numpy as np
import tables

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import command, race, seconds, table
from benchmarks.peers import get_2dimage_seconds


def copy_of(det):
    return Path(shutil.copyfile(det, det.with_name("copy.h5")))


def _annotate(det, *options):
    return command("annotate", copy_of(det), "-q", *options)


def _reads(work):
    """The megabytes and the calls that some work reads, in this process."""

    def counters():
        fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return np.array([int(fields[name]) for name in ("rchar", "syscr")]) / [1e6, 1]

    before = counters()
    work()
    return counters() - before


def _per_added_row(one, ten, *options):
    times = [[_annotate(det, *options).seconds for det in (one, ten)] for _ in range(2)]
    return float(np.diff(np.min(times, axis=0))[0]) / (9 * inputs.PER_SHOT)


def _library(det):
    """Seconds, megabytes and reads for each row of `annotate` on one core."""
    path, spent = copy_of(det), []
    n = len(hetdex_cnn.score(det))
    reads = _reads(lambda: spent.append(seconds(lambda: hetdex_cnn.annotate(path, jobs=1))))
    return spent[0] / n, *(reads / n).round(3).tolist()


def _drop_in(det):
    with tables.open_file(det) as detects, tables.open_file(inputs.real_size_shot()) as fibers:
        ids = detects.root.Detections.cols.detectid[::10]

        def loop():
            for detectid in ids:
                hetdex_cnn.get_2Dimage(detectid, detects, fibers, 100, 9)

        return race({"": loop})[""] / len(ids)


def main():
    one, ten = inputs.survey(1), inputs.survey(10)
    candidates, scattered = inputs.survey(24, 250), inputs.survey(200, 1)
    hetdex_cnn.score(ten)
    peer = get_2dimage_seconds(one)
    paper, fibres = (_per_added_row(one, ten, "--model", name) for name in ("synthetic", "synthetic-fibers"))
    cases = {
        "command, whole shots, for each added row, 2 cores": (peer, paper),
        "the same, with the fibre network": (peer, fibres),
        "library, 1 core, whole shots": (peer, *_library(ten)),
        "library, 1 core, 250 rows a shot": (peer, *_library(candidates)),
        "library, 1 core, 1 row a shot": (get_2dimage_seconds(scattered, "reopen"), *_library(scattered)),
        "`get_2Dimage` drop-in, one id at a time": (peer, _drop_in(one)),
    }
    rows = [
        [name, 1 / ours, 1 / theirs, theirs / ours, *(reads or [None, None])]
        for name, (theirs, ours, *reads) in cases.items()
    ]
    table("shots", ["Case", "Rows/s", "hetdex_api, rows/s", "Ratio", "MB a row", "Reads a row"], rows)

    rows = []
    for shots, per_shot in ((24, 250), (120, 250), (480, 250), (10, inputs.PER_SHOT)):
        cost = _annotate(inputs.survey(shots, per_shot))
        rows.append([shots, shots * per_shot, cost.seconds, cost.megabytes])
    table("growth", ["Shots", "Rows", "`annotate`, s", "Peak MB"], rows)
