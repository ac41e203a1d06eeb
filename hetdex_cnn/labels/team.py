"""The team's verdicts, as the ELiXer widgets and the vetting page save them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypedDict

import numpy as np

from hetdex_cnn.core.aliases import Array, TableLike
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import is_path
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.survey.catalog import open_catalog
from hetdex_cnn.tableio.read import each_table, split_name
from hetdex_cnn.tableio.table import UserTable

#: Values of ``vis_class``, as a list or as text such as ``"0,4,5"``.
Classes: TypeAlias = Sequence[int] | str | None

PICKED_BY = "picked_by"
#: How rows came to be looked at, from the fairest sample to the least fair. The widgets do not record it.
RANDOM, UNKNOWN_PICK = "random", "unknown"
PICKS = (RANDOM, UNKNOWN_PICK, "list", "range", "doubtful")


class Meaning(NamedTuple):
    """The classes of real lines, and of false detections. Any other class decides nothing."""

    real: tuple[int, ...]
    false: tuple[int, ...]


#: Today's ``cls`` widget: likely or certain distant galaxy, nearby galaxy, star; artifact, (likely) noise.
CLS_WIDGET = Meaning(real=(4, 5, 11, 12), false=(-1, 1, 2))
_MAYBE = 3


class Pair(TypedDict):
    """How well two reviewers agree on the rows that both call real or false."""

    reviewers: tuple[str, str]
    rows: int
    agreement: float
    #: Cohen's: 0 is chance, and 1 is perfect. None if both gave one and the same verdict throughout.
    kappa: float | None


@dataclass
class TeamLabels:
    """The reviewed ids, distinct and rising, with the verdict of most of their reviewers."""

    detectid: Array
    #: 1 or 0; NaN where no reviewer decided, or where as many said real as false.
    label: Array
    #: One of `PICKS`: the least fair, if an id was picked several times.
    picked_by: Array
    #: How many reviewers called it real or false.
    n_reviewers: Array
    #: How many rows each reviewer looked at.
    reviewers: dict[str, int]
    pairs: list[Pair]


def meaning_of(real_classes: Classes, false_classes: Classes) -> Meaning | None:
    """What the user says that the classes mean; None if nothing is said."""
    if real_classes is None and false_classes is None:
        return None
    if real_classes is None or false_classes is None:
        raise InputError("Give both `real_classes=` and `false_classes=`, or neither.")
    meaning = Meaning(_integers(real_classes), _integers(false_classes))
    if both := set(meaning.real) & set(meaning.false):
        raise InputError(f"Class {both.pop()} is in both `real_classes=` and `false_classes=`.")
    return meaning


def _integers(classes: Sequence[int] | str) -> tuple[int, ...]:
    words = classes.replace(",", " ").split() if isinstance(classes, str) else np.atleast_1d(classes)
    try:
        return tuple(int(word) for word in words)
    except ValueError as error:
        raise InputError(f"Classes are whole numbers, as in 0,4,5; not {classes!r}.") from error


def is_team_file(table: UserTable) -> bool:
    """Whether a table holds the team's classes, and no finished labels."""
    return table.find("vis_class") is not None and table.find("label") is None


def open_team(team: TableLike | Sequence[TableLike] | None) -> list[UserTable]:
    """The team's tables. A file that is named twice, by whatever paths, counts once."""
    tables: dict[object, UserTable] = {}
    for number, source in enumerate(each_table(team)):
        table = open_catalog(source)
        identity: object = number
        if is_path(source):
            path, name = split_name(source)
            identity = (path.stat().st_dev, path.stat().st_ino, name)
        if tables.setdefault(identity, table) is not table:
            tell(f"{table.origin} is the same file as {tables[identity].origin}, and counts once")
    return list(tables.values())


def read_team(tables: Sequence[UserTable], meaning: Meaning | None) -> TeamLabels:
    """Merge the files of any number of reviewers. Without a ``meaning``, today's ``cls`` widget's holds."""
    # Beside the widgets' files, for which a meaning is given, the page's files keep their own.
    from_page = [table.find(PICKED_BY) is not None for table in tables]
    spellings: dict[str, str] = {}
    parts = []
    for number, (table, is_page) in enumerate(zip(tables, from_page, strict=True), start=1):
        origin = f"table {number}" if table.origin == "the table" else table.origin
        reviewed, verdict = _verdicts(table, None if is_page and not all(from_page) else meaning)
        reviewer = _reviewers(table, origin, spellings)
        columns = (table.ids(), verdict, reviewer, read_picks(table), np.full(len(table), origin))
        parts.append([column[reviewed] for column in columns])
    ids, verdict, reviewer, pick, origins = (np.concatenate(column) for column in zip(*parts, strict=True))
    if len(ids) == 0:
        raise InputError(f"No row of {first_few([table.origin for table in tables])} has been reviewed.")
    distinct, source = np.unique(ids, return_inverse=True)
    names, person = np.unique(reviewer, return_inverse=True)
    # Each reviewer has one say on an id, however often it is repeated: +1 for real, -1 for false, or 0.
    says = np.zeros((len(names), len(distinct)), np.int32)
    says[person, source] = verdict
    is_changed = np.zeros(says.shape, bool)
    np.logical_or.at(is_changed, (person, source), says[person, source] != verdict)
    # No file records when a verdict was given, so a correction cannot be told from what it corrects.
    says[is_changed] = 0
    for i in np.flatnonzero(is_changed.any(axis=1)):
        files = np.unique(origins[(person == i) & is_changed[i, source]])
        warn(
            f"{names[i]} gave differing verdicts on {is_changed[i].sum():,} ids "
            f"({first_few(distinct[is_changed[i]])}) in {first_few(files.tolist())}. Nothing says which "
            "is the later, so none of them counts: keep only the corrected ones"
        )
    least_fair = np.zeros(len(distinct), int)
    np.maximum.at(least_fair, source, pick)
    balance = says.sum(axis=0)
    return TeamLabels(
        detectid=distinct,
        label=np.where(balance == 0, np.nan, balance > 0).astype(np.float32),
        picked_by=np.array(PICKS)[least_fair],
        n_reviewers=np.count_nonzero(says, axis=0).astype(np.int16),
        reviewers={str(name): len(np.unique(source[person == i])) for i, name in enumerate(names)},
        pairs=_pairs(names.tolist(), says),
    )


