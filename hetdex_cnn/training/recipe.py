"""A training's recipe, its split into folds, and its augmentation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError, require_within
from hetdex_cnn.core.notes import warn
from hetdex_cnn.model.inputs import Shape
from hetdex_cnn.survey.constants import regimes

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


#: Label and S/N regime, in the order of the paper's Table 5.
GROUPS = ("real_high", "real_low", "false_high", "false_low")
#: The bits that say how a copy is flipped.
VERTICAL, HORIZONTAL = 1, 2


def group_of(label: Array, sn: Array) -> Array:
    """Each row's index into `GROUPS`. An unknown S/N counts as low, and an unknown label as real."""
    return 2 * (label == 0) + ~regimes(sn)["high"]


def count_groups(group: Array, sure: bool) -> dict[str, int]:
    """How many rows each of `GROUPS` has; or each regime of S/N, if the labels are not ``sure``."""
    names = GROUPS if sure else ("high", "low")
    return dict(zip(names, np.bincount(group, minlength=len(names)).tolist(), strict=True))


def _strata(group: Array, recipe: Recipe) -> Array:
    """The groups that are split one by one. A class with too few rows in one regime counts as one."""
    share = recipe.test_fraction
    fewest = int(np.ceil(max((recipe.folds + 1) / (1 - share), 1 / share)))
    strata = group.copy()
    counts = np.bincount(group, minlength=len(GROUPS))
    for high, name in ((0, "real"), (2, "false")):
        pair = counts[high : high + 2]
        if pair.sum() < fewest:
            raise InputError(
                f"Only {pair.sum()} usable rows are labelled {name}. A test set and {recipe.folds} folds "
                f"need at least {fewest} of each class."
            )
        if 0 < pair.min() < fewest:
            warn(f"one S/N regime has only {pair.min()} {name} rows, so that class is split as one")
            strata[strata == high + 1] = high
    return strata


def split(group: Array, recipe: Recipe, seed: int) -> Array:
    """For each row, the fold (from 1) that validates on it, or 0 for the test set.

    The rows are lined up stratum by stratum, at random within each. The test set takes evenly spaced rows
    of that line and the rest are dealt to the folds, so each part has its share of each stratum.
    """
    shuffled = np.random.default_rng(seed).permutation(len(group))
    line = shuffled[np.argsort(_strata(group, recipe)[shuffled], kind="stable")]
    tests_so_far = np.ceil(np.round(np.arange(len(line) + 1) * recipe.test_fraction, 6))
    in_test = np.diff(tests_so_far) > 0
    fold = np.zeros(len(group), np.int8)
    fold[line[~in_test]] = 1 + np.arange(np.count_nonzero(~in_test)) % recipe.folds
    return fold


def split_visits(visit_group: Array, recipe: Recipe, seed: int) -> Array:
    """As `split`, but the rows of a visit group stay together.

    The groups are lined up at random, and the line is cut so that each part has its share of the rows.
    """
    _, member_of, sizes = np.unique(visit_group, return_inverse=True, return_counts=True)
    line = np.random.default_rng(seed).permutation(len(sizes))
    middle = (np.cumsum(sizes[line]) - sizes[line] / 2) / len(visit_group)
    fold = np.empty(len(sizes), np.int8)
    fold[line] = np.digitize(middle, np.linspace(recipe.test_fraction, 1, recipe.folds + 1))
    if len(np.unique(fold)) <= recipe.folds:
        raise InputError(
            f"Repeats are held out by visit_group, or else by shotid. These form {len(sizes):,} groups, the "
            f"largest of {sizes.max():,} rows, which cannot fill a test set and {recipe.folds} folds."
        )
    return fold[member_of]


def add_flips(rows: Array, group: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """``rows`` with copies added, and the flips of each as bits: a copy has at least one.

    At low S/N the smaller class is filled up to the larger. At high S/N it is doubled, at most.
    """
    copies = []
    for regime, growth in ((0, 2), (1, len(rows))):
        small, large = sorted((rows[group[rows] == number] for number in (regime, regime + 2)), key=len)
        copies.append(np.resize(rng.permutation(small), min(len(large), growth * len(small)) - len(small)))
    extra = np.concatenate(copies)
    return np.r_[rows, extra], np.r_[np.zeros(len(rows), int), rng.integers(1, 4, len(extra))]
