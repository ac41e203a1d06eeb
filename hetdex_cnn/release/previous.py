"""An earlier release: the scores that a new one can reuse, and what has been gained and lost since."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array, Columns, PathLike
from hetdex_cnn.core.arrays import match, take
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import user_path
from hetdex_cnn.core.provenance import require_known_format, require_same_sky
from hetdex_cnn.core.status import SCORE, STATUS, Status
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.release import products
from hetdex_cnn.release.passing import P_CNN
from hetdex_cnn.scoring.tables import SAME, model_columns
from hetdex_cnn.survey.catalog import Catalog, read_catalog

REASONS = NEW_ROW, NEW_SCORE, NEW_RULE, GONE = "new row", "new score", "new rule", "row removed"
#: A row whose shot, or whose wavelength by this many Å, has changed is another line under the same id.
_SAME_WAVE = 0.1


class Previous:
    """The folder of an earlier release, held against today's catalog."""

    def __init__(self, folder: PathLike, catalog: Catalog) -> None:
        self.folder, self._catalog = user_path(folder), catalog
        try:
            #: Its ``release.json``, which has the provenance of its scores.
            self.record: dict[str, Any] = json.loads((self.folder / products.SUMMARY).read_text())
        except (OSError, ValueError) as error:
            raise InputError(f"{folder} is no release: its {products.SUMMARY} cannot be read.") from error
        require_known_format(self.record, str(folder))
        simulated = bool(catalog.table.meta.get("simulated"))
        require_same_sky(f"The scores of {folder}", self.record["simulated"], catalog.name, simulated)
        # Before version 0.3, a release stored only the scores of its selected rows.
        stored = products.SCORES if (self.folder / products.SCORES).exists() else products.CATALOG
        rows = read_catalog(self.folder / stored, ["shotid", "wave"])
        at = rows.rows_of(catalog.detectid)
        for name, limit in (("shotid", 0), ("wave", _SAME_WAVE)):
            if name in rows.columns and name in catalog.columns:
                at[np.abs(rows.columns[name][at] - catalog.columns[name]) > limit] = -1
        scores = model_columns(rows.table)
        #: For each row of today's catalog: whether that release knew it, and its score and status there.
        self.knew = at >= 0
        self.scores = {
            SCORE: take(scores[SCORE], at, np.nan),
            STATUS: take(scores[STATUS], at, Status.UNSELECTED.value),
        }

    @property
    def model(self) -> Model | None:
        """The calibrated model that it holds, if it was calibrated on the spot."""
        folder = self.folder / products.MODEL
        return dataclasses.replace(load_model(folder), name=self.record["model"]) if folder.is_dir() else None

    def changes(self, selected: Array, passes: Array, score: Array) -> tuple[Columns, int]:
        """The rows that were gained or lost, with the reason; and how many were kept.

        ``selected`` and ``score`` go with today's catalog, and ``passes`` with its selected rows.
        """
        before = read_catalog(self.folder / products.CATALOG, ())
        passed = np.flatnonzero(before.table.measured(products.PASSES) == 1)
        passed_ids, ids = before.detectid[passed], self._catalog.detectid
        passing = np.flatnonzero(selected)[passes]
        is_kept = (match(ids[passing], passed_ids) >= 0) & self.knew[passing]
        is_lost = match(passed_ids, ids[passing[is_kept]]) < 0
        lost = self._catalog.rows_of(passed_ids[is_lost])
        lost[~self.knew[lost]] = -1
        rows = np.r_[passing[~is_kept], lost]
        now = take(score, rows, np.nan)
        then = np.r_[self.scores[SCORE][passing[~is_kept]], before.table.measured(P_CNN)[passed[is_lost]]]
        reason = np.select(
            [rows < 0, ~self.knew[rows], ~(np.abs(now - then) <= SAME)],
            [GONE.encode(), NEW_ROW.encode(), NEW_SCORE.encode()],
            NEW_RULE.encode(),
        )
        listed = {
            "detectid": np.r_[ids[passing[~is_kept]], passed_ids[is_lost]],
            products.CHANGE: np.repeat(np.array([1, -1], np.int16), [len(rows) - len(lost), len(lost)]),
            "reason": reason,
            P_CNN: now,
            products.PREVIOUS: then,
        }
        return listed, int(is_kept.sum())


def count_changes(listed: Mapping[str, Array], kept: int) -> dict[str, Any]:
    """The ``changes`` of ``release.json``, from `Previous.changes`."""
    ways = {"gained": listed[products.CHANGE] > 0, "lost": listed[products.CHANGE] < 0}
    reasons = {
        way: {why: n for why in REASONS if (n := int(np.sum(listed["reason"][rows] == why.encode())))}
        for way, rows in ways.items()
    }
    return {**{way: int(rows.sum()) for way, rows in ways.items()}, "kept": kept, "reasons": reasons}
