"""What earlier releases stored still opens. The files in stored/ are never made anew."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tables
from astropy.table import Table
from helpers import detections, same_scores

import hetdex_cnn
from hetdex_cnn.dee.maps import read_map


@pytest.fixture
def old(tmp_path):
    """Every format at version 1. Version 2 of model folders is opened in test_calibration.py."""
    return shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "old")


@pytest.mark.parametrize("model", ["paper", "fibers"])
def test_models_give_the_scores_that_they_gave(old, model):
    same_scores(hetdex_cnn.score(old / "cutouts.h5", old / model), Table.read(old / f"{model}.ecsv"))


def test_an_annotated_file_is_completed_from_a_score_table(old):
    assert hetdex_cnn.info(old / "annotated.h5")["scored"] == 1
    hetdex_cnn.annotate(old / "annotated.h5", scores=old / "paper.fits")
    same_scores(detections(old / "annotated.h5"), Table.read(old / "paper.ecsv"))


def test_a_map_opens(old):
    assert hetdex_cnn.info(old / "map.npz")["rows"] == 100
    assert read_map(old / "map.npz").points.xy.shape == (100, 2)


def test_a_later_format_is_refused(old):
    with tables.open_file(old / "annotated.h5", "a") as h5:
        h5.root.Detections.attrs.hetdex_cnn = np.bytes_(b'{"format_version": 99}')
    with pytest.raises(hetdex_cnn.InputError, match="Upgrade"):
        hetdex_cnn.annotate(old / "annotated.h5", remove=True)
