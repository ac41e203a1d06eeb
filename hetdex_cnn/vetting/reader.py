"""Making cards, of ids or of a position: pixels, spectra, measurements and scores, as far as they exist."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from hetdex_cnn.calibration.probability import Probability
from hetdex_cnn.calibration.sample import KINDS
from hetdex_cnn.calibration.stored import calibration_of
from hetdex_cnn.core.aliases import Array, Input
from hetdex_cnn.core.arrays import first_few, match, take
from hetdex_cnn.core.errors import InputError, ModelError
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.provenance import SIMULATED_MARK
from hetdex_cnn.core.status import (
    MEANINGS,
    PROBABILITY,
    SCORE,
    STATUS,
    UNSCORED,
    UPSTREAM_SCORE,
    Status,
    usable,
)
from hetdex_cnn.cutouts.batch import HEIGHT, Cutouts, Request, centre
from hetdex_cnn.cutouts.inputs import Selection, open_input, select
from hetdex_cnn.cutouts.spectra import TargetSpectra, seeing_of
from hetdex_cnn.cutouts.stream import gather
from hetdex_cnn.cutouts.targets import Place, Targets, described, require_in_files
from hetdex_cnn.cutouts.tasks import require_pixels
from hetdex_cnn.forced.fit import Outcome
from hetdex_cnn.forced.positions import WAVE_RANGE, measure_positions
from hetdex_cnn.instrument.search import SAME_LINE
from hetdex_cnn.model.diagnostics import grad_cam
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.inputs import CROP
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.scoring.published import published_scores
from hetdex_cnn.scoring.run import estimate_column
from hetdex_cnn.scoring.tables import unit_interval
from hetdex_cnn.survey import sky
from hetdex_cnn.survey.catalog import FIELDS, Catalog
from hetdex_cnn.survey.constants import LYMAN_ALPHA, SN_LIMIT, is_continuum_id
from hetdex_cnn.survey.paths import release_files
from hetdex_cnn.survey.pointings import Archive
from hetdex_cnn.tableio.read import read_table
from hetdex_cnn.vetting.card import LIMIT_SIGMAS, Card

#: The columns that a `Card` holds under their own names.
MEASURED = ("ra", "dec", "wave", "linewidth", "flux", "flux_err", "sn", "chi2")
_NOT_A_LINE = "not a line, but a star or another continuum source"


def stored_scores(targets: Targets) -> dict[str, Array]:
    """The input's own ``stored_score`` and ``published_score``, NaN where it has none."""
    stored = unit_interval(described(targets, [SCORE]).columns[SCORE])
    return {"stored_score": stored, "published_score": published_scores(targets)}


def stored_columns(targets: Targets) -> dict[str, Array]:
    """`stored_scores`, with the input's ``cnn_prob`` and ``cnn_status``."""
    columns = described(targets, [PROBABILITY, STATUS]).columns
    return stored_scores(targets) | {name: columns[name] for name in (PROBABILITY, STATUS)}


def optional_model(model: ModelLike | None, simulated: bool) -> Model | None:
    """The named model, or the default. Without a default there are still cards to look at."""
    try:
        return load_model(model, simulated=simulated)
    except ModelError as error:
        if model is not None:
            raise
        warn(f"nothing is scored anew. {error}")
        return None


def card_request(model: Model | None) -> Request:
    """What a card and its model need in a batch."""
    return dataclasses.replace(model.request if model else Request(), fiber_width=CROP)


def is_list_of_ids(targets: Targets) -> bool:
    """Whether the input was ids and nothing else."""
    catalog = targets.sources.catalog
    return catalog is not None and len(set(catalog.table.names) - {SIMULATED_MARK}) == 1


def can_have_pixels(targets: Targets) -> bool:
    """Whether there are stored cutouts or detection files in which to look for the targets."""
    return targets.sources.stored is not None or bool(targets.sources.files)


def is_unknown(targets: Targets) -> Array:
    """The mask of the ids that nothing describes. To be in a bare list of ids is not enough."""
    unknown = (targets.row < 0) | (is_list_of_ids(targets) & ~targets.has_pixels)
    return unknown & ~is_continuum_id(targets.detectid)


