"""`remeasure` on a field that was simulated on two nights, and the purity that repeats give on a toy."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tables
import toy_sky
from astropy.coordinates import SkyCoord
from astropy.table import Table, join
from scipy.optimize import curve_fit

import hetdex_cnn
from hetdex_cnn import InputError
from hetdex_cnn.calibration import remeasure as module
from hetdex_cnn.forced.positions import measure_positions

DETECTIONS, DATA = "hdr5/detect/detect_hdr5.h5", "hdr5/reduction/data"


@pytest.fixture(scope="module")
def repeats(twice):
    table = hetdex_cnn.remeasure(twice / DETECTIONS, jobs=1)
    truth = Table.read(twice / "truth.fits")["detectid", "label"]
    catalog = Table.read(twice / "source_catalog.fits")["detectid", "ra", "dec", "wave", "linewidth"]
    return join(join(table, truth, metadata_conflicts="silent"), catalog, metadata_conflicts="silent")


@pytest.fixture
def copy(twice, tmp_path):
    """The survey again, with links for its files."""
    shutil.copytree(twice / "hdr5", tmp_path / "hdr5", copy_function=os.symlink)
    return tmp_path


def test_false_rows_have_no_flux_on_the_other_night_and_real_ones_have(repeats):
    false, real = (repeats["repeat_sn"][repeats["label"] == label] for label in (0, 1))
    assert abs(np.median(false)) < 5 / np.sqrt(len(false))
    assert np.median(real) > 1.5
    assert set(repeats["n_repeats"]) == {1}


def test_a_forced_fit_is_scipys_and_is_what_a_repeat_holds(twice, repeats):
    other = np.ptp(repeats["shotid"]) + 2 * repeats["shotid"].min() - repeats["shotid"]
    places = repeats["ra", "dec", "wave", "linewidth"]
    places["shotid"] = other
    forced = hetdex_cnn.score(places, root=twice, refine=False, jobs=1)
    pull = np.asarray(forced["flux"] / forced["flux_err"])
    assert np.nanmedian(np.abs(pull - repeats["repeat_sn"])) < 0.4

    row = np.nanargmax(pull)
    ra, dec, wave, width, shot = places[row]
    measured = measure_positions(ra, dec, wave, shot, root=twice, refine=False)
    x = 3470 + 2 * np.arange(1036) - wave
    near = np.abs(x) < 50

    def line(x, flux, constant):
        return constant + flux * np.exp(-0.5 * (x / width) ** 2) / np.sqrt(2 * np.pi) / width

    spectrum, error = measured.spectrum[0, near], measured.spectrum_err[0, near]
    best, covariance = curve_fit(line, x[near], spectrum, sigma=error, absolute_sigma=True)
    expected = [best[0], covariance[0, 0] ** 0.5]
    np.testing.assert_allclose([forced["flux"][row], forced["flux_err"][row]], expected, rtol=0.02)


def test_one_line_on_two_nights_is_one_group(repeats):
    places = SkyCoord(repeats["ra"], repeats["dec"], unit="deg")
    apart = places[:, None].separation(places[None]).arcsec
    is_one_line = (apart < 2) & (np.abs(np.subtract.outer(*[repeats["wave"].data] * 2)) < 5)
    is_one_group = np.equal.outer(*[repeats["visit_group"].data] * 2)
    assert is_one_line.sum() > len(repeats)
    assert is_one_group[is_one_line].all()
    assert is_one_group.mean() < 0.1


def test_workers_and_the_command_give_the_same_table(twice, repeats, run, tmp_path):
    said = run(
        "remeasure", twice / "source_catalog.fits", "--root", twice, "-j", 2, "-o", tmp_path / "r.csv"
    ).err
    assert "with no model" in said
    written = Table.read(tmp_path / "r.csv")
    np.testing.assert_array_equal(written["detectid"], repeats["detectid"])
    np.testing.assert_allclose(written["repeat_sn"], repeats["repeat_sn"], atol=1e-3)
    assert [path.name for path in tmp_path.iterdir()] == ["r.csv"]
    with pytest.raises(InputError, match="no list of repeats that someone has vetted"):
        hetdex_cnn.make_labels(twice / "source_catalog.fits", repeats=tmp_path / "r.csv")


def test_a_shot_of_the_same_night_is_no_repeat(copy):
    first, second = sorted((copy / DATA).iterdir())
    second.rename(second.with_name(f"{first.name[:9]}099.h5"))
    with pytest.raises(InputError, match="No shot of another night covers"):
        hetdex_cnn.remeasure(copy / DETECTIONS, copy / "r.fits", shotid=first.stem, shots=copy / DATA)
    assert [path.name for path in copy.iterdir()] == ["hdr5"]


def test_a_damaged_shot_is_named(copy, run):
    (copy / DATA / "20250101v001.h5").write_bytes(b"cut short")
    assert "20250101v001.h5" in run("remeasure", copy / DETECTIONS, "-o", copy / "r.fits", status=3).err


@pytest.mark.parametrize("power", [0, 3])
def test_wrong_errors_are_scaled_away_unless_blank_sky_is_far_from_gaussian(copy, twice, repeats, power):
    first, second = sorted((copy / DATA).iterdir())
    second.unlink()
    with tables.open_file(shutil.copyfile(twice / DATA / second.name, second), "a") as h5:
        fibers = h5.root.Data.Fibers
        factor = 0.5 * np.exp(power * (fibers.col("dec") > np.median(fibers.col("dec"))))
        fibers.modify_column(colname="calfibe", column=fibers.col("calfibe") * factor[:, None])
    selection = {"shotid": first.stem, "shots": copy / DATA}
    if power:
        with pytest.raises(InputError, match="far from a Gaussian"):
            hetdex_cnn.remeasure(copy / DETECTIONS, **selection)
    else:
        both = join(
            hetdex_cnn.remeasure(copy / DETECTIONS, **selection),
            repeats,
            "detectid",
            metadata_conflicts="silent",
        )
        assert np.median(np.abs(both["repeat_sn_1"] - both["repeat_sn_2"])) < 0.25


@pytest.mark.parametrize("faults_repeat", [False, True])
def test_pairs_on_one_ifu_are_left_out_if_their_faults_repeat(twice, monkeypatch, faults_repeat):
    toy = toy_sky.draw(4000)
    toy["ra"], toy["dec"], toy["flux"] = np.linspace(10, 20, len(toy)), 0.0, toy["sn"]
    repeats, same_ifu = toy_sky.with_repeats(toy), np.arange(len(toy)) % 2 == 0
    # Without such faults, the same IFU is given the fainter repeats, so that chance cannot raise the alarm.
    change = np.where(toy["label"] == 0, 2.0, 0) if faults_repeat else -0.2
    error = 1 / repeats["repeat_depth"].data
    flux = (repeats["repeat_sn"].data + change * same_ifu) * error
    pairs = {"row": np.arange(len(toy)), "flux": flux, "error": error, "same_ifu": same_ifu}
    monkeypatch.setattr(module, "measure_repeats", lambda *_: (pairs, {}))
    table = hetdex_cnn.remeasure(toy, shots=twice / DATA)
    assert len(table) == (2000 if faults_repeat else 4000)
    assert table.meta["floor"] < toy["label"].mean() + 0.08
    assert table.meta["real_share"] == pytest.approx(toy["label"].mean(), abs=0.08)


@pytest.mark.parametrize("faint_share", [0, 0.2])
def test_a_release_from_repeats_is_at_least_as_pure_as_it_says(tmp_path, run, faint_share):
    sample, catalog = (
        toy_sky.with_repeats(toy_sky.draw(6000, seed=1), 1, faint_share),
        toy_sky.draw(8000, seed=2),
    )
    hetdex_cnn.calibrate(sample, sample, tmp_path / "model", scores=sample)
    catalog.write(tmp_path / "toy.fits")
    words = ["--model", tmp_path / "model", "--purity", 0.9, "-o", tmp_path / "release"]
    said = run("release", tmp_path / "toy.fits", *words).err
    least = float(said.split("purity is at least ")[1][:4]) / 100
    released = Table.read(tmp_path / "release/catalog.fits")
    purity = catalog["label"][
        np.isin(catalog["detectid"], released["detectid"][released["flag_pass"] == 1])
    ].mean()
    assert least - 0.015 < purity < least + 0.1
    assert f"purity is at least {least:.1%}" in (tmp_path / "release/README.txt").read_text()


@pytest.mark.parametrize(
    ("rows", "cause"),
    [(lambda t: t[:400], "it takes 500"), (lambda t: t[t["repeat_sn"] > 1], "has been cut")],
)
def test_repeats_that_cannot_calibrate_are_refused(tmp_path, rows, cause):
    sample = rows(toy_sky.with_repeats(toy_sky.draw(3000)))
    with pytest.raises(InputError, match=cause):
        hetdex_cnn.calibrate(sample, sample, tmp_path / "model", scores=sample)


@pytest.mark.slow
def test_the_tutorial_leads_from_bare_checkpoints_to_a_purity(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("weights")
    for path in hetdex_cnn.load_model("synthetic").folder.glob("*.pth"):
        shutil.copy(path, "weights")
    page = (Path(__file__).parents[1] / "docs/repeats.md").read_text()
    *steps, simulation = re.findall(r"^hetdex-cnn (.*)$", page, re.MULTILINE)
    said = "".join(run(*line.split()).err for line in (simulation, *steps))
    shutil.rmtree("sky/hdr5")
    released, truth = Table.read("release/catalog.fits"), Table.read("sky/truth.fits")
    purity = truth["label"][
        np.isin(truth["detectid"], released["detectid"][released["flag_pass"] == 1])
    ].mean()
    assert float(said.split("purity is at least ")[1][:4]) / 100 - 0.02 < purity
    assert hetdex_cnn.load_model("tuned").card["tuning"]
