"""A whole simulated survey: in shot and detection files, or as stored cutouts alone."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from astropy.table import Table

from hetdex_cnn.core.aliases import Array, PathLike, Progress, no_progress
from hetdex_cnn.core.arrays import end_to_end
from hetdex_cnn.core.errors import InputError, OutputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.threads import allowed_cores
from hetdex_cnn.synthetic import files
from hetdex_cnn.synthetic.ancillary import write_tables
from hetdex_cnn.synthetic.ifu import ConditionKeywords, Conditions
from hetdex_cnn.synthetic.plan import Observed, SurveyPlan, checked_plan
from hetdex_cnn.synthetic.sparse import FIELD_SIDE
from hetdex_cnn.tableio.overwrite import OutputFolder
from hetdex_cnn.tableio.write import write_table

#: The real catalog has this many candidates to an IFU. The quick sampler packs ours far more densely.
CANDIDATES_PER_IFU = 3.8
PLANTED_TABLE, MANIFEST = "planted.fits", "simulation.json"


@dataclass
class Simulation:
    """Where a simulated survey lies, and what it holds.

    Attributes
    ----------
    root : Path
    candidates, real : int
    n_ifu : int
        The number of IFU observations in which the real survey finds as many candidates; for a sparse
        survey, the number that was searched.
    """

    root: Path
    candidates: int
    real: int
    n_ifu: int


def simulate(
    folder: PathLike,
    *,
    seed: int = 0,
    shots: int = 6,
    cutouts: int | None = None,
    sparse: bool = False,
    ifus: int = 1,
    visits: int = 1,
    conditions: Conditions | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **settings: Unpack[ConditionKeywords],
) -> Simulation:
    """Write a simulated survey, with its truth, source catalog, votes and ancillary catalogs.

    Parameters
    ----------
    folder
        Where to write. It may hold nothing but an earlier simulation.
    seed
        The same seed gives the same survey, whatever ``jobs`` is.
    shots
        How many shot files. Each has 115 MB and about 280 candidates, and they are shared among
        three releases.
    cutouts
        Write this many stored cutouts, from the same physics, and no shot or detection files.
    sparse
        Plant only as many lines as the sky has, and find the candidates by a blind search of whole
        frames. The survey is one release, hdr5, of 230 MB and about 5 candidates an IFU, and
        ``planted.fits`` lists all that was planted. With ``cutouts``, the frames stay in memory.
    ifus
        The IFUs in each shot of a sparse survey.
    visits
        The nights on which a sparse survey sees each field, in consecutive shots, which ``shots`` all
        counts. They share the sources, and each has its own weather, pointing and astrometric error.
    conditions
        The sky, the noise and the mix of candidates. By default those of ``Conditions()``.
    overwrite
        Replace an earlier simulation.
    jobs
        The cores to use; by default all that are allowed.
    progress
        Called with the work done and the whole of it.
    **settings
        Any field of `Conditions`, such as ``seeing=2.3``. It prevails over that of ``conditions``.

    Returns
    -------
    Simulation

    Examples
    --------
    >>> made = hetdex_cnn.simulate("poor_nights", cutouts=50, seeing=2.3, sky=1.6)
    >>> made.candidates
    50
    """
    changes: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    conditions = dataclasses.replace(conditions or Conditions(), **changes)
    if sparse and "real_fraction" in changes:
        raise InputError(
            "A sparse survey's real share follows from its sky. In place of `real_fraction=`, give "
            "`density=` for more lines, or `noise_excess=` for more noise peaks."
        )
    plan = checked_plan(seed, conditions, shots, ifus, sparse, cutouts, visits)
    cores = allowed_cores(jobs)
    written = [MANIFEST, PLANTED_TABLE, *files.PATTERNS]
    output = OutputFolder(folder, overwrite, written, inputs=[], replaces_surveys=True)
    if output.holds_files and not (output.path / MANIFEST).is_file():
        raise OutputError(f"{folder} holds files that the simulator did not write. Name another folder.")

    options = {"seed": seed, "shots": None if cutouts else shots, "cutouts": cutouts, "sparse": sparse}
    options |= {"ifus": ifus, "visits": visits, **dataclasses.asdict(conditions)}
    if visits == 1:
        # A calibration serves only the settings that it records, and these two then have no effect.
        del options["visits"], options["lasting_faults"]
    record = provenance(options, simulated=True)
    with output.writing() as partial:
        counts = _write_survey(partial, plan, record, cores, progress)
    if not counts["candidates"]:
        warn("The search found no candidate. Raise `shots=`, `density=` or `noise_excess=`.")
    return Simulation(output.path, **counts)


class _Ledger:
    """Passes a survey's IFUs on to its files, and keeps their rows of the tables that are written last."""

    def __init__(self, plan: SurveyPlan, progress: Progress) -> None:
        self.plan = plan
        self.progress = progress
        self.detections: list[dict[str, Array]] = []
        self.planted: list[dict[str, Array]] = []

    def noting(self, survey: Iterable[Observed]) -> Iterator[Observed]:
        wanted, count = self.plan.cutouts, 0
        for observed in survey:
            if wanted:
                observed = observed.first(wanted - count)
            count += len(observed.rows)
            self.detections.append(files.detection_records(observed))
            if self.plan.sparse:
                self.planted.append(files.planted_records(observed))
            yield observed
            if wanted:
                self.progress(count, wanted)
            else:
                self.progress(len(self.detections), self.plan.shots * self.plan.ifus)
            if count == wanted:
                return


def _write_survey(
    folder: Path, plan: SurveyPlan, record: Mapping[str, Any], cores: int, progress: Progress
) -> dict[str, int]:
    """Observe the ``plan`` into an empty folder, with ``record`` as provenance, and count what it holds."""
    ledger = _Ledger(plan, progress)
    survey = ledger.noting(plan.observations(cores))
    if plan.cutouts:
        files.write_cutouts(folder, survey, plan.cutouts, record)
    else:
        files.write_releases(folder, survey, record)

    candidates = Table(end_to_end(ledger.detections))
    write_tables(folder, candidates, dict(record), plan.stream(4))
    n_ifu = max(1, round(len(candidates) / CANDIDATES_PER_IFU))
    manifest = dict(record)
    if plan.sparse:
        n_ifu = len(ledger.detections)
        manifest["planted_arcsec2"] = n_ifu * FIELD_SIDE**2
        write_table(Table(end_to_end(ledger.planted)), folder / PLANTED_TABLE, dict(record))
    counts = {"candidates": len(candidates), "real": int(candidates["label"].sum()), "n_ifu": n_ifu}
    (folder / MANIFEST).write_text(json.dumps(manifest | counts, indent=1))
    return counts
