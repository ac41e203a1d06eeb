"""The simulator against its own blind search, hetdex_api, the instrument's facts and the real cutouts."""

import dataclasses
import json

import numpy as np
import pytest
import tables
from astropy.table import Table
from blind_search import covered_lines, ideal_spectra, line_fluxes, searched_and_sampled, upstream_spectra
from helpers import digest
from pictures import as_pictures, dip_crowding, geometry, real_pictures
from scipy.stats import ks_2samp
from sklearn.metrics import roc_auc_score

import hetdex_cnn
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.instrument import extraction, psf, search
from hetdex_cnn.survey import sky
from hetdex_cnn.synthetic import sources
from hetdex_cnn.synthetic.ifu import ConditionKeywords

SPARSE = {"seed": 3, "sparse": True, "density": 60, "noise_excess": 1.1, "seeing": 1.4}


@pytest.fixture(scope="module")
def pictures(batch):
    return as_pictures(batch.images[..., 30:70])


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return hetdex_cnn.simulate(tmp_path_factory.mktemp("sparse"), shots=1, **SPARSE).root


def _read(path, *nodes):
    with tables.open_file(path) as h5:
        return [h5.get_node(node).read() for node in nodes]


def _refit(release):
    """The first shot's detections, and their fit anew from nothing but what the files hold."""
    detections, used = _read(next(release.glob("detect/*.h5")), "/Detections", "/Fibers")
    (shot,), fibers = _read(min(release.glob("reduction/data/*.h5")), "/Shot", "/Data/Fibers")
    detections = detections[detections["shotid"] == shot["shotid"]]
    wavein = used["wavein"][np.searchsorted(used["detectid"], detections["detectid"])]
    at_fibers, at_lines = (
        sky.offsets(rows["ra"], rows["dec"], shot["ra"], shot["dec"]) for rows in (fibers, detections)
    )
    filled = extraction.fill_masks(fibers["calfib"], fibers["calfibe"])
    patches = extraction.Patches.around(at_fibers, *filled, at_lines, wavein, psf.APERTURE)
    return detections, search.measure_at(
        psf.PipelinePSF(shot["fwhm_virus"], shot["structaz"]), patches, wavein
    ).fit


def test_a_fit_of_the_stored_spectra_gives_each_row_back(sparse, survey):
    for release in (sparse / "hdr5", survey / "hdr4"):
        detections, fit = _refit(release)
        assert len(detections) > 30
        for name in ("sn", "flux", "linewidth", "wave"):
            np.testing.assert_allclose(getattr(fit, name), detections[name], rtol=1e-3, err_msg=name)


def test_the_spectra_are_the_frames_in_real_units(sparse):
    path = next(sparse.glob("hdr5/reduction/data/*.h5"))
    (shot,), fibers, curve = _read(path, "/Shot", "/Data/Fibers", "/Calibration/Throughput/throughput")
    good = fibers["calfib"] != 0
    photon_energy = 6.626e-27 * 3e18 / curve["wavelength"]
    to_flux = np.broadcast_to(1e17 * photon_energy / (360 * 5e5 * curve["throughput"]), good.shape)
    np.testing.assert_allclose(fibers["calfib"][good], (fibers["calfib_counts"] * to_flux)[good], rtol=1e-4)
    # Resampling leaves two thirds of the variance in a bin.
    scatter = np.median(np.abs(fibers["calfib"][good] / fibers["calfibe"][good])) / 0.6745
    assert 0.92 < scatter / (SPARSE["noise_excess"] * np.sqrt(2 / 3)) < 1.12
    assert fibers["fiber_to_fiber"][:, 500].std() > 0.03 and len(set(shot["relflux_virus"])) == 3

    with tables.open_file(path) as h5:
        clean = h5.root.Data.Images[0]["clean_image"]
    rows = np.rint(fibers["trace"][:112]).astype(int)[..., None] + np.arange(-3, 2)
    summed = clean[rows, np.arange(1032)[:, None]].sum(axis=-1)
    assert np.corrcoef(summed.ravel(), fibers["sky_subtracted"][:112].ravel())[0, 1] > 0.9


