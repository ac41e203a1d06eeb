"""A simulated field on two nights, judged from the files that are written."""

import json
from typing import NamedTuple

import numpy as np
import pytest
import tables
from astropy.table import Table, join
from blind_search import line_fluxes
from scipy.spatial import cKDTree

import hetdex_cnn
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.instrument.psf import TruePSF
from hetdex_cnn.survey import sky
from hetdex_cnn.synthetic.plan import SurveyPlan

FIXED = [b"hot_pixel", b"hot_column", b"charge_trap"]


class Night(NamedTuple):
    shot: np.void
    fibers: np.ndarray
    planted: Table


def _plan(seed, shots):
    return SurveyPlan(seed, hetdex_cnn.Conditions(), shots, sparse=True, visits=2)


def _has_both_kinds(seed):
    """Whether the first field is seen through one IFU, and the second through two."""
    return [_plan(seed, 4).shot(number).ifus_since for number in (1, 3)] == [0, 1]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    seed = next(filter(_has_both_kinds, range(100)))
    settings = {"density": 25, "artifact_fraction": 0.6, "lasting_faults": 0.5, "seeing": 1.5}
    folder = tmp_path_factory.mktemp("visits")
    return hetdex_cnn.simulate(folder, seed=seed, sparse=True, shots=4, visits=2, **settings).root


@pytest.fixture(scope="module")
def nights(root):
    planted, nights = Table.read(root / "planted.fits"), []
    for path in sorted(root.glob("hdr5/reduction/data/*.h5")):
        with tables.open_file(path) as h5:
            shot = h5.root.Shot[0]
            nights.append(
                Night(shot, h5.root.Data.Fibers.read(), planted[planted["shotid"] == shot["shotid"]])
            )
    return nights


def _offsets(rows, night):
    return sky.offsets(rows["ra"], rows["dec"], night.shot["ra"], night.shot["dec"])


def _among_fibers(rows, night):
    return cKDTree(_offsets(night.fibers, night)).query(_offsets(rows, night), 12)[0][:, -1] < 3


def _spectra(night, rows):
    """Per Å, as the fibres' recorded positions give them at the rows' true ones."""
    psf, spectra = TruePSF(night.shot["fwhm_virus"], night.shot["pa"]), []
    for place, wave in zip(_offsets(rows, night), rows["wave"], strict=True):
        shares = psf.shares(_offsets(night.fibers, night) - place, wave)
        spectra.append(shares @ night.fibers["calfib"] / 2 / (shares @ shares))
    return np.array(spectra)


def _shared(first, second, families):
    of_families = [night.planted[np.isin(night.planted["family"], families)] for night in (first, second)]
    return of_families[0], of_families[0][np.isin(of_families[0]["wave"], of_families[1]["wave"])]


@pytest.mark.parametrize("field", [0, 2])
def test_the_first_nights_lines_shine_in_the_second_nights_fibres(nights, field):
    first, second = nights[field : field + 2]
    assert first.shot["date"] != second.shot["date"]
    assert (first.shot["relflux_virus"] != second.shot["relflux_virus"]).all()
    lines = first.planted[first.planted["label"] == 1]
    lines = lines[_among_fibers(lines, second) & (lines["wave"] > 3800)]
    both = join(lines, second.planted, ["wave", "flux"])
    assert len(both) == len(lines) > 100
    assert sky.distance(sky.offsets(both["ra_1"], both["dec_1"], both["ra_2"], both["dec_2"])).max() < 0.01
    assert 0.5 < np.median(line_fluxes(_spectra(second, lines), lines) / lines["flux"]) < 1.3


def test_the_continuum_sources_are_the_same(nights):
    first, second = nights[2:]
    places = np.zeros(len(first.fibers), [("ra", "f8"), ("dec", "f8"), ("wave", "f8")])
    places["ra"], places["dec"], places["wave"] = first.fibers["ra"], first.fibers["dec"], 4500
    places = places[_among_fibers(places, first) & _among_fibers(places, second)][::3]
    levels = [np.median(_spectra(night, places), axis=1) for night in (first, second)]
    assert np.corrcoef(levels)[0, 1] > 0.6


def test_a_share_of_the_faults_stays_on_the_pixels_of_the_same_ifu(root, nights):
    first, second = nights[:2]
    assert np.array_equal(first.fibers["multiframe"], second.fibers["multiframe"])
    assert np.array_equal(first.fibers["trace"], second.fibers["trace"])
    faults, lasting = _shared(first, second, FIXED)
    assert 0.3 < len(lasting) / len(faults) < 0.7
    assert not len(_shared(first, second, [b"cosmic", b"meteor", b"sky_residual"])[1])

    def counts_at(night, rows):
        """The electrons in the fibres that lay nearest to the rows on the first night."""
        fibers = night.fibers[cKDTree(_offsets(first.fibers, first)).query(_offsets(rows, first))[1]]
        columns = np.abs(fibers["wavelength"] - rows["wave"][:, None]).argmin(axis=1)
        return fibers["sky_subtracted"][np.arange(len(rows)), columns].mean()

    passing = faults[~np.isin(faults["wave"], lasting["wave"])]
    assert counts_at(second, lasting) > 0.5 * counts_at(first, lasting) > 0
    assert counts_at(second, passing) < 0.5 * counts_at(first, passing)


def test_another_ifu_has_other_names_and_other_faults(nights):
    first, second = nights[2:]
    assert not np.isin(first.fibers["multiframe"], second.fibers["multiframe"]).any()
    assert not len(_shared(first, second, FIXED)[1])


def test_the_truth_has_every_night_and_the_record_says_how_many(root, nights):
    truth = Table.read(root / "truth.fits")
    assert set(truth["shotid"][truth["label"] == 1]) == {night.shot["shotid"] for night in nights}
    options = json.loads(json.loads((root / "simulation.json").read_text())["options"])
    assert (options["visits"], options["lasting_faults"]) == (2, 0.5)


def test_the_pointings_of_many_fields():
    shots = [_plan(1, 300).shot(number) for number in range(300)]
    assert len({shot.shotid // 1000 for shot in shots}) == 300
    assert np.std([shot.astrometric_error for shot in shots]) == pytest.approx(0.35, abs=0.05)
    pairs = list(zip(shots[::2], shots[1::2], strict=True))
    same = np.array([a.ifu_slot(0) == b.ifu_slot(0) for a, b in pairs])
    turn = np.abs([(a.pa - b.pa + 180) % 360 - 180 for a, b in pairs])
    assert 0.45 < same.mean() < 0.75 and turn[same].max() < 2 and np.median(turn[~same]) > 45
    for pair in pairs:  # even the farthest IFU returns to its sky
        a, b = (shot.coordinates(shot.on_sky(*shot.ifu_centre(77))) for shot in pair)
        assert sky.distance(sky.offsets(*a, *b)) < 9
    centres = [(shot.ra, shot.dec) for shot in shots[::2]]
    assert cKDTree(centres).query(centres, 2)[0][:, 1].min() > 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"visits": 2}, "sparse=True"),
        ({"visits": 2, "sparse": True, "cutouts": 10}, "no `cutouts=`"),
        ({"visits": 2, "sparse": True, "shots": 3}, "multiple of 2"),
        ({"visits": 0, "sparse": True}, "whole number"),
        ({"lasting_faults": 0.5, "sparse": True}, "visits=2"),
    ],
)
def test_visits_that_cannot_be_made_are_refused(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        hetdex_cnn.simulate(tmp_path / "survey", **settings)
    assert not list(tmp_path.iterdir())
