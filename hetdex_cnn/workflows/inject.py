"""Trial lines, negative peaks and artifacts in a survey's own pixels. The survey's files are only read."""

from __future__ import annotations

import itertools
import json
import numbers
import time
from collections import Counter
from collections.abc import Mapping

from hetdex_cnn.aliases import Ids, Input, PathLike, Progress, Shots, no_progress
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.errors import InputError, OutputError
from hetdex_cnn.hdf5.new_file import new_hdf5
from hetdex_cnn.injection.closure import describe
from hetdex_cnn.injection.run import Injector, catalog_sample, tested_shots
from hetdex_cnn.injection.stored import InjectionWriter
from hetdex_cnn.injection.tasks import ShotRunner
from hetdex_cnn.injection.trials import REQUEST
from hetdex_cnn.provenance import provenance
from hetdex_cnn.summary import Note, Summary
from hetdex_cnn.util.outputs import new_file
from hetdex_cnn.util.resume import FinishedWork
from hetdex_cnn.util.workers import Workers
from hetdex_cnn.workflows.outputs import check_output

#: The most trials of each kind. A detected one takes 27 kB of the output.
MOST_TRIALS = 2_000_000
#: By default this many artifacts are tried for each negative peak. About a quarter are detected.
_ARTIFACTS_PER_NEGATIVE = 3


def inject(
    source: Input,
    output: PathLike,
    *,
    n: int = 10_000,
    negatives: int = 0,
    artifacts: int | None = None,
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
    negatives
        Also search the sign-flipped spectra until this many peaks are found. A calibration needs 1,000.
    artifacts
        The trials of the simulator's artifacts. The default is three for each of ``negatives``.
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
    _require_counts(n=n, negatives=negatives, artifacts=artifacts or 0)
    if artifacts is None:
        artifacts = min(_ARTIFACTS_PER_NEGATIVE * negatives, MOST_TRIALS)
    if not n + negatives + artifacts:
        raise InputError("There is nothing to do: `n=`, `negatives=` and `artifacts=` are all 0.")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"`seed=` must be a whole number from 0 up, not {seed!r}.")
    path = check_output(output, overwrite, inputs=[source, selection])
    if path.suffix.lower() not in (".h5", ".hdf5"):
        raise OutputError(f"{output}: injections are written as HDF5, so the name must end in .h5.")

    saved, total = FinishedWork(path), n + negatives + artifacts
    with select(source, selection) as targets, Workers(jobs, scheduler) as workers:
        _require_shots(targets)
        runner = ShotRunner(workers, saved)
        try:
            usable, closures = tested_shots(targets, runner)
        except InputError:
            saved.discard(everything=False)
            raise
        injector = Injector(usable, runner, seed, lambda done: progress(done, total))
        options = {
            "source": source,
            **vars(selection),
            "n": n,
            "negatives": negatives,
            "artifacts": artifacts,
            "seed": seed,
        }
        record = provenance(
            options, simulated=targets.simulated, stored_as="cutouts", closure=json.dumps(closures)
        )
        with new_file(path) as partial, new_hdf5(partial, record) as h5:
            writer = InjectionWriter(h5, total, closures, catalog_sample(targets))
            for trials in itertools.chain(
                injector.lines(n), injector.negatives(negatives), injector.artifacts(artifacts)
            ):
                writer.put(trials)
            if not any(count["tried"] for count in injector.counts.values()):
                saved.discard(everything=False)
                cause = next(iter(runner.unusable.values()), "The shots hold no negative peak.")
                raise InputError(f"No trial could be made. {cause}")
            writer.finish()
    saved.discard()
    progress(total, total)
    counts: Counter[str] = sum(injector.counts.values(), Counter())
    return Summary(
        rows=counts["tried"],
        good=counts["detected"],
        reused=counts["reused"],
        missing=list(runner.unusable),
        notes=[
            *(Note(describe(closure)) for closure in closures),
            *_notes(injector.counts, n, negatives),
        ],
        seconds=time.monotonic() - start,
    )


def _require_counts(**counts: int) -> None:
    for name, count in counts.items():
        if (
            isinstance(count, bool)
            or not isinstance(count, numbers.Integral)
            or not 0 <= count <= MOST_TRIALS
        ):
            raise InputError(f"`{name}=` must be a whole number from 0 to {MOST_TRIALS:,}, not {count!r}.")


def _require_shots(targets: Targets) -> None:
    if targets.places.stored is not None:
        raise InputError(
            f"{targets.places.stored.name} holds cutouts, and lines are planted in whole shots. Give a "
            "detection file or a catalog."
        )
    if not len(targets):
        raise InputError("No row is selected, so there is no shot to plant in.")
    targets.check(REQUEST)


def _notes(counts: Mapping[str, Counter[str]], n: int, negatives: int) -> list[Note]:
    notes = [
        Note(f"{counts[kind]['detected']:,} of {counts[kind]['tried']:,} trial {kind}s were detected")
        for kind in ("line", "artifact")
        if counts[kind]["tried"]
    ]
    if counts["line"]["tried"] < n:
        notes.append(
            Note.warning(
                f"{n - counts['line']['tried']:,} of the {n:,} lines fell in unusable shots, or found no "
                "blank sky"
            )
        )
    peaks = counts["negative"]["tried"]
    if peaks < negatives:
        notes.append(
            Note.warning(f"the shots hold only {peaks:,} of the {negatives:,} negative peaks asked for")
        )
    elif peaks:
        notes.append(Note(f"{peaks:,} negative peaks were found"))
    return notes
