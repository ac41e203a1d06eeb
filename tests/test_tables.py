"""Users' tables, as they are really saved."""

import gzip
import json
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pandas
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.io.votable.tree import Resource, TableElement, VOTableFile
from astropy.table import MaskedColumn, QTable, Table, join
from helpers import same_scores
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import hetdex_cnn
from hetdex_cnn.scoring.tables import read_scores
from hetdex_cnn.survey.catalog import open_catalog, read_catalog
from hetdex_cnn.tableio import delimited
from hetdex_cnn.tableio.read import read_table
from hetdex_cnn.tableio.sky import RA_NAMES
from hetdex_cnn.tableio.write import write_table

IDS = [3_000_000_007, 3_000_000_001]
A, B = IDS
NAN = np.nan
same = np.testing.assert_array_equal


@pytest.fixture
def saved(tmp_path):
    """Save text as a file."""

    def saved(text, name="table.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return saved


def refused(match):
    return pytest.raises(hetdex_cnn.InputError, match=match)


# Every format


def _by_astropy(kind, **options):
    return lambda table, path: table.write(path, format=kind, **options)


def _gzipped(write):
    def gzipped(table, path):
        write(table, path.with_name("plain"))
        path.write_bytes(gzip.compress(path.with_name("plain").read_bytes()))
        path.with_name("plain").unlink()

    return gzipped


def _as_ascii_fits(table, path):
    forms = {"i": "I20", "f": "D26.17", "U": "A12"}
    columns = [
        fits.Column(c.name, forms[c.dtype.kind], array=np.asarray(c), unit=str(c.unit or ""), ascii=True)
        for c in table.itercols()
    ]
    fits.TableHDU.from_columns(columns).writeto(path)
    with fits.open(path) as file:
        header, start = file[1].header, file[1].fileinfo()["datLoc"]
    content = bytearray(path.read_bytes())
    for number, column in enumerate(table.itercols(), start=1):
        width = {"i": 20, "f": 26, "U": 12}[column.dtype.kind]
        for row in np.flatnonzero(np.ma.getmaskarray(column)):
            at = start + row * header["NAXIS1"] + header[f"TBCOL{number}"] - 1
            content[at : at + width] = b" " * width
    path.write_bytes(content)


def _as_binary_votable(table, path):
    table = table.copy()
    table["field"] = table["field"].filled("")  # as archives write a missing string
    table.write(path, format="votable", tabledata_format="binary2")


def _as_csv_with_units(table, path):
    table = table.copy()
    table.rename_column("wave", f"wave [{table['wave'].unit}]")
    table.write(path, format="ascii.csv")


WRITERS = {
    "binary.fits": _by_astropy("fits"),
    "masks.fits": _by_astropy("fits", serialize_method="data_mask"),
    "ascii.fits": _as_ascii_fits,
    "binary.fits.gz": _gzipped(_by_astropy("fits")),
    "spaces.ecsv": _by_astropy("ascii.ecsv"),
    "masks.ecsv": _by_astropy("ascii.ecsv", delimiter=",", serialize_method="data_mask"),
    "quantities.ecsv.gz": _gzipped(lambda table, path: QTable(table).write(path, format="ascii.ecsv")),
    "text.vot": _by_astropy("votable"),
    "binary.vot.gz": _gzipped(_as_binary_votable),
    "ipac.tbl": _by_astropy("ascii.ipac"),
    "astropy.h5": _by_astropy("hdf5", path="table", serialize_meta=True),
    "astropy.parquet": _by_astropy("parquet"),
    "astropy.csv.gz": _gzipped(_as_csv_with_units),
    **dict.fromkeys(["ours.fits", "ours.fits.gz", "ours.ecsv", "ours.h5"], write_table),
}
WITHOUT_UNITS = {
    **dict.fromkeys(["ours.csv", "ours.tsv", "ours.txt"], write_table),
    "astropy.txt": _by_astropy("ascii.basic"),
    "pandas.parquet": lambda table, path: table.to_pandas().to_parquet(path),
    "pandas.csv": lambda table, path: table.to_pandas().to_csv(path, sep=";"),
}


@st.composite
def masked_tables(draw):
    n = draw(st.integers(1, 6))

    def masked(values, dtype, **settings):
        data, mask = (draw(st.lists(one, min_size=n, max_size=n)) for one in (values, st.booleans()))
        return MaskedColumn(np.array(data, dtype), mask=mask, **settings)

    return Table(
        {
            "detectid": draw(st.lists(st.integers(10**9, 2**59), min_size=n, max_size=n)),
            "wave": masked(st.floats(1, 1e4), "f8", unit=draw(st.sampled_from(["nm", "Angstrom", "um"]))),
            "sn": masked(st.floats(-100, 100, width=32), "f4"),
            "count": masked(st.integers(0, 2**59), "i8"),
            "field": masked(st.from_regex(r"x[a-z ,;]{0,6}z", fullmatch=True), "U8"),
        }
    )


@settings(max_examples=10, phases=[Phase.generate])
@given(masked_tables())
def test_a_masked_table_with_units_reads_the_same_in_every_format(tmp_path_factory, table):
    folder = tmp_path_factory.mktemp("formats")
    sources = {"Table": table, "QTable": QTable(table), "DataFrame": table.to_pandas()}
    for name, write in (WRITERS | WITHOUT_UNITS).items():
        write(table, folder / name)
        sources[name] = folder / name
    for name, source in sources.items():
        read = read_table(source)
        scale = 1 if name in (*WITHOUT_UNITS, "DataFrame") else table["wave"].unit.to("Angstrom")
        wave = read.measured("wave", dtype=np.float64, unit="Angstrom")
        np.testing.assert_allclose(wave, np.array(table["wave"].filled(NAN)) * scale, 1e-15, err_msg=name)
        same(read.ids(), table["detectid"], name)
        same(read.numbers("sn"), table["sn"].filled(NAN), name)
        same(read.ids("count", required=False), table["count"].filled(-999), name)
        same(read.strings("field"), table["field"].filled(""), name)
        first = int(table["count"].data.data[0])
        same(read.meets(f"count != {first}"), (table["count"] != first).filled(False), name)


@pytest.mark.parametrize("name", ["ours.fits", "ours.ecsv", "ours.h5", "ours.csv", "masks.fits", "text.vot"])
def test_a_masked_logical_is_neither_true_nor_false(tmp_path, name):
    table = Table({"detectid": [1, 2, 3], "label": MaskedColumn([True, False, False], mask=[0, 0, 1])})
    (WRITERS | WITHOUT_UNITS)[name](table, tmp_path / name)
    same(read_table(tmp_path / name).numbers("label"), [1, 0, NAN])


def test_the_nulls_of_fits(tmp_path):
    columns = [
        fits.Column("detectid", "K", array=IDS),
        fits.Column("count", "I", array=np.uint16([0, 7]), bzero=32768, null=-32768),
        fits.Column("label", "L", array=[True, True]),
    ]
    fits.BinTableHDU.from_columns(columns).writeto(tmp_path / "table.fits")
    content = bytearray((tmp_path / "table.fits").read_bytes())
    content[2 * 2880 + 10] = 0
    (tmp_path / "table.fits").write_bytes(content)
    table = read_table(tmp_path / "table.fits")
    same([table.numbers("count"), table.numbers("label")], [[NAN, 7], [NAN, 1]])
    in_text = fits.TableHDU.from_columns([fits.Column("z", "I4", array=[-1, 0], ascii=True)])
    in_text.header["TNULL1"] = "-1"
    in_text.writeto(tmp_path / "ascii.fits")
    same(read_table(tmp_path / "ascii.fits").numbers("z"), [NAN, 0])


@pytest.mark.parametrize("kind", ["fits", "h5", "vot"])
def test_several_tables_in_a_file_are_listed_and_taken_by_name(tmp_path, kind):
    path = tmp_path / f"several.{kind}"
    parts = {
        "NOTES": Table({"a": [1]}),
        "SPRING": Table({"detectid": [A]}),
        "AUTUMN": Table({"detectid": [B]}),
    }
    if kind == "fits":
        fits.HDUList([fits.PrimaryHDU(), *(fits.BinTableHDU(t, name=n) for n, t in parts.items())]).writeto(
            path
        )
    elif kind == "h5":
        for name, part in parts.items():
            part.write(path, path=name, append=True)
    else:
        file = VOTableFile()
        file.resources.append(Resource())
        for name, part in parts.items():
            part.meta["name"] = name
            file.resources[0].tables.append(TableElement.from_table(file, part))
        file.to_xml(str(path))
    with refused("(?=.*SPRING)(?=.*AUTUMN).*Name one"):
        read_table(path)
    with refused("no tables called WINTER.*AUTUMN"):
        read_table(f"{path}[WINTER]")
    assert read_table(f"{path}[autumn]").ids().tolist() == [B]
    assert read_table(path, ["a"]).names == ["a"]


def test_hdf5_as_h5py_and_pandas_write_it(tmp_path):
    with h5py.File(tmp_path / "arrays.h5", "w") as h5:
        h5.create_dataset("detectid", data=IDS, compression="lzf")
        h5["sn"] = [5.0, 6.0]
    same(read_table(tmp_path / "arrays.h5").numbers("sn"), [5, 6])
    with h5py.File(tmp_path / "frame.h5", "w") as h5:
        h5.create_group("frame").attrs["pandas_type"] = "frame_table"
        h5["frame/table"] = np.zeros(2, [("detectid", "i8"), ("values_block_0", "f8", 2)])
    with refused("pandas"):
        read_table(tmp_path / "frame.h5")


@pytest.mark.parametrize(
    "name", ["binary.fits", "binary.fits.gz", "text.vot", "astropy.h5", "astropy.parquet"]
)
def test_a_truncated_file_is_refused(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](Table({"detectid": A + np.arange(2000)}), path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with refused("truncated"):
        read_table(path).ids()


def test_tables_in_memory():
    frame = pandas.DataFrame({"detectid": IDS, "flag": pandas.array([None, True], "boolean")})
    table = read_table(frame.set_index("detectid"))
    assert table.ids().tolist() == IDS and table.meets("flag").tolist() == [False, True]
    same(read_table({"wave": [400, 500] * units.nm}).measured("wave", unit="Angstrom"), [4000, 5000])
    with refused("differ in length"):
        read_table({"detectid": IDS, "sn": [5.0]})


# Text


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}\n",
        f"{A}, {B}",
        f'detectid sn\n{A} ""\n{B} 6\n',
        f'2024 candidates\n2024-03-01\n\n{A};;\n"{B}"\n',
        f'"detectid","sn"\n"1",{A},5\n"2",{B},NA\n',
        f'"name";"detectid";"sn"\n"7";"a";{A};5,1\n"9";"b";{B};6\n',
        f"# list of detectid values\n{A}  # bright\n{B}\n",
        f"# detectid values\n{A}\n{B}\n",
        f"\ufeffdetectid\r\n{A}\r\n\r\n{B}",
        f"# detectid sn\n{A} 5.1\n{B} 6\n",
        f"detectid sn\n# detectid is the key, and sn the S/N\n{A} 5.1\n#{A + 9} 5\n{B} 6\n",
        f"My candidates\n\nDetectID;S/N\n{A};5,1\n;\n{B};6\n",
        f'name,detect_id\n"a, b",{A}.0\nc,{B}.0\n',
        f"sn\tDETECTID \n5\t {A}\n6\t{B}\n",
        f"name,detectid\n#N/A,{A}\n#DIV/0!,{B}\n",
        f'detectid,note\n{A},"two\n\n# lines"\n{B}\n',
        f"detectid,sn\n{A},5\ndetectid,sn\n{B},6,\n",
        f" detectid sn\n0 {A} 5\n1 {B} 6\n",
        f"| detectid | sn |\n|---|---|\n| {A} | 5 |\n| {B} | 6 |\n",
        f'detectid,sn\n"{A:,}",5\n"{B:,}",6\n',
        f"#   1 DETECTID  Its id\n#   2 SN  Its S/N\n{A} 5\n{B} 6\n",
    ],
)
def test_any_saved_form_gives_the_same_ids(saved, text):
    assert read_table(saved(text)).ids().tolist() == IDS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("detectid\n3.00E+09\n", "lost digits"),
        ("detectid\n3000000001.5\n", "not an id"),
        (f"detectid,sn\n{A},5\n,6\n", "row 2"),
        (f"detectid,sn\n{A},5\n#REF!,6\n", "#REF!"),
        (f"#N/A\n{A}\n", "#N/A"),
        (f"detectid,sn\n{A},5\nTotal,5\n", "Total"),
        ("name,sn\na,5\n", "no column detectid.*name,sn"),
        ("sn\n5.1\n6.2\n", "no column detectid"),
        ("shotid\n20190208035\n", "no column detectid"),
        (f"id,shot\n{A},20190208035\n", "no column detectid"),
        (f"{A} 5.1\n{B} 6\n", "no column detectid"),
        (f"detectid,sn\n{A},5,1\n", f"{A},5,1.* 3 cells"),
        (f"detectid,sn\n{A},5\n{B},5,1,7\n", f"{B},5,1,7.* 4 cells"),
        (f"detectid,sn,wave\n{A},5,4000\n{B},4500", f"{B},4500.* 2 cells"),
        (f"detectid sn wave\n{A}  4000\n", "2 cells"),
        (f"name,detectid\na,{A}\n#2,{B}\n", "a row or a comment"),
        (f'detectid,note\n{A},"\n{B},"\n', "stray quote"),
        (f'detectid,field,sn\n{A},",5\n{B},",6\n', "stray quote"),
        (f'field detectid sn\na {A} 4\n" {A} 5\n" {B} 6\n', "stray quote"),
        (f"{A} bright\n{B}\n", "no column detectid"),
        ("detectid,sn\n1,5,1\n2,6,2\n", "3 cells"),
        (f'detectid,note\n{A},"cut', "open quote"),
        ("# a remark\n" * 501 + f"detectid,sn\n{A},5\n", "500 lines"),
        (f"detectid\n{A}\n".encode("utf-32-le"), "UTF-8"),
        (b"PK\x03\x04", "spreadsheet"),
    ],
    ids=lambda value: None if len(value) < 60 else "long",
)
def test_a_row_that_cannot_be_read_is_refused_for_its_cause(saved, text, cause):
    with refused(cause):
        read_table(saved(text)).ids()


