"""DEE_mean. The statistical tests use constructed spectra, whose answer is known."""

import re

import numpy as np
import pytest
import tables
from astropy.io import fits
from astropy.table import Table
from helpers import detections
from scipy.spatial.distance import cdist
from sklearn.manifold._t_sne import _joint_probabilities_nn
from sklearn.neighbors import kneighbors_graph

import hetdex_cnn
from hetdex_cnn.dee import tsne

GRID = 3470 + 2.0 * np.arange(1036)
N_SOURCES, N_LATE = 300, 60


def write_public_spectra(path, detectid, spectra):
    """As the release has it: a row of SPEC for each wavelength, and a column for each source."""
    image = np.float32(spectra).T
    images = {"SPEC": image, "SPEC_ERR": np.ones_like(image), "WAVELENGTH": np.float32(GRID)}
    sources = fits.BinTableHDU(Table({"detectid": detectid}), name="INFO")
    fits.HDUList(
        [fits.PrimaryHDU(), sources, *(fits.ImageHDU(v, name=k) for k, v in images.items())]
    ).writeto(path)
    return path


def construct(folder, seed=0):
    """Lines, of which every third is a spike that the volunteers throw back; and a public file of them."""
    rng = np.random.default_rng(seed)
    wave = np.r_[3480, 5530, rng.uniform(3500, 5500, N_SOURCES - 2)].astype("f4")
    catalog = Table({"detectid": 3_000_000_000 + rng.permutation(N_SOURCES), "wave": wave})
    catalog["sn"] = 6.0
    catalog["is_false"] = np.arange(N_SOURCES) % 3 == 2
    offset = GRID - GRID[np.rint((wave - 3470) / 2).astype(int), None]
    shape = np.where(catalog["is_false"][:, None], 12 * (offset == 0), 5 * np.exp(-0.5 * (offset / 5) ** 2))
    spectra = np.float32(shape + rng.standard_normal(shape.shape))
    order = rng.permutation(N_SOURCES)
    path = write_public_spectra(folder / "spectra.fits", catalog["detectid"][order], spectra[order])
    votes = Table({"detectid": catalog["detectid"], "dee_prob": np.where(catalog["is_false"], 0.05, 0.85)})
    return catalog, votes[: N_SOURCES - N_LATE - 30], path, spectra


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    return construct(tmp_path_factory.mktemp("public"))


@pytest.fixture(scope="module")
def mapped(public):
    """The result for all but the last sources, which come later; and its saved map."""
    catalog, votes, spectra, _ = public
    path = spectra.with_name("map.npz")
    return hetdex_cnn.dee_table(catalog[:-N_LATE], votes, spectra=spectra, map=path, jobs=1), path


def _brute_force(table):
    xy, voted = np.column_stack([table["dee_x"], table["dee_y"]]), np.isfinite(table["dee_prob"])
    return np.asarray(table["dee_prob"])[voted][np.argsort(cdist(xy, xy[voted]), axis=1)[:, :50]].mean(axis=1)


def _windows(wave, spectra):
    padded = np.pad(spectra, ((0, 0), (25, 25)))
    return [spectrum[round((w - 3470) / 2) :][:50] for w, spectrum in zip(wave, padded, strict=True)]


def test_dee_mean_is_the_mean_of_the_50_nearest_votes(mapped):
    table = mapped[0]
    np.testing.assert_allclose(table["dee_mean"], _brute_force(table), atol=1e-6)
    assert not {"tsne_x", "tsne_y"} & set(table.colnames)
    assert np.array_equal(np.isnan(table["vote_priority"]), np.isfinite(table["dee_prob"]))


def test_the_cut_picks_out_the_false_candidates(mapped, public):
    # On each of 30 seeds the cut was right for every row, and the AUC was 1.
    table, is_false = mapped[0], public[0]["is_false"][:-N_LATE]
    assert np.mean((table["dee_mean"] < 0.2) == is_false) > 0.9
    assert table.meta["summary"]["bins"][0]["auc"] > 0.9


def test_the_public_file_gives_the_50_bins_about_each_line(mapped, public):
    catalog, _, _, spectra = public
    rows = np.argsort(catalog["detectid"][:-N_LATE])
    np.testing.assert_array_equal(
        np.load(mapped[1])["spectra"], _windows(catalog["wave"][rows], spectra[rows])
    )
    assert "already pass p_cnn" in mapped[0].meta["summary"]["notes"][0]


