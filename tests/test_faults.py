"""The column writer under kills, full disks, short reads, a lying disk and a second node."""

import errno
import itertools
import os
import resource
import signal
import socket
import time
from contextlib import ExitStack

import faulty
import numpy as np
import pytest
import tables
from faulty import CHANGES, THIRD, Case, another_node, at_each_call, intercepted
from helpers import digest

import hetdex_cnn
from hetdex_cnn.hdf5 import locks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # no test cuts the power, and there are thousands
    with ExitStack() as stack:
        for patch in faulty.small_blocks():
            stack.enter_context(patch)
        yield


@pytest.fixture(params=["add", "update", "remove"])
def case(request, tmp_path):
    return Case(tmp_path, request.param)


#: Removing a column goes the same way as adding one, so the slower tests leave it out.
both_ways = pytest.mark.parametrize("case", ["add", "update"], indirect=True)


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


def is_killed_at(step, work):
    """Run ``work`` in a copy of this process, which is killed in its ``step``-th write or truncation."""
    calls = itertools.count()

    def die(call, *arguments):
        if next(calls) != step:
            return call(*arguments)
        if len(arguments) == 3:  # a kill lets a write get as far as some page boundary
            fd, data, offset = arguments
            call(fd, data[: max(0, (offset + len(data) // 2) // 4096 * 4096 - offset)], offset)
        return os.kill(os.getpid(), signal.SIGKILL)

    def struck():
        with intercepted(["pwrite", "ftruncate"], die):
            work()

    status = outcome(fork(struck))
    assert status in (0, -signal.SIGKILL)
    return status != 0


def test_a_kill_at_every_step_loses_nothing(case):
    for step in itertools.count():
        case.reset()
        if not is_killed_at(step, case.work):
            break
        case.recover()
        case.check()
        if step % 4 == 0:
            case.work()
            case.check(finished=True)
            assert case.path.stat().st_size == case.size
    assert step > 20


def test_a_kill_during_recovery_loses_nothing_and_readers_are_told_what_to_do(tmp_path):
    case, broken = Case(tmp_path, "add"), 0
    for step in itertools.count(15):
        case.reset()
        if not is_killed_at(step, case.work):
            break
        if not tables.is_hdf5_file(case.path):
            broken += 1
            with pytest.raises(hetdex_cnn.InputError, match="annotate --recover"):
                hetdex_cnn.info(case.path)
            steps = itertools.count()
            while is_killed_at(next(steps), case.recover):
                pass
            assert digest(case.path) == case.before
    assert broken > 2


@both_ways
@pytest.mark.slow
def test_50_kills_at_random_instants_lose_nothing(case):
    """The clock starts at the first write, so that the kills come while the file is being changed."""
    rng = np.random.default_rng(0)

    def killed_after(seconds):
        def start_clock(call, *arguments):
            if not signal.getitimer(signal.ITIMER_REAL)[0]:
                signal.setitimer(signal.ITIMER_REAL, seconds)
            return call(*arguments)

        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process as SIGKILL does
        with intercepted(["pwrite"], start_clock):
            case.work()

    start = time.perf_counter()
    case.work()
    span, kills = time.perf_counter() - start, 0
    while kills < 50:
        case.reset()
        seconds = rng.uniform(0.001, 1) * span
        status = outcome(fork(lambda seconds=seconds: killed_after(seconds)))
        if status == 0:
            span *= 0.9
        else:
            assert status == -signal.SIGALRM
            kills += 1
            case.recover()
        case.check(finished=status == 0)


@both_ways
def test_a_full_disk_at_every_step_is_reported_and_loses_nothing(case):
    def disk_full(call, *arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for succeeded in at_each_call(case, CHANGES, disk_full, stride=1 if case.change == "add" else 3):
        assert not succeeded and tables.is_hdf5_file(case.path)
        case.check()


@both_ways
@pytest.mark.parametrize("room", [0, 30, 40_000, 100_000])
def test_a_real_size_limit_leaves_the_bytes_as_they_were(case, room):
    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (case.source.stat().st_size + room,) * 2)
        case.work()

    assert outcome(fork(limited)) == 2
    assert digest(case.path) == case.before


def cut_every_read_short(case, length):
    """Returns how many reads were cut. The read that continues a short one is let through."""
    resumes_at, cuts = [None], itertools.count()

    def short(call, fd, buffers, offset):
        view = memoryview(buffers[0]).cast("B")
        if offset == resumes_at[0] or len(view) < 2:
            resumes_at[0] = None
            return call(fd, buffers, offset)
        next(cuts)
        count = call(fd, [view[: length(len(view))]], offset)
        resumes_at[0] = offset + count
        return count

    case.reset()
    with intercepted(["preadv"], short):
        case.work()
    case.check(finished=True)
    return next(cuts)


def intrude_at_every_write(case):
    """Returns how many runs of a second node were turned away."""
    refusals = itertools.count()
    host = socket.gethostname()

    def intrude(call, *arguments):
        for options in ({"scores": THIRD, "overwrite": True}, {"remove": True}):
            with another_node(), pytest.raises(hetdex_cnn.FileInUseError) as refusal:
                hetdex_cnn.annotate(case.path, **options)
            assert f"on {host}," in str(refusal.value) and "annotate --recover" in str(refusal.value)
            next(refusals)
        return call(*arguments)

    case.reset()
    with intercepted(CHANGES, intrude):
        case.work()
    case.check(finished=True)
    return next(refusals)


def test_1000_short_reads_and_second_nodes_lose_nothing(tmp_path_factory):
    short_reads = second_nodes = 0
    for change in ("add", "update", "remove"):
        case = Case(tmp_path_factory.mktemp(change), change)
        for length in (lambda size: 1, lambda size: size // 2, lambda size: size - 1):
            short_reads += cut_every_read_short(case, length)
        second_nodes += intrude_at_every_write(case)
    assert short_reads >= 1000 and second_nodes >= 300


@both_ways
def test_short_writes_are_continued(case):
    with intercepted(["pwrite"], lambda call, fd, data, offset: call(fd, data[:1000], offset)):
        case.work()
    case.check(finished=True)


@both_ways
def test_a_read_that_gives_nothing_loses_nothing(case):
    def is_inside(fd, buffers, offset):
        return offset < os.fstat(fd).st_size

    for succeeded in at_each_call(case, ["preadv"], lambda *arguments: 0, is_inside, stride=7):
        case.check(finished=succeeded)


@both_ways
def test_rows_that_are_read_wrongly_are_never_stored(case):
    def is_chunk(fd, buffers, offset):
        return memoryview(buffers[0]).nbytes in [faulty.CHUNK_ROWS * size for size in (245, 253)]

    def garble(call, fd, buffers, offset):
        count = call(fd, buffers, offset)
        memoryview(buffers[0]).cast("B")[100] ^= 1
        return count

    for succeeded in at_each_call(case, ["preadv"], garble, is_chunk):
        assert not succeeded
        case.check()


@both_ways
@pytest.mark.parametrize("fault", ["lost", "garbled"])
def test_a_write_that_the_disk_only_pretends_to_make_loses_nothing(case, fault):
    def pretend(call, fd, data, offset):
        if fault == "garbled":
            call(fd, bytes(data[:100]) + bytes(byte ^ 1 for byte in data[100:101]) + data[101:], offset)
        return len(data)

    def matters(fd, data, offset):
        return fault == "lost" or len(data) > 5000

    outcomes = []
    for succeeded in at_each_call(case, ["pwrite"], pretend, matters):
        case.check(finished=succeeded)
        outcomes.append(succeeded)
    assert outcomes.count(False) >= 8


@both_ways
def test_a_run_that_wakes_without_its_lease_changes_nothing(case, monkeypatch):
    """It is suspended after a write. Another node breaks its lease, and stores a third model's scores."""
    monkeypatch.setattr(locks, "BEAT", 0.0005)
    monkeypatch.setattr(locks.Lease, "_keep_beating", lambda self: None)
    left = []

    def be_suspended(call, *arguments):
        written = call(*arguments)
        with another_node():
            case.recover()
            hetdex_cnn.annotate(case.path, scores=THIRD, overwrite=True)
        left.append(digest(case.path))
        return written

    for succeeded in at_each_call(case, ["pwrite"], be_suspended, stride=1 if case.change == "add" else 3):
        assert not succeeded and digest(case.path) == left[-1]
        case.check()
