"""Whether probabilities, purities and weights hold on simulated surveys that nothing has seen before.

One pool of candidates is simulated and scored. A trial deals the pool's shots at random into a labelled
sample and the rest, and cuts the rest into catalogs that differ by their shots. No row is thinned away. All
trials draw on that one pool, so they are not independent of each other.
"""

import logging
import sys
from unittest import mock

import numpy as np
from astropy.table import Table, join, vstack
from numpy.lib.recfunctions import repack_fields

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import WORK, process, table
from hetdex_cnn.calibration.purity import best_cut, effective_density
from hetdex_cnn.calibration.sample import COLUMNS
from hetdex_cnn.release.assembly import assemble
from hetdex_cnn.release.passing import Criteria
from hetdex_cnn.scoring.tables import join_scores
from hetdex_cnn.survey.catalog import read_catalog
from hetdex_cnn.synthetic.plan import SurveyPlan

MODELS = ("synthetic", "synthetic-fibers")
SEEDS, ROWS_A_SEED = (5001, 5002, 5003), 30_000
GOAL = 0.9
#: The catalogs are the thirds of the shots by each of these. No column of a catalog shows the last.
THIRDS = {"depth": "shot_depth", "seeing": "seeing", "excess noise": "noise_excess"}


def pool():
    """The candidates' catalog rows, with their truth and each model's score."""

    def make(path):
        parts = []
        for number, seed in enumerate(SEEDS):
            root = inputs.simulation(seed, cutouts=ROWS_A_SEED)
            truth = Table.read(root / "truth.fits")["detectid", "label", "seeing"]
            part = join(Table.read(root / "source_catalog.fits"), truth, metadata_conflicts="silent")
            for name in MODELS:
                part[name] = hetdex_cnn.score(root / "cutouts.h5", name, part["detectid"])["cnn_score"]
            shots, shot = np.unique(part["shotid"], return_inverse=True)
            plan = SurveyPlan(seed, hetdex_cnn.Conditions(), len(shots))
            part["noise_excess"] = np.array([plan.shot(k).noise_excess for k in range(len(shots))])[shot]
            noise = np.log(part["flux_noise_1sigma"])
            noise -= np.polynomial.Polynomial.fit(part["wave"], noise, 4)(part["wave"])
            part["shot_depth"] = (np.bincount(shot, noise) / np.bincount(shot))[shot]
            part["shotid"] = 20200101000 + 1000 * number + shot
            parts.append(part)
        rows = vstack(parts, metadata_conflicts="silent")
        rows["detectid"] = inputs.FIRST_ID + np.arange(len(rows))
        np.save(path, np.asarray(rows.as_array()))

    weights = "_".join(hetdex_cnn.load_model(name).sha256[:8] for name in MODELS)
    rows = np.load(inputs.made_once(WORK / f"shots_pool_{weights}.npy", make))
    return rows[np.isfinite(rows[MODELS[0]])]


def deal(rows, size, rng):
    """About ``size`` rows in whole shots, and the rest in a random order of shots."""
    shots, shot = np.unique(rows["shotid"], return_inverse=True)
    rows = rows[np.argsort(rng.permutation(len(shots))[shot], kind="stable")]
    return rows[:size], rows[size:][rows["shotid"][size:] != rows["shotid"][max(size - 1, 0)]]


def as_catalog(rows, model):
    """A catalog that is its own table of a model's scores."""
    columns = {name: rows[name] for name in rows.dtype.names if name not in (*MODELS, "multiframe")}
    model = hetdex_cnn.load_model(model)
    origin = {"simulated": True, "simulation": model.card["calibration"]["simulations"][0]}
    return Table({**columns, "cnn_score": rows[model.name]}, meta=origin | model.facts)


def release(rows, model, calibration=None, **criteria):
    """What `make_release` would write, with the truth of its rows."""
    catalog, unused = read_catalog(as_catalog(rows, model)), {"previous": None, "n_ifu": None, "where": None}
    keep = ["label", "shot_depth"]
    return assemble(
        catalog,
        join_scores(catalog, None),
        Criteria(**criteria),
        keep=keep,
        model=calibration,
        options={},
        **unused,
    )


def true_purity(made, rows=slice(None)):
    return float(np.mean(made.table["label"][rows][made.table["flag_pass"][rows] == 1]))


def trials(everything, labels, count):
    """For each trial, a calibration of so many labels, and the rows of the other shots."""
    for trial in range(count):
        labelled, others = deal(everything, labels, np.random.default_rng([trial, labels]))
        sample = as_catalog(labelled, MODELS[0])
        with mock.patch("matplotlib.figure.Figure.savefig"):  # the figure would take longest
            yield (
                hetdex_cnn.calibrate(sample, sample, WORK / "calibration", scores=sample, overwrite=True),
                others,
            )


