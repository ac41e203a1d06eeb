"""Whether probabilities, purities and weights hold on simulated surveys that nothing has seen before.

One pool of candidates is simulated and scored. A trial deals the pool's shots at random into two parts,
so that its calibration and its survey share no shot, and thins the survey's classes to the wanted mix.
All trials draw on that one pool, so they are not independent of each other.
"""

import itertools
import logging
import time
from unittest import mock

import numpy as np
from astropy.table import Table, join, vstack

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import WORK, table
from hetdex_cnn.release.assembly import assemble
from hetdex_cnn.release.passing import Criteria
from hetdex_cnn.stats.calibration import _fitted_curve, calibration_of
from hetdex_cnn.stats.measurements import COLUMNS
from hetdex_cnn.stats.weights import best_cut, effective_density
from hetdex_cnn.survey.catalog import read_catalog

MODELS = ("synthetic", "synthetic-fibers")
SEEDS, ROWS_A_SEED = (5001, 5002, 5003), 30_000
SURVEY, CALIBRATION, GOAL = 20_000, 20_000, 0.9
#: The bundled calibrations, and those made here, have half their rows real.
REAL_SHARES = (0.3, 0.7)
SELECTIONS = [
    *("sn < 5", "sn < 5.5", "(sn > 5) & (sn < 5.5)", "(sn > 5.5) & (sn < 6)", "sn > 5", "sn > 5.5", "sn > 6"),
    *("wave < 3900", "wave < 4300", "(wave > 3900) & (wave < 4300)", "(wave > 4300) & (wave < 4800)"),
    *("wave > 4300", "wave > 4700", "(wave < 4300) & (sn < 5.5)", "(wave > 4200) & (sn > 5.2)"),
    *("seeing < 1.6", "seeing > 2", "shotid % 4 == 0", "shotid % 2 == 1", "shotid % 7 == 3"),
]


def pool():
    """The candidates' catalog rows, with their truth and each model's score."""

    def make(path):
        parts = []
        for number, seed in enumerate(SEEDS):
            root = inputs.simulation(seed, cutouts=ROWS_A_SEED)
            truth = Table.read(root / "truth.fits")["detectid", "label", "family", "seeing"]
            part = join(Table.read(root / "source_catalog.fits"), truth, metadata_conflicts="silent")
            for name in MODELS:
                part[name] = hetdex_cnn.score(root / "cutouts.h5", name, part["detectid"])["cnn_score"]
            part["shotid"] = 20200101000 + 1000 * number + np.unique(part["shotid"], return_inverse=True)[1]
            parts.append(part)
        rows = vstack(parts, metadata_conflicts="silent")
        rows["detectid"] = inputs.FIRST_ID + np.arange(len(rows))
        np.save(path, np.asarray(rows.as_array()))

    weights = "_".join(hetdex_cnn.load_model(name).sha256[:8] for name in MODELS)
    rows = np.load(inputs.made_once(WORK / f"pool_{weights}.npy", make))
    return rows[np.isfinite(rows[MODELS[0]])]


def deal(rows, size, rng):
    """About ``size`` rows in whole shots, and the rest in a random order of shots."""
    shots, shot = np.unique(rows["shotid"], return_inverse=True)
    rows = rows[np.argsort(rng.permutation(len(shots))[shot], kind="stable")]
    return rows[:size], rows[size:][rows["shotid"][size:] != rows["shotid"][max(size - 1, 0)]]


def survey(rows, real_share, rng, artifact_share=None, tilt=0.0):
    """The first `SURVEY` rows that are left once the classes are thinned to a mix."""
    real, noise = rows["label"] == 1, rows["family"] == b"noise"
    artifact = ~real & ~noise
    if artifact_share is None:
        artifact_share = artifact.sum() / (~real).sum()
    families, family = np.unique(rows["family"], return_inverse=True)
    odds = np.where(artifact, np.exp(tilt * rng.uniform(-1, 1, len(families)))[family], 1.0)
    shares = (real_share, (1 - real_share) * (1 - artifact_share), (1 - real_share) * artifact_share)
    for members, share in zip((real, noise, artifact), shares, strict=True):
        odds[members] *= share / odds[members].sum()
    return rows[rng.random(len(rows)) < odds / odds.max()][:SURVEY]


