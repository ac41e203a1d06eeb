"""A field that is visited on several nights: where each shot points, and what the nights share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.survey import sky
from hetdex_cnn.synthetic.ifu import IFU_SPACING, MOST_IN_A_SHOT, Conditions, Ifu, SimulatedShot

#: The scatter of a shot's recorded positions about the true ones, arcsec on each axis.
ASTROMETRIC_ERROR = 0.35
#: The share of the later visits that see the field through the first one's IFUs.
SAME_IFU_SHARE = 0.6
#: The most by which those are turned, in degrees, and moved, in arcsec on each axis.
_SAME_IFU_TURN, _SAME_IFU_OFFSET = 1.5, 0.8
#: The others may have any rotation, and this offset.
_OTHER_IFU_OFFSET = 4.0
#: Fields lie in rows of this many, so many degrees apart that no two shots of them can overlap.
_FIELDS_IN_A_ROW, _FIELD_SPACING = 50, 1.2


class Visit(SimulatedShot):
    """The shot of a ``field`` on its ``night``, counted from 0. Later nights follow the ``first``.

    ``ra`` and ``dec`` are as recorded, so they and all the fibres are off by ``astrometric_error``.
    """

    def __init__(
        self,
        shotid: int,
        conditions: Conditions,
        rng: np.random.Generator,
        field: int,
        night: int = 0,
        first: Visit | None = None,
    ) -> None:
        super().__init__(shotid, conditions, rng)
        self.first = first or self
        #: The night on which the field was first seen through this shot's IFUs.
        self.ifus_since = 0
        offset, turn = np.zeros(2), 0.0
        if night and rng.random() < SAME_IFU_SHARE:
            offset, turn = _SAME_IFU_OFFSET * rng.uniform(-1, 1, 2), _SAME_IFU_TURN * rng.uniform(-1, 1)
        elif night:
            offset, turn = _OTHER_IFU_OFFSET * rng.uniform(-1, 1, 2), rng.uniform(0, 360)
            self.ifus_since = night
        self.structaz = float(np.float32((self.first.structaz + turn) % 360))
        self.pa = (self.first.pa + turn) % 360

        row, column = divmod(field, _FIELDS_IN_A_ROW)
        self.astrometric_error = rng.normal(0, ASTROMETRIC_ERROR, 2)
        centre = 150 + _FIELD_SPACING * column, 2 + _FIELD_SPACING * row
        self.ra, self.dec = map(float, sky.moved(*centre, offset + self.astrometric_error))

    def ifu_slot(self, number: int) -> int:
        return super().ifu_slot(number) + MOST_IN_A_SHOT * self.ifus_since

    def ifu_centre(self, number: int) -> Array:
        """Each IFU turns about its own centre, so that all of them return to the first night's sky."""
        return self.in_plane(self.first.on_sky(*super().ifu_centre(number)))


@dataclass(frozen=True)
class SharedByNights:
    """What one IFU of a visit has in common with the field's other nights.

    Each night gets the two streams anew, and so draws the same from them.
    """

    #: The IFU about which the sources lie, on the field's first night.
    first_on_sky: Ifu
    sources: np.random.Generator
    #: This IFU on the first night that it saw the field, when its lasting faults were drawn.
    first_on_detector: Ifu
    faults: np.random.Generator

    def source_positions(self, shot: SimulatedShot, n: int) -> Array:
        """The next ``n`` sources of a square of `IFU_SPACING`, which holds all that any night sees."""
        first = self.first_on_sky
        x, y = (first.centre + IFU_SPACING * self.sources.uniform(-0.5, 0.5, (n, 2))).T
        ra, dec = first.shot.true_coordinates(first.shot.on_sky(x, y))
        return sky.offsets(ra, dec, shot.ra, shot.dec) + shot.astrometric_error