def not_found(targets: Targets) -> str:
    """The words for an unknown id: the places that were searched for it."""
    sources = targets.sources
    searched: Sequence[Place] = [sources.listing]
    if is_list_of_ids(targets):
        searched = sources.files if sources.stored is None else [sources.stored]
    return "not in " + ", ".join(dict.fromkeys(place.name for place in searched))


def require_some_known(targets: Targets) -> None:
    """Refuse targets that are all unknown, and say where they were looked for."""
    if not is_unknown(targets).all():
        return
    if is_list_of_ids(targets) and not can_have_pixels(targets):
        require_in_files(targets)  # which says that there is no survey to look in
    raise InputError(f"{first_few(targets.detectid, 20)}: {not_found(targets)}.")


def _no_cutouts(targets: Targets, model: Model | None) -> Cutouts:
    status = Status.MISSING if targets.not_lines.all() else Status.NO_SHOT
    missing = Cutouts.empty(targets.detectid, card_request(model), status)
    return dataclasses.replace(missing, simulated=targets.simulated)


def _cutouts(targets: Targets, model: Model | None, jobs: int | None) -> Cutouts:
    """The public release has no pixels, but its spectra and scores are still worth a card."""
    if targets.not_lines.all():
        return _no_cutouts(targets, model)
    try:
        require_pixels(targets)
    except InputError as error:
        if targets.sources.shots is not None:  # the user has named a folder, and wants to hear of a slip
            raise
        warn(f"there are no cutouts. {error}")
        return _no_cutouts(targets, model)
    return gather(targets, card_request(model), jobs)


def read_cards(targets: Targets, model: Model | None, *, maps: bool, jobs: int | None) -> list[Card]:
    """A card for each target, scored by ``model`` unless that is None."""
    return _cards_with(_cutouts(targets, model, jobs), targets, model, maps, jobs)


def _cards_with(
    cutouts: Cutouts, targets: Targets, model: Model | None, maps: bool, jobs: int | None
) -> list[Card]:
    columns = (
        dict(described(targets, MEASURED).columns) | stored_columns(targets) | {"seeing": seeing_of(targets)}
    )
    spectra = TargetSpectra(targets)
    if spectra.uncorrected:
        warn(f"the spectra of {first_few(spectra.uncorrected)} lack the correction in wdcor.txt")
    cards = make_cards(cutouts, columns, spectra.whole(), model, maps=maps, jobs=jobs)
    if model is not None and model.card.get("calibration"):
        cards = _with_probabilities(cards, targets, model)
    for row in np.flatnonzero(is_unknown(targets)):
        cards[row] = Card(cards[row].detectid, cnn_status=Status.MISSING.value, status=not_found(targets))
    return cards


def _with_probabilities(cards: list[Card], targets: Targets, model: Model) -> list[Card]:
    scores = {name: np.array([getattr(card, name) for card in cards]) for name in (SCORE, STATUS)}
    try:
        made = estimate_column(Probability(), model, targets, scores, model.facts | targets.origin)
    except ModelError as error:
        tell(f"no probability is given. {error}")
        return cards
    means = KINDS[calibration_of(model).kind].real_means
    return [
        card
        if np.isnan(value)
        else dataclasses.replace(card, cnn_prob=value, calibration=made.notes[0], real_means=means)
        for card, value in zip(cards, made.values.tolist(), strict=True)
    ]


def _scored(
    cutouts: Cutouts, model: Model | None, maps: bool, jobs: int | None
) -> tuple[Array, Array, Array | None]:
    """Scores, statuses and, if they are wanted, maps of (n, 2, 9, 40)."""
    if model is None:
        return np.full(len(cutouts), np.nan), cutouts.status, None
    if not maps:
        return *model.predict(cutouts, jobs), None
    explanation = grad_cam(model, cutouts, jobs)
    return (
        explanation.cnn_score,
        explanation.cnn_status,
        np.stack([explanation.conv1, explanation.conv2], axis=1),
    )


def _in_words(card: Card) -> str:
    if card.is_not_a_line:
        return _NOT_A_LINE
    reasons = [meaning for bit, meaning in MEANINGS.items() if card.cnn_status & bit.value]
    if card.scores():
        prefix = "not scored anew: " if card.cnn_status & UNSCORED else ""
        return prefix + "; ".join(reasons)
    reasons = [reason for reason in reasons if not reason.startswith("scored")]
    return "unscored: " + ("; ".join(reasons) or "there is no model, and no stored score")