@pytest.mark.parametrize(
    ("cells", "other", "expected"),
    [
        (["4,500", "5,109.5"], "5", [4500, 5109.5]),
        (["4.500", "5.109,5"], "5", [4500, 5109.5]),
        (["4,500", "0,25"], "5", [4.5, 0.25]),
        (["4 500", "\u22125 109,5"], "5", [4500, -5109.5]),
        (["4.500", "n/a"], "5", [4.5, NAN]),
        (["4,500", "5,109"], "5,1", [4.5, 5.109]),
        (["4,500", "5,109"], "5.1", "decimal or a thousands"),
        (["4.500", "5.109"], "5,1", "decimal or a thousands"),
        (["4500,5", "5109.5"], "5", "decimal comma, unlike '5109.5' in row 2"),
        (["4500", "5109 Å"], "5", "row 2, which is not a number"),
    ],
)
def test_a_column_has_one_decimal_mark(saved, cells, other, expected):
    table = read_table(saved(f"detectid;sn;wave\n{A};{other};{cells[0]}\n{B};6;{cells[1]}\n"))
    if isinstance(expected, str):
        with refused(expected):
            table.numbers("wave")
    else:
        same(table.numbers("wave", dtype=np.float64), expected)


def test_blocks_of_rows_make_no_difference(saved, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 30)
    lines = [f'{A + k};4.500;024;"note\n\n{k}"' for k in range(60)] + [f"{B};5.109,5;x;", "# the end"]
    table = read_table(saved("\n".join(["detectid;wave;slot;note", *lines])))
    same(table.numbers("wave"), [4500] * 60 + [5109.5])
    assert table.strings("slot")[0] == "024" and table.strings("note")[59] == "note\n\n59"


