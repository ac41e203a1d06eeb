"""Every command and its library call, on a small input and on a large one, beside any peer."""

import functools
import sys

import numpy as np
from astropy.table import Table

import hetdex_cnn
from benchmarks import inputs, peers, probabilities
from benchmarks.harness import WORK, command, process, race, seconds, table
from benchmarks.shots import copy_of
from tests.helpers import elixer_folds, hooked_grad_cam

#: A script has its libraries loaded, so the call is timed alone.
_CALL = """
import time, hetdex_cnn, astropy.table, tables, pandas, torch
torch.optim.Adam([torch.ones(1)])
call = getattr(hetdex_cnn, {name!r})
start = time.perf_counter()
call(*{arguments!r}, **{options!r})
print(time.perf_counter() - start)
"""
_CALLS = {"score": "write_scores", "cutouts": "write_cutouts", "votes": "count_votes", "label": "make_labels"}
_CALLS |= {"dee": "dee_table", "release": "make_release"}
#: What a peer would pay as a command of its own.
_START_UPS = dict.fromkeys(["DataLoader", "hook loop"], "import tables, torch")
_START_UPS |= {
    "pandas": "import pandas",
    "plain loop": "import tables, torch; torch.optim.Adam([torch.ones(1)])",
}


def _row(name, size, peer, source, **options):
    """``source`` may be a function that makes it anew. ``peer`` is its name and seconds, or None."""
    fresh = source if callable(source) else lambda: source
    options = {key: value if isinstance(value, int) else str(value) for key, value in options.items()}
    words = [word for key, value in options.items() for word in (f"--{key}", value)]
    if name not in ("info", "annotate"):
        options["overwrite"] = True
    flags = [] if name == "info" else ["-q"]
    if "overwrite" in options:
        flags.append("--overwrite")
    whole = command(name, fresh(), *words, *flags)
    script = _CALL.format(name=_CALLS.get(name, name), arguments=[str(fresh())], options=options)
    call = process(sys.executable, "-c", script)
    spent = float(call.output)
    row = [f"`{name}`", size, whole.seconds, spent, whole.megabytes]
    return _beside(row, *peer) if peer else [*row, None, None, None]


def _beside(row, peer, spent):
    start = min(process(sys.executable, "-c", _START_UPS.get(peer, "")).seconds for _ in range(2))
    return [*row[:5], peer, (start + spent) / row[2], spent / row[3]]


def _from_shots(out):
    each = peers.get_2dimage_seconds(inputs.survey(1))
    for shots, per_shot in ((2, 250), (10, inputs.PER_SHOT)):
        det, n = inputs.survey(shots, per_shot), shots * per_shot
        hetdex_cnn.score(det)
        yield _row("annotate", n, ("`get_2Dimage`", n * each), functools.partial(copy_of, det))
        yield _row("cutouts", n, ("`get_2Dimage`", n * each), det, output=out / "cutouts.h5")
        yield _row("info", n, None, det.with_name("copy.h5"))


def _from_stored(out):
    folds = elixer_folds(hetdex_cnn.load_model("synthetic").folder)
    for n in (2000, 10_000):
        root = out / "simulation"
        yield _row("simulate", n, None, root, cutouts=n, seed=3014)
        stored, truth, export = root / "cutouts.h5", root / "truth.fits", root / "classifications.csv"
        batch = hetdex_cnn.get_cutouts(stored)
        loader = seconds(functools.partial(peers.data_loader, batch.images, folds, 0))
        yield _row("score", n, ("DataLoader", loader), stored, output=out / "scores.fits")
        hooks = race({"": lambda batch=batch: [hooked_grad_cam(x, folds) for x in batch.images[:100]]})[""]
        yield _row("explain", n, ("hook loop", hooks * n / 100), stored, output=out / "maps")
        votes = len(export.read_bytes().splitlines()) - 1
        script = seconds(functools.partial(peers.pandas_votes, export))
        yield _row("votes", votes, ("pandas", script), export, output=out / "votes.fits")
        yield _row("calibrate", n, None, stored, labels=truth, output=out / "calibrated")
        yield _row("evaluate", n, None, stored, labels=truth, output=out / "evaluation")
        yield _row("dee", n, None, stored, votes=out / "votes.fits", output=out / "dee.fits")
        row = _row("train", n, None, stored, labels=truth, max_epochs=4, output=out / "model")
        known = (
            batch.images,
            np.asarray(Table.read(truth)["label"], int),
            hetdex_cnn.load_model(out / "model").card,
        )
        plain = seconds(functools.partial(peers.training_loop, *known, 4))
        yield _beside(row, "plain loop", plain)


def _from_catalogs(out):
    specz = inputs.simulation(probabilities.SEEDS[0], cutouts=probabilities.ROWS_A_SEED) / "specz.fits"
    for n in (16_000, 1_600_000):
        folder = inputs.long_catalog(n)
        catalog = folder / "catalog.fits"
        yield _row(
            "label",
            n,
            None,
            catalog,
            votes=folder / "votes.fits",
            specz=specz,
            output=out / "labels.fits",
        )
        yield _row("release", n, None, catalog, scores=folder / "scores.fits", output=out / "release")


def main():
    out = WORK / "outputs"
    out.mkdir(exist_ok=True)
    rows = [
        *_from_shots(out),
        *_from_stored(out),
        *_from_catalogs(out),
        _row("demo", 1700, None, out / "demo"),
    ]
    header = ["Command", "Rows", "Command, s", "Call, s", "Peak MB", "Peer", "Command ratio", "Call ratio"]
    table("commands", header, sorted(rows, key=lambda row: row[:2]))