def as_catalog(rows, model, without=()):
    """A catalog that is its own table of a model's scores."""
    columns = {name: rows[name] for name in rows.dtype.names if name not in (*MODELS, "multiframe", *without)}
    return Table(
        {**columns, "cnn_score": rows[model]}, meta={"simulated": True, **hetdex_cnn.load_model(model).facts}
    )


def release(rows, model, calibration=None, where=None, **criteria):
    """What `make_release` would write, with the truth of its rows; None if it is refused."""
    unused = {"scores": None, "pin": None, "n_ifu": None, "options": {}}
    catalog = read_catalog(as_catalog(rows, model))
    try:
        return assemble(
            catalog, Criteria(**criteria), where=where, keep=["label"], model=calibration, **unused
        )
    except hetdex_cnn.InputError:
        return None


def true_purity(made, rows=slice(None)):
    return float(np.mean(made.table["label"][rows][made.table["flag_pass"][rows] == 1]))


def probabilities(rows, model):
    """What ``score --add prob`` gives."""
    calibration = calibration_of(hetdex_cnn.load_model(model))
    return calibration.estimate(rows[model], {name: rows[name] for name in COLUMNS})


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def _selections(everything):
    lines, rng = [], np.random.default_rng(1)
    for model, share in itertools.product(MODELS, REAL_SHARES):
        rows, gaps, delivered = survey(deal(everything, 0, rng)[1], share, rng), {}, []
        for where in SELECTIONS:
            chosen = rows[read_catalog(as_catalog(rows, model)).table.meets(where)]
            if len(chosen) >= 2000:
                gaps[where] = probabilities(chosen, model).real_share - chosen["label"].mean()
                made = release(chosen, model, purity=GOAL)
                if made and made.summary["passed"] >= 100:
                    delivered.append(true_purity(made))
        by_seeing = [gap for where, gap in gaps.items() if "seeing" in where]
        others = [gap for where, gap in gaps.items() if "seeing" not in where]
        shown = [f"{rms(values):.3f}" for values in (by_seeing + others, by_seeing, others)]
        lines.append(
            [f"`{model}`", f"{share:.0%}", len(gaps), *shown, len(delivered), f"{np.mean(delivered):.1%}"]
        )
    header = ["Model", "Real share", "Selections", "Gap, rms", "The two by seeing", "The others"]
    table("selections", [*header, "Goals within reach", "Their true purity"], lines)


def _trials(
    everything, label, trials, *, model=MODELS[0], size=CALIBRATION, without=(), cut_on="p_cnn", **mix
):
    """One line of the table of purity goals: each trial has a calibration and a survey of its own."""
    delivered, held, sizes = [], 0, []
    widths = {share: [] for share in REAL_SHARES}
    for trial in range(trials):
        rng = np.random.default_rng([trial, size, *label.encode()])
        labelled, others = deal(everything, size, rng)
        sample = as_catalog(labelled, model, without)
        with mock.patch("hetdex_cnn.workflows.calibrate.save"):  # the figure would take longest
            calibration = hetdex_cnn.calibrate(
                sample, sample, WORK / "calibration", scores=sample, overwrite=True
            )
        rows = survey(others, REAL_SHARES[trial % 2], rng, **mix)
        sizes.append(len(rows))
        made = release(rows, model, calibration, purity=GOAL, cut_on=cut_on)
        if made and made.summary["purity"]["expected"][0]["purity_interval"]:
            low, high = made.summary["purity"]["expected"][0]["purity_interval"]
            delivered.append(true_purity(made))
            held += low <= delivered[-1] <= high
            widths[REAL_SHARES[trial % 2]].append(100 * (high - low))
    by_share = [f"{np.mean(values):.1f}" if values else None for values in widths.values()]
    purity = f"{np.mean(delivered):.1%}" if delivered else None
    return [label, int(round(np.mean(sizes), -3)), trials, trials - len(delivered), held, purity, *by_share]


