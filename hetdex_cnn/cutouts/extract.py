"""Cutouts from a shot file, equal to those of hetdex_api's get_spec2D. This is all that a worker runs."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import TOP_FIBERS, Cutouts, Request, centre
from hetdex_cnn.errors import InputError
from hetdex_cnn.status import Status, flag
from hetdex_cnn.survey.shots import ShotFile
from hetdex_cnn.util.arrays import blocks

#: Bytes of image to read between two sums: enough to spread numpy's overhead, and within the cache.
_BLOCK_BYTES = 6 << 20
#: A detection has about twenty.
MOST_FIBERS = 1000


def rank_fibers(counts: Array, weight: Array) -> tuple[Array, Array]:
    """Each detection's fibres by falling weight, as indices and as shares of its total weight.

    Both are (n, most fibres), and at least four wide. Spare places repeat the top fibre with share 0.
    Every count must be 1 or more. Of equal weights the later comes first, as in upstream's sort.
    """
    if counts.max() > MOST_FIBERS:
        raise InputError(f"A detection has {counts.max():,} rows in /Fibers; the limit is {MOST_FIBERS:,}.")
    rank = np.arange(max(counts.max(), TOP_FIBERS))
    order = np.lexsort((weight, np.repeat(np.arange(len(counts)), counts)))
    exists = rank < counts[:, None]
    slots = order[np.cumsum(counts)[:, None] - 1 - np.where(exists, rank, 0)]
    shares = np.where(exists, weight[slots], 0).astype(np.float32)
    with np.errstate(all="ignore"):
        return slots, shares / shares.sum(axis=1, keepdims=True, dtype=float).astype(np.float32)


def cut(shot: ShotFile, detectid: Array, counts: Array, fibers: Array, request: Request) -> Cutouts:
    """Cutouts of detections whose rows of ``/Fibers`` follow each other in ``fibers``, ``counts`` to each."""
    out = Cutouts.empty(detectid, request, Status.MISSING)
    if not counts.any():
        return out
    listed = np.flatnonzero(counts)
    spots = shot.locate(fibers)
    slots, shares = rank_fibers(counts[listed], fibers["weight"])
    whole = np.flatnonzero(spots.found[slots].all(axis=1))
    # Neighbours on the detector follow each other, and share their reads.
    whole = whole[np.lexsort((spots.row[slots[whole, 0]], fibers["multiframe"][slots[whole, 0]]))]
    rows, slots, shares = listed[whole], slots[whole], shares[whole]
    out.status[rows] = 0
    flag(
        out.status, rows[shot.overhangs(spots, request.height, request.width)[slots].any(axis=1)], Status.EDGE
    )

    image, row, column = spots.image[slots], spots.row[slots], spots.column[slots]
    per_detection = slots.shape[1] * request.height * shot.shape[1] * 4
    with np.errstate(all="ignore"):
        for part in blocks(len(rows), max(1, _BLOCK_BYTES // per_detection)):
            where = (image[part].ravel(), row[part].ravel(), column[part].ravel())
            pixels = shot.windows(*where, request.height, request.width)
            pixels = pixels.reshape(-1, slots.shape[1], request.height, request.width)
            out.images[rows[part]] = np.einsum("nk,nkhw->nhw", shares[part], pixels)
            if out.fibers is not None:
                out.fibers[rows[part]] = centre(pixels[:, :TOP_FIBERS], None, request.fiber_width)
    if out.fibers is not None and out.weights is not None:
        out.fibers[np.arange(TOP_FIBERS) >= counts[:, None]] = 0
        out.weights[rows] = shares[:, :TOP_FIBERS]
    if out.wave is not None:
        # Here upstream takes the first of equal weights.
        heaviest = fibers["weight"][slots] == fibers["weight"][slots[:, :1]]
        top = np.where(heaviest, slots, slots[:, :1]).min(axis=1)
        out.wave[rows] = shot.wavelengths(spots.fiber[top], fibers["wavein"][top], request.width)
    out.mark_blanks()
    return out


def cut_shot(path: str, detectid: Array, counts: Array, fibers: Array, request: Request) -> Cutouts:
    """`cut`, for a shot file by name."""
    with ShotFile(path) as shot:
        return cut(shot, detectid, counts, fibers, request)
