"""Declared units, and positions on the sky in the notations and frames that archives use."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.tableio.cells import BLANKS, plain

#: The best first. Beside ``RA_det``, a plain ``RA`` is the centre of the detection's source. VizieR's own
#: ``_RAJ2000`` is in degrees, where a table's ``RAJ2000`` may be in hours.
RA_NAMES = (
    *("ra_det", "ra", "ra_hetdex", "target_ra", "_RAJ2000", "RAJ2000", "ra_icrs"),
    *("alpha_j2000", "ra_corrected", "ra_deg", "right_ascension"),
)
DEC_NAMES = (
    *("dec_det", "dec", "dec_hetdex", "target_dec", "_DEJ2000", "DEJ2000", "decj2000", "de_icrs", "dec_icrs"),
    *("delta_j2000", "dec_corrected", "dec_deg", "de_deg", "declination", "de"),
)

#: Words that astropy does not know, or takes for amperes and for time.
_SPELLINGS = {
    **dict.fromkeys(["a", "å", "aa", "ang", "angstrom", "angstroms", "ångström"], "Angstrom"),
    **dict.fromkeys(["°", "d", "deg", "degs", "degree", "degrees"], "deg"),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], "hourangle"),
    **dict.fromkeys(["rad", "radian", "radians"], "rad"),
    **dict.fromkeys(["µm", "μm", "microns"], "um"),
    **dict.fromkeys(["nm", "nanometers", "nanometres"], "nm"),
    **dict.fromkeys(["erg", "ergs"], "erg"),
    **dict.fromkeys(["s", "sec"], "s"),
    "cm": "cm",
}
_MAGNITUDES = ("ab", "abmag", "magab", "mag", "mags", "magnitude", "magnitudes")
#: What stands in a unit's place and changes nothing: what we assume anyway, or the column's type.
_NO_UNIT = re.compile(
    r"\b(j2000(\.0)?|icrs|air|obs|observed|decimal|none|n/a|n|float\d*|double|real|u?int\d*|long|char)\b",
    re.IGNORECASE,
)
_SEXAGESIMAL = re.compile(
    r"""(?P<sign>[-+\u2212]?) (?P<whole>\d{1,3}) (?P<mark>[hʰd°:\s]) \s*
    (?P<minutes>\d{1,2}(?:[.,]\d+)?) (?:[mᵐ'′:\s] \s* (?P<seconds>\d{1,2}(?:[.,]\d*)?))? [mᵐ'′sˢ"″]*""",
    re.VERBOSE,
)


def _unit_text(declared: Any) -> str:
    """A declared unit, without the words that are no unit."""
    return _NO_UNIT.sub("", "" if declared is None else str(declared)).strip(' ,;"').strip("-")


def _parse_unit(text: str) -> Any:
    """An astropy unit; None if the text is none in any of the standards."""
    from astropy import units

    for style in ("generic", "fits", "cds"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            unit = units.Unit(text, format=style, parse_strict="silent")
        if not isinstance(unit, units.UnrecognizedUnit):
            return unit
    return None


def convert(values: Array, declared: Any, wanted: str, origin: str) -> Array:
    """``values``, which a table declares to be in the unit ``declared``, in the unit ``wanted``."""
    text = re.sub(
        r"[a-zåöµμ°]+",
        lambda word: _SPELLINGS.get(word[0].lower(), word[0]),
        _unit_text(declared),
        flags=re.I,
    )
    if text in ("", wanted) or (wanted == "mag" and plain(text) in _MAGNITUDES):
        return values
    unit = _parse_unit(text)
    if unit is None or not unit.is_equivalent(wanted):
        raise InputError(
            f"{origin} is declared to be in {str(declared)!r}, which cannot be converted to {wanted}. "
            f"Correct the unit, or leave it out if the values are in {wanted}."
        )
    converted = np.asarray(unit.to(wanted, values))
    # Numbers in a scaled unit, such as 1e-17 erg, are often labelled with the plain one.
    is_absurd = np.count_nonzero(converted > 1e12) > np.count_nonzero(converted <= 1e12)
    if is_absurd and _parse_unit(wanted).scale < 1e-12:
        warn(f"{origin} cannot be in {unit}, and is taken to be in {wanted}")
        return values
    return converted


def is_sexagesimal(cells: Array) -> bool:
    """Whether a column of strings has angles such as ``10:00:28.6``."""
    return any(_SEXAGESIMAL.fullmatch(cell) for cell in cells)


def from_sexagesimal(cells: Array, declared: Any, origin: str, *, is_ra: bool) -> Array:
    """Strings as degrees, with NaN for a blank. A right ascension is in hours, unless it says otherwise."""
    unit = _unit_text(declared).lower()
    says_hours = unit.startswith("h")
    says_degrees = unit.startswith(("d", "°", "+d", "±d"))
    # "deg" above 10:00:28.6 is more often a slip than meant, and the two readings are far apart.
    is_doubtful = is_ra and _SPELLINGS.get(unit) == "deg"
    if unit not in ("", "sexagesimal") and not (says_hours or says_degrees):
        raise InputError(f"{origin} is declared to be in {str(declared)!r}. Give ICRS positions in degrees.")
    degrees = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells.tolist()):
        if cell.lower() in BLANKS or cell in ("-999", "-999.0", "-999.9"):
            continue
        problem = f"{origin} is {cell!r} in row {row + 1}, which"
        parts = _SEXAGESIMAL.fullmatch(cell)
        if parts is None:
            raise InputError(
                f"{problem} is not a sexagesimal angle like the others. Give positions in degrees."
            )
        is_unmarked = parts["mark"] not in "hʰd°"
        if is_unmarked and is_doubtful:
            raise InputError(
                f"{problem} looks like hours, but is declared in degrees. Declare h:m:s or d:m:s."
            )
        in_hours = parts["mark"] in "hʰ" or (is_unmarked and (says_hours or (is_ra and not says_degrees)))
        minutes, seconds = (float((parts[name] or "0").replace(",", ".")) for name in ("minutes", "seconds"))
        if minutes >= 60 or seconds > 60 or (in_hours and int(parts["whole"]) > 23):
            raise InputError(f"{problem} is out of range as a sexagesimal angle. Give positions in degrees.")
        angle = (int(parts["whole"]) + minutes / 60 + seconds / 3600) * (15 if in_hours else 1)
        degrees[row] = angle if parts["sign"] in ("", "+") else -angle
    return degrees


class Frame(NamedTuple):
    """A frame as a table declares it, such as ``eq_FK4`` and ``B1950``. Either may be empty."""

    system: str = ""
    equinox: str = ""


def frame_in(meta: Mapping[str, Any]) -> Frame:
    """The frame that a header's keywords declare."""
    keywords = {str(key).upper(): value for key, value in meta.items()}
    systems = (keywords.get(key) for key in ("RADESYS", "RADECSYS", "COORDSYS", "FRAME"))
    return Frame(
        next((name for name in systems if isinstance(name, str)), ""), str(keywords.get("EQUINOX") or "")
    )


def to_icrs(ra: Array, dec: Array, frame: Frame, origin: str) -> tuple[Array, Array]:
    """Degrees in an equatorial ``frame``, in the ICRS. A bare J2000 is taken to mean the ICRS."""
    system, year = (
        frame.system.strip().lower().removeprefix("eq_"),
        frame.equinox.strip().upper().lstrip("BJ"),
    )
    if system in ("b1950", "j2000"):
        system, year = "", system[1:]
    is_year = bool(re.fullmatch(r"\d{4}(\.\d*)?", year))
    if system in ("", "equatorial") and (is_year or not year):  # the rule of the FITS standard
        system = "icrs" if not year or float(year) == 2000 else "fk4" if float(year) < 1984 else "fk5"
    if system == "icrs":
        return ra, dec
    if system not in ("fk4", "fk5") or (year and not is_year):
        raise InputError(
            f"{origin} declares its positions to be in the frame {' '.join(frame).strip()}, which is not "
            "converted here. Give them in the ICRS, or as a SkyCoord."
        )
    from astropy.coordinates import SkyCoord

    equinox = {"equinox": ("B" if system == "fk4" else "J") + year} if year else {}
    icrs = SkyCoord(ra, dec, unit="deg", frame=system, **equinox).icrs
    return icrs.ra.deg, icrs.dec.deg
