"""The paper's stratified split, and its augmentation of the training part."""

from __future__ import annotations

import logging

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.training.recipe import Recipe

log = logging.getLogger(__name__)

#: Label and S/N regime, in the order of the paper's Table 5.
GROUPS = ("real_high", "real_low", "false_high", "false_low")
#: The bits that say how a copy is flipped.
VERTICAL, HORIZONTAL = 1, 2


def group_of(label: Array, sn: Array) -> Array:
    """Each row's index into `GROUPS`. An unknown S/N counts as low."""
    return 2 * (label == 0) + ~regimes(sn)["high"]


def count_groups(group: Array) -> dict[str, int]:
    """How many rows each of `GROUPS` has."""
    return dict(zip(GROUPS, np.bincount(group, minlength=len(GROUPS)).tolist(), strict=True))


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
            log.warning("one S/N regime has only %s %s rows, so that class is split as one", pair.min(), name)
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