def _goals(everything):
    cuts = ("source_type", "selected_det", "flag_best", "agn_flag", "z_hetdex")
    cases = {
        "`synthetic`": (40, {}),
        "`synthetic-fibers`": (10, {"model": MODELS[1]}),
        "cut on `cnn_prob`": (4, {"cut_on": "cnn_prob"}),
        "3,000 labels": (10, {"size": 3000}),
        "cuts unknown to the calibration": (4, {"without": cuts}),
        "artifacts 5%": (4, {"artifact_share": 0.05}),
        "artifacts 50%": (4, {"artifact_share": 0.5}),
        "each kind of artifact up to 3 times more or less": (4, {"tilt": np.log(3)}),
        "no `family`": (6, {"without": ["family"]}),
        "no `family`, artifacts 5%": (4, {"without": ["family"], "artifact_share": 0.05}),
        "no `family`, artifacts 50%": (4, {"without": ["family"], "artifact_share": 0.5}),
    }
    lines = [_trials(everything, label, trials, **settings) for label, (trials, settings) in cases.items()]
    header = ["Case", "Rows", "Surveys", "Goal out of reach", "Interval holds", "True purity"]
    table("purity", [*header, "Width at 30%, points", "At 70%"], lines)


def _redshifts(everything):
    """A goal in each slice, and the contamination in fine bins, on the whole pool at its own real share."""
    made, lines = release(everything, MODELS[0], purity=GOAL, each_slice=True, cut_on="cnn_prob"), []
    plain, z = release(everything, MODELS[0], purity=GOAL), np.asarray(made.table["z_hetdex"])
    for row, low in zip(plain.summary["purity"]["expected"][3:], (1.9, 2.3, 2.7, 3.1), strict=True):
        here = (z >= low) & (z < low + 0.4)
        bins = [
            one for one in plain.summary["purity"]["by_redshift"] if low <= one["z"][0] + 1e-6 < low + 0.4
        ]
        bins = [one for one in bins if one["purity"] is not None]
        truths = [true_purity(plain, (z >= one["z"][0]) & (z < one["z"][1])) for one in bins]
        held = sum(
            one["purity_interval"][0] <= true <= one["purity_interval"][1]
            for one, true in zip(bins, truths, strict=True)
        )
        expected = f"{row['purity']:.1%} ± {np.ptp(row['purity_interval']) / 2:.1%}"
        lines.append(
            [
                row["subset"],
                expected,
                f"{true_purity(plain, here):.1%}",
                f"{held} of {len(bins)}",
                f"{true_purity(made, here):.1%}",
            ]
        )
    header = [
        "Slice",
        "One threshold: expected",
        "True",
        "Fine bins whose interval holds",
        "`--each-slice`: true",
    ]
    table("slices", header, lines)


def _weights(everything):
    lines, rng = [], np.random.default_rng(2)
    for share in (0.3, 0.5, 0.7):
        rows, reference = survey(deal(everything, 0, rng)[1], share, rng), None
        for model in MODELS:
            made = release(rows, model, purity=GOAL) or release(rows, model)
            real, weight = np.asarray(made.table["label"], float), np.nan_to_num(made.table["cnn_prob"])
            best, weighted = (
                best_cut(np.asarray(made.table["p_cnn"]), real)[1],
                effective_density(weight, real),
            )
            reference = reference or best
            pure = (
                effective_density(made.table["flag_pass"], real) if made.summary["purity"]["goal"] else np.nan
            )
            expected = made.summary["weights"]["effective_density"]["cnn_prob as the weight"]
            densities = [f"{value:.3f}" for value in (real.mean(), pure, best, weighted, expected)]
            gains = [f"{weighted / value - 1:+.0%}" for value in (best, reference)]
            lines.append([f"`{model}`", f"{share:.0%}", *densities, *gains])
    header = ["Model", "Real share", "No cut", "90% purity", "Best cut", "Weights", "Weights, expected"]
    table("weights", [*header, "Over its best cut", "Over `synthetic`'s"], lines)


def _speed(everything):
    lines, calibration = [], calibration_of(hetdex_cnn.load_model(MODELS[0]))
    for size in (1, 20_000, 14_000_000):
        at = np.random.default_rng(size).integers(len(everything), size=size)
        score, *columns = (np.asarray(everything[name], np.float32)[at] for name in (MODELS[0], *COLUMNS))
        _fitted_curve.cache_clear()
        start = time.perf_counter()
        calibration.estimate(score, dict(zip(COLUMNS, columns, strict=True)))
        lines.append([size, time.perf_counter() - start])
    table("probability_speed", ["Rows", "Seconds"], lines)


def main():
    logging.getLogger("hetdex_cnn").setLevel(logging.ERROR)
    everything = pool()
    for measure in (_selections, _goals, _redshifts, _weights, _speed):
        measure(everything)