def test_text_past_the_limit_is_refused_even_when_compressed(saved, monkeypatch):
    monkeypatch.setattr("hetdex_cnn.tableio.text.LARGEST_TEXT", 1000)
    with refused("over the limit"):
        read_table(saved(gzip.compress(b"detectid\n" + b"3000000001\n" * 200), "ids.csv.gz"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["é", "José Muñoz, 5”", "Å"])
@pytest.mark.parametrize("n_plain", [0, 80_000])
def test_text_is_read_in_the_encodings_that_spreadsheets_save(saved, encoding, name, n_plain):
    text = "detectid;name\r\n" + f"{A};plain\r\n" * n_plain + f"{B};{name}\r\n"
    assert read_table(saved(text.encode(encoding))).strings("name")[-1] == name


def test_a_row_of_blank_cells_keeps_its_number(saved, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 8)
    table = read_table(saved(f'note,detectid\n---,---\n,\n"a\n,\nb",{A}\n\n# remark\n"",""\n,\n,{B}\n,\n'))
    assert table.ids().tolist() == IDS and table.row_numbers.tolist() == [1, 4]
    assert read_table(IDS).row_numbers.tolist() == [0, 1]


def test_one_long_cell_does_not_widen_the_others(saved):
    path = saved(f"detectid,remark\n{A},{'x' * 10_000}\n" + f"{B},ok\n" * 20_000)
    tracemalloc.start()
    remarks = read_table(path).raw("remark")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6 and len(remarks[0]) == 10_000 and remarks[-1] == b"ok"  # padded, they take 200 MB


# Columns


@pytest.mark.parametrize(
    "text",
    [
        "TARGET_RA,TARGET_DEC\n150.125,-0.5\n",
        'RAJ2000\tDEJ2000\n"h:m:s"\t"d:m:s"\n---\t---\n10 00 30.0\t-00 30 00\n',
        "_RAJ2000,_DEJ2000,RAJ2000,DEJ2000\n150.125,-0.5,10.00833,-0.5\n",
        "ra,dec\n10h00m30s,-0d30m00s\n",
        "RA,DEC,RA_det,DEC_det\n150,0,150.125,-0.5\n",
        "RA (J2000);Dec (J2000)\n10:00:30,0;-00:30\n",
        "RA [d:m:s],Dec [d:m:s]\n150:07:30,-0:30:00\n",
        "RA_ICRS DE_ICRS\n10:00:30 -0:30:00\n",
        f"ra,dec\n(h),(rad)\n{150.125 / 15},{np.radians(-0.5)}\n",
    ],
)
def test_positions_as_archives_give_them(saved, text):
    np.testing.assert_allclose(read_table(saved(text), RA_NAMES).positions(), [[150.125], [-0.5]])


@pytest.mark.parametrize("name", ["binary.fits", "spaces.ecsv", "astropy.h5"])
def test_a_skycoord_in_any_frame_gives_icrs(tmp_path, name):
    WRITERS[name](Table({"place": SkyCoord([150.125], [-0.5], unit="deg").galactic}), tmp_path / name)
    np.testing.assert_allclose(read_table(tmp_path / name).positions(), [[150.125], [-0.5]])


@pytest.mark.parametrize("frame", ["fk4", "fk5"])
def test_a_declared_frame_is_converted(saved, tmp_path, frame):
    equinox = {"fk4": "B1950", "fk5": "J1975"}[frame]
    old = SkyCoord([150.125], [-0.5], unit="deg").transform_to(
        SkyCoord(0, 0, unit="deg", frame=frame, equinox=equinox)
    )
    table = Table(
        {"ra": old.ra.deg, "dec": old.dec.deg}, meta={"RADESYS": frame.upper(), "EQUINOX": float(equinox[1:])}
    )
    table.write(tmp_path / "old.fits")
    table.write(tmp_path / "old.ecsv")
    votable = saved(
        f'<VOTABLE version="1.3"><RESOURCE><COOSYS ID="new" system="ICRS"/>'
        f'<COOSYS ID="old" system="eq_{frame.upper()}" equinox="{equinox}"/><TABLE>'
        '<FIELD name="RA" datatype="double" ref="old"/><FIELD name="DEC" datatype="double" ref="old"/>'
        f"<DATA><TABLEDATA><TR><TD>{old.ra.deg[0]}</TD><TD>{old.dec.deg[0]}</TD></TR></TABLEDATA></DATA>"
        "</TABLE></RESOURCE></VOTABLE>"
    )
    for source in (table, tmp_path / "old.fits", tmp_path / "old.ecsv", votable, old, {"place": list(old)}):
        np.testing.assert_allclose(read_table(source).positions(), [[150.125], [-0.5]], atol=1e-6)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (Table({"ra": [1.0], "dec": [2.0]}, meta={"COORDSYS": "galactic"}), "galactic"),
        ({"RA (B1950)": [1.0], "dec": [2.0]}, "B1950"),
        ({"RA (B1950)": ["10:00:30"], "dec": [2.0]}, "B1950"),
        ({"ra [deg]": ["10:00:30"], "dec": [2.0]}, "looks like hours"),
        ({"ra": ["150.1", "10:00:30"], "dec": [2.0, 2.0]}, "row 1"),
        ({"ra": [1.0], "dec": [2.0], "ra_det": [1.1]}, "no column dec_det"),
        ({"coord_ra": [1.0], "coord_dec": [2.0]}, r"\[ra=ITS_NAME\]"),
    ],
)
def test_positions_in_doubt_are_refused(source, cause):
    with refused(cause):
        read_table(source).positions()


