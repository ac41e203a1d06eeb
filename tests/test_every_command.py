"""What holds for every command: `~` works in each path, and a full disk costs no earlier output."""

import shlex
import shutil
from pathlib import Path

import pytest
import toy_sky
from faulty import contents, size_limit
from helpers import write_checkpoints

import hetdex_cnn
from hetdex_cnn.cli.main import COMMANDS

DETECTIONS = "~/survey/hdr3/detect/detect_hdr3.h5"
FEW = "--dets ~/few.txt -j 1"
IN_SURVEY = "~/survey/source_catalog.fits --root ~/survey"
LABELLED = "~/stored/cutouts.h5 --labels ~/stored/truth.fits --dets ~/some.txt -j 1"
#: Each writes under ~/out.
LINES = [
    "calibrate ~/toy.fits --labels ~/toy.fits --scores ~/toy.fits -o ~/out/model",
    f"check {IN_SURVEY} {FEW} -o ~/out/cards",
    "completeness ~/injected.h5 --threshold 0.5 -j 1 -o ~/out/completeness",
    f"cutouts {DETECTIONS} --shots ~/survey/hdr3/reduction/data {FEW} -o ~/out/cutouts.h5",
    "dee ~/stored/cutouts.h5 --votes ~/votes.fits --dets ~/some.txt -j 1 -o ~/out/dee.fits",
    f"evaluate {LABELLED} --catalog ~/stored/source_catalog.fits --scores ~/scores.fits -o ~/out/report",
    f"explain {IN_SURVEY} {FEW} -o ~/out/maps",
    f"inject {DETECTIONS} -n 4 {FEW} -o ~/out/injected.h5",
    "label ~/survey/source_catalog.fits --team ~/survey/team_labels.txt -o ~/out/labels.ecsv",
    "release ~/toy.fits --scores ~/toy.fits -o ~/out/release",
    "remeasure ~/twice/source_catalog.fits --root ~/twice -j 1 -o ~/out/repeats.fits",
    f"review {IN_SURVEY} {FEW} -o ~/out/page.html",
    *(f"score {IN_SURVEY} {FEW} -o ~/out/scores.{kind}" for kind in ("fits", "fits.gz", "h5", "ecsv", "csv")),
    "score ~/stored/source_catalog.fits --cutouts ~/stored/cutouts.h5 --dets ~/some.txt -o ~/out/scores.txt",
    "simulate ~/out/simulated --cutouts 20 -j 1",
    f"train {LABELLED} --max-epochs 1 --init ~/model -o ~/out/model",
    "votes ~/survey/classifications.csv -o ~/out/votes.csv",
]
#: These have tests of their own below.
OTHERS = {"annotate", "demo", "fetch-model", "info"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, survey, twice, stored, truth, original):
    folder = tmp_path_factory.mktemp("home")
    (folder / "survey").symlink_to(survey)
    (folder / "twice").symlink_to(twice)
    (folder / "stored").symlink_to(stored)
    (folder / "few.txt").write_text("3000000003\n3000000004\n")
    (folder / "some.txt").write_text("\n".join(map(str, truth["detectid"][:400])))
    shutil.copytree(hetdex_cnn.load_model("synthetic").folder, folder / "model")
    hetdex_cnn.write_scores(stored / "cutouts.h5", folder / "scores.fits", detectid=folder / "some.txt")
    toy_sky.draw(1000).write(folder / "toy.fits")
    hetdex_cnn.count_votes(stored / "classifications.csv").write(folder / "votes.fits")
    hetdex_cnn.inject(original, folder / "injected.h5", n=120, detectid=3000000003, jobs=1)
    return folder


@pytest.fixture
def out(inputs, tmp_path, monkeypatch):
    """``~/out``, empty. Afterwards the current folder must still be empty, with no folder called ``~``."""
    monkeypatch.setenv("HOME", str(inputs))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hetdex_cnn.injection.selection.FEWEST_LINES", 20)
    (inputs / "out").mkdir()
    yield inputs / "out"
    shutil.rmtree(inputs / "out")
    assert not (tmp_path / "~").exists()


def test_no_command_is_left_out():
    assert {line.split()[0] for line in LINES} | OTHERS == set(COMMANDS)


def outputs_in(folder):
    """Its contents, without the finished shots and folds that are kept for the next run."""
    return {name: data for name, data in contents(folder).items() if ".hetdex-cnn-work" not in name}


def require_short_refusal(run, words, room, folder):
    before = outputs_in(folder)
    with size_limit(room):
        message = run(*words, "--overwrite", "-q", status=1).err.splitlines()[-1]
    assert message.startswith(f"error: {folder}") and "could not be written" in message
    assert ".partial" not in message and len(message) < len(str(folder)) + 150
    assert outputs_in(folder) == before


@pytest.mark.parametrize("line", LINES, ids=lambda line: f"{line.split()[0]} {Path(line.split()[-1]).suffix}")
def test_paths_begin_at_home_and_a_full_disk_costs_nothing(run, out, line):
    words = shlex.split(line)
    run(*words)
    largest = max(len(data) for data in contents(out).values() if data)
    require_short_refusal(run, words, largest // 2, out)


def test_annotate_and_info(run, out, original):
    shutil.copyfile(original, out / "det.h5")
    annotate = shlex.split(
        f"annotate ~/out/det.h5 --shots ~/survey/hdr3/reduction/data {FEW} --model ~/model"
    )
    run(*annotate)
    run(*shlex.split(f"score {DETECTIONS} {FEW} --model ~/model -o ~/out/parts/1.fits"))
    run("annotate", "~/out/det.h5", "--scores", "~/out/parts")
    for path in ("out/det.h5", "out/parts/1.fits", "model", "stored/cutouts.h5", "injected.h5"):
        assert run("info", f"~/{path}").out
    require_short_refusal(run, ["annotate", "~/out/det.h5", "--remove"], (out / "det.h5").stat().st_size, out)


def test_demo(run, out):
    require_short_refusal(run, ["demo", "~/out/demo", "-j", 1], 1000, out)


def test_fetch_model(run, out, tmp_path, monkeypatch):
    weights = write_checkpoints(tmp_path / "weights")

    def download(self, address, target, pooch):
        Path(target).write_bytes((weights / address.rpartition("/")[2]).read_bytes())

    monkeypatch.setattr("pooch.HTTPDownloader.__call__", download)
    monkeypatch.setenv("HETDEX_CNN_CACHE", "~/out")
    words = ["fetch-model", "--url", "http://mirror.invalid"]
    run(*words)
    require_short_refusal(run, words, 1000, out)
