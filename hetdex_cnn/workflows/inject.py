"""Trial lines in a survey's own pixels. The survey's files are only read."""

from __future__ import annotations

import json
import numbers
import time
from collections import Counter

from hetdex_cnn.aliases import Ids, Input, PathLike, Progress, Shots, no_progress
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.errors import InputError, OutputError
from hetdex_cnn.hdf5.new_file import new_hdf5
from hetdex_cnn.injection.closure import describe
from hetdex_cnn.injection.run import plant_in_shots, tested_shots
from hetdex_cnn.injection.stored import InjectionWriter
from hetdex_cnn.injection.tasks import ShotRunner
from hetdex_cnn.injection.trials import REQUEST
from hetdex_cnn.provenance import provenance
from hetdex_cnn.summary import Note, Summary
from hetdex_cnn.util.outputs import new_file
from hetdex_cnn.util.resume import FinishedWork
from hetdex_cnn.util.workers import Workers
from hetdex_cnn.workflows.outputs import check_output

#: A detected trial takes 27 kB of the output.
MOST_TRIALS = 2_000_000


def inject(
    source: Input,
    output: PathLike,
    *,
    n: int = 10_000,
    seed: int = 0,
    detectid: Ids = None,
    shotid: Shots | None = None,
    where: str | None = None,
    root: PathLike | None = None,
    shots: PathLike | None = None,
    selection: Selection | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Summary:
    """Plant trial lines in the shots of a catalog's rows, and search for them as the pipeline would.

    A closure test comes first: a release whose own detections our fit does not reproduce is refused.
    A killed run resumes where it stopped.

    Parameters
    ----------
    source
        A detection file, a catalog or ids. Each shot gets trials in proportion to its selected rows.
    output
        An HDF5 file: stored cutouts of all that was detected, and ``/Injections``, a row for each trial.
    n
        The trial lines in all. About half are detected.
    seed
        The same seed gives the same trials, whatever the number of workers.
    detectid, shotid, where, root, shots, selection
        Which rows, and where their files are: see `Selection`.
    overwrite
        Replace ``output`` if it exists.
    jobs
        The cores to use. The default is all that the allocation allows.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
    progress
        Called with the trials done and the total.

    Returns
    -------
    Summary
        ``rows`` counts the trials and ``good`` the detected ones. ``missing`` names the unusable shots.

    Examples
    --------
    >>> hetdex_cnn.inject("demo/hdr5/detect/detect_hdr5.h5", "forty_trials.h5", n=40, jobs=1).rows
    40
    """
    start = time.monotonic()
    selection = Selection.of(selection, detectid=detectid, shotid=shotid, where=where, root=root, shots=shots)
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or not 1 <= n <= MOST_TRIALS:
        raise InputError(f"`n=` must be a whole number from 1 to {MOST_TRIALS:,}, not {n!r}.")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"`seed=` must be a whole number from 0 up, not {seed!r}.")
    path = check_output(output, overwrite, inputs=[source, selection])
    if path.suffix.lower() not in (".h5", ".hdf5"):
        raise OutputError(f"{output}: injections are written as HDF5, so the name must end in .h5.")

    saved, counts = FinishedWork(path), Counter[str]()
    with select(source, selection) as targets, Workers(jobs, scheduler) as workers:
        _require_shots(targets)
        runner = ShotRunner(workers, saved)
        try:
            usable, closures = tested_shots(targets, runner)
        except InputError:
            saved.discard(everything=False)
            raise
        options = {"source": source, **vars(selection), "n": n, "seed": seed}
        record = provenance(options, **targets.origin, stored_as="cutouts", closure=json.dumps(closures))
        with new_file(path) as partial, new_hdf5(partial, record) as h5:
            writer = InjectionWriter(h5, n, closures)
            for trials, was_saved in plant_in_shots(usable, n, seed, runner):
                writer.put(trials)
                rows = trials["trials"]
                counts.update(
                    tried=len(rows), detected=int(rows["detected"].sum()), reused=len(rows) * was_saved
                )
                progress(counts["tried"], n)
            if not counts["tried"]:
                saved.discard(everything=False)
                raise InputError(f"No trial could be made. {next(iter(runner.unusable.values()), '')}")
            writer.finish()
    saved.discard()
    progress(n, n)
    notes = [Note(describe(closure)) for closure in closures]
    if lost := n - counts["tried"]:
        notes.append(
            Note.warning(f"{lost:,} of the {n:,} lines fell in unusable shots, or found no blank sky")
        )
    return Summary(
        rows=counts["tried"],
        good=counts["detected"],
        reused=counts["reused"],
        missing=list(runner.unusable),
        notes=notes,
        seconds=time.monotonic() - start,
    )


def _require_shots(targets: Targets) -> None:
    if targets.places.stored is not None:
        raise InputError(
            f"{targets.places.stored.name} holds cutouts, and lines are planted in whole shots. Give a "
            "detection file or a catalog."
        )
    if not len(targets):
        raise InputError("No row is selected, so there is no shot to plant in.")
    targets.check(REQUEST)