def test_a_saved_map_takes_new_votes_and_places_new_detections(run, mapped, public, tmp_path):
    (old, path), (catalog, votes, spectra, _) = mapped, public
    catalog = catalog.copy()
    catalog.add_row([42, 4000, 6, False])
    catalog.write(tmp_path / "all.fits")
    Table({"detect_id": votes["detectid"], "rf_number": 0.9 - votes["dee_prob"]}).write(
        tmp_path / "votes.csv"
    )
    team = Table({"detectid": catalog["detectid"], "vis_class": np.where(catalog["is_false"], 5, 0)})[:30]
    team["flag"] = 1
    team.write(tmp_path / "team.dat", format="ascii")
    words = ["dee", tmp_path / "all.fits", "--votes", tmp_path / "votes.csv", "-o", tmp_path / "dee.fits"]
    words += [
        "--spectra",
        spectra,
        "--map",
        path,
        "--report",
        tmp_path / "report",
        "--team",
        tmp_path / "team.dat",
    ]
    assert "--real-classes" in run(*words, status=1).err
    err = run(*words, "--real-classes", "5", "--false-classes", "-1,0").err
    assert "already pass" in err and "1 with no spectrum in spectra.fits" in err
    assert "any dee_mean: the team calls 67% of the 30 inspected false" in err
    new = Table.read(tmp_path / "dee.fits", mask_invalid=False)
    assert new[-1]["dee_bin"] == 0 and np.isnan(new[-1]["dee_mean"])
    new = new[:-1]
    np.testing.assert_array_equal(new["dee_x"][:-N_LATE], old["dee_x"])
    np.testing.assert_allclose(new["dee_mean"], _brute_force(new), atol=1e-6)
    assert len(Table.read(tmp_path / "report/vote_next.csv")) == np.isnan(new["dee_prob"]).sum()
    # The votes are now reversed. On each of 30 seeds all landed among their kind; by chance 56% would.
    assert np.mean((new["dee_mean"] > 0.45)[-N_LATE:] == catalog["is_false"][-N_LATE - 1 : -1]) > 0.85


def test_the_report_answers_first_checks_the_votes_and_lists_only_the_unvoted(run, mapped, public, tmp_path):
    catalog, votes, spectra, _ = public
    catalog, votes = catalog[:-N_LATE].copy(), votes.copy()
    ids = catalog["detectid"].tolist()
    catalog["dee_prob"] = np.where(np.arange(len(ids)) >= len(ids) - 10, 0.0, -1)
    catalog.write(tmp_path / "lines.fits")
    votes["dee_prob"][:6] = [0, 0.1, 0.3, 0.31, -1, np.nan]
    votes["n_votes"] = [10] * 4 + [0, 3] + [10] * (len(votes) - 6)
    votes.write(tmp_path / "votes.fits")
    team = Table({"detectid": ids[:5], "vis_class": [1, 1, 5, 1, 1]})
    team[:2].write(tmp_path / "a.csv")
    team[2:].write(tmp_path / "b.csv")
    words = ["dee", tmp_path / "lines.fits", "--votes", tmp_path / "votes.fits", "--spectra", spectra]
    words += ["--team", tmp_path / "a.csv", tmp_path / "b.csv", "--map", mapped[1]]
    err = run(*words, "-o", tmp_path / "dee.fits", "--report", tmp_path / "report").err
    assert "dee_prob < 0.1: the team calls 100% of the 1 inspected false (House et al.: 98%)" in err
    assert "dee_prob <= 0.3: the team calls 67% of the 3 inspected false (House et al.: 92%)" in err
    assert "any dee_prob: the team calls 75% of the 4 inspected" in err

    page = (tmp_path / "report/report.html").read_text()
    answer = re.search('class="answer">(.*)</p>', page)[1]
    below = np.sum(Table.read(tmp_path / "dee.fits")["dee_mean"] < np.float32(0.2))
    assert f"removes {below} of {len(ids)} " in answer and answer in err
    assert "the team calls 0% of the 1 that it inspected below the cut false" in answer
    assert re.search('class="warning">.*already pass', page) and re.search('class="note">.*refitting', page)
    assert "<td>dee_prob ≤ 0.3</td><td>3</td><td>0.667 (0.208 to 0.939)</td>" in page
    listed = Table.read(tmp_path / "report/vote_next.csv")["detectid"]
    assert sorted(listed) == sorted([ids[4], *ids[len(votes) : -10]])


def test_the_answer_advises_against_a_map_that_foretells_nothing(mapped, public):
    # One source in all was thrown back, so that two errors are more than any AUC can lie above 0.5.
    catalog, votes, spectra, _ = public
    votes = {"detectid": votes["detectid"], "dee_prob": np.arange(len(votes)) > 0}
    table = hetdex_cnn.dee_table(catalog[:-N_LATE], votes, spectra=spectra, map=mapped[1], jobs=1)
    assert "Do not use it at S/N 5.1 and above" in table.meta["summary"]["answer"]
    assert "Do not use" not in mapped[0].meta["summary"]["answer"]


