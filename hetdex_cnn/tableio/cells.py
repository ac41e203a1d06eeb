"""Columns of users' tables as exact ids and as numbers, or a message that names the cell."""

from __future__ import annotations

import contextlib
import re
from decimal import Decimal, InvalidOperation

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.tableio.text import BLANKS

_GROUPED = re.compile(r"\d{1,3}([,._' \u00a0\u202f])\d{3}(\1\d{3})+([.,]0+)?")
_GROUPED_DECIMAL = re.compile(r"-?\d{1,3}([,.' \u00a0\u202f])\d{3}(\1\d{3})*(?!\1)[.,]\d*")
_ANSWERS = {"true": "1", "yes": "1", "false": "0", "no": "0", "t": "1", "f": "0"}


def _cell(value: object) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def _refuse(origin: str, row: int, value: object, why: str) -> InputError:
    return InputError(f"{origin} is {_cell(value)[:40]!r} in row {row + 1}, which {why}.")


def without_blanks(values: Array, fill: int) -> Array:
    blank, values = np.ma.getmaskarray(values), np.asarray(values)
    if values.dtype.kind in "OSU":
        blank, values = blank | [_cell(value).lower() in BLANKS for value in values], values.astype(object)
    elif values.dtype.kind == "f":
        blank = blank | np.isnan(values)
    else:
        values = values.astype(np.int64, copy=False)
    return np.where(blank, fill, values) if blank.any() else values


def as_ids(values: Array, origin: str) -> Array:
    """int64, exactly. Ids that have lost digits on the way are refused."""
    if np.ma.is_masked(values):
        raise _refuse(origin, int(np.ma.getmaskarray(values).argmax()), "", "is not an id")
    values = np.asarray(values)
    if values.ndim != 1 or values.dtype.kind not in "iufOSU":
        raise InputError(
            f"{origin} is not a list of ids: it has shape {values.shape} and type {values.dtype}."
        )
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = np.isfinite(values) & (values == np.rint(values))
        if not whole.all():
            raise _refuse(origin, int(whole.argmin()), values[whole.argmin()], "is not an id")
        if (np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
            raise InputError(
                f"{origin} is stored as {values.dtype.name}, which has rounded the ids. Use int64."
            )
    if values.dtype.kind in "iuf":
        return values.astype(np.int64, copy=False)
    with contextlib.suppress(ValueError, OverflowError):
        return np.array([int(_cell(value)) for value in values.tolist()], np.int64)
    return np.array([_one_id(value, row, origin) for row, value in enumerate(values.tolist())], np.int64)


def _one_id(value: object, row: int, origin: str) -> int:
    text = _cell(value).strip("='\"")
    if grouped := _GROUPED.fullmatch(text):
        text = text.removesuffix(grouped[3] or "").replace(grouped[1], "")
    try:
        number = Decimal(text.replace(",", "."))
    except InvalidOperation:
        number = Decimal("NaN")
    if not number.is_finite() or number.adjusted() > 17 or number != number.to_integral_value():
        raise _refuse(origin, row, value, "is not an id")
    if int(number.as_tuple().exponent) > 0:
        raise _refuse(origin, row, value, "has lost digits. Save the ids as whole numbers")
    return int(number)


def as_numbers(values: Array, origin: str, dtype: type = np.float32) -> Array:
    """Floats, with NaN for a missing value.

    The default is the survey's own precision, in which a stored 0.7 is equal to the limit 0.7.
    """
    missing, values = np.ma.getmaskarray(values), np.asarray(values)
    if values.ndim != 1:
        raise InputError(f"{origin} holds an array in each row, not a number.")
    if values.dtype.kind in "OSU":
        values = _parse_numbers(
            [_cell(value) for value in np.where(missing, "", values.astype(object))], origin
        )
    return np.where(missing, np.nan, values).astype(dtype) if missing.any() else values.astype(dtype)


def _parse_numbers(cells: list[str], origin: str) -> Array:
    commas = [row for row, cell in enumerate(cells) if "," in cell]
    if commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cells[row]) for row in commas):
        raise _refuse(
            origin, commas[0], cells[commas[0]], "may have a decimal or a thousands comma. Use a point"
        )
    out = np.empty(len(cells))
    for row, cell in enumerate(cells):
        text = _ANSWERS.get(cell.lower(), cell).replace("\u2212", "-")
        if grouped := _GROUPED_DECIMAL.fullmatch(text):
            text = text.replace(grouped[1], "")
        try:
            out[row] = np.nan if text.lower() in BLANKS else float(text.replace(",", "."))
        except ValueError:
            raise _refuse(origin, row, cell, "is not a number") from None
    return out


def as_text(values: Array) -> Array:
    """Bytes without padding, as HDF5 and FITS store them; empty for a missing value."""
    missing, values = np.ma.getmaskarray(values), np.asarray(values)
    if values.dtype.kind != "S":
        cells = ["" if value != value else _cell(value) for value in values.tolist()]
        values = np.array([cell.encode("ascii", "backslashreplace") for cell in cells], "S")
    return np.where(missing, b"", np.char.strip(values))
