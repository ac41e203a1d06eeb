"""Why a model gave its scores."""

from __future__ import annotations

import dataclasses
import json
import logging
from typing import Any

import numpy as np

from hetdex_cnn.aliases import PathLike, Progress, no_progress
from hetdex_cnn.cutouts.batch import Cutouts
from hetdex_cnn.cutouts.gather import gather
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.errors import InputError
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.gradcam import Explanation, grad_cam
from hetdex_cnn.model.inputs import CROP
from hetdex_cnn.provenance import provenance
from hetdex_cnn.scores.run import choose_model
from hetdex_cnn.status import usable
from hetdex_cnn.util.arrays import first_few
from hetdex_cnn.util.outputs import new_folder
from hetdex_cnn.workflows.outputs import check_output

log = logging.getLogger(__name__)

#: The maps of this many rows take 2 GB, and their cutouts 5 GB.
MOST_ROWS = 500_000
#: The first rows are drawn on the sheets, and the very first on cards of their own.
ON_SHEETS, ON_CARDS = 16, 8
_PICTURES = ["gradcam.png", "spectra.png", *(f"card_{'[0-9]' * digits}.png" for digits in range(1, 20))]


def _explained(
    source: Any, selection: Selection, model: Any, device: str | None, jobs: int | None, progress: Progress
) -> tuple[Explanation, Cutouts, Model]:
    with select(source, selection) as candidates:
        if not 0 < len(candidates) <= MOST_ROWS:
            raise InputError(f"{len(candidates):,} rows are selected. Select 1 to {MOST_ROWS:,} to explain.")
        chosen = choose_model(candidates, model, device)
        if len(unknown := candidates.detectid[candidates.rows < 0]):
            log.warning(
                "%s ids are not in the input, so their maps are empty: %s",
                len(unknown),
                first_few(unknown, 20),
            )
        cutouts = gather(candidates, dataclasses.replace(chosen.request, fiber_width=CROP), jobs)
    return grad_cam(chosen, cutouts, jobs, progress), cutouts, chosen


def explain(
    source: Any,
    output: PathLike | None = None,
    model: Any = None,
    *,
    device: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **selection: Any,
) -> Explanation:
    """Grad-CAM++ maps of both convolutional layers, for each selected detection.

    With ``output``, that folder gets the result as ``gradcam.npz``, and pictures of the first rows.
    """
    path = None if output is None else check_output(output, overwrite, folder=True)
    found, cutouts, chosen = _explained(source, Selection(**selection), model, device, jobs, progress)
    if path is None:
        return found
    from hetdex_cnn.report.cutouts import card, collapsed_spectra, gallery
    from hetdex_cnn.report.drawing import save

    facts = provenance({"source": source, **selection}, simulated=cutouts.simulated, **chosen.facts)
    shown = np.flatnonzero(usable(found.cnn_status))[:ON_SHEETS]
    figures = {f"card_{found.detectid[i]}": card(found, cutouts, i, chosen.name) for i in shown[:ON_CARDS]}
    if len(shown):
        figures["gradcam"] = gallery(found, {"cutout": shown}, min(4, len(shown)), maps=True)
        figures["spectra"] = collapsed_spectra(found, {str(found.detectid[i]): i for i in shown})
    with new_folder(path, _PICTURES) as partial:
        np.savez(partial / "gradcam.npz", **vars(found), provenance=json.dumps(facts))
        for name, figure in figures.items():
            save(figure, partial / f"{name}.png", cutouts.simulated)
    return found


def plot(source: Any, detectid: int, model: Any = None, **selection: Any) -> Any:
    """A matplotlib Figure of one detection: its cutout, brightest fibres, Grad-CAM++ maps and score."""
    from hetdex_cnn.report.cutouts import card
    from hetdex_cnn.report.drawing import mark_simulated

    if np.size(detectid) != 1:
        raise InputError("plot draws one detection. `explain` takes several.")
    found, cutouts, chosen = _explained(
        source, Selection(detectid, **selection), model, None, None, no_progress
    )
    figure = card(found, cutouts, 0, chosen.name)
    if cutouts.simulated:
        mark_simulated(figure)
    return figure
