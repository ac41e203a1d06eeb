"""The selection function of a release follows that release's cuts on the catalog's columns."""

import json
import shutil

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import hetdex_cnn
from hetdex_cnn import InputError


@pytest.fixture(scope="module")
def sky(tmp_path_factory):
    """One IFU, with ``scores.fits`` and ``trials.h5``."""
    folder = tmp_path_factory.mktemp("sky")
    hetdex_cnn.simulate(folder, sparse=True, shots=1, ifus=1, density=40, noise_excess=1.25, seed=22)
    hetdex_cnn.write_scores(folder / "source_catalog.fits", folder / "scores.fits", root=folder, jobs=1)
    hetdex_cnn.inject(folder / "hdr5/detect/detect_hdr5.h5", folder / "trials.h5", n=1500, jobs=1)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def found(sky):
    trials = Table.read(sky / "trials.h5", path="Injections")
    return trials[trials["detected"] == 1]


@pytest.fixture
def release(sky, tmp_path, monkeypatch):
    """Make a release, without its figures, that passes every score."""
    monkeypatch.setattr("hetdex_cnn.release.release.write_survey_report", lambda *arguments: None)

    def release(catalog=sky / "source_catalog.fits", **options):
        folder = tmp_path / "release"
        hetdex_cnn.make_release(catalog, folder, scores=sky / "scores.fits", threshold=0, **options)
        return folder

    return release


@pytest.fixture
def function(sky, tmp_path, monkeypatch):
    """Measure a release's function, without its report."""
    monkeypatch.setattr("hetdex_cnn.injection.report.write_completeness_report", lambda *arguments: None)

    def function(release, **options):
        return hetdex_cnn.completeness(
            sky / "trials.h5", tmp_path / "cut", release=release, jobs=1, overwrite=True, **options
        )

    return function


def at_trials(kept, rows):
    wave, width = np.array(rows["true_wave"]), np.array(rows["true_linewidth"])
    return kept(np.array(rows["true_flux"]), kept.f50(np.array(rows["noise"]), wave, width), wave, width)


@pytest.mark.parametrize(
    ("where", "passes", "telling"),
    [
        ("linewidth < 5", lambda rows: rows["linewidth"] < 5, "true_linewidth"),
        ("(SN > 7) & (chi2 < 2)", lambda rows: (rows["sn"] > 7) & (rows["chi2"] < 2), "true_flux"),
    ],
)
def test_the_function_is_the_share_of_the_trials_that_meet_the_condition(
    release, function, found, where, passes, telling
):
    kept = function(release(where=where))
    rows = found[np.abs(found["true_wave"] - 4500) < 950]
    for third in np.array_split(np.argsort(rows[telling]), 3):
        assert at_trials(kept, rows[third]).mean() == pytest.approx(passes(rows[third]).mean(), abs=0.06)
    assert kept.applied[-1] == where


def test_cuts_on_wavelength_keep_their_sharp_edges(release, function):
    kept = function(release(where="((wave < 4000) | (wave > 4100)) & (z_hetdex < 3) & (sn > 4)"))
    last = 4 * 1215.67
    assert np.all(kept(2, 1, [3480, 4001, 4099, last + 2, 5400]) == 0)
    assert np.all(kept(2, 1, [3540, 3998, 4102, last - 2]) > 0.9)
    assert kept.error(2, 1, 4050) == 0 and kept.detected(2, 1, 4050) > 0.5


def test_a_condition_is_read_in_the_catalogs_names_and_units(sky, release, function):
    catalog = Table.read(sky / "source_catalog.fits")
    catalog["wavelength"] = np.array(catalog["wave"]) / 10
    catalog["wavelength"].unit = "nm"
    del catalog["wave"]
    kept = function(release(catalog, where="wavelength > 420"))
    assert kept(2, 1, 4198) == 0 and kept(2, 1, 4202) > 0.9


