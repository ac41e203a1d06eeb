import shutil

import numpy as np
import pytest
import tables
from astropy.table import Table
from helpers import reference_cutout, same_scores

import hetdex_cnn


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-6 * np.abs(theirs).max())


@pytest.mark.parametrize(("height", "width"), [(9, 100), (50, 32), (1, 1), (4, 7), (301, 1032)])
def test_cutouts_follow_the_algorithm_at_any_size(original, height, width):
    with tables.open_file(original) as det:
        rows = det.root.Detections.read_where("shotid == 20200101001")
        ids = rows["detectid"][[rows[key].argsort()[end] for key in ("wave", "y_raw") for end in (0, -1)]]
        ours = hetdex_cnn.get_cutouts(det, ids, width, height)
        with tables.open_file(original.parents[1] / "reduction/data/20200101v001.h5") as shot:
            for detectid, image in zip(ids, ours.images, strict=True):
                close(image, reference_cutout(det, shot, detectid, height, width))
        assert det.isopen
    if width == 100:
        assert ours.status[:2].tolist() == [16, 16]


def _rewrite_shot(link, edit=lambda name, rows: rows, **settings):
    source = link.resolve()
    link.unlink()
    with tables.open_file(source) as old, tables.open_file(link, "w") as new:
        for table in old.root.Data._f_iter_nodes("Table"):
            rows = table.read()
            wanted = [
                n
                for n in rows.dtype.names
                if rows[n].ndim == 1 or n in ("clean_image", "trace", "wavelength")
            ]
            rows = edit(table.name, rows[wanted].astype([(n, rows.dtype[n]) for n in wanted]))
            new.create_table(
                "/Data", table.name, obj=rows, createparents=True, chunkshape=table.chunkshape, **settings
            )


@pytest.mark.filterwarnings("ignore::tables.PerformanceWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"filters": tables.Filters(1, "blosc2:lz4")},
        {"byteorder": "big"},
        {"edit": lambda name, rows: rows[::-1].copy() if name == "Images" else np.roll(rows, 50)},
    ],
)
def test_compressed_and_unusual_shots_give_the_same(det, shots, settings):
    ids = 3_000_000_000 + np.arange(0, 200, 9)
    plain = hetdex_cnn.get_cutouts(det, ids, wave=True, fibers=True)
    _rewrite_shot(shots[0], **settings)
    for name, values in hetdex_cnn.get_cutouts(det, ids, wave=True, fibers=True).arrays().items():
        np.testing.assert_array_equal(values, getattr(plain, name))


@pytest.mark.parametrize("damage", ["truncated", "garbage", "another shot"])
def test_a_bad_shot_costs_only_its_own_rows(det, shots, plain_scores, damage):
    with open(shots[1] if damage == "another shot" else shots[0], "rb") as file:
        content = {"truncated": file.read(5_000_000), "garbage": b"x" * 5000}.get(damage)
    shots[0].unlink()
    shots[0].write_bytes(content) if content else shots[0].symlink_to(shots[1].resolve())
    found = hetdex_cnn.score(det)
    lost = np.isnan(found["cnn_score"])
    assert (
        set(found["cnn_status"][lost]) == {2 if damage == "another shot" else 1} and lost[0] and not lost[-1]
    )
    same_scores(found[~lost], plain_scores[~lost])


def test_a_missing_fibre_and_bad_pixels_cost_only_their_own_rows(det, shots, plain_scores):
    first = 3_000_000_000
    with tables.open_file(det, "a") as h5:
        fibers = h5.root.Fibers
        rows = fibers.read()
        rows["multiframe"][np.flatnonzero(rows["detectid"] == first)[0]] = b"multi_000_000_000_LL"
        rows["weight"][rows["detectid"] == first + 1] = 0
        rows["wavein"][np.flatnonzero(rows["detectid"] == first + 2)[0]] = np.nan
        h5.remove_node(fibers)
        h5.create_table(
            "/", "Fibers", obj=np.random.default_rng(0).permutation(rows[rows["detectid"] != first + 3])
        )
    found = hetdex_cnn.score(det)
    assert (found["cnn_status"][:4] & 15).tolist() == [2, 4, 2, 2] and np.isnan(found["cnn_score"][:4]).all()
    same_scores(found[4:], plain_scores[4:])


