"""Inputs that mean other detections by the same ids are refused, and their honest twins are not."""

import shutil

import numpy as np
import pytest
import tables
from astropy import units
from astropy.coordinates import Angle
from astropy.table import Table
from helpers import detections, digest, same_scores

import hetdex_cnn

N = 12
FIRST = np.arange(N) == 0
ARCSEC = 1 / 3600


@pytest.fixture(scope="module")
def rows(original):
    columns = detections(original)[:N]
    return Table({name: columns[name] for name in ("detectid", "shotid", "ra", "dec", "wave", "sn")})


@pytest.fixture(scope="module")
def cutouts(original, rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("agreement") / "im2D.h5"
    hetdex_cnn.write_cutouts(original, path, detectid=rows["detectid"])
    return path


def sexagesimal(degrees, unit):
    return Angle(degrees.astype(float), "deg").to_string(unit, sep=":", precision=2)


HONEST = {
    "all sources lie apart": lambda t: {"RA": t["ra"], "DEC": t["dec"] + 40 * ARCSEC, "wave": t["wave"]},
    "one large galaxy": lambda t: {"RA": t["ra"], "DEC": t["dec"] + FIRST * 200 * ARCSEC},
    "both positions": lambda t: {"RA": t["ra"] + 1, "DEC": t["dec"], "RA_det": t["ra"], "DEC_det": t["dec"]},
    "-999": lambda t: {name: np.where(FIRST, -999, t[name]) for name in t.colnames[1:]},
    "a wavelength of 0": lambda t: {"wave": np.where(FIRST, 0, t["wave"])},
    "one fit that moved": lambda t: {"wave": t["wave"] + FIRST * 15},
    "rounded": lambda t: {
        "ra_det": t["ra"].round(2),
        "dec_det": t["dec"].round(2),
        "wave": t["wave"].round(),
    },
    "units": lambda t: {
        "ra": np.radians(t["ra"].data.astype(float)) * units.rad,
        "dec": t["dec"].data * units.deg,
        "wave": t["wave"].data / 10 * units.nm,
    },
    "sexagesimal": lambda t: {"ra": sexagesimal(t["ra"], "hourangle"), "dec": sexagesimal(t["dec"], "deg")},
    "shots by name": lambda t: {"shotid": [f"{shot // 1000}v{shot % 1000:03}" for shot in t["shotid"]]},
}
DISHONEST = [
    ("shots", lambda t: {"shotid": t["shotid"] + FIRST}),
    ("shots", lambda t: {"shotid": ["20200101v002"] * N}),
    ("positions", lambda t: {"RA": t["ra"], "DEC": t["dec"] + 40 * ARCSEC}),
    ("positions", lambda t: {"RA": t["ra"], "DEC": t["dec"] + FIRST, "wave": t["wave"]}),
    ("positions", lambda t: {"RA_det": t["ra"], "DEC_det": t["dec"] + FIRST * 8 * ARCSEC, "wave": t["wave"]}),
    (
        "positions",
        lambda t: {"ra": sexagesimal(t["ra"], "hourangle"), "dec": sexagesimal(t["dec"] + 1, "deg")},
    ),
    ("wavelengths", lambda t: {"wave": t["wave"] + 15}),
    ("wavelengths", lambda t: {"wave": t["wave"] + FIRST * 80}),
]


@pytest.mark.parametrize("n", [N, 1])
@pytest.mark.parametrize("case", HONEST)
def test_an_honest_catalog_is_scored(survey, rows, plain_scores, case, n):
    catalog = Table({"detectid": rows["detectid"], **HONEST[case](rows)})[-n:]
    same_scores(hetdex_cnn.score(catalog, root=survey), plain_scores[N - n : N])


@pytest.mark.parametrize(("how", "columns"), DISHONEST)
def test_a_catalog_of_other_detections_is_refused(survey, rows, how, columns):
    with pytest.raises(hetdex_cnn.InputError, match=f"other {how}, such as {rows['detectid'][0]}"):
        hetdex_cnn.score({"detectid": rows["detectid"], **columns(rows)}, root=survey)


def test_published_scores_of_other_detections_stay_out_of_the_file(det, rows):
    published, before = Table({**rows.columns, "p_cnn": np.full(N, 0.25)}), digest(det)
    published["detectid"] += 1
    with pytest.raises(hetdex_cnn.InputError, match="renumbered"):
        hetdex_cnn.annotate(det, scores=published)
    assert digest(det) == before
    published["detectid"] -= 1
    hetdex_cnn.annotate(det, scores=published)
    assert set(detections(det)["cnn_score"][:N]) == {0.25}


@pytest.mark.parametrize("name", ["shotid", "wave", "sn"])
def test_a_catalog_without_the_mark_takes_its_own_simulated_cutouts(original, cutouts, plain_scores, name):
    """There is no survey at hand, and the catalog has far more rows than there are cutouts."""
    listed = detections(original)[: 5 * N]
    listed["sn"][:N] = hetdex_cnn.get_cutouts(cutouts).sn
    scores = hetdex_cnn.score({"detectid": listed["detectid"], name: listed[name].round(1)}, cutouts=cutouts)
    same_scores(scores[:N], plain_scores[:N])
    assert scores.meta["simulated"] and set(scores["cnn_status"][N:]) == {2}
    with pytest.raises(hetdex_cnn.InputError, match="simulated"):
        hetdex_cnn.score({"detectid": listed["detectid"], name: listed[name] + 100}, cutouts=cutouts)


def test_simulated_cutouts_never_serve_a_real_file(det, cutouts):
    with tables.open_file(det, "a") as h5:
        del h5.root._v_attrs.hetdex_cnn_simulated
    with pytest.raises(hetdex_cnn.InputError, match="not marked as simulated"):
        hetdex_cnn.annotate(det, "synthetic", cutouts=cutouts)


def test_cutouts_that_were_cut_for_the_public_catalog_serve_the_detection_file(survey, det, rows, tmp_path):
    catalog = {
        "detectid": rows["detectid"],
        **HONEST["one large galaxy"](rows),
        "flux": np.ones(N) * units.Jy,
    }
    hetdex_cnn.write_cutouts(catalog, tmp_path / "public.h5", root=survey)
    assert hetdex_cnn.annotate(det, cutouts=tmp_path / "public.h5").good == N


def test_a_bare_list_does_not_join_cutouts_to_another_reduction(det, rows, cutouts, tmp_path):
    """get_spec2D stores no S/N and no weights, so they are taken from the detection file."""
    with tables.open_file(upstreams := shutil.copy(cutouts, tmp_path), "a") as h5:
        h5.remove_node("/CutoutInfo")
    assert np.isfinite(hetdex_cnn.get_cutouts(rows["detectid"], cutouts=upstreams, root=tmp_path).sn).all()
    with tables.open_file(det, "a") as h5:
        h5.root.Detections.cols.wave[:] += 100
    with pytest.raises(hetdex_cnn.InputError, match="other wavelengths"):
        hetdex_cnn.score(rows["detectid"], "synthetic-fibers", cutouts=upstreams, root=tmp_path)


def test_two_files_for_one_id_must_be_copies(tmp_path):
    image = np.random.default_rng(0).normal(size=(9, 100))
    (tmp_path / "old").mkdir()
    for folder in (tmp_path, tmp_path / "old"):
        np.save(folder / "3000000001.npy", image)
    assert len(hetdex_cnn.get_cutouts(tmp_path)) == 1
    np.save(tmp_path / "old/3000000001.npy", -image)
    with pytest.raises(hetdex_cnn.InputError, match="different cutouts with one id, 3000000001"):
        hetdex_cnn.get_cutouts(tmp_path)


def test_the_files_of_a_folder_share_their_mark_and_no_id(original, cutouts, tmp_path):
    shutil.copy(cutouts, tmp_path / "im2D_1.h5")
    second = shutil.copy(cutouts, tmp_path / "im2D_2.h5")
    with pytest.raises(hetdex_cnn.InputError, match="both hold the id 3000000000"):
        hetdex_cnn.get_cutouts(tmp_path)
    hetdex_cnn.write_cutouts(original, second, detectid=3_000_000_100, overwrite=True)
    assert hetdex_cnn.get_cutouts(tmp_path).simulated
    with tables.open_file(second, "a") as h5:
        del h5.root._v_attrs.hetdex_cnn_simulated
    with pytest.raises(hetdex_cnn.InputError, match="im2D_2.h5 is not marked as simulated"):
        hetdex_cnn.get_cutouts(tmp_path)
