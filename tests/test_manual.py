"""The manual and the public docstrings are complete, and their examples run in the folder of one demo."""

import doctest
import glob
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import write_checkpoints

import hetdex_cnn
from hetdex_cnn.cli.main import COMMANDS

REPOSITORY = Path(__file__).parents[1]
DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))]
FUNCTIONS = [name for name in hetdex_cnn.__all__ if inspect.isfunction(getattr(hetdex_cnn, name))]


def _blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def _sections(function):
    """The text under each heading of a numpydoc docstring."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(function) or "", flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _described(parameters):
    """The names in a Parameters section. Each unindented line has one or more, and perhaps a type."""
    lines = re.findall(r"^[^\s:][^:\n]*", parameters, re.MULTILINE)
    return {name for line in lines for name in re.findall(r"\w+", line)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    assert all(path.stat().st_size > 10_000 for path in hetdex_cnn.demo(folder / "demo"))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_describes_its_parameters_and_result(name):
    function = getattr(hetdex_cnn, name)
    sections, parameters = _sections(function), inspect.signature(function).parameters
    assert {"Parameters", "Returns", "Examples"} <= sections.keys()
    assert _described(sections["Parameters"]) == parameters.keys()
    assert f"hetdex_cnn.{name}(" in sections["Examples"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_s_examples_run(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    if name == "fetch_model":  # with the weights already in the cache, it downloads nothing
        write_checkpoints(Path(os.environ["HETDEX_CNN_CACHE"]) / "mukae2026")
    text = inspect.getdoc(getattr(hetdex_cnn, name))
    if name == "load_completeness" and not Path("half_cut").exists():  # it reads what that example wrote
        text = f"{inspect.getdoc(hetdex_cnn.completeness)}\n\n{text}"
    examples = doctest.DocTestParser().get_doctest(text, {"hetdex_cnn": hetdex_cnn, "np": np}, name, None, 0)
    report = []
    failed, _ = doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    assert not failed, "".join(report)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if _blocks(page)], ids=lambda page: page.stem)
def test_a_page_s_examples_run(page, folder, run, monkeypatch):
    monkeypatch.chdir(folder)
    names = {}
    for language, code in _blocks(page):
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line, comments=True)
            assert program == "hetdex-cnn"
            run(*(match for word in words for match in sorted(glob.glob(word)) or [word]))
    if page.stem == "training":
        assert json.loads(Path("evaluation/metrics.json").read_text())["combined"]["auc"] > 0.6


def test_the_manual_names_every_command_and_public_name():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in COMMANDS if f"hetdex-cnn {name}" not in text] == []
    listed = re.findall(r"^\.\. auto\w+:: hetdex_cnn\.(\w+)$", (DOCS / "api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(hetdex_cnn.__all__)


def test_the_readme_links_to_every_page_and_to_nothing_absent():
    links = set(re.findall(r"\]\(([^)#]+)", (REPOSITORY / "README.md").read_text()))
    assert [link for link in links if not (REPOSITORY / link).exists()] == []
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} - links <= {"docs/index.md"}


@pytest.mark.slow
def test_a_type_checker_sees_the_public_calls(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import hetdex_cnn\n"
        "rows: int = hetdex_cnn.annotate('detect.h5', where='sn > 5').rows\n"
        "hetdex_cnn.scoer(1)\n"
        "hetdex_cnn.score('detect.h5', wehre='sn > 5')\n"
        "text: str = hetdex_cnn.annotate('detect.h5').rows\n"
    )
    words = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(script)]
    output = subprocess.run(words, cwd=REPOSITORY, capture_output=True, text=True).stdout
    errors = re.findall(r"script\.py:(\d+): error: .*\[([\w-]+)\]$", output, re.MULTILINE)
    assert errors == [("3", "attr-defined"), ("4", "call-arg"), ("5", "assignment")], output
