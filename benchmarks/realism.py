"""The quick sampler beside the blind search, and the simulator beside hetdex_api and ../shared/real."""

import tempfile
from pathlib import Path

import numpy as np
from astropy.table import Table
from scipy.stats import ks_2samp

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import REPOSITORY, WORK, command, table
from hetdex_cnn.model.gallery import sheet
from hetdex_cnn.model.tiles import cutout_tile
from hetdex_cnn.training.metrics import passes_at_recall
from tests.blind_search import (
    covered_lines,
    ideal_spectra,
    line_fluxes,
    searched_and_sampled,
    upstream_spectra,
)
from tests.pictures import as_pictures, dip_crowding, geometry, real_pictures

REAL = REPOSITORY.parent / "shared/real"
#: What is searched: a family, the conditions, the IFUs, and how many times as many are sampled.
SEARCHES = {
    "noise peaks": ("noise", {"density": 0}, 200, 6),
    "noise peaks, excess 1.2": ("noise", {"density": 0, "noise_excess": 1.2}, 40, 3),
    "LAEs, density 15": ("lae", {"density": 15}, 40, 3),
}
#: The survey's flag_apcor drops a candidate with less of its light on fibres: one on an IFU's rim.
LEAST_APCOR = 0.45
MEASURES = {
    "sn": "S/N",
    "linewidth": "sigma, Å",
    "continuum": "continuum over its error",
    "synthetic": "score, `synthetic`",
    "synthetic-fibers": "score, `synthetic-fibers`",
}


def _median(values):
    """With its error, from the order statistics one binomial deviation to each side."""
    low, middle, high = np.quantile(values, 0.5 + np.array([-0.5, 0, 0.5]) / np.sqrt(len(values)))
    return f"{middle:.2f} ± {(high - low) / 2:.2f}"


def _share(mask):
    return f"{100 * mask.mean():.1f} ± {100 * mask.std() / np.sqrt(len(mask)):.1f}%"


def _false_rate(lines, noise):
    """Of the fibre network at low S/N, for the paper's recall."""
    real, false = (side["synthetic-fibers"][side["sn"] <= 5.5] for side in (lines, noise))
    is_real = np.arange(len(real) + len(false)) < len(real)
    return _share(passes_at_recall(is_real, np.r_[real, false])[~is_real])


def sampler():
    rows, sides, rims = [], {}, {}
    for seed, (name, (family, conditions, ifus, repeats)) in enumerate(SEARCHES.items(), 6001):
        everything = searched_and_sampled(seed, hetdex_cnn.Conditions(**conditions), ifus, family, repeats)
        rims[name] = [side["sn"][side["apcor"] < LEAST_APCOR] for side in everything]
        both = sides[name] = [
            {key: values[side["apcor"] >= LEAST_APCOR] for key, values in side.items()} for side in everything
        ]
        searched, sampled = both
        rows.append([f"**{name}**, {ifus} IFUs", len(searched["sn"]), len(sampled["sn"]), None])
        rows.append(["above S/N 5.5", *(_share(side["sn"] > 5.5) for side in both), None])
        for key, measure in MEASURES.items():
            chance = ks_2samp(searched[key], sampled[key]).pvalue
            rows.append([measure, *(_median(side[key]) for side in both), f"{chance:.2f}"])
    pairs = zip(sides["LAEs, density 15"], sides["noise peaks"], strict=True)
    rows.append(["**false rate** of `synthetic-fibers`", *(_false_rate(*pair) for pair in pairs), None])
    rim = rims["noise peaks"]
    rows.append(["**noise peaks on the rim**, the same 200 IFUs", *map(len, rim), None])
    rows.append(["above S/N 5.5", *(_share(sn > 5.5) for sn in rim), None])
    table("sampler", ["", "Blind search", "Quick sampler", "p"], rows)


def upstream():
    root = inputs.simulation(6004, sparse=True, shots=1, density=150, artifact_fraction=0)
    many = covered_lines(root)[:2000]
    ideal, lines = line_fluxes(ideal_spectra(root, many), many), many[:120]
    with tempfile.TemporaryDirectory() as work:
        python = REPOSITORY / ".venv-upstream/bin/python"
        theirs = line_fluxes(
            upstream_spectra(python, root, lines["ra"], lines["dec"], Path(work))[:, 0], lines
        )
    pairs = {
        "hetdex_api's, over the ideal extraction's": (theirs, ideal[: len(lines)]),
        "the ideal extraction's, over the planted": (ideal, np.asarray(many["flux"])),
    }
    rows = []
    for name, (above, below) in pairs.items():
        ratio = above.sum() / below.sum()
        error = np.linalg.norm(above - ratio * below) / below.sum()
        rows.append([name, len(above), f"{ratio:.3f} ± {error:.3f}"])
    table("extract", ["Flux", "Lines", "Ratio"], rows)


