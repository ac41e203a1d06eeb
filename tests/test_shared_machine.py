"""On a login node, in a user's own folder and among colleagues, a run gives the scores of a plain one."""

import errno
import itertools
import os
import shutil
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tables
from astropy.table import Table
from helpers import detections, same_scores, score_table, small_file

import hetdex_cnn
from hetdex_cnn.core.threads import startable_threads


def refusing(monkeypatch, owner, name, error, refused):
    """Make the calls whose numbers are ``refused`` fail. Returns the list of all the calls' numbers."""
    real, counter, calls = getattr(owner, name), itertools.count(), []

    def call(*arguments, **options):
        calls.append(number := next(counter))
        if refused(number):
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, call)
    return calls


def refusing_threads(monkeypatch, refused):
    startable_threads(1)  # lets the readers of earlier runs go
    return refusing(monkeypatch, threading.Thread, "start", RuntimeError("can't start new thread"), refused)


@pytest.mark.parametrize("for_good", [False, True])
def test_a_refusal_at_each_start_of_a_thread_changes_no_score(det, plain_scores, monkeypatch, for_good):
    def slow(*arguments, real=os.preadv):
        time.sleep(0.0004)
        return real(*arguments)

    rows = np.r_[:3, -3:0]
    ids = plain_scores["detectid"][rows]
    monkeypatch.setattr(os, "preadv", slow)
    for turn in itertools.count():
        with monkeypatch.context() as patch:
            starts = refusing_threads(patch, lambda n, turn=turn: n == turn or (for_good and n > turn))
            same_scores(hetdex_cnn.score(det, detectid=ids, jobs=1), plain_scores[rows])
        if len(starts) <= turn:
            break
    assert turn > 10


def test_a_read_whose_thread_was_refused_never_outlives_its_call(monkeypatch):
    """A pool keeps work that it has refused, and a thread that falls idle would begin it."""
    from hetdex_cnn.core.threads import overlapped

    def read(number):
        time.sleep(0.05 if number == 2 else 0.01)
        done.append(number)

    done = []
    refusing_threads(monkeypatch, lambda n: n > 0)
    overlapped(read, list(range(3)))
    assert sorted(done) == [0, 1, 2]


def test_every_command_that_uses_threads_does_without(
    det, plain_scores, stored, truth, tmp_path, monkeypatch
):
    def results(folder):
        hetdex_cnn.simulate(tmp_path / folder, cutouts=60, jobs=2)
        spectra = np.random.default_rng(0).normal(size=(120, 50))
        metrics = hetdex_cnn.evaluate(stored / "cutouts.h5", truth[:300], jobs=2)
        assert np.isfinite(hetdex_cnn.dee_mean(spectra, np.arange(120) % 2, np.full(120, 6), jobs=2)).all()
        images = hetdex_cnn.get_cutouts(tmp_path / folder / "cutouts.h5").images
        return images.tobytes(), metrics["comparison"]

    usual = results("usual")
    starts = refusing_threads(monkeypatch, lambda n: True)
    assert results("refused") == usual and starts
    hetdex_cnn.annotate(det, jobs=2)
    same_scores(detections(det), plain_scores)


@pytest.mark.parametrize("refused", [lambda n: n == 0, lambda n: n == 1, lambda n: n > 0, lambda n: True])
def test_a_refusal_at_each_start_of_a_process_changes_no_score(original, plain_scores, monkeypatch, refused):
    starts = refusing(monkeypatch, subprocess, "Popen", BlockingIOError(errno.EAGAIN, "no more"), refused)
    same_scores(hetdex_cnn.score(original, jobs=2), plain_scores)
    assert any(map(refused, starts))


@pytest.mark.parametrize("start", ["script", "notebook"])
def test_workers_import_nothing_from_the_current_folder(original, tmp_path, start):
    (tmp_path / "work").mkdir()
    for name in ("copy", "signal", "numpy", "runpy"):
        (tmp_path / "work" / f"{name}.py").write_text("open('ran', 'w').close()")
    # A notebook has the current folder on its path, but has made its imports before it goes there.
    code = f"""
import os, hetdex_cnn
hetdex_cnn.score({str(original)!r}, jobs=1)
os.chdir("work")
assert not (hetdex_cnn.score({str(original)!r}, jobs=2)["cnn_status"] & 15).any()
"""
    (tmp_path / "script.py").write_text(code)
    line = [sys.executable, *(["script.py"] if start == "script" else ["-c", code])]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and not (tmp_path / "work/ran").exists()


