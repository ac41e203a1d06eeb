"""Is this line real? A card for each of a few ids, or for a position."""

from __future__ import annotations

from collections.abc import Sequence

from hetdex_cnn.aliases import Ids, Input, PathLike, Progress, Shots, no_progress
from hetdex_cnn.cutouts.inputs import select
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.errors import InputError
from hetdex_cnn.model.ensemble import ModelLike
from hetdex_cnn.report.card import Card
from hetdex_cnn.report.card_reader import optional_model, read_cards, require_some_known
from hetdex_cnn.workflows.card_folders import card_file, check_card_folder
from hetdex_cnn.workflows.outputs import OutputFolder

MOST_CARDS = 5000


def _cards_of_ids(
    source: Input, selection: Selection, model: ModelLike | None, maps: bool, jobs: int | None
) -> list[Card]:
    if source is None:
        if selection.detectid is None:
            raise InputError("Name the ids to check, or a position with `at=`.")
        source = selection.ids()
    with select(source, selection) as targets:
        if not 0 < len(targets) <= MOST_CARDS:
            raise InputError(
                f"{len(targets):,} rows are selected. Check 1 to {MOST_CARDS:,}; `score` takes any number."
            )
        require_some_known(targets)
        return read_cards(targets, optional_model(model, targets.simulated), maps=maps, jobs=jobs)


def _save(cards: list[Card], folder: OutputFolder, of_position: bool, progress: Progress) -> None:
    from hetdex_cnn.report.drawing import save

    with folder.writing() as partial:
        for done, card in enumerate(cards, start=1):
            name = card_file(card, of_position=of_position)
            save(card.figure(), partial / name, simulated=False)  # a card carries its own mark
            progress(done, len(cards))


def check(
    source: Input = None,
    output: PathLike | None = None,
    model: ModelLike | None = None,
    *,
    at: Sequence[float] | None = None,
    maps: bool = False,
    detectid: Ids = None,
    shotid: Shots | None = None,
    where: str | None = None,
    root: PathLike | None = None,
    shots: PathLike | None = None,
    cutouts: Input = None,
    selection: Selection | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> list[Card]:
    """Score a few candidates, and gather all that is known of each.

    Parameters
    ----------
    source
        An id or several, which are looked up under ``root``. Or a catalog, a detection file or stored
        cutouts, from which ``detectid`` chooses; its own scores are then shown beside the new ones.
    output
        A folder for a picture of each card.
    model
        As for `load_model`. If there is no default model, the cards hold only the stored scores.
    at
        In place of ids: RA and Dec in degrees, and a wavelength in Å. The line there is measured and
        scored in each shot that covers it.
    maps
        Whether to add Grad-CAM++ maps to the cards.
    detectid, shotid, where, root, shots, cutouts, selection
        Which rows to take, and where their pixels are: see `Selection`.
    overwrite
        Write into a folder that is not empty, over any card of the same name.
    jobs
        The cores to use. The default is all that are allowed.
    progress
        Called with the pictures saved and their total.

    Returns
    -------
    list of Card
        In the order of the ids. The card of an unknown id says where it was looked for.

    Examples
    --------
    >>> (card,) = hetdex_cnn.check(3000000007, root="demo")
    >>> card.detectid, 0 < card.cnn_score < 1
    (3000000007, True)
    """
    selection = Selection.of(
        selection, detectid=detectid, shotid=shotid, where=where, root=root, shots=shots, cutouts=cutouts
    )
    folder = check_card_folder(output, overwrite, model, [source, selection])
    if at is None:
        cards = _cards_of_ids(source, selection, model, maps, jobs)
    else:
        from hetdex_cnn.report.position_cards import read_position_cards

        cards = read_position_cards(at, source, selection, model, maps=maps, jobs=jobs)
    if folder is not None:
        _save(cards, folder, at is not None, progress)
    return cards
