"""The writer's guards against rarer accidents: a spoiled journal, a swapped file, a cut in power."""

import fcntl
import os
import shutil
import threading

import numpy as np
import pytest
import tables
from faulty import CHANGES, IDS, NEW, OLD, Case, at_each_call, intercepted, write_file
from helpers import detections, digest, same_scores

import hetdex_cnn
from hetdex_cnn.hdf5 import column_writer, locks, rewrite
from hetdex_cnn.hdf5.column_writer import ColumnWriter, NewColumn

ONES = {"cnn_score": NewColumn(np.ones(len(IDS), "f4"), np.float32("nan"))}


@pytest.fixture
def path(tmp_path):
    write_file(tmp_path / "det.h5")
    return tmp_path / "det.h5"


def states_after_each_write(case):
    """The file's bytes as a kill after each write would leave them."""
    states = []

    def note(call, *arguments):
        written = call(*arguments)
        states.append(case.path.read_bytes())
        return written

    with intercepted(["pwrite"], note):
        case.work()
    return states


def test_a_spoiled_journal_is_never_applied(tmp_path):
    case = Case(tmp_path, "add")
    state = bytearray(next(state for state in states_after_each_write(case) if state[1:4] != b"HDF"))
    state[-150] ^= 1
    case.path.write_bytes(state)
    with pytest.raises(hetdex_cnn.InputError, match="journal is damaged"):
        case.recover()
    assert case.path.read_bytes() == state


def test_a_misread_end_of_file_never_cuts_off_a_committed_table(tmp_path):
    case = Case(tmp_path, "add")
    case.source.write_bytes(states_after_each_write(case)[-1])
    case.work = case.recover

    def misread(call, fd, buffers, offset):
        count = call(fd, buffers, offset)
        buffers[0][28:36] = (1000).to_bytes(8, "little")  # the end's address, in a superblock of version 2
        buffers[0][40:48] = (1000).to_bytes(8, "little")  # and in one of version 0
        return count

    for _ in at_each_call(case, ["preadv"], misread, lambda fd, buffers, offset: len(buffers[0]) == 128):
        case.recover()
        case.check(finished=True)


def test_misread_bytes_never_enter_the_journal_or_the_file(tmp_path):
    case = Case(tmp_path, "add")

    def is_patched_next(fd, buffers, offset):
        """Only a commit reads inside the superblock, just after the signature."""
        return offset == 8

    def misread(call, fd, buffers, offset):
        count = call(fd, buffers, offset)
        buffers[0][0] ^= 1
        return count

    for succeeded in at_each_call(case, ["preadv"], misread, is_patched_next):
        assert not succeeded and digest(case.path) == case.before


def test_a_row_that_a_kill_tore_is_hidden_from_readers_and_put_back(tmp_path, monkeypatch):
    """With pages this small, the first row's score and status lie on either side of a boundary."""
    case = Case(tmp_path, "update")
    stored = case.source.read_bytes()
    row = detections(case.source)[:1].tobytes()
    status_at = stored.index(row) + len(row) - 4
    monkeypatch.setattr(rewrite.mmap, "PAGESIZE", status_at)
    states = states_after_each_write(case)
    before = next(i for i, state in enumerate(states) if state[status_at] != stored[status_at]) - 1
    case.path.write_bytes(states[before + 1][:status_at] + states[before][status_at:])
    with pytest.raises(hetdex_cnn.InputError, match="annotate --recover"):
        hetdex_cnn.info(case.path)
    case.recover()
    same_scores(detections(case.path), OLD)


def test_each_step_of_a_commit_is_on_the_disk_before_the_next(path):
    """Else a cut in power could keep a later write, and lose the journal that undoes it."""
    events = []

    def note(call, fd, *arguments):
        events.append(bytes(arguments[0][:8]) if len(arguments) == 2 else call.__name__)
        return call(fd, *arguments)

    with intercepted(CHANGES, note):
        hetdex_cnn.annotate(path, scores=NEW)
    for signature in (b"\x89HDXCNN\n", b"\x89HDF\r\n\x1a\n"):
        at = events.index(signature)
        assert events[at - 1] == events[at + 1] == "fsync"


def test_readers_are_shut_out_while_the_file_changes(path):
    def try_to_read(call, *arguments):
        with open(path, "rb") as reader, pytest.raises(BlockingIOError):
            fcntl.flock(reader, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return call(*arguments)

    with intercepted(["pwrite"], try_to_read):
        hetdex_cnn.annotate(path, scores=NEW)


def test_finished_columns_wait_for_a_lease_that_is_held_briefly(path, monkeypatch):
    monkeypatch.setattr(locks, "BEAT", 0.05)
    monkeypatch.setattr(column_writer, "PATIENCE", 60)
    with ColumnWriter(path) as writer:
        threading.Timer(0.05, locks.Lease(path).__enter__().__exit__).start()
        writer.write(ONES, {})
    assert detections(path)["cnn_score"].all()


@pytest.mark.parametrize("how", ["replaced", "changed in place"])
def test_a_file_of_the_same_size_that_is_no_longer_the_one_that_was_read_is_refused(path, how):
    with ColumnWriter(path) as writer:
        if how == "replaced":
            os.replace(shutil.copy2(path, path.with_name("copy.h5")), path)
        else:
            os.utime(path, (0, 0))
        with pytest.raises(hetdex_cnn.FileInUseError, match="changed or replaced"):
            writer.write(ONES, {})


def test_a_file_that_was_made_read_only_stays_as_it_is(path):
    path.chmod(0o444)
    with pytest.raises(hetdex_cnn.OutputError, match="read-only"):
        hetdex_cnn.annotate(path, scores=NEW)


def test_a_column_of_our_name_but_another_type_is_made_anew_and_compression_stays(tmp_path):
    path = tmp_path / "det.h5"
    rows = np.zeros(len(IDS), [("detectid", "i8"), ("cnn_score", "i2"), ("cnn_status", "i4")])
    rows["detectid"] = IDS
    for filters in (tables.Filters(0), tables.Filters(4, "zlib", fletcher32=True)):
        with tables.open_file(path, "w", node_cache_slots=1024) as h5:
            h5.create_table("/", "Detections", obj=rows, filters=filters).cols.cnn_score.create_index()
        hetdex_cnn.annotate(path, scores=NEW, overwrite=True)
        same_scores(detections(path), NEW)
        with tables.open_file(path) as h5:
            assert h5.root.Detections.filters == filters and not h5.root.Detections.indexed


def test_an_index_on_an_updated_column_never_answers_with_old_values(path):
    hetdex_cnn.annotate(path, scores=OLD)
    with tables.open_file(path, "a", node_cache_slots=1024) as h5:
        h5.root.Detections.cols.cnn_score.create_csindex()
    hetdex_cnn.annotate(path, scores=NEW, overwrite=True)
    with tables.open_file(path) as h5:
        table = h5.root.Detections
        assert table.cols.cnn_score.index.dirty and not table.cols.detectid.index.dirty
        high = table.read_where("cnn_score > 0.99")["detectid"]
    assert high.tolist() == IDS[NEW["cnn_score"] > 0.99].tolist()