def test_blanks_and_placeholders_are_no_position_and_no_value():
    table = read_table({"ra": ["10:00:30", "", "-999.9"], "dec": ["-0.5", "-999", "-999.9"]})
    np.testing.assert_allclose(table.positions(), [[150.125, NAN, NAN], [-0.5, NAN, NAN]])
    assert table.has_positions and not read_table({"ra": [1.0]}).has_positions
    table = read_table({"z": np.float32([-999.9, -999, 2])})
    same(table.measured("z", dtype=np.float64), [NAN, NAN, 2])
    assert table.meets("z < 3").tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("unit", "value"),
    [
        ("ergs/s/cm2", 1e-16),
        ("Ergs/sec/cm^2", 1e-16),
        ("10^-17 ergs s-1 cm-2", 10),
        ("W/m2", 1e-19),
        ("Jy", None),
        ("cgs", None),
    ],
)
def test_a_declared_unit_is_converted_or_refused(unit, value):
    table = read_table({f"flux [{unit}]": [value or 1.0]})
    if value is None:
        with refused(unit):
            table.measured("flux", unit="1e-17 erg / (s cm2)")
    else:
        np.testing.assert_allclose(table.measured("flux", unit="1e-17 erg / (s cm2)"), 10, 1e-6)


def test_a_structure_of_arrays_has_a_row_for_each_element(tmp_path):
    Table({"DETECTID": [IDS], "NAME": [["a", "bc"]], "SHOTID": [7]}).write(tmp_path / "idl.fits")
    table = read_table(tmp_path / "idl.fits")
    assert (table.ids().tolist(), table.strings("name").tolist()) == (IDS, ["a", "bc"])
    assert table.ids("shotid").tolist() == [7, 7]
    Table({"detectid": [A], "spectrum": [[1.0, 2.0]]}).write(tmp_path / "one.fits")
    assert read_table(tmp_path / "one.fits").ids().tolist() == [A]


