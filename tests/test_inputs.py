"""The ways to name rows, what `cutouts` stores with them, and what a run says."""

import dataclasses
import logging
import re
import resource
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tables
from astropy.table import Table
from helpers import detections, same_scores, score_table

import hetdex_cnn
from hetdex_cnn.cli import console
from hetdex_cnn.cli.main import COMMANDS, cli

IDS = 3_000_000_000 + np.arange(12)


@pytest.fixture(scope="module")
def cutouts(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("inputs") / "im2D.h5"
    hetdex_cnn.write_cutouts(original, path, detectid=IDS)
    return path


def write_index(root, det, shift=0):
    """hetdex_api's index of a survey: the first lines, and a continuum source."""
    lines = detections(det)[: len(IDS) + 1]
    index = Table({name: lines[name] for name in ("detectid", "shotid", "ra", "dec", "wave", "sn")})
    index["det_type"] = [b"line"] * len(IDS) + [b"cont"]
    index["detectid"][-1] = 3_090_000_000
    index["detectid"] += shift
    (path := root / "hdr3/survey/detect_index_hdr3.h5").parent.mkdir(exist_ok=True)
    with tables.open_file(path, "w") as h5:
        h5.create_table("/", "DetectIndex", obj=index.as_array())
    return path


def test_the_index_of_all_releases_finds_the_survey_above_it(det, plain_scores, tmp_path):
    index = write_index(tmp_path, det)
    same_scores(hetdex_cnn.score(index, where="det_type == 'line'"), plain_scores[:12])
    assert hetdex_cnn.score(index)["cnn_status"][-1] == 2
    assert hetdex_cnn.score(index, detectid=[42, IDS[3]])["cnn_score"][1] == pytest.approx(
        plain_scores["cnn_score"][3], abs=1e-6
    )
    with tables.open_file(index) as h5:
        same_scores(hetdex_cnn.score(SimpleNamespace(hdfile=h5, detectid=IDS[::-1])), plain_scores[11::-1])
    with pytest.raises(hetdex_cnn.InputError, match="detect_index_hdr3.h5 at other"):
        hetdex_cnn.score(write_index(tmp_path, det, shift=1))


def test_a_detections_may_be_filtered_or_closed(survey, original, plain_scores):
    sn = detections(original)["sn"][:12]
    with tables.open_file(original) as h5:
        detects = SimpleNamespace(hdfile=h5, detectid=IDS, sn=sn)
        same_scores(hetdex_cnn.score(detects, where=f"sn >= {sn[0]}"), plain_scores[:12][sn >= sn[0]])
        same_scores(
            hetdex_cnn.score(SimpleNamespace(hdfile=h5, detectid=IDS[3], sn=sn[3])), plain_scores[3:4]
        )
        assert len(hetdex_cnn.score(SimpleNamespace(hdfile=h5, detectid=IDS[:0], sn=sn[:0]))) == 0
    with pytest.raises(hetdex_cnn.InputError, match="has been closed"):
        hetdex_cnn.score(detects)
    same_scores(hetdex_cnn.score(detects, root=survey), plain_scores[:12])


def test_an_id_may_be_typed_where_a_file_goes(run, survey, original, plain_scores, tmp_path):
    for words in ([IDS[7], "--root", survey], [original, "--dets", IDS[7]]):
        run("score", *words, "-o", tmp_path / "one.fits", "--overwrite")
        same_scores(Table.read(tmp_path / "one.fits"), plain_scores[7:8])


def test_a_selection_is_taken_whole_and_keywords_lie_over_it(survey, det):
    chosen = hetdex_cnn.Selection(detectid=IDS[:3], root=survey)
    assert hetdex_cnn.score(IDS, selection=chosen)["detectid"].tolist() == IDS[:3].tolist()
    assert hetdex_cnn.get_cutouts(IDS, IDS[5], selection=chosen).detectid.tolist() == [IDS[5]]
    assert hetdex_cnn.annotate(det, selection=chosen).good == 3
    with pytest.raises(hetdex_cnn.InputError, match="takes a Selection, not dict"):
        hetdex_cnn.score(IDS, selection={"root": survey})


def test_a_tilde_works_in_every_path(run, det, cutouts, plain_scores, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(cutouts, tmp_path)
    shutil.copytree(hetdex_cnn.load_model("synthetic").folder, tmp_path / "model")
    Table({"detectid": IDS}).write(tmp_path / "ids.fits")
    home_det, ids = f"~/{det.relative_to(tmp_path)}", "~/ids.fits[1]"
    run("cutouts", ids, "--root", "~", "--shots", "~/hdr3/reduction/data", "-o", "~/again.h5")
    run("score", home_det, "--dets", ids, "--cutouts", "~/again.h5", "--model", "~/model", "-o", "~/out.fits")
    run("annotate", home_det, "--scores", "~/out.fits[1]")
    same_scores(detections(det)[:12], plain_scores[:12])
    for path in (home_det, ids, "~/model", "~/im2D.h5"):
        run("info", path)


def test_an_empty_selection_gives_empty_outputs_that_spoil_no_folder(survey, original, cutouts, tmp_path):
    for source in (original, cutouts, {"detectid": IDS}):
        assert len(hetdex_cnn.score(source, where="detectid < 0", add="prob", root=survey)) == 0
    assert hetdex_cnn.write_cutouts(original, tmp_path / "im2D_0.h5", where="sn < 0").rows == 0
    shutil.copy(cutouts, tmp_path)
    same_scores(
        hetdex_cnn.score(tmp_path, "synthetic-fibers", where="wave > 0"),
        hetdex_cnn.score(cutouts, "synthetic-fibers"),
    )


def test_where_on_stored_cutouts_sees_their_columns(original, cutouts):
    rows = detections(original)[:12]
    limit = np.median(rows["wave"])
    chosen = hetdex_cnn.get_cutouts(cutouts, where=f"(wave > {limit}) & (detectid != {IDS[-1]})")
    assert chosen.detectid.tolist() == IDS[:-1][rows["wave"][:-1] > limit].tolist()


@pytest.mark.parametrize("byteorder", ["little", "big"])
def test_a_table_with_logical_and_nested_columns_is_selected_from(cutouts, plain_scores, tmp_path, byteorder):
    rows = np.zeros(
        12, [("pos", [("x", "f4"), ("y", "f4")]), ("good", "?"), ("detectid", "i8"), ("sn", "f4")]
    )
    rows["detectid"], rows["good"], rows["sn"] = IDS, IDS % 2, np.arange(12)
    with tables.open_file(tmp_path / "det.h5", "w") as h5:
        h5.create_table("/", "Detections", rows.dtype, byteorder=byteorder).append(rows)
        h5.root._v_attrs.hetdex_cnn_simulated = np.int8(1)
    scores = hetdex_cnn.score(tmp_path / "det.h5", where="~good & (sn > 3)", cutouts=cutouts)
    same_scores(scores, plain_scores[4:12:2])


def test_a_plugins_format_may_be_a_dataclass(batch):
    @dataclasses.dataclass
    class Mine(hetdex_cnn.StoredCutouts):
        detectid: np.ndarray
        shape = (9, 100)

        def read(self, rows, wanted):
            return {"images": batch.images[rows]}

        def facts(self, rows):
            return {"field": np.array(["cosmos", "nep", "nep"])[rows]}

    chosen = hetdex_cnn.get_cutouts(Mine(batch.detectid[:3]), where="field == 'nep'")
    np.testing.assert_array_equal(chosen.images, batch.images[1:3])


def test_an_npz_may_hold_each_lines_wavelength(batch, tmp_path):
    catalog = {"detectid": IDS[:3], "wave": np.array([4000.0, 4500, 5000])}
    np.savez(tmp_path / "stack.npz", images=batch.images[:3], **catalog)
    chosen = hetdex_cnn.get_cutouts(catalog, cutouts=tmp_path / "stack.npz", wave=True)
    np.testing.assert_array_equal(chosen.images, batch.images[:3])


def test_a_detection_with_too_many_fibres_is_named_and_costs_only_its_row(det, plain_scores, caplog):
    with tables.open_file(det, "a") as h5:
        h5.root.Fibers.append(np.repeat(h5.root.Fibers[:1], 1001))
    scores = hetdex_cnn.score(det, detectid=IDS)
    assert scores["cnn_status"][0] == 2 and f"1,000 rows in /Fibers: {IDS[0]}" in caplog.text
    same_scores(scores[1:], plain_scores[1:12])


def _spec1d(path):
    with tables.open_file(path) as h5:
        return h5.root.Spec1D.read()


def test_spec1d_is_per_angstrom_and_a_real_files_is_corrected(det, tmp_path):
    with tables.open_file(det, "a") as h5:
        per_bin = h5.root.Spectra[:12][::-1]
        del h5.root._v_attrs.hetdex_cnn_simulated
    (note,) = hetdex_cnn.write_cutouts(det, tmp_path / "plain.h5", detectid=IDS[::-1]).notes
    assert note.level == logging.WARNING and "wdcor.txt" in note
    with tables.open_file(tmp_path / "plain.h5") as h5:
        assert "Spec1D" not in h5.root
    factor = np.linspace(0.8, 1.3, 1036)
    np.savetxt(det.with_name("wdcor.txt"), np.c_[3470 + 2 * np.arange(1036), factor])
    assert not hetdex_cnn.write_cutouts(det, tmp_path / "corrected.h5", detectid=IDS[::-1]).notes
    hetdex_cnn.write_cutouts(tmp_path / "corrected.h5", tmp_path / "copied.h5")
    divisor = 2 * factor
    for name in ("corrected", "copied"):
        stored = _spec1d(tmp_path / f"{name}.h5")
        assert stored["detectid"].tolist() == IDS[::-1].tolist()
        np.testing.assert_allclose(stored["spec1D"], per_bin["spec1d"] / divisor, rtol=1e-6)
        np.testing.assert_allclose(stored["spec1D_err"], per_bin["spec1d_err"] / divisor, rtol=1e-6)
    det.with_name("wdcor.txt").write_text("1.0\n")
    with pytest.raises(hetdex_cnn.InputError, match="factor for each"):
        hetdex_cnn.write_cutouts(det, tmp_path / "bad.h5", detectid=IDS)


def test_more_files_are_merged_than_may_be_open(cutouts, tmp_path):
    (folder := tmp_path / "shots").mkdir()
    with tables.open_file(cutouts) as h5:
        parts = {name: h5.get_node("/", name)[:1] for name in ("FiberImages", "Spec1D")}
    for k in range(64):
        with tables.open_file(folder / f"im2D_{k:02}.h5", "w") as h5:
            parts["Spec1D"]["spec1D"] = k
            for name, rows in parts.items():
                rows["detectid"] = k
                h5.create_table("/", name, obj=rows, chunkshape=1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 48, limits[1]))
    try:
        hetdex_cnn.write_cutouts(folder, tmp_path / "merged.h5")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert _spec1d(tmp_path / "merged.h5")["spec1D"][:, 0].tolist() == list(range(64))


def test_dee_reads_the_lines_of_our_cutouts_as_those_of_their_file(original, cutouts):
    from hetdex_cnn.dee.inputs import read_lines

    ours, theirs = (
        read_lines(source, hetdex_cnn.Selection(detectid=IDS), lambda *_: None)
        for source in (cutouts, original)
    )
    assert (ours.kind, len(ours.spectra)) == ("Spec1D", 12) and theirs.spectra.any()
    np.testing.assert_array_equal(ours.sn, theirs.sn)
    np.testing.assert_allclose(2 * ours.spectra, theirs.spectra, rtol=1e-6)


def test_the_library_names_the_keyword_and_the_command_the_flag(run, cutouts, tmp_path):
    with pytest.raises(hetdex_cnn.InputError, match="so `cutouts=` has no use"):
        hetdex_cnn.score(cutouts, cutouts=cutouts)
    said = run("score", cutouts, "--cutouts", cutouts, "-o", tmp_path / "out.fits", status=1).err
    assert said.endswith("so --cutouts has no use with it.\n")


def test_every_keyword_in_a_message_becomes_a_flag_that_exists(capsys):
    options = [option for name in COMMANDS for option in cli.get_command(None, name).params]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    for path in Path(hetdex_cnn.__file__).parent.rglob("*.py"):
        for keyword in re.findall(r"(?<!`)`[a-z_]+=[^`\n]*`(?!`)", path.read_text()):
            console.say(keyword, always=True)
    named = set(re.findall(r"^--[\w-]+", capsys.readouterr().err, re.MULTILINE))
    assert len(named) > 30 and named - flags == {"--selection"}  # which only a script can pass


def test_a_note_has_a_level_and_only_a_warning_outlasts_quiet(run, det, tmp_path):
    hetdex_cnn.annotate(det, scores=score_table(IDS))
    score_table([*IDS, 42], seed=2).write(tmp_path / "other.ecsv")
    notes = hetdex_cnn.annotate(det, scores=tmp_path / "other.ecsv").notes
    (warning,) = [note for note in notes if note.level == logging.WARNING]
    assert warning.startswith("12 rows keep a stored score") and len(notes) > 1
    said = run("annotate", det, "--scores", tmp_path / "other.ecsv", "-q").err
    assert said == "warning: 12 rows keep a stored score that differs; --overwrite replaces it\n"
