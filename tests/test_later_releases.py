"""What the survey's own files hold from hdr3 on, and the simulator's do not."""

import json
import shutil

import numpy as np
import pytest
import tables
from astropy.table import Table
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares

import hetdex_cnn
from hetdex_cnn import InputError
from hetdex_cnn.calibration.purity import SLICES, redshift_bin
from hetdex_cnn.forced.closure import is_free_of_refraction
from hetdex_cnn.forced.footprint import Footprint
from hetdex_cnn.forced.sites import ShotSky
from hetdex_cnn.injection.lines import draw_electrons
from hetdex_cnn.instrument.psf import PipelinePSF, with_refraction
from hetdex_cnn.survey.fibers import ShotFibers
from hetdex_cnn.survey.sky import direction, distance, offsets

DETECTIONS, SHOT_FILE = "hdr5/detect/detect_hdr5.h5", "hdr5/reduction/data/20240101v001.h5"
#: How far the atmosphere moves a source along the shot's position angle, in arcsec, at these Å.
REFRACTION = ([3500, 4000, 4500, 5000, 5500], [-0.74, -0.40, -0.08, 0.08, 0.20])


@pytest.fixture(scope="module")
def sky(tmp_path_factory):
    """One crowded IFU."""
    folder = tmp_path_factory.mktemp("sky")
    hetdex_cnn.simulate(folder, sparse=True, shots=1, ifus=1, density=40, noise_excess=1.25, seed=22)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def copy(sky, tmp_path):
    """A copy of the detection file, in a survey of its own."""
    (tmp_path / "hdr5/detect").mkdir(parents=True)
    (tmp_path / "hdr5/reduction").symlink_to(sky / "hdr5/reduction")
    return shutil.copyfile(sky / DETECTIONS, tmp_path / DETECTIONS)


def read(path, table):
    with tables.open_file(path) as h5:
        return h5.get_node(table).read()


def rewrite(path, table, **columns):
    with tables.open_file(path, "a") as h5:
        for name, values in columns.items():
            h5.get_node(table).modify_column(colname=name, column=values)


def pass_off_as_real(path):
    with tables.open_file(path, "a") as h5:
        del h5.root._v_attrs.hetdex_cnn_simulated


def renumber(path, first):
    shift = first - read(path, "/Detections")["detectid"].min()
    for table in ("/Detections", "/Fibers", "/Spectra"):
        rewrite(path, table, detectid=read(path, table)["detectid"] + shift)


def less_refraction(rows, sky):
    angle = np.radians(read(sky / SHOT_FILE, "/Shot")["pa"][0])
    shift = np.interp(rows["wave"], *REFRACTION) / 3600
    ra = rows["ra"] - shift * np.sin(angle) / np.cos(np.radians(rows["dec"]))
    return {"ra": ra, "dec": rows["dec"] - shift * np.cos(angle)}


def inject(source, name, n=5):
    summary = hetdex_cnn.inject(source, source.with_name(name), n=n, jobs=1)
    return source.with_name(name), summary.notes


@pytest.mark.parametrize(("detectid", "tolerance"), [(2100744791, 1e-4), (3001001637, 5e-4)])
def test_a_real_detections_weights_follow_its_releases_convention_and_not_the_other(
    real, detectid, tolerance
):
    fibers = Table.read(real / "detection_fibers.csv")
    fibers = fibers[fibers["detectid"] == detectid]
    ra, dec = (np.array(fibers[name], np.float32).astype(float) for name in ("ra", "dec"))

    def place(arcsec):
        return ra[0] + arcsec[0] / 3600, dec[0] + arcsec[1] / 3600

    middle = 3600 * np.array([ra.mean() - ra[0], dec.mean() - dec[0]])
    listed = place(
        least_squares(
            lambda at: distance(offsets(ra, dec, *place(at))) - fibers["distance"], middle, diff_step=1e-3
        ).x
    )
    # The position angle is that of the IFU's x axis, which one dither's fibres show.
    first = fibers["expnum"] == 1
    in_ifu = np.column_stack([fibers["x_ifu"], fibers["y_ifu"], np.ones(len(fibers))])
    east, north = np.linalg.lstsq(in_ifu[first], offsets(ra, dec, *listed)[first], rcond=None)[0][0]
    refracted = with_refraction(*listed, fibers["wavein"][0], np.degrees(np.arctan2(east, north)))

    psf = PipelinePSF(fibers["fwhm_virus"][0], 0)
    misses = [
        np.sqrt(np.mean((psf.shares(offsets(ra, dec, *centre)) - fibers["weight"]) ** 2))
        for centre in (listed, refracted)
    ]
    own, other = misses[::-1] if is_free_of_refraction(detectid, simulated=False) else misses
    assert own < tolerance and other > 3e-3


