"""Generated layouts: the code that computes offsets gives the library's own answer, or declines."""

import os

import h5py
import numpy as np
import pytest
import tables
from hypothesis import given, settings
from hypothesis import strategies as st

from hetdex_cnn.hdf5.lookup import RowFinder
from hetdex_cnn.hdf5.offsets import RowOffsets
from hetdex_cnn.hdf5.ranges import RangeFile

COLUMNS = [
    ("detectid", "i8", ()),
    ("name", "S5", ()),
    ("flag", "u1", ()),
    ("image", "f4", (3, 5)),
    ("half", "f2", (7,)),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts") / "layout.h5"


@settings(max_examples=150)
@given(
    columns=st.permutations(COLUMNS),
    order=st.sampled_from("<>"),
    aligned=st.booleans(),
    n=st.integers(1, 150),
    chunk=st.sampled_from([1, 1, 2, 3, 7, 40]),
    filters=st.sampled_from([{}, {}, {}, {"compression": "gzip"}, {"shuffle": True}, {"fletcher32": True}]),
    user_block=st.sampled_from([0, 0, 0, 512, 2048]),
    version=st.sampled_from(["earliest", "v108", "latest"]),
    holes=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_layout_reads_as_the_library_reads_it(
    path, columns, order, aligned, n, chunk, filters, user_block, version, holes, seed
):
    rng, rows = (
        np.random.default_rng(seed),
        np.zeros(n, np.dtype([(a, order + b, c) for a, b, c in columns], align=aligned)),
    )
    for name in rows.dtype.names:
        rows[name] = rng.integers(1, 200, rows[name].shape)
    with h5py.File(path, "w", userblock_size=user_block or None, libver=version) as h5:
        table = h5.create_dataset("T", n, rows.dtype, chunks=(chunk,), maxshape=(None,), **filters)
        table.attrs["CLASS"] = np.bytes_(b"TABLE")
        for start in rng.permutation(np.arange(0, n, chunk)):
            if not (holes and rng.random() < 0.3):
                table[start : start + chunk] = rows[start : start + chunk]
                h5.create_dataset(f"gap{start}", data=np.ones(rng.integers(1, 99)))
    with h5py.File(path) as h5:
        expected = h5["T"][:]
    wanted = rng.integers(n, size=rng.choice([1, 2, 60]))
    with RangeFile(path) as file:
        table = file.table("/T")
        assert table.is_raw == (not filters and not user_block)
        scanned = np.concatenate([columns["detectid"] for _, columns in table.scan("detectid")])
        np.testing.assert_array_equal(scanned, expected["detectid"])
        for name, values in table.read(wanted, "image", "detectid", "half", "name").items():
            np.testing.assert_array_equal(values, expected[name][wanted])


@settings(max_examples=12)
@given(
    n=st.sampled_from([1, 50, 30_000]),
    keys=st.sampled_from([3, 10**5]),
    indexed=st.booleans(),
    seed=st.integers(0, 99),
)
def test_rows_by_key_are_those_that_a_scan_finds(path, n, keys, indexed, seed):
    rng = np.random.default_rng(seed)
    ids = rng.integers(keys, size=n)
    wanted = np.unique(np.r_[rng.choice(ids, 5), rng.integers(-1, keys + 1, 5)])
    with tables.open_file(path, "w") as h5:
        table = h5.create_table("/", "T", obj=ids.astype([("detectid", "i8")]))
        if indexed:
            table.cols.detectid.create_csindex(_blocksizes=(32768, 4096, 1024, 256) if seed % 2 else None)
    with RangeFile(path) as file:
        finder = RowFinder(file, "/T", file.table("/T"), "detectid")
        which, rows = finder.find(wanted)
    assert finder.is_indexed == indexed
    np.testing.assert_array_equal(np.column_stack([which, rows]), np.argwhere(wanted[:, None] == ids))


@pytest.mark.parametrize("writer", ["pytables", "earliest", "v108"])
def test_a_deep_chunk_index_is_searched_without_hdf5_listing_it(path, monkeypatch, writer):
    rows = np.arange(9000).astype([("detectid", "i8")])
    if writer == "pytables":
        with tables.open_file(path, "w") as h5:
            h5.create_table("/", "T", obj=rows, chunkshape=1)
    else:
        with h5py.File(path, "w", libver=writer) as h5:
            h5.create_dataset("T", data=rows, chunks=(1,), maxshape=(None,))
    monkeypatch.delattr(RowOffsets, "_ask_hdf5")
    with RangeFile(path) as file:
        table = file.table("/T")
        for wanted in ([8999, 0], [4321], range(0, 9000, 7)):
            assert table.read(np.array(wanted), "detectid")["detectid"].tolist() == list(wanted)


def test_an_index_whose_slices_overlap_is_not_searched(path):
    ids = np.random.default_rng(0).permutation(30_000)
    with tables.open_file(path, "w") as h5:
        column = h5.create_table("/", "T", obj=ids.astype([("detectid", "i8")])).cols.detectid
        column.create_index(0, "full", _blocksizes=(32768, 4096, 1024, 256))
        assert not column.index.is_csi
    with RangeFile(path) as file:
        finder = RowFinder(file, "/T", file.table("/T"), "detectid")
        assert finder.first(ids[:50]).tolist() == list(range(50)) and not finder.is_indexed


@pytest.mark.parametrize("mark", [True, False, np.int8(1), np.int8(0)])
def test_the_simulators_mark_is_read_in_either_type(path, mark):
    with tables.open_file(path, "w") as h5:
        h5.root._v_attrs.hetdex_cnn_simulated = mark
    with RangeFile(path) as file:
        assert file.simulated == bool(mark)


def test_slow_storage_does_not_read_a_wide_table_whole_for_one_column(tmp_path, monkeypatch):
    rows = np.zeros(400, [("detectid", "i8"), ("spectra", "f4", 12 * 1036)])
    rows["detectid"] = np.arange(len(rows))
    with tables.open_file(tmp_path / "wide.h5", "w") as h5:
        h5.create_table("/", "Spectra", obj=rows)
    sizes, preadv = [], os.preadv

    def counting(*arguments):
        sizes.append(size := preadv(*arguments))
        return size

    with RangeFile(tmp_path / "wide.h5") as file:
        file.reader.use_threads()
        table = file.table("/Spectra")
        monkeypatch.setattr(os, "preadv", counting)
        np.testing.assert_array_equal(table.read(rows["detectid"], "detectid")["detectid"], rows["detectid"])
    assert 0 < sum(sizes) < rows.nbytes / 100
