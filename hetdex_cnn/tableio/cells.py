"""What users write in a table: the names of columns, and cells as exact ids, numbers or text.

Each ``as_`` function takes a column in its own type, masked or not, and an ``origin`` for the
message that names a bad cell.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks, first_few
from hetdex_cnn.core.errors import InputError

#: What catalogs put in place of a number that they lack.
MISSING = -999
#: What the source catalog has instead in the columns that come with its redshifts.
_MISSING_TOO = -999.9
#: What stands, in lower case, in a cell that has no value.
BLANKS = frozenset(["", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "---", "...", "…"])
_ANSWERS = {"true": 1.0, "yes": 1.0, "t": 1.0, "false": 0.0, "no": 0.0, "f": 0.0}
_INFINITIES = {sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")}
_WORDS = {**dict.fromkeys(BLANKS, np.nan), **_ANSWERS, **_INFINITIES}

_SPACERS = "' \u00a0\u202f"
_GROUPED_ID = re.compile(rf"\d{{1,3}}([,._{_SPACERS}])\d{{3}}(\1\d{{3}})+([.,]0+)?")
_CELLS_AT_ONCE = 100_000
_BRACKETED = re.compile(r"\s*[(\[（](.*)[)\]）]\s*$")


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without its case, spaces, punctuation or bracketed unit."""
    return re.sub(r"[\W_]+", "", _BRACKETED.sub("", name).lower())


def bracketed(name: str) -> str | None:
    """What a name such as ``wave [nm]`` has in brackets at its end."""
    match = _BRACKETED.search(name)
    return match[1].strip() if match else None


def find_name(wanted: str, names: Sequence[str], origin: str) -> str | None:
    """The one of ``names`` that spells ``wanted``: exactly, else in another case, else as `plain` has it."""
    for spelling in (str, str.lower, plain):
        matches = [name for name in names if spelling(name) == spelling(wanted)]
        if len(matches) > 1:
            raise InputError(f"{origin} has more than one column {wanted}: {first_few(matches)}.")
        if matches:
            return matches[0]
    return None


def _notation(mark: str, other: str) -> tuple[re.Pattern[str], dict[int, int | None]]:
    """The numbers whose decimal mark is ``mark``, and the translation that makes them Python's."""
    whole = rf"(\d*|[1-9]\d{{0,2}}([{other}{_SPACERS}])\d{{3}}(\2\d{{3}})*)"
    pattern = re.compile(rf"[-+\u2212]?(?=[{mark}]?\d){whole}([{mark}]\d*)?([eEdD][-+]?\d+)?")
    return pattern, str.maketrans(f"{mark}\u2212dD", ".-ee", other + _SPACERS)


_NOTATIONS = {".": _notation(".", ","), ",": _notation(",", ".")}


def marks_that_fit(cell: str) -> set[str]:
    """The decimal marks under which ``cell`` is a number. Both fit ``12`` and ``4,500``."""
    return {mark for mark, (pattern, _) in _NOTATIONS.items() if pattern.fullmatch(cell)}


def _cell(value: object) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def _refuse(origin: str, row: int, value: object, why: str) -> InputError:
    return InputError(f"{origin} is {_cell(value)[:40]!r} in row {row + 1}, which {why}.")


def is_text(values: Array) -> bool:
    """Whether a column holds strings, bytes or Python objects."""
    return values.dtype.kind in "OSUT"


def is_placeholder(numbers: Array) -> Array:
    """The mask of the floats that are -999 or -999.9, in single or double precision."""
    return (numbers == MISSING) | (np.abs(numbers - _MISSING_TOO) < 1e-4)


def is_missing(values: Array) -> Array:
    """The mask of the cells with no value: masked, NaN, -999, -999.9, or text among `BLANKS`."""
    masked, values = np.ma.getmaskarray(values), np.asarray(values)
    if is_text(values):
        text = as_text(values)
        blanks = [form(blank).encode() for blank in BLANKS for form in (str.lower, str.upper, str.title)]
        return masked | np.isin(text, [*blanks, b"NaN"])
    if values.dtype.kind == "f":
        return masked | np.isnan(values) | is_placeholder(values)
    if values.dtype.kind == "i" and values.dtype.itemsize > 1:
        return masked | (values == MISSING)
    return masked


def as_ids(values: Array, origin: str, *, required: bool = True) -> Array:
    """int64, exactly. Ids that have lost digits are refused, as are blanks if ids are ``required``.

    Otherwise a blank becomes -999.
    """
    if values.ndim != 1 or not (values.dtype.kind in "iuf" or is_text(values)):
        raise InputError(
            f"{origin} is not a list of ids: it has shape {values.shape} and type {values.dtype}."
        )
    blank = np.ma.getmaskarray(values) if required else is_missing(values)
    if not blank.any():
        return _whole_numbers(np.asarray(values), origin)
    if required:
        raise _refuse(origin, int(blank.argmax()), "", "is not an id")
    filled = np.array(values)
    filled[blank] = 0
    return np.where(blank, MISSING, _whole_numbers(filled, origin))


