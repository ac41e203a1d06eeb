"""Cutouts for a selection, in memory or in a file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Progress, no_progress
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.cutouts.pool import Workers
from hetdex_cnn.cutouts.source import Targets
from hetdex_cnn.cutouts.stored import ROWS_PER_TASK
from hetdex_cnn.errors import InputError
from hetdex_cnn.status import Status, usable
from hetdex_cnn.util.arrays import blocks

#: The most that is returned as one batch in memory: 1.6 million cutouts with their fibres take 30 GB.
LARGEST_BATCH = 64 << 30


def _batches(candidates: Targets, request: Request, workers: Workers, progress: Progress) -> Iterator[Any]:
    """Positions and their cutouts, for every candidate."""
    absent = np.flatnonzero(candidates.rows < 0)
    done = len(absent)
    for part in blocks(len(absent), ROWS_PER_TASK):
        yield absent[part], Cutouts.empty(candidates.detectid[absent[part]], request, Status.MISSING)
    for task, batch in workers.run(candidates.tasks(request), request):
        batch.detectid = candidates.detectid[task.positions]
        yield task.positions, batch
        done += len(batch)
        progress(done, len(candidates))


def gather(
    candidates: Targets,
    request: Request,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Cutouts:
    """All the candidates' cutouts as one batch."""
    candidates.check(request)
    request = candidates.pixels.fit(request)
    size = 4 * len(candidates) * request.height * (request.width + 4 * request.fiber_width)
    if size > LARGEST_BATCH:
        raise InputError(
            f"These cutouts would take {size >> 30} GB of memory. Select fewer, or write them to a file."
        )
    out = Cutouts.empty(candidates.detectid, request)
    out.sn, out.simulated = candidates.sn, candidates.simulated
    with Workers(candidates, jobs, scheduler) as workers:
        for positions, batch in _batches(candidates, request, workers, progress):
            for name, values in batch.arrays().items():
                if name != "detectid":
                    getattr(out, name)[positions] = values
    if out.weights is not None and usable(out.status).any() and not out.weights.any():
        out.weights = None
    return out