def test_hetdex_api_extracts_the_planted_fluxes(upstream_python, sparse, tmp_path):
    lines = covered_lines(sparse)[:8]
    spectra = upstream_spectra(upstream_python, sparse, lines["ra"], lines["dec"], tmp_path)
    # Two extractions of the same pixels share their noise, so they agree closely on few lines.
    theirs, ideal = (line_fluxes(one, lines) for one in (spectra[:, 0], ideal_spectra(sparse, lines)))
    assert 0.92 < theirs.sum() / ideal.sum() < 1.08
    many = covered_lines(sparse)[:150]
    assert 0.88 < line_fluxes(ideal_spectra(sparse, many), many).sum() / many["flux"].sum() < 1.12


def test_the_planted_lines_follow_the_stated_luminosity_function(sparse):
    from astropy.cosmology import Planck18

    planted, catalog = (Table.read(sparse / name) for name in ("planted.fits", "truth.fits"))
    area = json.loads((sparse / "simulation.json").read_text())["planted_arcsec2"]
    z, log_luminosity = np.meshgrid(np.arange(2.005, 2.6, 0.01), np.arange(42.405, 43, 0.01))
    volume = Planck18.differential_comoving_volume(z).to_value("Mpc3 / arcsec2") * area * 0.01
    per_dex = SPARSE["density"] * np.log(10) * sources.luminosity_function(10**log_luminosity, z)
    expected = (per_dex * 0.01 * volume).sum()
    laes = planted[planted["family"] == "lae"]
    counted = np.sum(
        (laes["z"] > 2) & (laes["z"] < 2.6) & (np.abs(np.log10(laes["luminosity"]) - 42.7) < 0.3)
    )
    assert expected > 200 and abs(counted - expected) < 4.5 * np.sqrt(expected)

    detected = laes[laes["detected"] == 1]
    rows = catalog[np.searchsorted(catalog["detectid"], detected["detectid"])]
    assert 0 < len(detected) < len(laes) / 4 and set(rows["family"]) == {"lae"}
    np.testing.assert_allclose(rows["true_flux"], detected["flux"], rtol=1e-6)


@pytest.mark.slow
def test_a_search_in_memory_gives_the_cutouts_of_the_one_on_disk(sparse, tmp_path):
    root = hetdex_cnn.simulate(tmp_path, cutouts=25, jobs=1, **SPARSE).root
    in_memory = hetdex_cnn.get_cutouts(root / "cutouts.h5")
    on_disk = hetdex_cnn.get_cutouts(in_memory.detectid, root=sparse)
    assert len(in_memory) == 25 and not list(root.glob("hdr*"))
    np.testing.assert_allclose(in_memory.images, on_disk.images, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "conditions"),
    [("noise", {"density": 0, "noise_excess": 1.33, "seeing": 1.3}), ("lae", {"density": 30, "seeing": 1.3})],
)
def test_the_sampler_agrees_with_the_blind_search(family, conditions):
    searched, sampled = searched_and_sampled(21, hetdex_cnn.Conditions(**conditions), 2, family, repeats=2)
    assert len(searched["sn"]) > 60
    for name, values in searched.items():
        assert ks_2samp(values, sampled[name]).pvalue > 1e-4, name


def test_real_lines_look_like_the_real_cutouts(real, pictures, truth):
    theirs = geometry(real_pictures(real))
    ours = geometry(pictures[(truth["label"] == 1) & (truth["sn"] > 5.5) & (truth["sn"] < 20)])
    for name, (value, tolerance) in theirs.items():
        np.testing.assert_allclose(ours[name][0], value, atol=tolerance, err_msg=name)


def test_both_classes_pass_one_fit_and_brightness_is_no_shortcut(batch, pictures, truth):
    core, real = pictures[:, 1:6, 18:23].sum(axis=(1, 2)) / 5, truth["label"] == 1
    assert truth["sn"].min() >= np.float32(4.8) and len(set(truth["family"])) == 15
    assert 0.7 < np.median((core / truth["sn"])[real & (truth["sn"] < 9)]) < 1.3
    low = truth["sn"] <= 5.5
    assert roc_auc_score(real[low], core[low]) < 0.75
    four = np.einsum("nk,nkij->nij", batch.weights, batch.fibers)
    assert 0.85 < np.median(1 - (batch.images - four).var(axis=(1, 2)) / batch.images.var(axis=(1, 2))) < 0.99


