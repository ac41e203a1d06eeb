"""``--where``: PyTables' condition syntax, on any table."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.util.arrays import first_few

LONGEST_CONDITION = 10_000
_EXAMPLE = 'Write it as "(sn >= 4.8) & (chi2 < 2.5)".'


class Condition:
    """A condition on columns, evaluated by numexpr as PyTables does.

    It differs in one way: a number is compared with a float32 column in float32, so that a stored
    5.1 meets ``sn >= 5.1``.
    """

    def __init__(self, text: str, columns: Iterable[str]) -> None:
        if len(text) > LONGEST_CONDITION:
            raise InputError(f"--where is limited to {LONGEST_CONDITION:,} characters. List ids with --dets.")
        self._text = text.strip()
        nodes = list(ast.walk(self._parse()))
        functions = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        self.names = sorted({n.id for n in nodes if isinstance(n, ast.Name) and id(n) not in functions})
        known = {name.lower() for name in columns}
        unknown = [name for name in self.names if name.lower() not in known]
        if unknown or not self.names:
            raise InputError(
                f"--where names no column {first_few(unknown)}. There are: {first_few(sorted(known), 45)}."
            )

    def _parse(self) -> ast.Expression:
        try:
            return ast.parse(self._text, mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"--where {self._text!r} cannot be parsed. {_EXAMPLE}") from error

    def __call__(self, column: Callable[[str], Array]) -> Array:
        """The mask of the rows that meet the condition; ``column`` gives a column by name."""
        import numexpr

        values = {name: column(name) for name in self.names}
        tree = self._parse()
        for node in ast.walk(tree):
            if isinstance(node, ast.Compare):
                sides = [node.left, *node.comparators]
                if any(isinstance(s, ast.Name) and values[s.id].dtype == np.float32 for s in sides):
                    for side in sides:
                        number = side.operand if isinstance(side, ast.UnaryOp) else side
                        if isinstance(number, ast.Constant) and isinstance(number.value, float):
                            number.value = float(np.float32(number.value))
        try:
            mask = numexpr.evaluate(ast.unparse(tree), local_dict=values, global_dict={})
        except Exception as error:  # numexpr raises a dozen types
            raise InputError(f"--where {self._text!r} cannot be evaluated ({error}). {_EXAMPLE}") from error
        if mask.dtype != bool:
            raise InputError(f"--where {self._text!r} is not a condition. {_EXAMPLE}")
        return mask