def speed():
    def cost(*words):
        return command("simulate", WORK / "timed_simulation", "--overwrite", "--seed", 6005, *words)

    runs = {
        "`--cutouts 10000 -j 1`": (cost("--cutouts", 10_000, "-j", 1), 10_000, "cutouts"),
        "`--cutouts 10000`": (cost("--cutouts", 10_000), 10_000, "cutouts"),
        "six packed shots": (cost(), 6, "shots"),
        "`--sparse --shots 6`": (cost("--sparse"), 6, "IFUs"),
    }
    rows = [
        [name, run.seconds, f"{n / run.seconds:.3g} {what}", round(run.megabytes)]
        for name, (run, n, what) in runs.items()
    ]
    table("simulator_speed", ["`simulate`", "Seconds", "Each second", "Peak MB"], rows)


def counts(truth):
    listed = Table.read(REAL / "lae_candidates.csv")
    samples = [(np.asarray(listed["wave_A"]), np.asarray(listed["sn"])), (truth["wave"], truth["sn"])]
    real, high = np.asarray(truth["label"]) == 1, np.asarray(truth["sn"]) > 5.5

    def by_wavelength(wave):
        return " ".join(
            f"{100 * n / len(wave):.0f}" for n in np.histogram(wave, np.arange(3500, 5501, 250))[0]
        )

    def row(name, measure, paper=None):
        return [name, paper, *(measure(*sample) for sample in samples)]

    by_shot = [real[truth["shotid"] == shotid].mean() for shotid in np.unique(truth["shotid"])]
    rows = [
        row(
            "crowding in the blue dips",
            lambda *both: "{:.2f} ± {:.2f}".format(*dip_crowding(*both)),
            "up to 2",
        ),
        row("% in each 250 Å from 3500 Å", lambda wave, _: by_wavelength(wave)),
        row("above S/N 5.5", lambda _, sn: f"{np.mean(sn > 5.5):.0%}", "27%"),
        row("of those, above S/N 7", lambda _, sn: f"{np.mean(sn[sn > 5.5] > 7):.0%}"),
        ["real ones above S/N 5.5", "44%", None, f"{high[real].mean():.0%}"],
        ["false ones above S/N 5.5", "11%", None, f"{high[~real].mean():.0%}"],
        [
            "real share of a shot, 16th to 84th percentile",
            None,
            None,
            "{:.2f} to {:.2f}".format(*np.quantile(by_shot, [0.16, 0.84])),
        ],
    ]
    table("counts", ["Candidates", "The paper", "A real list", "Simulated"], rows)


def pictures(root, truth):
    """The sheet stays out of the repository, as the real cutouts do."""
    real, made = (
        real_pictures(REAL),
        as_pictures(hetdex_cnn.get_cutouts(root / "cutouts.h5", width=40).images),
    )
    like = made[(truth["label"] == 1) & (truth["sn"] > 5.5) & (truth["sn"] < 20)]
    ours, rows = geometry(like), []
    for name, (value, tolerance) in geometry(real).items():
        texts = [" ".join(f"{x:.2f}" for x in np.atleast_1d(v)) for v in (value, ours[name][0], tolerance)]
        rows.append([name, *texts])
    table("realism", ["Measure", "Real", "Simulated", "Tolerance"], rows)
    groups = {"real data": real, "lines, S/N > 5.5": like}
    groups |= {name: made[truth["family"] == name] for name in sorted(set(truth["family"]))}
    tiles = [(name, [cutout_tile("", x) for x in some[:7]]) for name, some in groups.items()]
    sheet(tiles, 7).savefig(WORK / "real_and_simulated.png", dpi=130)
    print(f"Open {WORK / 'real_and_simulated.png'}")


def against_real():
    root = inputs.simulation(2002, cutouts=15_000)
    truth = Table.read(root / "truth.fits")
    counts(truth)
    pictures(root, truth)


def main():
    sampler()
    upstream()
    speed()
    if REAL.exists():
        against_real()
    else:
        print(f"The comparison with real data needs {REAL}")
