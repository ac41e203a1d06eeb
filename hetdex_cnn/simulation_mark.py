"""Keeping simulated and real data apart."""

from __future__ import annotations

from hetdex_cnn.errors import InputError


def require_same_sky(offered: object, is_simulated: bool, place: object, place_is_simulated: bool) -> None:
    """Refuse to join what is ``offered`` to the rows of ``place``, if only the first is simulated.

    Simulated ids lie in the survey's own ranges, so they would join to real rows without a sign.
    """
    if is_simulated and not place_is_simulated:
        raise InputError(f"{offered} come from simulated data, and {place} is not marked as simulated.")
