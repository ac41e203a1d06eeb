"""The units that tables declare."""

from __future__ import annotations

import logging
import warnings
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array

log = logging.getLogger(__name__)

#: Spellings that astropy does not know, or takes for amperes and for time.
_SPELLINGS = {
    **dict.fromkeys(["a", "å", "aa", "ang", "angstrom", "angstroms"], "Angstrom"),
    **dict.fromkeys(["°", "deg", "degree", "degrees"], "deg"),
    **dict.fromkeys(["j2000", "n"], ""),  # what stands in a unit's place, and is none
    **dict.fromkeys(["h", "hr", "hour", "hours"], "hourangle"),
    **dict.fromkeys(["rad", "radian", "radians"], "rad"),
    **dict.fromkeys(["µm", "μm", "microns"], "um"),
    **dict.fromkeys(["nm", "nanometers", "nanometres"], "nm"),
}


def parse_unit(declared: Any) -> Any:
    """An astropy unit from a unit or its text; None if there is none, or if nobody could know it."""
    from astropy import units

    if not isinstance(declared, str):
        return None if isinstance(declared, units.UnrecognizedUnit) or not str(declared) else declared
    text = _SPELLINGS.get(declared.strip().lower(), declared.strip())
    for style in ("generic", "fits", "cds") if text.strip("-") else ():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            unit = units.Unit(text, format=style, parse_strict="silent")
        if not isinstance(unit, units.UnrecognizedUnit):
            return unit
    return None


def convert(values: Array, declared: Any, wanted: str, origin: str) -> Array:
    """``values``, which a table declares to be in the unit ``declared``, in the unit ``wanted``."""
    if str(declared) == wanted:
        return values
    unit = parse_unit(declared)
    if unit is None or unit == wanted or str(unit).startswith(f"{wanted}("):  # as mag(AB) is mag
        return values
    if str(unit) in ("A", "h"):
        unit = parse_unit(str(unit))
    if unit.is_equivalent(wanted):
        converted = np.asarray(unit.to(wanted, values))
        # Numbers in a scaled unit, such as 1e-17 erg, are often labelled with the plain one.
        mislabelled = parse_unit(wanted).scale < 1e-12 and np.count_nonzero(converted > 1e12) > (
            np.count_nonzero(converted <= 1e12)
        )
        if not mislabelled:
            return converted
    log.warning("%s cannot be in %s, and is taken to be in %s", origin, unit, wanted)
    return values
