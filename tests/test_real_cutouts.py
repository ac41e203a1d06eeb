"""Published cutouts of the real survey, from `annotate` to the real hetdex-api."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import tables
from helpers import elixer_scores, write_checkpoints

from hetdex_cnn.synthetic import files


def test_hetdex_api_reads_the_scores_of_real_cutouts(run, real, upstream_python, tmp_path):
    cutouts = real / "ml_cutouts_9x100.npz"
    with np.load(cutouts) as published:
        ids, images = published["id"].astype(np.int64), published["image"]
    # The survey's own rows are private, so blank ones take the real ids, and one id has no cutout.
    rows = np.ones(len(ids) + 1, files.DETECTIONS)
    spectra = np.ones(len(rows), files.SPECTRA)
    rows["detectid"] = spectra["detectid"] = [ids.max() + 1, *ids[::-1]]
    rows["wave"], spectra["wave1d"] = 4500, np.arange(3470, 5541, 2)
    path = tmp_path / "hdr2.1/detect/detect_hdr2.1.h5"
    path.parent.mkdir(parents=True)
    with tables.open_file(path, "w") as h5:
        h5.create_table("/", "Detections", obj=rows).cols.detectid.create_csindex()
        h5.create_table("/", "Spectra", obj=spectra)
    model = write_checkpoints(tmp_path / "model")

    run("annotate", path, "--cutouts", cutouts, "--model", model)

    script = Path(__file__).parent / "upstream/read_scores.py"
    environment = {**os.environ, "HOME": str(tmp_path)}
    done = subprocess.run([upstream_python, script], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    read = json.loads(done.stdout.splitlines()[-1])
    assert read["detectid"] == rows["detectid"].tolist()
    np.testing.assert_allclose(read["cnn_score"], [np.nan, *elixer_scores(images, model)[::-1]], atol=1e-5)
    assert read["cnn_status"][0] != 0 and read["cnn_status"][1:] == [0, 0, 0]
