"""The package and its example plugin, installed as users install them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from helpers import detections, elixer_folds, elixer_input, same_scores

import hetdex_cnn

REPOSITORY = Path(__file__).parents[1]


def _install(what, target):
    options = ["-q", "--no-deps", "--no-build-isolation", "--no-index", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, what], check=True, capture_output=True)


def _run(site, *words):
    line, environment = [sys.executable, *map(str, words)], {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run(line, env=environment, cwd=site.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_example_plugin_works_beside_a_broken_one(batch, tmp_path):
    site, cube, out, few = tmp_path / "site", tmp_path / "few.cube.fits", tmp_path / "out.fits", batch[:5]
    _install(shutil.copytree(REPOSITORY / "entry_points/example_plugin", tmp_path / "plugin"), site)
    (broken := site / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[hetdex_cnn.sources]\nabsent = no_such_module:open\n")
    fits.HDUList([fits.PrimaryHDU(few.images), fits.table_to_hdu(Table({"detectid": few.detectid}))]).writeto(
        cube
    )

    _run(site, "-m", "hetdex_cnn", "score", cube, "-o", out, "--model", "first-fold", "--add", "peak")
    warned = _run(site, "-m", "hetdex_cnn", "info", out)
    assert warned.stderr.count("plugin 'absent'") == 1 and "cnn_peak" in warned.stdout
    found, fold = Table.read(out), elixer_folds(hetdex_cnn.load_model("synthetic").folder)[0]
    assert found["detectid"].tolist() == few.detectid.tolist() and found.meta["MODEL"] == "first-fold"
    np.testing.assert_allclose(
        found["cnn_score"], fold(elixer_input(few.images)).sigmoid().detach()[:, 0], atol=1e-5
    )
    np.testing.assert_array_equal(found["cnn_peak"], few.images.max(axis=(1, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_main_job_runs_outside_the_checkout(way, det, plain_scores, tmp_path):
    site, what = tmp_path / "site", f"git+{REPOSITORY.as_uri()}"
    if way == "wheel":
        subprocess.run(["git", "clone", "-q", REPOSITORY, tmp_path / "clone"], check=True)
        _run(site, "-m", "build", "--no-isolation", "-o", tmp_path / "dist", tmp_path / "clone")
        (what,) = (tmp_path / "dist").glob("*.whl")
    _install(what, site)
    where = "import hetdex_cnn as h; print(h.load_model('synthetic-fibers').folder)"
    assert _run(site, "-c", where).stdout.startswith(str(site))
    _run(site, site / "bin/hetdex-cnn", "annotate", det)
    same_scores(detections(det), plain_scores)
    _run(site, site / "bin/hetdex-cnn", "release", det, "-o", tmp_path / "release")
    assert (tmp_path / "release/report.html").stat().st_size > 10_000
