"""The simulator's two yardsticks: its own blind search, and hetdex_api's extraction."""

import os
import subprocess
from pathlib import Path

import numpy as np
import tables
from astropy.table import Table
from scipy.spatial import cKDTree

import hetdex_cnn
from hetdex_cnn.core.threads import one_blas_thread
from hetdex_cnn.instrument.psf import TruePSF
from hetdex_cnn.survey import sky
from hetdex_cnn.synthetic.frames import cut_out
from hetdex_cnn.synthetic.plan import SurveyPlan, draw_orders
from hetdex_cnn.synthetic.sampler import sample
from hetdex_cnn.synthetic.sources import NAMES
from hetdex_cnn.synthetic.virus import throughput


def _measures(rows, cutouts):
    return {
        "sn": rows["sn"],
        "apcor": rows["apcor"],
        "linewidth": rows["linewidth"],
        "continuum": rows["continuum"] / rows["continuum_err"],
        "synthetic": hetdex_cnn.score_cutouts(cutouts, "synthetic"),
        "synthetic-fibers": hetdex_cnn.score_cutouts(cutouts, "synthetic-fibers"),
    }


def searched_and_sampled(seed, conditions, ifus, family, repeats=1):
    """The measures of a family's candidates in a blind search of so many IFUs, and in the quick sampler.

    The sampler draws in the same IFUs, ``repeats`` times as many as were found in each.
    """
    plan, rng = SurveyPlan(seed, conditions, ifus, sparse=True, cutouts=1), np.random.default_rng(seed)
    of_search, of_sampler = [], []
    with one_blas_thread():
        for number in range(ifus):
            searched = plan.observe(number)
            ifu, is_family = searched.ifu, searched.rows["family"] == NAMES.index(family)
            if is_family.any():
                of_search.append(_measures(searched.rows[is_family], searched.cutouts[is_family]))
                orders = draw_orders(ifu, searched.rows["family"][is_family].repeat(repeats), rng)
                drawn = sample(ifu, orders, rng)
                cutouts = cut_out(ifu, drawn.rows, drawn.stamps, orders["wave"][drawn.order])
                of_sampler.append(_measures(drawn.rows, cutouts))
    return [
        {name: np.concatenate([of_ifu[name] for of_ifu in side]) for name in side[0]}
        for side in (of_search, of_sampler)
    ]


def covered_lines(root):
    """The LAEs that were planted well among the fibres of a sparse survey, those with most photons first."""
    planted = Table.read(root / "planted.fits")
    with tables.open_file(next(root.glob("hdr5/reduction/data/*.h5"))) as h5:
        fibers = h5.root.Data.FiberIndex.read()
    places = (np.column_stack([rows["ra"], rows["dec"]]) for rows in (fibers, planted))
    twelfth = 3600 * cKDTree(next(places)).query(next(places), 12)[0][:, -1]
    lines = planted[(planted["family"] == "lae") & (twelfth < 3) & (planted["wave"] > 3600)]
    return lines[np.argsort(-lines["flux"] * throughput(lines["wave"], 1))]


def upstream_spectra(python, root, ra, dec, work):
    """(n, 2, 1036): hetdex_api's flux and error, per Å, at positions in a sparse survey's first shot."""
    with tables.open_file(root / "hdr5/survey/survey_hdr5.h5") as h5:
        shot = h5.root.Survey[0]
    (work / "hdr2.1").symlink_to(root / "hdr5")
    np.save(work / "positions.npy", np.column_stack([ra, dec]))
    script = Path(__file__).parent / "upstream/extract_spectra.py"
    words = [python, script, str(shot["shotid"]), str(shot["fwhm_virus"]), "positions.npy", "spectra.npy"]
    run = subprocess.run(
        words, cwd=work, env={**os.environ, "HOME": str(work)}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return np.load(work / "spectra.npy")


def ideal_spectra(root, lines):
    """(n, 1036), per Å: the spectra of planted lines, with each fibre weighted by its true share."""
    with tables.open_file(next(root.glob("hdr5/reduction/data/*.h5"))) as h5:
        shot, fibers = h5.root.Shot[0], h5.root.Data.Fibers.read()
    psf, spectra = TruePSF(shot["fwhm_virus"], shot["pa"]), []
    for line in lines:
        offset = sky.offsets(fibers["ra"], fibers["dec"], line["ra"], line["dec"])
        near = sky.distance(offset) < 3.5
        flux = fibers["calfib"][near] / 2
        shares = psf.shares(offset[near], line["wave"])[:, None] * (flux != 0)
        spectra.append((shares * flux).sum(axis=0) / np.maximum((shares**2).sum(axis=0), 1e-9))
    return np.array(spectra)


def line_fluxes(spectra, lines):
    """The flux of a Gaussian of known centre and width, fitted with a constant to spectra (n, 1036) per Å."""
    fluxes = []
    for spectrum, centre, sigma in zip(spectra, lines["wave"], lines["linewidth"], strict=True):
        x = 3470 + 2.0 * np.arange(1036) - centre
        near = (np.abs(x) < 60) & np.isfinite(spectrum)
        sigma = np.sqrt(sigma**2 + 0.65)  # resampling on to the bins adds this
        line = np.exp(-0.5 * (x[near] / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))
        fluxes.append(np.polyfit(line, spectrum[near], 1)[0])
    return np.array(fluxes)
