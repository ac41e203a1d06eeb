"""Refusing two places that give the same ids to different detections.

Ids are renumbered when detection files are merged, and do not carry over between reductions. So a
catalog, or stored cutouts, may hold ids that mean other detections in the files at hand.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.survey import sky
from hetdex_cnn.survey.catalog import is_known

COMPARED = ("shotid", "sn", "ra", "dec", "wave")
#: Å. Rounding, and the step from air to vacuum, stay well inside the first. A fit may end further than
#: that from the centre of its cutout, but not outside the model's window.
_NEAR_WAVE, _ACROSS_THE_WINDOW = 10, 50
#: Arcsec. A catalog's position may be that of the source, which for a large galaxy lies minutes from the
#: detection, but not beyond the reach of one shot.
_NEAR, _ACROSS_A_SHOT = 5, 11 * 60
#: Arcsec: the furthest that rounding both coordinates to 0.01° moves a position.
_ROUNDING = 26
#: Fewer rows than this may well all belong to large galaxies.
_FEWEST_FOR_MOST = 10


def _gap(name: str, ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> Array:
    """How far apart the values of a positive quantity are; NaN where one is missing or a placeholder."""
    if name not in ours or name not in theirs:
        return np.empty(0)
    one, other = ours[name], theirs[name]
    return np.where((one > 0) & (other > 0), np.abs(one - other), np.nan)


def _separation(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> Array:
    """In arcsec, as long as it is small; less what rounding explains, if ours have only two decimals."""
    if not {"ra", "dec"} <= ours.keys() & theirs.keys():
        return np.empty(0)
    separation = sky.distance(sky.offsets(ours["ra"], ours["dec"], theirs["ra"], theirs["dec"]))
    is_exact = any(np.any(np.abs(ours[name] - ours[name].round(2)) > 2e-5) for name in ("ra", "dec"))
    return separation if is_exact else separation - _ROUNDING


def _most_exceed(gap: Array, limit: float) -> bool:
    """Whether more than half of the known gaps exceed the limit."""
    return bool(np.count_nonzero(gap > limit) > np.count_nonzero(is_known(gap)) / 2)


def _clashes(
    ours: Mapping[str, Array], theirs: Mapping[str, Array], own_positions: bool
) -> dict[str, tuple[str, Array]]:
    """For each way to differ: the columns that show it, and the mask of the rows that differ so."""
    wave_gap, separation = _gap("wave", ours, theirs), _separation(ours, theirs)
    wave_limit = _NEAR_WAVE if _most_exceed(wave_gap, _NEAR_WAVE) else _ACROSS_THE_WINDOW
    # Wavelengths tell a shot's detections apart. Without them, most of the positions must do it.
    must_be_near = own_positions or (
        not is_known(wave_gap).any()
        and np.count_nonzero(is_known(separation)) >= _FEWEST_FOR_MOST
        and _most_exceed(separation, _NEAR)
    )
    return {
        "from other shots": ("shotid", _gap("shotid", ours, theirs) > 0),
        "at other positions": ("ra dec", separation > (_NEAR if must_be_near else _ACROSS_A_SHOT)),
        "at other wavelengths": ("wave", wave_gap > wave_limit),
    }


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
    for how, (shown, clash) in _clashes(ours, theirs, own_positions).items():
        if clash.any():
            row = clash.argmax()
            there, here = (
                " ".join(str(side[name][row].round(4)) for name in shown.split()) for side in (theirs, ours)
            )
            raise InputError(
                f"{names[1]} has {clash.sum():,} of the ids of {names[0]} {how}, such as {detectid[row]} "
                f"({there}, not {here}). They are not the same detections: were the ids renumbered by a "
                "merge, or is one from another reduction?"
            )


def shown_to_be_the_same(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> bool:
    """Whether two places give most of their common rows the same shot, wavelength or S/N, to rounding."""
    limits = {"shotid": 0, "wave": _NEAR_WAVE, "sn": 0.051}
    gaps = {name: _gap(name, ours, theirs) for name in limits}
    return any(is_known(gap).any() and not _most_exceed(gap, limits[name]) for name, gap in gaps.items())
