"""Reading a Zooniverse classification export, as a few numbers for each of its millions of rows."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.provenance import SIMULATED_MARK
from hetdex_cnn.tableio.cells import plain
from hetdex_cnn.tableio.delimited import stream_columns
from hetdex_cnn.tableio.text import TextFile, find_header

#: What a cell may give in place of an id or a ballot.
UNREADABLE, NO_ID = -1, -2

_NEEDED = ("annotations", "user_name", "subject_data")
_OPTIONAL = ("workflow_name", "workflow_id", "classification_id")
_DETECTID = re.compile(r"(?<!\d)(\d{14}|\d{10})(?!\d)")
_ROWS_AT_ONCE = 20_000
_Key = TypeVar("_Key")


class Question(NamedTuple):
    """A workflow's task. Its key may pass to another question in a later version, so its words count."""

    task: str
    wording: str


#: What one volunteer answered about one subject.
Ballot = tuple[tuple[Question, str], ...]


@dataclass
class Export:
    """An export's rows, in the order in which they were cast."""

    #: For each row, its detectid, or `UNREADABLE` or `NO_ID`.
    detectid: Array
    #: A number for each volunteer. A row without a name has one of its own.
    volunteer: Array
    #: An index into ``ballots``, or `UNREADABLE`.
    ballot: Array
    ballots: list[Ballot]
    #: An index into ``workflows``, which holds names and ids.
    workflow: Array
    workflows: list[tuple[str, str]]
    simulated: bool


def read_export(path: Path, id_key: str | None) -> Export:
    """Read an export. ``id_key`` is the key of ``subject_data`` that holds the detectid, if not the usual."""
    file = TextFile(path)
    header = find_header(file.first_lines, ["annotations"], re.compile(r"\[.*"))
    names = [] if header is None else [plain(name) for name in header.names]
    if header is None or not {plain(name) for name in _NEEDED} <= set(names):
        raise InputError(f"{path} is not a Zooniverse export: no header has {', '.join(_NEEDED)}.")
    places = {name: names.index(plain(name)) for name in (*_NEEDED, *_OPTIONAL) if plain(name) in names}
    volunteers: dict[str, int] = {}
    ballots: dict[Ballot, int] = {}
    workflows: dict[tuple[str, str], int] = {}
    parts = [np.empty((5, 0), np.int64)]
    for chunk in stream_columns(file, header, list(places.values()), _ROWS_AT_ONCE):
        cells = dict(zip(places, chunk, strict=True))
        blank = [""] * len(cells["annotations"])
        named = list(zip(cells.get("workflow_name", blank), cells.get("workflow_id", blank), strict=True))
        columns = [
            _each(cells["subject_data"], lambda text: _detectid(text, id_key)),
            _each(cells["user_name"], lambda name: volunteers.setdefault(name.strip(), len(volunteers))),
            _each(cells["annotations"], lambda text: ballots.setdefault(_ballot(text), len(ballots))),
            _each(named, lambda pair: workflows.setdefault(_workflow(*pair), len(workflows))),
            _serial_numbers(cells.get("classification_id", blank)),
        ]
        is_empty = _each(cells["annotations"], len) + _each(cells["subject_data"], len) == 0
        parts.append(np.stack(columns)[:, ~is_empty])
    rows = np.concatenate(parts, axis=1)
    if "" in volunteers:  # rows whose names were removed are not all one volunteer's
        unnamed = rows[1] == volunteers[""]
        rows[1, unnamed] = len(volunteers) + np.arange(unnamed.sum())
    if (rows[4] >= 0).all():  # a spreadsheet may have sorted the rows
        rows = rows[:, np.argsort(rows[4], kind="stable")]
    simulated = SIMULATED_MARK in header.names
    return Export(rows[0], rows[1], rows[2], list(ballots), rows[3], list(workflows), simulated)


def _each(cells: Sequence[_Key], parse: Callable[[_Key], int]) -> Array:
    """``parse`` of each cell, called once for each distinct one; `UNREADABLE` where it fails."""
    parsed = dict.fromkeys(cells, UNREADABLE)
    for cell in parsed:
        try:
            parsed[cell] = parse(cell)
        except (ValueError, TypeError, AttributeError, RecursionError):
            continue
    return np.fromiter(map(parsed.__getitem__, cells), np.int64, len(cells))


def _serial_numbers(cells: Sequence[str]) -> Array:
    try:
        return np.array([int(cell) if cell else -1 for cell in cells], np.int64)
    except (ValueError, OverflowError):
        return np.full(len(cells), -1)


def _workflow(name: str, number: str) -> tuple[str, str]:
    return " ".join(name.split()), number.strip().removesuffix(".0")


def _detectid(subject_data: str, key: str | None) -> int:
    """The id in a subject's metadata: under ``key``; else under "detectid"; else in the name of an image."""
    (metadata,) = json.loads(subject_data).values()
    texts = [str(value) for name, value in metadata.items() if plain(name) == plain(key or "detectid")]
    if not texts and key is None:
        texts = [str(v) for v in metadata.values() if str(v).lower().endswith((".png", ".jpg", ".jpeg"))]
    ids = {int(digits) for text in texts for digits in _DETECTID.findall(text)}
    return ids.pop() if len(ids) == 1 else NO_ID


def _ballot(annotations: str) -> Ballot:
    return tuple(_answers(json.loads(annotations)))


def _answers(tasks: list[Any]) -> Iterator[tuple[Question, str]]:
    """Each answered question, those inside a combo task too."""
    for task in tasks:
        value = task.get("value")
        choices = value if isinstance(value, list) else [value]
        if choices and all(isinstance(choice, dict) and "task" in choice for choice in choices):
            yield from _answers(choices)
        elif answer := " + ".join(filter(None, map(_choice, choices))):
            yield Question(str(task.get("task", "")), str(task.get("task_label") or "").strip()), answer


def _choice(value: Any) -> str:
    """One choice as text: a label, an index, or a drop-down's entry. A drawn mark has none."""
    if isinstance(value, dict):
        value = value.get("label", value.get("choice"))
    return "" if value is None else str(value).strip()
