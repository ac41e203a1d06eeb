"""A release's cuts on rows that lack a value, repeat an id, or meet several cuts at once."""

import numpy as np
import pytest
import toy_sky
from astropy.table import Table

import hetdex_cnn

FIRST = 5_000_000_001


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Make a release, without its figures, of a table or of rows that each change a good row."""
    monkeypatch.setattr("hetdex_cnn.release.release.write_survey_report", lambda *arguments: None)

    def release(rows, **options):
        if isinstance(rows, list):
            rows = Table(
                [{"detectid": FIRST + i, "p_cnn": 0.9, **rows[0], **row} for i, row in enumerate(rows)]
            )
        hetdex_cnn.make_release(rows, tmp_path / "out", overwrite=True, **options)
        return Table.read(tmp_path / "out/catalog.fits", mask_invalid=False)

    return release


def test_a_row_with_no_value_for_a_cut_is_not_selected(release):
    good = {"flag_seldet": 1.0, "flag_best": 1.0, "chi2": 1.0, "sn": 6.0, "z_hetdex": 2.5}
    rows = [good, {"flag_seldet": 0}, *({name: blank} for name in good for blank in (np.nan, -999))]
    assert release(rows)["detectid"].tolist() == [FIRST]


def test_an_id_is_kept_if_any_of_its_rows_passes_the_cuts(release):
    rows = release([{"sn": 4.0}, {"detectid": FIRST, "sn": 6.0}, {"detectid": FIRST, "sn": 7.0}])
    assert rows["sn"].tolist() == [6.0]


def test_the_two_column_tables_hold_lines_only_by_type_and_in_order(release, tmp_path):
    continuum = [{"detectid": first * 10**7 + 1} for first in (219, 309, 409, 509)]
    types = [{"source_type": name} for name in ("lae", "oii", "lzg", "star", "agn")]
    release([*types, {"detectid": FIRST - 1}, *continuum])
    lae, oii = (Table.read(tmp_path / f"out/cnn_{name}.txt", format="ascii") for name in ("lae", "oii"))
    assert (lae["detectid"] - FIRST).tolist() == [-1, 0] and (oii["detectid"] - FIRST).tolist() == [1, 2]


def test_a_threshold_of_0_passes_every_scored_row(release):
    rows = release([{"p_cnn": 0.0}, {"p_cnn": 0.3}, {"p_cnn": np.nan}], threshold=0)
    assert rows["flag_pass"].tolist() == [1, 1, 0]


def test_given_tables_replace_the_catalogs_own_columns_and_an_absent_id_says_so(release):
    given = {"detectid": [FIRST], "cnn_score": [0.8], "dee_mean": [0.6]}
    rows = release([{"dee_mean": 0.1}, {}], scores=given, min_dee_mean=0.2)
    assert rows["flag_pass"].tolist() == [1, 0] and rows["cnn_status"].tolist() == [0, 8]
    assert rows["dee_mean"][0] == np.float32(0.6)


def test_gains_and_losses_are_those_of_the_score_alone(release):
    new = {"detectid": FIRST + np.arange(3), "cnn_score": [0.9, 0.9, 0.1]}
    rows = release([{"p_conf": 0.9, "p_cnn": 0.5}, {"p_conf": 0.1}, {}], scores=new, min_p_conf=0.5)
    assert rows["pass_change"].tolist() == [0, 0, -1]


def test_a_purity_goal_is_met_by_the_rows_that_pass_the_other_cuts(release, tmp_path):
    sample = toy_sky.draw(4000, seed=3)
    model = hetdex_cnn.calibrate(sample, sample, tmp_path / "model", scores=sample)
    sample["p_conf"] = np.where(sample["sn"] < 6, 0.9, 0.1)  # rejects the surest rows
    for each_slice in (False, True):
        rows = release(sample, model=model, purity=0.7, min_p_conf=0.5, each_slice=each_slice)
        passed = rows[rows["flag_pass"] == 1]
        # The threshold is chosen on these same probabilities, so the margin is one row's share of a slice.
        assert passed["sn"].max() < 6 and passed["cnn_prob"].mean() == pytest.approx(0.7, abs=0.01)
