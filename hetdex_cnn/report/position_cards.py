"""Cards for a position and a wavelength: one for each shot that covers it."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, Input
from hetdex_cnn.column_names import PROBABILITY
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.errors import InputError
from hetdex_cnn.injection.forced import Outcome
from hetdex_cnn.injection.positions import WAVE_RANGE, measure_positions
from hetdex_cnn.model.ensemble import ModelLike
from hetdex_cnn.report.card import Card
from hetdex_cnn.report.card_reader import card_request, make_cards, optional_model, stored_columns
from hetdex_cnn.survey.constants import SN_LIMIT
from hetdex_cnn.survey.pointings import Archive
from hetdex_cnn.util.arrays import match, take

log = logging.getLogger(__name__)

_UNMEASURED = {
    Outcome.OFF_FIBERS: "no fibre covers this position",
    Outcome.MASKED: "the pixels there are masked",
    Outcome.NO_SHOT: "shot file missing or unreadable",
}


def _position(at: Sequence[float], selection: Selection) -> dict[str, Any]:
    if selection.detectid is not None or selection.where is not None or selection.cutouts is not None:
        raise InputError("`at=` measures in the shot files, and goes with no ids, `where=` or `cutouts=`.")
    try:
        ra, dec, wave = map(float, at)
    except (TypeError, ValueError) as error:
        raise InputError(f"`at=` takes three numbers: RA and Dec in degrees, and Å; not {at}.") from error
    if not (0 <= ra <= 360 and -90 <= dec <= 90):
        raise InputError(f"RA {ra:g} and Dec {dec:g} are no position. Give both in degrees, RA first.")
    if not WAVE_RANGE[0] <= wave <= WAVE_RANGE[1]:
        raise InputError(
            f"A line can be fitted at {WAVE_RANGE[0]:g} to {WAVE_RANGE[1]:g} Å, not at {wave:g}."
        )
    return {"ra": ra, "dec": dec, "wave": wave}


def _stored_for(detectid: Array, source: Input, selection: Selection) -> dict[str, Array]:
    """The stored scores of the catalog's lines at the position; a negative id stands for none."""
    ids = np.unique(detectid[detectid >= 0])
    if len(ids) == 0:
        return {}
    with select(ids if source is None else source, Selection(detectid=ids, root=selection.root)) as targets:
        columns = stored_columns(targets)
        rows = match(detectid, targets.detectid)
    return {name: take(columns[name], rows) for name in ("stored_score", "published_score", PROBABILITY)}


def _explained(card: Card, outcome: Outcome, position: dict[str, Any]) -> Card:
    """A card with the status words that only a position needs."""
    if outcome in _UNMEASURED:
        return dataclasses.replace(card, status=f"unscored: {_UNMEASURED[outcome]}", **position)
    if card.sn < SN_LIMIT:
        faint = f"below the catalog's S/N of {SN_LIMIT}, where a score means little"
        return dataclasses.replace(card, status="; ".join(filter(None, [faint, card.status])))
    return card


def read_position_cards(
    at: Sequence[float],
    source: Input,
    selection: Selection,
    model: ModelLike | None,
    *,
    maps: bool,
    jobs: int | None,
) -> list[Card]:
    """Fit and score the line at (RA, Dec, wavelength). ``source`` may be a catalog with stored scores."""
    position = _position(at, selection)
    chosen = optional_model(model, Archive.find(selection.root, selection.shots).simulated)
    measured = measure_positions(
        position["ra"],
        position["dec"],
        position["wave"],
        selection.shotid,
        root=selection.root,
        shots=selection.shots,
        request=card_request(chosen),
        jobs=jobs,
    )
    for reason in measured.unusable.values():
        log.warning("%s", reason)
    columns = measured.columns | _stored_for(measured.columns["detectid"], source, selection)
    spectra = measured.spectrum, measured.spectrum_err
    cards = make_cards(measured.cutouts, columns, spectra, chosen, maps=maps, jobs=jobs)
    outcomes = map(Outcome, columns["outcome"])
    return [_explained(card, outcome, position) for card, outcome in zip(cards, outcomes, strict=True)]