def make_cards(
    cutouts: Cutouts,
    columns: Mapping[str, Array],
    spectra: tuple[Array, Array],
    model: Model | None,
    *,
    maps: bool,
    jobs: int | None,
) -> list[Card]:
    """Cards from a batch, its spectra and their errors (n, 1036), and columns named as a card's fields.

    A negative id stands for none.
    """
    score, status, heat = _scored(cutouts, model, maps, jobs)
    if model is None and STATUS in columns:
        # The score on show is the stored one, so its warnings go with it.
        stored_status = np.nan_to_num(columns[STATUS]).astype(np.int32)
        status = np.where(usable(status), status | stored_status, status)
    numbers = [
        name
        for name in (*MEASURED, "seeing", "stored_score", "published_score", PROBABILITY)
        if name in columns
    ]
    cards = []
    for row, has_pixels in enumerate(usable(cutouts.status)):
        has_fibers = has_pixels and cutouts.fibers is not None
        has_spectrum = np.isfinite(spectra[0][row]).any()
        measured: dict[str, Any] = {name: float(columns[name][row]) for name in numbers}
        card = Card(
            detectid=int(cutouts.detectid[row]) if cutouts.detectid[row] >= 0 else None,
            shotid=int(columns["shotid"][row]) if columns["shotid"][row] > 0 else None,
            cnn_score=float(score[row]),
            model=model.name if model else None,
            cnn_status=int(status[row]),
            image=centre(cutouts.images[row], HEIGHT, CROP) if has_pixels else None,
            fibers=_row_of(cutouts.fibers, row, has_fibers),
            weights=_row_of(cutouts.weights, row, has_fibers),
            spectrum=_row_of(spectra[0], row, has_spectrum),
            spectrum_err=_row_of(spectra[1], row, has_spectrum),
            maps=_row_of(heat, row, np.isfinite(score[row])),
            simulated=cutouts.simulated,
            stored_prob=measured.get(PROBABILITY, np.nan),
            **measured,
        )
        cards.append(dataclasses.replace(card, status=_in_words(card)))
    return cards


def _row_of(values: Array | None, row: int, exists: bool) -> Array | None:
    return values[row] if values is not None and exists else None


_UNMEASURED = {
    Outcome.OFF_FIBERS: "no fibre covers this position",
    Outcome.MASKED: "the pixels there are masked",
    Outcome.NO_SHOT: "shot file missing or unreadable",
}


def _as_column(value: Any) -> Any:
    return value.reshape(1) if hasattr(value, "unit") else [value]


def _position(at: Sequence[Any], selection: Selection) -> dict[str, Any]:
    if selection.detectid is not None or selection.where is not None or selection.cutouts is not None:
        raise InputError("`at=` measures in the shot files, and goes with no ids, `where=` or `cutouts=`.")
    words = list(at) if isinstance(at, Iterable) else []
    if len(words) == 2:  # a SkyCoord, and a wavelength
        columns = {"coord": words[0].reshape(1) if hasattr(words[0], "icrs") else [None]}
    elif len(words) == 3:
        columns = {name: _as_column(word) for name, word in zip(("ra", "dec"), words, strict=False)}
    else:
        raise InputError(f"`at=` takes RA, Dec, and a wavelength in Å or z=REDSHIFT; not {at}.")
    is_redshift = isinstance(words[-1], str) and words[-1].lower().startswith("z=")
    table = read_table({**columns, "wave": _as_column(words[-1][2:] if is_redshift else words[-1])})
    table.origin = "`at=`"
    (ra,), (dec,) = table.positions()
    (wave,) = table.measured("wave", dtype=np.float64, unit=FIELDS["wave"].unit)
    wave = LYMAN_ALPHA * (1 + wave) if is_redshift else wave
    if not (0 <= ra <= 360 and -90 <= dec <= 90):
        raise InputError(f"RA {ra:g} and Dec {dec:g} are no position. Give RA first.")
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
    opened = open_input(ids if source is None else source)
    if isinstance(opened, Catalog) and not opened.is_positions and np.all(opened.rows_of(ids) < 0):
        opened = ids
    with select(opened, Selection(detectid=ids, root=selection.root)) as targets:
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