def test_the_candidates_are_spread_as_the_real_ones_are(truth):
    crowding, error = dip_crowding(truth["wave"], truth["sn"])
    assert abs(crowding - 1.3) < 4 * error < 1
    assert 0.25 < np.mean(truth["sn"] > 5.5) < 0.42
    by_shot = [truth["label"][truth["shotid"] == shotid].mean() for shotid in np.unique(truth["shotid"])]
    assert np.std(by_shot) > 0.08 and abs(np.mean(by_shot) - 0.5) < 0.05


def test_shot_files_and_stored_cutouts_share_their_physics(survey, pictures, truth):
    packed = Table.read(survey / "truth.fits")
    images = hetdex_cnn.get_cutouts(packed[packed["label"] == 1], root=survey, width=40).images
    ours, stored = geometry(as_pictures(images)), geometry(pictures[truth["label"] == 1])
    for name, (value, tolerance) in stored.items():
        np.testing.assert_allclose(ours[name][0], value, atol=tolerance, err_msg=name)
    assert sum(path.stat().st_size for path in survey.rglob("*")) < 1e9


@pytest.mark.parametrize("model", ["synthetic", "synthetic-fibers"])
def test_the_bundled_models_reject_most_false_candidates(batch, truth, model):
    passed = hetdex_cnn.score_cutouts(batch, model) >= 0.5
    assert passed[truth["label"] == 0].mean() < 0.35 and passed[truth["label"] == 1].mean() > 0.6


def test_the_bundled_model_keeps_the_real_objects(real):
    for name in ("cutouts_9x40.npz", "ml_cutouts_9x100.npz"):
        stored = np.load(real / name)
        scores = hetdex_cnn.score_cutouts(stored["image"][stored["label"] == "real"], "synthetic")
        assert len(scores) >= 2 and np.count_nonzero(~(scores >= 0.5)) <= 1


def test_a_seed_fixes_the_survey_whatever_the_cores(tmp_path):
    roots = [
        hetdex_cnn.simulate(tmp_path / f"{s}-{j}", seed=s, cutouts=n, jobs=j).root
        for s, j, n in ((1, 1, 210), (1, 2, 210), (2, 2, 10))
    ]
    a, b, c = (hetdex_cnn.get_cutouts(root / "cutouts.h5").images for root in roots)
    assert np.array_equal(a, b) and not np.array_equal(a[:10], c)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sparse": True, "shots": 1, "density": 0, "noise_excess": 1, "seeing": 3.2}, "on average"),
        ({"sparse": True, "cutouts": 1_000_000}, "30,000 IFUs"),
        ({"sparse": True, "shots": 10, "ifus": 78}, "over the limit"),
        ({"sparse": True, "real_fraction": 0.3}, "follows from its sky"),
        ({"density": 5}, "sparse=True"),
        ({"cutouts": 0}, "cutouts="),
        ({"shots": 2.5}, "shots="),
        ({"noise_excess": float("nan")}, "noise_excess"),
    ],
)
def test_hopeless_settings_are_refused_before_anything_is_written(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        hetdex_cnn.simulate(tmp_path / "survey", **settings)
    assert not list(tmp_path.iterdir())


def test_the_simulator_never_replaces_real_files(run, tmp_path):
    (precious := tmp_path / "hdr3/detect/detect_hdr3.h5").parent.mkdir(parents=True)
    precious.write_text("real")
    before = digest(precious)
    for name in ("simulate", "demo"):
        assert "did not write" in run(name, tmp_path, "--overwrite", status=1).err
    assert digest(precious) == before


def test_each_condition_is_a_keyword_that_prevails_and_is_recorded(tmp_path):
    given = hetdex_cnn.Conditions(seeing=2.5, sky=1.5)
    assert ConditionKeywords.__annotations__.keys() == dataclasses.asdict(given).keys()
    hetdex_cnn.simulate(tmp_path, cutouts=2, conditions=given, seeing=1.3, sky=None)
    options = json.loads(json.loads((tmp_path / "simulation.json").read_text())["options"])
    expected = dataclasses.asdict(given) | {"seeing": 1.3}
    del expected["lasting_faults"]  # recorded only with several visits
    assert options.items() >= expected.items() and "lasting_faults" not in options
    with pytest.raises(TypeError, match="seing"):
        hetdex_cnn.simulate(tmp_path / "other", cutouts=2, seing=1.3)
