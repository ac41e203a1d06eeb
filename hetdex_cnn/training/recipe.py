"""How a model is trained: the recipes, and single settings laid over them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hetdex_cnn.errors import InputError, require_within
from hetdex_cnn.model.architectures import Shape

AUGMENTATIONS = ("flips", "mirror", "none")


@dataclass(frozen=True)
class Recipe:
    """Training settings. The defaults are those of Mukae et al. 2026, section III.2.2.

    Attributes
    ----------
    learning_rate, weight_decay, batch_size
        Those of Adam.
    max_epochs
        The most epochs for a fold.
    plateau_epochs, plateau_factor
        The learning rate is multiplied by the factor after so many epochs without a better
        validation loss.
    patience
        Training stops after so many such epochs, and the best epoch's weights are kept.
    folds, test_fraction
        That share of the rows is set aside for the test, and the rest are split into so many folds.
    augment
        ``flips`` adds flipped copies to the smaller groups, as the paper does. ``mirror`` reverses
        the wavelength axis of half the cutouts, anew in each epoch. ``none`` does neither.

    Examples
    --------
    >>> hetdex_cnn.Recipe(learning_rate=0.001, folds=5).patience
    15
    """

    learning_rate: float = 1e-4
    weight_decay: float = 1e-4
    batch_size: int = 32
    max_epochs: int = 150
    plateau_epochs: int = 5
    plateau_factor: float = 0.5
    patience: int = 15
    folds: int = 3
    test_fraction: float = 0.2
    augment: str = "flips"

    def __post_init__(self) -> None:
        limits = {
            **dict.fromkeys(["batch_size", "max_epochs", "plateau_epochs", "patience"], (1, 100_000)),
            "learning_rate": (1e-9, 1),
            "weight_decay": (0, 1),
            "plateau_factor": (0.001, 0.999),
            "folds": (2, 9),
            "test_fraction": (0.01, 0.9),
        }
        require_within(self, limits)
        if self.augment not in AUGMENTATIONS:
            raise InputError(f"augment must be one of {', '.join(AUGMENTATIONS)}, not {self.augment!r}.")


#: Named recipes, as their departures from the paper's.
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "tuned": {
        "learning_rate": 3e-3,
        "augment": "mirror",
        "dropout": 0.05,
        "max_epochs": 40,
        "plateau_epochs": 3,
        "plateau_factor": 0.3,
        "patience": 8,
    },
}


def _settings_of(recipe: Recipe | str) -> dict[str, Any]:
    if isinstance(recipe, Recipe):
        return dataclasses.asdict(recipe)
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise InputError(f"There is no recipe {recipe!r}; there are {' and '.join(RECIPES)}.")
    return dataclasses.asdict(Recipe()) | RECIPES[recipe]


def configure(recipe: Recipe | str, settings: Mapping[str, Any], shape: Shape) -> tuple[Recipe, Shape]:
    """A recipe, or a named one, and a network's shape, with ``settings`` (values or their text) over both."""
    defaults = dataclasses.asdict(Recipe()) | dataclasses.asdict(Shape())
    values = dataclasses.asdict(shape) | _settings_of(recipe)
    for given, value in settings.items():
        key = given.strip().replace("-", "_")
        if key not in defaults:
            raise InputError(f"There is no setting {given!r}. There are: {', '.join(defaults)}.")
        values[key] = value
    for key, value in values.items():
        try:
            values[key] = type(defaults[key])(str(value).strip())
        except ValueError as error:
            raise InputError(f"{key} takes a value such as {defaults[key]}, not {value!r}.") from error
    of_recipe = {field.name: values.pop(field.name) for field in dataclasses.fields(Recipe)}
    return Recipe(**of_recipe), Shape(**values)
