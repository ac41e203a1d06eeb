"""Finished tables, joined to a detection file that spans several blocks of the join."""

import numpy as np
import pytest
import tables
from astropy.table import Table
from helpers import detections, same_scores, score_table

import hetdex_cnn

N = 50
IDS = 5_000_000_001 + np.random.default_rng(0).permutation(N)
SHOTS = 20240101001 + np.arange(N) // 10
SCORES = score_table(IDS)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("hetdex_cnn.scoring.annotation._BLOCK", 16)
    with tables.open_file(tmp_path / "det.h5", "w") as h5:
        h5.create_table("/", "Detections", obj=Table({"detectid": IDS, "shotid": SHOTS}).as_array())
    return tmp_path / "det.h5"


def changed(table, **columns):
    table = table.copy()
    for name, values in columns.items():
        table[name] = values
    return table


def test_each_row_gets_the_score_and_status_of_its_own_id(path):
    scores = changed(SCORES, cnn_status=16 * (np.arange(N) % 4))
    hetdex_cnn.annotate(path, scores=[scores[30:], scores[:30][::-1]])
    same_scores(detections(path), scores)


def test_only_the_selected_rows_are_filled(path):
    hetdex_cnn.annotate(path, scores=SCORES, shotid=SHOTS[[10, 40]])
    rows, selected = detections(path), np.isin(SHOTS, SHOTS[[10, 40]])
    same_scores(rows[selected], SCORES[selected])
    assert np.isnan(rows["cnn_score"][~selected]).all() and set(rows["cnn_status"][~selected]) == {8}


def test_a_shot_is_missing_only_if_neither_the_parts_nor_the_file_have_its_scores(path):
    hetdex_cnn.annotate(path, scores=SCORES[:10])
    summary = hetdex_cnn.annotate(path, scores=[SCORES[10:20], SCORES[30:]])
    assert summary.missing == [str(SHOTS[20])]


@pytest.mark.parametrize(
    ("stored", "offered"),
    [([0.3, 0.4], [0.3, 0.5]), ([0.0, 0.99999], [0.0, 0.99999])],
    ids=["one differs", "any models agree at the ends"],
)
def test_a_table_without_a_model_must_show_that_it_is_the_stored_one(path, stored, offered):
    hetdex_cnn.annotate(path, scores=changed(SCORES[:2], cnn_score=stored))
    with pytest.raises(hetdex_cnn.InputError, match="never mixes"):
        hetdex_cnn.annotate(path, scores={"detectid": IDS[:3], "cnn_score": [*offered, 0.6]})


def test_a_stored_score_gives_way_only_to_another_score_and_only_with_overwrite(path):
    first = changed(SCORES[:3], cnn_score=[0.1, 0.2, 0.3], cnn_scatter=[0.01, 0.02, 0.03])
    second = changed(SCORES[:4], cnn_score=[0.1, 0.5, np.nan, 0.4])
    hetdex_cnn.annotate(path, scores=first)
    for overwrite, score, scatter in (
        (False, [0.1, 0.2, 0.3, 0.4], [0.01, 0.02, 0.03, np.nan]),
        (True, [0.1, 0.5, 0.3, 0.4], [0.01, np.nan, 0.03, np.nan]),
    ):
        hetdex_cnn.annotate(path, scores=second, overwrite=overwrite)
        np.testing.assert_allclose(detections(path)["cnn_score"][:4], score)
        np.testing.assert_allclose(detections(path)["cnn_scatter"][:4], scatter)


def test_a_further_column_is_taken_only_with_the_score_that_it_belongs_to(path):
    hetdex_cnn.annotate(path, scores=changed(SCORES[:2], cnn_score=[0.1, 0.2]))
    hetdex_cnn.annotate(path, scores=changed(SCORES[:2], cnn_score=[0.1, 0.7], cnn_scatter=[0.01, 0.07]))
    np.testing.assert_allclose(detections(path)["cnn_scatter"][:2], [0.01, np.nan])


def test_a_probability_is_taken_only_with_its_own_score(path):
    with_probability = changed(SCORES, cnn_prob=SCORES["cnn_score"] / 2)
    hetdex_cnn.annotate(path, scores=SCORES)
    hetdex_cnn.annotate(path, scores=changed(with_probability, cnn_score=SCORES["cnn_score"] / 2 + 0.5))
    assert np.isnan(detections(path)["cnn_prob"]).all()
    hetdex_cnn.annotate(path, scores=with_probability)
    np.testing.assert_array_equal(detections(path)["cnn_prob"], with_probability["cnn_prob"])


def test_dee_mean_is_completed_from_one_map_and_replaced_whole_by_another(path):
    def stored_after(values, **options):
        hetdex_cnn.annotate(path, scores={"detectid": IDS[:3], "dee_mean": values}, **options)
        return detections(path)["dee_mean"][:3]

    stored_after([0.1, 0.2, np.nan])
    np.testing.assert_allclose(stored_after([np.nan, 0.2, 0.3]), [0.1, 0.2, 0.3])
    with pytest.raises(hetdex_cnn.InputError, match="1 rows already have another dee_mean"):
        stored_after([np.nan, 0.9, 0.3])
    np.testing.assert_allclose(stored_after([np.nan, 0.9, 0.3], overwrite=True), [np.nan, 0.9, 0.3])


def test_score_and_status_are_made_to_agree_and_a_retry_beats_a_failure(path):
    failed = changed(SCORES[:3], cnn_score=[np.nan, 0.5, 1.0], cnn_status=[1, 4, 0])
    hetdex_cnn.annotate(path, scores=[failed, changed(SCORES[:1], cnn_score=[0.25])])
    rows = detections(path)[:3]
    assert rows["cnn_status"].tolist() == [0, 4, 0]
    assert (
        rows["cnn_score"][0] == 0.25 and np.isnan(rows["cnn_score"][1]) and 0.9999 < rows["cnn_score"][2] < 1
    )


def test_one_simulated_part_keeps_all_the_parts_from_a_real_file(path):
    simulated = SCORES[25:].copy()
    simulated.meta["simulated"] = True
    with pytest.raises(hetdex_cnn.InputError, match="simulated"):
        hetdex_cnn.annotate(path, scores=[SCORES[:25], simulated])
