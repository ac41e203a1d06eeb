import numpy as np
import pytest
import tables
from astropy.table import Table
from helpers import detections
from scipy.spatial.distance import cdist

import hetdex_cnn


@pytest.fixture(scope="module")
def mapped(survey, tmp_path_factory):
    """The brighter bin of all three releases, but for some rows that come later."""
    path, truth = tmp_path_factory.mktemp("dee") / "map.npz", Table.read(survey / "truth.fits")
    votes, truth = (
        hetdex_cnn.count_votes(survey / "classifications.csv"),
        truth[truth["sn"] >= np.float32(5.1)],
    )
    return hetdex_cnn.dee_table(truth[20:], votes, map=path, root=survey, jobs=1), path, truth, votes


def _brute_force(table):
    xy, voted = np.column_stack([table["dee_x"], table["dee_y"]]), np.isfinite(table["dee_prob"])
    return np.asarray(table["dee_prob"])[voted][np.argsort(cdist(xy, xy[voted]), axis=1)[:, :50]].mean(axis=1)


def test_dee_mean_is_the_mean_of_the_50_nearest_votes(mapped):
    table = mapped[0]
    np.testing.assert_allclose(table["dee_mean"], _brute_force(table), atol=1e-6)
    assert not {"tsne_x", "tsne_y"} & set(table.colnames)
    assert np.array_equal(np.isnan(table["vote_priority"]), np.isfinite(table["dee_prob"]))


def test_low_values_pick_out_false_candidates(mapped):
    table, _, truth, _ = mapped
    false, lowest = truth["label"][20:] == 0, table["dee_mean"] < np.quantile(table["dee_mean"], 0.15)
    assert false[lowest].mean() > 1.5 * false.mean()
    (check,) = table.meta["summary"]["bins"]
    assert check["auc"] > 0.5 + 2 * check["auc_error"]


def test_the_map_holds_the_50_bins_about_each_line(mapped, original):
    saved = np.load(mapped[1])
    with tables.open_file(original) as h5:
        rows = saved["detectid"][saved["detectid"] < 4 * 10**9] - 3 * 10**9
        wave, spectra = (
            h5.root.Detections.col("wave")[rows],
            np.pad(h5.root.Spectra.col("spec1d")[rows], ((0, 0), (25, 25))),
        )
    assert wave.min() < 3520 or wave.max() > 5490
    expected = [spectrum[round((w - 3470) / 2) :][:50] for w, spectrum in zip(wave, spectra, strict=True)]
    np.testing.assert_array_equal(saved["spectra"][: len(rows)], expected)


def test_a_saved_map_takes_new_votes_and_new_detections(run, mapped, survey, det, tmp_path):
    old, path, truth, votes = mapped
    truth.write(tmp_path / "all.fits")
    Table({"detect_id": votes["detectid"], "rf_number": 1 - votes["dee_prob"]}).write(tmp_path / "votes.csv")
    options = [
        "--map",
        path,
        "--root",
        survey,
        "--report",
        tmp_path / "report",
        "--team",
        survey / "team_labels.txt",
    ]
    err = run(
        "dee", tmp_path / "all.fits", "--votes", tmp_path / "votes.csv", "-o", tmp_path / "dee.fits", *options
    ).err
    assert "voted ids are not among the sources" in err and "the team calls" in err
    new = Table.read(tmp_path / "dee.fits", mask_invalid=False)
    np.testing.assert_array_equal(new["dee_x"][20:], old["dee_x"])
    np.testing.assert_allclose(new["dee_mean"], _brute_force(new), atol=1e-6)
    assert np.corrcoef(new["dee_mean"][20:], old["dee_mean"])[0, 1] < -0.9
    assert len(Table.read(tmp_path / "report/vote_next.csv")) == np.isnan(new["dee_prob"]).sum()
    run("annotate", det, "--scores", tmp_path / "dee.fits")
    column = detections(det)["dee_mean"]
    np.testing.assert_array_equal(column[np.isfinite(column)], new["dee_mean"][new["detectid"] < 4 * 10**9])


@pytest.fixture
def two_kinds():
    rng = np.random.default_rng(0)
    kind = np.arange(260) % 2
    return (
        rng.standard_normal((260, 50)) + 3 * kind[:, None],
        np.where(np.arange(260) < 160, kind, -1.0),
        np.full(260, 5.1),
    )


def test_bad_rows_get_nan_with_a_count_and_seeded_runs_repeat(two_kinds, caplog):
    spectra, votes, sn = two_kinds
    spectra[0, 3], spectra[1], spectra[2], sn[4:7] = np.nan, 0, spectra[3], [4.79, np.nan, 5.0]
    found = hetdex_cnn.dee_mean(spectra, votes, sn, jobs=1)
    np.testing.assert_allclose(found, np.r_[[np.nan] * 7, np.arange(7, 260) % 2], atol=0.05)
    assert "2 with spectrum identical" in caplog.text and "1 with fewer than 91 spectra" in caplog.text
    np.testing.assert_array_equal(hetdex_cnn.dee_mean(spectra, votes, sn, jobs=1), found)


def test_votes_that_the_spectra_cannot_foretell_get_a_warning(two_kinds, caplog):
    hetdex_cnn.dee_mean(two_kinds[0], np.random.default_rng(1).random(260), two_kinds[2], jobs=1)
    assert "no better than chance" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s, v, sn: (s[:60], v[:60], sn[:60]), "fewer than 91 spectra"),
        (lambda s, v, sn: (s[111:], v[111:], sn[111:]), "fewer than 50 voted"),
        (lambda s, v, sn: (s, v * 0 - 1, sn), "None of the 260"),
        (lambda s, v, sn: (s[[0] * 260], v, sn), "identical"),
        (lambda s, v, sn: (s, v * 50, sn), "expected 0 to 1"),
        (lambda s, v, sn: (s.T, v, sn), "Expected shapes"),
    ],
)
def test_what_makes_no_map_is_refused(two_kinds, spoil, message):
    with pytest.raises(hetdex_cnn.InputError, match=message):
        hetdex_cnn.dee_mean(*spoil(*two_kinds))