def test_one_value_holds_for_every_row():
    table = read_table({"field": "cosmos", "detectid": IDS, "wave": 450 * units.nm})
    assert len(table) == 2 and table.strings("field").tolist() == ["cosmos"] * 2
    same(table.measured("wave", unit="Angstrom"), [4500, 4500])


def test_parquet_keeps_an_index_of_consecutive_ids(tmp_path):
    index = pandas.RangeIndex(A, B - 1, B - A, name="detectid")
    pandas.DataFrame({"sn": [5, 6]}, index=index).to_parquet(tmp_path / "frame.parquet")
    assert read_table(tmp_path / "frame.parquet").ids().tolist() == IDS


def test_small_integers_keep_their_values_in_fits(tmp_path):
    columns = {"a": np.int8([-128, 3]), "b": MaskedColumn(np.int8([-3, 0]), mask=[0, 1])}
    write_table(Table(columns), tmp_path / "small.fits")
    table = Table.read(tmp_path / "small.fits")
    assert (table["a"].tolist(), table["b"].tolist()) == ([-128, 3], [-3, None])


def test_a_column_can_be_named_and_a_renamed_one_is_not_skipped(saved, tmp_path):
    path = saved(f"ID,sn\n{A},5\n{B},6")
    assert read_table(f"{path}[detectid=ID]").ids().tolist() == IDS
    halves = [Table({"detectid": IDS, "chi2": [chi2] * 2}) for chi2 in (1.0, 9.0)]
    join(*halves, keys="detectid").write(tmp_path / "joined.fits")
    for joined in (tmp_path / "joined.fits", pandas.merge(*(t.to_pandas() for t in halves), on="detectid")):
        with refused("chi2_[1x] and chi2_[2y]"):
            read_catalog(joined)
    same(read_catalog(f"{tmp_path}/joined.fits[chi2=chi2_2]").columns["chi2"], [9, 9])


