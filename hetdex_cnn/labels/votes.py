"""``dee_prob``: counted from a Zooniverse export, or read from a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.arrays import match, take
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import require_file
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.labels.counting import KEEP, Tally, tally
from hetdex_cnn.labels.export import read_export
from hetdex_cnn.tableio.overwrite import check_table_output
from hetdex_cnn.tableio.write import write_table

if TYPE_CHECKING:
    from astropy.table import Table

    from hetdex_cnn.tableio.table import UserTable


FEWEST_VOTES = 10
#: The share of "keep" votes, under the names that the collaboration's files give it.
DEE_PROB_NAMES = ("dee_prob", "rf_number", "prob")


def read_dee_prob(table: UserTable, detectid: Array) -> tuple[Array, int]:
    """``dee_prob`` for each id, NaN where it has none; and how many voted ids are not among them.

    -1 and blanks mean no votes. Upstream's files repeat ids, and the mean of their values is taken.
    """
    ids = table.ids()
    values = table.measured(*DEE_PROB_NAMES)
    voted = ~(np.isnan(values) | (values == -1))
    wrong = voted & ~((values >= 0) & (values <= 1))
    if wrong.any():
        row = wrong.argmax()
        raise InputError(
            f"{table.origin}: dee_prob is {values[row]:g} for detectid {ids[row]}; expected 0 to 1, or -1."
        )
    distinct, group, count = np.unique(ids[voted], return_inverse=True, return_counts=True)
    if len(distinct) < voted.sum():
        warn(f"{table.origin}: {(count > 1).sum()} ids are repeated, and get the mean of their votes")
    means = (np.bincount(group, values[voted], len(distinct)) / count).astype(np.float32)
    return take(means, match(detectid, distinct)), int(np.count_nonzero(match(distinct, detectid) < 0))


def ids_with_votes(table: UserTable) -> Array:
    """The ids that ``n_votes`` gives any vote, even too few for a ``dee_prob``; none, without that column."""
    ids = table.ids()
    return ids[table.measured("n_votes") > 0] if table.find("n_votes") else ids[:0]


class Counted(NamedTuple):
    """What `count_votes` returns, before it is made a Table."""

    columns: dict[str, Array]
    provenance: dict[str, Any]
    tally: Tally


def count_votes(
    export: PathLike,
    output: PathLike | None = None,
    *,
    workflow: str | int | None = None,
    task: str | None = None,
    id_key: str | None = None,
    keep: str | Sequence[str] = KEEP,
    throwback: str | Sequence[str] | None = None,
    min_votes: int = FEWEST_VOTES,
    unfinished: bool = False,
    overwrite: bool = False,
) -> Table:
    """Count ``dee_prob``, the share of "keep" votes, in a Zooniverse classification export.

    Each volunteer's first vote on a detection counts.

    Parameters
    ----------
    export : path
        The CSV file, which may be gzipped.
    output : path, optional
        A table to write.
    workflow : str or int, optional
        Its name or id. The default is Dark Energy Explorers' own, or the only one in the export.
    task : str, optional
        The key, such as ``"T1"``, or the wording of the question that gives the verdict. The default is
        the question that has the ``keep`` answers.
    id_key : str, optional
        The key of ``subject_data`` that holds the detectid. By default ``detectid``, else an image's name.
    keep : str or list of str
        The answers that keep a source, exactly as exported.
    throwback : str or list of str, optional
        The answers that reject it; all others are then dropped. Needed if more than one answer does not keep.
    min_votes : int
        A source with fewer votes is left out.
    unfinished : bool
        Give such a source a row too, with NaN for ``dee_prob``. `dee_table` then knows that it has votes.
    overwrite : bool
        Replace ``output`` if it exists.

    Returns
    -------
    astropy.table.Table
        ``detectid``, ``dee_prob`` and ``n_votes``. ``meta["answers"]`` counts each answer, and
        ``meta["dropped"]`` the votes that were not used, by reason.

    Examples
    --------
    >>> votes = hetdex_cnn.count_votes("demo/classifications.csv")
    >>> votes.colnames
    ['detectid', 'dee_prob', 'n_votes']
    >>> sorted(votes.meta["answers"])
    ['Keep this Galaxy', 'Throwback']
    """
    from astropy.table import Table

    counted = count(export, output, workflow, task, id_key, keep, throwback, min_votes, unfinished, overwrite)
    meta = {**counted.provenance, "answers": counted.tally.answers, "dropped": counted.tally.dropped}
    return Table(counted.columns, meta=meta)


def count(
    export: PathLike,
    output: PathLike | None,
    workflow: str | int | None,
    task: str | None,
    id_key: str | None,
    keep: str | Sequence[str],
    throwback: str | Sequence[str] | None,
    min_votes: int,
    unfinished: bool,
    overwrite: bool,
) -> Counted:
    """`count_votes` on plain arrays. The command calls this, since astropy's import would double its time."""
    target = None if output is None else check_table_output(output, overwrite, [export])
    keeping, rejecting = _answers(keep) or [KEEP], _answers(throwback)
    if both := set(keeping) & set(rejecting):
        raise InputError(f"{both.pop()!r} is given both as `keep=` and as `throwback=`.")
    rows = read_export(require_file(export), id_key)
    votes = tally(rows, None if workflow is None else str(workflow), task, keeping, rejecting)
    enough = votes.n_votes >= min_votes
    if not enough.any():
        raise InputError(f"No source in {export} has {min_votes} votes; the most is {votes.n_votes.max()}.")
    if not enough.all():
        votes.dropped["too few votes"] = int(votes.n_votes[~enough].sum())
    listed = enough | unfinished
    columns = {
        "detectid": votes.detectid[listed],
        "dee_prob": np.where(enough, votes.n_keep / votes.n_votes, np.nan)[listed].astype("f4"),
        "n_votes": votes.n_votes[listed],
    }
    options: dict[str, Any] = {"export": export, "workflow": workflow, "task": task, "id_key": id_key}
    options |= {"keep": keep, "throwback": throwback, "min_votes": min_votes, "unfinished": unfinished}
    record = provenance(options, simulated=rows.simulated)
    if target:
        write_table(columns, target, record)
    return Counted(columns, record, votes)


def _answers(given: str | Sequence[str] | None) -> list[str]:
    if given is None:
        return []
    return [str(answer).strip() for answer in ([given] if isinstance(given, str | int) else given)]
