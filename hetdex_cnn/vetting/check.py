"""Is this line real, and why does the model think so? Cards and Grad-CAM++ maps of a few candidates."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from hetdex_cnn.core import plugins
from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Progress, no_progress
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.status import usable
from hetdex_cnn.cutouts.inputs import Rows, Selection, open_input, select
from hetdex_cnn.cutouts.stream import gather
from hetdex_cnn.model.diagnostics import Explanation, grad_cam
from hetdex_cnn.model.ensemble import ModelLike
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.scoring.run import choose_model
from hetdex_cnn.tableio.overwrite import OutputFolder
from hetdex_cnn.vetting.card import Card
from hetdex_cnn.vetting.reader import (
    is_lone_table,
    optional_model,
    read_cards,
    read_position_cards,
    read_table_cards,
    read_table_cards_at,
    require_some_known,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def card_file(card: Card, *, of_position: bool = False) -> str:
    """A card's file is named by its id. Those measured at one position differ only in their shot."""
    if of_position and (card.detectid is None or not card.from_table):
        return f"card_at_{card.shotid or 0}.png"
    return f"card_{card.detectid}.png"


def check_card_folder(
    output: PathLike | None,
    overwrite: bool,
    model: ModelLike | None,
    inputs: list[Input],
    files: Sequence[str] = (),
) -> OutputFolder | None:
    """An `OutputFolder`, for calls whose second argument is the output, where `score` takes the model."""
    if output is None:
        return None
    if model is None and isinstance(output, str) and output in plugins.registered(plugins.MODELS):
        raise InputError(
            f'The output {output} is the name of a model. For the model, pass `model="{output}"`; for a '
            f"folder of that name, write ./{output}."
        )
    return OutputFolder(output, overwrite, files, inputs=inputs)


MOST_CARDS = 5000


def _cards_of_ids(
    source: Input, selection: Selection, model: ModelLike | None, maps: bool, jobs: int | None
) -> list[Card]:
    if source is None:
        if selection.detectid is None:
            raise InputError("Name the ids to check, or a position with `at=`.")
        source = selection.ids()
    with select(source, selection, spectra=True) as targets:
        if not 0 < len(targets) <= MOST_CARDS:
            raise InputError(
                f"{len(targets):,} rows are selected. Check 1 to {MOST_CARDS:,}; `score` takes any number."
            )
        require_some_known(targets)
        if is_lone_table(source, selection):
            return read_table_cards(targets)
        return read_cards(targets, optional_model(model, targets.simulated), maps=maps, jobs=jobs)


