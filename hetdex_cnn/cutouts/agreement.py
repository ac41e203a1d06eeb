"""Refusing two places that give the same ids to different detections.

Ids are renumbered when detection files are merged, and do not carry over between reductions. So a
catalog, or stored cutouts, may hold ids that mean other detections in the files at hand.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.places import is_known
from hetdex_cnn.errors import InputError

COMPARED = ("shotid", "sn", "ra", "dec", "wave")
#: Å. Rounding, and the step from air to vacuum, stay well inside this.
_WAVE_TOLERANCE = 10
#: Arcsec. A catalog's position may be that of the source, which for a large galaxy lies minutes from the
#: detection. So most of the rows must be near; and none may be beyond the reach of one shot.
_NEAR, _ACROSS_A_SHOT = 5, 11 * 60
#: Fewer rows than this may well all belong to large galaxies.
_FEWEST_FOR_MOST = 10


def _separation(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> Array:
    """In arcsec, as long as it is small."""
    east = ((ours["ra"] - theirs["ra"] + 180) % 360 - 180) * np.cos(np.radians(theirs["dec"]))
    return 3600 * np.hypot(east, ours["dec"] - theirs["dec"])


def _clashes(ours: Mapping[str, Array], theirs: Mapping[str, Array], own_positions: bool) -> dict[str, Array]:
    shared = ours.keys() & theirs.keys()
    clashes = {}
    if "shotid" in shared:
        both = is_known(ours["shotid"]) & is_known(theirs["shotid"])
        clashes["from other shots"] = both & (ours["shotid"] != theirs["shotid"])
    if {"ra", "dec"} <= shared:
        separation = _separation(ours, theirs)
        compared = np.count_nonzero(is_known(separation))
        most_are_far = compared >= _FEWEST_FOR_MOST and np.count_nonzero(separation > _NEAR) > compared / 2
        clashes["at other positions"] = separation > (
            _NEAR if own_positions or most_are_far else _ACROSS_A_SHOT
        )
    if "wave" in shared:
        clashes["at other wavelengths"] = np.abs(ours["wave"] - theirs["wave"]) > _WAVE_TOLERANCE
    return clashes


def require_agreement(
    detectid: Array,
    ours: Mapping[str, Array],
    theirs: Mapping[str, Array],
    *,
    names: tuple[str, str],
    own_positions: bool,
) -> None:
    """Compare the `COMPARED` columns that two places have for the same ids. ``names`` are the places'.

    ``own_positions`` is whether our positions are known to be those of the detections themselves.
    """
    for how, clash in _clashes(ours, theirs, own_positions).items():
        if clash.any():
            raise InputError(
                f"{names[1]} has {clash.sum():,} of the ids of {names[0]} {how}, such as "
                f"{detectid[clash][0]}. They are not the same detections: were the ids renumbered by a "
                "merge, or is one from another reduction?"
            )


def shown_to_be_the_same(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> bool:
    """Whether two places give most of the rows the same wavelength or the same S/N."""
    shared = ours.keys() & theirs.keys() & {"wave", "sn"}
    return any(np.isclose(ours[name], theirs[name], rtol=1e-3).mean() > 0.5 for name in shared)
