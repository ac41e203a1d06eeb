"""The column writer under kills, full disks and rivals. Each victim is a forked copy of this process."""

import errno
import fcntl
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tables
from helpers import detections, digest, same_scores, score_table, small_file, survey_data

import hetdex_cnn

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
N = 3000
IDS = 5_000_000_001 + np.arange(N)
OLD, NEW = score_table(IDS, 0, "a"), score_table(IDS, 1, "b")


def fork(work):
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            work()
            status = 0
        except hetdex_cnn.OutputError:
            status = 2
        finally:
            os._exit(status)
    return pid


def outcome(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def strike_at(step, work, strike):
    """``work``, with ``strike`` in place of its ``step``-th write, sync or truncation."""

    def struck():
        calls = itertools.count()
        for name in ("pwrite", "fsync", "ftruncate"):
            call = getattr(os, name)
            setattr(os, name, lambda *a, call=call: strike(call, *a) if next(calls) == step else call(*a))
        work()

    return struck


def die(call, *arguments):
    """A kill lets a write get as far as some page boundary."""
    if len(arguments) == 3:
        fd, data, offset = arguments
        part = (offset + len(data) // 2) // 4096 * 4096 - offset
        if part > 0:
            call(fd, data[:part], offset)
    os.kill(os.getpid(), signal.SIGKILL)


def disk_full(call, *arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Case:
    """A file before a change, the change, and what any state in between must look like."""

    def __init__(self, folder, change):
        self.source, self.path, self.change = small_file(folder / "source.h5", N), folder / "det.h5", change
        if change != "add":
            hetdex_cnn.annotate(self.source, scores=OLD)
        self.data = survey_data(self.source)
        self.reset()
        self.work()
        self.size = self.path.stat().st_size

    def reset(self):
        shutil.copyfile(self.source, self.path)

    def work(self):
        options = {"remove": True} if self.change == "remove" else {"scores": NEW, "overwrite": True}
        hetdex_cnn.annotate(self.path, **options)

    def recover(self):
        hetdex_cnn.annotate(self.path, recover=True)

    def check(self):
        self.recover()
        assert survey_data(self.path) == self.data
        rows = detections(self.path)
        if "cnn_score" in rows.dtype.names:
            model = hetdex_cnn.info(self.path)["provenance"]["cnn_score"]["model"]
            table, scored = {"a": OLD, "b": NEW}[model], ~np.isnan(rows["cnn_score"])
            same_scores(rows[scored], table[scored])
            assert set(rows["cnn_status"][~scored]) <= {8} and (scored.all() or self.change == "update")
        self.work()
        assert self.path.stat().st_size == self.size


@pytest.fixture(params=["add", "update", "remove"])
def case(request, tmp_path):
    return Case(tmp_path, request.param)


def test_a_kill_at_every_step_loses_nothing(case):
    for step in itertools.count():
        case.reset()
        status = outcome(fork(strike_at(step, case.work, die)))
        case.check()
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert step > 10


def test_a_kill_during_recovery_loses_nothing_and_readers_are_told_what_to_do(tmp_path):
    case, broken = Case(tmp_path, "add"), 0
    for step in itertools.count():
        case.reset()
        if outcome(fork(strike_at(step, case.work, die))) == 0:
            break
        if not tables.is_hdf5_file(case.path):
            broken += 1
            with pytest.raises(hetdex_cnn.InputError, match="annotate --recover"):
                hetdex_cnn.info(case.path)
            steps = itertools.count()
            while outcome(fork(strike_at(next(steps), case.recover, die))) != 0:
                pass
            assert digest(case.path) == digest(case.source)
    assert broken > 2


def test_200_kills_at_random_instants_lose_nothing(tmp_path):
    rng, inside = np.random.default_rng(0), 0
    for change in ("add", "update"):
        (tmp_path / change).mkdir()
        case = Case(tmp_path / change, change)
        case.reset()
        start = time.perf_counter()
        assert outcome(fork(case.work)) == 0
        span, ends, kills = time.perf_counter() - start, {digest(case.source)}, 0
        while kills < 100:
            case.reset()
            pid = fork(case.work)
            time.sleep(rng.uniform(0.3, 1) * span)
            os.kill(pid, signal.SIGKILL)
            if outcome(pid) == 0:
                span *= 0.9
            else:
                kills += 1
                changed = digest(case.path) not in ends
                inside += changed
                span *= 1 if changed else 1.02
                case.check()
    assert inside > 30


def test_a_full_disk_at_every_step_loses_nothing(case):
    for step in itertools.count():
        case.reset()
        status = outcome(fork(strike_at(step, case.work, disk_full)))
        assert status in (0, 2) and tables.is_hdf5_file(case.path)
        case.check()
        if status == 0:
            break
    assert step > 10


@pytest.mark.parametrize("room", [0, 30, 100_000, 700_000])
def test_a_real_size_limit_leaves_the_bytes_as_they_were(tmp_path, room):
    case = Case(tmp_path, "add")
    case.reset()

    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (case.source.stat().st_size + room,) * 2)
        case.work()

    assert outcome(fork(limited)) == 2
    assert digest(case.path) == digest(case.source)


@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_file_that_another_program_holds_is_refused(tmp_path, mode):
    path = small_file(tmp_path / "det.h5")
    script = f"import tables\nwith tables.open_file({str(path)!r}, {mode!r}): input('\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with pytest.raises(hetdex_cnn.FileInUseError, match="another program"):
            hetdex_cnn.annotate(path, scores=NEW)
        holder.communicate(b"\n")
    hetdex_cnn.annotate(path, scores=NEW)
    same_scores(detections(path), NEW)


def test_the_callers_own_handle_is_refused(tmp_path):
    path = small_file(tmp_path / "det.h5")
    with tables.open_file(path), pytest.raises(hetdex_cnn.FileInUseError, match="in this program"):
        hetdex_cnn.annotate(path, scores=NEW)


def test_a_second_run_on_one_file_is_refused_while_the_first_works(command, tmp_path):
    path, seen = small_file(tmp_path / "det.h5"), []

    def rival(done, total):
        seen.append(subprocess.run([*command, "annotate", path, "--remove"], capture_output=True, text=True))

    hetdex_cnn.annotate(path, scores=NEW, progress=rival)
    assert seen[0].returncode == 1 and "in use" in seen[0].stderr
    same_scores(detections(path), NEW)


def test_a_file_system_without_locks_gets_a_message_and_a_way_out(tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    path = small_file(tmp_path / "det.h5")
    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(hetdex_cnn.OutputError, match="without locks.*--no-lock"):
        hetdex_cnn.annotate(path, scores=NEW)
    assert hetdex_cnn.annotate(path, scores=NEW, lock=False).good == N
