"""Runs that are interrupted, or shared among workers, give the scores of a plain run."""

import errno
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import tables
from astropy.table import Table
from helpers import detections, digest, same_scores

import hetdex_cnn
from hetdex_cnn.core.threads import allowed_cores
from hetdex_cnn.core.workers import Workers

STOP_AFTER_ONE_SHOT = """
import contextlib, os, sys
from hetdex_cnn.cli import console
from hetdex_cnn.cli import main
def stop(done, total):
    if done:
        os.kill(os.getpid(), int(sys.argv[1]))
console.progress_bar = lambda unit: contextlib.nullcontext(stop)
main.main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def ids(survey):
    return Table.read(survey / "truth.fits")["detectid"]


@pytest.fixture(scope="module")
def whole(survey, ids):
    return hetdex_cnn.score(ids, root=survey, jobs=1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stopped_run_resumes(det, plain_scores, number):
    before = digest(det)
    line = [sys.executable, "-c", STOP_AFTER_ONE_SHOT, str(int(number)), "annotate", det, "-j", "1"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (
        done.returncode == (-9 if number == signal.SIGKILL else 128 + number)
        and "Traceback" not in done.stderr
    )
    assert digest(det) == before
    hetdex_cnn.annotate(det, where="sn > 1e6")
    shotid = detections(det)["shotid"]
    assert hetdex_cnn.annotate(det).reused == np.count_nonzero(shotid == shotid[0])
    same_scores(detections(det), plain_scores)
    assert list(det.parent.iterdir()) == [det]


@pytest.mark.parametrize("change", ["nothing", "model", "shot", "fibres", "option"])
def test_kept_work_serves_only_the_same_inputs(det, shots, tmp_path, change):
    def stop(done, total):
        if done:
            raise KeyboardInterrupt

    how = {"detectid": detections(det)["detectid"][[0, 1, -1]]}
    with pytest.raises(KeyboardInterrupt):
        hetdex_cnn.write_scores(det, tmp_path / "scores.fits", progress=stop, **how)
    if change == "shot":
        content = shots[0].read_bytes()
        shots[0].unlink()
        shots[0].write_bytes(content)
    if change == "fibres":
        with tables.open_file(det, "a") as h5:
            h5.root.Fibers.cols.weight[0] *= 2
    how |= {"model": {"model": "synthetic-fibers"}, "option": {"add": "uncertainty"}}.get(change, {})
    assert hetdex_cnn.write_scores(det, tmp_path / "scores.fits", **how).reused == 2 * (change == "nothing")


def test_a_shot_that_vanishes_mid_run_costs_only_its_rows(det, shots, plain_scores):
    found = hetdex_cnn.score(
        det, jobs=1, progress=lambda done, total: done and shots[1].unlink(missing_ok=True)
    )
    lost = detections(det)["shotid"] == detections(det)["shotid"][-1]
    assert np.array_equal(found["cnn_status"] == 1, lost)
    same_scores(found[~lost], plain_scores[~lost])


def test_a_local_worker_that_dies_costs_nothing(survey, ids, whole):
    killed = []

    def kill(done, total):
        if done and not killed:
            killed.extend(
                p for p in psutil.Process().children() if "hetdex_cnn.core.workers" in " ".join(p.cmdline())
            )
            killed[0].kill()

    same_scores(hetdex_cnn.score(ids, root=survey, jobs=2, progress=kill), whole)
    assert len(killed) == 2 and not any(p.is_running() and p.status() != "zombie" for p in killed)


def test_the_parent_finds_the_fibres_for_workers_that_cannot(det, plain_scores, monkeypatch):
    def hide_the_file(workers, question):
        if det.exists():
            det.rename(det.with_name("elsewhere.h5"))
        return False

    monkeypatch.setattr(Workers, "all_agree", hide_the_file)
    same_scores(hetdex_cnn.score(det, jobs=2), plain_scores)


def test_where_no_process_may_start_the_work_is_done_here(original, plain_scores, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise PermissionError(errno.EACCES, "no semaphores")

    monkeypatch.setattr("subprocess.Popen", refuse)
    same_scores(hetdex_cnn.score(original, jobs=2), plain_scores)
    assert caplog.text.count("worker processes cannot start") == 1


@pytest.mark.parametrize(
    ("where", "error"),
    [
        ("hetdex_cnn.cutouts.tasks.cut", KeyError("a mistake of ours")),
        ("hetdex_cnn.survey.shots.ShotFile._open_tables", OSError(errno.EMFILE, "Too many open files")),
    ],
)
def test_a_failure_of_ours_is_not_blamed_on_the_shot(original, monkeypatch, where, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(where, fail)
    with pytest.raises(type(error)):
        hetdex_cnn.score(original, jobs=1)


def test_a_stale_index_is_named_and_costs_no_row(det, plain_scores, caplog):
    hetdex_cnn.score(det, detectid=plain_scores["detectid"][:1])
    assert "index" not in caplog.text
    with tables.open_file(det, "a") as h5:
        h5.root.Fibers.autoindex = False
        h5.root.Fibers.modify_rows(0, rows=h5.root.Fibers.read()[::-1].copy())
    same_scores(hetdex_cnn.score(det), plain_scores)
    assert "the index of /Fibers is stale" in caplog.text


def test_reads_that_wait_overlap_within_and_across_shots(survey, ids, whole, monkeypatch):
    """Each read also comes back short, as on Lustre."""
    preadv, lock, under_way, most = os.preadv, threading.Lock(), [], {"reads": 0, "files": 0}

    def slow_and_short(fd, buffers, offset):
        with lock:
            under_way.append(fd)
            most.update(
                reads=max(most["reads"], len(under_way)), files=max(most["files"], len(set(under_way)))
            )
        time.sleep(0.002)
        with lock:
            under_way.remove(fd)
        return preadv(fd, [memoryview(buffers[0]).cast("B")[:30_000]], offset)

    monkeypatch.setattr(os, "preadv", slow_and_short)
    same_scores(hetdex_cnn.score(ids[::40], root=survey, jobs=1), whole[::40])
    assert most["reads"] >= 8 and most["files"] >= 2


def test_a_launcher_task_imports_only_what_it_uses(original, tmp_path):
    script = """
