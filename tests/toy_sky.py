"""Catalogs with no pixels, drawn from densities so simple that every true probability is known."""

import numpy as np
from astropy.table import Table
from scipy import stats
from scipy.special import expit, logit

REAL, NOISE, ARTIFACT = range(3)
SPIKE = (3890, 3920)
FIRST_ID = 5_000_000_001
#: For each class: the S/N above 4.8, the log of the width, and the continuum over its error.
_SN = (stats.expon(0, 1.6), stats.expon(0, 0.45), stats.expon(0, 1.2))
_LOG_WIDTH = (stats.norm(1.25, 0.3), stats.norm(1.1, 0.3), stats.norm(1.0, 0.4))
_CONTINUUM = (stats.norm(0, 1), stats.norm(-1, 1), stats.norm(0, 1))
#: The share of each class that lies in the spike, besides the even spread over all wavelengths.
_IN_SPIKE = np.array([0, 0.08, 0])


def _mean_logit(member, sn, wave):
    """Scores rise with S/N and wavelength in every class, which is what misleads a histogram."""
    return np.array([0.8, -0.8, -2.2])[member] + 3 * np.log(sn / 5.5) + (wave - 4500) / 1200


def _shares(real_share, artifact_share):
    return np.array([real_share, (1 - real_share) * (1 - artifact_share), (1 - real_share) * artifact_share])


def draw(n, real_share=0.5, seed=0, artifact_share=0.25):
    """A catalog that is its own table of scores and of labels. ``truth`` is each row's true probability."""
    rng, shares = np.random.default_rng(seed), _shares(real_share, artifact_share)
    member = rng.choice(3, n, p=shares)

    def each(densities):
        return np.array([density.rvs(n, random_state=rng) for density in densities])[member, np.arange(n)]

    sn, log_width, continuum = 4.8 + each(_SN), each(_LOG_WIDTH), each(_CONTINUUM)
    wave = np.where(rng.random(n) < _IN_SPIKE[member], rng.uniform(*SPIKE, n), rng.uniform(3530, 5470, n))
    score = expit(rng.normal(_mean_logit(member, sn, wave)))
    in_spike = (wave > SPIKE[0]) & (wave < SPIKE[1])
    density = [
        shares[k]
        * _SN[k].pdf(sn - 4.8)
        * _LOG_WIDTH[k].pdf(log_width)
        * _CONTINUUM[k].pdf(continuum)
        * ((1 - _IN_SPIKE[k]) / 1940 + _IN_SPIKE[k] * in_spike / np.ptp(SPIKE))
        * stats.norm.pdf(logit(score), _mean_logit(k, sn, wave))
        for k in range(3)
    ]
    measured = {"sn": sn, "wave": wave, "linewidth": np.exp(log_width), "continuum": continuum / 10}
    columns = {**measured, "continuum_err": np.full(n, 0.1), "p_cnn": score}
    return Table(
        {
            "detectid": FIRST_ID + np.arange(n),
            **{name: values.astype("f4") for name, values in columns.items()},
            "shotid": 20240101001 + np.arange(n) // 100,
            "label": (member == REAL).astype(int),
            "member": member,
            "truth": density[REAL] / np.sum(density, axis=0),
        }
    )


def with_repeats(catalog, seed=0, faint_share=0.0):
    """The catalog with a second night's measurements in place of its labels.

    A real line's true S/N is a scattered part of the fitted one. ``faint_share`` of them are four times
    fainter.
    """
    rng, n = np.random.default_rng(seed), len(catalog)
    depth = rng.lognormal(-0.3, 0.35, n)
    amplitude = rng.gamma(6, 1 / 6, n) * (catalog["sn"] - 1.8) / np.where(rng.random(n) < faint_share, 4, 1)
    repeats = catalog.copy()
    repeats["repeat_depth"] = depth
    repeats["repeat_sn"] = rng.normal(size=n) + catalog["label"] * amplitude * depth
    repeats.remove_columns(["label", "member", "truth"])
    return repeats
