"""``dee_mean``: what a source's voted neighbours say, on the t-SNE map of its bin of S/N."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from scipy.spatial import cKDTree
from scipy.special import ndtr

from hetdex_cnn.core.aliases import Array, Progress
from hetdex_cnn.core.arrays import drop_by_reason, run_starts, wilson_interval
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.threads import allowed_cores, in_threads, startable_threads
from hetdex_cnn.dee.tsne import FEWEST_ROWS, ITERATIONS, embed, place
from hetdex_cnn.survey.constants import SN_LIMIT

NEIGHBOURS = 50
#: House et al. reject what lies below this.
CUT = 0.2
_AT_ONCE = 5000


@dataclass
class Verdicts:
    """What its neighbours say of each source."""

    #: The mean ``dee_prob`` of the 50 nearest voted sources. A voted source is the first of its own.
    mean: Array
    #: For a voted source, the mean without its own vote; else NaN.
    held_out: Array
    #: For an unvoted source, about how many sources a vote on it may move across the cut; else NaN.
    priority: Array


def consult(xy: Array, dee_prob: Array, cores: int) -> Verdicts:
    """Ask the neighbours of each point (n, 2). ``dee_prob`` is NaN if unvoted; 50 or more are voted."""
    voted = np.flatnonzero(~np.isnan(dee_prob))
    tree = cKDTree(xy[voted])
    votes = dee_prob[voted].astype(float)
    k = min(NEIGHBOURS + 1, len(voted))
    verdicts = Verdicts(*(np.full(len(xy), np.nan, np.float32) for _ in range(3)))
    nearest = np.empty(len(xy), np.int64)
    order = cKDTree(xy, balanced_tree=False).indices  # neighbours in turn find the tree in the cache

    def ask(part: slice) -> None:
        at = order[part]
        rows = tree.query(xy[at], k)[1]
        near = votes[rows]
        nearest[at] = rows[:, 0]
        verdicts.mean[at] = near[:, :NEIGHBOURS].mean(axis=1)
        verdicts.held_out[at] = (near.sum(axis=1) - dee_prob[at]) / (k - 1)
        error = (near.std(axis=1) + 1e-6) / np.sqrt(NEIGHBOURS)
        verdicts.priority[at] = ndtr(-np.abs(verdicts.mean[at] - CUT) / error)

    in_threads(ask, len(xy), _AT_ONCE, cores)
    verdicts.priority[voted] = np.nan
    _share_out(verdicts.priority, nearest)
    return verdicts


def _share_out(doubt: Array, nearest: Array) -> None:
    """Turn each source's chance of being on the wrong side of the cut into the worth of a vote on it.

    The unvoted sources that share a nearest voted one share their doubt. The first vote among them is
    worth all of it, the second half, and so on, so that the list spreads over the map.
    """
    rows = np.flatnonzero(~np.isnan(doubt))
    rows = rows[np.lexsort((-doubt[rows], nearest[rows]))]
    starts = run_starts(nearest[rows])
    rank = np.arange(len(rows)) - np.repeat(starts, np.diff(starts, append=len(rows)))
    doubt[rows] = np.bincount(nearest[rows], doubt[rows])[nearest[rows]] / (1 + rank)


def held_out_auc(held_out: Array, dee_prob: Array) -> tuple[float, float] | None:
    """How well the neighbours foretell whether most volunteers kept a source, and its error under chance.

    None if all the voted sources were kept, or none was.
    """
    from sklearn.metrics import roc_auc_score

    voted = ~np.isnan(held_out)
    is_kept = dee_prob[voted] >= 0.5
    n_kept, n_thrown = int(is_kept.sum()), int((~is_kept).sum())
    if not (n_kept and n_thrown):
        return None
    # Each pair of neighbours counts on both sides, which about doubles Mann and Whitney's variance.
    error = np.sqrt((n_kept + n_thrown + 1) / (6 * n_kept * n_thrown))
    return float(roc_auc_score(is_kept, held_out[voted])), float(error)


class TeamCheck(TypedDict):
    """Of the inspected sources under a cut, the share that the team calls false."""

    #: Which they are, in words, and the value of their cut.
    sources: str
    below: float | None
    inspected: int
    false: float | None
    #: Wilson's, at 95%.
    interval: list[float] | None
    #: The share that House et al. found.
    paper: float | None


def check_dee_mean(dee_mean: Array, is_false: Array) -> list[TeamCheck]:
    """The check of the paper's section 5, at its cuts and at none. The arrays are of inspected sources."""
    return [
        _check("dee_mean < 0.1", 0.1, is_false[dee_mean < np.float32(0.1)], paper=0.94),
        _check(f"dee_mean < {CUT}", CUT, is_false[dee_mean < np.float32(CUT)], paper=0.91),
        _check("any dee_mean", None, is_false[~np.isnan(dee_mean)]),
    ]


