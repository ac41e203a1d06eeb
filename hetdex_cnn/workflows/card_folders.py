"""The folders of cards that `check` and `explain` write."""

from __future__ import annotations

from collections.abc import Sequence

from hetdex_cnn import plugins
from hetdex_cnn.aliases import Input, PathLike
from hetdex_cnn.errors import InputError
from hetdex_cnn.model.ensemble import ModelLike
from hetdex_cnn.report.card import Card
from hetdex_cnn.workflows.outputs import OutputFolder


def card_file(card: Card, *, of_position: bool = False) -> str:
    """A card's file is named by its id. Those of one position differ only in their shot."""
    return f"card_at_{card.shotid or 0}.png" if of_position else f"card_{card.detectid}.png"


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
