import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tables
from astropy.io import fits
from astropy.table import Table, vstack
from helpers import detections, digest, same_scores, score_table, survey_data

import hetdex_cnn
from hetdex_cnn.tableio import fits_columns

IDS = 5_000_000_001 + np.arange(50)


@pytest.fixture(scope="module")
def rows(original):
    """Some detections, out of order and one of them twice, without the simulator's mark."""
    return np.array(
        Table(detections(original))["detectid", "shotid", "ra", "dec", "wave", "sn"][[9, 2, -1, 2, 5]]
    )


@pytest.fixture(params=["fits", "h5"])
def catalog(request, rows, tmp_path):
    path = tmp_path / f"catalog.{request.param}"
    if request.param == "fits":
        Table(rows).write(path)
    else:
        with tables.open_file(path, "w") as h5:
            h5.create_table("/", "SourceCatalog", obj=rows).cols.detectid.create_csindex()
    return path


def read(path):
    if path.suffix == ".fits":
        return Table.read(path, mask_invalid=False)
    with tables.open_file(path) as h5:
        return Table(h5.root.SourceCatalog.read())


def awkward_fits(path, checksum=False):
    """A table between two other units, with all that a rewrite through astropy would alter."""
    n = len(IDS)
    table = fits.BinTableHDU.from_columns(
        [
            fits.Column("DETECTID", "K", array=IDS),
            fits.Column("counts", "I", bzero=32768, array=np.arange(n, dtype="u2")),
            fits.Column("trace", "PE()", array=[np.arange(k % 4, dtype="f4") for k in range(n)]),
            fits.Column("bits", "11X", array=np.ones((n, 11), bool)),
            fits.Column("name", "5A", array=["ab"] * n),
            fits.Column("n", "J", null=-1, unit="ct", array=np.arange(n) - 1),
        ],
        name="LINES",
    )
    table.header["MODEL"], table.header["NOTE"] = "theirs", "it's long " * 20
    table.header["THEAP"] = table.header["NAXIS1"] * n
    table.header.add_history("made for a test")
    units = [fits.PrimaryHDU(np.arange(7.0)), table, fits.ImageHDU(np.ones((3, 3)), name="LAST")]
    fits.HDUList(units).writeto(path, checksum=checksum)
    if not checksum:
        path.write_bytes(path.read_bytes().replace(b"MODEL   = 'theirs  '   ", b"MODEL   =   'theirs'/ a"))
    return path


def test_a_catalog_follows_the_rules_of_a_detection_file(run, catalog, rows, survey, plain_scores):
    before = digest(catalog) if catalog.suffix == ".fits" else survey_data(catalog)
    expected = plain_scores[[9, 2, -1, 2, 5]]
    assert "--root" in run("annotate", catalog, status=1).err
    assert hetdex_cnn.annotate(catalog, root=survey, detectid=[rows["detectid"][1]]).good == 2
    assert read(catalog)["cnn_status"][[0, 2, 4]].tolist() == [8, 8, 8]
    assert hetdex_cnn.annotate(catalog, root=survey, add="prob").reused == 2
    same_scores(read(catalog), expected)
    assert np.isfinite(read(catalog)["cnn_prob"]).any()
    facts = hetdex_cnn.info(catalog)
    assert facts["scored"] == 5 and facts["provenance"]["cnn_score"]["model"] == "synthetic"
    scored = digest(catalog)
    assert "unchanged" in run("annotate", catalog, "--root", survey).err
    other = score_table(rows["detectid"][:2])
    with pytest.raises(hetdex_cnn.InputError, match="never mixes"):
        hetdex_cnn.annotate(catalog, scores=other)
    assert digest(catalog) == scored
    hetdex_cnn.annotate(catalog, scores=other, overwrite=True, shotid=int(rows["shotid"][0]))
    np.testing.assert_array_equal(read(catalog)["cnn_score"][[0, 1, 3]], other["cnn_score"][[0, 1, 1]])
    assert np.isnan(read(catalog)["cnn_score"][[2, 4]]).all()
    run("annotate", catalog, "--remove")
    assert read(catalog).colnames == list(rows.dtype.names)
    assert before == (digest(catalog) if catalog.suffix == ".fits" else survey_data(catalog))