def check_dee_prob(dee_prob: Array, is_false: Array) -> list[TeamCheck]:
    """The same for the votes themselves, as in its section 4.1. Three keeps in ten lie within its 0.3."""
    return [
        _check("dee_prob < 0.1", 0.1, is_false[dee_prob < np.float32(0.1)], paper=0.98),
        _check("dee_prob <= 0.3", 0.3, is_false[dee_prob <= np.float32(0.3)], paper=0.92),
        _check("any dee_prob", None, is_false[~np.isnan(dee_prob)]),
    ]


def _check(sources: str, below: float | None, is_false: Array, paper: float | None = None) -> TeamCheck:
    n, share, interval = len(is_false), None, None
    if n:
        share = float(is_false.mean())
        interval = [float(end) for end in wilson_interval(share, n)]
    return TeamCheck(sources=sources, below=below, inspected=n, false=share, interval=interval, paper=paper)


_SPLIT = np.float32(5.1)
#: The bins by their number in ``dee_bin``. 0 stands for a row that is in no map.
SN_BINS = {1: "S/N 4.8 to 5.1", 2: "S/N 5.1 and above"}
NO_SN = f"S/N unknown or below {SN_LIMIT}"
#: Three times the survey's larger bin.
MOST_ROWS = 2_000_000


@dataclass
class Points:
    """Spectra (n, 50), and their places in the maps: ``bin`` is 0 and ``xy`` NaN until they have one."""

    spectra: Array
    sn: Array
    bin: Array
    xy: Array

    @classmethod
    def unmapped(cls, spectra: Array, sn: Array) -> Points:
        """Points of which none has a place yet."""
        return cls(spectra, sn, np.zeros(len(sn), np.int16), np.full((len(sn), 2), np.nan, np.float32))


class BinSummary(TypedDict):
    """One bin's map, and how well it foretells the votes."""

    name: str
    rows: int
    voted: int
    #: The rows that were added to a saved map.
    placed: int
    auc: float | None
    auc_error: float | None


def beats_chance(summary: BinSummary) -> bool:
    """Whether a bin's held-out AUC lies two errors or more above 0.5."""
    auc, error = summary["auc"], summary["auc_error"]
    return auc is not None and error is not None and auc >= 0.5 + 2 * error


class DeeSummary(TypedDict):
    """What `dee_table` says of its result."""

    #: What the cut removes, and whether to trust it, in two sentences.
    answer: str
    bins: list[BinSummary]
    below_cut: int
    #: The number of rows with no ``dee_mean``, by cause.
    without: dict[str, int]
    #: How many voted ids are not among the sources.
    unknown_votes: int
    #: The team's checks of ``dee_mean``, and of ``dee_prob``.
    team: list[TeamCheck] | None
    team_dee_prob: list[TeamCheck] | None
    notes: list[str]


@dataclass
class Spread:
    """The result, row for row; a summary of each bin; and the rows with no ``dee_mean``, by cause."""

    mean: Array
    priority: Array
    bins: dict[int, BinSummary]
    without: dict[str, int]


def sn_bin(sn: Array) -> Array:
    """The number of each S/N's bin; 0 below the catalog's limit, and for NaN."""
    return (sn >= np.float32(SN_LIMIT)).astype(np.int16) + (sn >= _SPLIT)


