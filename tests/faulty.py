"""A small detection file that crosses the writer's blocks, and ways to make the system fail under it."""

import fcntl
import itertools
import os
import resource
import shutil
import socket
from contextlib import contextmanager
from unittest import mock

import numpy as np
import tables
from helpers import digest, same_scores, score_table

import hetdex_cnn
from hetdex_cnn.hdf5 import locks, raw, rewrite

N, CHUNK_ROWS = 310, 40
IDS = 5_000_000_001 + np.arange(N)
TABLES = {model: score_table(IDS, seed, model) for seed, model in enumerate("abc")}
OLD, NEW, THIRD = TABLES.values()
CHANGES = ("pwrite", "fsync", "ftruncate")


def small_blocks():
    """Three chunks a block, so that the file has two whole blocks and a broken one."""
    size = 3 * CHUNK_ROWS * 260
    return mock.patch.object(raw, "BLOCK_BYTES", size), mock.patch.object(rewrite, "BLOCK_BYTES", size)


def write_file(path):
    """Rows of the survey's size, in which every byte matters. Returns them."""
    dtype = np.dtype([("detectid", "i8"), ("shotid", "i8"), ("multiframe", "S20"), ("rest", "u1", 209)])
    rows = np.random.default_rng(0).integers(1, 256, N * dtype.itemsize, "u1").view(dtype)
    rows["detectid"], rows["shotid"] = IDS, 20240101001
    with tables.open_file(path, "w", node_cache_slots=1024) as h5:
        table = h5.create_table("/", "Detections", obj=rows, title="Lines", chunkshape=CHUNK_ROWS)
        table.attrs.note = "kept"
        table.cols.detectid.create_csindex()
        h5.create_table("/", "Other", obj=rows[:10])
    return rows


class Case:
    """A file before a change, the change, and what any state in between must look like."""

    def __init__(self, folder, change):
        self.source, self.path, self.change = folder / "source.h5", folder / "det.h5", change
        self.rows = write_file(self.source)
        if change != "add":
            hetdex_cnn.annotate(self.source, scores=OLD)
        self.before = digest(self.source)
        self.reset()
        self.work()
        self.size = self.path.stat().st_size
        self.reset()

    def reset(self):
        shutil.copyfile(self.source, self.path)

    def work(self):
        options = {"remove": True} if self.change == "remove" else {"scores": NEW, "overwrite": True}
        hetdex_cnn.annotate(self.path, **options)

    def succeeds(self):
        """Do the work, and say whether it claimed success."""
        try:
            self.work()
        except hetdex_cnn.HetdexCnnError:
            return False
        return True

    def recover(self):
        hetdex_cnn.annotate(self.path, recover=True)

    def check(self, finished=False):
        """No survey data are lost, and every score is that of the model that the record names."""
        assert sorted(os.listdir(self.path.parent)) == ["det.h5", "source.h5"]
        if not finished and digest(self.path) == self.before:
            return
        with tables.open_file(self.path) as h5:
            table = h5.root.Detections
            rows = table.read()
            assert all(np.array_equal(rows[name], self.rows[name]) for name in self.rows.dtype.names)
            assert np.array_equal(h5.root.Other.read(), self.rows[:10])
            assert (table.title, table.attrs.note) == ("Lines", "kept")
            assert table.cols.detectid.index.is_csi and not table.cols.detectid.index.dirty
            record = getattr(table.attrs, "hetdex_cnn", b"")
        assert ("cnn_score" in rows.dtype.names) == (self.change != "remove")
        if self.change == "remove":
            return
        (model,) = [model for model in TABLES if (model * 64).encode() in record]
        scored = ~np.isnan(rows["cnn_score"])
        same_scores(rows[scored], TABLES[model][scored])
        assert set(rows["cnn_status"][~scored]) <= {8}
        assert scored.all() or (self.change == "update" and not finished)
        assert model == "b" or not finished


@contextmanager
def intercepted(names, instead):
    """Have ``instead(call, *arguments)`` stand in for those functions of `os`, but not inside itself."""
    depth = []

    def wrap(call):
        def wrapped(*arguments):
            if depth:
                return call(*arguments)
            depth.append(call)
            try:
                return instead(call, *arguments)
            finally:
                depth.pop()

        return wrapped

    with mock.patch.multiple(os, **{name: wrap(getattr(os, name)) for name in names}):
        yield


def at_each_call(case, names, fault, only=lambda *arguments: True, stride=1):
    """Do the work once for each call of those functions, with ``fault`` in place of that one call.

    Yields whether the work claimed success. Calls that ``only`` turns down do not count.
    """
    for step in itertools.count(0, stride):
        calls = itertools.count()

        def instead(call, *arguments, calls=calls, step=step):
            return fault(call, *arguments) if only(*arguments) and next(calls) == step else call(*arguments)

        case.reset()
        with intercepted(names, instead):
            succeeded = case.succeeds()
        if next(calls) <= step:
            assert succeeded and step > 0
            return
        yield succeeded


@contextmanager
def another_node(name="node-2"):
    """This process as if on another host, which sees neither our locks nor our open files."""
    with (
        mock.patch.object(socket, "gethostname", lambda: name),
        mock.patch.object(fcntl, "flock", lambda *arguments: None),
        mock.patch.object(locks, "require_only_handle", lambda *arguments: None),
    ):
        yield


def contents(folder):
    """Every file and folder under ``folder``, hidden ones too."""
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@contextmanager
def size_limit(size):
    """No file can grow past ``size``. Python ignores the signal, so the write fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