@pytest.mark.parametrize(
    ("column", "value", "cause"), [("sn", 4.0, "S/N"), ("sn", 7.0, "S/N"), ("wave", 4444, "wave")]
)
def test_a_saved_map_is_refused_if_one_row_has_changed(mapped, public, column, value, cause):
    catalog, votes, spectra, _ = public
    catalog = catalog.copy()
    catalog[column][101] = value
    with pytest.raises(hetdex_cnn.InputError, match=f"1 sources .*{cause}.*{catalog['detectid'][101]}"):
        hetdex_cnn.dee_table(catalog, votes, spectra=spectra, map=mapped[1])


def test_what_is_not_the_public_release_is_refused(public, tmp_path):
    catalog, votes, spectra, values = public
    (tmp_path / "cut.fits").write_bytes(spectra.read_bytes()[:500_000])
    catalog.write(tmp_path / "catalog.fits")
    fewer = write_public_spectra(tmp_path / "fewer.fits", catalog["detectid"][1:], values)
    for source, path, cause in [
        (catalog, tmp_path / "cut.fits", "truncated"),
        (catalog, tmp_path / "catalog.fits", "no extension INFO"),
        (catalog, fewer, "shape"),
        (catalog["detectid", "sn"], spectra, "no wave.*detinfo"),
        ({"detectid": [1], "sn": [6], "wave": [4000]}, spectra, "None of the 1 ids"),
    ]:
        with pytest.raises(hetdex_cnn.InputError, match=cause):
            hetdex_cnn.dee_table(source, votes, spectra=path)


def test_detection_files_give_the_50_bins_and_take_the_result(run, survey, original, det, mapped, tmp_path):
    truth = Table.read(survey / "truth.fits")
    truth = truth[truth["sn"] >= np.float32(5.1)]
    truth = truth[:: len(truth) // 120]
    votes = {"detectid": truth["detectid"], "dee_prob": truth["label"]}
    table = hetdex_cnn.dee_table(
        truth, votes, tmp_path / "dee.fits", map=tmp_path / "map.npz", root=survey, jobs=1
    )
    saved = np.load(tmp_path / "map.npz")
    with tables.open_file(original) as h5:
        rows = np.flatnonzero(np.isin(h5.root.Detections.col("detectid"), saved["detectid"]))
        expected = _windows(h5.root.Detections.col("wave")[rows], h5.root.Spectra.col("spec1d")[rows])
    assert 0 < len(rows) < len(table)
    np.testing.assert_array_equal(saved["spectra"][: len(rows)], expected)
    run("annotate", det, "--scores", tmp_path / "dee.fits")
    np.testing.assert_array_equal(detections(det)["dee_mean"][rows], table["dee_mean"][: len(rows)])
    with pytest.raises(hetdex_cnn.InputError, match="SPEC, which cannot be mixed with Spectra"):
        hetdex_cnn.dee_table(truth, votes, map=mapped[1], root=survey)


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
    means = hetdex_cnn.dee_mean(spectra, votes, sn, jobs=1)
    np.testing.assert_allclose(means, np.r_[[np.nan] * 7, np.arange(7, 260) % 2], atol=0.05)
    assert "2 with spectrum identical" in caplog.text and "1 with fewer than 91 spectra" in caplog.text
    np.testing.assert_array_equal(hetdex_cnn.dee_mean(spectra, votes, sn, jobs=1), means)


def test_the_affinities_are_scikit_learns(two_kinds, monkeypatch):
    monkeypatch.setattr(tsne, "_ROWS_AT_ONCE", 100)
    spectra = np.float32(two_kinds[0] / 10)
    graph = kneighbors_graph(spectra, 90, mode="distance").power(2)
    expected = _joint_probabilities_nn(graph, 30, verbose=0).toarray()
    np.testing.assert_allclose(tsne.affinities(spectra, 0, 1).toarray(), expected, rtol=0.01, atol=1e-9)


def test_approximate_neighbours_give_the_same_answer(two_kinds, monkeypatch):
    monkeypatch.setattr(tsne, "_APPROXIMATE_FROM", 0)
    monkeypatch.setattr(tsne, "_nearest", None)
    # On each of 30 seeds every mean was exact.
    np.testing.assert_allclose(hetdex_cnn.dee_mean(*two_kinds, jobs=1), np.arange(260) % 2, atol=0.05)


def test_votes_that_the_spectra_cannot_foretell_get_a_warning(two_kinds, caplog):
    # Each spectrum has a near twin with the opposite vote, so the AUC is low: at most 0.13 on 30 seeds.
    spectra = np.repeat(two_kinds[0][:70], 2, axis=0) + 0.01 * two_kinds[0][100:240]
    hetdex_cnn.dee_mean(spectra, np.arange(140) % 2, two_kinds[2][:140], jobs=1)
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