def test_a_release_of_an_annotated_catalog_knows_the_model(catalog, rows, tmp_path):
    hetdex_cnn.annotate(catalog, scores=score_table(np.unique(rows["detectid"]), model="b"))
    made = hetdex_cnn.make_release(catalog, tmp_path / "release")
    assert (made["model"], made["model_sha256"]) == ("b", "b" * 64)


def test_mere_ids_take_no_simulated_scores(run, rows, survey, tmp_path):
    Table({"detectid": rows["detectid"]}).write(path := tmp_path / "ids.fits")
    assert "not marked as simulated" in run("annotate", path, "--root", survey, status=1).err


def test_all_else_in_a_fits_file_stays_byte_for_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(fits_columns, "BLOCK_BYTES", 256)
    path, link = awkward_fits(tmp_path / "a.fits"), tmp_path / "link.fits"
    link.symlink_to(path)
    group = 4321 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
    os.chown(path, -1, group)
    path.chmod(0o640)
    before = path.read_bytes()
    shutil.copy(path, tmp_path / "before.fits")
    hetdex_cnn.annotate(link, scores=score_table(IDS))
    after = path.read_bytes()
    assert link.is_symlink() and (path.stat().st_mode & 0o777, path.stat().st_gid) == (0o640, group)
    with fits.open(tmp_path / "before.fits") as old, fits.open(path) as new:
        was, now = old[1].fileinfo(), new[1].fileinfo()
        assert before[: was["hdrLoc"]] == after[: now["hdrLoc"]] and before[-5760:] == after[-5760:]
        cards = [before[at : at + 80] for at in range(was["hdrLoc"], was["datLoc"], 80)]
        assert [c[:8].strip() for c in cards if c not in after] == [b"NAXIS1", b"TFIELDS", b"THEAP"]
        for name in old[1].columns.names:
            assert all(map(np.array_equal, old[1].data[name], new[1].data[name]))
        np.testing.assert_array_equal(new[1].data["cnn_score"], score_table(IDS)["cnn_score"])
    hetdex_cnn.annotate(path, remove=True)
    assert path.read_bytes() == before


def test_checksums_stay_true_and_later_columns_keep_their_cards(tmp_path):
    path = awkward_fits(tmp_path / "a.fits", checksum=True)
    hetdex_cnn.annotate(path, scores=score_table(IDS))
    with fits.open(path) as units:
        assert (units[1].verify_checksum(), units[1].verify_datasum()) == (1, 1)
    Table({"detectid": IDS}).write(path, overwrite=True)
    hetdex_cnn.annotate(path, scores=score_table(IDS))
    table = Table.read(path)
    table["later"] = Table.Column(np.arange(len(IDS)), unit="s")
    table.write(path, overwrite=True)
    hetdex_cnn.annotate(path, remove=True)
    table = Table.read(path)
    assert table.colnames == ["detectid", "later"] and table["later"].unit == "s" and table["later"][7] == 7


def test_a_full_disk_or_a_wrong_byte_leaves_the_fits_file_alone(tmp_path, monkeypatch):
    path = awkward_fits(tmp_path / "a.fits")
    before, limit = digest(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(hetdex_cnn.OutputError, match=os.strerror(errno.EFBIG)):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size - 100, limit[1]))
            hetdex_cnn.annotate(path, scores=score_table(IDS))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    sync = os.fsync
    for offset in (2900, -3 * 2880 + 3, -9):  # in the first unit, the rows and the last unit

        def spoil(fd, offset=offset):
            os.pwrite(fd, b"\x7f", offset % os.fstat(fd).st_size)
            sync(fd)

        monkeypatch.setattr(os, "fsync", spoil)
        with pytest.raises(hetdex_cnn.OutputError, match="reading back"):
            hetdex_cnn.annotate(path, scores=score_table(IDS))
    assert digest(path) == before and list(tmp_path.iterdir()) == [path]


