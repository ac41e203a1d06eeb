"""Any position, the closure test, planted lines and what is made of them, on one simulated IFU."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import foreign_files
import numpy as np
import pytest
import tables
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.table import Table
from numpy.testing import assert_allclose, assert_array_equal
from twins import twin_light

import hetdex_cnn
from hetdex_cnn import InputError, Status
from hetdex_cnn.forced.positions import measure_positions
from hetdex_cnn.injection import inject as injection_run
from hetdex_cnn.instrument.limits import flux_limit

SHOT = 20240101001
DETECTIONS, SHOT_FILE = "hdr5/detect/detect_hdr5.h5", "hdr5/reduction/data/20240101v001.h5"


@pytest.fixture(scope="module")
def sky(tmp_path_factory):
    """One crowded IFU, with more noise than its errors allow."""
    folder = tmp_path_factory.mktemp("sky")
    hetdex_cnn.simulate(folder, sparse=True, shots=1, ifus=1, density=40, noise_excess=1.25, seed=21)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def catalog(sky):
    with tables.open_file(sky / DETECTIONS) as h5:
        return Table(h5.root.Detections.read())


@pytest.fixture(scope="module")
def injected(sky):
    before = (sky / SHOT_FILE).stat()
    hetdex_cnn.inject(sky / DETECTIONS, sky / "injected.h5", n=1200, jobs=1)
    assert (sky / SHOT_FILE).stat().st_mtime_ns == before.st_mtime_ns
    return sky / "injected.h5"


@pytest.fixture(scope="module")
def trials(injected):
    return read_trials(injected)


def read_trials(path):
    with tables.open_file(path) as h5:
        return h5.root.Injections.read()


def places(table, prefix=""):
    return SkyCoord(table[f"{prefix}ra"].astype(float), table[f"{prefix}dec"].astype(float), unit="deg")


@pytest.fixture
def copy(sky, tmp_path):
    """The survey again, with a detection file of its own."""
    (tmp_path / "hdr5/detect").mkdir(parents=True)
    (tmp_path / "hdr5/reduction").symlink_to(sky / "hdr5/reduction")
    shutil.copyfile(sky / DETECTIONS, tmp_path / DETECTIONS)
    return tmp_path


@contextlib.contextmanager
def changed(path, table, column, change):
    """A column of a table, changed for a while."""
    with tables.open_file(path, "a") as h5:
        original = h5.get_node(table).col(column)
        h5.get_node(table).modify_column(column=change(original.copy()), colname=column)
    try:
        yield
    finally:
        with tables.open_file(path, "a") as h5:
            h5.get_node(table).modify_column(column=original, colname=column)


def test_the_catalogs_own_positions_give_its_rows_back(sky, catalog, run, tmp_path):
    shuffled = catalog[np.random.default_rng(0).permutation(len(catalog))[:120]]
    shuffled["ra", "dec", "wave"].write(tmp_path / "positions.csv")
    run("score", tmp_path / "positions.csv", "--root", sky, "-o", tmp_path / "forced.fits")
    forced, listed = (
        Table.read(tmp_path / "forced.fits"),
        hetdex_cnn.score(sky / DETECTIONS, detectid=shuffled["detectid"]),
    )
    assert forced.colnames[:11] == [
        "row",
        "shotid",
        "ra",
        "dec",
        "wave",
        "sn",
        "flux",
        "linewidth",
        "cnn_score",
        "cnn_status",
        "detectid",
    ]
    assert_array_equal(forced["row"], np.arange(120))
    assert_allclose(forced["wave_input"], shuffled["wave"], rtol=1e-6)
    assert set(forced["shotid"]) == {SHOT}
    assert np.mean(forced["detectid"] == shuffled["detectid"]) > 0.97
    assert np.median(np.abs(forced["sn"] / shuffled["sn"] - 1)) < 0.005
    assert np.nanmedian(np.abs(forced["cnn_score"] - listed["cnn_score"])) < 0.005
    assert forced.meta["SIMULATE"]


def test_refinement_finds_a_line_from_beside_it(sky, catalog):
    bright = catalog[catalog["sn"] > 6.5]
    beside = places(bright).directional_offset_by(np.arange(len(bright)) * units.rad, 0.7 * units.arcsec)
    table = Table({"position": beside, "wavelength": (bright["wave"] + 2.5) / 10 * units.nm})
    refined, fixed = (hetdex_cnn.score(table, root=sky, refine=refine) for refine in (True, False))
    assert np.median(places(refined).separation(places(bright)).arcsec) < 0.1
    assert_allclose(places(fixed).separation(beside).arcsec, 0, atol=1e-6)
    assert np.median(refined["sn"] / bright["sn"]) > 0.99 > 0.93 > np.median(fixed["sn"] / bright["sn"])


def test_blank_sky_is_scored_and_has_no_signal(sky, trials):
    blank = trials[trials["kind"] == b"line"][:200]
    table = {"ra": blank["true_ra"], "dec": blank["true_dec"], "wave": blank["true_wave"]}
    forced = hetdex_cnn.score(table, root=sky, refine=False)
    assert np.mean(np.isfinite(forced["cnn_score"] + forced["sn"])) > 0.9
    assert np.mean(forced["sn"] < 0) > 0.15
    pull = forced["flux"] / forced["flux_err"]
    assert abs(np.nanmedian(pull)) < 0.4  # four errors of the median
    assert 1.0 < np.nanstd(pull) < 1.7  # this sky's noise is 1.25 times its errors
    assert np.nanmax(np.abs(forced["wave"] - blank["true_wave"])) < 0.01
    assert set(forced["detectid"]) == {-999}
    assert not np.any(forced["cnn_status"][forced["sn"] < 4.8] & Status.UNFAMILIAR)


def test_a_bad_position_costs_its_own_row(sky, catalog, caplog):
    ra, dec, wave = (float(catalog[name][np.argmax(catalog["sn"])]) for name in ("ra", "dec", "wave"))
    table = {
        "ra": [ra, ra + 0.05, ra + 3, np.nan, ra, ra, ra, ra],
        "dec": [dec] * 8,
        "wave": [wave, wave, wave, wave, 6000, 3477, wave, wave],
        "shotid": ["", "", "", "", "", "", "20240101v001", "20240101v009"],
    }
    forced = hetdex_cnn.score(table, root=sky)
    missing, blank = Status.MISSING, Status.BLANK
    assert (forced["cnn_status"] & 15).tolist() == [
        0,
        missing,
        missing,
        missing,
        missing,
        blank,
        0,
        Status.NO_SHOT,
    ]
    assert forced["shotid"].tolist() == [SHOT, -999, -999, -999, -999, SHOT, SHOT, SHOT + 8]
    assert (
        np.isfinite(forced["cnn_score"]).tolist()
        == np.isfinite(forced["sn"]).tolist()
        == [1, 0, 0, 0, 0, 0, 1, 0]
    )
    assert "20240101v009.h5" in caplog.text
    with pytest.raises(InputError, match="blind search"):
        hetdex_cnn.score(table, root=sky, add="prob")
    with pytest.raises(InputError, match="must be in Å"):
        hetdex_cnn.score(table | {"wave": [450.0] * 8}, root=sky)


def test_every_covering_shot_gets_a_row(sky, catalog, tmp_path):
    for name in ("20240101v001.h5", "20230505v017.h5"):
        (tmp_path / name).symlink_to(sky / SHOT_FILE)
    forced = hetdex_cnn.score(catalog["ra", "dec", "wave"][:3], shots=tmp_path, where="wave > 0")
    assert list(zip(forced["row"], forced["shotid"], strict=True)) == [
        (row, shot) for row in range(3) for shot in (20230505017, SHOT)
    ]
    assert len(hetdex_cnn.score(catalog["ra", "dec", "wave"][:3], shots=tmp_path, shotid=SHOT)) == 3


def test_a_shot_without_spectra_is_named(sky, catalog, run, tmp_path):
    catalog["ra", "dec", "wave"][:3].write(tmp_path / "positions.ecsv")
    with changed(sky / SHOT_FILE, "/Data/Fibers", "calfibe", np.zeros_like):
        outcome = run(
            "score", tmp_path / "positions.ecsv", "--root", sky, "-o", tmp_path / "out.fits", status=3
        )
        assert "20240101v001.h5 has no spectra" in outcome.err
        with pytest.raises(InputError, match="20240101v001.h5 has no spectra"):
            hetdex_cnn.inject(sky / DETECTIONS, tmp_path / "trials.h5", jobs=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.fits", "positions.ecsv"]


@pytest.fixture(scope="module")
def bare_shot(sky):
    return foreign_files.read_columns(sky / SHOT_FILE, foreign_files.SHOT_COLUMNS)


@pytest.fixture
def foreign(sky, tmp_path):
    """Write a shot beside a bare detection file, with no survey file, and return their root."""

    def foreign(shot):
        detections = foreign_files.read_columns(sky / DETECTIONS, foreign_files.DETECTION_COLUMNS)
        foreign_files.write_tables(tmp_path / DETECTIONS, detections)
        foreign_files.write_tables(tmp_path / SHOT_FILE, shot)
        return tmp_path

    yield foreign
    shutil.rmtree(tmp_path / "hdr5")


def test_another_programs_files_give_the_same_fits(sky, catalog, bare_shot, foreign):
    rng = np.random.default_rng(0)
    root = foreign(foreign_files.take_rows(bare_shot, rng.permutation(12 * 112), rng.permutation(12)))
    positions = catalog["ra", "dec", "wave"][:20]
    ours, theirs = (hetdex_cnn.score(positions, "synthetic", root=folder) for folder in (sky, root))
    assert_array_equal(theirs["detectid"], ours["detectid"])
    for name in ("sn", "cnn_score"):
        assert_allclose(theirs[name], ours[name], atol=1e-4)
    (card,) = hetdex_cnn.check(at=list(positions[0]), model="synthetic", root=root)
    assert card.sn == pytest.approx(ours["sn"][0], rel=1e-4)


def test_lines_are_planted_in_a_shot_that_holds_only_some_amplifiers(bare_shot, foreign):
    fibers, images = (
        np.char.endswith(bare_shot[where]["multiframe"], b"L") for where in ("Data/Fibers", "Data/Images")
    )
    root = foreign(foreign_files.take_rows(bare_shot, fibers, images))
    summary = hetdex_cnn.inject(root / DETECTIONS, root / "trials.h5", n=40, jobs=1)
    assert "1.000, 1.000, 1.000 times ours" in summary.notes[0]
    assert summary.rows == 40
    assert summary.good > 5


@pytest.mark.parametrize(
    ("where", "column", "change", "cause"),
    [
        ("Shot", "pa", lambda pa: pa * np.nan, "no valid pa"),
        ("Data/Images", None, lambda values: values[:6], "12 frames, but /Data/Images holds only 6"),
        ("Data/FiberIndex", None, lambda values: values[::-1], "does not match /Data/Fibers row for row"),
        ("Data/FiberIndex", "fiber_id", lambda ids: ids[::-1], "lacks fibres of each"),
    ],
)
def test_a_shot_that_would_lose_its_trials_is_refused(bare_shot, foreign, where, column, change, cause):
    table = {
        name: change(values) if column in (None, name) else values
        for name, values in bare_shot[where].items()
    }
    root = foreign(bare_shot | {where: table})
    with pytest.raises(InputError, match=cause):
        hetdex_cnn.inject(root / DETECTIONS, root / "trials.h5", n=40, jobs=1)


def test_spectra_agree_with_hetdex_apis_get_spectra(sky, catalog, upstream_python, tmp_path):
    bright = catalog[np.argsort(-catalog["sn"])[:8]]
    np.savetxt(tmp_path / "positions.txt", np.column_stack([bright["ra"], bright["dec"]]))
    words = [
        upstream_python,
        Path(__file__).parent / "upstream/get_spectra.py",
        sky / "hdr5",
        "positions.txt",
    ]
    subprocess.run(words, cwd=tmp_path, env={**os.environ, "HOME": str(tmp_path)}, check=True)
    theirs = np.load(tmp_path / "spectra.npz")
    ours = measure_positions(bright["ra"], bright["dec"], bright["wave"], root=sky, refine=False).spectrum
    pair = np.nan_to_num([ours[theirs["row"]], theirs["flux"]])[..., 300:1000].reshape(2, -1)
    assert np.corrcoef(pair)[0, 1] > 0.9
    assert pair[0] @ pair[1] / (pair[0] @ pair[0]) == pytest.approx(1.03, abs=0.07)


def test_a_smooth_offset_puts_the_trials_on_the_catalogs_scale(copy, catalog):
    hetdex_cnn.inject(copy / DETECTIONS, copy / "plain.h5", n=60, jobs=1)
    with changed(
        copy / DETECTIONS, "/Detections", "sn", lambda sn: sn * (1.06 + (catalog["wave"] - 4500) / 2e4)
    ):
        summary = hetdex_cnn.inject(copy / DETECTIONS, copy / "scaled.h5", n=60, jobs=1)
    plain, scaled = read_trials(copy / "plain.h5"), read_trials(copy / "scaled.h5")
    assert_allclose(scaled["sn"], plain["sn"] * (1.06 + (plain["wave"] - 4500) / 2e4), rtol=3e-3)
    assert "1.020, 1.060, 1.100 times ours" in summary.notes[0]
    with tables.open_file(copy / "scaled.h5") as h5:
        assert_allclose(h5.root.Closure.col("sn"), [1.025, 1.048, 1.072, 1.097], atol=0.012)
        for name in ("flux", "linewidth", "weight", "spectrum", "frames"):
            assert_allclose(h5.root.Closure.col(name), 1, atol=0.01)


def test_trials_on_hdr3s_edge_fibres_lose_what_its_detections_do(copy):
    hetdex_cnn.inject(copy / DETECTIONS, copy / "hdr5.h5", n=60, jobs=1)
    with contextlib.ExitStack() as stack:
        for table in ("/Detections", "/Fibers", "/Spectra"):
            stack.enter_context(changed(copy / DETECTIONS, table, "detectid", lambda ids: ids - 2 * 10**9))
        hetdex_cnn.inject(copy / DETECTIONS, copy / "hdr3.h5", n=60, jobs=1)
    ratio = read_trials(copy / "hdr5.h5")["sn"] / read_trials(copy / "hdr3.h5")["sn"]
    lowered = np.isclose(ratio, 1.07)
    assert 0 < lowered.mean() < 0.35
    assert_allclose(ratio[~lowered & np.isfinite(ratio)], 1)


@pytest.mark.parametrize(
    ("table", "column", "change", "cause"),
    [
        ("/Detections", "sn", lambda sn: sn * (1 + 0.1 * np.sin(np.arange(len(sn)))), "scatter of S/N"),
        ("/Fibers", "weight", np.sqrt, "weight that lies in other fibres"),
        ("/Spectra", "spec1d", lambda flux: np.roll(flux, 1, axis=1), "spectra's difference"),
    ],
)
def test_a_release_that_the_recipe_does_not_reproduce_is_refused(copy, table, column, change, cause):
    with changed(copy / DETECTIONS, table, column, change), pytest.raises(InputError, match=cause):
        hetdex_cnn.inject(copy / DETECTIONS, copy / "trials.h5", jobs=1)
    assert [path.name for path in copy.iterdir()] == ["hdr5"]


def test_trial_lines_span_their_ranges_and_keep_clear_of_sources(trials, catalog):
    planted = trials[trials["kind"] == b"line"]
    assert len(planted) == 1200
    assert len(set(trials["detectid"])) == len(trials)
    brightness = planted["true_flux"] / flux_limit(
        planted["noise"], planted["true_wave"], planted["true_linewidth"]
    )
    assert 0.3 <= np.nanmin(brightness) < 0.31
    assert 19 < np.nanmax(planted["sn"]) < 33
    assert np.histogram(planted["true_wave"], 10, (3500, 5500))[0].min() > 80
    assert planted["detected"][brightness < 0.6].mean() < 0.1
    assert planted["detected"][brightness > 2].mean() > 0.8
    assert planted["sn"][planted["detected"] == 1].min() >= 4.8
    trial, line, _, _ = places(catalog).search_around_sky(places(planted, "true_"), 5.99 * units.arcsec)
    assert np.abs(planted["true_wave"][trial] - catalog["wave"][line]).min() > 100


def test_no_trial_lies_on_a_continuum_source(sky, catalog, tmp_path):
    with tables.open_file(sky / SHOT_FILE) as h5:
        fibers, error = h5.root.Data.FiberIndex.read(), h5.root.Data.Fibers.col("calfibe")
    lit = (fibers["fibidx"] % 16 == 0) & (fibers["expnum"] == 1) & error.any(axis=1)
    with changed(sky / SHOT_FILE, "/Data/Fibers", "calfib", lambda flux: flux + 0.5 * error * lit[:, None]):
        hetdex_cnn.inject(sky / DETECTIONS, tmp_path / "trials.h5", n=60, jobs=1)
    nearest = places(read_trials(tmp_path / "trials.h5"), "true_").match_to_catalog_sky(places(fibers[lit]))[
        1
    ]
    assert nearest.arcsec.min() > 2.99


def test_no_trial_lies_near_a_catalogued_continuum_source(copy, catalog):
    stars = {name: np.array(catalog[name][:8]) for name in ("detectid", "shotid", "ra", "dec")}
    foreign_files.write_tables(copy / "hdr5/detect/continuum_sources.h5", {"Detections": stars})
    hetdex_cnn.inject(copy / DETECTIONS, copy / "trials.h5", n=60, jobs=1)
    planted = places(read_trials(copy / "trials.h5"), "true_")
    assert planted.match_to_catalog_sky(places(stars))[1].arcsec.min() > 5.99


def test_a_run_that_makes_no_trial_is_refused(copy, bare_shot):
    stars = {name: bare_shot["Data/FiberIndex"][name] for name in ("ra", "dec")}
    stars |= {"detectid": np.arange(len(stars["ra"])), "shotid": np.full(len(stars["ra"]), SHOT)}
    foreign_files.write_tables(copy / "hdr5/detect/continuum_sources.h5", {"Detections": stars})
    with pytest.raises(InputError, match="No trial could be made.*no blank sky"):
        hetdex_cnn.inject(copy / DETECTIONS, copy / "trials.h5", n=5, jobs=1)
    assert [path.name for path in copy.iterdir()] == ["hdr5"]


def test_planted_lines_are_as_bright_as_the_skys_own(sky):
    theirs, ours = twin_light(sky / SHOT_FILE, Table.read(sky / "planted.fits")).sum(axis=-1)
    assert_allclose(ours, theirs, rtol=0.08)  # 3.5 times the noise of this one IFU


def test_bright_trials_are_fitted_as_they_were_planted(trials):
    bright = trials[(trials["detected"] == 1) & (trials["true_flux"] > 10 * trials["noise"])]
    middle = bright[np.abs(bright["wave"] - 4700) < 500]
    assert np.median(middle["flux"] / middle["true_flux"]) == pytest.approx(1, abs=0.06)
    assert np.median(bright["linewidth"] / np.hypot(bright["true_linewidth"], 0.8)) == pytest.approx(
        1, abs=0.05
    )


def test_blue_light_is_moved_towards_the_zenith(trials, bare_shot):
    blue = trials[(trials["kind"] == b"line") & (trials["sn"] > 7) & (trials["true_wave"] < 3900)]
    true, fitted = places(blue, "true_"), places(blue)
    from_zenith = true.position_angle(fitted) - (bare_shot["Shot"]["pa"][0] + 180) * units.deg
    assert np.median(true.separation(fitted).arcsec * np.cos(from_zenith).value) == pytest.approx(
        0.4, abs=0.25
    )


def test_a_trial_adds_its_line_and_nothing_else(sky, injected, trials):
    """A trial's cutout less that of the untouched sky is its line alone, and so is its spectrum's."""
    rows = trials[(trials["kind"] == b"line") & (trials["detected"] == 1) & (trials["sn"] > 9)]
    rows = rows[(rows["linewidth"] < 5) & (rows["wave"] > 3600) & (rows["wave"] < 5400)]
    untouched = measure_positions(rows["ra"], rows["dec"], rows["wave"], root=sky, refine=False)
    added = hetdex_cnn.get_cutouts(injected, rows["detectid"]).images - untouched.cutouts.images
    same_centre = np.abs(added[..., :25]).max(axis=(1, 2)) < 0.01
    assert same_centre.mean() > 0.3
    stack = added[same_centre].sum(axis=0)
    assert stack.min() > -0.1
    assert stack[:7].sum(axis=1) @ np.arange(7) / stack[:7].sum() == pytest.approx(2.95, abs=0.15)
    assert stack.sum(axis=0) @ np.arange(100) / stack.sum() == pytest.approx(50, abs=0.3)
    with tables.open_file(injected) as h5:
        stored = h5.root.Spec1D.read()
    stored = stored[np.searchsorted(stored["detectid"], rows["detectid"])]
    assert np.nanmedian(
        2 * (stored["spec1D"] - untouched.spectrum).sum(axis=1) / rows["flux"]
    ) == pytest.approx(1, abs=0.06)
    assert np.nanmedian((stored["spec1D_err"] / untouched.spectrum_err).max(axis=1)) > 1.03


def test_every_command_reads_the_detected_trials(injected, trials):
    scores = hetdex_cnn.score(injected, "synthetic-fibers")
    assert_array_equal(scores["detectid"], trials["detectid"][trials["detected"] == 1])
    assert np.median(scores["cnn_score"]) > 0.6


def test_a_killed_run_resumes_and_a_seed_repeats_on_any_workers(sky, tmp_path, monkeypatch):
    monkeypatch.setattr(injection_run, "_TRIALS_PER_TASK", 15)

    def kill(done, total):
        if done >= 30:
            raise KeyboardInterrupt

    def inject(name, **options):
        return hetdex_cnn.inject(sky / DETECTIONS, tmp_path / name, n=45, **{"jobs": 1, "seed": 3, **options})

    with pytest.raises(KeyboardInterrupt):
        inject("resumed.h5", progress=kill)
    assert not (tmp_path / "resumed.h5").exists()
    assert inject("resumed.h5").reused == 30
    inject("workers.h5", jobs=2)
    inject("other.h5", seed=4)
    resumed, workers, other = (
        read_trials(tmp_path / f"{name}.h5") for name in ("resumed", "workers", "other")
    )
    assert resumed.tobytes() == workers.tobytes()
    assert not set(resumed["true_wave"]) & set(other["true_wave"])
    assert len(list(tmp_path.iterdir())) == 3


def test_a_crowded_ifu_is_read_once_and_gives_the_same_trials(sky, tmp_path, monkeypatch):
    hetdex_cnn.inject(sky / DETECTIONS, tmp_path / "held.h5", n=90, jobs=1)
    monkeypatch.setattr("hetdex_cnn.injection.lines._WORTH_HOLDING", 1000)
    hetdex_cnn.inject(sky / DETECTIONS, tmp_path / "read.h5", n=90, jobs=1)
    held, read = (hetdex_cnn.get_cutouts(tmp_path / name, fibers=True) for name in ("held.h5", "read.h5"))
    assert len(held) > 15
    assert_array_equal(held.fibers, read.fibers)


def test_inject_refuses_what_it_cannot_use(sky, injected, tmp_path):
    for source, options, cause in [
        (injected, {}, "whole shots"),
        (sky / DETECTIONS, {"where": "sn > 1000"}, "No row is selected"),
        (sky / DETECTIONS, {"n": 0}, "from 1 to"),
        (sky / DETECTIONS, {"n": 10**9}, "2,000,000"),
        (sky / DETECTIONS, {"n": True}, "whole number"),
    ]:
        with pytest.raises(InputError, match=cause):
            hetdex_cnn.inject(source, tmp_path / "trials.h5", **options)
    with pytest.raises(hetdex_cnn.OutputError, match="input"):
        hetdex_cnn.inject(sky / DETECTIONS, sky / DETECTIONS, overwrite=True)
    assert not list(tmp_path.iterdir())


def test_completeness_follows_the_scores_of_the_trials(injected, trials, run, tmp_path):
    outcome = run("completeness", injected, "-o", tmp_path / "cut", "--threshold", 0.6)
    assert "advised" in outcome.err
    kept = hetdex_cnn.load_completeness(tmp_path / "cut")
    rows = trials[(trials["kind"] == b"line") & (trials["detected"] == 1)]
    passes = np.asarray(hetdex_cnn.score(injected, detectid=rows["detectid"])["cnn_score"] >= 0.6)
    flux, f50 = (
        1e-17 * rows["true_flux"],
        1e-17 * flux_limit(rows["noise"], rows["true_wave"], rows["true_linewidth"]),
    )
    share = kept(flux, f50, rows["true_wave"], rows["true_linewidth"], rows["seeing"])
    for part in (flux < 1.1 * f50, flux > 1.6 * f50):
        assert share[part].mean() == pytest.approx(passes[part].mean(), abs=0.04)
    assert kept(2.5e-16, 1e-16, 4500) > kept(0.7e-16, 1e-16, 4500) + 0.2
    assert kept.detected(1e-16, 1e-16, 4500) == pytest.approx(0.55, abs=0.2)
    assert kept.meta["closure"][0]["release"] == "hdr5"
    page = (tmp_path / "cut/report.html").read_text()
    assert all(word in page for word in ("luminosity function", "Closure test", "imulated"))
    for arguments, cause in [((12, 1e-16, 4500), "units differ"), ((1e-16, 1e-16, 450), "must be in Å")]:
        with pytest.raises(InputError, match=cause):
            kept(*arguments)
    assert kept(1e-16, 999, [4000, 5000]).shape == (2,)
    assert kept(1e-19 * units.W / units.m**2, 1e-16, 450 * units.nm) == pytest.approx(kept(1, 1, 4500))


def test_completeness_refuses_what_it_cannot_use(sky, injected, tmp_path):
    for source, options, cause in [
        (sky / DETECTIONS, {"threshold": 0.5}, "not written by `inject`"),
        (injected, {"threshold": 50}, "0 to 1"),
        (injected, {"threshold": 0.5, "weights": True}, "no use"),
        (injected, {"threshold": 0.5, "sn_cut": 10}, "too few detected lines"),
    ]:
        with pytest.raises(InputError, match=cause):
            hetdex_cnn.completeness(source, tmp_path / "cut", **options)
    with pytest.raises(InputError, match="not written by `completeness`"):
        hetdex_cnn.load_completeness(sky / "truth.fits")
    assert not list(tmp_path.iterdir())


def test_a_fitted_curve_and_its_errors_match_a_known_one():
    from hetdex_cnn.injection.function import SmoothShare

    def draw(n):
        values = {
            "brightness": 0.5 * 10 ** rng.random(n),
            "wave": rng.uniform(3500, 5500, n),
            "linewidth": rng.uniform(2.3, 9, n),
            "seeing": rng.uniform(1.3, 2.4, n),
        }
        strength = values["brightness"] ** 2 * (values["wave"] / 4500) ** 2 / (values["linewidth"] / 3) ** 0.5
        return values, 1 - np.exp(-strength / values["seeing"])

    rng = np.random.default_rng(0)
    (values, truth), (fresh, fresh_truth) = draw(6000), draw(500)
    for share, tolerance in [
        (rng.random(6000) < truth, 0.025),
        (rng.beta(20 * truth, 20 * (1 - truth) + 1e-9), 0.01),
    ]:
        curve = SmoothShare.fit(values, share)
        miss, error = curve.at(fresh) - fresh_truth, curve.at(fresh, error=True)
        assert np.sqrt(np.mean(miss**2)) < tolerance
        assert 0.4 < np.sqrt(np.mean(miss**2) / np.mean(error**2)) < 2


def test_stored_trials_of_other_kinds_are_no_lines(injected, tmp_path):
    """A file of version 0.2 may hold negative peaks and artifacts."""
    old = shutil.copyfile(injected, tmp_path / "old.h5")
    with tables.open_file(old, "a") as h5:
        rows = h5.root.Injections.read()
        rows["kind"][rows["sn"] < 6] = b"negative"
        h5.root.Injections.modify_rows(0, rows=rows)
    kept = [hetdex_cnn.completeness(path, tmp_path / path.stem, threshold=0.5) for path in (injected, old)]
    assert kept[1](0.8, 1, 4500) > kept[0](0.8, 1, 4500) + 0.03


def test_completeness_takes_a_releases_own_probabilities_and_no_others(sky, injected, tmp_path):
    model = hetdex_cnn.calibrate(sky / DETECTIONS, sky / "truth.fits", tmp_path / "model")
    scores, release = hetdex_cnn.score(sky / DETECTIONS, model), tmp_path / "release"
    hetdex_cnn.make_release(sky / DETECTIONS, release, scores=scores, model=model, cut_on="cnn_prob")
    kept = hetdex_cnn.completeness(injected, tmp_path / "kept", model, release=release)
    assert "cnn_prob" in kept.cut and 0.05 < kept(1, 1, 4500) < 0.99
    summary = json.loads((release / "release.json").read_text())
    del summary["cnn_prob_fit"]  # as version 0.2 wrote it
    (release / "release.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match="before 0.3"):
        hetdex_cnn.completeness(injected, tmp_path / "old", model, release=release)


def test_train_takes_no_injections_for_labels(sky, injected, trials, tmp_path):
    labels = {"detectid": trials["detectid"], "label": trials["kind"] == b"line"}
    with pytest.raises(InputError, match="no training labels"):
        hetdex_cnn.train(injected, labels, tmp_path / "model")
