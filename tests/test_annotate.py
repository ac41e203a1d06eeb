import json
import shutil

import numpy as np
import pytest
import tables
from astropy.table import Table
from helpers import (
    detections,
    digest,
    record,
    same_scores,
    score_table,
    small_file,
    survey_data,
    write_checkpoints,
)

import hetdex_cnn


def test_annotate_adds_the_scores_and_changes_nothing_else(run, det, original, plain_scores):
    assert "rows scored with the model synthetic" in run("annotate", det).err
    rows = detections(det)
    same_scores(rows, plain_scores)
    assert (rows["cnn_score"].dtype, rows["cnn_status"].dtype) == (np.float32, np.int32)
    assert survey_data(det) == survey_data(original)
    assert record(det)["cnn_score"]["model_sha256"] == hetdex_cnn.load_model("synthetic").sha256
    assert [path.name for path in det.parent.iterdir()] == [det.name]
    facts = json.loads(run("info", det, "--json").out)
    assert facts["scored"] == len(rows) and facts["provenance"]["cnn_score"]["model"] == "synthetic"


def test_later_runs_fill_the_gaps_without_growing_the_file(run, det, shots, plain_scores):
    run("annotate", det, "-s", shots[0].stem, "--where", "sn > 6")
    rows, size = detections(det), det.stat().st_size
    chosen = (rows["shotid"] == rows["shotid"][0]) & (rows["sn"] > 6)
    assert np.array_equal(np.isnan(rows["cnn_score"]), ~chosen) and set(rows["cnn_status"][~chosen]) == {8}
    assert hetdex_cnn.annotate(det).reused == chosen.sum()
    same_scores(detections(det), plain_scores)
    before = digest(det)
    assert "unchanged" in run("annotate", det).err and digest(det) == before
    run("annotate", det, "--overwrite", "--model", "synthetic-fibers")
    assert det.stat().st_size == size


def test_a_missing_shot_costs_only_its_rows_and_never_a_stored_score(run, det, shots, plain_scores):
    target = shots[1].resolve()
    shots[1].unlink()
    assert shots[1].name in run("annotate", det, status=3).err
    rows = detections(det)
    assert np.array_equal(rows["cnn_status"] == 1, rows["shotid"] == rows["shotid"][-1])
    assert np.array_equal(np.isnan(rows["cnn_score"]), rows["cnn_status"] == 1)
    shots[1].symlink_to(target)
    shots[0].unlink()
    run("annotate", det)
    run("annotate", det, "--overwrite", status=3)
    same_scores(detections(det), plain_scores)


def test_one_column_never_mixes_two_models(run, det, shots, tmp_path):
    other = write_checkpoints(tmp_path / "other")
    run("annotate", det, "--add", "prob")
    before = digest(det)
    assert "--overwrite" in run("annotate", det, "--model", other, status=1).err
    shots[1].unlink()
    assert (
        "scored no row"
        in run("annotate", det, "--model", other, "--overwrite", "-s", shots[1].stem, status=1).err
    )
    assert "would lose their score" in run("annotate", det, "--model", other, "--overwrite", status=1).err
    assert digest(det) == before
    assert (
        "rows lose the old" in run("annotate", det, "--model", other, "--overwrite", "-s", shots[0].stem).err
    )
    rows = detections(det)
    assert np.array_equal(rows["cnn_status"] == 8, rows["shotid"] != rows["shotid"][0])
    assert np.isnan(rows["cnn_prob"]).all() and record(det)["cnn_score"]["model"] == "other"


def test_a_rows_columns_always_belong_to_its_score(run, det, plain_scores, tmp_path):
    moved, scores = tmp_path / "moved.npz", tmp_path / "moved.fits"
    cut = hetdex_cnn.get_cutouts(det)
    np.savez(moved, images=np.roll(cut.images, 3, axis=2), detectid=cut.detectid, sn=cut.sn, simulated=True)
    add_prob = ("--add", "prob")
    run("score", moved, "-o", scores)
    run("annotate", det)
    assert "keep a stored score that differs" in run("annotate", det, "--scores", scores).err
    same_scores(detections(det), plain_scores)
    run("annotate", det, *add_prob)
    before = detections(det)
    run("annotate", det, "--cutouts", moved, "--overwrite", "--where", "sn > 6")
    rows = detections(det)
    assert np.abs(rows["cnn_prob"] - before["cnn_prob"]).max() > 0.05
    run("annotate", det, *add_prob)
    np.testing.assert_allclose(detections(det)["cnn_prob"], rows["cnn_prob"], atol=1e-4)


