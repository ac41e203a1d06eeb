"""From votes and a catalog to a table of ``dee_mean``."""

from __future__ import annotations

import logging
import os
from contextlib import ExitStack
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, PathLike, Progress, no_progress
from hetdex_cnn.column_names import DEE_MEAN
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.dee.inputs import Lines, open_lines
from hetdex_cnn.dee.maps import SavedMap, read_map, write_map
from hetdex_cnn.dee.neighbours import CUT, team_agreement
from hetdex_cnn.dee.statistic import Points, spread_votes
from hetdex_cnn.errors import InputError
from hetdex_cnn.labels.votes import read_dee_prob
from hetdex_cnn.provenance import provenance
from hetdex_cnn.survey.constants import SN_LIMIT, redshift
from hetdex_cnn.survey.spectra import BINS
from hetdex_cnn.tableio.read import read_table
from hetdex_cnn.tableio.write import write_table
from hetdex_cnn.util.arrays import match, take
from hetdex_cnn.util.outputs import new_folder
from hetdex_cnn.workflows.outputs import check_output, check_table_output

log = logging.getLogger(__name__)

VOTE_NEXT = 1000


def _require_same_spectra(saved: SavedMap, lines: Lines, path: object) -> None:
    kind, at = lines.stores[0].kind, match(lines.detectid, saved.detectid)
    if saved.facts["spectra"] != kind:
        raise InputError(f"{path} is a map of /{saved.facts['spectra']}, which cannot be mixed with /{kind}.")
    known = np.flatnonzero(at >= 0)
    sample = known[:: len(known) // 50 + 1]
    differ = np.abs(lines.spectra(sample) - saved.points.spectra[at[sample]]).max(axis=1) > 0
    if differ.any() or saved.facts["simulated"] != lines.simulated:
        raise InputError(f"{path} was made from other spectra than these. Name another map.")


def _points(lines: Lines, saved: SavedMap | None, progress: Progress) -> tuple[Array, Points]:
    """Each id once: those of the saved map, whose votes count even if unselected, then the rest."""
    distinct, first = np.unique(lines.detectid, return_index=True)
    new = first if saved is None else first[match(distinct, saved.detectid) < 0]
    spectra = np.full((len(new), BINS), np.nan, np.float32)
    wanted = lines.sn[new] >= np.float32(SN_LIMIT)
    spectra[wanted] = lines.spectra(new[wanted], progress)
    points = Points.unmapped(spectra, lines.sn[new])
    if saved is None:
        return lines.detectid[new], points
    both = [
        np.concatenate(pair) for pair in zip(vars(saved.points).values(), vars(points).values(), strict=True)
    ]
    return np.r_[saved.detectid, lines.detectid[new]], Points(*both)


def dee_table(
    source: Any,
    votes: Any,
    output: PathLike | None = None,
    *,
    map: PathLike | None = None,
    report: PathLike | None = None,
    team: Any = None,
    seed: int = 0,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **selection: Any,
) -> Any:
    """A Table of ``dee_mean``, map coordinates and vote priorities, with a row for each selected id.

    ``meta["summary"]`` holds each bin's held-out AUC, and counts the rows with no value.

    Parameters
    ----------
    votes
        A table of ``detectid`` and ``dee_prob``.
    map
        Where the map is kept. If it exists it is used: new votes count, and new detections are placed
        in it without refitting.
    report
        A folder for ``report.html``, the paper's figures 3 to 5, and ``vote_next.csv``.
    team
        A table of ``detectid`` and the team's ``vis_class``, to check the cut against.
    """
    from astropy.table import Table

    target = None if output is None else check_table_output(output, overwrite, [source, votes, team, map])
    folder = None if report is None else check_output(report, overwrite, folder=True)
    saved = read_map(map) if map is not None and os.path.exists(map) else None
    map_path = None if map is None else check_output(map, saved is not None)
    if map_path and map_path in (target, folder):
        raise InputError("--map needs a name of its own, or the other output would replace it.")
    if saved:
        log.info("%s is used as it is, without refitting", map)
    ballots, inspected = read_table(votes), None if team is None else read_table(team)
    with ExitStack() as stack:
        lines = open_lines(source, Selection(**selection), stack)
        if inspected:
            vis_class = take(inspected.numbers("vis_class"), match(lines.detectid, inspected.ids()))
        if saved:
            _require_same_spectra(saved, lines, map)
        ids, points = _points(lines, saved, progress)
    dee_prob, unknown = read_dee_prob(ballots, ids)
    if unknown:
        log.warning("%s voted ids are not among the sources, so their votes are not used", f"{unknown:,}")
    spread = spread_votes(points, dee_prob, seed, jobs, progress)
    options = {"source": source, "votes": votes, "map": map, "seed": seed, **selection}
    facts = provenance(options, simulated=lines.simulated)
    if map_path and (saved is None or set(spread.bins) - set(np.unique(saved.points.bin).tolist())):
        write_map(map_path, ids, points, {**facts, "spectra": lines.stores[0].kind})

    columns = {
        DEE_MEAN: spread.mean,
        "dee_x": points.xy[:, 0],
        "dee_y": points.xy[:, 1],
        "dee_bin": points.bin,
    }
    columns |= {"dee_prob": dee_prob, "vote_priority": spread.priority}
    at = match(lines.detectid, ids)
    table = Table(
        {"detectid": lines.detectid, **{name: values[at] for name, values in columns.items()}}, meta=facts
    )
    if target:
        write_table(table, target)
    mean = spread.mean[at]
    table.meta["summary"] = summary = {
        "bins": list(spread.bins.values()),
        "below_cut": int(np.count_nonzero(mean < np.float32(CUT))),
        "without": dict(spread.without),
        "unknown_votes": unknown,
        "team": team_agreement(mean, vis_class) if inspected else None,
    }
    if folder:
        from hetdex_cnn.report.dee import write_dee_report

        best = np.argsort(-spread.priority[at], kind="stable")[
            : min(VOTE_NEXT, np.isfinite(spread.priority[at]).sum())
        ]
        with new_folder(folder) as partial:
            write_table(table["detectid", DEE_MEAN, "vote_priority"][best], partial / "vote_next.csv")
            write_dee_report(partial, table, redshift(lines.wave), summary)
    return table
