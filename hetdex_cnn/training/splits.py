"""The paper's stratified split, and its augmentation of the training part."""

from __future__ import annotations

import logging

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.training.recipe import Recipe

log = logging.getLogger(__name__)

#: In the order of the paper's Table 5.
GROUPS = ("real_high", "real_low", "false_high", "false_low")
VERTICAL, HORIZONTAL = 1, 2


def group_of(label: Array, sn: Array) -> Array:
    """Each row's index into `GROUPS`. An unknown S/N counts as low."""
    return 2 * (label == 0) + ~regimes(sn)["high"]


def count_groups(group: Array) -> dict[str, int]:
    return dict(zip(GROUPS, np.bincount(group, minlength=len(GROUPS)).tolist(), strict=True))


def split(group: Array, recipe: Recipe, seed: int) -> Array:
    """For each row, the fold (from 1) that validates on it, or 0 for the test set."""
    from sklearn.model_selection import StratifiedKFold, train_test_split

    share = recipe.test_fraction
    fewest = int(np.ceil(max((recipe.folds + 1) / (1 - share), 1 / share)))
    strata, counts = group.copy(), np.bincount(group, minlength=len(GROUPS))
    for high, name in ((0, "real"), (2, "false")):
        pair = counts[high : high + 2]
        if pair.sum() < fewest:
            raise InputError(
                f"Only {pair.sum()} usable rows are labelled {name}. A test set and {recipe.folds} folds "
                f"need at least {fewest} of each class."
            )
        if 0 < pair.min() < fewest:
            log.warning("one S/N regime has only %s %s rows, so that class is split as one", pair.min(), name)
            strata[strata == high + 1] = high
    rest, _ = train_test_split(np.arange(len(group)), test_size=share, stratify=strata, random_state=seed)
    fold = np.zeros(len(group), np.int8)
    folds = StratifiedKFold(recipe.folds, shuffle=True, random_state=seed)
    for number, (_, validation) in enumerate(folds.split(rest, strata[rest]), start=1):
        fold[rest[validation]] = number
    return fold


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
