"""Scores as columns of a detection file."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import ExitStack

from hetdex_cnn.aliases import Ids, Input, PathLike, Progress, Shots, TableLike, no_progress
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.column_writer import ColumnWriter
from hetdex_cnn.model.ensemble import ModelLike
from hetdex_cnn.scores.annotation import Annotation
from hetdex_cnn.scores.extra_columns import ExtraColumns, load_columns
from hetdex_cnn.scores.file_run import FileRun
from hetdex_cnn.scores.run import RunOptions
from hetdex_cnn.summary import Note, Summary
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.util.files import is_path
from hetdex_cnn.util.resume import FinishedWork
from hetdex_cnn.workflows.get_2dimage import release_closed_files


def annotate(
    path: PathLike,
    model: ModelLike | None = None,
    detectid: Ids = None,
    *,
    shotid: Shots | None = None,
    where: str | None = None,
    root: PathLike | None = None,
    shots: PathLike | None = None,
    cutouts: Input = None,
    selection: Selection | None = None,
    scores: TableLike = None,
    add: str | Iterable[str] = (),
    remove: bool = False,
    recover: bool = False,
    overwrite: bool = False,
    lock: bool = True,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Summary:
    """Add ``cnn_score`` and ``cnn_status`` to a detection file's ``/Detections``, in place.

    Selected rows that have no score yet are scored, so running it again resumes. Nothing else in the
    file changes, whenever the run is killed.

    Parameters
    ----------
    path
        The detection file. It must be closed, in this program too.
    model
        A registered name, a model's folder or a `Model`. `load_model` says which is the default.
    detectid, shotid, where, root, shots, cutouts, selection
        Which rows to take, and where their pixels lie: see `Selection`.
    scores
        Take finished columns from a table, a list of tables or a folder of them, and cut no pixels.
    add
        Further columns: ``"prob"``, ``"uncertainty"``, or a plugin's.
    device
        A torch device, such as ``"cuda"``. The default is the CPU.
    remove
        Take our columns out again.
    recover
        Only clear what a killed run left behind. Every run does that first, but only this one takes the
        file over from a run that has died on another host.
    overwrite
        Score again the rows that have a score. With another model, replace the whole column.
    lock
        False for a file system that has no locks. No other program may then have the file open.
    jobs
        The cores to use. The default is all that the allocation allows.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
    progress
        Called with the rows done and the total.

    Returns
    -------
    Summary
        Counts of the selected rows, and notes on the run.

    Examples
    --------
    >>> summary = hetdex_cnn.annotate("demo/hdr4/detect/detect_hdr4.h5", where="sn > 6")
    >>> summary.complete, summary.model
    (True, 'synthetic')
    """
    start = time.monotonic()
    selection = Selection.of(
        selection, detectid=detectid, shotid=shotid, where=where, root=root, shots=shots, cutouts=cutouts
    )
    extras = load_columns(add)
    _require_one_job(path, selection, scores, extras, remove, recover)
    release_closed_files()
    summary = Summary()
    with ColumnWriter(path, lock=lock, recover=recover) as writer:
        if recover:
            summary.notes.append(Note("recovered" if writer.recovered else "there was nothing to recover"))
        elif remove:
            summary.notes.append(_remove_columns(writer))
        else:
            saved = FinishedWork(writer.path.resolve())
            with ExitStack() as stack:
                writer.check()
                file = stack.enter_context(DetectionFile(writer.path))
                annotation = Annotation(file, overwrite)
                run = FileRun(file, annotation, selection, extras, summary, stack)
                if scores is None:
                    run.score(model, RunOptions(device, jobs, scheduler, progress, saved))
                else:
                    run.take(scores, model, progress)
                del run  # its rows would double the memory of the write
            annotation.review(summary)
            if annotation.changed:
                annotation.write(writer)
            else:
                summary.notes.append(Note("nothing was new, so the file is unchanged"))
            if scores is None:
                # A quick look at a few rows spares the pieces that a long, killed run has saved.
                saved.discard(everything=not selection.chooses_rows)
    summary.seconds = time.monotonic() - start
    return summary


def _require_one_job(
    path: object, selection: Selection, scores: TableLike, extras: ExtraColumns, remove: bool, recover: bool
) -> None:
    if not is_path(path):
        raise InputError(
            "annotate takes the path of a detection file that is closed. `score` takes open ones."
        )
    asks_for_scores = scores is not None or bool(extras.names) or selection.chooses_rows
    if remove + recover + asks_for_scores > 1:
        raise InputError(
            "`remove=True` and `recover=True` act on the whole file, and take no other work with them."
        )
    if scores is not None and extras.from_pixels:
        raise InputError("That `add=` needs pixels, and `scores=` cuts none. Add it to `score` instead.")


def _remove_columns(writer: ColumnWriter) -> Note:
    with DetectionFile(writer.path) as file:
        ours = list(file.record)
    if not ours:
        return Note("the file has none of our columns")
    writer.check()
    writer.write({}, {}, ours)
    return Note(f"removed {', '.join(ours)}")
