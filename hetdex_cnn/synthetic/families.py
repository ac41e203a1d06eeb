"""The kinds of false candidate: how common each is, where it turns up, and how to plant one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.fit import SEARCH_WIDTH, SIGNAL_SHARE
from hetdex_cnn.synthetic import artifacts, virus
from hetdex_cnn.synthetic.scene import STRENGTH, Scene, Sites, sum_rows
from hetdex_cnn.synthetic.sources import POPULATIONS

#: The centres of the 2 Å cells in which candidates' wavelengths are drawn.
WAVE = np.arange(3505.0, 5496.0, 2.0)


class Artifact(NamedTuple):
    draw: Callable[[Scene, Array], None]
    #: Its weight among the artifacts.
    share: float
    #: Of wavelength: how common it is there.
    wavelengths: Callable[[Array], Array] = np.ones_like
    #: Whether it adds a feature. The others only make peaks of the noise more common.
    adds_light: bool = True


ARTIFACTS = {
    "cosmic_masked": Artifact(artifacts.cosmic_masked, 2),
    "cosmic": Artifact(artifacts.cosmic, 6),
    "hot_pixel": Artifact(artifacts.hot_pixel, 3),
    "hot_column": Artifact(artifacts.hot_column, 3),
    "charge_trap": Artifact(artifacts.charge_trap, 3),
    "flat_defect": Artifact(artifacts.flat_defect, 3, adds_light=False),
    "sky_residual": Artifact(
        artifacts.sky_residual, 6, lambda wave: virus.bumps(wave, [*virus.SKY_PEAKS], 2)
    ),
    "interference": Artifact(artifacts.interference, 2, adds_light=False),
    "bad_amplifier": Artifact(artifacts.bad_amplifier, 2, adds_light=False),
    "continuum": Artifact(artifacts.continuum, 3),
    "meteor": Artifact(artifacts.meteor, 2, lambda wave: virus.bumps(wave, virus.METEOR_LINES, 1.5)),
    "edge": Artifact(artifacts.edge, 2, lambda wave: 1.0 * ((wave < 3528) | (wave > 5480)), adds_light=False),
}
#: Every family. A family's number is its place here.
NAMES = [*POPULATIONS, "noise", *ARTIFACTS]
NOISE = NAMES.index("noise")
IS_REAL = np.isin(NAMES, list(POPULATIONS))
#: The artifacts that `plant_artifacts` can add to pixels.
PLANTABLE = [name for name, artifact in ARTIFACTS.items() if artifact.adds_light]


def artifact_mix(tilt: float, rng: np.random.Generator) -> dict[str, float]:
    """Each family's share of the artifacts, scattered about the default by ``tilt`` in natural logs."""
    shares = [artifact.share for artifact in ARTIFACTS.values()] * rng.lognormal(0, tilt, len(ARTIFACTS))
    return dict(zip(ARTIFACTS, shares / shares.sum(), strict=True))


def draw_wavelengths(weights: Array, n: int, rng: np.random.Generator) -> Array:
    """``n`` wavelengths, as common as the ``weights`` over `WAVE`."""
    return rng.choice(WAVE, n, p=weights / weights.sum()) + rng.uniform(-1, 1, n)


def choose(weights: Array, rng: np.random.Generator, draws: int = 1) -> Array:
    """(n, draws): indices into each row of ``weights`` (n, m), in proportion to it."""
    total = np.cumsum(weights, axis=1)
    return (total[:, None] < rng.random((len(total), draws, 1)) * total[:, None, -1:]).sum(axis=-1)


def plant_artifacts(
    sites: Sites, family: Array, seeing: float, noise: Array, rng: np.random.Generator, weakest: float = 0.0
) -> tuple[Array, Array]:
    """An artifact for each site, to be added to pixels that already hold their noise.

    Parameters
    ----------
    sites
    family : (n,) str
        Names from `PLANTABLE`.
    seeing
        The shot's FWHM, arcsec.
    noise : (n,)
        The noise of one fibre's extracted column at each site, electrons.
    rng
    weakest
        The least S/N, without noise, to draw. Most artifacts are too faint to be detected, and about
        2.5 leaves out the hopeless ones. A sharp family, which is never so strong, gives its strongest.

    Returns
    -------
    electrons : (n, k, 9, 108)
        Stamps, which lie at `Sites.pixels`. A stamp's last two rows may also be in the next fibre's.
    rejected : (n, k, 108)
        The columns to set to zero.
    """
    scene, everyone = Scene(sites, seeing, rng), np.arange(len(sites))
    for name in np.unique(family):
        ARTIFACTS[name].draw(scene, np.flatnonzero(family == name))
    # The S/N of the pattern in the search, whose noise is that of six bins.
    shares = scene.source(everyone).sum(axis=(2, 3))
    line = scene.line(everyone, SEARCH_WIDTH)[:, :, 0]
    spectra = sum_rows(scene.extraction(), scene.pattern) * ~scene.rejected
    flux = (spectra * line).sum(axis=-1) / (line**2).sum(axis=-1)
    sn = SIGNAL_SHARE * (shares * flux).sum(axis=1) / (np.linalg.norm(shares, axis=1) * noise * np.sqrt(6))
    strongest = (STRENGTH * (scene.prior > 0)).max(axis=1, keepdims=True)
    strength = STRENGTH[choose(scene.prior * (np.minimum(weakest, 0.7 * strongest) <= STRENGTH), rng)[:, 0]]
    amplitude = np.divide(strength, sn, out=np.zeros(len(sn)), where=is_visible(scene, sn))
    return scene.light + scene.pattern * amplitude.astype(np.float32)[:, None, None, None], scene.rejected


def is_visible(scene: Scene, sn: Array) -> Array:
    """Which patterns, whose S/N is ``sn``, could be what was detected: a mask may all but hide one."""
    return sn > 1e-4 * np.abs(scene.pattern).max(axis=(1, 2, 3))
