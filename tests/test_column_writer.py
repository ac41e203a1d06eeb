"""Whatever a table holds is carried over or refused, and what is appended later reads as unscored."""

import h5py
import numpy as np
import pytest
import tables
from faulty import IDS, NEW, OLD, N, write_file
from helpers import detections, digest, record, same_scores

import hetdex_cnn
from hetdex_cnn.hdf5 import column_writer, rewrite

COLORS = tables.Enum({"red": 3, "blue": 7})
#: Columns as PyTables describes them, with defaults of their own.
DESCRIPTIONS = {
    "nested": {
        "a_pos": {"x": tables.Float32Col(dflt=1.5), "deep": {"z": tables.Int16Col(dflt=-3)}},
        "z_after": tables.Float64Col(dflt=2.5),
    },
    "times": {"day": tables.Time32Col(dflt=5), "instant": tables.Time64Col()},
    "nested time": {"when": {"instant": tables.Time64Col(), "zone": tables.Int8Col(dflt=1)}},
    "enum and bool": {"color": tables.EnumCol(COLORS, "blue", "uint8"), "good": tables.BoolCol(dflt=True)},
    "complex and half": {"phase": tables.ComplexCol(16, dflt=1j), "half": tables.Float16Col(dflt=0.5)},
    "arrays": {
        "grid": tables.Int16Col(shape=(2, 3), dflt=4),
        "names": tables.StringCol(3, shape=2, dflt=b"abc"),
    },
}
#: Rows as h5py stores them.
DTYPES = {
    "plain": np.dtype([("detectid", "i8"), ("name", "S5"), ("good", "?"), ("grid", "f4", (2, 2))]),
    "padded": np.dtype([("flag", "u1"), ("detectid", "i8"), ("half", "i2")], align=True),
    "big-endian and nested": np.dtype([("pos", [("x", ">f4"), ("y", ">f4")]), ("detectid", ">i8")]),
    "out of order": np.dtype({"names": ["detectid", "sn"], "formats": ["i8", "f4"], "offsets": [4, 0]}),
}


def write_with_pytables(path, description):
    with tables.open_file(path, "w") as h5:
        table = h5.create_table(
            "/", "Detections", {"detectid": tables.Int64Col(), **description}, chunkshape=64
        )
        rows = np.random.default_rng(0).integers(1, 64, N * table.dtype.itemsize, "u1").view(table.dtype)
        rows["detectid"] = IDS
        table.append(rows)


def write_with_h5py(path, dtype, **settings):
    rows = np.random.default_rng(0).integers(0, 2, N * dtype.itemsize, "u1").view(dtype)
    rows["detectid"] = IDS
    with h5py.File(path, "w") as h5:
        h5.create_dataset("Detections", data=rows, chunks=(64,), maxshape=(None,), **settings)


def appended_rows(path):
    """Append one row with PyTables' defaults and one by making the table longer, and take them out again."""
    with tables.open_file(path, "a") as h5:
        table = h5.root.Detections
        table.row.append()
        table.flush()
        table.truncate(N + 2)
        rows = table.read(N)
        table.truncate(N)
    return rows


def assert_same_columns(found, expected):
    for name in expected.dtype.names:
        assert found[name].dtype == expected[name].dtype, name
        assert found[name].tolist() == expected[name].tolist() or np.array_equal(
            found[name], expected[name]
        ), name


@pytest.mark.parametrize("kind", [*DESCRIPTIONS, *DTYPES])
def test_columns_and_their_defaults_are_carried_over(tmp_path, kind):
    path = tmp_path / "det.h5"
    if kind in DTYPES:
        write_with_h5py(path, DTYPES[kind])
    else:
        write_with_pytables(path, DESCRIPTIONS[kind])
    rows, appended = detections(path), appended_rows(path)
    for scores in (OLD, NEW):
        hetdex_cnn.annotate(path, scores=scores, overwrite=True)
        same_scores(detections(path), scores)
        assert_same_columns(detections(path), rows)
    later = appended_rows(path)
    assert np.isnan(later["cnn_score"]).all() and later["cnn_status"].tolist() == [8, 8]
    assert_same_columns(later[:1], appended[:1])
    hetdex_cnn.annotate(path, remove=True)
    assert detections(path).dtype.names == rows.dtype.names
    assert_same_columns(detections(path), rows)
    assert_same_columns(appended_rows(path)[:1], appended[:1])


