"""Users' tables, as they are really saved."""

import numpy as np
import pytest
from astropy.table import Table
from helpers import same_scores

import hetdex_cnn

IDS = [3_000_000_007, 3_000_000_001]
A, B = IDS


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}\n",
        f"\ufeffdetectid\r\n{A}\r\n\r\n{B}",
        f"# detectid sn\n{A} 5.1\n{B} 6\n",
        f"My candidates\n\nDetectID;S/N\n{A};5,1\n;\n{B};6\n",
        f'name,detect_id\n"a, b",{A}.0\nc,{B}.0\n',
        f"sn\tDETECTID \n5\t {A}\n6\t{B}\n",
    ],
)
def test_any_saved_form_gives_the_same_ids(stored, tmp_path, text):
    (tmp_path / "ids.txt").write_text(text, encoding="utf-8", newline="")
    assert hetdex_cnn.get_cutouts(stored / "cutouts.h5", tmp_path / "ids.txt").detectid.tolist() == IDS


@pytest.mark.parametrize(
    "ids", ["detectid\n3.00E+09\n", "detectid\n3000000001.5\n", "name,sn\na,5\n", np.float32(IDS)]
)
def test_ids_that_cannot_be_exact_are_refused(stored, tmp_path, ids):
    if isinstance(ids, str):
        (tmp_path / "ids.csv").write_text(ids)
    with pytest.raises(hetdex_cnn.InputError, match="detectid"):
        hetdex_cnn.get_cutouts(stored / "cutouts.h5", tmp_path / "ids.csv" if isinstance(ids, str) else ids)


def test_numbers_in_any_locale_and_odd_source_types(tmp_path, caplog):
    rows = ["5 109,5;LAE", "5.109,5;lae ", "5,109.5;lae", "5109,5;lae", "5109.5;lae", "5109.5;lea"]
    text = "".join(f"{A + k};0,9;5;{row}\n" for k, row in enumerate(rows))
    (tmp_path / "catalog.csv").write_text("detectid;p_cnn;sn;wave;source_type\n" + text)
    hetdex_cnn.make_release(tmp_path / "catalog.csv", tmp_path / "out")
    assert Table.read(tmp_path / "out/catalog.fits")["wave"].tolist() == [5109.5] * 5
    assert "source_type is 'lea'" in caplog.text


@pytest.mark.parametrize("suffix", ["fits", "ecsv", "csv", "txt", "tsv", "h5"])
def test_each_output_format_comes_back_whole(run, original, det, tmp_path, suffix):
    path, ids = tmp_path / f"scores.{suffix}", [A, 42, B]
    hetdex_cnn.write_scores(original, path, detectid=ids)
    facts = hetdex_cnn.info(path)
    assert (facts["rows"], facts["scored"]) == (3, 2)
    assert facts["provenance"].get("model") == ("synthetic" if suffix in ("fits", "ecsv", "h5") else None)
    assert "1 ids with a cnn_score are not among" in run("annotate", det, "--scores", path).err
    same_scores(Table.read(det, path="Detections")[[7, 1]], hetdex_cnn.score(original, detectid=IDS))