def _thirds(everything):
    lines = []
    for labels, count in ((3000, 60), (10_000, 20)):
        found = {name: [] for name in THIRDS}
        for calibration, rows in trials(everything, labels, count):
            for name, column in THIRDS.items():
                third = np.digitize(rows[column], np.quantile(rows[column], [1 / 3, 2 / 3]))
                for part in (rows[third == k] for k in range(3)):
                    made = release(part, MODELS[0], calibration, purity=GOAL, cut_on="cnn_prob")
                    known = np.isfinite(made.table["cnn_prob"])
                    gap = np.mean((made.table["cnn_prob"] - made.table["label"])[known])
                    low, high = made.summary["purity"]["expected"][0]["purity_interval"]
                    true = true_purity(made)
                    found[name].append([gap**2, true, low <= true <= high, high - low, 1 - known.mean()])
        for name, rows in {"all": sum(found.values(), []), **found}.items():
            square, true, holds, width, beyond = np.mean(rows, axis=0)
            shown = [
                f"{square**0.5:.3f}",
                f"{true:.1%}",
                f"{holds:.0%}",
                f"{100 * width:.1f}",
                f"{beyond:.1%}",
            ]
            lines.append([labels, name, len(rows), *shown])
    header = ["Labels", "Thirds by", "Catalogs", "Gap, rms", "True purity", "Interval holds", "Width, points"]
    table("purity", [*header, "Rows beyond range"], lines)


def _depth(everything):
    lines = []
    for cut_on in ("cnn_prob", "p_cnn"):
        found = []
        for calibration, rows in trials(everything, 10_000, 20):
            made = release(rows, MODELS[0], calibration, purity=GOAL, cut_on=cut_on)
            is_shallow = made.table["shot_depth"] > np.quantile(rows["shot_depth"], 0.75)
            passes = made.table["flag_pass"] == 1
            shots = np.isin(made.shots["shotid"], made.table["shotid"][is_shallow]) & (
                made.shots["selected"] > 0
            )
            stated = np.average(made.shots["purity"][shots], weights=made.shots["selected"][shots])
            found.append([passes.mean(), true_purity(made), true_purity(made, is_shallow), stated])
        lines.append([f"`{cut_on}`", *(f"{value:.1%}" for value in np.mean(found, axis=0))])
    table(
        "depth",
        ["Cut on", "Rows that pass", "True purity", "In the shallowest quarter", "Stated there"],
        lines,
    )


def _weights(everything):
    def densities(made):
        real, weight = np.asarray(made.table["label"], float), np.nan_to_num(made.table["cnn_prob"])
        cuts = [real.mean(), best_cut(np.asarray(made.table["p_cnn"]), real)[1]]
        expected = made.summary["weights"]
        weighted = [effective_density(weight, real), expected["effective_density"]["cnn_prob as the weight"]]
        return [*cuts, *weighted, weight @ real / weight.sum(), expected["dilution"]]

    lines = {f"`{model}`, bundled": [densities(release(everything, model))] for model in MODELS}
    few = trials(everything, 3000, 20)
    lines[f"`{MODELS[0]}`, 3,000 labels"] = [densities(release(rows, MODELS[0], one)) for one, rows in few]
    header = ["Calibration", "No cut", "Best cut on the score", "Weights", "Expected", "Dilution", "Expected"]
    table(
        "weights",
        header,
        [[name, *(f"{x:.3f}" for x in np.mean(rows, axis=0))] for name, rows in lines.items()],
    )


_SPEED = """
import sys, time
import numpy as np
pool = np.load(sys.argv[1])
at = np.random.default_rng(0).integers(len(pool), size=int(sys.argv[2]))
score, *columns = (pool[name].astype("f4")[at] for name in pool.dtype.names)
start = time.perf_counter()
from hetdex_cnn.calibration.sample import Calibration
sample = {name: pool[name][:10_000] for name in pool.dtype.names}
calibration = Calibration.of(sample["synthetic"], sample["label"], sample, kind="truth", source="")
calibration.probabilities(score, dict(zip(pool.dtype.names[1:], columns)))
print(time.perf_counter() - start)
"""


def _speed(everything):
    np.save(WORK / "speed.npy", repack_fields(everything[[MODELS[0], "label", *COLUMNS]]))
    costs = {
        n: process(sys.executable, "-c", _SPEED, WORK / "speed.npy", n) for n in (1, 1_600_000, 16_000_000)
    }
    lines = [[n, float(cost.output), cost.megabytes] for n, cost in costs.items()]
    table("probability_speed", ["Rows", "Seconds", "Peak MB"], lines)


def main():
    logging.getLogger("hetdex_cnn").setLevel(logging.ERROR)
    everything = pool()
    for measure in (_thirds, _depth, _weights, _speed):
        measure(everything)
