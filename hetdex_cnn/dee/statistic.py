"""DEE_mean, of House et al. 2024: one map for each bin of S/N, and the votes around each source in it."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, Progress, no_progress
from hetdex_cnn.dee.embedding import FEWEST_ROWS, ITERATIONS, embed, place
from hetdex_cnn.dee.neighbours import NEIGHBOURS, consult, held_out_auc
from hetdex_cnn.errors import InputError
from hetdex_cnn.survey.constants import SN_LIMIT
from hetdex_cnn.util.workers import allowed_cores

log = logging.getLogger(__name__)

_SPLIT = np.float32(5.1)
#: The bins by their number in ``dee_bin``. 0 stands for a row that is in no map.
SN_BINS = {1: "S/N 4.8 to 5.1", 2: "S/N 5.1 and above"}
#: Three times the survey's larger bin.
MOST_ROWS = 2_000_000


@dataclass
class Points:
    """Spectra, and their places in the maps so far: ``bin`` is 0 and ``xy`` NaN until they have one."""

    spectra: Array
    sn: Array
    bin: Array
    xy: Array

    @classmethod
    def unmapped(cls, spectra: Array, sn: Array) -> Points:
        return cls(spectra, sn, np.zeros(len(sn), np.int16), np.full((len(sn), 2), np.nan, np.float32))


@dataclass
class Spread:
    """The result, row for row; a summary of each bin; and the rows with no ``dee_mean``, by cause."""

    mean: Array
    priority: Array
    bins: dict[int, dict[str, Any]] = field(default_factory=dict)
    without: Counter[str] = field(default_factory=Counter)


def _screen(points: Points, without: Counter[str]) -> Array:
    """The bin in which each row belongs; 0 for one that cannot be mapped."""
    spectra, sn, new = points.spectra, points.sn, points.bin == 0
    with np.errstate(invalid="ignore"):
        span = np.ptp(spectra, axis=1)
    faults = {
        f"S/N unknown or below {SN_LIMIT}": ~(sn >= np.float32(SN_LIMIT)),
        "spectrum missing or not finite": ~(span < 1e15),
        "spectrum constant": span == 0,
    }
    good = new.copy()
    for cause, bad in faults.items():
        without[cause] += int(np.count_nonzero(good & bad))
        good &= ~bad
    # Two detections cannot share their noise, and t-SNE would make an island of such copies.
    rows = np.flatnonzero(good)
    _, back, counts = np.unique(
        spectra[rows].view(f"V{spectra.shape[1] * 4}")[:, 0], return_inverse=True, return_counts=True
    )
    good[rows[counts[back] > 1]] = False
    without["spectrum identical to another"] += int(counts[counts > 1].sum())
    return np.where(good, 1 + (sn >= _SPLIT), points.bin)


def spread_votes(points: Points, dee_prob: Array, seed: int, jobs: int | None, progress: Progress) -> Spread:
    """Map the rows that have no place yet, filling in ``points``, and average the votes around each."""
    if np.isnan(dee_prob).all():
        raise InputError(f"None of the {len(dee_prob):,} sources has votes (-1 and blanks mean none).")
    if not 0 <= seed < 2**31:
        raise InputError(f"The seed must be 0 to {2**31 - 1}, not {seed}.")
    blank, cores = np.full(len(dee_prob), np.nan, np.float32), allowed_cores(jobs)
    out = Spread(blank, blank.copy())
    belongs, members = _screen(points, out.without), {}
    for number, name in SN_BINS.items():
        rows = np.flatnonzero(belongs == number)
        if len(rows) > MOST_ROWS:
            raise InputError(
                f"{len(rows):,} rows are at {name}; the limit is {MOST_ROWS:,}. Select the LAE candidates."
            )
        if len(rows) < FEWEST_ROWS:
            out.without[f"fewer than {FEWEST_ROWS} spectra at {name}"] += len(rows)
        elif np.count_nonzero(~np.isnan(dee_prob[rows])) < NEIGHBOURS:
            out.without[f"fewer than {NEIGHBOURS} voted sources at {name}"] += len(rows)
        else:
            members[number] = rows
    out.without = +out.without
    causes = "; ".join(f"{n:,} with {cause}" for cause, n in out.without.items())
    if not members:
        raise InputError(f"No map can be made. The rows are: {causes}.")
    if causes:
        log.warning("rows with no dee_mean: %s", causes)
    steps, total = [0], ITERATIONS * len(members)

    def done(iterations: int) -> None:
        steps[0] += iterations
        progress(steps[0], total)

    for number, rows in members.items():
        old, new = rows[points.bin[rows] > 0], rows[points.bin[rows] == 0]
        if len(old) == 0:
            points.xy[new] = embed(points.spectra[new], seed, cores, done)
        elif len(new):
            points.xy[new] = place(points.spectra[new], points.spectra[old], points.xy[old], cores)
        points.bin[new] = number
        verdicts = consult(points.xy[rows], dee_prob[rows], cores)
        out.mean[rows], out.priority[rows] = verdicts.mean, verdicts.priority
        check = held_out_auc(verdicts.held_out, dee_prob[rows])
        counts = {"rows": len(rows), "voted": int(np.count_nonzero(~np.isnan(dee_prob[rows])))}
        out.bins[number] = {"name": SN_BINS[number], **counts, "placed": len(new) if len(old) else 0, **check}
        if check["auc"] is None or check["auc"] < 0.5 + 2 * (check["auc_error"] or 0):
            log.warning(
                "at %s the neighbours foretell the votes no better than chance: do not cut on dee_mean",
                SN_BINS[number],
            )
    return out


def dee_mean(
    spectra: Any,
    dee_prob: Any,
    sn: Any,
    *,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> Array:
    """The mean ``dee_prob`` of each source's 50 nearest voted neighbours in a t-SNE map of the spectra.

    ``spectra`` is (N, 50); ``dee_prob`` is (N,), with NaN or -1 where unvoted; ``sn`` is (N,). S/N 4.8
    to 5.1 and the rest are mapped apart. A source's own vote counts. The result is float32, and NaN, with
    a logged count, below S/N 4.8, for a blank, repeated or non-finite spectrum, and in a bin with too
    few rows or votes. The same seed and ``jobs`` give the same result.
    """
    with np.errstate(over="ignore"):
        spectra, dee_prob, sn = (
            np.ma.filled(np.ma.asarray(v, np.float32), np.nan) for v in (spectra, dee_prob, sn)
        )
    if spectra.ndim != 2 or spectra.shape[1] < 2 or not dee_prob.shape == sn.shape == spectra.shape[:1]:
        raise InputError(
            f"Expected shapes (N, 50), (N,) and (N,), not {spectra.shape}, {dee_prob.shape} and {sn.shape}."
        )
    dee_prob = np.where(dee_prob == -1, np.float32(np.nan), dee_prob)
    if (wrong := (dee_prob < 0) | (dee_prob > 1)).any():
        raise InputError(
            f"dee_prob is {dee_prob[wrong][0]:g} in row {wrong.argmax()}; expected 0 to 1, -1 or NaN."
        )
    return spread_votes(
        Points.unmapped(np.ascontiguousarray(spectra), sn), dee_prob, seed, jobs, progress
    ).mean