def test_one_run_at_a_time_and_a_killed_one_loses_nothing(run, tmp_path):
    path = awkward_fits(tmp_path / "a.fits")
    score_table(IDS).write(tmp_path / "scores.ecsv")
    before = digest(path)
    stop_before_renaming = (
        "import os, sys, time, hetdex_cnn\n"
        "os.fsync = lambda fd: (print(flush=True), time.sleep(60))\n"
        "hetdex_cnn.annotate(sys.argv[1], scores=sys.argv[2])"
    )
    words = [sys.executable, "-c", stop_before_renaming, path, tmp_path / "scores.ecsv"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            assert "in use" in run("annotate", path, "--remove", status=1).err
            assert "in use" in run("annotate", path, "--remove", "--no-lock", status=1).err
        finally:
            writer.send_signal(signal.SIGKILL)
    assert digest(path) == before
    assert "recovered" in run("annotate", path, "--recover").err
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["a.fits", "scores.ecsv"]


def test_what_cannot_be_annotated_is_named(run, tmp_path):
    for name in ("a.fits.gz", "a.csv"):
        Table({"detectid": IDS}).write(tmp_path / name)
        assert "uncompressed FITS" in run("annotate", tmp_path / name, status=1).err
    unit, path = fits.table_to_hdu(Table({"detectid": IDS, "CNN_SCORE": IDS * 0.0})), tmp_path / "two.fits"
    fits.HDUList([fits.PrimaryHDU(), unit, unit.copy()]).writeto(path)
    assert "two.fits[1]" in run("annotate", path, status=1).err
    with pytest.raises(hetdex_cnn.InputError, match="did not write"):
        hetdex_cnn.annotate(f"{path}[2]", scores=score_table(IDS))
    hetdex_cnn.annotate(f"{path}[2]", scores=score_table(IDS), overwrite=True)
    assert fits.getdata(path, 2).names == ["detectid", "cnn_score", "cnn_status"]
    assert fits.getdata(path, 1).names == ["detectid", "CNN_SCORE"]


def test_several_detection_files(run, det, original, survey, plain_scores, tmp_path):
    hdr4 = survey / "hdr4/detect/detect_hdr4.h5"
    run("score", original, hdr4, "--where", "sn > 7", "-o", tmp_path / "both.fits")
    both = Table.read(tmp_path / "both.fits")
    alone = vstack(
        [hetdex_cnn.score(f, where="sn > 7") for f in (original, hdr4)], metadata_conflicts="silent"
    )
    assert both["detectid"].tolist() == alone["detectid"].tolist()
    same_scores(both, alone)
    listed = hetdex_cnn.score([original, hdr4], detectid=[both["detectid"][-1], 42, both["detectid"][0]])
    same_scores(listed[[0, 2]], both[[-1, 0]])
    assert listed["cnn_status"][1] == 2
    assert "more than one" in run("score", original, det, "-o", tmp_path / "no.fits", status=1).err

    copy, before = Path(shutil.copy(hdr4, tmp_path)), digest(det)
    assert "does not exist" in run("annotate", det, tmp_path / "none.h5", status=1).err
    assert hetdex_cnn.annotate([det, copy], scores=both[-1:]).good == 1 and digest(det) == before
    with pytest.raises(hetdex_cnn.InputError, match="Nor is any"):
        hetdex_cnn.annotate([det, copy], detectid=[42])
    assert f"2 files: {len(both)} of" in run("annotate", det, copy, "--scores", tmp_path / "both.fits").err
    stored = vstack([Table(detections(path)) for path in (det, copy)])
    same_scores(stored[np.isin(stored["detectid"], both["detectid"])], both)


def test_the_real_hetdex_api_loads_a_curated_catalog_with_scores(
    upstream_python, original, rows, survey, plain_scores, tmp_path
):
    catalog = tmp_path / "hdr2.1/detect/catalogs/detect_hdr2.1.4.fits"
    catalog.parent.mkdir(parents=True)
    (catalog.parents[1] / "detect_hdr2.1.h5").symlink_to(original)
    Table(rows).write(catalog)
    hetdex_cnn.annotate(catalog, root=survey)
    done = subprocess.run(
        [upstream_python, Path(__file__).parent / "upstream/curated.py"],
        cwd=tmp_path,
        env={**os.environ, "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    same_scores(np.load(tmp_path / "loaded.npz"), plain_scores[[9, 2, -1, 2, 5]])
