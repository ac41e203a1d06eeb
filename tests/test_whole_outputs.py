"""An output is whole or absent, and says truly how it was made."""

import errno
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import tables
import torch
from astropy.table import Table
from faulty import contents, intercepted, size_limit
from matplotlib.figure import Figure

import hetdex_cnn
from hetdex_cnn.core.outputs import guarded_file, new_file, new_folder
from hetdex_cnn.core.processes import Process
from hetdex_cnn.core.provenance import provenance, require_known_format
from hetdex_cnn.hdf5.files import new_hdf5
from hetdex_cnn.tableio.overwrite import OutputFolder, check_output

ROWS = (
    np.random.default_rng(0)
    .integers(256, size=(500, 88), dtype="u1")
    .view([("id", "i8"), ("x", "i4", 20)])[:, 0]
)


def with_pytables(path):
    with new_hdf5(path, {"simulated": True}) as h5:
        h5.create_table("/", "rows", obj=ROWS).cols.id.create_csindex()


def with_h5py(path):
    with guarded_file(path) as file, h5py.File(file, "w") as h5:
        Table(ROWS).write(h5, path="rows")


def with_fits(path):
    with guarded_file(path) as file:
        Table(ROWS[:360]).write(file, format="fits")  # ends on a FITS block, so no padding follows


def with_numpy_alone(path):
    with guarded_file(path) as file:
        np.save(file, ROWS)


def with_torch_by_file(path):
    with open(path, "wb") as file:
        torch.save(torch.ones(5000), file)


def with_matplotlib(path):
    Figure((1, 1)).savefig(path, format="png")


WRITERS = {
    "PyTables": with_pytables,
    "h5py": with_h5py,
    "FITS": with_fits,
    "np.save": with_numpy_alone,
    "np.savez": lambda path: np.savez(path, rows=ROWS),
    "torch, by name": lambda path: torch.save(torch.ones(5000), path),
    "torch, by file": with_torch_by_file,
    "matplotlib": with_matplotlib,
    "pandas": lambda path: pd.DataFrame(ROWS["x"]).to_csv(path),
}