def test_a_catalog_comes_in_our_units(caplog):
    flux, lum = units.Unit("erg / (s cm2)"), units.Unit("erg / s")
    columns = {"flux": [2e-16] * flux, "flux_lya": [20.0] * flux, "lum_lya": [1e35] * units.W}
    catalog = read_catalog(
        QTable({"detectid": [A], "source_type": ["LEA"], "lum_oii": [1e42] * lum, **columns})
    )
    values = [catalog.columns[name][0] for name in ("flux", "flux_lya", "lum_lya", "lum_oii")]
    np.testing.assert_allclose(values, [20, 20, 1e42, 1e42], 1e-6)
    assert "source_type is 'lea'" in caplog.text


def test_a_detection_file_as_a_table_has_the_corrected_sn(original):
    stored = Table.read(original, path="Detections")
    outer = np.where(np.isin(stored["amp"], [b"LL", b"RU"]), stored["fibnum"] <= 12, stored["fibnum"] >= 101)
    assert outer.any()
    table = open_catalog(original)
    np.testing.assert_allclose(table.numbers("sn"), np.where(outer, stored["sn"] / 1.07, stored["sn"]), 1e-6)
    assert table.meta["simulated"]


# Conditions


@pytest.mark.parametrize("name", ["ours.fits", "ours.csv", "astropy.txt", "astropy.h5"])
def test_where_compares_in_each_columns_type_and_passes_over_missing_values(tmp_path, name):
    table = Table({"detectid": A + np.arange(4), "sn": np.float32([5.1, 5.0, NAN, 6])})
    table["source_id"] = MaskedColumn(2**55 + np.arange(4), mask=[0, 0, 0, 1])
    table["gmag"] = [22.0000001, 21, 23, -999]
    table["kind"] = ["lae", "oii", "n/a", "lae"]
    (WRITERS | WITHOUT_UNITS)[name](table, tmp_path / name)
    expected = {
        "sn >= 5.1": [0, 3],
        "SN <= 5.1": [0, 1],
        "sn != 6": [0, 1],
        "~(sn > 5)": [1],
        f"detectid == {A + 1}": [1],
        f"source_id > {2**55}": [1, 2],
        "gmag <= 22": [1],
        "(gmag < 22) | (sn > 5.5)": [1, 3],
        "~((gmag < 22) & (sn < 5.5))": [0, 2, 3],
        "~((gmag < 22) | (sn < 5.05))": [0],
        "isnan(gmag) | isnan(sn)": [2, 3],
        "kind != 'lae'": [1],
        " | ".join(f"(detectid == {A + 2 * k})" for k in range(300)): [0, 2],
    }
    read = read_table(tmp_path / name)
    assert {where: np.flatnonzero(read.meets(where)).tolist() for where in expected} == expected


