"""A user's table, whatever its format."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.provenance import FITS_KEYWORDS, SIMULATED_MARK, WRITTEN_BY, require_known_format
from hetdex_cnn.tableio import sky
from hetdex_cnn.tableio.cells import (
    as_ids,
    as_numbers,
    as_text,
    bracketed,
    find_name,
    is_placeholder,
    is_text,
    plain,
)
from hetdex_cnn.tableio.where import Condition

#: What astropy, pandas, TOPCAT and people add to a name that both sides of a join have.
_JOIN_SUFFIX = r"(_[1-9abxylr]|\.1|_left|_right|_old|_new)"


class UserTable:
    """Columns by name, whatever their case, spaces and underscores, each read when it is asked for.

    Parameters
    ----------
    origin
        What messages call the table.
    names, column
        The columns' names, and a function that gives the i-th in its own type, masked where it has nulls.
    meta
        The header's keywords. Ours go by their long names.
    units, descriptions
        By column. A unit is astropy's, or its text.
    """

    #: Whether the table is text in which some columns have decimal commas.
    decimal_commas = False
    #: The table's name within its file, in the formats that can hold several.
    place: str | None = None

    def __init__(
        self,
        origin: str,
        names: Iterable[str],
        column: Callable[[int], Array],
        meta: Mapping[str, Any],
        units: Mapping[str, Any] | None = None,
        descriptions: Mapping[str, str | None] | None = None,
    ) -> None:
        self.origin = origin
        self.names = list(names)
        self.column = column
        in_names = {name: bracketed(name) for name in self.names}
        self.units = {name: unit for name, unit in in_names.items() if unit}
        self.units |= {name: unit for name, unit in (units or {}).items() if unit is not None and str(unit)}
        self.descriptions = {name: text for name, text in (descriptions or {}).items() if text}
        self.meta = _provenance(meta)
        if SIMULATED_MARK in self.names:
            self.meta["simulated"] = True
        if "package_version" in self.meta:
            require_known_format(self.meta, origin)
        #: By column, the frames that go before the one in the header.
        self.frames: dict[str, sky.Frame] = {}
        self._chosen: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.column(0)) if self.names else 0

    @property
    def row_numbers(self) -> Array:
        """Each row's place among the data rows of the user's file, from 0."""
        return np.arange(len(self))

    def choose(self, columns: Mapping[str, str]) -> None:
        """From now on, answer for each key of ``columns`` with the column that its value names."""
        self._chosen |= {plain(ours): self.require(theirs) for ours, theirs in columns.items()}

    def find(self, *aliases: str) -> str | None:
        """The table's own name for the column that the user chose, else for the first alias that it has."""
        for alias in aliases:
            if plain(alias) in self._chosen:
                return self._chosen[plain(alias)]
        for alias in aliases:
            if name := find_name(alias, self.names, self.origin):
                return name
        return None

    def require(self, *aliases: str) -> str:
        """`find`, or a refusal that says what the table has instead."""
        name = self.find(*aliases)
        if name is None:
            self.refuse_renamed(*aliases)
            raise InputError(
                f"{self.origin} has no column {' or '.join(aliases[:3])}; it has {first_few(self.names, 12)}."
                f" If one of them is meant, add [{aliases[0]}=ITS_NAME] to the file's name."
                f"{self.hint(*aliases)}"
            )
        return name

    def hint(self, *lacking: str) -> str:
        """For the end of a refusal: which of our tables this is, and which command writes what it lacks."""
        own = next((WRITTEN_BY[name] for name in self.names if name in WRITTEN_BY), None)
        needed = next((name for name in lacking if name in WRITTEN_BY), None)
        text = f" It looks like a table of `hetdex-cnn {own}`." if own else ""
        return text + (f" For {needed}, run `hetdex-cnn {WRITTEN_BY[needed]}`." if needed else "")

    def refuse_renamed(self, *aliases: str) -> None:
        """Refuse the table if it lacks a column only because a join has renamed it, as to ``chi2_1``."""
        if self.find(*aliases):
            return
        for alias in aliases:
            pattern = re.compile(re.escape(alias) + _JOIN_SUFFIX, re.IGNORECASE)
            if renamed := [name for name in self.names if pattern.fullmatch(name)]:
                raise InputError(
                    f"{self.origin} has no column {alias}, but {' and '.join(renamed)}, as after a join. "
                    f"Rename the right one, or add [{alias}={renamed[0]}] to the file's name."
                )

    def raw(self, *aliases: str) -> Array:
        """A column in its own type and unit, masked where it has nulls."""
        return self.column(self.names.index(self.require(*aliases)))

    def as_written(self, *aliases: str) -> Array:
        """`raw`; but from a text file, the cells' own characters, so that ``024`` keeps its zero."""
        return self.raw(*aliases)

    def _place(self, *aliases: str) -> str:
        return f"{self.origin}: {self.require(*aliases)}"

    def ids(self, name: str = "detectid", *, required: bool = True) -> Array:
        """Exact integers. Unless they are ``required``, a blank gives the catalogs' -999."""
        values = self.raw(name)
        if values.dtype.kind == "f":  # only the text shows whether 3.00E+09 has lost digits
            values = self.as_written(name)
        return as_ids(values, self._place(name), required=required)

    def numbers(self, *aliases: str, dtype: type = np.float32) -> Array:
        """Floats, with NaN for a blank."""
        return as_numbers(self.raw(*aliases), self._place(*aliases), dtype, among_commas=self.decimal_commas)

    def measured(self, *aliases: str, dtype: type = np.float32, unit: str | None = None) -> Array:
        """`numbers`, with NaN for -999 and -999.9, in ``unit``. A declared one is converted or refused."""
        declared = None if unit is None else self.units.get(self.require(*aliases))
        values = self.numbers(*aliases, dtype=dtype if declared is None else np.float64)
        values[is_placeholder(values)] = np.nan
        if unit is None or declared is None:
            return values
        return sky.convert(values, declared, unit, self._place(*aliases)).astype(dtype, copy=False)

    def optional(self, *aliases: str, dtype: type = np.float32, unit: str | None = None) -> Array | None:
        """`measured`; or None if there is no such column."""
        return self.measured(*aliases, dtype=dtype, unit=unit) if self.find(*aliases) else None

    def text(self, *aliases: str, lower: bool = False) -> Array:
        """UTF-8 bytes without padding; empty where there is no value."""
        values = self.raw(*aliases)
        values = as_text(values if is_text(values) else self.as_written(*aliases))
        return np.frombuffer(values.tobytes().lower(), values.dtype) if lower else values

    def strings(self, *aliases: str) -> Array:
        """`text`, as str."""
        return np.char.decode(self.text(*aliases), "utf-8", "replace")

    @property
    def has_positions(self) -> bool:
        """Whether the table has the columns for `positions`."""
        return all(self._find_angle(axis) for axis in ("ra", "dec"))

    def positions(self) -> tuple[Array, Array]:
        """ICRS right ascension and declination in degrees, as float64, with NaN where a row has none."""
        ra_name, dec_name = (self._find_angle(axis) or self.require(axis) for axis in ("ra", "dec"))
        if not {"ra", "dec"} & set(self._chosen):  # the source's centre must not stand in for the detection's
            self.refuse_renamed("ra_det")
            if self.find("ra_det", "dec_det"):
                ra_name, dec_name = self.require("ra_det"), self.require("dec_det")
        ra, dec = self._degrees(ra_name, is_ra=True), self._degrees(dec_name, is_ra=False)
        # A name such as RAJ2000 says more about its column than the header does.
        names_its_frame = plain(ra_name).endswith(("j2000", "icrs"))
        frame = self.frames.get(ra_name, sky.Frame() if names_its_frame else sky.frame_in(self.meta))
        return sky.to_icrs(ra, dec, frame, self.origin)

    def _find_angle(self, axis: str) -> str | None:
        """The column for "ra" or "dec": one with a known name, or else that of the only SkyCoord."""
        of_skycoords = [name for name in self.names if name.endswith(f".{axis}")]
        known = self.find(*(sky.RA_NAMES if axis == "ra" else sky.DEC_NAMES))
        return known or (of_skycoords[0] if len(of_skycoords) == 1 else None)

    def _degrees(self, name: str, *, is_ra: bool) -> Array:
        if is_text(self.raw(name)) and sky.is_sexagesimal(cells := self.strings(name)):
            degrees = sky.from_sexagesimal(cells, self.units.get(name), self._place(name), is_ra=is_ra)
        else:
            degrees = self.measured(name, dtype=np.float64, unit="deg")
        degrees[np.isinf(degrees)] = np.nan
        if np.any(np.abs(degrees) > (360 if is_ra else 90)):
            raise InputError(
                f"{self._place(name)} reaches {np.nanmax(np.abs(degrees)):g}; positions must be in degrees."
            )
        return degrees

    def meets(self, where: str) -> Array:
        """The mask of the rows that meet a `Condition`."""
        condition = Condition(where, [*self.names, *(set(self._chosen) - set(map(plain, self.names)))])

        def column(name: str) -> Array:
            if name in condition.compared_with_text:
                return self.text(name)
            if plain(name) in ("detectid", "shotid"):
                return self.ids(name, required=False)
            values = self.raw(name)
            if not is_text(values):
                return values
            try:
                return self.numbers(name, dtype=np.float64)
            except InputError:
                if name in condition.compared_with_numbers:
                    raise
                return values  # two columns of text are compared with each other

        return condition(column)


def _provenance(meta: Mapping[str, Any]) -> dict[str, Any]:
    long_names = {keyword: name for name, keyword in FITS_KEYWORDS.items()}
    return {
        long_names.get(key, key): _python(value)
        for key, value in meta.items()
        if not str(key).startswith("TCOMM")  # a column's description
    }


def _python(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value
