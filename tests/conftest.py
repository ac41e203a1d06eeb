import gc
import os
import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import hypothesis
import pytest
from astropy.table import Table
from browser import Browser

import hetdex_cnn
from hetdex_cnn.cli.main import main

gc.set_threshold(100_000)  # as the command does
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("HETDEX_CNN_CACHE", str(tmp_path / "cache"))
    for name in ("HETDEX_CNN_MODEL", "HETDEX_ROOT"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def survey(tmp_path_factory):
    """Three releases of two shots each. Tests that write use a copy."""
    root = hetdex_cnn.simulate(tmp_path_factory.mktemp("survey"), seed=11).root
    yield root
    shutil.rmtree(root)


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """Stored cutouts with their truth, from a seed that no bundled model has seen."""
    return hetdex_cnn.simulate(tmp_path_factory.mktemp("stored"), seed=12, cutouts=3000).root


@pytest.fixture(scope="session")
def twice(tmp_path_factory):
    """One crowded field, on two nights."""
    settings = {"sparse": True, "visits": 2, "shots": 2, "density": 40, "seeing": 1.5}
    root = hetdex_cnn.simulate(tmp_path_factory.mktemp("twice"), seed=13, **settings).root
    yield root
    shutil.rmtree(root)


@pytest.fixture(scope="session")
def truth(stored):
    return Table.read(stored / "truth.fits")


@pytest.fixture(scope="session")
def batch(stored):
    return hetdex_cnn.get_cutouts(stored / "cutouts.h5", fibers=True, wave=True)


@pytest.fixture(scope="session")
def original(survey):
    return survey / "hdr3/detect/detect_hdr3.h5"


@pytest.fixture(scope="session")
def plain_scores(original):
    return hetdex_cnn.score(original)


@pytest.fixture
def det(original, tmp_path):
    """A copy of the hdr3 detection file, in a release tree whose shot files are links."""
    data, path = tmp_path / "hdr3/reduction/data", tmp_path / "hdr3/detect" / original.name
    data.mkdir(parents=True)
    path.parent.mkdir()
    for shot in (original.parents[1] / "reduction/data").iterdir():
        (data / shot.name).symlink_to(shot)
    shutil.copyfile(original, path)
    yield path
    shutil.rmtree(path.parents[1])


@pytest.fixture
def shots(det):
    return sorted((det.parents[1] / "reduction/data").iterdir())


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys):
    """Run the command in this process, and hold it to an exit status."""

    def run(*words, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture(scope="session")
def command():
    return [sys.executable, "-m", "hetdex_cnn"]


def _needed(path, what):
    """CI has everything, so there a missing piece is a failure."""
    if not (path and Path(path).exists()):
        (pytest.fail if os.environ.get("HETDEX_CNN_NO_SKIPS") else pytest.skip)(f"needs {what}")
    return path


def pytest_terminal_summary(terminalreporter):
    """One line for each cause of skipping."""
    causes = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for cause, count in causes.items():
        terminalreporter.write_line(f"{count} skipped: {cause.removeprefix('Skipped: ')}", yellow=True)


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    for program in ("chromium", "chromedriver"):
        _needed(shutil.which(program), "a browser: apt-get install chromium chromium-driver")
    with Browser(tmp_path_factory.mktemp("downloads")) as browser:
        yield browser


@pytest.fixture(scope="session")
def real():
    return _needed(Path(__file__).parents[2] / "shared/real", "the real cutouts in ../shared/real")


@pytest.fixture(scope="session")
def upstream_python():
    return _needed(Path(__file__).parents[1] / ".venv-upstream/bin/python", "hetdex-api: run `make test`")