@pytest.mark.parametrize(
    ("where", "cause"),
    [("sn >", "parsed"), ("snr > 5", "no column snr"), ("sn + 1", "not a condition"), ("gmag < 22", "'~21'")],
)
def test_a_bad_condition_is_refused(where, cause):
    with refused(cause):
        read_table({"detectid": IDS, "sn": [5, 6], "gmag": ["20", "~21"]}).meets(where)


def test_numbers_that_are_text_are_compared_as_numbers():
    table = read_table(
        {"a": ["900.5", "10,000.5"], "b": ["1,000.5", "9,000.5"], "c": ["x", "y"], "d": ["x", "z"]}
    )
    assert table.meets("(a < b) & (c == d)").tolist() == [True, False]


# Score tables, and what we write


def test_upstreams_placeholders_are_unscored():
    def scores(name, values):
        return read_scores({"detectid": [1, 2, 3, 4], name: values})[0].columns["cnn_score"]

    same(scores("CNN_Score_2D_Spectra", [0, 1e-30, 1, -1]), np.float32([NAN, 1e-30, NAN, NAN]))
    same(scores("cnn_score", [0, 0.5, -999, NAN]), [0, 0.5, NAN, NAN])
    with refused("above 1"):
        scores("p_cnn", [0, 0, 40, 90])


