"""A stamp of detector pixels about a fibre's trace, and the light that an emission line leaves there.

The simulator and `inject` both plant their lines with this.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.detector import TRACE_OFFSET, fiber_profile
from hetdex_cnn.instrument.fit import unit_line

#: A stamp is centred as a fibre's window of a cutout is, on the rounded trace and column. It is a little
#: wider, so that the cutout can follow the fitted wavelength.
STAMP_ROWS, STAMP_COLUMNS = 9, 108
CENTRE = STAMP_COLUMNS // 2
#: A stamp's rows, and its columns from the centre.
ROW = np.arange(STAMP_ROWS, dtype=np.float32)
X = np.arange(STAMP_COLUMNS, dtype=np.float32) - CENTRE


@dataclass(frozen=True)
class Stamps:
    """Where the stamps of k fibres at each of n sites lie. Their pixels are (n, k, rows, columns)."""

    column: Array  #: (n, k): the fractional detector column of the site's wavelength
    trace: Array  #: (n, k): the stored trace at that column

    def pixels(self) -> tuple[Array, Array]:
        """The detector rows (n, k, 9, 1) and columns (n, k, 1, 108) of the stamps. Some may be off it."""
        rows = np.rint(self.trace)[..., None] + ROW - STAMP_ROWS // 2
        columns = np.rint(self.column)[..., None] + X
        return rows.astype(np.intp)[..., None], columns.astype(np.intp)[:, :, None]

    def profiles(self, traces: Array, trace_offset: float = TRACE_OFFSET) -> Array:
        """(n, k, j, rows): the share in each row of a stamp of the light of j fibres at ``traces`` (n, k, j).

        A stamp catches the edge of its neighbours' light as well as its own fibre's.
        """
        centre = (STAMP_ROWS // 2 + self.trace - np.rint(self.trace) - trace_offset).astype(np.float32)
        higher = (traces - self.trace[..., None]).astype(np.float32)
        return fiber_profile(ROW - centre[..., None, None] - higher[..., None])


def in_rows(light: Array, profiles: Array) -> Array:
    """(n, k, rows, 1): what falls in each row from the ``light`` (n, k, j) of fibres with ``profiles``."""
    return np.einsum("nkj,nkjr->nkr", light, profiles).astype(np.float32)[..., None]


def line_electrons(
    flux: Array, from_centre: Array, sigma: Array | float, gain: Array, red_wing: float = 0.0
) -> Array:
    """The electrons that a line is expected to leave in each column. The arguments broadcast.

    Parameters
    ----------
    flux
        The part of the line's flux that enters a fibre, or that falls in a row of its stamp (`in_rows`).
    from_centre
        Each column's wavelength less the line's, Å.
    sigma
        The line's Gaussian sigma on the detector, Å.
    gain
        Each column's electrons for a unit of ``flux``.
    red_wing
        The share of the flux in a Gaussian twice as wide, two sigmas to the red.
    """
    shape = unit_line(from_centre, sigma)
    if red_wing:
        shape = (1 - red_wing) * shape + red_wing * unit_line(from_centre - 2 * sigma, 2 * sigma)
    return flux * (shape.astype(np.float32) * gain)


def row_weights(profile: Array, axis: int = -1) -> Array:
    """Each row's weight in its fibre's spectrum: the least-squares fit of a ``profile`` along ``axis``."""
    return profile / np.square(profile).sum(axis=axis, keepdims=True)


def sum_rows(weights: Array, stamps: Array) -> Array:
    """(n, k, columns): the rows of ``stamps``, added with ``weights`` (n, k, rows)."""
    return (weights[:, :, None] @ stamps)[:, :, 0]