def test_a_condition_on_fluxes_in_plain_ergs_is_the_same_condition(sky, release, function):
    catalog = Table.read(sky / "source_catalog.fits")
    usual = function(release(catalog, where="flux > 20"))
    catalog["flux"] = np.array(catalog["flux"]) * 1e-17
    catalog["flux"].unit = "erg / (s cm2)"
    plain = function(release(catalog, where="flux > 2e-16", overwrite=True))
    assert 0.05 < usual(1, 1, 4500) < 0.95
    assert plain(1, 1, 4500) == pytest.approx(usual(1, 1, 4500), abs=0.01)


def test_weights_count_only_the_lines_in_the_release(sky, release, function, tmp_path):
    model = hetdex_cnn.calibrate(
        sky / "source_catalog.fits", sky / "truth.fits", tmp_path / "model", root=sky
    )
    kept = function(release(where="linewidth < 5", model=model), model=model, weights=True)
    whole = function(None, model=model, weights=True)
    broad, narrow = (kept(1.1, 1, 4500, width) / whole(1.1, 1, 4500, width) for width in (8.0, 2.6))
    assert broad < 0.3 and narrow > 0.7


def test_the_default_cuts_that_are_left_out_are_named(sky, release, run, tmp_path):
    catalog = Table.read(sky / "source_catalog.fits")
    del catalog["selected_det"]  # a cut that the release did not make is not one that is left out
    outcome = run("completeness", sky / "trials.h5", "--release", release(catalog), "-o", tmp_path / "cut")
    kept = hetdex_cnn.load_completeness(tmp_path / "cut")
    assert kept.left_out == ["source_type is lae", "flag_best", "not an AGN"]
    assert {"sn >= 4.8", "chi2 < 2.5"} < set(kept.applied)
    page = (tmp_path / "cut/report.html").read_text()
    assert all(name in outcome.err and name in page for name in kept.left_out)


@pytest.mark.parametrize("where", ["gmag > 10", "(sn > 5) | (plya_classification > 0.5)", "detectid > 0"])
def test_a_condition_on_what_planted_lines_lack_is_refused(release, function, tmp_path, where):
    with pytest.raises(InputError, match="cannot be applied to planted lines"):
        function(release(where=where))
    assert not (tmp_path / "cut").exists()


def test_a_cut_on_the_place_is_applied_with_a_warning(release, function, found, caplog):
    middle = float(np.median(found["dec"]))
    kept = function(release(where=f"dec > {middle}"))
    assert at_trials(kept, found).mean() == pytest.approx(0.5, abs=0.05)
    assert "cut on dec" in caplog.text


def test_a_release_that_leaves_too_few_trials_is_refused(sky, release, function):
    elsewhere = Table.read(sky / "source_catalog.fits")
    elsewhere["shotid"] = 20190208035
    with pytest.raises(InputError, match="None of the .* passes the release's cuts"):
        function(release(elsewhere, where="shotid == 20190208035"))
    with pytest.raises(InputError, match="too few detected lines at the wavelengths"):
        function(release(where="(wave > 4400) & (wave < 4650)", overwrite=True))


def test_a_release_of_version_0_2_keeps_its_own_range_of_redshift(release, function):
    path = release(where="linewidth < 5") / "release.json"
    summary = json.loads(path.read_text())
    del summary["where_scales"]
    (redshift,) = (cut for cut in summary["cuts"] if cut["cut"].startswith("z "))
    redshift["cut"] = "1.9 < z < 3.5"
    path.write_text(json.dumps(summary))
    kept = function(path.parent)
    assert np.all(kept(3, 1, [3523, 5473]) == 0) and np.all(kept(3, 1, [3528, 5468]) > 0.7)
    assert kept(3, 1, 4500, 8.0) < 0.3


def test_a_function_of_format_1_still_loads(release, function, tmp_path):
    kept, path = function(release()), tmp_path / "cut/completeness.fits"
    description = json.loads(fits.getval(path, "FUNCTION", ext=1))
    del description["applied"], description["left_out"], description["gaps"]
    fits.setval(path, "FUNCTION", value=json.dumps(description | {"version": 1}), ext=1)
    old = hetdex_cnn.load_completeness(path)
    assert old(1, 1, 4500) == kept(1, 1, 4500) and old.gaps == []
