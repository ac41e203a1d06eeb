"""What one command writes is fed to every other, and one catalog goes to all of them in each spelling."""

import numpy as np
import pytest
import tables
from astropy import units
from astropy.coordinates import Angle, SkyCoord
from astropy.table import Table
from helpers import detections

import hetdex_cnn


@pytest.fixture(scope="module")
def written(survey, tmp_path_factory):
    """A folder with a table from each command, and the catalog that they describe."""
    folder, catalog = tmp_path_factory.mktemp("seams"), survey / "source_catalog.fits"
    hetdex_cnn.write_scores(catalog, folder / "score.fits", root=survey, jobs=1)
    hetdex_cnn.count_votes(survey / "classifications.csv", output=folder / "votes.fits")
    hetdex_cnn.make_labels(catalog, votes=folder / "votes.fits", output=folder / "label.fits")
    hetdex_cnn.dee_table(catalog, folder / "votes.fits", output=folder / "dee.fits", root=survey, jobs=1)
    places = Table.read(catalog)[:3]["ra", "dec", "wave"]
    hetdex_cnn.write_scores(places, folder / "positions.fits", root=survey, jobs=1)
    return folder


#: Each option that reads a table, as a command in which TABLE is that table; and the tables that it takes.
READERS = {
    "score INPUT": ("score TABLE --root ROOT --where detectid%50==0 -j 1", "score votes label dee positions"),
    "--dets": ("score CATALOG --dets TABLE --root ROOT --where sn>9 -j 1", "score votes label dee positions"),
    "--scores": ("release CATALOG --scores TABLE", "score"),
    "--labels": ("calibrate CATALOG --scores SCORES --labels TABLE", "votes dee"),
    "--votes": ("label CATALOG --votes TABLE", "votes dee"),
    "--repeats": ("label CATALOG --repeats TABLE", ""),
}


@pytest.mark.parametrize("table", ["score", "votes", "label", "dee", "positions"])
@pytest.mark.parametrize("option", READERS)
def test_a_table_of_ours_works_or_is_named(survey, written, run, tmp_path, option, table):
    line, takes = READERS[option]
    paths = {
        "TABLE": written / f"{table}.fits",
        "SCORES": written / "score.fits",
        "CATALOG": survey / "source_catalog.fits",
        "ROOT": survey,
    }
    output = tmp_path / ("out.fits" if line.startswith(("score", "label")) else "out")
    works = table in takes.split()
    said = run(*(paths.get(word, word) for word in line.split()), "-o", output, status=0 if works else 1).err
    assert output.exists() == works
    assert works or (f"{table}.fits" in said and "`hetdex-cnn " in said), said


def _sexagesimal(rows):
    ra, dec = (Angle(rows[name].astype(float), "deg") for name in ("ra", "dec"))
    return {"ra": ra.to_string("hourangle", sep=":", precision=4), "dec": dec.to_string(sep=":", precision=3)}


#: The columns that each spelling leaves out, and those that it has in their place.
SPELLINGS = {
    "capitals": ("detectid sn", lambda t: {"DETECTID": t["detectid"], "SN": t["sn"]}),
    "shots by name": ("shotid", lambda t: {"shotid": [f"{s // 1000}v{s % 1000:03}" for s in t["shotid"]]}),
    "sexagesimal": ("ra dec", _sexagesimal),
    "SkyCoord": ("ra dec", lambda t: {"coord": SkyCoord(t["ra"], t["dec"], unit="deg")}),
    "nm": ("wave", lambda t: {"wave": t["wave"].data / 10 * units.nm}),
    "RA_det": (
        "ra dec",
        lambda t: {"RA": t["ra"] + 1, "DEC": t["dec"], "RA_det": t["ra"], "DEC_det": t["dec"]},
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_call_reads_each_spelling_of_a_catalog(survey, original, plain_scores, tmp_path, spelling):
    rows = detections(original)
    plain = Table({name: rows[name] for name in ("detectid", "shotid", "ra", "dec", "wave", "sn")})
    replaced, others = SPELLINGS[spelling]
    spelt = Table(
        {name: plain[name] for name in plain.colnames if name not in replaced.split()} | others(plain)
    )
    plain.meta["simulated"] = spelt.meta["simulated"] = True
    specz = {"ra": plain["ra"][::2], "dec": plain["dec"][::2], "z": plain["wave"][::2] / 1215.67 - 1}

    def results(catalog, name):
        hetdex_cnn.make_release(catalog, tmp_path / name, scores=plain_scores)
        released = Table.read(tmp_path / name / "catalog.fits")
        places = catalog[:3][[name for name in catalog.colnames if name.lower() != "detectid"]]
        return [
            hetdex_cnn.score(catalog[:3], root=survey)["cnn_score"],
            hetdex_cnn.score(places, root=survey)["detectid"],
            hetdex_cnn.get_cutouts(catalog[:3], root=survey).images,
            [card.cnn_score for card in hetdex_cnn.check(catalog[:3], root=survey)],
            hetdex_cnn.make_labels(catalog, specz=specz)["label"],
            *(released[name] for name in released.colnames if released[name].dtype.kind in "if"),
        ]

    for ours, expected in zip(results(spelt, "spelt"), results(plain, "plain"), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-6)


def test_positions_on_either_side_of_ra_0_agree(det):
    with tables.open_file(det, "a") as h5:
        h5.root.Detections.modify_column(0, 1, colname="ra", column=[359.9999])
        row = h5.root.Detections[0]
    catalog = {"detectid": [row["detectid"]], "RA_det": [0.0001], "DEC_det": [row["dec"]]}
    assert np.isfinite(hetdex_cnn.score(catalog, root=det.parents[2])["cnn_score"][0])


def test_a_position_gets_the_id_of_a_line_only_at_that_lines_wavelength(survey, original):
    rows = detections(original)
    line = rows[(rows["sn"] > 6) & (rows["wave"] < 5400)][0]
    places = {
        "ra": line["ra"],
        "dec": line["dec"],
        "wave": line["wave"] + np.array([0, 8]),
        "name": ["a", "b"],
    }
    scored = hetdex_cnn.score(places, root=survey, shotid=line["shotid"], refine=False)
    assert scored["detectid"].tolist() == [line["detectid"], -999]
    assert scored["name"].tolist() == ["a", "b"]
