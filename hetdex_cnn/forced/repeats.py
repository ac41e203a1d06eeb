"""Candidates measured again in the shots of other nights, and scaled by what blank sky gives there."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from hetdex_cnn.core.aliases import Array, Columns
from hetdex_cnn.core.arrays import blocks, end_to_end, groups, thinned
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.cutouts.runner import SHOT_COST, Runner, ShotTask
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.forced.positions import Positions, pair_with_shots
from hetdex_cnn.forced.sites import SITES_AT_ONCE, ShotSky
from hetdex_cnn.instrument.extraction import ExtractedSpectra, bins_about
from hetdex_cnn.instrument.fit import FixedFit, fit_fixed_line
from hetdex_cnn.instrument.psf import APERTURE, with_refraction
from hetdex_cnn.survey.fibers import ShotFibers
from hetdex_cnn.survey.pointings import Archive

#: Each place's spectrum is blank sky for this many other candidates' wavelengths and widths, if they lie
#: this many Å from its own line.
_BLANKS, _CLEAR_OF_LINE = 32, 50
#: A place whose median flux is over this share of its error lies on continuum, and is no blank sky.
_CONTINUUM_LEVEL = 0.5
#: Blank sky is measured in bins of about this many fits, and never from fewer than this many in all.
_BLANKS_IN_A_BIN, _FEWEST_BLANKS = 1000, 200
#: A bin of this many fits is trusted as much as the mean of all bins.
_PRIOR_BLANKS = 150
#: Percentiles of a Gaussian, each with its value and how far blank sky may miss it. Lines that the catalog
#: lacks swell the upper tail, so that is not judged.
_GAUSSIAN = ((2.275, -2, 0.5), (15.87, -1, 0.12), (84.13, 1, 0.15))
#: Two rows within this many arcsec and Å may be one line, or share pixels.
_SHARING = (7.0, 100.0)


def night_of(shotid: Array | int) -> Array:
    return np.asarray(shotid) // 1000


def _fit_at(spectra: ExtractedSpectra, place: Array, wave: Array, width: Array) -> FixedFit:
    at = (place[:, None], bins_about(wave))
    return fit_fixed_line(ExtractedSpectra(*(values[at] for values in vars(spectra).values())), wave, width)


def measure_in_shot(file: ShotFibers, places: Columns, is_own: Array, lines: Array, seed: int) -> Columns:
    """For the ``places`` that the shot covers: their indices, their IFU and, unless they are its own, fits.

    ``lines`` (n, 2) are wavelengths and widths, from which each place draws those of its blank fits.
    """
    view = ShotSky(file)
    ra, dec, wave = places["ra"], places["dec"], places["wave"]
    if np.isfinite(angle := file.observing.pa):
        ra, dec = np.where(places["is_free"], with_refraction(ra, dec, wave, angle), (ra, dec))
    sites = view.sites(ra, dec, wave, APERTURE)
    covered = np.flatnonzero(sites.covered)
    covered = covered[np.argsort(sites.fiber[covered, 0], kind="stable")]  # neighbours share their reads
    flux, error = np.full((2, len(covered)), np.nan, np.float32)
    blank = np.full((len(covered), _BLANKS), np.nan, np.float32)
    drawn = np.random.default_rng(seed).integers(len(lines), size=blank.shape, dtype=np.int16)
    repeated = np.flatnonzero(~is_own[covered])
    if len(repeated):
        file.require_spectra()
    for part in blocks(len(repeated), SITES_AT_ONCE):
        at = repeated[part]
        some, each = sites[covered[at]], np.arange(len(at))
        spectra = view.whole_spectra(some, np.zeros((len(at), 2)), without_dead=True)
        flux[at], error[at], *_ = _fit_at(spectra, each, some.wave, places["width"][covered[at]])
        wave, width = np.moveaxis(lines[drawn[at]], -1, 0)
        fit = _fit_at(spectra, np.repeat(each, _BLANKS), wave.ravel(), width.ravel())
        level = np.median(spectra.flux[:, ::4] / np.maximum(spectra.error[:, ::4], 1e-9), axis=1)
        is_blank = (np.abs(wave - some.wave[:, None]) > _CLEAR_OF_LINE) & (level < _CONTINUUM_LEVEL)[:, None]
        blank[at] = np.where(is_blank, (fit.flux / fit.flux_err).reshape(wave.shape), np.nan)
    # A multiframe is the IFU's name and then three characters for the amplifier.
    ifu = file.index["multiframe"][sites.fiber[covered, 0]].astype("S17")
    return {"covered": covered, "ifu": ifu, "flux": flux, "error": error, "blank": blank, "drawn": drawn}


def _rows_by_shot(
    positions: Positions, shotid: Array, archive: Archive
) -> tuple[dict[int, Array], dict[str, str]]:
    """For each shot, the rows of other nights that it may cover, and its own that another night may."""
    near, unplaced = pair_with_shots(positions, archive, None)
    may_repeat = np.zeros(len(shotid), bool)
    for shot, rows in near.items():
        may_repeat[rows[night_of(shotid[rows]) != night_of(shot)]] = True
    for shot, rows in near.items():
        is_needed = (night_of(shotid[rows]) != night_of(shot)) | (shotid[rows] == shot)
        near[shot] = rows[is_needed & may_repeat[rows]]
    return {shot: rows for shot, rows in near.items() if len(rows)}, unplaced


def measure_repeats(
    positions: Positions, shotid: Array, is_free: Array, archive: Archive, options: RunOptions
) -> tuple[Columns, dict[str, str]]:
    """A row for each candidate and shot of another night that covers it; and the unusable files.

    ``is_free`` marks the positions that are free of refraction.
    The columns are ``row``, ``same_ifu``, and a ``flux`` and ``error`` on which blank sky gives 0 ± 1.
    """
    by_shot, unplaced = _rows_by_shot(positions, shotid, archive)
    placed = np.flatnonzero(np.isfinite(positions.wave))
    lines = np.c_[positions.wave, positions.width][thinned(placed, 8192)].astype(np.float32)

    def tasks() -> Iterator[ShotTask]:
        for shot, rows in by_shot.items():
            places = {name: getattr(positions, name)[rows] for name in ("ra", "dec", "wave", "width")}
            places["is_free"], is_own = is_free[rows], shotid[rows] == shot
            work = functools.partial(measure_in_shot, places=places, is_own=is_own, lines=lines, seed=shot)
            inputs = (list(places.values()), is_own, lines)
            yield ShotTask(archive.folders, shot, ShotFibers, work, inputs, 5 * SHOT_COST)

    own_ifu, parts = np.zeros(len(shotid), "S17"), {}
    with Runner(5 * SHOT_COST * len(by_shot), options.jobs, options.scheduler, options.saved) as runner:
        for done, (task, result, _) in enumerate(runner.run(tasks()), start=1):
            options.progress(done, len(by_shot))
            if result is not None:
                rows = by_shot[task.shotid][result.pop("covered")]
                is_own, is_fitted = shotid[rows] == task.shotid, np.isfinite(result["flux"] * result["error"])
                own_ifu[rows[is_own]] = result["ifu"][is_own]
                result |= {"row": rows, "shotid": np.full(len(rows), task.shotid)}
                parts[task.shotid] = {name: values[is_fitted] for name, values in result.items()}
    unusable = unplaced | runner.unusable
    if not any(len(part["row"]) for part in parts.values()):
        raise InputError(
            f"No shot of another night covers any of the {len(shotid):,} candidates, so there is nothing to "
            f"measure again. About a ninth of the whole survey has such a shot. "
            f"{next(iter(unusable.values()), '')}"
        )
    pairs = end_to_end([parts[shot] for shot in sorted(parts)])
    rows = pairs["row"]
    flux, error = _on_blank_scale(pairs, positions.wave[rows], positions.width[rows], lines)
    same_ifu = (pairs["ifu"] == own_ifu[rows]) | (own_ifu[rows] == b"")  # where it is unknown, it may be
    return {"row": rows, "flux": flux, "error": error, "same_ifu": same_ifu}, unusable


def _centre_and_scatter(values: Array) -> tuple[float, float]:
    """Those of a Gaussian with the same quartiles."""
    lower, middle, upper = np.percentile(values, [25, 50, 75])
    return middle, max((upper - lower) / 1.349, 1e-6)


def _on_blank_scale(pairs: Columns, wave: Array, width: Array, lines: Array) -> tuple[Array, Array]:
    """The fluxes and errors, less the median and times the scatter of blank fits like them.

    Those are taken out in turn: overall, by wavelength, by width and by shot.
    """
    pair, slot = np.nonzero(np.isfinite(pairs["blank"]))
    blank, drawn = pairs["blank"][pair, slot], pairs["drawn"][pair, slot]
    if len(blank) < _FEWEST_BLANKS:
        raise InputError(
            f"Other nights cover only {len(wave):,} places, which hold too little blank sky to measure the "
            "noise. Give more candidates, or fit these with `hetdex-cnn score` on their positions."
        )

    def in_bins(of_blanks: Array, of_pairs: Array, most: int) -> tuple[Array, Array]:
        count = min(most, 1 + len(blank) // _BLANKS_IN_A_BIN)
        edges = np.quantile(of_blanks, np.linspace(0, 1, count + 1)[1:-1])
        return np.digitize(of_blanks, edges), np.digitize(of_pairs, edges)

    centre, scatter = _centre_and_scatter(blank)
    blank, error = (blank - centre) / scatter, pairs["error"] * scatter
    sn = (pairs["flux"] / pairs["error"] - centre) / scatter
    shot = np.unique(pairs["shotid"], return_inverse=True)[1]
    for of_blanks, of_pairs in (
        in_bins(lines[drawn, 0], wave, 1000),
        in_bins(lines[drawn, 1], width, 8),
        (shot[pair], shot),
    ):
        centres, scatters = (
            np.zeros(1 + max(of_blanks.max(), of_pairs.max())),
            np.ones(1 + max(of_blanks.max(), of_pairs.max())),
        )
        for members in groups(of_blanks):
            trust, number = len(members) / (len(members) + _PRIOR_BLANKS), of_blanks[members[0]]
            centre, scatter = _centre_and_scatter(blank[members])
            centres[number], scatters[number] = trust * centre, scatter**trust
        blank = (blank - centres[of_blanks]) / scatters[of_blanks]
        sn, error = (sn - centres[of_pairs]) / scatters[of_pairs], error * scatters[of_pairs]
    _require_gaussian(blank)
    return sn * error, error


def _require_gaussian(blank: Array) -> None:
    for percentile, expected, allowed in _GAUSSIAN:
        found = np.percentile(blank, percentile)
        if abs(found - expected) > allowed + 5 * abs(expected) / np.sqrt(len(blank)):
            raise InputError(
                f"Blank sky on the other nights is far from a Gaussian: its percentile {percentile:.0f} "
                f"lies at {found:+.2f} sigma, not {expected:+d}. Real lines cannot be counted against such "
                f"noise. Leave out the shots or wavelengths with bad errors."
            )


def combined(pairs: Mapping[str, Array]) -> Columns:
    """One row for each candidate: its ``row``, and the ``sn`` and ``error`` of its repeats together."""
    rows, number = np.unique(pairs["row"], return_inverse=True)
    weight = pairs["error"] ** -2.0
    error = np.bincount(number, weight) ** -0.5
    return {
        "row": rows,
        "sn": np.bincount(number, weight * pairs["flux"]) * error,
        "error": error,
        "n_repeats": np.bincount(number).astype(np.int32),
        "same_ifu": (np.bincount(number, pairs["same_ifu"]) > 0).astype(np.int32),
    }


def visit_groups(ra: Array, dec: Array, wave: Array) -> Array:
    """A number that two rows share if a chain of rows within `_SHARING` of each other joins them."""
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    ra, dec = np.radians(ra), np.radians(dec)
    directions = np.c_[np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)]
    one, other = KDTree(directions).query_pairs(np.radians(_SHARING[0] / 3600), output_type="ndarray").T
    is_close = np.abs(wave[one] - wave[other]) < _SHARING[1]
    links = coo_matrix((is_close[is_close], (one[is_close], other[is_close])), shape=(len(ra), len(ra)))
    return connected_components(links, directed=False)[1].astype(np.int64)
