"""Candidates: what passes the survey's fit and cuts, real and false alike.

A noise peak of S/N 4.8 turns up once in ten million tries, so the noise is drawn conditionally. Its
component along the fit's template is drawn from the tail, jointly with the amplitude of whatever is
really there; the rest of it is ordinary. The fit then decides, and a site that fails is drawn again.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr, ndtri

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import TOP_FIBERS, WIDTH, Cutouts
from hetdex_cnn.status import Status, flag
from hetdex_cnn.survey.constants import SN_LIMIT
from hetdex_cnn.synthetic import instrument as virus
from hetdex_cnn.synthetic.artifacts import background_faults
from hetdex_cnn.synthetic.families import FAMILIES, NAMES
from hetdex_cnn.synthetic.fit import fit_lines
from hetdex_cnn.synthetic.scene import CENTRE, OWN_ROWS, ROW, SIGNIFICANCE, Scene
from hetdex_cnn.synthetic.shot import Shot, Sites
from hetdex_cnn.synthetic.sources import DETECTION_LIMIT, lae_counts
from hetdex_cnn.util.arrays import blocks

#: The tail begins below the limit, because the fit's free position, centre and width add to a peak.
_TAIL = DETECTION_LIMIT - 0.8
_TRIES, _SITES_AT_ONCE = 16, 48

Found = dict[str, Array]


def _extraction(scene: Scene) -> Array:
    """Each row's weight in its fibre's spectrum."""
    profile = scene.own * (ROW < OWN_ROWS)
    return profile / (profile**2).sum(axis=-1, keepdims=True)


def _rows_sum(weights: Array, frames: Array) -> Array:
    return (weights[:, :, None] @ frames)[:, :, 0]


def _amplitude(scene: Scene, response: Array, scatter: Array) -> tuple[Array, Array]:
    """Draw the pattern's significance, and the noise's in its own deviations, with their sum in the tail."""
    prior = scene.prior * (response[:, None] > 0)
    laes = scene.is_lae & (response > 0)
    prior[laes] = lae_counts(scene.sites.wave[laes, None], SIGNIFICANCE / response[laes, None])
    odds = np.cumsum(prior * ndtr((SIGNIFICANCE - _TAIL) / scatter[:, None]), axis=1)
    chosen = (odds < scene.rng.random((len(odds), 1)) * odds[:, -1:]).sum(axis=1)
    significance = np.where(odds[:, -1] > 0, SIGNIFICANCE[chosen], 0)
    return significance, -ndtri((1 - scene.rng.random(len(odds))) * ndtr((significance - _TAIL) / scatter))


def _observe(scene: Scene, rows: Array, spectrum_variance: Array) -> tuple[Array, Array]:
    """Noisy frames with a peak at each site, and the amplitude of each pattern."""
    everyone = np.arange(len(scene.sites))
    fractions = virus.fiber_fraction(np.linalg.norm(scene.sites.offset, axis=-1), scene.shot.seeing)
    template = fractions[..., None].astype(np.float32) * scene.line(everyone, scene.width)[:, :, 0]
    template *= ~scene.rejected / spectrum_variance
    template /= np.sqrt((template**2 * spectrum_variance).sum(axis=(1, 2), keepdims=True)) + 1e-30

    def along(frames: Array, power: int = 1) -> Array:
        return (_rows_sum(rows**power, frames) * template**power).sum(axis=(1, 2))

    def each(values: Array) -> Array:
        return values.astype(np.float32)[:, None, None, None]

    variance = scene.variance * scene.boost**2 + np.maximum(scene.light, 0)
    response = along(scene.pattern)
    # A pattern that the mask has all but hidden cannot be what was detected.
    response *= response > 1e-4 * np.abs(scene.pattern).max(axis=(1, 2, 3))
    significance, deviations = _amplitude(scene, response, np.sqrt(along(variance, 2)) + 1e-9)
    amplitude = significance / np.maximum(response, 1e-30)
    signal = scene.pattern * each(amplitude)
    variance += np.maximum(signal, 0)
    noise = scene.rng.standard_normal(variance.shape, np.float32) * np.sqrt(variance)
    scatter = np.sqrt(along(variance, 2)) + 1e-9
    push = each((deviations * scatter - along(noise)) / scatter**2) * rows[..., None]
    return scene.light + signal + noise + push * template[:, :, None] * variance, amplitude


def _try(shot: Shot, sites: Sites, family: Array, rng: np.random.Generator) -> tuple[Found, Array]:
    scene = Scene(shot, sites, rng)
    background_faults(scene)
    for number in np.unique(family):
        FAMILIES[NAMES[number]].draw(scene, np.flatnonzero(family == number))
    rows = _extraction(scene)
    variance = _rows_sum(rows**2, scene.variance)
    frames, amplitude = _observe(scene, rows, variance)

    # The reduction rejects a column that does not look like the fibre's profile, and its neighbours.
    spectra = _rows_sum(rows, frames)
    own = slice(OWN_ROWS)
    misfit = (frames[:, :, own] - scene.own[:, :, own, None] * spectra[:, :, None]) ** 2 / scene.variance[
        :, :, own
    ]
    profile_chi2 = misfit.sum(axis=2) / (OWN_ROWS - 1)
    bad = profile_chi2 > 10
    rejected = scene.rejected | bad | np.roll(bad, 1, axis=-1) | np.roll(bad, -1, axis=-1)
    frames *= ~rejected[:, :, None]
    frames[:, :, OWN_ROWS][scene.shared_row] = 0

    found = fit_lines(scene, spectra, ~rejected / variance)
    core = (profile_chi2 * ~rejected)[np.arange(len(sites)), found["fractions"].argmax(axis=1)]
    found |= {
        "frames": frames,
        "true_flux": amplitude,
        "chi2fib": core[:, CENTRE - 1 : CENTRE + 2].max(axis=1),
    }
    width = found["linewidth"]
    return found, (found["sn"] >= SN_LIMIT) & (found["chi2"] < 2.5) & (found["chi2fib"] < 4.5) & (
        width >= 1.6
    ) & (width <= 14)


def realise(shot: Shot, sites: Sites, family: Array, rng: np.random.Generator) -> Iterator[Found]:
    """Candidates at the sites, in batches. ``site`` says at which; a few sites never yield one."""
    waiting = np.arange(len(sites))
    for _ in range(_TRIES):
        failed = [waiting[:0]]
        for part in blocks(len(waiting), _SITES_AT_ONCE):
            at = waiting[part]
            found, passed = _try(shot, sites[at], family[at], rng)
            failed.append(at[~passed])
            yield {name: values[passed] for name, values in {**found, "site": at}.items()}
        waiting = np.concatenate(failed)


def joined(batches: list[Found]) -> Found:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def cut_out(shot: Shot, sites: Sites, found: Found) -> Cutouts:
    """What get_spec2D would cut at the fitted positions and wavelengths. ``sites`` matches ``found``."""
    column = np.rint(shot.column(sites.fiber, found["wave"][:, None]))
    first = (column - np.rint(sites.column)).astype(int) + CENTRE - WIDTH // 2
    windows = np.lib.stride_tricks.sliding_window_view(found["frames"], WIDTH, axis=-1)
    each, fiber = np.indices(first.shape, sparse=True)
    pixels = windows[each, fiber, :, first]
    shares = (found["fractions"] / found["fractions"].sum(axis=1, keepdims=True)).astype(np.float32)
    top = np.argsort(-shares, axis=1)[:, :TOP_FIBERS]
    columns = column[each, top[:, :1]] + np.arange(WIDTH) - WIDTH // 2
    on = (columns >= 0) & (columns < virus.DETECTOR)
    status = np.zeros(len(sites), np.int32)
    flag(status, ~on.all(axis=1), Status.EDGE)
    return Cutouts(
        np.zeros(len(sites), np.int64),
        np.einsum("nk,nkhw->nhw", shares, pixels),
        status,
        found["sn"],
        (shot.wavelength(sites.fiber[each, top[:, :1]], columns) * on).astype(np.float32),
        pixels[each, top] * (shares[each, top] > 0)[..., None, None],
        shares[each, top],
        simulated=True,
    )