def test_a_fitted_probability_is_made_anew_when_more_rows_are_scored(det):
    hetdex_cnn.annotate(det, detectid=3_000_000_000 + np.arange(5), add="prob")
    hetdex_cnn.annotate(det)
    np.testing.assert_allclose(
        detections(det)["cnn_prob"], hetdex_cnn.score(det, add="prob")["cnn_prob"], atol=1e-4
    )


def test_cutouts_of_the_same_ids_from_other_shots_are_refused(det, tmp_path):
    hetdex_cnn.write_cutouts(det, tmp_path / "im2D.h5", where="sn > 9")
    with tables.open_file(det, "a") as h5:
        h5.root.Detections.cols.shotid[:] += 1000
    with pytest.raises(hetdex_cnn.InputError, match="from other shots"):
        hetdex_cnn.annotate(det, cutouts=tmp_path / "im2D.h5")


@pytest.mark.parametrize("column", ["cnn_score", "dee_mean"])
def test_a_file_that_pytables_has_copied_takes_a_longer_record(tmp_path, column):
    path, copy = small_file(tmp_path / "det.h5"), tmp_path / "copy.h5"
    ids = detections(path)["detectid"]
    hetdex_cnn.annotate(path, scores=score_table(ids))
    tables.copy_file(path, copy, propindexes=True)
    new = score_table(ids, seed=2, model="a longer name")[["detectid", "cnn_score"]]
    new.rename_column("cnn_score", column)
    hetdex_cnn.annotate(copy, scores=new, overwrite=True)
    np.testing.assert_array_equal(detections(copy)[column], new[column])
    assert (
        column in hetdex_cnn.info(copy)["provenance"] and survey_data(copy).keys() == survey_data(path).keys()
    )


def test_parts_in_separate_calls(run, det, shots, plain_scores, tmp_path):
    """Text needs its model named, and does not show that two parts have one calibration."""
    for shot in shots:
        run("score", det, "-s", shot.stem, "--add", "prob", "-o", tmp_path / "part.csv", "--overwrite")
        err = run("annotate", det, "--scores", tmp_path / "part.csv", "--model", "synthetic").err
    assert "cnn_prob is left out" in err and record(det)["cnn_score"]["model"] == "synthetic"
    same_scores(detections(det), plain_scores)


def test_remove_gives_back_the_old_table(run, det, original):
    run("annotate", det)
    run("annotate", det, "--remove")
    assert detections(det).tobytes() == detections(original).tobytes()
    assert survey_data(det) == survey_data(original)
    assert "none of our columns" in run("annotate", det, "--remove").err


@pytest.mark.parametrize("rows", ["shuffled", "repeated", "one", "none"])
def test_any_rows_work(det, plain_scores, rows):
    n = len(plain_scores)
    order = {
        "shuffled": np.random.default_rng(0).permutation(n),
        "repeated": [5, 3, 5, n - 1],
        "one": [7],
        "none": [],
    }[rows]
    with tables.open_file(det, "a") as h5:
        kept = h5.root.Detections.read()[order]
        h5.remove_node("/Detections")
        h5.create_table("/", "Detections", kept.dtype).append(kept)
    assert hetdex_cnn.annotate(det).good == len(order)
    same_scores(detections(det), plain_scores[np.array(order, int)])


def _without(node):
    def spoil(path):
        with tables.open_file(path, "a") as h5:
            h5.remove_node(node)

    return spoil


def _unmarked(path):
    with tables.open_file(path, "a") as h5:
        del h5.root._v_attrs.hetdex_cnn_simulated


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda path: path.write_bytes(b""), [], "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:2_000_000]), [], "truncated"),
        (lambda path: path.write_text("detectid\n1\n"), [], "not an HDF5 file"),
        (_without("/Fibers"), [], "no /Fibers table"),
        (_without("/Detections"), [], "no /Detections table"),
        (lambda path: path.chmod(0o444), [], "`hetdex-cnn score`"),
        (
            lambda path: shutil.rmtree(path.parents[1] / "reduction"),
            ["--model", "nowhere"],
            "published p_cnn",
        ),
        (_unmarked, [], "fetch-model"),
        (None, ["--model", "nowhere"], "nowhere does not exist"),
        (None, ["--where", "snr > 5"], "no column snr"),
        (None, ["--where", "sn >"], "cannot be parsed"),
        (None, ["-s", "2020"], "not a shot"),
        (None, ["--add", "nothing"], "not known"),
        (None, ["--device", "nothing"], "--device nothing cannot"),
    ],
)
def test_bad_input_gets_one_line_and_the_file_keeps_its_bytes(run, det, spoil, options, message):
    if spoil:
        spoil(det)
    before = digest(det)
    err = run("annotate", det, *options, status=1).err
    assert message in err and err.count("\n") == 1
    assert digest(det) == before


