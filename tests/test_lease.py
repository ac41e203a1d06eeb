"""One writer at a time: flock on this node, and the lease across nodes."""

import errno
import fcntl
import os
import subprocess
import sys
import time

import pytest
import tables
from faulty import NEW, OLD, N, another_node, write_file
from helpers import detections, digest, same_scores

import hetdex_cnn
from hetdex_cnn.core.processes import Process
from hetdex_cnn.hdf5 import column_writer, locks
from hetdex_cnn.hdf5.locks import Lease


@pytest.fixture
def path(tmp_path):
    write_file(tmp_path / "det.h5")
    return tmp_path / "det.h5"


def leave_claim(path, host=None, pid=None, seen=None, namespace=None):
    """The claim of a run that has stopped. What is not given is as for this process."""
    this = Process.this()
    owner = Process(host or this.host, pid or this.pid, seen or this.seen, namespace or this.namespace)
    claim = path.with_name(path.name + locks.SUFFIX) / owner.unique_name()
    claim.parent.mkdir()
    claim.touch()
    return claim


@pytest.mark.parametrize("ended", ["and reaped", "but not reaped", "and its number is reused"])
def test_the_lease_of_a_run_that_ended_here_is_cleared_at_once(path, ended):
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | (os.WNOWAIT if ended == "but not reaped" else 0))
        claim = leave_claim(path, seen=1000) if "reused" in ended else leave_claim(path, pid=child.pid)
        hetdex_cnn.annotate(path, scores=NEW)
    assert not claim.parent.exists()


@pytest.mark.parametrize("options", [{"scores": NEW}, {"recover": True}, {"scores": NEW, "lock": False}])
def test_a_live_process_here_keeps_its_lease_however_silent(path, options):
    os.utime(leave_claim(path), (0, 0))
    with pytest.raises(hetdex_cnn.FileInUseError, match=f"process {os.getpid()} .*still running"):
        hetdex_cnn.annotate(path, **options)


@pytest.mark.parametrize("elsewhere", [{"host": "node-7"}, {"namespace": 7}])
def test_another_hosts_lease_gives_way_only_to_recover(run, path, monkeypatch, elsewhere):
    monkeypatch.setattr(locks, "BEAT", 0.002)
    claim, before = leave_claim(path, pid=2**22 + 1, **elsewhere), digest(path)
    os.utime(claim, (0, 0))
    message = run("annotate", path, "--remove", status=1).err
    assert claim.name.split("+")[0] in message and f"hetdex-cnn annotate --recover {path}" in message
    assert claim.exists() and digest(path) == before
    assert "broke the lease" in run("annotate", "--recover", path).err
    assert hetdex_cnn.annotate(path, scores=NEW).good == N


def test_recover_waits_until_the_heartbeat_is_overdue(path, monkeypatch):
    monkeypatch.setattr(locks, "BEAT", 0.02)
    start = time.time()
    leave_claim(path, host="node-7")
    hetdex_cnn.annotate(path, recover=True)
    assert time.time() - start >= 20 * locks.BEAT


def test_recover_spares_a_beating_lease_even_if_the_clocks_differ(path, monkeypatch):
    monkeypatch.setattr(locks, "BEAT", 0.01)
    with Lease(path) as held:
        monkeypatch.setattr(locks, "BEAT", 1.0)  # the watcher's patience; the holder has begun to beat
        monkeypatch.setattr(time, "time", lambda clock=time.time: clock() + 3600)
        with another_node(), pytest.raises(hetdex_cnn.FileInUseError, match="still running"):
            hetdex_cnn.annotate(path, recover=True)
        held.require_held()


def test_a_link_to_the_file_shares_its_lease(path):
    link = path.with_name("link.h5")
    link.symlink_to(path)
    with Lease(path), another_node(), pytest.raises(hetdex_cnn.FileInUseError):
        hetdex_cnn.annotate(link, scores=NEW)


def test_scores_that_another_node_stored_meanwhile_are_not_overwritten(path):
    """The file keeps its size and, as on a file system with coarse times, its time."""
    hetdex_cnn.annotate(path, scores=OLD[:10])
    before = path.stat()
    with column_writer.ColumnWriter(path) as writer:
        with another_node():
            hetdex_cnn.annotate(path, scores=NEW, overwrite=True)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(hetdex_cnn.FileInUseError, match="changed or replaced"):
            writer.write({}, {}, ["cnn_score"])
    same_scores(detections(path), NEW)


def test_another_nodes_new_table_is_not_taken_for_a_crashed_writers(path):
    with column_writer.ColumnWriter(path) as writer:
        os.truncate(path, 5_000_000)
        with pytest.raises(hetdex_cnn.FileInUseError, match="changed or replaced"):
            writer.check()
    with pytest.raises(hetdex_cnn.OutputError, match="past HDF5's own end"):
        hetdex_cnn.annotate(path, scores=NEW)


def test_a_folder_that_takes_no_lease_gets_a_message_and_a_way_out(run, path):
    path.with_name(path.name + locks.SUFFIX).touch()  # root may write to any folder
    assert "--no-lock" in run("annotate", path, "--remove", status=1).err
    assert hetdex_cnn.annotate(path, scores=NEW, lock=False).good == N


@pytest.mark.parametrize("lock", [fcntl.LOCK_SH, fcntl.LOCK_EX])
def test_a_file_that_another_program_holds_is_refused(path, lock):
    with open(path, "rb") as file:
        fcntl.flock(file, lock)
        holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()])
    with holder:
        with pytest.raises(hetdex_cnn.FileInUseError, match="another program"):
            hetdex_cnn.annotate(path, scores=NEW)
        if lock == fcntl.LOCK_EX:
            with pytest.raises(hetdex_cnn.FileInUseError, match="locked: another program is writing"):
                hetdex_cnn.info(path)
    assert hetdex_cnn.annotate(path, scores=NEW).good == N


def test_the_callers_own_handle_is_refused(path):
    with tables.open_file(path), pytest.raises(hetdex_cnn.FileInUseError, match="in this program"):
        hetdex_cnn.annotate(path, scores=NEW)


def test_during_the_slow_work_others_may_read_but_not_write(path):
    script = "import sys, h5py\nfor mode in 'r', 'a': h5py.File(sys.argv[1], mode).close(); print(mode)"
    with column_writer.ColumnWriter(path):
        rival = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert rival.stdout == "r\n" and "unable to lock" in rival.stderr


def test_a_file_system_without_locks_gets_the_whole_way_out_at_once(run, path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    message = run("annotate", path, "--remove", status=1).err
    assert "--no-lock" in message and "HDF5_USE_FILE_LOCKING=FALSE" in message
    assert hetdex_cnn.annotate(path, scores=NEW, lock=False).good == N
