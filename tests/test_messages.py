"""What a run says of its rows is true, and safe to print; and rough scores stay out of the record."""

import json

import fitsio
import numpy as np
import pytest
from astropy.table import Table
from helpers import detections, digest, elixer_scores, same_scores, write_checkpoints
from hypothesis import given, settings
from hypothesis import strategies as st

import hetdex_cnn
from hetdex_cnn.tableio.write import write_table


def test_a_rough_score_enters_no_file_calibration_or_release(run, det, survey, plain_scores, tmp_path):
    narrow, rough, catalog = tmp_path / "narrow.h5", tmp_path / "rough.csv", survey / "source_catalog.fits"
    run("cutouts", det, "--width", 49, "-o", narrow)
    assert "narrow" in run("score", narrow, "-o", rough).err
    before, calibrate = digest(det), ("calibrate", "--labels", survey / "truth.fits", "-o", tmp_path / "m")
    for words in (
        ("annotate", det, "--cutouts", narrow),
        ("annotate", det, "--scores", rough),
        (*calibrate, narrow),
        (*calibrate, "--scores", rough),
        ("release", catalog, "--scores", rough, "-o", tmp_path / "release"),
    ):
        assert "rough score" in run(*words, status=1).err
    assert digest(det) == before

    assert np.isnan(hetdex_cnn.score(narrow, add="prob")["cnn_prob"]).all()
    mixed = hetdex_cnn.score(narrow)
    mixed[10:] = plain_scores[10:]
    hetdex_cnn.annotate(det, scores=mixed)
    assert np.isnan(detections(det)["cnn_score"][:10]).all()
    same_scores(detections(det)[10:], plain_scores[10:])
    hetdex_cnn.make_release(catalog, tmp_path / "release", scores=mixed)
    released = Table.read(tmp_path / "release/catalog.fits", mask_invalid=False)
    was_rough = np.isin(released["detectid"], mixed["detectid"][:10])
    assert was_rough.any() and np.isnan(released["p_cnn"][was_rough]).all()


def test_bright_lines_are_familiar(batch):
    bright = batch[batch.sn > 20]
    assert len(bright) >= 5 and not (hetdex_cnn.score(bright)["cnn_status"] & 32).any()


def test_stars_are_not_lines_and_are_not_missing(run, survey, tmp_path):
    catalog = Table.read(survey / "source_catalog.fits")
    stars = catalog["detectid"][catalog["source_type"] == "star"]
    said = run("score", survey / "source_catalog.fits", "--root", survey, "-o", tmp_path / "s.fits").err
    assert f"{len(stars)}  not lines" in said and "missing" not in said
    for words in (("info", tmp_path / "s.fits"), ("check", stars[0], "--root", survey)):
        said = run(*words).out
        assert "star" in said and "missing" not in said
    with pytest.raises(hetdex_cnn.InputError, match="not lines"):
        hetdex_cnn.score(stars, root=survey)


@pytest.mark.parametrize(
    "content",
    [
        "x" * 100_000,
        "some words " * 20_000,
        "\x1b]0;title\x07name,b\x1b[2J\n1,2\n",
        "detectid,cnn_score\n5000000001,\x1b[31m" + "9" * 50_000 + "z\n",
        "detectid,cnn_score,\x1b[2J\u202e\n5000000001,0.5,1\n",
    ],
    ids=range(5),
)
def test_no_message_prints_a_whole_file_or_a_control_character(run, det, tmp_path, content):
    (path := tmp_path / "odd.csv").write_text(content)
    is_table = content.endswith("0.5,1\n")
    outcome = run("info", path, status=0 if is_table else 1)
    with pytest.raises(hetdex_cnn.HetdexCnnError) as refusal:
        hetdex_cnn.annotate(det, scores=path)
    for said in (outcome.out + outcome.err, str(refusal.value)):
        assert len(said) < 1600 and said.replace("\n", "").isprintable()


@settings(max_examples=60)
@given(text=st.text("ab &'/\\\"é", min_size=50, max_size=250), column=st.sampled_from([[1, 2], ["a", "b"]]))
def test_cfitsio_reads_our_headers_back(tmp_path_factory, text, column):
    path = tmp_path_factory.getbasetemp() / "header.fits"
    write_table({"x": np.array(column)}, path, {"options": json.dumps({"source": text})})
    assert json.loads(fitsio.read_header(str(path), 1)["OPTIONS"]) == {"source": text}


@pytest.mark.parametrize(("name", "decimals"), [("p_cnn", 3), ("CNN_Score_2D_Spectra", 9)])
def test_score_says_how_many_agree_with_the_catalogs_own(batch, stored, tmp_path, name, decimals):
    some, model = batch[:200], write_checkpoints(tmp_path / "weights")
    theirs = elixer_scores(some.images, model).astype(float).round(decimals).astype("f4")
    theirs[:7] = 1  # unscored
    n = np.count_nonzero((theirs > 0) & (theirs < 1))

    def notes(model):
        catalog = Table({"detectid": some.detectid, "sn": some.sn, name: theirs})
        how = {"cutouts": stored / "cutouts.h5", "overwrite": True}
        return hetdex_cnn.write_scores(catalog, tmp_path / "s.fits", model, **how).notes

    assert n > 100 and notes(model)[0].startswith(f"{n} of {n} scores agree")
    row = np.abs(theirs - 0.5).argmin()
    theirs[row] += 0.004
    (note,) = notes(model)
    assert note.startswith(f"only {n - 1} of {n}") and f"at {some.detectid[row]}" in note
    assert abs(float(note.split("gap is ")[1].split(",")[0]) - 0.004) < 0.0006
    assert notes("synthetic") == []
