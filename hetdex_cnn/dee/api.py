"""From votes and spectra to ``dee_mean``: for a catalog, and for arrays in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np

from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Progress, TableLike, no_progress
from hetdex_cnn.core.arrays import match, take
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import user_path
from hetdex_cnn.core.notes import Note, collecting, tell, warn
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.status import DEE_MEAN
from hetdex_cnn.cutouts.inputs import Rows, Selection
from hetdex_cnn.dee.inputs import Lines, read_lines, read_public_lines
from hetdex_cnn.dee.maps import all_points, read_map, write_map
from hetdex_cnn.dee.statistic import (
    CUT,
    DeeSummary,
    Points,
    Spread,
    beats_chance,
    check_dee_mean,
    check_dee_prob,
    spread_votes,
)
from hetdex_cnn.labels.team import Classes, TeamLabels, meaning_of, open_team, read_team
from hetdex_cnn.labels.votes import DEE_PROB_NAMES, ids_with_votes, read_dee_prob
from hetdex_cnn.survey.catalog import open_catalog
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.tableio.cells import MISSING
from hetdex_cnn.tableio.overwrite import OutputFolder, check_output, check_table_output
from hetdex_cnn.tableio.read import each_table
from hetdex_cnn.tableio.write import write_table

if TYPE_CHECKING:
    from astropy.table import Table
    from numpy.typing import ArrayLike

    from hetdex_cnn.tableio.table import UserTable


#: How many sources ``vote_next.csv`` lists.
VOTE_NEXT = 1000
_REPORT_FILES = ["vote_next.csv", "figures/maps.pdf"]
_ALREADY_CUT = (
    "the public spectra are of sources that already pass p_cnn and p_conf of 0.5, so the map lacks most "
    "false candidates: its dee_mean is not comparable with the whole catalog's, nor with the cut of 0.2"
)


def dee_table(
    source: Input,
    votes: TableLike,
    output: PathLike | None = None,
    *,
    spectra: PathLike | None = None,
    map: PathLike | None = None,
    report: PathLike | None = None,
    team: TableLike | Sequence[TableLike] | None = None,
    real_classes: Classes = None,
    false_classes: Classes = None,
    detectid: Ids = None,
    seed: int = 0,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Table:
    """Spread volunteers' votes over a catalog, as the ``dee_mean`` of House et al. 2024.

    Parameters
    ----------
    source : path or table
        A catalog of LAE candidates, a detection file, or stored cutouts that hold 1D spectra.
    votes : table
        ``detectid`` and ``dee_prob``.
    output : path, optional
        A table to write.
    spectra : path, optional
        The public release's ``hetdex_sc2_spec`` file, in place of the detection files. ``source`` is then a
        catalog with ``wave`` and ``sn``, such as ``hetdex_sc2_detinfo``.
    map : path, optional
        Where the map is kept. If it exists it is used: new votes count, and new detections are placed
        in it without refitting. It is refused if its sources' spectra or S/N have changed.
    report : path, optional
        A folder for ``report.html``, the paper's figures 3 to 5, and ``vote_next.csv``.
    team : table or list of tables, optional
        The team's verdicts, to check ``dee_mean`` and ``dee_prob`` against.
    real_classes, false_classes : list of int, optional
        What ``vis_class`` means, if those files are not from today's ``cls`` widget.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
    seed : int
        The same seed and ``jobs`` give the same map on one machine.
    overwrite : bool
        Replace ``output`` and ``report`` if they exist.
    jobs : int, optional
        Cores to use. The default is all that are allowed.
    progress : callable, optional
        Called with the work done and its total: for reading the spectra, then for the maps.

    Returns
    -------
    astropy.table.Table
        ``detectid``, ``dee_mean``, ``dee_x``, ``dee_y``, ``dee_bin``, ``dee_prob`` and ``vote_priority``,
        for each selected row. ``meta["summary"]`` holds the answer in words, each bin's held-out AUC, the
        team's checks, the number of rows with no value, and notes.

    Examples
    --------
    >>> votes = hetdex_cnn.count_votes("demo/classifications.csv")
    >>> means = hetdex_cnn.dee_table("demo/source_catalog.fits", votes, root="demo", where="sn > 5.5", jobs=1)
    >>> means.colnames[:2]
    ['detectid', 'dee_mean']
    """
    from astropy.table import Table

    selection = Selection.of(detectid, rows)
    inputs = [source, votes, spectra, selection, *each_table(team)]
    target = None if output is None else check_table_output(output, overwrite, [*inputs, map])
    folder = (
        None
        if report is None
        else OutputFolder(report, overwrite, _REPORT_FILES, inputs=[*inputs, map, output])
    )
    saved = read_map(user_path(map)) if map is not None and user_path(map).exists() else None
    map_path = None if map is None else check_output(map, saved is not None, inputs=inputs)
    if map_path and map_path in (target, folder and folder.path):
        raise InputError("`map=` needs a name of its own, or the other output would replace it.")
    vote_table = open_catalog(votes)
    vote_table.require(*DEE_PROB_NAMES)
    with collecting() as notes:
        team_files = open_team(team)
        verdicts = read_team(team_files, meaning_of(real_classes, false_classes)) if team_files else None

        if spectra is None:
            lines = read_lines(source, selection, progress)
        else:
            lines = read_public_lines(source, spectra, selection, progress)
            warn(_ALREADY_CUT)
        if saved:
            saved.require_unchanged(lines)
            tell(f"the map {map} is used as it is, without refitting")
        ids, points = all_points(lines, saved)
        dee_prob, unknown = read_dee_prob(vote_table, np.concatenate([ids, lines.detectid]))
        mapped_votes, own_votes = np.split(dee_prob, [len(ids)])
        if unknown:
            warn(f"{unknown:,} voted ids are not among the sources, so their votes are not used")
        spread = spread_votes(points, mapped_votes, lines.without, seed, jobs, progress)
        columns = _columns(lines.detectid, own_votes, match(lines.detectid, ids), points, spread)
        summary = _summary(columns, spread, unknown, verdicts)
    summary["answer"] = _answer(summary, columns[DEE_MEAN], is_public=spectra is not None)
    summary["notes"] = [str(note) for note in notes]

    options = {"source": source, "votes": votes, "spectra": spectra, "map": map, "seed": seed}
    options |= vars(selection)
    if map_path and (saved is None or set(spread.bins) - set(np.unique(saved.points.bin).tolist())):
        record = provenance(options, simulated=lines.simulated, stored_as="map", spectra=lines.kind)
        write_map(map_path, ids, points, record)
    table = Table(columns, meta=provenance(options, simulated=lines.simulated))
    if target:
        write_table(table, target)
    table.meta["summary"] = summary
    if folder:
        _write_report(folder, table, _vote_next(table, lines, vote_table), lines.wave, notes)
    return table


def _columns(detectid: Array, dee_prob: Array, at: Array, points: Points, spread: Spread) -> dict[str, Array]:
    """The result's columns. ``at`` is each id's index among the points, or -1."""
    return {
        "detectid": detectid,
        DEE_MEAN: take(spread.mean, at),
        "dee_x": take(points.xy[:, 0], at),
        "dee_y": take(points.xy[:, 1], at),
        "dee_bin": take(points.bin, at, 0),
        "dee_prob": dee_prob,
        "vote_priority": take(spread.priority, at),
    }


def _summary(
    columns: dict[str, Array], spread: Spread, unknown_votes: int, verdicts: TeamLabels | None
) -> DeeSummary:
    """All of the summary but its answer and its notes."""
    summary = DeeSummary(
        answer="",
        bins=list(spread.bins.values()),
        below_cut=int(np.count_nonzero(columns[DEE_MEAN] < np.float32(CUT))),
        without=spread.without,
        unknown_votes=unknown_votes,
        team=None,
        team_dee_prob=None,
        notes=[],
    )
    if verdicts is not None:
        at = match(verdicts.detectid, columns["detectid"])
        if not (at >= 0).any():
            warn("the team has reviewed none of these sources")
        rows, is_false = at[at >= 0], verdicts.label[at >= 0] == 0
        summary["team"] = check_dee_mean(columns[DEE_MEAN][rows], is_false)
        summary["team_dee_prob"] = check_dee_prob(columns["dee_prob"][rows], is_false)
    return summary


def _answer(summary: DeeSummary, mean: Array, is_public: bool) -> str:
    """What the cut removes; then whether the maps mean anything, and what the team makes of the cut."""
    below, mapped = summary["below_cut"], int(np.isfinite(mean).sum())
    caveat = ", but is not meant for the public spectra" if is_public else ""
    removed = (
        f"The cut at dee_mean {CUT} removes {below:,} of {mapped:,} mapped sources "
        f"({below / max(mapped, 1):.1%}){caveat}."
    )
    if at_chance := [one["name"] for one in summary["bins"] if not beats_chance(one)]:
        where = " or at ".join(at_chance)
        return f"{removed} Do not use it at {where}, where the map foretells the votes no better than chance."
    team = "; no verdict of the team checks the cut" if below else ""
    for check in summary["team"] or ():
        if check["below"] == CUT and check["inspected"]:
            team = (
                f"; the team calls {check['false']:.0%} of the {check['inspected']:,} that it inspected "
                f"below the cut false (House et al.: {check['paper']:.0%})"
            )
    return f"{removed} The map foretells the votes better than chance{team}."


def _write_report(
    folder: OutputFolder, table: Table, vote_next: Table, wave: Array, notes: Sequence[Note]
) -> None:
    from hetdex_cnn.dee.report import write_dee_report

    with folder.writing() as partial:
        write_table(vote_next, partial / "vote_next.csv")
        write_dee_report(partial, table, redshift(wave), notes)


def _vote_next(table: Table, lines: Lines, votes: UserTable) -> Table:
    """The sources whose votes would help most, each once, less those that are known to have any."""
    priority = np.asarray(table["vote_priority"])
    rows = np.unique(lines.detectid, return_index=True)[1]
    voted = np.concatenate([lines.detectid[lines.has_votes], ids_with_votes(votes)])
    rows = rows[np.isfinite(priority[rows]) & ~np.isin(lines.detectid[rows], voted)]
    best = rows[np.argsort(-priority[rows], kind="stable")[:VOTE_NEXT]]
    return table["detectid", DEE_MEAN, "vote_priority"][best]


def dee_mean(
    spectra: ArrayLike,
    dee_prob: ArrayLike,
    sn: ArrayLike,
    *,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> Array:
    """The mean ``dee_prob`` of each source's 50 nearest voted neighbours in a t-SNE map of the spectra.

    Sources of S/N 4.8 to 5.1, and those above, are mapped apart. A source's own vote counts.

    Parameters
    ----------
    spectra : array, (N, 50)
        The bins about each line, in any one unit.
    dee_prob : array, (N,)
        The share of "keep" votes; NaN or -1 where there are none.
    sn : array, (N,)
        The lines' S/N.
    seed : int
        The same seed and ``jobs`` give the same result on one machine.
    jobs : int, optional
        Cores to use. The default is all that are allowed.
    progress : callable, optional
        Called with the iterations done and their total.

    Returns
    -------
    numpy.ndarray, (N,) float32
        NaN, with a logged count, below S/N 4.8, for a blank, repeated or non-finite spectrum, and in a bin
        with too few rows or votes.

    Examples
    --------
    >>> is_bright = np.arange(120) % 2
    >>> spectra = np.random.default_rng(0).normal(size=(120, 50)) + 3 * is_bright[:, None]
    >>> mean = hetdex_cnn.dee_mean(spectra, is_bright, np.full(120, 6.0), jobs=1)
    >>> bool(np.all((mean > 0.5) == is_bright))
    True
    """
    fluxes, votes, line_sn = (_as_float32(values) for values in (spectra, dee_prob, sn))
    if fluxes.ndim != 2 or fluxes.shape[1] < 2 or not votes.shape == line_sn.shape == fluxes.shape[:1]:
        raise InputError(
            f"Expected shapes (N, 50), (N,) and (N,), not {fluxes.shape}, {votes.shape} and {line_sn.shape}."
        )
    votes = np.where((votes == -1) | (votes == MISSING), np.float32(np.nan), votes)
    if (wrong := (votes < 0) | (votes > 1)).any():
        raise InputError(
            f"dee_prob is {votes[wrong][0]:g} in row {wrong.argmax()}; expected 0 to 1, -1 or NaN."
        )
    return spread_votes(Points.unmapped(fluxes, line_sn), votes, {}, seed, jobs, progress).mean


def _as_float32(values: ArrayLike) -> Array:
    with np.errstate(over="ignore"):
        return np.array(np.ma.filled(np.ma.asarray(values, np.float32), np.nan), order="C")