def _save(cards: list[Card], folder: OutputFolder, of_position: bool, progress: Progress) -> None:
    from hetdex_cnn.core.drawing import save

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
    at: Sequence[Any] | None = None,
    maps: bool = False,
    detectid: Ids = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> list[Card]:
    """Score a few candidates, and gather all that is known of each.

    Parameters
    ----------
    source
        An id or several, which are looked up under ``root``. Or a catalog, a detection file or stored
        cutouts, from which ``detectid`` chooses; its own scores are then shown beside the new ones. A
        catalog with scores answers alone if no survey is named or found.
    output
        A folder for a picture of each card.
    model
        As for `load_model`. If there is no default model, the cards hold only the stored scores.
    at
        In place of ids: RA, Dec and a wavelength in Å, in any spelling that a table may have. ``"z=2.5"``
        stands for Lyman-alpha at that redshift. The line there is measured and scored in each shot that
        covers it. A catalog that answers alone gives its own lines there, the nearest first.
    maps
        Whether to add Grad-CAM++ maps to the cards.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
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
    selection = Selection.of(detectid, rows)
    folder = check_card_folder(output, overwrite, model, [source, selection])
    opened = None if source is None else open_input(source)
    if model is not None and is_lone_table(opened, selection):
        warn(f"the model {load_model(model).name} is not used, as the table has no pixels to score")
    if at is None:
        cards = _cards_of_ids(opened, selection, model, maps, jobs)
    elif is_lone_table(opened, selection):
        cards = read_table_cards_at(at, opened, selection)
    else:
        cards = read_position_cards(at, opened, selection, model, maps=maps, jobs=jobs)
    if folder is not None:
        _save(cards, folder, at is not None, progress)
    return cards


#: The maps of this many rows take 2 GB, and their cutouts 5 GB.
MOST_ROWS = 500_000
#: The first scored rows are drawn on the sheets, and the very first on cards of their own.
ON_SHEETS, ON_CARDS = 16, 8


def _write_folder(
    folder: OutputFolder,
    explanation: Explanation,
    on_sheets: Array,
    cards: list[Card],
    record: dict[str, Any],
) -> None:
    from hetdex_cnn.core.drawing import save
    from hetdex_cnn.model.gallery import collapsed_spectra, gallery

    with folder.writing() as partial:
        np.savez(partial / "gradcam.npz", **vars(explanation), provenance=json.dumps(record))
        for card in cards:
            save(card.figure(), partial / card_file(card), simulated=False)  # a card carries its own mark
        if len(on_sheets):
            maps = gallery(explanation, {"cutout": on_sheets}, min(4, len(on_sheets)), maps=True)
            save(maps, partial / "gradcam.png", record["simulated"])
            spectra = collapsed_spectra(explanation, {str(explanation.detectid[i]): i for i in on_sheets})
            save(spectra, partial / "spectra.png", record["simulated"])


def explain(
    source: Input,
    output: PathLike | None = None,
    model: ModelLike | None = None,
    *,
    detectid: Ids = None,
    device: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Explanation:
    """Grad-CAM++ maps of both convolutional layers, for each selected detection.

    Parameters
    ----------
    source
        What holds or lists the detections.
    output
        A folder for the result, as ``gradcam.npz``, and for pictures of the first rows.
    model
        As for `load_model`.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
    device
        A torch device for the scores. The maps are always computed on the CPU.
    overwrite
        Replace an earlier result in ``output``.
    jobs
        The cores to use. The default is all that are allowed.
    progress
        Called with the rows done and their total.

    Returns
    -------
    Explanation

    Examples
    --------
    >>> hetdex_cnn.explain([3000000007, 3000000008], root="demo").conv2.shape
    (2, 9, 40)
    """
    selection = Selection.of(detectid, rows)
    files = ["gradcam.npz", "gradcam.png", "spectra.png"]
    folder = check_card_folder(output, overwrite, model, [source, selection], files)
    with select(source, selection, spectra=True) as targets:
        if not 0 < len(targets) <= MOST_ROWS:
            raise InputError(f"{len(targets):,} rows are selected. Select 1 to {MOST_ROWS:,} to explain.")
        chosen = choose_model(targets, model, device)
        if len(unknown := targets.detectid[~targets.has_pixels]):
            warn(
                f"{len(unknown)} ids are not in the input, so their maps are empty: {first_few(unknown, 20)}"
            )
        explanation = grad_cam(chosen, gather(targets, chosen.request, jobs), jobs, progress)
        if folder is not None:
            on_sheets = np.flatnonzero(usable(explanation.cnn_status))[:ON_SHEETS]
            cards = (
                read_cards(targets[on_sheets[:ON_CARDS]], chosen, maps=True, jobs=1) if len(on_sheets) else []
            )
            options = {"source": source, **vars(selection)}
            record = provenance(options, simulated=targets.simulated) | chosen.facts
            _write_folder(folder, explanation, on_sheets, cards, record)
    return explanation


def plot(
    source: Input,
    detectid: int,
    model: ModelLike | None = None,
    *,
    maps: bool = True,
    **rows: Unpack[Rows],
) -> Figure:
    """One detection's card: its cutout, brightest fibres, spectrum, measurements and score.

    Parameters
    ----------
    source
        What holds or lists the detection.
    detectid
        Its id.
    model
        As for `load_model`.
    maps
        Whether to add the Grad-CAM++ maps.
    **rows
        Which rows to take, and where their files lie: see `Selection`.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it by itself, with or without pyplot.

    Examples
    --------
    >>> hetdex_cnn.plot("demo/source_catalog.fits", 3000000007, root="demo").savefig("plotted_card.png")
    """
    if np.size(detectid) != 1:
        raise InputError("plot draws one detection. `check` and `explain` take several.")
    selection = Selection.of(detectid, rows)
    with select(source, selection, spectra=True) as targets:
        if len(targets) == 0:
            raise InputError(f"{detectid} is not in the selection.")
        return read_cards(targets, choose_model(targets, model, None), maps=maps, jobs=1)[0].figure()
