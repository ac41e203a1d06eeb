"""A score for every line of a release's catalog: given, reused from an earlier release, or made now."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import tell
from hetdex_cnn.core.provenance import NO_MODEL, UNKNOWN, model_facts, plain
from hetdex_cnn.core.status import DEE_MEAN, SCORE, STATUS, Status, Summary
from hetdex_cnn.cutouts.inputs import Selection, select
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.cutouts.tasks import require_full_width
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.locate import load_model, model_behind
from hetdex_cnn.release.previous import Previous
from hetdex_cnn.scoring.published import compare_with_published
from hetdex_cnn.scoring.run import choose_model, note_drift, score_targets
from hetdex_cnn.scoring.tables import CatalogScores, join_scores
from hetdex_cnn.survey.catalog import Catalog
from hetdex_cnn.survey.selection import is_line

#: A row with one of these may get a score if it is tried again. A blank cutout stays blank.
_WORTH_TRYING = (Status.UNSELECTED | Status.MISSING | Status.NO_SHOT).value


def _weights(record: Mapping[str, Any]) -> str:
    return str(model_facts(record)["model_sha256"])


def _lacking(joined: CatalogScores) -> Array:
    return (joined.columns[STATUS] & _WORTH_TRYING) > 0


def _start_anew(joined: CatalogScores, n: int, made_by: Mapping[str, Any]) -> None:
    """No row has a score, and those to come will be of this model."""
    joined.columns = {name: values for name, values in joined.columns.items() if name == DEE_MEAN}
    joined.columns |= {
        SCORE: np.full(n, np.nan, np.float32),
        STATUS: np.full(n, Status.UNSELECTED.value, np.int32),
    }
    origin = {key: joined.made_by[key] for key in ("simulated", "simulation")}
    joined.made_by, joined.replaced = {**NO_MODEL, **made_by, **origin}, joined.previous is not None


def gather_scores(
    catalog: Catalog,
    tables: Any,
    previous: Previous | None,
    model: ModelLike | None,
    files: Selection,
    how: RunOptions,
    check: Callable[[Catalog, Model, Mapping[str, Any]], None],
) -> tuple[CatalogScores, list[str]]:
    """One model's scores for the catalog, and the files that were wanted for more of them.

    Lines are scored only if ``files`` says where their pixels lie. ``check`` may refuse the model first.
    """
    joined = join_scores(catalog, tables)
    has_scores, chosen = SCORE in joined.columns, None
    if any(place is not None for place in (files.root, files.shots, files.cutouts)):
        if joined.from_tables or (model is None and _weights(joined.made_by) != UNKNOWN):
            if _weights(joined.made_by) == UNKNOWN:
                raise InputError(
                    f"{plain(tables)} records no model, so no new scores can join it. Leave out `scores=` to "
                    "score every line, or leave out the folders of the pixels."
                )
            chosen = model_behind(joined.made_by, model, joined.made_by["simulated"])
        else:
            chosen = load_model(model, simulated=joined.made_by["simulated"])
        if _weights(joined.made_by) != chosen.sha256:
            if has_scores:
                tell(f"the catalog's own scores are not known to be those of {chosen.name}, and are not used")
            _start_anew(joined, len(catalog), chosen.facts)
    elif not has_scores and previous is not None:
        _start_anew(joined, len(catalog), model_facts(previous.record))
    elif not has_scores:
        raise InputError(
            f"{catalog.name} has no scores{'' if tables is None else f', nor has {plain(tables)}'}. Give the "
            "survey's folder with `root=` to score it, or the table of `hetdex-cnn score` in `scores=`."
        )
    if previous is not None:
        _reuse(joined, previous, has_scores)
    if chosen is None:
        return joined, []
    check(catalog, chosen, joined.made_by)
    return joined, _score_the_rest(catalog, joined, chosen, files, how)


def _reuse(joined: CatalogScores, previous: Previous, has_scores: bool) -> None:
    weights = _weights(joined.made_by)
    if weights != _weights(previous.record) or (weights == UNKNOWN and has_scores):
        tell(f"the scores of {previous.folder} are not known to be of the same model, and are not reused")
        return
    rows = _lacking(joined) & ((previous.scores[STATUS] & _WORTH_TRYING) == 0)
    for name, values in previous.scores.items():
        joined.columns[name][rows] = values[rows]
    tell(f"{np.count_nonzero(rows):,} scores are reused from {previous.folder}")


def _score_the_rest(
    catalog: Catalog, joined: CatalogScores, model: Model, files: Selection, how: RunOptions
) -> list[str]:
    """Score each line that the collaboration's tables list, selected or not."""
    rows = np.flatnonzero(_lacking(joined) & is_line(catalog) & ~catalog.is_agn)
    ids, which = np.unique(catalog.detectid[rows], return_inverse=True)
    summary = Summary()
    if not len(ids):
        return []
    with select(catalog, dataclasses.replace(files, detectid=ids)) as targets:
        if not targets.has_pixels.any() and targets.sources.files and not _lacking(joined).all():
            return []  # what is left is in no detection file
        model = choose_model(targets, model, how.device)
        require_full_width(targets)
        scores = score_targets(targets, model, (), how, summary)
        compare_with_published(targets, model, scores[SCORE], scores[STATUS])
    for name, values in scores.items():
        joined.columns[name][rows] = values[which]
    summary.tally(scores[STATUS])
    resumed = f", {summary.reused:,} of them by an earlier run" if summary.reused else ""
    tell(f"{summary.good:,} of {summary.rows:,} lines were scored with the model {model.name}{resumed}")
    note_drift(summary)
    return summary.missing