import sys
from hetdex_cnn.cli.main import main
try:
    main(sys.argv[1:])
finally:
    print(*{"torch", "astropy", "pandas", "tables", "scipy", "matplotlib", "loky"} & set(sys.modules))
"""
    words = ["score", original, "-s", "20200101v002", "-j", "1", "-o", tmp_path / "part.fits"]
    assert subprocess.check_output([sys.executable, "-c", script, *words], text=True).split() == []


def test_dask_with_a_worker_killed_midway(survey, ids, whole, tmp_path):
    """The workers cannot import torch."""
    from distributed import Client

    (tmp_path / "torch.py").write_text("raise ImportError('a worker has no torch')")
    settings = {
        "env": {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        "cwd": tmp_path,
        "stderr": subprocess.DEVNULL,
    }
    shared, dask = (
        ["--scheduler-file", tmp_path / "scheduler.json", "--host", "127.0.0.1"],
        Path(sys.executable).with_name("dask"),
    )
    shared += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    lines = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * 2]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen([dask, *line, *shared], **settings)) for line in lines
        ]
        for process in processes:
            stack.callback(process.kill)
        deadline = time.monotonic() + 60
        while not (tmp_path / "scheduler.json").exists():
            assert time.monotonic() < deadline
            time.sleep(0.1)
        client = stack.enter_context(Client(scheduler_file=str(tmp_path / "scheduler.json")))
        client.wait_for_workers(2, timeout=60)
        how = {"root": survey, "scheduler": client.scheduler.address}
        found = hetdex_cnn.score(ids, progress=lambda done, total: done and processes[1].kill(), **how)
        assert processes[1].wait(5) == -signal.SIGKILL
        assert all(client.run(lambda: "hetdex_cnn.model.inference" in sys.modules).values())
    same_scores(found, whole)


def test_a_wrong_scheduler_address_is_named(run, det):
    assert re.search(
        "No Dask scheduler answers at nonsense://",
        run("annotate", det, "--scheduler", "nonsense://", status=1).err,
    )


def test_cores_follow_the_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert (allowed_cores(), allowed_cores(5)) == (1, 5)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK")
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from hetdex_cnn.core.threads import allowed_cores
print(allowed_cores())
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"1\n"
