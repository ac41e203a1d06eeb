"""A table like that of `remeasure`, drawn from the true fluxes of the simulator's stored cutouts."""

import numpy as np
from astropy.table import Table

from hetdex_cnn.core.arrays import match


def toy_repeats(root, mean_depth=0.9, seed=0):
    """For every row of the simulation. No fault repeats, and each pair of rows is a visit group."""
    truth, catalog = (Table.read(root / name) for name in ("truth.fits", "source_catalog.fits"))
    catalog = catalog[match(truth["detectid"], catalog["detectid"])]
    rng, n = np.random.default_rng(seed), len(truth)
    depth = mean_depth * rng.uniform(2 / 3, 4 / 3, n)
    first_error = catalog["flux"] / catalog["sn"]
    signal = np.asarray(truth["label"] * truth["true_flux"] / first_error) * depth
    table = catalog["detectid", "shotid", "sn", "linewidth", "chi2"]
    table["repeat_sn"], table["repeat_depth"] = rng.standard_normal(n) + signal, depth
    table["visit_group"] = np.arange(n) // 2
    return table
