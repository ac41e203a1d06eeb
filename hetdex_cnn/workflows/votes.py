"""``dee_prob`` from a Zooniverse export."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.aliases import PathLike
from hetdex_cnn.errors import InputError
from hetdex_cnn.labels.votes import FEWEST_VOTES, KEEP, THROWBACK, WORKFLOW, _Tally
from hetdex_cnn.provenance import provenance
from hetdex_cnn.tableio.text import plain
from hetdex_cnn.tableio.write import write_table
from hetdex_cnn.util.arrays import first_few, run_starts
from hetdex_cnn.util.files import require_file
from hetdex_cnn.workflows.outputs import check_table_output


def count_votes(
    export: PathLike,
    output: PathLike | None = None,
    *,
    workflow: str | int | None = None,
    id_key: str | None = None,
    keep: str = KEEP,
    min_votes: int = FEWEST_VOTES,
    overwrite: bool = False,
) -> Any:
    """``dee_prob``, the share of "keep" votes, from a Zooniverse classification export.

    Each volunteer's first vote on a detection counts. ``workflow`` is a name or an id; the default is
    Dark Energy Explorers' own, or the only one in the export. Returns a Table of ``detectid``,
    ``dee_prob`` and ``n_votes``; ``meta["dropped"]`` counts the other votes by reason.
    """
    from astropy.table import Table

    target = None if output is None else check_table_output(output, overwrite, [export])
    require_file(export)
    tally = _Tally(Path(export), str(workflow or WORKFLOW), id_key, keep)
    if len(tally.kept) == 0 and tally.dropped["another workflow"] == tally.dropped.total():
        if workflow is not None or len(tally.workflows) > 1:
            raise InputError(
                f"Name one of its workflows with --workflow: {first_few(sorted(tally.workflows), 9)}."
            )
        tally = _Tally(Path(export), None, id_key, keep)
    if len(tally.kept) + tally.dropped["another answer"] == 0:
        causes = ", ".join(f"{n:,} {reason}" for reason, n in tally.dropped.items() if n) or "it has no rows"
        raise InputError(
            f"{export} holds no usable vote ({causes}). --id-key names the key that holds the detectid."
        )
    if (
        not tally.kept.any()
        and set(map(plain, tally.answers)) != {plain(THROWBACK)}
        or tally.dropped["another answer"] > len(tally.kept) / 10
    ):
        raise InputError(
            f"Say with --keep which of these answers keeps a source: {first_few(sorted(tally.answers))}."
        )

    subject, volunteer, kept = tally.subject, tally.volunteer, tally.kept
    order = np.lexsort((volunteer, subject))
    first = order[np.r_[True, (np.diff(subject[order]) != 0) | (np.diff(volunteer[order]) != 0)]]
    starts = run_starts(subject[first])
    votes, keeps = np.diff(starts, append=len(first)), np.add.reduceat(kept[first], starts)
    enough = votes >= min_votes
    if not enough.any():
        raise InputError(f"No source in {export} has {min_votes} votes; the most is {votes.max()}.")
    tally.dropped.update({"repeated": len(order) - len(first), "too few votes": int(votes[~enough].sum())})
    columns = {"detectid": subject[first[starts]], "dee_prob": (keeps / votes).astype("f4"), "n_votes": votes}
    options = {"export": export, "workflow": workflow, "id_key": id_key, "keep": keep, "min_votes": min_votes}
    table = Table(columns, meta=provenance(options, simulated=False))[enough]
    if target:
        write_table(table, target)
    table.meta["dropped"] = dict(+tally.dropped)
    return table