def test_the_closure_test_finds_positions_that_are_free_of_refraction_and_trials_follow(sky, copy):
    plain, (note,) = inject(copy, "plain.h5", n=300)
    assert note.endswith("its positions include refraction")
    rewrite(copy, "/Detections", **less_refraction(read(copy, "/Detections"), sky))
    free, (note,) = inject(copy, "free.h5", n=300)
    assert note.endswith("its positions are free of refraction")
    assert_allclose(read(free, "/Closure")["sn"], 1, atol=0.01)

    def blue_offset(path):
        """How far along the position angle the blue trials are listed from where they were planted."""
        rows = read(path, "/Injections")
        rows = rows[(rows["sn"] > 6) & (rows["true_wave"] < 4000)]
        apart = offsets(rows["ra"], rows["dec"], rows["true_ra"], rows["true_dec"])
        return np.median(apart @ direction(read(sky / SHOT_FILE, "/Shot")["pa"][0]))

    assert blue_offset(free) - blue_offset(plain) == pytest.approx(0.57, abs=0.35)


def test_the_detections_overrule_the_releases_default(copy):
    renumber(copy, 3_000_000_001)
    pass_off_as_real(copy)
    assert inject(copy, "trials.h5")[1][0].endswith("its positions include refraction")


@pytest.mark.parametrize(("first_id", "found"), [(2_100_000_001, "include"), (4_000_000_001, "are free of")])
def test_where_no_detection_can_tell_the_releases_default_holds(copy, first_id, found):
    rows = read(copy, "/Detections")
    rewrite(copy, "/Detections", shotid=rows["shotid"] + (np.abs(rows["wave"] - 4750) > 100))
    renumber(copy, first_id)
    pass_off_as_real(copy)
    summary = hetdex_cnn.inject(copy, copy.with_name("trials.h5"), n=5, shotid=rows["shotid"][0], jobs=1)
    assert f"positions {found} refraction, by the release's default" in summary.notes[0]


@pytest.mark.parametrize("cause", ["weight that lies in other fibres", "median distance of S/N"])
def test_a_release_that_differs_in_one_range_of_wavelength_is_refused(copy, cause):
    rows, fibers = read(copy, "/Detections"), read(copy, "/Fibers")
    if "weight" in cause:
        is_red = fibers["wavein"] > 5000
        rewrite(copy, "/Fibers", weight=np.where(is_red, np.sqrt(fibers["weight"]), fibers["weight"]))
    else:
        rewrite(copy, "/Detections", sn=rows["sn"] * np.where(rows["wave"] > 5000, 2, 1))
    with pytest.raises(InputError, match=f"{cause}.* from 5000 to 5540 Å"):
        inject(copy, "trials.h5")


@pytest.mark.parametrize("shifts", [(0.33, -0.67), (1.0, -1.5)])
def test_amplifiers_wavelength_shifts_change_neither_the_gain_nor_the_planted_line(sky, tmp_path, shifts):
    shifted = shutil.copyfile(sky / SHOT_FILE, tmp_path / "20240101v001.h5")
    with tables.open_file(shifted) as h5:
        wavelength, amplifier = (h5.root.Data.Fibers.col(name) for name in ("wavelength", "multiframe"))
    shift = np.where(np.char.endswith(amplifier, b"L"), *shifts)
    rewrite(shifted, "/Data/Fibers", wavelength=wavelength - shift[:, None])
    rows = read(sky / DETECTIONS, "/Detections")
    rows = rows[np.abs(rows["wave"] - 4500) < 900][:40]

    def planted(path):
        """The fibres' gains, and each line's flux and centre in the spectra."""
        with ShotFibers(path) as file:
            view = ShotSky(file)
            sites = view.sites(*(rows[name].astype(float) for name in ("ra", "dec", "wave")), 3.5)
            raw = view.raw_patches(sites)
            footprint = Footprint.read(file, sites, raw)
            flux, width = np.full(len(rows), 1e4), np.full(len(rows), 3.0)
            stamps = draw_electrons(view, sites, footprint, flux, width, np.random.default_rng(0))
            added = (footprint.spectra_with(stamps).flux - raw.flux).sum(axis=1)
        return footprint.gain[:, 0], added.sum(axis=1), (added * raw.wave).sum(axis=1) / added.sum(axis=1)

    (gain, flux, centre), (true_gain, true_flux, true_centre) = planted(shifted), planted(sky / SHOT_FILE)
    shifted.unlink()
    assert np.quantile(np.abs(gain / true_gain - 1), 0.9) < 0.02
    assert np.quantile(np.abs(flux / true_flux - 1), 0.9) < 0.02
    assert np.quantile(np.abs(centre - true_centre), 0.9) < 0.15


