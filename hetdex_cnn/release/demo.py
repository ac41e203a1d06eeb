"""The main job from end to end, on a simulated survey."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from hetdex_cnn.core.aliases import PathLike, Progress, no_progress
from hetdex_cnn.core.drawing import save
from hetdex_cnn.core.notes import tell
from hetdex_cnn.core.outputs import new_file
from hetdex_cnn.core.status import SCORE
from hetdex_cnn.model.gallery import gallery
from hetdex_cnn.release.release import make_release
from hetdex_cnn.scoring.annotate import annotate
from hetdex_cnn.scoring.tables import read_scores
from hetdex_cnn.survey.paths import release_files
from hetdex_cnn.synthetic.simulate import simulate
from hetdex_cnn.vetting.check import explain

_SHOWN, _COLUMNS = 15, 5


def demo(
    folder: PathLike = "demo",
    *,
    seed: int = 0,
    shots: int = 6,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> list[Path]:
    """Simulate a survey, annotate its three releases, and make a catalog release of it.

    Parameters
    ----------
    folder
        Where to write. The default survey takes 0.8 GB.
    seed, shots, overwrite, jobs, progress
        As for `simulate`.

    Returns
    -------
    list of Path
        What to open: a gallery of the best and worst candidates, and the release's report.

    Examples
    --------
    >>> paths = hetdex_cnn.demo("another_demo")  # doctest: +SKIP
    """
    survey = simulate(folder, seed=seed, shots=shots, overwrite=overwrite, jobs=jobs, progress=progress)
    tell(f"simulated {survey.candidates:,} candidates, of which {survey.real:,} are real")
    root, files = survey.root, release_files(survey.root)
    for path in files:
        summary = annotate(path, jobs=jobs)
        tell(f"annotated {path.relative_to(root)}: {summary.good} of {summary.rows} rows scored")

    (scores,) = read_scores(files)
    ranked = scores.detectid[np.argsort(-scores.columns[SCORE])][: np.isfinite(scores.columns[SCORE]).sum()]
    explained = explain(np.r_[ranked[:_SHOWN], ranked[-_SHOWN:]], root=root, jobs=jobs)
    rows = {"best": np.arange(_SHOWN), "worst": _SHOWN + np.arange(_SHOWN)}
    with new_file(root / "candidates.png") as partial:
        save(gallery(explained, rows, _COLUMNS, maps=False), partial, simulated=True)
    made = make_release(
        root / "source_catalog.fits", root / "release", scores=files, n_ifu=survey.n_ifu, overwrite=True
    )
    tell(made["answer"])
    return [root / "candidates.png", root / "release" / "report.html"]