@pytest.mark.parametrize("suffix", ["fits", "ecsv", "csv", "txt", "tsv", "h5"])
def test_each_output_format_comes_back_whole(run, original, det, tmp_path, suffix):
    path, ids = tmp_path / f"scores.{suffix}", [A, 42, B]
    hetdex_cnn.write_scores(original, path, detectid=ids)
    described = hetdex_cnn.info(path)
    assert (described["rows"], described["scored"]) == (3, 2)
    assert described["provenance"].get("model") == ("synthetic" if suffix in ("fits", "ecsv", "h5") else None)
    assert "1 ids with a cnn_score are not among" in run("annotate", det, "--scores", path).err
    same_scores(Table.read(det, path="Detections")[[7, 1]], hetdex_cnn.score(original, detectid=IDS))
    with refused("simulated"):
        hetdex_cnn.make_release({"detectid": IDS, "sn": [6, 6]}, tmp_path / "release", scores=path)


@pytest.mark.parametrize("suffix", ["csv", "txt"])
def test_text_stays_text_and_other_programs_read_it(tmp_path, suffix):
    path, notes = tmp_path / f"notes.{suffix}", ["=1+1", "@x", "'-y", '# "é", z']
    write_table({"note": np.array(notes), "detectid": np.arange(4)}, path, {"simulated": True})
    assert read_table(path).strings("note").tolist() == notes and read_table(path).meta["simulated"]
    frame = pandas.read_csv(path, sep="," if suffix == "csv" else " ")
    assert frame["note"].tolist() == ["'=1+1", "'@x", "''-y", notes[3]]
    assert Table.read(path, format="ascii")["detectid"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [dict, Table])
@given(text=st.text("ab '&\"/", min_size=150, max_size=300))
@settings(max_examples=20, phases=[Phase.generate])
def test_fits_keeps_long_provenance_whole(tmp_path_factory, kind, text):
    path = tmp_path_factory.getbasetemp() / "plain.fits"
    columns = {kind: np.arange(3).astype(kind) for kind in ("u1", "i2", "i4", "i8", "f4", "f8")}
    write_table(kind(columns), path, {"options": json.dumps([text]), "simulated": False, "format_version": 1})
    with fits.open(path) as file:
        file.verify("exception")
        assert json.loads(file[1].header["OPTIONS"]) == [text] and file[1].header["SIMULATE"] is False
        assert all(file[1].data[kind].tolist() == [0, 1, 2] for kind in columns)


def test_plain_tables_need_no_heavy_library(tmp_path, saved):
    code = f"""
import pathlib, sys
from hetdex_cnn.tableio.read import read_table
from hetdex_cnn.tableio.write import write_table
write_table({{"detectid": read_table({str(saved(f"{A}"))!r}).ids()}}, pathlib.Path("out.fits"))
assert read_table({{"ra [deg]": [150.1], "dec": [2.2]}}).positions()[0] == 150.1
assert not {{"astropy", "pandas"}} & set(sys.modules)
assert read_table("out.fits").ids().tolist() == [{A}] and "astropy.table" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_row_with_one_whole_number_does_not_make_a_table_a_list_of_ids(tmp_path):
    (tmp_path / "positions.csv").write_text("ra,dec,wave,shotid\n150.1,2.2,4500,\n,,4000,\n")
    with pytest.raises(hetdex_cnn.InputError, match="no column detectid"):
        hetdex_cnn.get_cutouts(tmp_path / "positions.csv")
