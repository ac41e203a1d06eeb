"""What ``overwrite`` may replace: the same rule for every command."""

import shutil

import h5py
import numpy as np
import pytest
from astropy.table import Table
from helpers import digest

import hetdex_cnn


@pytest.fixture(scope="module")
def inputs(stored, truth, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    catalog = Table.read(stored / "source_catalog.fits")
    catalog[np.isin(catalog["detectid"], truth["detectid"][:300])].write(folder / "catalog.fits")
    truth[:300].write(folder / "labels.fits")
    Table({"detectid": truth["detectid"][:300], "dee_prob": truth["label"][:300]}).write(folder / "votes.csv")
    hetdex_cnn.write_scores(folder / "catalog.fits", folder / "scores.fits", cutouts=stored / "cutouts.h5")
    (folder / "cutouts.h5").symlink_to(stored / "cutouts.h5")
    return folder


#: For each command that writes a folder: its words, an input of it, and a file that it writes there.
FOLDERS = {
    "dee": (
        "catalog.fits --cutouts cutouts.h5 --votes {} -o {out}.fits --report",
        "votes.csv",
        "vote_next.csv",
    ),
    "release": ("{} --scores scores.fits -o", "catalog.fits", "catalog.fits"),
    "evaluate": ("catalog.fits --labels {} --scores scores.fits -o", "labels.fits", "metrics.json"),
    "calibrate": ("catalog.fits --labels {} --scores scores.fits -o", "labels.fits", "reliability.png"),
    "train": ("cutouts.h5 --labels {} --max-epochs 1 -o", "labels.fits", "model.json"),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_an_input_inside_an_output_folder_is_never_replaced(run, inputs, tmp_path, monkeypatch, name):
    words, source, written = FOLDERS[name]
    monkeypatch.chdir(inputs)
    (out := tmp_path / "out").mkdir()
    shutil.copyfile(source, out / written)
    outcome = run(name, *words.format(out / written, out=out).split(), out, "--overwrite", status=1)
    assert "is an input" in outcome.err
    assert digest(out / written) == digest(source) and [one.name for one in out.iterdir()] == [written]


def test_only_an_earlier_runs_own_files_are_removed(inputs, tmp_path):
    def release(source):
        hetdex_cnn.make_release(source, tmp_path, scores=inputs / "scores.fits", overwrite=True)

    mine = [tmp_path / "figures/mine.pdf", tmp_path / "cnn_scores.txt", tmp_path / "notes.txt"]
    (tmp_path / "figures").mkdir()
    for path in mine:
        path.write_text("mine")
    release(inputs / "catalog.fits")
    assert all(path.read_text() == "mine" for path in mine)
    release(Table.read(inputs / "catalog.fits")["detectid", "sn"])
    assert not (tmp_path / "cnn_lae.txt").exists() and mine[0].read_text() == mine[2].read_text() == "mine"


def test_a_model_is_not_replaced_by_a_run_that_reads_it(inputs, tmp_path):
    folder = shutil.copytree(hetdex_cnn.load_model("synthetic").folder, tmp_path / "model")
    given = (inputs / "cutouts.h5", inputs / "labels.fits", folder)
    for model in (folder, hetdex_cnn.load_model(folder)):
        with pytest.raises(hetdex_cnn.OutputError, match="is an input"):
            hetdex_cnn.calibrate(*given, model, overwrite=True)
        with pytest.raises(hetdex_cnn.OutputError, match="is an input"):
            hetdex_cnn.train(*given, init=model, overwrite=True)


def test_only_hdf5_files_of_our_own_are_replaced(survey, original, tmp_path):
    path, few = tmp_path / "out.h5", {"where": "sn > 12", "overwrite": True}
    for write in (hetdex_cnn.write_scores, hetdex_cnn.write_cutouts, hetdex_cnn.write_scores):
        write(original, path, **few)
    with h5py.File(path, "w") as h5:
        h5["Table"] = np.arange(3)
    for content in (
        path.read_bytes(),
        path.read_bytes()[:200],
        (survey / "hdr5/survey/survey_hdr5.h5").read_bytes(),
    ):
        path.write_bytes(content)
        for write in (hetdex_cnn.write_scores, hetdex_cnn.write_cutouts):
            with pytest.raises(hetdex_cnn.OutputError, match="never replaced"):
                write(original, path, **few)
        assert path.read_bytes() == content