def _whole_numbers(values: Array, origin: str) -> Array:
    if is_text(values):
        with contextlib.suppress(ValueError, OverflowError):
            return as_text(values).astype(np.int64)
        return np.fromiter((_one_id(cell, row, origin) for row, cell in enumerate(values)), np.int64)
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = np.isfinite(values) & (values == np.rint(values))
        if not whole.all():
            raise _refuse(origin, int(whole.argmin()), values[whole.argmin()], "is not an id")
        if (np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
            raise InputError(
                f"{origin} is stored as {values.dtype.name}, which has rounded the ids. Use int64."
            )
    return values.astype(np.int64, copy=False)


def whole_number(cell: str) -> Decimal | None:
    """The whole number in a cell, which may have been saved as a float or in groups of digits; else None."""
    text = cell.strip("='\"")
    if grouped := _GROUPED_ID.fullmatch(text):
        text = text.removesuffix(grouped[3] or "").replace(grouped[1], "")
    try:
        number = Decimal(text.replace(",", "."))
    except InvalidOperation:
        return None
    is_whole = number.is_finite() and number.adjusted() <= 17 and number == number.to_integral_value()
    return number if is_whole else None


def _one_id(value: object, row: int, origin: str) -> int:
    number = whole_number(_cell(value))
    if number is None:
        raise _refuse(origin, row, value, "is not an id")
    if re.fullmatch(r"\d{1,3}[.,]000", _cell(value).strip("='\"")):
        raise _refuse(origin, row, value, "may have a decimal or a thousands mark. Save it without one")
    if int(number.as_tuple().exponent) > 0:
        raise _refuse(origin, row, value, "has lost digits. Save the ids as whole numbers")
    return int(number)


def as_numbers(values: Array, origin: str, dtype: type = np.float32, *, among_commas: bool = False) -> Array:
    """Floats, with NaN for a blank.

    The default is the survey's own precision, in which a stored 0.7 is equal to the limit 0.7. Text gets
    one decimal mark for the whole column. ``among_commas`` says that other columns have decimal commas.
    """
    masked, values = np.ma.getmaskarray(values), np.asarray(values)
    if values.ndim != 1:
        raise InputError(f"{origin} holds an array in each row, not a number.")
    if is_text(values):
        if masked.any():
            values = np.where(masked, "", values.astype(object))
        values = _parse_numbers(values, _decimal_mark(values, origin, among_commas))
    elif values.dtype.kind not in "biuf":
        raise InputError(f"{origin} holds {values.dtype.name}, not numbers.")
    with np.errstate(over="ignore"):
        numbers: Array = values.astype(dtype)
    numbers[masked] = np.nan
    return numbers


def _decimal_mark(values: Array, origin: str, among_commas: bool) -> str:
    """The one decimal mark under which every cell is a number."""
    demands: dict[str, int] = {}  # for each mark, the first row that can be read with no other
    doubtful = None  # the first row that each mark would read differently
    for row, value in enumerate(values):
        cell = _cell(value)
        marks = marks_that_fit(cell)
        if len(marks) == 1:
            demands.setdefault(marks.pop(), row)
        elif not marks and cell.lower() not in _WORDS:
            raise _refuse(origin, row, cell, "is not a number")
        elif marks and doubtful is None and ("." if among_commas else ",") in cell:
            doubtful = row
    if len(demands) > 1:
        point = f"{_cell(values[demands['.']])!r} in row {demands['.'] + 1}"
        raise _refuse(origin, demands[","], values[demands[","]], f"has a decimal comma, unlike {point}")
    if demands:
        return next(iter(demands))
    if doubtful is not None:
        why = "may have a decimal or a thousands mark. Save the column with a decimal point and no comma"
        raise _refuse(origin, doubtful, values[doubtful], why)
    return "," if among_commas else "."


def _parse_numbers(values: Array, mark: str) -> Array:
    to_python = _NOTATIONS[mark][1]
    numbers: Array = np.empty(len(values))
    for block in blocks(len(values), _CELLS_AT_ONCE):
        cells = [_cell(value).lower() for value in values[block].tolist()]
        numbers[block] = [
            _WORDS[cell] if cell in _WORDS else float(cell.translate(to_python)) for cell in cells
        ]
    return numbers


def as_text(values: Array) -> Array:
    """UTF-8 bytes without padding, as HDF5 and FITS store them; empty for a missing value."""
    masked, values = np.ma.getmaskarray(values), np.asarray(values)
    if values.dtype.kind != "S":
        absent = (value is None or (isinstance(value, float) and value != value) for value in values.tolist())
        cells = (
            b"" if blank else _cell(v).encode() for v, blank in zip(values.tolist(), absent, strict=True)
        )
        values = np.array(list(cells), "S")
    return np.where(masked, b"", np.char.strip(values))