def spread_votes(
    points: Points, dee_prob: Array, without: dict[str, int], seed: int, jobs: int | None, progress: Progress
) -> Spread:
    """Map the rows that have no place yet, filling in ``points``, and average the votes around each.

    ``without`` counts, by cause, the sources that were left out before.
    """
    if len(dee_prob) and np.isnan(dee_prob).all():
        raise InputError(f"None of the {len(dee_prob):,} sources has votes (-1 and blanks mean none).")
    if not 0 <= seed < 2**31:
        raise InputError(f"The seed must be 0 to {2**31 - 1}, not {seed}.")
    cores = startable_threads(allowed_cores(jobs))
    members, without = _members(points, dee_prob, without)
    unknown = np.full(len(dee_prob), np.nan, np.float32)
    spread = Spread(unknown, unknown.copy(), {}, without)
    iterations = 0

    def advance(steps: int) -> None:
        nonlocal iterations
        iterations += steps
        progress(iterations, ITERATIONS * len(members))

    for number, rows in members.items():
        placed = _map_bin(points, rows, seed, cores, advance)
        points.bin[rows] = number
        verdicts = consult(points.xy[rows], dee_prob[rows], cores)
        spread.mean[rows] = verdicts.mean
        spread.priority[rows] = verdicts.priority
        auc, error = held_out_auc(verdicts.held_out, dee_prob[rows]) or (None, None)
        voted = int(np.count_nonzero(~np.isnan(dee_prob[rows])))
        spread.bins[number] = BinSummary(
            name=SN_BINS[number], rows=len(rows), voted=voted, placed=placed, auc=auc, auc_error=error
        )
        if not beats_chance(spread.bins[number]):
            warn(
                f"at {SN_BINS[number]} the neighbours foretell the votes no better than chance: do not cut "
                f"on dee_mean"
            )
    return spread


def _map_bin(points: Points, rows: Array, seed: int, cores: int, advance: Callable[[int], None]) -> int:
    """Give each of one bin's ``rows`` a place. Returns how many were added to a map that was there."""
    old, new = rows[points.bin[rows] > 0], rows[points.bin[rows] == 0]
    if len(old) == 0:
        points.xy[new] = embed(points.spectra[new], seed, cores, advance)
        return 0
    if len(new):
        points.xy[new] = place(points.spectra[new], points.spectra[old], points.xy[old], cores)
    advance(ITERATIONS)
    return len(new)


def _members(
    points: Points, dee_prob: Array, left_out: dict[str, int]
) -> tuple[dict[int, Array], dict[str, int]]:
    """The rows of each bin that can be mapped, and the number of the other rows, by cause."""
    mappable, faulty = _screen(points)
    without = left_out | faulty
    bins = np.where(mappable, sn_bin(points.sn), points.bin)
    members = {}
    for number, name in SN_BINS.items():
        rows = np.flatnonzero(bins == number)
        if len(rows) > MOST_ROWS:
            raise InputError(
                f"{len(rows):,} rows are at {name}; the limit is {MOST_ROWS:,}. Select the LAE candidates."
            )
        if 0 < len(rows) < FEWEST_ROWS:
            without[f"fewer than {FEWEST_ROWS} spectra at {name}"] = len(rows)
        elif len(rows) and np.count_nonzero(~np.isnan(dee_prob[rows])) < NEIGHBOURS:
            without[f"fewer than {NEIGHBOURS} voted sources at {name}"] = len(rows)
        elif len(rows):
            members[number] = rows
    causes = "; ".join(f"{n:,} with {cause}" for cause, n in without.items())
    if not members:
        raise InputError(f"No map can be made. The rows are: {causes or 'none'}.")
    if causes:
        warn(f"rows with no dee_mean: {causes}")
    return members, without


def _screen(points: Points) -> tuple[Array, dict[str, int]]:
    """The mask of the new points that can be mapped, and the number of the others, by cause."""
    with np.errstate(invalid="ignore"):
        span = np.ptp(points.spectra, axis=1)
    faults = {
        NO_SN: sn_bin(points.sn) == 0,
        "spectrum missing or not finite": ~(span < 1e15),
        "spectrum constant": span == 0,
    }
    sound, without = drop_by_reason(faults, among=points.bin == 0)
    # Two detections cannot share their noise, and t-SNE would make an island of such copies.
    is_copy = _copies(points.spectra, np.flatnonzero(sound))
    sound, copies = drop_by_reason({"spectrum identical to another": is_copy}, among=sound)
    return sound, without | copies


def _copies(spectra: Array, rows: Array) -> Array:
    """The mask of those of ``rows`` that are identical to another."""
    # One bin rules out nearly all, so that few whole spectra are copied and sorted.
    middle = spectra.shape[1] // 2
    for bins in (slice(middle, middle + 1), slice(None)):
        values = np.ascontiguousarray(spectra[rows, bins])
        _, group, counts = np.unique(
            values.view(f"V{values.shape[1] * 4}")[:, 0], return_inverse=True, return_counts=True
        )
        rows = rows[counts[group] > 1]
    return np.isin(np.arange(len(spectra)), rows)
