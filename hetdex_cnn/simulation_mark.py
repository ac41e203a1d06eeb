"""Keeping simulated and real data apart."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from hetdex_cnn.errors import InputError


def require_same_sky(offered: object, is_simulated: bool, place: object, place_is_simulated: bool) -> None:
    """Refuse to join what is ``offered`` to the rows of ``place``, if only the first is simulated.

    Simulated ids lie in the survey's own ranges, so they would join to real rows without a sign.
    """
    if is_simulated and not place_is_simulated:
        raise InputError(f"{offered} come from simulated data, and {place} is not marked as simulated.")


def settings_of(record: Mapping[str, Any]) -> str | None:
    """The settings of the simulation behind a provenance, as JSON; None if it does not say.

    The simulator's own files have them among their options. The seed and the size make no other population.
    """
    if record.get("simulation"):
        return record["simulation"]
    try:
        options = json.loads(record["options"])
    except (KeyError, TypeError, ValueError):
        return None
    if not isinstance(options, dict) or "noise_excess" not in options:
        return None
    sizes = ("seed", "shots", "cutouts", "ifus")
    return json.dumps({name: float(options[name]) for name in sorted(options) if name not in sizes})


def common_settings(settings: Iterable[str | None]) -> str | None:
    """Those that several files share; None if they differ."""
    distinct = set(settings)
    return distinct.pop() if len(distinct) == 1 else None
