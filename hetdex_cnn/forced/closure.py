"""The closure test: does our copy of the pipeline give a release's own weights, spectra and S/N back?

The recipe is that of HDR2.1, and later releases may differ. The test finds whether a release's positions are
free of refraction, as HDR3's are. A smooth offset in S/N is measured and applied. Scatter cannot be mended,
and is refused.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from hetdex_cnn.core.aliases import Array, Columns
from hetdex_cnn.core.arrays import end_to_end
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.cutouts.runner import SHOT_COST, Runner, ShotTask
from hetdex_cnn.forced.footprint import Footprint
from hetdex_cnn.forced.sites import ShotSky, Sites, filled
from hetdex_cnn.instrument.extraction import BIN, ExtractedSpectra, Patches
from hetdex_cnn.instrument.psf import APERTURE, catalog_shift, with_refraction
from hetdex_cnn.instrument.search import measure_at
from hetdex_cnn.instrument.stamp import STAMP_COLUMNS, STAMP_ROWS
from hetdex_cnn.survey import sky
from hetdex_cnn.survey import spectra as stored_spectra
from hetdex_cnn.survey.constants import FIRST_CURRENT_ID
from hetdex_cnn.survey.detections import HDR3_SN_FACTOR, DetectionFile, has_inflated_sn
from hetdex_cnn.survey.fibers import ShotFibers

#: The test takes about this many detections of each release, from at most this many of its shots.
ROWS, SHOTS = 300, 12
_FEWEST_ROWS = 3
WAVE_EDGES = (3470, 4000, 4500, 5000, 5540)
#: A range of wavelength is judged on its own if it has this many detections.
_FEWEST_IN_A_RANGE = 8
#: Refraction of this many arcsec shows in the weights, though positions are rounded to as much as 0.1″.
_TELLING_SHIFT = 0.15
#: Stored over ours, for each detection. ``frames`` compares ``clean_image`` with ``sky_subtracted``.
RATIOS = ("sn", "flux", "linewidth", "weight", "spectrum", "frames")
#: For each measure of disagreement: the most that is accepted, and what it is.
LIMITS = {
    "sn_scatter": (0.04, "the scatter of S/N about a smooth curve"),
    "sn_miss": (0.04, "the median distance of S/N from a smooth curve"),
    "sn_offset": (0.25, "the offset of S/N"),
    "sn_offset_error": (0.015, "the error of that offset, which more detections would lower,"),
    "weight_mismatch": (0.10, "the share of the weight that lies in other fibres"),
    "spectrum_mismatch": (0.5, "the spectra's difference, over their error,"),
    "frames_offset": (0.15, "the offset between clean_image and sky_subtracted"),
}


class Closure(TypedDict):
    """One release's result, as JSON can hold it. A value is None if the files cannot give it."""

    release: str
    rows: int
    #: Whether its positions are free of refraction, and whether that was measured or is the release's
    #: default. Results from before version 0.3 have neither.
    free_of_refraction: NotRequired[bool]
    refraction_measured: NotRequired[bool]
    #: The catalog's S/N over ours: a polynomial, highest power first, in (wavelength - 4500 Å) / 1000 Å.
    sn_scale: list[float]
    #: The measures that `LIMITS` names, over all wavelengths.
    disagreement: dict[str, float | None]
    #: For each range of `WAVE_EDGES`: ``wave_min``, ``wave_max``, ``rows`` and the medians of `RATIOS`.
    by_wavelength: list[dict[str, float | None]]


@dataclass(frozen=True)
class Scale:
    """What turns our S/N into a release's."""

    coefficients: tuple[float, ...] = (1.0,)
    #: Any id of the release, which tells whether its edge fibres' S/N is lowered.
    detectid: int = 0

    def at(self, wave: Array) -> Array:
        return np.polyval(self.coefficients, _scaled(wave))

    def catalog_sn(self, sn: Array, wave: Array, multiframe: Array, fibnum: Array) -> Array:
        """``sn`` as hetdex_api would give it for a detection whose brightest fibre is the one named."""
        amplifier = np.array([name[-2:] for name in multiframe.tolist()], "S2")
        is_lowered = has_inflated_sn(np.array(self.detectid), amplifier, fibnum)
        return sn * self.at(wave) / np.where(is_lowered, HDR3_SN_FACTOR, 1)


