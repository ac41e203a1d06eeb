import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tables
from helpers import reference_cutout

import hetdex_cnn


def _move_to_the_edges(det):
    """The first detections, to the detector's left, right, bottom and top, and onto a tie in weight."""
    with tables.open_file(det, "a") as h5:
        rows = h5.root.Fibers.read()
        first = [rows["detectid"] == rows["detectid"][0] + k for k in range(5)]
        rows["wavein"][first[0]], rows["wavein"][first[1]] = 3400, 5600
        for here, fibnum in ((first[2], 1), (first[3], 112)):
            rows["fibnum"][here] = fibnum
            rows["fiber_id"][here] = [name[:-3] + b"%03d" % fibnum for name in rows["fiber_id"][here]]
        rows["wavein"][first[2]] = 5490
        rows["weight"][np.flatnonzero(first[4])[:2]] = 0.5
        h5.root.Fibers.modify_rows(0, rows=rows)


def test_a_script_that_uses_the_real_hetdex_api(upstream_python, det, tmp_path):
    _move_to_the_edges(det)
    hetdex_cnn.annotate(det)
    (tmp_path / "hdr2.1").symlink_to(det.parents[1])
    det.with_name("detect_hdr2.1.h5").symlink_to(det)
    script, environment = Path(__file__).parent / "upstream/script.py", {**os.environ, "HOME": str(tmp_path)}
    done = subprocess.run(
        [upstream_python, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Pass `detectid=`" in done.stdout


def test_a_file_is_annotated_once_the_drop_ins_caller_has_closed_it(det, shots):
    with tables.open_file(det) as detects, tables.open_file(shots[0]) as fibers:
        hetdex_cnn.get_2Dimage(3_000_000_005, detects, fibers)
        with pytest.raises(hetdex_cnn.FileInUseError):
            hetdex_cnn.annotate(det)
    assert hetdex_cnn.annotate(det, detectid=3_000_000_005).good == 1


def test_the_drop_in_takes_open_files_and_refuses_the_wrong_shot(det, shots):
    with (
        tables.open_file(det) as detects,
        tables.open_file(shots[0]) as right,
        tables.open_file(shots[1]) as wrong,
    ):
        image = hetdex_cnn.get_2Dimage(3_000_000_005, detects, right)
        np.testing.assert_allclose(image, reference_cutout(detects, right, 3_000_000_005, 50, 100), atol=1e-4)
        assert not hetdex_cnn.get_2Dimage(42, detects, right).any()
        with pytest.raises(hetdex_cnn.InputError, match="right shot"):
            hetdex_cnn.get_2Dimage(3_000_000_005, detects, wrong)
    with pytest.raises(hetdex_cnn.InputError, match="open Detections"):
        hetdex_cnn.get_2Dimage(3_000_000_005, detects, right)


@pytest.mark.parametrize("drop_in", [hetdex_cnn.get_2Dimage_array, hetdex_cnn.get_2Dimage_wave])
def test_the_other_drop_ins_refuse_the_wrong_shot(drop_in, det, shots):
    with (
        tables.open_file(det) as detects,
        tables.open_file(shots[1]) as wrong,
        pytest.raises(hetdex_cnn.InputError, match="right shot"),
    ):
        drop_in(3_000_000_005, detects, wrong)
