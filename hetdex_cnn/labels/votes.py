"""Volunteers' votes: from a Zooniverse export to ``dee_prob``, and ``dee_prob`` from users' tables."""

from __future__ import annotations

import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.tableio.read import read_table
from hetdex_cnn.tableio.text import HEADER_LINES, SEPARATORS, plain, split
from hetdex_cnn.util.arrays import match, take

log = logging.getLogger(__name__)

WORKFLOW = "Fishing for Signal in a Sea of Noise"
KEEP, THROWBACK = "Keep this Galaxy", "Throwback"
FEWEST_VOTES = 10
_NEEDED = ("username", "annotations", "subjectdata")
_WORKFLOW_COLUMNS = ("workflowname", "workflowid")
_ROWS_AT_ONCE = 20_000
#: What a cell may give in place of an id or a verdict.
_UNREADABLE, _NOTHING, _OTHER = -1, -2, -3
_DETECTID = re.compile(r"(?<!\d)(\d{14}|\d{10})(?!\d)")


def _chunks(path: Path) -> Iterator[Any]:
    """The export as DataFrames of text, with `_NEEDED` and the workflow's columns."""
    import pandas

    with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
        for line in itertools.islice(file, HEADER_LINES):
            for separator in SEPARATORS[:3] if "annotations" in line.lower() else ():
                names = [plain(name) for name in split(line.rstrip("\r\n"), separator)]
                if not set(_NEEDED) <= set(names):
                    continue
                used = {names.index(name): name for name in (*_NEEDED, *_WORKFLOW_COLUMNS) if name in names}
                options = {
                    "names": range(max(used) + 1),
                    "usecols": used,
                    "index_col": False,
                    "dtype": object,
                }
                try:
                    for frame in pandas.read_csv(
                        file,
                        sep=separator,
                        skipinitialspace=True,
                        na_filter=False,
                        chunksize=_ROWS_AT_ONCE,
                        **options,
                    ):
                        yield frame.rename(columns=used).reindex(
                            columns=[*_NEEDED, *_WORKFLOW_COLUMNS], fill_value=""
                        )
                except pandas.errors.ParserError as error:
                    raise InputError(f"{path} is not well-formed CSV, and may be cut off: {error}") from error
                return
    raise InputError(
        f"{path} is not a Zooniverse export in UTF-8: no header has user_name, annotations, subject_data."
    )


def _detectid(subject_data: str, key: str | None) -> int | None:
    """The id in a subject's metadata: under ``key``; else under "detectid"; else in the name of an image."""
    (metadata,) = json.loads(subject_data).values()
    named = [str(value) for name, value in metadata.items() if plain(name) == plain(key or "detectid")]
    images = [
        v for v in metadata.values() if isinstance(v, str) and v.lower().endswith((".png", ".jpg", ".jpeg"))
    ]
    ids = {int(found) for text in (named if named or key else images) for found in _DETECTID.findall(text)}
    return ids.pop() if len(ids) == 1 else None


def _answer(annotations: str) -> str | None:
    values = [task.get("value") for task in json.loads(annotations)]
    value = values[0] if values else None
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value if isinstance(value, str) and value.strip() else None


def _each(column: Any, parse: Callable[[str], int]) -> Array:
    """``parse`` of each cell, called once for each distinct text."""
    codes, texts = column.factorize()
    values = np.full(len(texts), _UNREADABLE)
    for i, text in enumerate(texts.tolist()):
        try:
            values[i] = parse(text)
        except (ValueError, TypeError, AttributeError):
            continue
    return values[codes]


class _Tally:
    """Each vote as three numbers, so that an export of millions of rows needs little memory."""

    def __init__(self, path: Path, workflow: str | None, id_key: str | None, keep: str) -> None:
        self._workflow, self._id_key, self._keep = workflow and plain(workflow), id_key, plain(keep)
        self.dropped: Counter[str] = Counter()
        self.workflows: set[str] = set()
        self.answers: set[str] = set()
        self._volunteers: dict[str, int] = {}
        votes = [np.empty((3, 0), np.int64), *map(self._votes, _chunks(path))]
        self.subject, self.volunteer, self.kept = np.concatenate(votes, axis=1)

    def _verdict(self, annotations: str) -> int:
        if (answer := _answer(annotations)) is None:
            return _NOTHING
        self.answers.add(answer)
        expected = self._keep != plain(KEEP) or plain(answer) in (plain(KEEP), plain(THROWBACK))
        return plain(answer) == self._keep if expected else _OTHER

    def _votes(self, frame: Any) -> Array:
        frame = frame[frame["annotations"].to_numpy() != ""]
        self.workflows.update(frame["workflowname"].unique())
        if self._workflow:
            named = (_each(frame[c], lambda text: plain(text) == self._workflow) for c in _WORKFLOW_COLUMNS)
            ours = sum(named, np.zeros(len(frame), int)) > 0
            self.dropped["another workflow"] += int(np.count_nonzero(~ours))
            frame = frame[ours]
        verdict = _each(frame["annotations"], self._verdict)
        subject = _each(frame["subjectdata"], lambda text: _detectid(text, self._id_key) or _NOTHING)
        known = self._volunteers
        volunteer = _each(frame["username"], lambda name: known.setdefault(name.strip(), len(known)))
        good = np.ones(len(frame), bool)
        for reason, bad in {
            "unreadable": (verdict == _UNREADABLE) | (subject == _UNREADABLE),
            "no answer": verdict == _NOTHING,
            "no detectid": subject == _NOTHING,
            "another answer": verdict == _OTHER,
        }.items():
            self.dropped[reason] += int(np.count_nonzero(good & bad))
            good &= ~bad
        return np.stack([subject, volunteer, verdict])[:, good]


def read_dee_prob(source: Any, detectid: Array) -> tuple[Array, int]:
    """``dee_prob`` for each id, NaN where it has none; and how many voted ids are not among them.

    -1 and blanks mean no votes. Upstream's files repeat ids, and the mean of their values is taken.
    """
    table = read_table(source)
    ids, values = table.ids(), table.numbers("dee_prob", "rf_number", "prob")
    voted = ~(np.isnan(values) | (values == -1) | (values == -999))
    wrong = voted & ~((values >= 0) & (values <= 1))
    if wrong.any():
        row = wrong.argmax()
        raise InputError(
            f"{table.origin}: dee_prob is {values[row]} for detectid {ids[row]}; expected 0 to 1, or -1."
        )
    distinct, group, count = np.unique(ids[voted], return_inverse=True, return_counts=True)
    if len(distinct) < voted.sum():
        log.warning(
            "%s: %s ids are repeated, and get the mean of their votes", table.origin, (count > 1).sum()
        )
    means = (np.bincount(group, values[voted], len(distinct)) / count).astype(np.float32)
    return take(means, match(detectid, distinct)), int(np.count_nonzero(match(distinct, detectid) < 0))