def _scaled(wave: Array) -> Array:
    return (np.clip(wave, 3500, 5500) - 4500) / 1000


def is_free_of_refraction(detectid: Array, simulated: bool) -> Array:
    """Whether detections' positions are free of refraction by their release's default: so from hdr3 on.

    In hdr2.1, and in the simulator's catalogs, a position is the centre of the line's weights.
    """
    return (detectid >= FIRST_CURRENT_ID) & (not simulated)


def closure_test(
    file: DetectionFile, shots: Sequence[int], folders: Sequence[Path], runner: Runner
) -> Closure | None:
    """Test a release in some of its ``shots``. Raises `InputError` if it fails.

    The result is None if no shot that was tried can be used. The sample does not depend on a run's seed, so
    every run on these shots has the same scale.
    """
    rng = np.random.default_rng(0)
    waiting = rng.permutation(sorted(shots)).tolist()
    per_shot = -(-ROWS // min(SHOTS, len(shots)))
    compared: list[Columns] = []
    # Further shots are taken if the first are unusable, or have few detections.
    for _ in range(4):
        chosen, waiting = waiting[:SHOTS], waiting[SHOTS:]
        tasks = [_task(file, shotid, folders, per_shot, rng) for shotid in chosen]
        compared += [result for _, result, _ in runner.in_order(tasks) if result is not None]
        if sum(len(part["wave"]) for part in compared) >= ROWS / 2:
            break
    if not compared:
        return None
    both = end_to_end(compared)
    measured = _measured_convention(both)
    is_free = (
        bool(is_free_of_refraction(both["detectid"][0, 0], file.simulated)) if measured is None else measured
    )
    closure = _judge(file, {name: values[:, int(is_free)] for name, values in both.items()})
    closure["free_of_refraction"], closure["refraction_measured"] = is_free, measured is not None
    return closure


def _task(
    file: DetectionFile, shotid: int, folders: Sequence[Path], count: int, rng: np.random.Generator
) -> ShotTask:
    rows = file.select(None, np.array([shotid]), None)
    assert rows is not None
    rows = np.sort(rng.permutation(rows)[:count])
    names = ("detectid", "ra", "dec", "sn", "flux", "linewidth")
    file.require_columns(names)
    stored = file.detections.read(rows, *names)  # with the pipeline's own S/N, not hetdex_api's
    counts, fibers = file.fibers(stored["detectid"])
    rows, stored = rows[counts > 0], {name: values[counts > 0] for name, values in stored.items()}
    counts = counts[counts > 0]
    stored["wavein"] = fibers["wavein"][np.cumsum(counts) - 1].astype(float)
    stored["spectrum"] = np.full((len(rows), stored_spectra.BINS), np.nan, np.float32)
    if "Spectra" in file:
        table = stored_spectra.Spectra(file)
        stored["spectrum"] = table.around(
            table.rows_of(stored["detectid"], rows), stored["wavein"], lambda n: None
        )
    inputs = ("closure by convention", list(stored.values()), counts, list(fibers.values()))
    return ShotTask(
        folders,
        shotid,
        ShotFibers,
        functools.partial(_compare, stored, counts, fibers),
        inputs,
        8 * len(rows) + SHOT_COST,
    )


def _compare(stored: Columns, counts: Array, fibers: Columns, file: ShotFibers) -> Columns:
    """For some detections of one shot: their ``detectid`` and ``wave``, each of `RATIOS`, and the mismatches.

    Each is (n, 2): with the positions as they stand, and with them taken as free of refraction.
    """
    with np.errstate(all="ignore"):
        file.require_planting()
        stored, counts, fibers = _on_held_fibers(file, stored, counts, fibers)
        view, wave = ShotSky(file), stored["wavein"]
        listed = stored["ra"].astype(float), stored["dec"].astype(float)
        plain, refracted = (
            _compare_at(view, view.sites(*centre, wave, APERTURE), stored, counts, fibers)
            for centre in (listed, with_refraction(*listed, wave, file.observing.pa))
        )
        return {name: np.column_stack([plain[name], refracted[name]]) for name in plain}


def _compare_at(view: ShotSky, sites: Sites, stored: Columns, counts: Array, fibers: Columns) -> Columns:
    raw = view.raw_patches(sites)
    measured = measure_at(view.psf, filled(raw), sites.wave)
    compared = {name: stored[name] / getattr(measured.fit, name) for name in ("sn", "flux", "linewidth")}
    compared |= _compare_weights(view, sites, counts, fibers)
    compared |= _compare_spectra(measured.spectra, sites.wave, stored["spectrum"])
    compared["frames"] = _compare_frames(view, sites, raw)
    return compared | {"detectid": stored["detectid"], "wave": sites.wave}


def _on_held_fibers(
    file: ShotFibers, stored: Columns, counts: Array, fibers: Columns
) -> tuple[Columns, Array, Columns]:
    """The detections whose fibres are all in the shot file, which may hold only some amplifiers."""
    owner = np.repeat(np.arange(len(counts)), counts)
    is_held = np.bincount(owner, file.locate(fibers).fiber < 0, len(counts)) == 0
    if not is_held.any():
        raise InputError(
            f"{file.path} lacks fibres of each of the {len(counts)} detections that were tried in it. Check "
            "that it belongs to this release."
        )
    return (
        {name: values[is_held] for name, values in stored.items()},
        counts[is_held],
        {name: values[is_held[owner]] for name, values in fibers.items()},
    )


def _compare_weights(view: ShotSky, sites: Sites, counts: Array, fibers: Columns) -> Columns:
    site, spots = np.repeat(np.arange(len(sites)), counts), view.file.locate(fibers)
    ra, dec = (view.file.index[name][spots.fiber] for name in ("ra", "dec"))
    ours = view.psf.shares(sky.offsets(ra, dec, sites.ra[site], sites.dec[site])) * spots.is_found
    our_sum = view.psf.shares(sites.offset).sum(axis=1)
    their_sum = np.bincount(site, fibers["weight"], len(sites))
    shared = np.bincount(
        site, np.minimum(ours / our_sum[site], fibers["weight"] / their_sum[site]), len(sites)
    )
    return {"weight": their_sum / our_sum, "weight_mismatch": 1 - np.nan_to_num(shared)}


def _compare_spectra(ours: ExtractedSpectra, wave: Array, stored: Array) -> Columns:
    """Each stored spectrum's slope against ours, and what differs besides, in units of the error."""
    first = np.rint(wave / BIN) - ours.wave[:, 0] / BIN - stored.shape[1] // 2
    bins = first.astype(np.intp)[:, None] + np.arange(stored.shape[1])
    exists = (bins >= 0) & (bins < ours.wave.shape[1])
    flux, error = (np.take_along_axis(values, bins * exists, axis=1) for values in (ours.flux, ours.error))
    flux, stored = flux / error * exists, stored / error * exists
    slope = (flux * stored).sum(axis=1) / (flux * flux).sum(axis=1)
    rest = stored / slope[:, None] - flux
    return {"spectrum": slope, "spectrum_mismatch": np.sqrt((rest**2).sum(axis=1) / exists.sum(axis=1))}


def _compare_frames(view: ShotSky, sites: Sites, raw: Patches) -> Array:
    """The nearest fibre's electrons about the line: from its frame, with our profile, over those stored."""
    nearest = sites.nearest(1)
    footprint = Footprint.read(view.file, nearest, raw)
    spots = view.file.locate(view.file.as_listed(nearest.fiber[:, 0], sites.wave, sites.wave))
    row, column = (np.rint(values[:, 0]).astype(np.intp) for values in (footprint.trace, footprint.column))
    windows = view.file.windows(spots.image.clip(0), row, column, STAMP_ROWS, STAMP_COLUMNS)
    line = slice(STAMP_COLUMNS // 2 - 8, STAMP_COLUMNS // 2 + 9)
    ours, theirs = footprint.extracted(windows[:, None])[:, 0, line], footprint.counts[:, 0, line]
    return (ours * theirs).sum(axis=1) / (theirs * theirs).sum(axis=1)


def _median(values: Array) -> float | None:
    known = values[np.isfinite(values)]
    return round(float(np.median(known)), 5) if len(known) else None


def _measured_convention(both: Columns) -> bool | None:
    """Whether most weights fit positions that are free of refraction better. None if too few can tell."""
    can_tell = np.abs(catalog_shift(both["wave"][:, 0])) > _TELLING_SHIFT
    if np.count_nonzero(can_tell) < _FEWEST_ROWS:
        return None
    plain, refracted = both["weight_mismatch"][can_tell].T
    return bool(np.mean(refracted < plain) > 0.5)


def _smooth_scale(wave: Array, ratio: Array) -> tuple[Array, Array]:
    """A polynomial through the ratios, of as high a degree as their number allows.

    Also returns each one's relative distance from it. A failed fit counts as far off.
    """
    ratio = np.where(np.isfinite(ratio), ratio, 0)
    coefficients = np.array([np.median(ratio)])
    for _ in range(5):
        apart = np.abs(ratio - np.polyval(coefficients, _scaled(wave)))
        close = apart <= 3 * np.quantile(apart, 0.68) + 1e-4
        degree = int(np.searchsorted([30, 100], len(np.unique(wave[close]))))
        coefficients = np.polyfit(_scaled(wave[close]), ratio[close], degree)
    curve = np.maximum(np.polyval(coefficients, _scaled(wave)), 1e-3)
    return coefficients, np.abs(ratio / curve - 1)


def _median_mismatches(compared: Columns) -> dict[str, float | None]:
    """Those of `LIMITS` that are medians, and so can be judged on the few detections of one range."""
    frames = _median(compared["frames"])
    medians = {name: _median(compared[name]) for name in ("sn_miss", "weight_mismatch", "spectrum_mismatch")}
    return medians | {"frames_offset": None if frames is None else round(abs(frames - 1), 5)}


def _failures(disagreement: dict[str, float | None], where: str = "") -> list[str]:
    return [
        f"{meaning} is {value:.1%}{where} (at most {limit:.1%})"
        for name, (limit, meaning) in LIMITS.items()
        if (value := disagreement.get(name)) is not None and value > limit
    ]


def _judge(file: DetectionFile, compared: Columns) -> Closure:
    wave = compared["wave"]
    if len(wave) < _FEWEST_ROWS:
        raise InputError(
            f"The closure test needs {_FEWEST_ROWS} detections of {file.path} with their fibres, and "
            f"these shots have {len(wave)}. Select more shots."
        )
    coefficients, miss = _smooth_scale(wave, compared["sn"])
    compared, scatter = compared | {"sn_miss": miss}, float(np.quantile(miss, 0.68))
    disagreement = {
        "sn_scatter": round(scatter, 5),
        "sn_offset": round(float(np.abs(np.polyval(coefficients, _scaled(wave)) - 1).max()), 5),
        "sn_offset_error": round(scatter * (len(coefficients) / len(wave)) ** 0.5, 5),
        **_median_mismatches(compared),
    }
    by_wavelength, failed_in_ranges = [], []
    for low, high in itertools.pairwise(WAVE_EDGES):
        inside = {name: values[(wave >= low) & (wave < high)] for name, values in compared.items()}
        medians = {name: _median(inside[name]) for name in RATIOS}
        by_wavelength.append({"wave_min": low, "wave_max": high, "rows": len(inside["wave"]), **medians})
        if len(inside["wave"]) >= _FEWEST_IN_A_RANGE:
            failed_in_ranges += _failures(_median_mismatches(inside), f" from {low} to {high} Å")
    if failures := _failures(disagreement) or failed_in_ranges:
        raise InputError(
            f"The closure test failed for {file.path}: on {len(wave)} of its detections, our copy of the "
            f"pipeline does not give the stored values back, for {'; and '.join(failures)}. "
            "Planted lines would not be selected as its own were. Check that these shot files belong to this "
            "release."
        )
    return Closure(
        release=file.path.stem.removeprefix("detect_"),
        rows=len(wave),
        sn_scale=[round(value, 6) for value in coefficients.tolist()],
        disagreement=disagreement,
        by_wavelength=by_wavelength,
    )


def describe(closure: Closure) -> str:
    """One line for the console and the report."""
    scale = Scale(tuple(closure["sn_scale"])).at(np.array([3700, 4500, 5300]))
    text = (
        f"closure test of {closure['release']}, on {closure['rows']} detections: the catalog's S/N is "
        f"{', '.join(f'{factor:.3f}' for factor in scale)} times ours at 3700, 4500, 5300 Å, with a scatter "
        f"of {closure['disagreement']['sn_scatter']:.1%}"
    )
    if "free_of_refraction" in closure:
        text += f"; its positions {'are free of' if closure['free_of_refraction'] else 'include'} refraction"
        if not closure["refraction_measured"]:
            text += ", by the release's default, since too few detections can tell"
    return text