@pytest.mark.parametrize("library", WRITERS)
def test_any_librarys_failed_write_is_a_short_error_and_the_earlier_file_stays(tmp_path, library):
    path = tmp_path / "out.npz"
    with new_file(path) as partial:
        WRITERS[library](partial)
    before, size = contents(tmp_path), path.stat().st_size
    for room in (0, size // 7, size // 2, size - 100, size - 1):
        with pytest.raises(hetdex_cnn.OutputError) as refusal, size_limit(room), new_file(path) as partial:
            WRITERS[library](partial)
        cause = str(refusal.value).removeprefix(f"{path} could not be written: ")
        assert "too large" in cause or "disk or the quota is full" in cause
        assert len(cause) < 100 and contents(tmp_path) == before


def test_a_process_whose_hdf5_writes_failed_still_exits_cleanly(tmp_path):
    script = """
import pathlib, resource, h5py, numpy as np
from hetdex_cnn.core.errors import OutputError
from hetdex_cnn.hdf5.files import new_hdf5
from hetdex_cnn.core.outputs import guarded_file
from hetdex_cnn.core.outputs import new_file

def with_pytables(path):
    with new_hdf5(path, {"simulated": True}) as h5:
        h5.create_table("/", "rows", obj=np.ones(9000, [("id", "i8")])).cols.id.create_csindex()

def with_h5py(path):
    with guarded_file(path) as file, h5py.File(file, "w") as h5:
        h5.create_dataset("rows", data=np.ones(9000), chunks=100).attrs["note"] = "text"

for room in range(0, 70_000, 5000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))
    for write in (with_pytables, with_h5py):
        try:
            with new_file(pathlib.Path("out.h5").absolute()) as partial:
                write(partial)
        except OutputError:
            pass
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr, contents(tmp_path)) == (0, "", {})


@pytest.mark.parametrize("error", [RuntimeError("a bug"), FileNotFoundError(2, "Gone", "/an/input.fits")])
def test_other_errors_are_not_blamed_on_the_output(tmp_path, error):
    with pytest.raises(type(error)) as raised, new_file(tmp_path / "out.txt"):
        raise error
    assert raised.value is error and contents(tmp_path) == {}


def fill(folder, text):
    (folder / "figures").mkdir(exist_ok=True)
    for name in ("a.txt", "z.txt", "figures/b.png", f"figures/{text}.png"):
        (folder / name).write_text(text)


@pytest.mark.parametrize("failure", [OSError(errno.EDQUOT, "Disk quota exceeded"), KeyboardInterrupt()])
def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path, failure):
    fill(tmp_path, "old")
    (tmp_path / "figures/mine.pdf").write_text("mine")
    before, failures = contents(tmp_path), 0
    while True:
        calls = []

        def fail_once(call, *arguments, calls=calls, step=failures):
            calls.append(call)
            if len(calls) == step + 1:
                raise failure
            return call(*arguments)

        try:
            with (
                intercepted(["rename", "fsync"], fail_once),
                new_folder(tmp_path, tmp_path.glob("*/*.png")) as partial,
            ):
                fill(partial, "new")
            break
        except (hetdex_cnn.OutputError, KeyboardInterrupt):
            failures += 1
            assert contents(tmp_path) == before
    new = dict.fromkeys(["a.txt", "z.txt", "figures/b.png", "figures/new.png"], b"new")
    assert failures == 12 and contents(tmp_path) == {**new, "figures": False, "figures/mine.pdf": b"mine"}


def test_a_users_folder_in_the_place_of_a_file_is_kept(tmp_path):
    (tmp_path / "z.txt").mkdir()
    (tmp_path / "z.txt/mine").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(hetdex_cnn.OutputError, match="z.txt is a folder"), new_folder(tmp_path) as partial:
        fill(partial, "new")
    assert contents(tmp_path) == before


def test_a_failure_inside_a_new_folder_names_the_file_as_the_user_knows_it(tmp_path):
    with (
        pytest.raises(hetdex_cnn.OutputError) as refusal,
        size_limit(0),
        new_folder(tmp_path / "out") as folder,
        new_file(folder / "a.txt") as partial,
    ):
        partial.write_text("text")
    assert str(refusal.value) == f"{tmp_path}/out/a.txt could not be written: File too large."
    assert contents(tmp_path) == {}


def test_only_a_dead_runs_partial_is_cleared_and_the_folder_is_never_listed(tmp_path):
    path, this = tmp_path / "out.txt", Process.this()
    if (pid := os.fork()) == 0:
        with new_file(path) as partial:
            partial.write_text("killed")
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)
    (killed,) = tmp_path.glob(".partial-*/*")
    elsewhere, ancient = (
        killed.with_name(Process("node-7", pid, seen, this.namespace).unique_name())
        for seen in (this.seen, 0)
    )
    elsewhere.mkdir()
    ancient.mkdir()

    def listing(call, folder):
        assert str(folder) != str(tmp_path)
        return call(folder)

    with intercepted(["listdir", "scandir"], listing), new_file(path) as first:
        first.write_text("first")
        with new_file(path) as second:
            second.write_text("second")
    assert path.read_text() == "first" and list(killed.parent.iterdir()) == [elsewhere]
    assert OutputFolder(killed.parents[1], True, inputs=[]).path == tmp_path


def test_what_a_killed_run_left_does_not_make_a_folder_occupied(tmp_path):
    (tmp_path / ".partial-out").mkdir()
    assert OutputFolder(tmp_path, False, inputs=[]).path == tmp_path
    (tmp_path / ".mine").touch()
    with pytest.raises(hetdex_cnn.OutputError, match="overwrite"):
        OutputFolder(tmp_path, False, inputs=[])


def test_a_private_file_stays_private_when_it_is_replaced(tmp_path):
    path = tmp_path / "out.txt"
    path.touch(0o600)
    with new_file(path) as partial:
        partial.write_text("new")
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_input_is_never_an_output_however_it_was_given(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "ids.txt"
    path.touch()
    for given in (
        path,
        "~/ids.txt",
        f"{path}[IDS]",
        ["other.txt", path],
        hetdex_cnn.Selection(detectid=path),
    ):
        with pytest.raises(hetdex_cnn.OutputError, match="is an input"):
            check_output("~/ids.txt", True, inputs=[np.arange(3), given])


def test_options_are_recorded_whole_as_standard_json():
    parts = [Path(f"parts/{number}.fits") for number in range(6000)]
    given_and_recorded = [
        ("(sn > 5)  &\n" * 50, "(sn > 5)  &\n" * 50),
        (parts, [f"parts/{number}.fits" for number in range(6000)]),
        ((np.int64(3), np.float32(0.7), np.bool_(True), float("inf")), [3, 0.7, True, "inf"]),
        (np.array([20190208035, 20190208036]), [20190208035, 20190208036]),
        (5_000_000_001 + np.arange(5000), "5,000 values, in memory; the first is 5000000001"),
        (Table(ROWS), "Table of 500 rows, in memory"),
        (pd.DataFrame(ROWS["x"]), "DataFrame of 500 rows, in memory"),
        (np.zeros((4, 9, 100)), "array of shape (4, 9, 100), in memory"),
        (hetdex_cnn.Selection(shotid=[1, 2], root=Path("/survey")), {"shotid": [1, 2], "root": "/survey"}),
        (io.BytesIO(), "BytesIO, in memory"),
    ]
    for given, recorded in given_and_recorded:
        text = provenance({"given": given, "not given": None}, simulated=False)["options"]
        assert json.loads(text, parse_constant=pytest.fail) == {"given": recorded}


def test_a_new_hdf5_file_holds_a_record_of_any_length(tmp_path):
    record = provenance({"where": "x" * 100_000}, simulated=True)
    with new_hdf5(tmp_path / "out.h5", record) as h5:
        h5.create_table("/", "rows", obj=ROWS)
    with tables.open_file(tmp_path / "out.h5") as h5:
        assert json.loads(h5.root._v_attrs.hetdex_cnn) == record
        assert json.loads(provenance({"source": h5}, simulated=True)["options"]) == {"source": h5.filename}


def test_each_format_has_its_own_version():
    model = provenance({}, simulated=False, stored_as="model")
    require_known_format(model, "model.json", "model")
    with pytest.raises(hetdex_cnn.InputError, match="format version 3.*Upgrade"):
        require_known_format(model, "scores.fits", "table")