def _verdicts(table: UserTable, meaning: Meaning | None) -> tuple[Array, Array]:
    """The mask of the reviewed rows, and each row's verdict: +1, -1 or 0."""
    vis_class = table.measured("vis_class")
    if table.find("flag"):
        flag = table.measured("flag")
        if (odd := flag[~np.isin(flag, (0, 1)) & ~np.isnan(flag)]).size:
            raise InputError(f"{table.origin}: flag is {odd[0]:g}; it must be 1 if reviewed, and else 0.")
        reviewed = flag == 1
    else:  # unreviewed rows hold class 0, unless the user says that 0 is a verdict
        reviewed = (vis_class != 0) | (meaning is not None and 0 in meaning.real + meaning.false)
    reviewed &= ~np.isnan(vis_class)
    if meaning is None:
        _require_cls_widget(table, vis_class[reviewed])
        meaning = CLS_WIDGET
    return reviewed, np.isin(vis_class, meaning.real).astype(int) - np.isin(vis_class, meaning.false)


def _reviewers(table: UserTable, unnamed: str, spellings: dict[str, str]) -> Array:
    """Each row's reviewer. Case and spacing do not count: ``spellings`` keeps each name as first met."""
    if not table.find("reviewer"):
        return np.full(len(table), unnamed)
    written, which = np.unique(table.strings("reviewer"), return_inverse=True)
    names = []
    for name in written.tolist():
        key = " ".join(name.casefold().split())
        names.append(unnamed if key in ("", "?") else spellings.setdefault(key, name))
    return np.array(names, str)[which]


def _require_cls_widget(table: UserTable, classes: Array) -> None:
    """Refuse what today's widget cannot have saved. The headers of the others are the same."""
    values, counts = np.unique(classes, return_counts=True)
    foreign = sorted(set(values.tolist()) - {*CLS_WIDGET.real, *CLS_WIDGET.false, _MAYBE})
    if foreign or table.find("vis_type"):
        sign = f"reviewed rows of class {foreign[0]:g}" if foreign else "a column vis_type"
        seen = first_few([f"{value:g} ({n:,} rows)" for value, n in zip(values, counts, strict=True)], 12)
        raise InputError(
            f"{table.origin} has {sign}, so it is not from today's cls widget, and the other widgets differ "
            f"in what a class means. Say which are real and which false, with `real_classes=` and "
            f"`false_classes=`. Its classes are {seen}."
        )


def read_picks(table: UserTable) -> Array:
    """For each row, the index into `PICKS` of how it was picked."""
    if not table.find(PICKED_BY):
        return np.full(len(table), PICKS.index(UNKNOWN_PICK))
    words, which = np.unique(np.char.lower(table.strings(PICKED_BY)), return_inverse=True)
    picks = [UNKNOWN_PICK if word in ("", "?", "nan") else word for word in words.tolist()]
    if odd := [pick for pick in picks if pick not in PICKS]:
        raise InputError(f"{table.origin}: {PICKED_BY} is {odd[0]!r}; it must be one of {', '.join(PICKS)}.")
    return np.array([PICKS.index(pick) for pick in picks], int)[which]


def _pairs(names: list[str], says: Array) -> list[Pair]:
    pairs = []
    for i, j in itertools.combinations(range(len(names)), 2):
        first, second = says[[i, j]][:, (says[i] != 0) & (says[j] != 0)] > 0
        if len(first):
            agreement = float(np.mean(first == second))
            chance = float(first.mean() * second.mean() + (1 - first.mean()) * (1 - second.mean()))
            kappa = (agreement - chance) / (1 - chance) if chance < 1 else None
            pairs.append(
                Pair(reviewers=(names[i], names[j]), rows=len(first), agreement=agreement, kappa=kappa)
            )
    return pairs
