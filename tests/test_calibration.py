"""Probabilities, against Bayes' rule on toy catalogs, and through the commands on simulated ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy_sky
from astropy.table import Table
from helpers import detections, record, write_checkpoints
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

import hetdex_cnn
from hetdex_cnn.calibration.curve import Curve
from hetdex_cnn.calibration.purity import Expectations
from hetdex_cnn.calibration.sample import Calibration
from hetdex_cnn.calibration.stored import calibration_of

STORED = Path(__file__).parent / "stored"


def calibrated(sample):
    return Calibration.of(
        sample["p_cnn"].data, sample["label"].data, dict(sample), kind="truth", source="toys"
    )


def applied(calibration, catalog):
    return calibration.probabilities(catalog["p_cnn"].data, dict(catalog))


def rms(values):
    return np.sqrt(np.nanmean(np.square(values)))


@pytest.fixture(scope="module")
def calibration():
    return calibrated(toy_sky.draw(12_000, seed=1))


@pytest.fixture(scope="module")
def catalog():
    return toy_sky.draw(20_000, seed=2)


def test_probabilities_are_those_of_bayes_rule(calibration, catalog):
    probability = applied(calibration, catalog).values
    assert rms(probability - catalog["truth"]) < 0.05 < 0.15 < rms(catalog["p_cnn"] - catalog["truth"])
    assert np.isnan(probability).mean() < 0.001


def test_the_fit_of_sure_labels_is_scikit_learns():
    rng = np.random.default_rng(0)
    variables = {name: rng.normal(size=2000).astype("f4") for name in ("a", "b")}
    label = (rng.random(2000) < expit(variables["a"] - variables["b"] ** 2)).astype("f4")
    weight = rng.uniform(0.5, 2, 2000).astype("f4")
    curve = Curve.fit(variables, label, weight)
    matrix = curve.terms.matrix(variables) * curve.terms.prior
    oracle = LogisticRegression(fit_intercept=False, tol=1e-9, max_iter=5000).fit(matrix, label, weight)
    np.testing.assert_allclose(curve(variables), oracle.predict_proba(matrix)[:, 1], atol=2e-3)


def test_likelihood_ratios_give_the_curve_that_their_hidden_labels_would():
    rng = np.random.default_rng(0)
    x = rng.normal(size=40_000).astype("f4")
    truth = expit(1.5 * x - 0.5)
    seen = rng.normal(1.5 * (rng.random(len(x)) < truth))
    evidence = expit(1.5 * seen - 1.5**2 / 2).astype("f4")
    assert rms(Curve.fit({"x": x}, evidence, np.ones_like(x))({"x": x}) - truth) < 0.025
    assert rms(np.polyval(np.polyfit(x, evidence, 5), x) - truth) > 0.1  # evidence is no share of votes


def test_a_rows_probability_does_not_depend_on_the_other_rows(calibration, catalog):
    rows = catalog[:3000].copy()
    rows["linewidth"][::3], rows["wave"][::5], rows["p_cnn"][1] = -999, np.nan, np.nan
    whole = applied(calibration, rows).values
    for part in ([0], [5], np.arange(0, 3000, 3), np.flatnonzero(rows["p_cnn"] > 0.5), np.arange(3000)[::-1]):
        np.testing.assert_allclose(applied(calibration, rows[part]).values, whole[part], atol=1e-6)
    assert np.isnan(whole[1])


def test_a_column_that_the_rows_lack_is_fitted_without(catalog):
    sample, fewer = toy_sky.draw(3000, seed=3), ["p_cnn", "label", "sn", "wave"]
    made = applied(calibrated(sample), catalog[fewer])
    np.testing.assert_allclose(made.values, applied(calibrated(sample[fewer]), catalog).values, atol=1e-5)
    assert "lack linewidth, continuum_sn" in made.notes[1]


@pytest.mark.parametrize(
    ("column", "edge", "margin"), [("wave", 4400, 50), ("sn", 6, 0.1), ("p_cnn", 0.6, 0.02)]
)
def test_rows_beyond_the_samples_range_get_none(catalog, column, edge, margin):
    sample = toy_sky.draw(3000, seed=3)
    made = applied(calibrated(sample[sample[column] < edge]), catalog)
    assert np.isnan(made.values[catalog[column] > edge + margin]).all()
    assert np.isfinite(made.values[catalog[column] < edge]).mean() > 0.97 and "beyond" in made.notes[-1]


def in_shots(n, seed, scatter):
    """Shots of 100 rows, whose log odds of being real differ by ``scatter``, which no column shows."""
    rng, shot = np.random.default_rng(seed), np.arange(n) // 100
    odds = rng.normal(0, 1.5, n)
    label = rng.random(n) < expit(odds + rng.normal(0, scatter, n // 100)[shot])
    return Table({"p_cnn": expit(odds).astype("f4"), "label": label.astype(int), "shotid": 1 + shot})


@pytest.mark.parametrize(
    ("labels", "rows", "scatter"), [(2000, 5000, 0), (2000, 5000, 0.7), (10_000, 200, 0.7)]
)
def test_the_stated_error_is_the_scatter_between_samples_and_catalogs(labels, rows, scatter):
    misses = []
    for seed in range(30):
        sample, catalog = in_shots(labels, seed, scatter), in_shots(rows, 100 + seed, scatter)
        share, error = Expectations(
            applied(calibrated(sample), catalog), catalog["p_cnn"] > 0.5, catalog["shotid"]
        ).real_share()
        misses.append((share - catalog["label"].mean()) / error)
    assert 0.6 < rms(misses) < 1.5


def test_a_probability_is_the_same_in_a_table_a_part_a_file_and_a_card(run, det, original, survey):
    whole = hetdex_cnn.score(original, add="prob")
    assert "simulated rows of truth.fits" in json.loads(whole.meta["cnn_prob_fit"])["made_of"]
    one, high = whole[np.argmin(np.abs(whole["cnn_prob"] - 0.4))], whole[whole["cnn_score"] > 0.5]
    for part in (Table(one), high):  # bare ids, whose columns come from the detection file
        again = hetdex_cnn.score(part["detectid"], root=survey, add="prob")
        np.testing.assert_allclose(again["cnn_prob"], part["cnn_prob"], atol=1e-5)
    outcome = run("check", one["detectid"], "--root", survey)
    assert f"probability {one['cnn_prob']:.3f}" in outcome.out and "truth.fits" in outcome.err

    first, second = np.unique(detections(det)["shotid"])
    hetdex_cnn.annotate(det, shotid=first, add="prob")
    hetdex_cnn.annotate(det, shotid=second)
    np.testing.assert_allclose(detections(det)["cnn_prob"], whole["cnn_prob"], atol=1e-5)
    assert record(det)["cnn_prob"]["cnn_prob_fit"] == whole.meta["cnn_prob_fit"]


def test_an_old_probability_is_never_joined_with_a_new_one(det, original, caplog):
    new = hetdex_cnn.score(original, add="prob")
    old = new.copy()
    old["cnn_prob"], old.meta["cnn_prob_fit"] = 0.25, json.dumps({"made_of": "old", "shares": "fitted"})
    for parts in ([new[:100], old[100:]], [old[:100], old[100:]]):
        hetdex_cnn.annotate(det, scores=parts)
        assert "cnn_prob" not in detections(det).dtype.names and "left out" in caplog.text
    hetdex_cnn.annotate(det, scores=old[:100])
    hetdex_cnn.annotate(det, scores=new[100:])
    assert set(np.nan_to_num(detections(det)["cnn_prob"])) == {0, 0.25}
    hetdex_cnn.annotate(det, scores=[new[100:300], new[300:]], overwrite=True)
    assert np.isnan(detections(det)["cnn_prob"][:100]).all()
    hetdex_cnn.annotate(det, scores=new[:100])
    np.testing.assert_array_equal(detections(det)["cnn_prob"], new["cnn_prob"])


def test_a_simulated_calibration_serves_only_its_own_settings(run, batch, tmp_path):
    noisy = hetdex_cnn.simulate(tmp_path / "noisy", cutouts=400, noise_excess=1.12).root
    hetdex_cnn.write_cutouts(noisy / "cutouts.h5", tmp_path / "again.h5")
    for source in (noisy / "cutouts.h5", tmp_path / "again.h5", hetdex_cnn.get_cutouts(noisy / "cutouts.h5")):
        with pytest.raises(hetdex_cnn.ModelError, match="simulated with noise_excess 1.12"):
            hetdex_cnn.score(source, add="prob")
    with pytest.raises(hetdex_cnn.ModelError, match="not marked as simulated"):
        hetdex_cnn.score(batch.images[:5], "synthetic", add="prob")
    scores = hetdex_cnn.score(noisy / "cutouts.h5")
    with pytest.raises(hetdex_cnn.ModelError, match="noise_excess 1.12"):
        hetdex_cnn.make_release(noisy / "source_catalog.fits", tmp_path / "out", scores=scores, purity=0.9)
    assert np.isnan(hetdex_cnn.check(noisy / "cutouts.h5", detectid=scores["detectid"][:1])[0].cnn_prob)

    own = hetdex_cnn.calibrate(noisy / "cutouts.h5", noisy / "truth.fits", tmp_path / "own")
    assert np.nanmean(hetdex_cnn.score(tmp_path / "again.h5", own, add="prob")["cnn_prob"]) == pytest.approx(
        Table.read(noisy / "truth.fits")["label"].mean(), abs=0.01
    )
    with pytest.raises(hetdex_cnn.ModelError, match="noise_excess 1.04"):
        hetdex_cnn.score(batch[:5], own, add="prob")


def test_only_the_truth_and_a_declared_follow_up_give_a_purity(stored, truth, tmp_path):
    scores = hetdex_cnn.score(stored / "cutouts.h5")

    def kind(labels, **options):
        how = {"scores": scores, "overwrite": True, **options}
        return hetdex_cnn.calibrate(stored / "source_catalog.fits", labels, tmp_path, **how).card[
            "calibration"
        ]["kind"]

    confirmed, plain = truth.copy(), Table({name: truth[name].data for name in ("detectid", "label")})
    confirmed["label"][::2] = 0
    assert [kind(truth), kind(confirmed), kind(plain)] == ["truth", "labels", "labels"]
    assert kind(plain, complete=True) == "follow-up"
    plain["label"][:9] = -1
    with pytest.raises(hetdex_cnn.InputError, match="9 rows .* no complete follow-up"):
        kind(plain, complete=True)


@pytest.mark.parametrize("inherited", [False, True])
def test_rows_that_were_chosen_by_eye_and_trained_on_leave_no_bias(catalog, tmp_path, inherited):
    """The clear cases are mostly the real lines, so the others alone would understate every probability."""
    folder = shutil.copytree(STORED / "v1/paper", tmp_path / "model")
    card = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(card | {"simulated": False}))
    rng, sample = np.random.default_rng(0), catalog[:12_000]
    is_clear = rng.random(len(sample)) < np.where(sample["label"] == 1, 0.8, 0.2)
    is_clear[6000:] &= not inherited
    ids = sample["detectid"][is_clear]
    fold = np.full(len(ids), -1) if inherited else rng.choice([0, 1, 2, 1, 2], len(ids))
    np.savez(folder / "split.npz", detectid=ids, fold=fold, signature=np.zeros(len(ids)))

    model = hetdex_cnn.calibrate(sample, sample, tmp_path / "calibrated", folder, scores=sample)
    calibration = calibration_of(model)
    assert not np.isin(sample["p_cnn"][is_clear][fold != 0], calibration.score).mean() > 0.01
    assert np.nanmean(applied(calibration, catalog).values) == pytest.approx(0.5, abs=0.025)
    dropped = calibrated(sample[~np.isin(sample["detectid"], ids[fold != 0])])
    assert np.nanmean(applied(dropped, catalog).values) < 0.475
    if inherited:
        with pytest.raises(hetdex_cnn.InputError, match="no fair sample"):
            hetdex_cnn.calibrate(sample[:6000], sample[:6000], tmp_path / "none", folder, scores=sample)


def test_finished_scores_are_calibrated_without_pixels_or_weights(run, det, plain_scores, survey, tmp_path):
    """The scores name no model, as the published ones do not."""
    published, folder = tmp_path / "published.csv", tmp_path / "calibration"
    hetdex_cnn.write_scores(survey / "source_catalog.fits", published, root=survey)
    labels = survey / "truth.fits"
    run("calibrate", survey / "source_catalog.fits", "--scores", published, "--labels", labels, "-o", folder)
    assert not list(folder.glob("*.pth")) and (folder / "reliability.png").exists()
    assert "no weights" in run("score", det, "--model", folder, "-o", tmp_path / "x.fits", status=1).err

    refusal = run(
        "annotate", det, "--scores", published, "--model", "synthetic", "--add", "prob", status=1
    ).err
    assert "calibrated on simulated data" in refusal and "unknown model" in refusal
    run("annotate", det, "--scores", published, "--model", folder, "--add", "prob", "--overwrite")
    rows = detections(det)
    assert np.corrcoef(rows["cnn_prob"][rows["sn"] > 5.2], rows["cnn_score"][rows["sn"] > 5.2])[0, 1] > 0.6


def test_any_model_is_calibrated_on_soft_votes_but_not_on_labels_chosen_by_eye(run, stored, batch, tmp_path):
    theirs, cutouts = write_checkpoints(tmp_path / "theirs"), stored / "cutouts.h5"
    votes, labels = tmp_path / "votes.fits", tmp_path / "labels.csv"
    with pytest.raises(hetdex_cnn.ModelError, match="random sample of the catalog"):
        hetdex_cnn.score(batch, theirs, add="prob")
    run("votes", stored / "classifications.csv", "-o", votes)
    run("label", stored / "source_catalog.fits", "--votes", votes, "-o", labels)
    assert (
        "chosen by eye" in run("calibrate", cutouts, "--labels", labels, "-o", tmp_path / "m", status=1).err
    )
    run("calibrate", cutouts, "--labels", votes, "--model", theirs, "-o", tmp_path / "m")
    model = hetdex_cnn.load_model(tmp_path / "m")
    assert model.card["calibration"]["soft_labels"] and model.sha256 == hetdex_cnn.load_model(theirs).sha256
    said = run("score", cutouts, "--model", tmp_path / "m", "--add", "prob", "-o", tmp_path / "p.fits").err
    assert "is kept by a volunteer" in said


def test_a_calibration_of_version_2_serves_the_new_fit(tmp_path):
    folder = shutil.copytree(STORED / "v2/calibration", tmp_path / "calibration")
    catalog = Table.read(folder / "catalog.fits")
    with np.load(folder / "calibration.npz") as arrays:
        old = dict(arrays)
    sample = Table({name: old[name] for name in ("sn", "wave", "linewidth")})
    sample.update({"p_cnn": old["score"], "label": old["membership"][0], "continuum": old["continuum_sn"]})
    sample["continuum_err"], catalog.meta["simulated"] = 1, True
    made = hetdex_cnn.make_release(catalog, tmp_path / "release", model=folder)
    released = Table.read(tmp_path / "release/catalog.fits", mask_invalid=False)
    np.testing.assert_allclose(released["cnn_prob"], applied(calibrated(sample), released).values, atol=1e-4)
    assert made["purity"] and any("bootstrap is by rows" in note for note in made["notes"])

    card = json.loads((folder / "model.json").read_text())
    for change, cause in (({"sha256": "0"}, "not the calibration"), ({"kind": "templates"}, "on injections")):
        (folder / "model.json").write_text(json.dumps(card | {"calibration": card["calibration"] | change}))
        assert hetdex_cnn.info(folder)["kind"] == "model"
        with pytest.raises(hetdex_cnn.ModelError, match=cause):
            calibration_of(hetdex_cnn.load_model(folder))


@pytest.mark.parametrize("soft", [False, True])
def test_version_1s_histograms_become_rows_of_score_and_regime(catalog, soft):
    sample, centres, histograms = toy_sky.draw(10_000, seed=7), np.linspace(-12, 12, 241), {}
    edges, label = np.r_[0, expit((centres[1:] + centres[:-1]) / 2), 1], sample["truth" if soft else "label"]
    for regime, rows in (("low", sample["sn"] <= 5.5), ("high", sample["sn"] > 5.5)):
        real, false = (np.histogram(sample["p_cnn"], edges, weights=w * rows)[0] for w in (label, 1 - label))
        histograms[regime] = {"real": real, "false": false}
    card = {"calibration": {"soft_labels": soft, **histograms}}
    calibration = calibration_of(hetdex_cnn.Model("old", [], card))
    assert len(calibration.score) == 10_000 and calibration.kind == ("votes" if soft else "labels")
    probability = applied(calibration, catalog).values
    cells = 2 * np.digitize(logit(catalog["p_cnn"]), [-1, 0, 1]) + (catalog["sn"] > 5.5)
    for cell in range(8):
        assert np.nanmean((probability - catalog["truth"])[cells == cell]) == pytest.approx(0, abs=0.06)


def test_a_stored_folder_of_version_1_gives_probabilities():
    assert np.isfinite(
        hetdex_cnn.score(STORED / "v1/cutouts.h5", STORED / "v1/paper", add="prob")["cnn_prob"]
    ).any()
