"""Every `sh` and `python` block of the manual runs, page after page, in the folder of one demo."""

import glob
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import hetdex_cnn
from hetdex_cnn.cli.main import COMMANDS

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def _blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    assert all(path.stat().st_size > 10_000 for path in hetdex_cnn.demo(folder / "demo"))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("page", [page for page in PAGES if _blocks(page)], ids=lambda page: page.stem)
def test_the_examples_run(page, folder, run, monkeypatch):
    monkeypatch.chdir(folder)
    names = {}
    for language, code in _blocks(page):
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line, comments=True)
            assert program == "hetdex-cnn"
            run(*(found for word in words for found in sorted(glob.glob(word)) or [word]))
    if page.stem == "training":
        assert json.loads(Path("evaluation/metrics.json").read_text())["combined"]["auc"] > 0.6


def test_the_manual_names_every_command_and_public_name():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in COMMANDS if f"hetdex-cnn {name}" not in text] == []
    assert [name for name in hetdex_cnn.__all__ if name not in text] == []
