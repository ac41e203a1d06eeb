"""Joins, groups and counts on plain arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import printable, shortened


def match(wanted: Array, keys: Array) -> Array:
    """For each of ``wanted``, the index of its first occurrence in ``keys``, or -1."""
    if len(keys) == 0:
        return np.full(len(wanted), -1)
    order = None if np.all(keys[1:] >= keys[:-1]) else np.argsort(keys, kind="stable")
    ranked = keys if order is None else keys[order]
    at = np.searchsorted(ranked, wanted)
    np.minimum(at, len(keys) - 1, out=at)
    absent = ranked[at] != wanted
    if order is not None:
        at = order[at]
    at[absent] = -1
    return at


def take(values: Array, at: Array, fill: float | str | bytes = np.nan) -> Array:
    """``values[at]``, with ``fill`` where ``at`` is -1."""
    out = np.full((len(at), *values.shape[1:]), fill, values.dtype)
    out[at >= 0] = values[at[at >= 0]]
    return out


def expand(starts: Array, counts: Array) -> Array:
    """The concatenation of ``range(start, start + count)`` for each pair."""
    before = np.cumsum(counts) - counts
    return np.repeat(starts - before, counts) + np.arange(counts.sum())


def run_starts(values: Array) -> Array:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.r_[True, values[1:] != values[:-1]][: len(values)])


def groups(keys: Array) -> list[Array]:
    """The indices of each distinct key, in rising order of key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, run_starts(keys[order])[1:]) if len(keys) else []


def blocks(n: int, size: int) -> Iterator[slice]:
    """Slices that cover ``range(n)``, each at most ``size`` long."""
    return (slice(start, min(start + size, n)) for start in range(0, n, size))


def thinned(rows: Array, most: int) -> Array:
    """At most ``most`` of the rows, evenly spread."""
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(int)]


def end_to_end(parts: Sequence[Mapping[str, Array]], names: Iterable[str] | None = None) -> dict[str, Array]:
    """The rows of several sets of columns, one after another. ``names`` defaults to the first part's."""
    names = parts[0] if names is None else names
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def drop_by_reason(reasons: Mapping[str, Array], among: Array | None = None) -> tuple[Array, dict[str, int]]:
    """Drop rows by one mask after another.

    Returns the mask of the rows, of those in ``among`` or of all, that no reason drops; and how many
    each reason dropped. A row counts under its first reason, and reasons that drop none are left out.
    """
    keep = np.ones(len(next(iter(reasons.values()))), bool) if among is None else among.copy()
    counts = {}
    for reason, drops in reasons.items():
        if count := int(np.count_nonzero(keep & drops)):
            counts[reason] = count
        keep &= ~drops
    return keep, counts


def wilson_interval(share: Any, rows: Any) -> tuple[Any, Any]:
    """The 95% interval of a share that was counted among some rows; for numbers or arrays."""
    pull = 1.96**2 / rows
    half = np.sqrt(pull * np.maximum(share * (1 - share), 0) + pull**2 / 4)
    return (share + pull / 2 - half) / (1 + pull), (share + pull / 2 + half) / (1 + pull)


def first_few(values: Array | list, most: int = 5) -> str:
    """The first few values, for a message."""
    return ", ".join(printable(shortened(str(value), 160)) for value in values[:most]) + (
        ", ..." if len(values) > most else ""
    )