def _with_limits(
    cards: list[Card], position: dict[str, Any], selection: Selection, jobs: int | None
) -> list[Card]:
    """Give each card without a line its upper limit.

    A card's own fit has moved to the highest peak nearby, so the limit comes from one that stays in place.
    """
    faint = [card.shotid for card in cards if card.sn < SN_LIMIT]
    if not faint:
        return cards
    fixed = measure_positions(
        **position,
        shotid=faint,
        root=selection.root,
        shots=selection.shots,
        refine=False,
        spectra=False,
        jobs=jobs,
    ).columns
    limits = np.maximum(fixed["flux"], 0) + LIMIT_SIGMAS * fixed["flux_err"]
    of_shot = dict(zip(fixed["shotid"].tolist(), limits.tolist(), strict=True))
    return [dataclasses.replace(card, flux_limit=of_shot.get(card.shotid, np.nan)) for card in cards]


def read_position_cards(
    at: Sequence[Any],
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
        warn(reason)
    columns = measured.columns | _stored_for(measured.columns["detectid"], source, selection)
    spectra = measured.spectrum, measured.spectrum_err
    cards = make_cards(measured.cutouts, columns, spectra, chosen, maps=maps, jobs=jobs)
    outcomes = map(Outcome, columns["outcome"])
    cards = [_explained(card, outcome, position) for card, outcome in zip(cards, outcomes, strict=True)]
    return _with_limits(cards, position, selection, jobs)


def is_lone_table(opened: Any, selection: Selection) -> TypeGuard[Catalog]:
    """Whether an input is a catalog with scores, such as the public one, and there is no survey beside it.

    Whoever names a place for the pixels wants them scored, and must hear if they are not there.
    """
    places = (selection.root, selection.shots, selection.cutouts, os.environ.get("HETDEX_ROOT") or None)
    if not isinstance(opened, Catalog) or opened.is_positions or any(one is not None for one in places):
        return False
    if not opened.numbers([SCORE, PROBABILITY, "p_cnn", UPSTREAM_SCORE], np.arange(0)):
        return False
    try:
        release_files()
    except InputError:
        return True
    return False


def read_table_cards(targets: Targets) -> list[Card]:
    """The cards of a lone table, which is the whole answer for each id that it holds."""
    cards = _cards_with(_no_cutouts(targets, None), targets, None, maps=False, jobs=1)
    for row in np.flatnonzero(targets.row >= 0):
        words = "from the table alone" if cards[row].scores() else "unscored: the table has no score for it"
        if targets.not_lines[row]:
            words = _NOT_A_LINE
        cards[row] = dataclasses.replace(cards[row], status=words, from_table=True)
    return cards


def read_table_cards_at(at: Sequence[Any], catalog: Catalog, selection: Selection) -> list[Card]:
    """The cards of a lone table's lines within `SAME_LINE` of a position, the nearest first.

    If there is none, one card says so.
    """
    position = _position(at, selection)
    ra, dec = catalog.table.positions()
    catalog.table.require(*FIELDS["wave"].aliases)
    arcsec = sky.distance(sky.offsets(ra, dec, position["ra"], position["dec"]))
    angstrom = np.abs(catalog.read("wave") - position["wave"])
    radius, wave_range = SAME_LINE
    near = np.flatnonzero((arcsec < radius) & (angstrom < wave_range))
    near = near[np.argsort(np.hypot(arcsec[near] / radius, angstrom[near] / wave_range), kind="stable")]
    if len(near):
        ids = list(dict.fromkeys(catalog.detectid[near].tolist()))
        with select(catalog, dataclasses.replace(selection, detectid=ids)) as targets:
            if len(targets):
                return read_table_cards(targets)
    in_shots = "" if selection.shotid is None else " in the chosen shots"
    words = f"{catalog.name} has no line{in_shots} within {radius:g} arcsec and {wave_range:g} Angstrom"
    return [Card(None, cnn_status=Status.MISSING.value, status=words, from_table=True, **position)]
