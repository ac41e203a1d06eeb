"""Injection against the truth, on sparse simulated skies.

Each sky takes over a minute and 4 GB to make. Its shot files are deleted once the lines are planted.
"""

import json
import logging
import shutil
import warnings

import numpy as np
from astropy.table import Table, join
from astropy.utils.metadata import MergeConflictWarning

import hetdex_cnn
from benchmarks.harness import WORK, table
from hetdex_cnn.instrument.limits import flux_limit
from tests.twins import twin_light

DETECTIONS = "hdr5/detect/detect_hdr5.h5"
#: More lines and more noise than the real sky has, so that 16 IFUs give about 1,700 candidates.
CROWDED = {"sparse": True, "shots": 16, "ifus": 1, "density": 25, "noise_excess": 1.22}
SMALLER = {"shots": 9, "noise_excess": 1.25, "density": 45}
SKIES = {
    "as assumed": {},
    "poor nights": SMALLER | {"seeing": 2.4, "sky": 1.8, "density": 100},
    "another mix of artifacts": SMALLER | {"artifact_tilt": 2.0},
    "wider PSF wings; larger, skewed lines": SMALLER
    | {"psf_beta": 2.5, "source_size": 1.3, "red_wing": 0.3, "density": 100},
}
FLUX_EDGES, WAVE_EDGES = [0, 0.75, 1.15, np.inf], [3500, 4000, 4600, 5500]


def prepared(name):
    """A sky's folder, with its catalog's cutouts, its injections, and what needed the shot files."""
    number = list(SKIES).index(name)
    folder = WORK / f"injection/{number}"
    if (folder / "pixels.json").exists():
        return folder
    settings = CROWDED | SKIES[name]
    hetdex_cnn.simulate(folder, seed=720 + number, overwrite=True, **settings)
    detections = folder / DETECTIONS
    hetdex_cnn.write_cutouts(detections, folder / "cutouts.h5", overwrite=True)
    hetdex_cnn.inject(
        detections,
        folder / "injected.h5",
        n=500 * settings["shots"],
        overwrite=True,
    )
    catalog, planted = Table.read(folder / "source_catalog.fits")[::4], Table.read(folder / "planted.fits")
    forced = hetdex_cnn.score(catalog["ra", "dec", "wave", "shotid"], root=folder)
    light = sum(
        twin_light(path, planted[planted["shotid"] == int(path.stem.replace("v", ""))][:200]).sum(axis=-1)
        for path in sorted(folder.glob("hdr5/reduction/data/*.h5"))
    )
    ratios = {
        "forced": float(np.nanmedian(forced["sn"] / catalog["sn"])),
        "light": (light[1] / light[0]).tolist(),
    }
    (folder / "pixels.json").write_text(json.dumps(ratios))
    shutil.rmtree(folder / "hdr5/reduction")
    return folder


def completeness_bins(folder, scores, model):
    """In each bin of flux and wavelength: the sky's detected LAEs, those kept, and those expected to be."""
    threshold = 0.5
    kept = hetdex_cnn.completeness(
        folder / "injected.h5", folder / "cut", model, threshold=threshold, overwrite=True
    )
    planted = Table.read(folder / "planted.fits")
    lines = planted[(planted["family"] == "lae") & (planted["detectid"] > 0)]
    catalog = Table.read(folder / "source_catalog.fits")["detectid", "flux_noise_1sigma"]
    lines = join(join(lines, catalog), scores["detectid", "cnn_score"])
    shots = Table.read(folder / "hdr5/survey/survey_hdr5.h5", path="Survey")
    lines = join(lines, shots["shotid", "fwhm_virus"])
    flux, wave, width, seeing = (
        np.array(lines[name]) for name in ("flux", "wave", "linewidth", "fwhm_virus")
    )
    f50 = flux_limit(np.array(lines["flux_noise_1sigma"]), wave, width)
    weights = (None, np.array(lines["cnn_score"]) >= threshold, kept(flux, f50, wave, width, seeing))
    return np.array(
        [np.histogram2d(flux / f50, wave, [FLUX_EDGES, WAVE_EDGES], weights=w)[0].ravel() for w in weights]
    )


def miss_in_points(bins):
    """The root mean square over the bins of expected less true, and that of the truth's own chance."""
    count, kept, expected = bins[:, bins[0] >= 20]
    share = expected / count
    return [
        float(100 * np.sqrt(np.mean(x)))
        for x in (((kept - expected) / count) ** 2, share * (1 - share) / count)
    ]


def main():
    warnings.simplefilter("ignore", MergeConflictWarning)
    logging.getLogger("hetdex_cnn").setLevel(logging.ERROR)
    pixels, bins = [], []
    for name in SKIES:
        folder = prepared(name)
        scores = hetdex_cnn.score(folder / "cutouts.h5")
        ratios = json.loads((folder / "pixels.json").read_text())
        bins.append(completeness_bins(folder, scores, "synthetic"))
        misses = miss_in_points(bins[-1])
        pixels.append(
            [
                name,
                *(f"{ratio:.3f}" for ratio in (ratios["forced"], *ratios["light"])),
                *(f"{x:.1f}" for x in misses),
            ]
        )
    pixels.insert(
        3, ["those three together", None, None, None, *(f"{x:.1f}" for x in miss_in_points(sum(bins[:3])))]
    )
    table(
        "injection_truth",
        [
            "Sky",
            "Forced S/N",
            "Light in spectra",
            "Light in cutouts",
            "Completeness: miss, points",
            "of which chance",
        ],
        pixels,
    )
