"""Brute force: a sky with as few lines as the real one, whole frames of it, and the blind search."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.instrument.fit import SEARCH_WIDTH, SIGNAL_SHARE
from hetdex_cnn.instrument.search import search
from hetdex_cnn.instrument.stamp import line_electrons, sum_rows
from hetdex_cnn.survey.sky import distance
from hetdex_cnn.synthetic import artifacts, virus
from hetdex_cnn.synthetic.artifacts import ARTIFACTS, STRENGTH, Scene, is_visible
from hetdex_cnn.synthetic.frames import Extractor, Frames
from hetdex_cnn.synthetic.ifu import IFU_SPACING, OWN_ROWS, Ifu, PointSources, true_psf
from hetdex_cnn.synthetic.sources import (
    BRIGHTEST,
    FAINTEST,
    NAMES,
    NOISE,
    POPULATIONS,
    WAVE,
    Population,
    choose,
    draw_wavelengths,
)
from hetdex_cnn.synthetic.visits import SharedByNights

#: Sources are planted evenly in a square of this side, in arcsec, which reaches 3″ past the fibres.
FIELD_SIDE = 56.0
#: Something that was planted. ``flux`` and ``linewidth`` are zero unless it is a real line, and
#: ``candidate`` is the row that the search made of it, or -1.
PLANTED = np.dtype(
    [
        ("family", "i4"),
        ("position", "f8", 2),
        ("wave", "f8"),
        ("flux", "f8"),
        ("linewidth", "f8"),
        ("candidate", "i8"),
    ]
)
#: Artifacts of S/N over `_WEAKEST_ARTIFACT` in an IFU, for each unit of `Conditions.artifact_fraction`.
_ARTIFACTS_PER_IFU, _WEAKEST_ARTIFACT = 25.0, 2.5
#: A candidate is what was planted within this many arcsec and Å, or within 1.5 sigmas of a broad line.
_MATCH = (2.0, 4.0)
#: These light many fibres of their stamp, and may be found anywhere within so many arcsec.
_WIDE_ARTIFACTS, _STAMP_RADIUS = ("hot_column", "sky_residual", "meteor"), 5.0
#: A source lights the fibres within this many arcsec.
_LIT = 8.0
_LOG_FLUX_EDGES = np.linspace(np.log(FAINTEST), np.log(BRIGHTEST), 201)


@dataclass(frozen=True)
class SearchedIfu:
    """One IFU in memory: its pixels and spectra, what was planted, and what the search found."""

    extractor: Extractor
    planted: Array  #: rows of `PLANTED`
    candidates: Array  #: rows of `CANDIDATE`


class _Sky:
    """Where an IFU's sources are drawn: in its own square, or in the larger one that its nights share."""

    def __init__(self, ifu: Ifu, rng: np.random.Generator, shared: SharedByNights | None) -> None:
        self._shot, self._shared = ifu.shot, shared
        self._middle = ifu.centre + virus.DITHERS.mean(axis=0)
        self.rng = shared.sources if shared else rng
        self.area = (IFU_SPACING if shared else FIELD_SIDE) ** 2
        #: A continuum is drawn in the first night's electrons. This turns them into tonight's.
        self.transparency = ifu.shot.throughput / shared.first_on_sky.shot.throughput if shared else 1.0

    def positions(self, n: int) -> Array:
        if self._shared:
            return self._shared.source_positions(self._shot, n)
        x, y = (self._middle + FIELD_SIDE * self.rng.uniform(-0.5, 0.5, (n, 2))).T
        return self._shot.on_sky(x, y)

    def in_view(self, position: Array) -> Array:
        """Which positions lie in the IFU's own square."""
        return np.abs(self._shot.in_plane(position) - self._middle).max(axis=-1) <= FIELD_SIDE / 2


