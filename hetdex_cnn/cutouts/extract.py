"""Cutouts from a shot file, equal to those of hetdex_api's get_spec2D."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.status import Status, flag
from hetdex_cnn.cutouts.batch import TOP_FIBERS, Cutouts, Request, centre
from hetdex_cnn.survey.shots import Fibers, ShotFile

#: Bytes of image to read between two sums: enough to spread numpy's overhead, and within the cache.
_BLOCK_BYTES = 6 << 20
#: Where each read waits, the threads need more reads at a time.
_SLOW_BLOCK_BYTES = 24 << 20
#: A detection has about twenty.
MOST_FIBERS = 1000


def rank_fibers(counts: Array, weight: Array) -> tuple[Array, Array, Array]:
    """Sort each detection's fibres by falling weight. They follow each other in ``weight``, ``counts`` each.

    Returns the detections that have 1 to `MOST_FIBERS`; their fibres, as indices; and each fibre's share of
    the detection's total weight. The last two are (detections, most fibres), and at least four wide. Spare
    places repeat the top fibre with share 0. Of equal weights the later comes first, as upstream sorts.
    """
    ranked = np.flatnonzero((counts > 0) & (counts <= MOST_FIBERS))
    rank = np.arange(counts[ranked].max(initial=TOP_FIBERS))
    order = np.lexsort((weight, np.repeat(np.arange(len(counts)), counts)))
    exists = rank < counts[ranked, None]
    slots = order[np.cumsum(counts)[ranked, None] - 1 - np.where(exists, rank, 0)]
    shares = np.where(exists, weight[slots], 0).astype(np.float32)
    with np.errstate(all="ignore"):
        return ranked, slots, shares / shares.sum(axis=1, keepdims=True, dtype=float).astype(np.float32)


def cut(
    shot: ShotFile,
    detectid: Array,
    counts: Array,
    fibers: Fibers,
    request: Request,
    alter: Callable[[Array, Array, Array, Array], None] | None = None,
) -> Cutouts:
    """Cutouts of detections whose rows of ``/Fibers`` follow each other in ``fibers``, ``counts`` to each.

    ``alter`` may change the single fibres' windows, in place, before they are summed. It is called with some
    windows (m, height, width), their indices into ``fibers``, and the row and column of their centres.
    """
    cutouts = Cutouts.empty(detectid, request, Status.MISSING)
    listed, slots, shares = rank_fibers(counts, fibers["weight"])
    if len(listed) == 0:
        return cutouts
    spots = shot.locate(fibers)
    whole = np.flatnonzero(spots.is_found[slots].all(axis=1))
    # Neighbours on the detector follow each other, and share their reads.
    whole = whole[np.lexsort((spots.row[slots[whole, 0]], fibers["multiframe"][slots[whole, 0]]))]
    rows, slots, shares = listed[whole], slots[whole], shares[whole]
    cutouts.status[rows] = 0
    flag(
        cutouts.status,
        rows[shot.overhangs(spots, request.height, request.width)[slots].any(axis=1)],
        Status.EDGE,
    )

    image, row, column = spots.image[slots], spots.row[slots], spots.column[slots]
    per_detection = slots.shape[1] * request.height * shot.shape[1] * 4
    block_bytes = _SLOW_BLOCK_BYTES if shot.reader.needs_threads else _BLOCK_BYTES
    with np.errstate(all="ignore"):
        for part in blocks(len(rows), max(1, block_bytes // per_detection)):
            where = (image[part].ravel(), row[part].ravel(), column[part].ravel())
            pixels = shot.windows(*where, request.height, request.width)
            if alter is not None:
                alter(pixels, slots[part].ravel(), *where[1:])
            pixels = pixels.reshape(-1, slots.shape[1], request.height, request.width)
            cutouts.images[rows[part]] = np.einsum("nk,nkhw->nhw", shares[part], pixels)
            if cutouts.fibers is not None:
                cutouts.fibers[rows[part]] = centre(pixels[:, :TOP_FIBERS], None, request.fiber_width)
    if cutouts.fibers is not None and cutouts.weights is not None:
        cutouts.fibers[np.arange(TOP_FIBERS) >= counts[:, None]] = 0
        cutouts.weights[rows] = shares[:, :TOP_FIBERS]
    if cutouts.wave is not None:
        # Here upstream takes the first of equal weights.
        heaviest = fibers["weight"][slots] == fibers["weight"][slots[:, :1]]
        top = np.where(heaviest, slots, slots[:, :1]).min(axis=1)
        cutouts.wave[rows] = shot.wavelengths(spots.fiber[top], fibers["wavein"][top], request.width)
    cutouts.mark_blanks()
    return cutouts
