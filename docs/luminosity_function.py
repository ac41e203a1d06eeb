"""Fit a luminosity function through a selection. Run it after the commands in injection.md."""

import numpy as np
from astropy.cosmology import Planck18
from astropy.table import Table
from scipy.optimize import brentq

import hetdex_cnn

rows = Table.read("release/catalog.fits")
unflagged = len(rows) / np.sum(
    Table.read("sky/source_catalog.fits")["source_type"] == "lae"
)  # the paper's cuts
rows = rows[rows["flag_pass"] == 1]
randoms = Table.read("injected.h5", path="Injections")
randoms = randoms[randoms["kind"] == "line"][::3]
_, shot, trials = np.unique(randoms["shotid"], return_inverse=True, return_counts=True)
area = unflagged * 2509 / trials[shot]  # a shot's one IFU covers 2509 arcsec², however many trials it got
wave, seeing = np.array(randoms["true_wave"], float), np.array(randoms["seeing"])
width = np.hypot(2.3, 2.4 * np.random.default_rng(0).lognormal(0, 0.58, len(wave)))  # as the emitters have
z = wave / 1215.67 - 1
volume_per_arcsec2 = Planck18.differential_comoving_volume(z).to_value("Mpc3 / arcsec2") * 2000 / 1215.67
to_flux = 1 / (4 * np.pi * Planck18.luminosity_distance(z).to_value("cm") ** 2)
luminosity = np.logspace(42, 44, 81)
flux = luminosity[:, None] * to_flux


def schechter(knee):
    """Lines per Mpc³ in each step of luminosity, up to a factor."""
    return (luminosity / knee) ** -0.65 * np.exp(-luminosity / knee)


def fitted(corrected):
    counts, volumes = [], []
    for kept in map(hetdex_cnn.load_completeness, ["selection", "selection_bright"]):
        line = (flux, 1e-17 * kept.f50(randoms["noise"], wave, width), wave, width, seeing)
        share = kept.detected(*line) * (kept(*line) if corrected else 1)
        volumes.append(share @ (area * volume_per_arcsec2))
        counts.append(
            rows["cnn_prob"][rows["sn"] >= kept.sn_cut].sum()
        )  # the real ones among those that pass
    knee = brentq(lambda knee: np.linalg.det([counts, volumes @ schechter(knee)]), 5e41, 1e44)
    return schechter(knee) * counts[0] / (volumes[0] @ schechter(knee))


planted = Table.read("sky/planted.fits")  # only to check the answer
planted = planted["luminosity"][planted["family"] == "lae"]
volume = 12 * 56**2 * volume_per_arcsec2.mean()  # they lie in a square of 56″ about each IFU
results = {"planted": np.histogram(planted, np.logspace(42 - 0.0125, 44.0125, 82))[0] / volume}
results |= {"corrected": fitted(True), "uncorrected": fitted(False)}
densities = {
    name: [float(n[luminosity > 10**low].sum()) for low in (42.59, 42.79)] for name, n in results.items()
}
for name, (fainter, brighter) in densities.items():
    print(f"{name:12} {fainter:.3f} and {brighter:.3f} per Mpc³ above 10^42.6 and 10^42.8 erg/s")