def observe(
    ifu: Ifu, mix: dict[str, float], rng: np.random.Generator, shared: SharedByNights | None = None
) -> SearchedIfu:
    """Plant a sky with the ``mix`` of artifacts, expose and reduce its frames, and search them.

    In a field that is visited again, the sources and the lasting faults are the ``shared`` ones.
    """
    frames, sky = Frames(ifu), _Sky(ifu, rng, shared)
    planted = np.concatenate(
        [
            *(_plant_lines(frames, name, population, sky) for name, population in POPULATIONS.items()),
            _plant_lasting_and_new(frames, mix, rng, shared)
            if shared
            else _plant_artifacts(frames, ifu, mix, rng),
            _plant_background(frames, sky, rng),
        ]
    )
    frames.expose(rng)
    extractor = Extractor(frames.reduce())
    peaks = search(ifu.shot.pipeline_psf, ifu.position, extractor.flux, extractor.error)
    rows, passed = extractor.measure(peaks.position, peaks.wave)
    # The catalog stops short of the spectrum's ends.
    candidates = rows[passed & (rows["wave"] > WAVE[0] - 1) & (rows["wave"] < WAVE[-1] + 1)]
    _identify(candidates, planted)
    # The search gives them by falling S/N, which an id should not tell.
    order = rng.permutation(len(candidates))
    detected = planted["candidate"] >= 0
    planted["candidate"][detected] = np.argsort(order)[planted["candidate"][detected]]
    return SearchedIfu(extractor, planted, candidates[order])


def _identify(candidates: Array, planted: Array) -> None:
    """Give each candidate the family of what was planted within `_MATCH`, else noise.

    The candidates must be in order of falling S/N: a source that is found twice keeps the first.
    """
    radius, reach = _MATCH
    is_wide = np.isin(planted["family"], [NAMES.index(name) for name in _WIDE_ARTIFACTS])
    radii = np.where(is_wide, _STAMP_RADIUS, radius)
    candidates["family"] = NOISE
    planted["candidate"] = -1
    for number in reversed(range(len(candidates))):
        candidate = candidates[number]
        across = distance(planted["position"] - candidate["position"]) / radii
        along = np.abs(planted["wave"] - candidate["wave"]) / np.maximum(reach, 1.5 * planted["linewidth"])
        near = np.flatnonzero((across < 1) & (along < 1))
        if len(near):
            source = near[np.hypot(across[near], along[near]).argmin()]
            candidate["family"] = planted["family"][source]
            candidate["true_flux"] = planted["flux"][source]
            planted["candidate"][source] = number


def _plant_lines(frames: Frames, name: str, population: Population, sky: _Sky) -> Array:
    shot, rng = frames.ifu.shot, sky.rng
    step = _LOG_FLUX_EDGES[1] - _LOG_FLUX_EDGES[0]
    per_arcsec2 = population.counts(WAVE[:, None], np.exp(_LOG_FLUX_EDGES[:-1] + step / 2)) * 2 * step
    n = rng.poisson(per_arcsec2.sum() * sky.area * shot.conditions.density)
    cell = rng.choice(per_arcsec2.size, n, p=per_arcsec2.ravel() / per_arcsec2.sum())
    wave_cell, flux_cell = np.unravel_index(cell, per_arcsec2.shape)

    lines = np.zeros(n, PLANTED)
    lines["family"] = NAMES.index(name)
    lines["position"] = sky.positions(n)
    lines["wave"] = WAVE[wave_cell] + rng.uniform(-1, 1, n)
    lines["flux"] = np.exp(_LOG_FLUX_EDGES[flux_cell] + step * rng.random(n))
    lines["linewidth"] = population.draw_widths(n, rng)
    in_view = lines[sky.in_view(lines["position"])]
    for line in in_view:
        _add_line(frames, line, population.fwhm(shot))
    # A crowded sky would be covered in continuum, so only as many galaxies have one as in the real sky.
    with_continuum = lines[rng.random(n) * shot.conditions.density < 1]
    for line, electrons in zip(
        with_continuum, population.draw_continuum(len(with_continuum), rng), strict=True
    ):
        if electrons:
            _add_continuum(frames, line["position"], electrons * sky.transparency, population.fwhm(shot))
    return in_view