TEAM = 61000
#: A member of the team whose own group is another. Only root's right to read is kept, to import the package.
AS_MEMBER = f"""
import ctypes, os, sys
uid, dies = int(sys.argv[1]), sys.argv[2] == "dies"
libc = ctypes.CDLL(None)
libc.prctl(8, 1, 0, 0, 0)
os.setgroups([{TEAM}]), os.setgid(uid), os.setuid(uid), os.umask(0o022)
libc.capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(4, 4))
if dies:
    os.fsync = lambda fd: os._exit(9)
from hetdex_cnn.cli.main import main
main(sys.argv[3:])
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
@pytest.mark.parametrize("mode", [0o775, 0o770, 0o2775, 0o3775, 0o1777], ids=oct)
def test_what_a_colleagues_killed_run_left_locks_nobody_out(tmp_path, mode):
    path = small_file(tmp_path / "det.h5", 50)
    scores = score_table(detections(path)["detectid"])
    scores.write(tmp_path / "scores.fits")
    np.savez(tmp_path / "images.npz", images=np.random.default_rng(0).normal(size=(3, 9, 100)))
    for entry in (*tmp_path.iterdir(), tmp_path):
        os.chown(entry, 0, TEAM)
        entry.chmod(mode if entry.is_dir() else 0o664)
    # os.access leaves the kept right out, so the folders above must be open.
    closed = [folder for folder in tmp_path.parents if not folder.stat().st_mode & stat.S_IXOTH]
    for folder in closed:
        folder.chmod(folder.stat().st_mode | stat.S_IXOTH)
    for words in ("annotate det.h5 --scores scores.fits", "score images.npz --model synthetic -o new.fits"):
        for member, status in ((("61001", "dies"), 9), (("61002", "lives"), 0)):
            line = [sys.executable, "-B", "-c", AS_MEMBER, *member, *words.split()]
            done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == status and "warning: new" not in done.stderr, done.stderr
    same_scores(detections(path), scores)
    assert not list(tmp_path.glob("det.h5.hetdex-cnn-lease/*"))


def stop_at_the_end(done, total):
    if done == total:
        raise KeyboardInterrupt


def doubled(shot, path):
    """A copy of a shot, of the same size and date, whose pixels and spectra differ."""
    shutil.copyfile(shot, path)
    with tables.open_file(path, "a") as h5:
        h5.root.Data.Fibers.modify_column(column=2 * h5.root.Data.Fibers.col("calfib"), colname="calfib")
        h5.root.Data.Fibers.modify_column(column=1 + h5.root.Data.Fibers.col("trace"), colname="trace")
    shutil.copystat(shot, path)
    assert path.stat().st_size == shot.stat().st_size
    return path


@pytest.mark.parametrize("kind", ["ids", "positions"])
@pytest.mark.parametrize("change", ["renamed", "replaced", "replaced while read"])
def test_kept_work_follows_the_file_and_not_its_name(det, shots, tmp_path, monkeypatch, kind, change):
    rows = detections(det)[:4]
    source = det if kind == "ids" else {name: rows[name] for name in ("ra", "dec", "wave", "shotid")}
    how = {"jobs": 1, "model": "synthetic"} | ({"detectid": rows["detectid"]} if kind == "ids" else {})
    folder, output = tmp_path / "shots", tmp_path / "scores.fits"
    folder.mkdir()
    old = Path(shutil.copy2(shots[0], folder))
    new = None if change == "renamed" else doubled(old, tmp_path / "new.h5")

    def preadv(fd, buffers, offset, real=os.preadv):
        if len(buffers[0]) > 32 << 10 and new.exists() and os.path.samestat(os.fstat(fd), old.stat()):
            new.replace(old)
        return real(fd, buffers, offset)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if change == "replaced while read":
            patch.setattr(os, "preadv", preadv)
        hetdex_cnn.write_scores(source, output, shots=folder, progress=stop_at_the_end, **how)
    if change == "renamed":
        old.chmod(0o444)
        folder = folder.rename(tmp_path / "elsewhere")
    elif change == "replaced":
        new.replace(old)
    summary = hetdex_cnn.write_scores(source, output, shots=folder, **how)
    assert summary.reused == (0 if change == "replaced" else 4)
    same_scores(Table.read(output), hetdex_cnn.score(source, shots=folder, **how))
    shutil.rmtree(folder)


def test_stored_cutouts_that_change_during_a_run_are_refused(original, tmp_path):
    path, ids = tmp_path / "cutouts.h5", detections(original)["detectid"]
    hetdex_cnn.write_cutouts(original, path, detectid=ids[:5])

    def replace(done, total):
        if not done:
            hetdex_cnn.write_cutouts(original, path, detectid=ids[5:10], overwrite=True)

    with pytest.raises(hetdex_cnn.InputError, match="changed or replaced"):
        hetdex_cnn.score(path, progress=replace)
