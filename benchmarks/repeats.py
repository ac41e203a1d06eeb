"""How well repeats give a purity, on brute-force skies and on a toy; and what `remeasure` costs."""

import sys
import time
import tracemalloc
from unittest import mock

import numpy as np
from astropy.table import Table, join

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import REPOSITORY, WORK, bytes_read, table
from hetdex_cnn.forced.positions import Positions
from hetdex_cnn.forced.repeats import _rows_by_shot

#: The excess noise, the seed, and the shots that give about 3,000 repeated candidates.
SKIES = ((1.15, 9102, 28), (1.04, 9103, 48))


def released(catalog, scores, labels, folder):
    """What a release with a goal of 90% says of its passing rows, and their ids."""
    hetdex_cnn.calibrate(catalog, labels, folder / "model", scores=scores, overwrite=True)
    made = hetdex_cnn.make_release(
        catalog, folder / "release", scores=scores, model=folder / "model", purity=0.9, overwrite=True
    )
    rows = Table.read(folder / "release/catalog.fits")
    return made["purity"]["expected"][0], rows["detectid"][rows["flag_pass"] == 1]


def percent(*shares):
    return [f"{share:.1%}" for share in shares]


def brute_force():
    rows, costs = [], []
    for noise, seed, shots in SKIES:
        root = inputs.simulation(seed, shots=shots, sparse=True, visits=2, density=25, noise_excess=noise)
        catalog, truth = root / "source_catalog.fits", Table.read(root / "truth.fits")["detectid", "label"]
        hetdex_cnn.remeasure(catalog, root=root, jobs=1)
        before, start = bytes_read(), time.process_time()
        repeats = hetdex_cnn.remeasure(catalog, root=root, jobs=1)
        n = len(repeats)
        costs.append([round(n / shots), n / (time.process_time() - start), (bytes_read() - before) / 1e6 / n])
        stated, passing = released(catalog, hetdex_cnn.score(catalog, root=root), repeats, WORK / "repeats")
        real = join(repeats, truth, "detectid", metadata_conflicts="silent")["label"].mean()
        purity = truth["label"][np.isin(truth["detectid"], passing)].mean()
        shares = percent(real, repeats.meta["real_share"], repeats.meta["floor"])
        rows.append([f"{noise}", n, *shares, *percent(purity, stated["purity_interval"][0])])
    header = [
        "Noise",
        "Repeats",
        "Real share",
        "Estimate",
        "Floor",
        "True purity at a goal of 90%",
        "At least",
    ]
    table("repeats", header, rows)
    table("remeasure_speed", ["Repeats a shot", "Candidates a CPU second", "MB read for each"], costs)


def toy(trials=40):
    sys.path.insert(0, str(REPOSITORY / "tests"))
    import toy_sky

    from hetdex_cnn.calibration.purity import Expectations, lowest_threshold
    from hetdex_cnn.calibration.repeats import RepeatFit
    from hetdex_cnn.calibration.sample import Calibration

    rows = []
    for n, faint_share in ((1000, 0), (3000, 0), (3000, 0.1)):
        results = []
        for seed in range(7000, 7000 + trials):
            sample = dict(toy_sky.with_repeats(toy_sky.draw(n, seed=seed), seed, faint_share).items())
            sample = {name: np.asarray(values) for name, values in sample.items()}
            fit = RepeatFit.of(sample["repeat_sn"], sample["repeat_depth"], sample, sample["p_cnn"])
            calibration = Calibration.of(
                sample["p_cnn"], fit.evidence, sample, kind="repeats", source="a toy", doubt=fit.doubt
            )
            catalog = toy_sky.draw(20_000, seed=seed + trials)
            made = calibration.probabilities(catalog["p_cnn"], dict(catalog.items()))
            known = made.values[np.isfinite(made.values)]
            passes = made.values >= lowest_threshold(known, known, 0.9)[0]
            stated = Expectations(made, passes, np.asarray(catalog["shotid"])).of(np.arange(len(passes)))
            results.append([catalog["label"][passes].mean(), *stated["purity_interval"]])
        true, low, high = np.transpose(results)
        holds = [f"{np.sum(met)} of {trials}" for met in (low <= true, (low <= true) & (true <= high))]
        rows.append([n, f"{faint_share:.0%}", *percent(true.mean(), low.mean()), *holds])
    header = ["Repeats", "Far fainter lines", "True purity", "At least", "That holds", "Both ends hold"]
    table("repeats_toy", header, rows)


def pairs_of_the_survey(shots=6500, n=1_600_000):
    """Shots at random in 500 square degrees, whose circles overlap more than the survey's do."""
    rng = np.random.default_rng(0)
    shotid = 20200101001 + 1000 * np.arange(shots)
    ra, dec, own = rng.uniform(0, 50, shots), rng.uniform(-5, 5, shots), np.arange(n) % shots
    place = [centre[own] + rng.uniform(-0.1, 0.1, n) for centre in (ra, dec)]
    archive = mock.Mock(
        pointings=lambda _: dict(zip(shotid.tolist(), zip(ra, dec, strict=True), strict=True))
    )
    start = time.process_time()
    tracemalloc.start()
    positions = Positions(*place, np.full(n, 4500.0), np.zeros(n, int), np.full(n, 3.0))
    _rows_by_shot(positions, shotid[own], archive)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    table(
        "repeat_pairs",
        ["Rows", "Shots", "CPU seconds", "MB allocated"],
        [[n, shots, time.process_time() - start, peak]],
    )


def main():
    brute_force()
    toy()
    pairs_of_the_survey()
