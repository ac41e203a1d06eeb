"""A whole simulated survey: in shot and detection files, or as stored cutouts alone."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from hetdex_cnn.core.aliases import PathLike, Progress, no_progress
from hetdex_cnn.core.errors import InputError, OutputError
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.threads import allowed_cores
from hetdex_cnn.synthetic import files, survey
from hetdex_cnn.synthetic.shot import Conditions
from hetdex_cnn.tableio.overwrite import OutputFolder

log = logging.getLogger(__name__)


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
    real_fraction: float | None = None,
    artifact_fraction: float | None = None,
    artifact_tilt: float | None = None,
    seeing: float | None = None,
    sky: float | None = None,
    noise_excess: float | None = None,
    density: float | None = None,
    source_size: float | None = None,
    psf_beta: float | None = None,
    red_wing: float | None = None,
    conditions: Conditions | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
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
    real_fraction, artifact_fraction, artifact_tilt, seeing, sky, noise_excess, density
        The fields of `Conditions`, as are ``source_size``, ``psf_beta`` and ``red_wing``.
    source_size, psf_beta, red_wing
        How the true lines depart from those that the pipeline assumes.
    conditions
        All of those at once. A keyword that is also given prevails.
    overwrite
        Replace an earlier simulation.
    jobs
        The cores to use; by default all that are allowed.
    progress
        Called with the work done and the whole of it.

    Returns
    -------
    Simulation

    Examples
    --------
    >>> made = hetdex_cnn.simulate("poor_nights", cutouts=50, seeing=2.3, sky=1.6)
    >>> made.candidates
    50
    """
    given = {
        "real_fraction": real_fraction,
        "artifact_fraction": artifact_fraction,
        "artifact_tilt": artifact_tilt,
        "seeing": seeing,
        "sky": sky,
        "noise_excess": noise_excess,
        "density": density,
        "source_size": source_size,
        "psf_beta": psf_beta,
        "red_wing": red_wing,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    if sparse and real_fraction is not None:
        raise InputError(
            "A sparse survey's real share follows from its sky. In place of `real_fraction=`, give "
            "`density=` for more lines, or `noise_excess=` for more noise peaks."
        )
    conditions = dataclasses.replace(conditions or Conditions(), **changes)
    plan = survey.checked_plan(seed, conditions, shots, ifus, sparse, cutouts)
    cores = allowed_cores(jobs)
    written = [survey.MANIFEST, survey.PLANTED_TABLE, *files.PATTERNS]
    output = OutputFolder(folder, overwrite, written, inputs=[], replaces_surveys=True)
    if output.holds_files and not (output.path / survey.MANIFEST).is_file():
        raise OutputError(f"{folder} holds files that the simulator did not write. Name another folder.")

    options = {"seed": seed, "shots": None if cutouts else shots, "cutouts": cutouts, "sparse": sparse}
    record = provenance({**options, "ifus": ifus, **dataclasses.asdict(conditions)}, simulated=True)
    with output.writing() as partial:
        counts = survey.write_survey(partial, plan, record, cores, progress)
    if not counts.candidates:
        log.warning("The search found no candidate. Raise `shots=`, `density=` or `noise_excess=`.")
    return Simulation(output.path, *counts)