def test_a_tables_own_fill_value_is_kept(tmp_path):
    path, dtype = tmp_path / "det.h5", np.dtype([("detectid", "i8"), ("sn", "f4")])
    write_with_h5py(path, dtype, fillvalue=np.array((-1, -999), dtype))
    hetdex_cnn.annotate(path, scores=NEW)
    with h5py.File(path, "r+") as h5:
        h5["Detections"].resize((N + 100,))
        added = h5["Detections"][N:]
    assert {(*row[:2], row[3]) for row in added.tolist()} == {(-1, -999, 8)}
    assert np.isnan(added["cnn_score"]).all()


@pytest.mark.parametrize("kind", [h5py.string_dtype(), h5py.vlen_dtype("f4"), h5py.ref_dtype, "V4"])
def test_a_column_that_cannot_be_carried_over_is_named_before_any_change(tmp_path, kind):
    path = tmp_path / "det.h5"
    with h5py.File(path, "w") as h5:
        h5.create_dataset("Detections", (N,), [("detectid", "i8"), ("remark", kind)], chunks=True)
    before = digest(path)
    with pytest.raises(hetdex_cnn.HetdexCnnError, match="remark"):
        hetdex_cnn.annotate(path, scores=NEW)
    assert digest(path) == before


def test_attributes_of_every_kind_are_carried_over(tmp_path):
    path = tmp_path / "det.h5"
    write_with_h5py(path, DTYPES["plain"])
    given = {"text": "Lyα", "full": np.bytes_(b"abc"), "nan": np.nan, "grid": np.eye(2), "words": ["a", "bc"]}
    with h5py.File(path, "r+") as h5:
        h5["Detections"].attrs.update(given, nothing=h5py.Empty("f4"))
    hetdex_cnn.annotate(path, scores=NEW)
    with h5py.File(path) as h5:
        stored = dict(h5["Detections"].attrs)
    np.testing.assert_equal({name: stored[name] for name in given}, given)
    assert stored["nothing"] == h5py.Empty("f4")


def _wrong_scores(copy):
    def wrong(old, leaves, name, change, *rest):
        columns = {n: rewrite.NewColumn(c.values[::-1], c.fill) for n, c in change.columns.items()}
        return copy(old, leaves, name, rewrite.Change(columns, change.drop), *rest)

    return wrong


def _spoiling(spoil):
    def wrap(copy):
        def wrong(*arguments):
            new = copy(*arguments)
            spoil(new.dataset)
            return new

        return wrong

    return wrap


@pytest.mark.parametrize(
    "fault",
    [
        _wrong_scores,
        _spoiling(lambda table: table.resize((N - 1,))),
        _spoiling(lambda table: table.attrs.pop("note")),
        _spoiling(lambda table: table.attrs.create("TITLE", np.bytes_(b"Other"))),
        _spoiling(lambda table: table.attrs.pop("FIELD_2_FILL")),
        _spoiling(lambda table: table.attrs.modify("FIELD_4_FILL", np.float32(0))),
        _spoiling(lambda table: table.file.pop("Other")),
    ],
)
def test_a_copy_that_went_wrong_is_never_committed(tmp_path, monkeypatch, fault):
    path = tmp_path / "det.h5"
    write_file(path)
    before = digest(path)
    monkeypatch.setattr(column_writer, "copy_table", fault(rewrite.copy_table))
    with pytest.raises(hetdex_cnn.OutputError, match="survey data are unchanged"):
        hetdex_cnn.annotate(path, scores=NEW)
    assert digest(path) == before


def test_a_record_of_any_length_is_stored_whole(tmp_path):
    path = tmp_path / "det.h5"
    write_file(path)
    for length in (10, 100_000, 70_000, 20):
        scores = NEW.copy()
        scores["cnn_score"] /= length
        scores.meta["options"] = f'{{"where": "{"x" * length}"}}'
        hetdex_cnn.annotate(path, scores=scores, overwrite=True)
        assert record(path)["cnn_score"]["options"] == scores.meta["options"]


@pytest.mark.parametrize("call", [hetdex_cnn.info, lambda path: hetdex_cnn.annotate(path, scores=NEW)])
@pytest.mark.parametrize("spoiled", [slice(9, 48), slice(48, 200)])
def test_a_damaged_file_is_called_damaged_whatever_its_name(tmp_path, call, spoiled):
    path = tmp_path / "unable to lock file.h5"
    write_file(path)
    data = bytearray(path.read_bytes())
    data[spoiled] = b"\x07" * len(data[spoiled])
    path.write_bytes(data)
    with pytest.raises(hetdex_cnn.InputError, match="is (damaged|truncated)"):
        call(path)
    assert path.read_bytes() == data