def test_a_position_gets_an_id_of_hdr21_only_in_a_shot_that_no_later_release_has(copy, tmp_path):
    (tmp_path / "hdr2.1/detect").mkdir(parents=True)
    old = shutil.copyfile(copy, tmp_path / "hdr2.1/detect/detect_hdr2.1.h5")
    renumber(old, 2_100_000_001)
    rows = read(copy, "/Detections")
    apart = distance(offsets(rows["ra"][:, None], rows["dec"][:, None], rows["ra"], rows["dec"]))
    is_single = ((apart < 6) & (np.abs(rows["wave"][:, None] - rows["wave"]) < 15)).sum(axis=1) == 1
    brightest = np.argsort(-rows["sn"] * is_single)[:5]

    def ids():
        return hetdex_cnn.score(Table(rows[brightest])["ra", "dec", "wave"], root=tmp_path, jobs=1)[
            "detectid"
        ]

    # The current release has each line a little farther off, and lacks the first.
    wave = np.where(np.arange(len(rows)) == brightest[0], 3000, rows["wave"])
    rewrite(copy, "/Detections", dec=rows["dec"] + 0.3 / 3600, wave=wave)
    assert ids().tolist() == [-999, *rows["detectid"][brightest[1:]]]
    rewrite(copy, "/Detections", shotid=rows["shotid"] + 1)
    assert_array_equal(ids(), read(old, "/Detections")["detectid"][brightest])


def test_trials_spectra_are_corrected_by_the_surveys_shared_table_or_not_written(copy, tmp_path):
    uncorrected = read(inject(copy, "simulated.h5", n=20)[0], "/Spec1D")
    pass_off_as_real(copy)
    without, notes = inject(copy, "without.h5", n=20)
    assert "wdcor.txt" in notes[-1] and not read(without, "/Spec1D")["spec1D"].any()

    (folder := tmp_path / "hdrX/software/hetdex_api/known_issues/hdr3").mkdir(parents=True)
    factor = np.linspace(0.8, 1.3, 1036)
    np.savetxt(folder / "wdcor.txt", np.c_[3470 + 2 * np.arange(1036), factor])
    corrected = read(inject(copy, "corrected.h5", n=20)[0], "/Spec1D")
    for name in ("spec1D", "spec1D_err"):
        assert uncorrected[name].any()
        assert_allclose(corrected[name], uncorrected[name] / factor, rtol=1e-6)


def test_a_release_keeps_the_surveys_whole_range_and_the_outermost_slices_take_its_ends(tmp_path):
    wave = np.array([3490, 3510, 3520, 4500, 5480, 5496, 5510])
    z = wave / 1215.67 - 1
    rows = Table({"detectid": 5 * 10**9 + np.arange(7), "wave": wave, "z_hetdex": z, "cnn_score": [0.9] * 7})
    hetdex_cnn.make_release(rows, tmp_path / "out")
    assert Table.read(tmp_path / "out/catalog.fits")["wave"].tolist() == wave[1:-1].tolist()
    cuts = json.loads((tmp_path / "out/release.json").read_text())["cuts"]
    assert {"cut": "z from 1.88 to 3.52", "applied": True, "rows": 5} in cuts
    taken = [[int(w) for w in wave[np.isin(redshift_bin(z), np.r_[span])]] for span in SLICES.values()]
    assert taken == [[3510, 3520], [], [4500], [5480, 5496]]
