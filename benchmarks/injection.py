"""Injection against the truth, on sparse simulated skies.

Each sky takes over a minute and 4 GB to make. Its shot files are deleted once the lines are planted.
"""

import json
import logging
import shutil
import warnings

import numpy as np
from astropy.table import Table, join, vstack
from astropy.utils.metadata import MergeConflictWarning
from scipy.optimize import curve_fit
from scipy.stats import norm

import hetdex_cnn
from benchmarks.harness import WORK, table
from hetdex_cnn.forced.sites import ShotSky
from hetdex_cnn.instrument.limits import flux_limit
from hetdex_cnn.instrument.psf import APERTURE, TruePSF
from hetdex_cnn.instrument.stamp import line_electrons
from hetdex_cnn.survey.fibers import ShotFibers
from tests.twins import twin_light

DETECTIONS = "hdr5/detect/detect_hdr5.h5"
#: More lines and more noise than the real sky has, so that 16 IFUs give about 1,700 candidates.
CROWDED = {"sparse": True, "shots": 16, "ifus": 1, "density": 25, "noise_excess": 1.22}
SMALLER = {"shots": 9, "noise_excess": 1.25, "density": 45}
POINT_SKIES = {
    "as assumed": {},
    "poor nights": SMALLER | {"seeing": 2.4, "sky": 1.8, "density": 100},
    "another mix of artifacts": SMALLER | {"artifact_tilt": 2.0},
}
LARGER = {"noise_excess": 1.25, "density": 100, "psf_beta": 2.5, "source_size": 1.3, "red_wing": 0.3}
SKIES = POINT_SKIES | {"larger": LARGER}
THRESHOLD = 0.5
FLUX_EDGES, WAVE_EDGES = [0, 0.75, 1.15, np.inf], [3500, 4000, 4600, 5500]


def gaussian_fit(red_wing):
    """The flux and sigma of the Gaussian that best fits a noise-free skewed line of unit flux and sigma."""
    sigma = 4.0  # Å; any would do
    from_centre = np.arange(-50.0, 51.0, 2.0)
    profile = line_electrons(1.0, from_centre, sigma, 1.0, red_wing)
    (flux, _, width), _ = curve_fit(
        lambda x, flux, centre, width: flux * norm.pdf(x, centre, width),
        from_centre,
        profile / (2.0 * profile.sum()),
        p0=[1, 0, sigma],
    )
    return flux, width / sigma


def as_point_sources(path, lines):
    """Each `LARGER` line's flux and sigma, as a point source with a Gaussian line would measure them.

    That is the least-squares fit of a star's shares of the fibres to the line's own. No pixel is read.
    """
    ra, dec, wave = (np.array(lines[name], float) for name in ("ra", "dec", "wave"))
    with ShotFibers(path) as file:
        offset = ShotSky(file).sites(ra, dec, wave, APERTURE).offset
        seeing, pa = file.observing.seeing, file.observing.pa
    star = TruePSF(seeing, pa).shares(offset, wave[:, None])
    own = TruePSF(seeing * LARGER["source_size"], pa, LARGER["psf_beta"]).shares(offset, wave[:, None])
    on_the_sky = (star * own).sum(axis=1) / (star**2).sum(axis=1)
    in_the_spectrum, widening = gaussian_fit(LARGER["red_wing"])
    lines = lines.copy()
    lines["flux"] *= on_the_sky * in_the_spectrum
    lines["linewidth"] *= widening
    return lines


def detected_laes(folder):
    planted = Table.read(folder / "planted.fits")
    return planted[(planted["family"] == "lae") & (planted["detectid"] > 0)]


def prepared(name):
    """A sky's folder, with its catalog's cutouts, its injections, and what needed the shot files."""
    number = list(SKIES).index(name)
    folder = WORK / "injection" / name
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
    shots = {
        int(path.stem.replace("v", "")): path for path in sorted(folder.glob("hdr5/reduction/data/*.h5"))
    }
    light = sum(
        twin_light(path, planted[planted["shotid"] == shotid][:200]).sum(axis=-1)
        for shotid, path in shots.items()
    )
    if name == "larger":
        lines = detected_laes(folder)
        fitted = [as_point_sources(path, lines[lines["shotid"] == shotid]) for shotid, path in shots.items()]
        vstack(fitted).write(folder / "as_point_sources.fits", overwrite=True)
    ratios = {
        "forced": float(np.nanmedian(forced["sn"] / catalog["sn"])),
        "light": (light[1] / light[0]).tolist(),
    }
    (folder / "pixels.json").write_text(json.dumps(ratios))
    shutil.rmtree(folder / "hdr5/reduction")
    return folder


def scores_and_function(folder):
    """The scores of the sky's own detections, and the selection function of `THRESHOLD` from its trials."""
    kept = hetdex_cnn.completeness(
        folder / "injected.h5", folder / "cut", "synthetic", threshold=THRESHOLD, overwrite=True
    )
    return hetdex_cnn.score(folder / "cutouts.h5"), kept


def completeness_bins(folder, lines, scores, kept):
    """In each bin of flux and wavelength: the detected ``lines``, those kept, and those expected to be."""
    catalog = Table.read(folder / "source_catalog.fits")["detectid", "flux_noise_1sigma"]
    lines = join(join(lines, catalog), scores["detectid", "cnn_score"])
    shots = Table.read(folder / "hdr5/survey/survey_hdr5.h5", path="Survey")
    lines = join(lines, shots["shotid", "fwhm_virus"])
    flux, wave, width, seeing = (
        np.array(lines[name]) for name in ("flux", "wave", "linewidth", "fwhm_virus")
    )
    f50 = flux_limit(np.array(lines["flux_noise_1sigma"]), wave, width)
    weights = (None, np.array(lines["cnn_score"]) >= THRESHOLD, kept(flux, f50, wave, width, seeing))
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


def point_sources():
    pixels, bins = [], []
    for name in POINT_SKIES:
        folder = prepared(name)
        ratios = json.loads((folder / "pixels.json").read_text())
        bins.append(completeness_bins(folder, detected_laes(folder), *scores_and_function(folder)))
        misses = miss_in_points(bins[-1])
        pixels.append(
            [
                name,
                *(f"{ratio:.3f}" for ratio in (ratios["forced"], *ratios["light"])),
                *(f"{x:.1f}" for x in misses),
            ]
        )
    pixels.append(
        ["those three together", None, None, None, *(f"{x:.1f}" for x in miss_in_points(sum(bins)))]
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


def larger_sources():
    folder = prepared("larger")
    scores, kept = scores_and_function(folder)
    whole = detected_laes(folder)
    scales = {
        "the whole source's": whole,
        "as a point source's profile measures them": Table.read(folder / "as_point_sources.fits"),
    }
    rows = []
    for name, lines in scales.items():
        bins = completeness_bins(folder, lines, scores, kept)
        count, passed, expected = bins.sum(axis=1)
        rows.append(
            [
                name,
                int(count),
                f"{np.median(lines['flux']) / np.median(whole['flux']):.2f}",
                *(f"{100 * part / count:.1f}" for part in (passed, expected)),
                *(f"{x:.1f}" for x in miss_in_points(bins)),
            ]
        )
    header = ["Flux and width given to R", "Lines", "Median flux, relative", "Kept, %", "Mean R, %"]
    table("injection_larger", [*header, "Miss, points", "of which chance"], rows)


def main():
    warnings.simplefilter("ignore", MergeConflictWarning)
    logging.getLogger("hetdex_cnn").setLevel(logging.ERROR)
    point_sources()
    larger_sources()