def test_a_missing_file_and_wrong_usage(run, tmp_path):
    assert "does not exist" in run("annotate", tmp_path / "none.h5", status=1).err
    run("annotate", status=2)


def test_a_column_that_is_not_ours_needs_overwrite(tmp_path):
    path = tmp_path / "det.h5"
    with tables.open_file(path, "w") as h5:
        h5.create_table(
            "/", "Detections", obj=np.array([(1, 7.0), (2, 8.0)], [("detectid", "i8"), ("cnn_score", "f8")])
        )
    with pytest.raises(hetdex_cnn.InputError, match="did not write"):
        hetdex_cnn.annotate(path, scores=score_table([1]))
    hetdex_cnn.annotate(path, remove=True)
    assert detections(path)["cnn_score"].tolist() == [7, 8]
    hetdex_cnn.annotate(path, scores=score_table([1]), overwrite=True)
    assert np.isnan(detections(path)["cnn_score"]).tolist() == [False, True]


def test_launcher_parts_give_the_scores_of_a_plain_run(run, det, shots, plain_scores, tmp_path):
    parts = [tmp_path / f"part{k}.fits" for k in range(3)]
    for shot, part in zip([shots[0].stem, "20990101v001", shots[1].stem], parts, strict=True):
        run("score", det, "-s", shot, "-o", part)
    assert shots[1].stem.replace("v", "") in run("annotate", det, "--scores", *parts[:2], status=3).err
    run("annotate", det, "--scores", *parts, "--add", "prob")
    same_scores(detections(det), plain_scores)
    np.testing.assert_allclose(
        detections(det)["cnn_prob"], hetdex_cnn.score(det, add="prob")["cnn_prob"], atol=1e-4
    )


def test_score_tables_that_would_spoil_the_column_are_refused(tmp_path):
    path = small_file(tmp_path / "det.h5")
    ids, before = detections(path)["detectid"], digest(path)
    simulated = score_table(ids)
    simulated.meta["simulated"] = True
    for scores, message in [
        ([score_table(ids[:5]), score_table(ids[5:], model="b")], "2 models"),
        ([score_table(ids), score_table(ids[:3], seed=2)], "3 ids are repeated with different"),
        (score_table(ids + 10**6), "None of the 3,000 ids"),
        ([score_table(ids[:1]), simulated], "simulated"),
        (Table({"detectid": ids}), "has no column cnn_score"),
    ]:
        with pytest.raises(hetdex_cnn.InputError, match=message):
            hetdex_cnn.annotate(path, scores=scores)
    assert digest(path) == before


def test_text_tables_have_no_model_and_upstreams_placeholders_are_unscored(tmp_path):
    path, text = small_file(tmp_path / "det.h5"), tmp_path / "upstream.txt"
    text.write_text("detectid CNN_Score_2D_Spectra\n5000000001 0.25\n5000000002 1.0\n5000000003 -1\n")
    hetdex_cnn.annotate(path, scores=text)
    np.testing.assert_array_equal(detections(path)["cnn_score"][:4], [0.25, np.nan, np.nan, np.nan])
    assert (
        detections(path)["cnn_status"][:4].tolist() == [0, 2, 2, 8]
        and record(path)["cnn_score"]["model"] == "unknown"
    )
    with pytest.raises(hetdex_cnn.InputError, match="never mixes"):
        hetdex_cnn.annotate(path, scores={"detectid": [5000000009], "cnn_score": [0.5]})
    hetdex_cnn.annotate(path, scores={"detectid": [5000000001, 5000000009], "cnn_score": [0.25, 0.5]})
    assert detections(path)["cnn_score"][8] == 0.5


def test_a_users_index_on_our_column_never_answers_with_old_values(tmp_path):
    path = small_file(tmp_path / "det.h5")
    ids = detections(path)["detectid"]
    hetdex_cnn.annotate(path, scores=score_table(ids))
    with tables.open_file(path, "a") as h5:
        h5.root.Detections.cols.cnn_score.create_csindex()
    new = score_table(ids, seed=2, model="b")
    hetdex_cnn.annotate(path, scores=new, overwrite=True)
    with tables.open_file(path) as h5:
        assert (
            h5.root.Detections.read_where("cnn_score > 0.99")["detectid"].tolist()
            == ids[new["cnn_score"] > 0.99].tolist()
        )


@pytest.mark.parametrize("settings", [{"filters": tables.Filters(1, "zlib")}, {"byteorder": "big"}])
def test_compressed_and_big_endian_tables(tmp_path, settings):
    path = small_file(tmp_path / "det.h5", **settings)
    ids, before = detections(path)["detectid"], survey_data(path)
    for part in (ids[:100], ids):
        hetdex_cnn.annotate(path, scores=score_table(part))
    same_scores(detections(path), score_table(ids))
    assert survey_data(path) == before