def _shares(ifu: Ifu, position: Array, fwhm: float, wave: Array) -> tuple[Array, Array]:
    """The exposed fibres (k, 1) that a source lights, and the share of its light in each at ``wave``."""
    offset = ifu.position - position
    exposed = np.flatnonzero(distance(offset) < _LIT)[:, None]
    return exposed, true_psf(fwhm, ifu.shot.pa, ifu.shot.conditions.psf_beta).shares(offset[exposed], wave)


def _add_line(frames: Frames, line: np.void, fwhm: float) -> None:
    ifu = frames.ifu
    exposed, shares = _shares(ifu, line["position"], fwhm, np.array([line["wave"]]))
    columns = virus.COLUMNS[
        np.abs(virus.wavelength(virus.COLUMNS) - line["wave"]) < 15 + 9 * line["linewidth"]
    ]
    wave = ifu.wavelength(exposed, columns)
    frames.light[exposed, columns] += line_electrons(
        line["flux"] * shares,
        wave - line["wave"],
        line["linewidth"],
        ifu.gain(exposed, wave),
        ifu.shot.conditions.red_wing,
    )


def _add_continuum(frames: Frames, position: Array, electrons: float, fwhm: float) -> None:
    exposed, shares = _shares(frames.ifu, position, fwhm, virus.wavelength(virus.COLUMNS))
    frames.light[exposed[:, 0]] += electrons * shares


def _add_stamps(frames: Frames, sites: PointSources, electrons: Array) -> None:
    index, on_detector = (values[:, :, : OWN_ROWS + 1] for values in sites.in_frames())
    np.add.at(frames.pixels.reshape(-1), index[on_detector], electrons[:, :, : OWN_ROWS + 1][on_detector])


def _plant_lasting_and_new(
    frames: Frames, mix: dict[str, float], rng: np.random.Generator, shared: SharedByNights
) -> Array:
    """The faults that this IFU has on each of the field's nights, and then tonight's own artifacts."""
    ifu, first = frames.ifu, shared.first_on_detector
    share = ifu.shot.conditions.lasting_faults
    lasting_mix = {name: mix[name] * share * ARTIFACTS[name].may_last for name in mix}
    lasting = _plant_artifacts(frames, first, lasting_mix, shared.faults)
    # They keep their place among the fibres, wherever those now point.
    x, y = (first.shot.in_plane(lasting["position"]) - first.centre + ifu.centre).T
    lasting["position"] = ifu.shot.on_sky(x, y)
    new = _plant_artifacts(frames, ifu, {name: mix[name] - lasting_mix[name] for name in mix}, rng)
    return np.concatenate([lasting, new])


def _plant_artifacts(frames: Frames, ifu: Ifu, mix: dict[str, float], rng: np.random.Generator) -> Array:
    """Draw artifacts for ``ifu``, which is that of the ``frames`` on this night or an earlier one."""
    conditions = ifu.shot.conditions
    expected = _ARTIFACTS_PER_IFU * conditions.artifact_fraction * conditions.density
    counts = {
        name: rng.poisson(expected * mix[name]) for name, artifact in ARTIFACTS.items() if artifact.adds_light
    }
    planted = np.zeros(sum(counts.values()), PLANTED)
    planted["family"] = np.repeat([NAMES.index(name) for name in counts], list(counts.values()))
    planted["position"] = ifu.random_positions(len(planted), rng)
    planted["wave"] = np.concatenate(
        [draw_wavelengths(ARTIFACTS[name].wavelengths(WAVE), n, rng) for name, n in counts.items()]
    )
    for part in blocks(len(planted), 64):
        some = planted[part]
        exposed = ifu.nearest(some["position"])
        sites = ifu.sites(some["position"], some["wave"], exposed)
        electrons, rejected = _draw_artifacts(ifu, sites, np.array(NAMES)[some["family"]], rng)
        _add_stamps(frames, sites, electrons)
        site, fiber, column = np.nonzero(rejected)
        columns = sites.pixels()[1][site, fiber, 0, column].clip(0, virus.DETECTOR - 1)
        frames.rejected[exposed[site, fiber], columns] = True
    return planted


