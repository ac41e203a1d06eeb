"""``where`` conditions: PyTables' syntax, on any table."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.tableio.cells import MISSING, as_text, find_name, is_missing, is_text

LONGEST_CONDITION = 10_000
_EXAMPLE = 'Write it as "(sn >= 4.8) & (chi2 < 2.5)".'


class _Column(NamedTuple):
    values: Array
    missing: Array


class _Truth(NamedTuple):
    """The rows for which a condition holds, and those for which it fails. A missing value is in neither."""

    holds: Array
    fails: Array


class Condition:
    """Comparisons of columns, joined by ``&``, ``|`` and ``~``. numexpr evaluates each, as in PyTables.

    It differs from PyTables in two ways. A number is compared with a float32 column in float32, so that a
    stored 5.1 meets ``sn >= 5.1``. And a missing value (masked, NaN, -999 or blank text) meets neither a
    comparison nor its opposite, as in SQL; only ``isnan(column)`` selects it.

    Attributes
    ----------
    names
        The columns that it needs, as the table spells them.
    compared_with_text, compared_with_numbers
        Those of them that it compares with a string, and those that it takes for numbers.
    """

    def __init__(self, text: str, columns: Iterable[str]) -> None:
        if len(text) > LONGEST_CONDITION:
            raise InputError(
                f"`where=` is limited to {LONGEST_CONDITION:,} characters. List ids in `detectid=`."
            )
        self._text = text.strip()
        try:
            self._tree = ast.parse(self._text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self._refusal("cannot be parsed") from error
        self._spellings = self._resolve(list(columns))
        self.names = sorted(set(self._spellings.values()))
        self.compared_with_text: set[str] = set()
        self.compared_with_numbers: set[str] = set()
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Compare | ast.Call):
                self._note_kinds(node)

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"`where=` {self._text[:200]!r} {cause}. {_EXAMPLE}")

    def _resolve(self, columns: list[str]) -> dict[str, str]:
        """The table's spelling of each name in the condition."""
        spellings = {name: find_name(name, columns, "The table") for name in _names_in(self._tree)}
        unknown = [name for name, spelling in spellings.items() if spelling is None]
        if unknown or not spellings:
            raise InputError(
                f"`where=` names no column {first_few(unknown)}. There are: {first_few(sorted(columns), 45)}."
                " Text needs quotes."
            )
        return {name: spelling for name, spelling in spellings.items() if spelling}

    def _note_kinds(self, node: ast.Compare | ast.Call) -> None:
        names = {self._spellings[name] for name in _names_in(node)}
        constants = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
        if any(isinstance(value, str | bytes) for value in constants):
            self.compared_with_text |= names
        elif constants:
            self.compared_with_numbers |= names
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq) and -MISSING in constants:
            warn(f"{MISSING} is a missing value, which meets no comparison: use isnan(column)")

    def __call__(self, column: Callable[[str], Array]) -> Array:
        """The mask of the rows that meet the condition. ``column`` gives each of `names`, in its own type."""
        columns = {name: _prepare(column(name)) for name in self.names}
        try:
            return self._truth(
                self._tree, {name: columns[own] for name, own in self._spellings.items()}
            ).holds
        except RecursionError as error:
            raise self._refusal("is nested too deeply") from error

    def _truth(self, node: ast.expr, columns: dict[str, _Column]) -> _Truth:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Invert):
            holds, fails = self._truth(node.operand, columns)
            return _Truth(fails, holds)
        if not _is_junction(node):
            return self._compare(node, columns)
        links = []  # a long chain, such as a list of ids, is walked in a loop
        while isinstance(node, ast.BinOp) and _is_junction(node):
            links.append(node)
            node = node.left
        truth = self._truth(node, columns)
        for link in reversed(links):
            other = self._truth(link.right, columns)
            if isinstance(link.op, ast.BitAnd):
                truth = _Truth(truth.holds & other.holds, truth.fails | other.fails)
            else:
                truth = _Truth(truth.holds | other.holds, truth.fails & other.fails)
        return truth

    def _compare(self, node: ast.expr, columns: dict[str, _Column]) -> _Truth:
        import numexpr

        used = {name: columns[name] for name in _names_in(node)}
        missing = np.logical_or.reduce([column.missing for column in used.values()])
        if len(used) == 1 and ast.unparse(node) == f"isnan({next(iter(used))})":
            return _Truth(missing, ~missing)
        if all(column.values.dtype == np.float32 for column in used.values()):
            node = _in_single_precision(node)
        # numexpr would round an int64 that meets a float32 to float32.
        mixed = len({column.values.dtype for column in used.values()}) > 1
        values = {
            name: column.values.astype(float)
            if mixed and column.values.dtype == np.float32
            else column.values
            for name, column in used.items()
        }
        try:
            mask = numexpr.evaluate(ast.unparse(node), local_dict=values, global_dict={})
        except Exception as error:  # numexpr raises a dozen types
            raise self._refusal(f"cannot be evaluated ({error})") from error
        # A logical column that has been through text or HDF5 holds 0 and 1.
        if isinstance(node, ast.Name) and not is_text(mask) and np.isin(mask[~missing], (0, 1)).all():
            mask = mask == 1
        if mask.dtype != bool:
            raise self._refusal("is not a condition")
        return _Truth(mask & ~missing, ~mask & ~missing)


def _is_junction(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)


def _names_in(tree: ast.expr) -> list[str]:
    """The names in an expression, other than those of functions."""
    nodes = list(ast.walk(tree))
    functions = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    return sorted({node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in functions})


def _prepare(column: Array) -> _Column:
    """A column in a type that numexpr takes, and that holds its values exactly."""
    if column.ndim != 1:
        raise InputError("`where=` names a column that holds an array in each row.")
    values = np.asarray(column)
    if is_text(values):
        values = as_text(values)
    elif values.dtype.kind in "iu":
        values = values.astype(np.int64, copy=False)
    elif values.dtype.kind == "f":
        values = values.astype(np.float32 if values.dtype.itemsize <= 4 else np.float64, copy=False)
    return _Column(values, is_missing(column))


def _in_single_precision(comparison: ast.expr) -> ast.expr:
    """A comparison of float32 columns, with the number on its other side rounded as they are."""
    if not isinstance(comparison, ast.Compare):
        return comparison
    comparison = copy.deepcopy(comparison)
    sides = [comparison.left, *comparison.comparators]
    # Arithmetic with a constant is done in float64, so its result is not a float32.
    if not any(isinstance(part, ast.BinOp) for side in sides for part in ast.walk(side)):
        for side in sides:
            number = side.operand if isinstance(side, ast.UnaryOp) else side
            if isinstance(number, ast.Constant) and isinstance(number.value, float) and number.value < 3e38:
                number.value = float(np.float32(number.value))
    return comparison
