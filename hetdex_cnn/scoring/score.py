"""Scores as an array, a table or a file. The input is never written to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from hetdex_cnn.core.aliases import Array, Columns, Ids, Input, PathLike, Progress, no_progress
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.resume import FinishedWork
from hetdex_cnn.core.status import SCORE, STATUS, Summary, summarised
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Cutouts, centre
from hetdex_cnn.cutouts.inputs import Rows, Selection, open_input, select
from hetdex_cnn.cutouts.stored import ROWS_PER_TASK, native_pixels
from hetdex_cnn.cutouts.stored_arrays import as_images
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.model.ensemble import ModelLike
from hetdex_cnn.model.inputs import require_size
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.scoring.columns import ExtraColumns, load_columns
from hetdex_cnn.scoring.published import compare_with_published
from hetdex_cnn.scoring.run import check_columns, choose_model, estimate_column, note_drift, score_targets
from hetdex_cnn.survey.catalog import Catalog
from hetdex_cnn.tableio.overwrite import check_table_output
from hetdex_cnn.tableio.write import write_table

if TYPE_CHECKING:
    from astropy.table import Table


def score_cutouts(
    images: Any, model: ModelLike | None = None, *, device: str | None = None, jobs: int | None = None
) -> Array:
    """Score cutouts that are in memory.

    Parameters
    ----------
    images
        Of shape (..., 9, width), as get_spec2D returns them, in any float type or byte order: an array, a
        masked array, a torch tensor or a list. Or a `Cutouts`. The line is at the centre, and a taller or
        wider image is cropped about it. A masked pixel in that window makes the cutout unusable.
    model
        A registered name, a model's folder or a `Model`. `load_model` says which is the default.
    device
        A torch device, such as ``"cuda"``. The default is the CPU.
    jobs
        The cores to use. The default is all that the allocation allows.

    Returns
    -------
    numpy.ndarray
        float32, of shape (...), with NaN for an unusable cutout.

    Examples
    --------
    >>> noise = np.random.default_rng(0).normal(size=(5, 9, 100))
    >>> hetdex_cnn.score_cutouts(noise, "synthetic").shape
    (5,)
    """
    if isinstance(images, Cutouts):
        return load_model(model, device=device, simulated=images.simulated).predict(images, jobs)[0]
    array = as_images(images)
    require_size(*array.shape[-2:])
    chosen = load_model(model, device=device)
    array = centre(array, HEIGHT, WIDTH)
    stack = array.reshape(-1, *array.shape[-2:])
    scores = np.empty(len(stack), np.float32)
    for part in blocks(len(stack), 4 * ROWS_PER_TASK):
        pixels = native_pixels(stack[part], HEIGHT, WIDTH)
        batch = Cutouts(np.arange(len(pixels)), pixels, np.zeros(len(pixels), np.int32))
        scores[part] = chosen.predict(batch, jobs)[0]
    return scores.reshape(array.shape[:-2])[()]


def _score(
    source: Input,
    model: ModelLike | None,
    selection: Selection,
    extras: ExtraColumns,
    options: RunOptions,
    refine: bool,
    summary: Summary,
) -> tuple[Columns, dict[str, Any]]:
    """The score table's columns and provenance. ``summary`` learns what the run did."""
    opened = open_input(source)
    if isinstance(opened, Catalog) and opened.is_positions:
        from hetdex_cnn.scoring.positions import score_positions

        return score_positions(opened, model, selection, extras, options, refine, summary)
    with select(opened, selection, extras.measurements) as targets:
        chosen = choose_model(targets, model, options.device)
        extras.check(chosen, targets.sn, selection.chooses_rows, options.jobs)
        asked = {"source": source, **vars(selection), "add": extras.names or None}
        record = provenance(asked, **targets.origin, stored_as="table", **chosen.facts)
        check_columns(extras.from_catalog, chosen, record)
        columns = {"detectid": targets.detectid.copy()}
        columns |= score_targets(targets, chosen, extras.from_pixels, options, summary)
        compare_with_published(targets, chosen, columns[SCORE], columns[STATUS])
        for column in extras.from_catalog:
            estimate = estimate_column(column, chosen, targets, columns, record)
            columns[column.name] = estimate.values
            record |= estimate.record
    summary.tally(columns[STATUS])
    note_drift(summary)
    return columns, record


def score(
    source: Input,
    model: ModelLike | None = None,
    detectid: Ids = None,
    *,
    refine: bool = True,
    add: str | Iterable[str] = (),
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Table:
    """Score detections, and return the table.

    Parameters
    ----------
    source
        A detection file (a path, or open in PyTables), a list of such paths, stored cutouts, a catalog, ids,
        or hetdex_api's ``Detections``, whose current selection is taken. Or a table of positions, with
        ``ra``, ``dec``, ``wave``, perhaps ``shotid``, and no ``detectid``.
    model
        A registered name, a model's folder or a `Model`. `load_model` says which is the default.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
    refine
        For positions: move each to the best S/N within about 1″ and 6 Å, as the pipeline does.
    add
        Further columns: ``"prob"``, ``"uncertainty"``, or a plugin's.
    device
        A torch device, such as ``"cuda"``. The default is the CPU.
    jobs
        The cores to use. The default is all that the allocation allows.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
    progress
        Called with the rows done and the total.

    Returns
    -------
    astropy.table.Table
        ``detectid``, ``cnn_score``, ``cnn_status`` and the added columns, for each selected id in order.
        Positions get a row for each shot that covers them, with the fit there and their own columns. Its
        ``meta`` is the provenance.

    Examples
    --------
    >>> scores = hetdex_cnn.score([3000000007, 5000000003], root="demo")
    >>> scores.colnames
    ['detectid', 'cnn_score', 'cnn_status']
    """
    from astropy.table import Table

    selection = Selection.of(detectid, rows)
    options = RunOptions(device, jobs, scheduler, progress)
    columns, record = _score(source, model, selection, load_columns(add), options, refine, Summary())
    return Table(columns, meta=record, copy=False)


def write_scores(
    source: Input,
    output: PathLike,
    model: ModelLike | None = None,
    *,
    detectid: Ids = None,
    refine: bool = True,
    add: str | Iterable[str] = (),
    overwrite: bool = False,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Summary:
    """Score detections as `score` does, and write the table. A killed run resumes where it stopped.

    Parameters
    ----------
    output
        The table to write, in the format of its extension.
    overwrite
        Replace ``output`` if it exists.
    source, model, detectid, refine, add, device, jobs, scheduler, progress, **rows
        As for `score`.

    Returns
    -------
    Summary
        Counts of the selected rows, and notes on the run.

    Examples
    --------
    >>> path = "demo/hdr3/detect/detect_hdr3.h5"
    >>> hetdex_cnn.write_scores(path, "one_shot.fits", shotid=20200101001).complete
    True
    """
    selection = Selection.of(detectid, rows)
    path = check_table_output(output, overwrite, [source, selection])
    saved = FinishedWork(path)
    options = RunOptions(device, jobs, scheduler, progress, saved)
    with summarised() as summary:
        columns, record = _score(source, model, selection, load_columns(add), options, refine, summary)
        write_table(columns, path, record)
    saved.discard()
    return summary
