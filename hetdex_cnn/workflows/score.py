"""Scores as an array, a table or a file. The input is never written to."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, PathLike, Progress, no_progress
from hetdex_cnn.column_names import SCORE, STATUS
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Cutouts, centre
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.stored import ROWS_PER_TASK, native_pixels
from hetdex_cnn.cutouts.stored_arrays import as_images
from hetdex_cnn.model.inputs import require_size
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.provenance import provenance
from hetdex_cnn.scores.extra_columns import load_columns
from hetdex_cnn.scores.run import Run, catalog_columns, choose_model, is_chosen, note_drift
from hetdex_cnn.summary import Summary
from hetdex_cnn.tableio.write import write_table
from hetdex_cnn.util.arrays import blocks
from hetdex_cnn.util.resume import FinishedWork
from hetdex_cnn.workflows.outputs import check_table_output

log = logging.getLogger(__name__)


def score_cutouts(
    images: Any, model: Any = None, *, device: str | None = None, jobs: int | None = None
) -> Array:
    """Scores of cutouts in memory: (..., 9, width) to float32 (...), with NaN for an unusable one.

    ``images`` is whatever get_spec2D returns, in any float type or byte order: an array, a masked
    array, a torch tensor or a list; or a `Cutouts`. The line is at the centre, and a taller or wider
    image is cropped about it. A masked pixel in that window makes the cutout unusable.
    """
    if isinstance(images, Cutouts):
        return load_model(model, device=device, simulated=images.simulated).predict(images, jobs)[0]
    array = as_images(images)
    require_size(*array.shape[-2:])
    chosen, array = load_model(model, device=device), centre(array, HEIGHT, WIDTH)
    stack = array.reshape(-1, *array.shape[-2:])
    out = np.empty(len(stack), np.float32)
    for part in blocks(len(stack), 4 * ROWS_PER_TASK):
        pixels = native_pixels(stack[part], HEIGHT, WIDTH)
        out[part] = chosen.predict(
            Cutouts(np.arange(len(pixels)), pixels, np.zeros(len(pixels), np.int32)), jobs
        )[0]
    return out.reshape(array.shape[:-2])[()]


def _score(
    source: Any, model: Any, selection: Selection, add: str | Iterable[str], device: str | None, **how: Any
) -> tuple[Any, Summary]:
    from astropy.table import Table

    extras = load_columns(add)
    with select(source, selection) as candidates:
        chosen = choose_model(candidates, model, device)
        for column in extras:
            column.check(chosen, candidates.sn, is_chosen(selection), how["jobs"])
        summary = Summary(model=chosen.name)
        columns = Run(chosen, extras, **how)(candidates, summary)
    columns |= catalog_columns(extras, chosen, columns[SCORE], candidates.sn)
    summary.tally(columns[STATUS])
    note_drift(summary)
    options = {"source": source, **vars(selection), "add": [column.name for column in extras] or None}
    facts = provenance(options, simulated=candidates.simulated, **chosen.facts)
    return Table({"detectid": candidates.detectid.copy(), **columns}, meta=facts, copy=False), summary


def score(
    source: Any,
    model: Any = None,
    detectid: Any = None,
    *,
    add: str | Iterable[str] = (),
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **selection: Any,
) -> Any:
    """An astropy Table of ``detectid``, ``cnn_score`` and ``cnn_status``, for each selected id in order.

    Parameters
    ----------
    source
        A detection file (a path, or open in PyTables), stored cutouts, a catalog, an array of ids, or
        hetdex_api's ``Detections``, whose current selection is scored.
    model
        As for `load_model`.
    detectid, **selection
        The fields of `Selection`.
    add
        Further columns: ``"prob"``, ``"uncertainty"``, or a plugin's.
    device
        A torch device, such as ``"cuda"``.
    jobs
        The cores to use. The default is all that the allocation allows.
    scheduler
        The address of a Dask scheduler, whose workers then cut the pixels.
    progress
        Called with the rows done and the total.
    """
    how = {"jobs": jobs, "scheduler": scheduler, "progress": progress}
    table, summary = _score(source, model, Selection(detectid, **selection), add, device, **how)
    for note in summary.notes:
        log.warning("%s", note.removeprefix("warning: "))
    return table


def write_scores(
    source: Any,
    output: PathLike,
    model: Any = None,
    *,
    add: str | Iterable[str] = (),
    overwrite: bool = False,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **selection: Any,
) -> Summary:
    """`score`, written in the format of ``output``'s extension. A killed run resumes where it stopped."""
    start, path = time.monotonic(), check_table_output(output, overwrite, [source, *selection.values()])
    kept = FinishedWork(path)
    how = {"kept": kept, "jobs": jobs, "scheduler": scheduler, "progress": progress}
    table, summary = _score(source, model, Selection(**selection), add, device, **how)
    write_table(table, path)
    kept.discard()
    summary.seconds = time.monotonic() - start
    return summary
