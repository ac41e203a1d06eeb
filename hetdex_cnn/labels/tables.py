"""Tables of labels, as training, calibration and evaluation take them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hetdex_cnn.core.aliases import Array, TableLike
from hetdex_cnn.core.arrays import first_few, match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.labels.team import (
    PICKED_BY,
    PICKS,
    RANDOM,
    UNKNOWN_PICK,
    Classes,
    is_team_file,
    meaning_of,
    read_picks,
    read_team,
)
from hetdex_cnn.labels.votes import DEE_PROB_NAMES, read_dee_prob
from hetdex_cnn.survey.catalog import open_catalog
from hetdex_cnn.tableio.table import UserTable

#: The column that is 1 where `label` chose a row because it was clear. Unlike a keyword, it survives CSV.
BY_EYE = "chosen_by_eye"
#: The columns of `remeasure`'s table that hold its evidence.
REPEAT_SN, REPEAT_DEPTH = "repeat_sn", "repeat_depth"

Kind = Literal["truth", "follow-up", "labels", "votes", "team", "rules", "repeats"]
_MEANINGS: dict[Kind, str] = {
    "truth": "the simulator's truth",
    "follow-up": "a complete follow-up",
    "labels": "the given labels",
    "votes": "volunteers' votes",
    "team": "the team's verdicts",
    "rules": "labels from votes and counterparts",
    "repeats": "measurements on other nights",
}
#: The simulator's families of real lines.
_LINES = (b"lae", b"oii")
#: Why rows are no fair sample of the catalog, by how they were picked.
_UNFAIR = {
    "doubtful": "picked as doubtful",
    "range": "picked from a range of scores",
    "list": "picked from a list",
    BY_EYE: "chosen by eye",
}


@dataclass
class Labels:
    """Distinct, rising ids, each with its label and its row of ``table``."""

    table: UserTable
    detectid: Array
    #: NaN for repeats, which label no single row.
    label: Array
    row: Array
    kind: Kind
    #: For each id, one of `PICKS`, or `BY_EYE`.
    picked_by: Array

    @property
    def meaning(self) -> str:
        """What the labels are, as a phrase for reports."""
        return _MEANINGS[self.kind]

    @property
    def may_calibrate(self) -> Array:
        """The mask of the rows that were not picked for their score or their looks."""
        return np.isin(self.picked_by, (RANDOM, UNKNOWN_PICK))

    @property
    def why_not_calibrate(self) -> str | None:
        """How many rows may not calibrate, and why; None if all may."""
        counts = {why: np.count_nonzero(self.picked_by == pick) for pick, why in _UNFAIR.items()}
        return "; ".join(f"{n:,} were {why}" for why, n in counts.items() if n) or None

    def column(self, name: str) -> Array:
        """A column of the table, for each id."""
        return self.table.measured(name)[self.row]

    @property
    def visit_group(self) -> Array | None:
        """For repeats: a number that rows share if they must be held out together."""
        name = self.table.find("visit_group", "shotid") if self.kind == "repeats" else None
        return None if name is None else self.table.ids(name)[self.row]

    def declared_complete(self) -> Labels:
        """The same, as the user declares them: every row of a random sample was found to be real or false."""
        if self.kind not in ("labels", "truth"):
            raise InputError(
                f"`complete=True` is for a follow-up, and {self.table.origin} holds {self.meaning}."
            )
        if undecided := len(np.unique(self.table.ids())) - len(self.detectid):
            raise InputError(
                f"{undecided:,} rows of {self.table.origin} have no label, so it is no complete follow-up. "
                f"Without `complete=True`, it gives agreement with its labels."
            )
        return dataclasses.replace(self, kind="follow-up")

    def for_calibration(self) -> Labels:
        """Only the rows that may calibrate. If there are none, the labels are refused."""
        fair = self.may_calibrate
        if not fair.any():
            raise InputError(
                f"The labels of {self.table.origin} are no fair sample of a catalog, and cannot calibrate: "
                f"{self.why_not_calibrate}. Use a random sample, or the whole table of `hetdex-cnn votes`."
            )
        if not fair.all():
            warn(f"{self.table.origin}: some labels do not calibrate: {self.why_not_calibrate}")
        if self.kind == "team" and UNKNOWN_PICK in self.picked_by:
            warn(f"{self.table.origin} does not say how its rows were picked: they are taken as random")
        columns = {name: getattr(self, name)[fair] for name in ("detectid", "label", "row", "picked_by")}
        return dataclasses.replace(self, **columns)


def read_labels(
    source: TableLike, *, soft: bool = False, real_classes: Classes = None, false_classes: Classes = None
) -> Labels:
    """A table with a column ``label``, or a team's file with ``vis_class``.

    ``label`` is 1 or 0, and blank or -1 where there is none. With ``soft`` it may lie between, and
    ``dee_prob`` may stand in for it. The table of `remeasure` is a kind of labels too.
    """
    table, meaning = open_catalog(source), meaning_of(real_classes, false_classes)
    ids = table.ids()
    kind: Kind
    if is_team_file(table):
        team = read_team([table], meaning)
        at = match(ids, team.detectid)
        label = np.where(at >= 0, team.label[at], np.float32(np.nan))
        kind, picked_by = "team", team.picked_by[at]
    elif meaning is not None:
        raise InputError(f"{table.origin} is not a file of vis_class, so `real_classes=` has no use with it.")
    elif table.find(REPEAT_SN) and not table.find("label"):
        rows = _repeated_rows(table, ids)
        unknown = np.full(len(rows), np.nan, np.float32)
        return Labels(table, ids[rows], unknown, rows, "repeats", np.full(len(rows), RANDOM))
    elif soft and not table.find("label") and table.find(*DEE_PROB_NAMES):
        label = read_dee_prob(table, ids)[0]
        kind, picked_by = "votes", _picked_by(table)
    else:
        label = table.measured("label")
        kind, picked_by = _kind(table), _picked_by(table)
    rows = _labelled_rows(table.origin, ids, label, soft)
    return Labels(table, ids[rows], label[rows], rows, kind, picked_by[rows])


def _repeated_rows(table: UserTable, ids: Array) -> Array:
    """The rows of a table of repeats that have a measurement, by rising id."""
    rows = np.flatnonzero(np.isfinite(table.measured(REPEAT_SN)) & (table.measured(REPEAT_DEPTH) > 0))
    if len(rows) < len(ids):
        warn(f"{table.origin}: {len(ids) - len(rows):,} rows have no measurement, and are left out")
    if len(rows) >= 100 and table.measured(REPEAT_SN)[rows].min() >= 0:
        raise InputError(
            f"{table.origin} has no {REPEAT_SN} below 0, so it has been cut on that. Give the whole table of "
            "`hetdex-cnn remeasure`."
        )
    return rows[np.unique(ids[rows], return_index=True)[1]]


def _kind(table: UserTable) -> Kind:
    """What a column ``label`` holds, by the marks that `simulate` and `label` leave."""
    if not table.find(BY_EYE):
        # A user may have changed the simulator's labels, to try a follow-up. Its families then tell.
        is_true = table.meta.get("simulated") and (
            not table.find("family")
            or not np.any(np.isin(table.text("family", lower=True), _LINES) & (table.measured("label") == 0))
        )
        return "truth" if is_true else "labels"
    reasons = table.strings("reason") if table.find(PICKED_BY) and table.find("reason") else None
    return "team" if reasons is not None and (np.char.find(reasons, "team") >= 0).all() else "rules"


def _picked_by(table: UserTable) -> Array:
    picked_by = np.array(PICKS)[read_picks(table)]
    if not table.find(BY_EYE):
        return picked_by
    return np.where(
        (table.numbers(BY_EYE) != 0) & np.isin(picked_by, (RANDOM, UNKNOWN_PICK)), BY_EYE, picked_by
    )


def _labelled_rows(origin: str, ids: Array, label: Array, soft: bool) -> Array:
    """The first labelled row of each id, by rising id. Labels that are wrong or that conflict are refused."""
    if set(np.unique(label[~np.isnan(label)]).tolist()) == {-1, 1}:
        raise InputError(
            f"{origin}: the labels are -1 and 1, and -1 stands for no label. Write 0 for a false row."
        )
    rows = np.flatnonzero(~np.isnan(label) & (label != -1))
    if len(rows) == 0:
        raise InputError(f"{origin} has no labelled rows.")
    if len(rows) < len(ids):
        warn(f"{origin}: {len(ids) - len(rows):,} rows have no label, and are left out")
    valid = (label >= 0) & (label <= 1) if soft else (label == 0) | (label == 1)
    if len(wrong := rows[~valid[rows]]):
        raise InputError(
            f"{origin}: label is {label[wrong[0]]:g} for detectid {ids[wrong[0]]}; expected 0 or 1."
        )
    _, first, group = np.unique(ids[rows], return_index=True, return_inverse=True)
    if len(clash := np.unique(ids[rows][label[rows] != label[rows[first]][group]])):
        raise InputError(f"{origin} has conflicting labels for {len(clash):,} ids: {first_few(clash)}.")
    if len(first) < len(rows):
        warn(f"{origin}: {len(rows) - len(first):,} repeated rows are used once")
    return rows[first]