def test_ids_span_releases_and_keep_their_order(survey, monkeypatch, tmp_path):
    ids = [5_000_000_003, 3_000_000_007, 42, 4_013_843_060, 3_000_000_007]
    monkeypatch.setenv("HETDEX_ROOT", str(survey))
    found = hetdex_cnn.score(ids)
    assert found["detectid"].tolist() == ids and found["cnn_status"][2] == 2
    for row, release in ((0, "hdr5"), (1, "hdr3"), (3, "hdr4"), (4, "hdr3")):
        alone = hetdex_cnn.score(survey / release / "detect" / f"detect_{release}.h5", detectid=ids[row])
        same_scores(alone, found[row : row + 1])
    with pytest.raises(hetdex_cnn.InputError, match="`root=`"):
        hetdex_cnn.score(ids, root=tmp_path)


def test_a_release_that_is_absent_is_named(run, det, survey, tmp_path):
    err = run("score", survey / "truth.fits", "--root", tmp_path, "-o", tmp_path / "out.fits", status=3).err
    assert "detect_hdr4.h5, detect_hdr5.h5" in err


def test_sn_is_the_catalogs_and_is_corrected_for_hdr3(survey, original):
    truth = Table.read(survey / "truth.fits")
    with tables.open_file(original) as h5:
        raw = h5.root.Detections.cols.sn[:]
    sn = hetdex_cnn.get_cutouts(original, width=1).sn
    np.testing.assert_allclose(sn, truth["sn"][: len(sn)], rtol=1e-6)
    assert set(np.round(raw / sn, 2).astype(float).round(2)) == {1.0, 1.07}
    assert hetdex_cnn.get_cutouts({"detectid": [3_000_000_000], "SN": [9.5]}, root=survey).sn[0] == 9.5


def test_stored_cutouts_score_as_the_shots_do(run, det, plain_scores, tmp_path):
    out, fibers = tmp_path / "im2D.h5", hetdex_cnn.score(det, "synthetic-fibers")
    run("cutouts", det, "-o", out)
    with tables.open_file(out) as h5:
        assert h5.root.FiberImages.colnames == ["detectid", "im_wave", "im_sum", "im_array"]
        assert h5.root.FiberImages.rowsize == 18_408
    same_scores(hetdex_cnn.score(out), plain_scores)
    same_scores(hetdex_cnn.score(out, "synthetic-fibers"), fibers)
    with tables.open_file(out, "a") as h5:
        h5.remove_node("/CutoutInfo")  # now it is as get_spec2D writes it, with no weights
    with pytest.raises(hetdex_cnn.InputError, match="weights"):
        hetdex_cnn.score(out, "synthetic-fibers")
    shutil.rmtree(det.parents[1] / "reduction")
    hetdex_cnn.annotate(det, "synthetic-fibers", cutouts=out)
    np.testing.assert_allclose(
        Table.read(det, path="Detections")["cnn_score"], fibers["cnn_score"], atol=1e-6
    )


def test_no_output_is_replaced_unasked_and_survey_files_never(run, det, shots, tmp_path):
    out = tmp_path / "scores.fits"
    out.write_text("mine")
    assert "--overwrite" in run("score", det, "-o", out, status=1).err and out.read_text() == "mine"
    assert "is an input" in run("cutouts", det, "-o", det, "--overwrite", status=1).err
    assert "never replaced" in run("score", det, "-o", shots[0], "--overwrite", status=1).err
    assert "must end in" in run("score", det, "-o", tmp_path / "scores.xlsx", status=1).err
    assert "1 to 1032" in run("cutouts", det, "-o", tmp_path / "c.h5", "-dx", 5000, status=1).err