def _draw_artifacts(
    ifu: Ifu, sites: PointSources, family: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """For each site, stamps of the electrons of an artifact of the named ``family``, and the columns to zero.

    Most artifacts are too faint to be detected, and `_WEAKEST_ARTIFACT` leaves out the hopeless ones.
    A sharp family, which is never so strong, gives its strongest.
    """
    scene, everyone = Scene(sites, ifu.shot.seeing, rng), np.arange(len(sites))
    for name in np.unique(family):
        ARTIFACTS[name].draw(scene, np.flatnonzero(family == name))
    # The S/N of the pattern in the search, whose noise is that of six bins.
    nearest = sites.exposed[:, 0]
    noise = virus.column_noise(ifu.sky(nearest, sites.wave), ifu.read_noise[nearest])
    shares = scene.source(everyone).sum(axis=(2, 3))
    line = scene.line(everyone, SEARCH_WIDTH)[:, :, 0]
    spectra = sum_rows(scene.extraction(), scene.pattern) * ~scene.rejected
    flux = (spectra * line).sum(axis=-1) / (line**2).sum(axis=-1)
    sn = SIGNAL_SHARE * (shares * flux).sum(axis=1) / (np.linalg.norm(shares, axis=1) * noise * np.sqrt(6))
    strongest = (STRENGTH * (scene.prior > 0)).max(axis=1, keepdims=True)
    strength = STRENGTH[
        choose(scene.prior * (np.minimum(_WEAKEST_ARTIFACT, 0.7 * strongest) <= STRENGTH), rng)[:, 0]
    ]
    amplitude = np.divide(strength, sn, out=np.zeros(len(sn)), where=is_visible(scene, sn))
    return scene.light + scene.pattern * amplitude.astype(np.float32)[:, None, None, None], scene.rejected


def _plant_background(frames: Frames, sky: _Sky, rng: np.random.Generator) -> Array:
    """What `artifacts.background_faults` puts in stamps, over whole frames. Returns the cosmic rays."""
    ifu, size = frames.ifu, frames.rejected.size
    for position in sky.positions(sky.rng.poisson(artifacts.STARS_PER_ARCSEC2 * sky.area)):
        electrons = 10 ** sky.rng.uniform(*artifacts.STAR_BRIGHTNESS)
        _add_continuum(frames, position, electrons * sky.transparency, ifu.shot.seeing)

    n = rng.poisson(artifacts.BLOCKS_PER_COLUMN * size)
    from_centre = np.abs(virus.COLUMNS - rng.uniform(0, virus.DETECTOR, (n, 1)))
    block, column = np.nonzero(from_centre < rng.uniform(*artifacts.BLOCK_REACH, (n, 1)))
    frames.rejected[rng.integers(len(ifu), size=n)[block], column] = True

    for amplifier in frames.pixels.reshape(-1, len(virus.DITHERS) * virus.DETECTOR, virus.DETECTOR):
        if rng.random() < artifacts.RIPPLED_SHARE:
            rows = np.arange(len(amplifier))[:, None]
            amplifier += rng.uniform(*artifacts.RIPPLE_HEIGHTS) * artifacts.ripples(
                rows, virus.COLUMNS, (), rng
            )

    spots = np.zeros(rng.poisson(artifacts.SPOTS_PER_COLUMN * size), PLANTED)
    exposed = rng.integers(len(ifu), size=(len(spots), 1))
    spots["family"] = NAMES.index("cosmic")
    spots["position"] = ifu.position[exposed[:, 0]]
    spots["wave"] = rng.uniform(WAVE[0], WAVE[-1], len(spots))
    sites = ifu.sites(spots["position"], spots["wave"], exposed)
    scene = Scene(sites, ifu.shot.seeing, rng)
    _add_stamps(frames, sites, artifacts.faint_spots(scene, np.arange(len(spots)), 0.0, among=1))
    return spots
