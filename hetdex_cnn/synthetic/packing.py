"""Sampled candidates packed into whole frames, far more densely than the sky has them."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.sky import distance
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.candidates import Extractor
from hetdex_cnn.synthetic.frames import Frames, stamp_pixels
from hetdex_cnn.synthetic.ifu import Ifu
from hetdex_cnn.synthetic.sampler import Sample
from hetdex_cnn.synthetic.scene import CENTRE, OWN_ROWS

#: A candidate's pixels are pasted this many columns to each side: all that its fit sees.
_REACH = 28
#: It has to itself the fibres within this many arcsec. The farther ones weigh little.
_CLAIMED = 3.2
_POSITIONS_TO_TRY = 1500


def pack(ifu: Ifu, wave: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Positions for lines at ``wave``, so that no two share the pixels that their fits see.

    Returns the positions, and which of the lines found room.
    """
    options = ifu.random_positions(_POSITIONS_TO_TRY, rng)
    exposed = ifu.nearest(options)
    # The nearest fibre stands in for those that are not claimed.
    claimed = np.where(distance(ifu.position[exposed] - options[:, None]) < _CLAIMED, exposed, exposed[:, :1])
    margin = 4 * _REACH
    taken = np.zeros((virus.DETECTOR + 2 * margin, len(ifu)), bool)
    chosen = np.full(len(wave), -1)
    for line, column in enumerate(np.rint(virus.column_of(wave)).astype(int) + margin):
        free = np.flatnonzero(~taken[column][claimed].any(axis=1))
        if len(free):
            chosen[line] = rng.choice(free)
            taken[column - 2 * _REACH - 1 : column + 2 * _REACH + 2, claimed[chosen[line]]] = True
    return options[chosen], chosen >= 0


def observe(ifu: Ifu, orders: Array, sampled: Sample, rng: np.random.Generator) -> tuple[Extractor, Array]:
    """Blank frames with the ``sampled`` stamps pasted in, and the candidates as measured in those frames.

    Measuring them again makes the catalog agree with the stored spectra. A few then fail its cuts.
    """
    frames = Frames(ifu)
    frames.expose(rng)
    orders, exposed = orders[sampled.order], sampled.rows["exposed"]
    pasted = np.s_[:, :, : OWN_ROWS + 1, CENTRE - _REACH : CENTRE + _REACH + 1]
    index, on_detector = stamp_pixels(ifu.sites(orders["position"], orders["wave"], exposed), exposed)
    index, on_detector, stamps = index[pasted], on_detector[pasted], sampled.stamps[pasted]
    # Where two stamps meet in a fibre, the candidate that is nearer to it prevails.
    for fiber in reversed(range(exposed.shape[1])):
        frames.pixels.put(index[:, fiber][on_detector[:, fiber]], stamps[:, fiber][on_detector[:, fiber]])
    extractor = Extractor(frames.reduce())
    rows, passed = extractor.measure(sampled.rows["position"], sampled.rows["wavein"])
    for name in ("family", "true_flux"):
        rows[name] = sampled.rows[name]
    return extractor, rows[passed]
