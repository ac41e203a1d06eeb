"""One training, from a labelled sample to its ensembles, their test and their folder."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.calibration.labelled import Sample, known_to
from hetdex_cnn.calibration.probability import fit_repeats
from hetdex_cnn.core.aliases import Array, Progress
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.notes import Note, warn
from hetdex_cnn.core.resume import FinishedWork, fingerprint
from hetdex_cnn.cutouts.batch import WIDTH
from hetdex_cnn.model import folder as model_folder
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.folder import trained_on
from hetdex_cnn.model.inputs import fit_limits
from hetdex_cnn.survey.constants import regimes
from hetdex_cnn.tableio.write import write_table
from hetdex_cnn.training.fitting import Epoch, Examples, Fold
from hetdex_cnn.training.metrics import ERRORS_TO_COUNT, auc_error, intervals, measure, table6
from hetdex_cnn.training.recipe import count_groups, group_of, split, split_visits
from hetdex_cnn.training.repeats import compare_losses
from hetdex_cnn.training.schedule import Fitted, Plan, fit_all

#: With fewer test rows of a class, the error of an AUC is itself too uncertain to quote.
_FEWEST = 5


def _one_regime(real: Array, start: Array, tuned: Array) -> dict[str, Any]:
    """``start``, ``tuned`` and ``change`` are each an AUC and its error; None if there are too few rows."""
    row: dict[str, Any] = {"n": len(real), "start": None, "tuned": None, "change": None}
    if min(real.sum(), (~real).sum()) >= _FEWEST:
        row["start"] = [measure(real, start)["auc"], auc_error(real, start)]
        row["tuned"] = [measure(real, tuned)["auc"], auc_error(real, tuned)]
        row["change"] = [row["tuned"][0] - row["start"][0], auc_error(real, tuned, baseline=start)]
    return row


def _verdict(overall: Mapping[str, Any], start_name: str, sure: bool) -> Note:
    """In a sentence, what the tuning did to the AUC or, for repeats, the loss. Any harm is a warning."""
    if overall["change"] is None:
        needs = f"{_FEWEST} test rows of each class" if sure else "test rows from more visit groups"
        return Note.warning(
            f"the tuned model cannot be compared with {start_name}: that needs {needs}, and there are "
            f"{overall['n']} {'in all' if sure else 'rows'}"
        )
    change, error = overall["change"]
    measured, digits = ("AUC", 3) if sure else ("loss", 4)
    figures = (
        f"its {measured} on {overall['n']:,} test rows changed by {change:+.{digits}f} "
        f"+/- {error:.{digits}f} (paired standard error)"
    )
    gain = change if sure else -change
    if gain < -ERRORS_TO_COUNT * error:
        return Note.warning(f"the tuned model is worse than {start_name}: {figures}")
    if gain < 0:
        return Note.warning(
            f"the tuned model is worse than {start_name}, though within the errors: {figures}"
        )
    if gain <= ERRORS_TO_COUNT * error:
        return Note(f"the tuned model is no better than {start_name}, within the errors: {figures}")
    return Note(f"the tuned model is better than {start_name}: {figures}")


def compare_with_start(
    start: Model, test: Sample, evidence: Array, tuned_score: Array, jobs: int | None
) -> dict[str, Any]:
    """The ``tuning`` of ``model.json``: both models' ``auc`` in each regime of S/N, and ``notes`` on it.

    For repeats, ``loss`` takes the place of ``auc``.
    """
    start_score = start.predict(test.cutouts, jobs)[0]
    sure = test.labels.kind != "repeats"
    if sure:
        table = {
            name: _one_regime(test.label[rows] == 1, start_score[rows], tuned_score[rows])
            for name, rows in regimes(test.sn).items()
        }
    else:
        table = compare_losses({"start": start_score, "tuned": tuned_score}, evidence, test)
    notes = [_verdict(table["combined"], start.name, sure)]
    if trained_on(start, test.cutouts) is None:
        notes.append(
            Note(f"the rows that {start.name} trained on are unknown; any in the test set flatter both")
        )
    if np.isin(test.labels.picked_by[test.index], ("doubtful", "range")).any():
        notes.append(
            Note(
                "test rows that were picked by their score overstate a gain, and can hide a loss on the "
                "others: compare the models on a random sample too, with `evaluate`"
            )
        )
    return {"auc" if sure else "loss": table, "notes": notes}


@dataclass
class Training:
    """A finished training. The first seed's ensemble is the model."""

    plan: Plan
    sample: Sample
    examples: Examples
    #: For each row of the sample, the fold (from 1) that validated on it, or 0 for the test set.
    fold_of_row: Array
    folds: list[Fold]
    fitted: list[Fitted]
    jobs: int | None

    @functools.cached_property
    def ensembles(self) -> list[Model]:
        """The fitted folds as models, one for each whole set of folds."""
        networks = [fold.network for fold in self.fitted]
        size = len(self.folds)
        return [Model("trained", networks[first : first + size]) for first in range(0, len(networks), size)]

    @functools.cached_property
    def test(self) -> Sample:
        """The rows that no fold trains on."""
        return self.sample[self.fold_of_row == 0]

    @property
    def sure(self) -> bool:
        """Whether each row is labelled real or false, as repeats are not."""
        return self.sample.labels.kind != "repeats"

    @property
    def test_evidence(self) -> Array:
        return self.examples.label[self.fold_of_row == 0]

    @functools.cached_property
    def test_scores(self) -> Array:
        """(seeds, test rows)"""
        return np.array([model.predict(self.test.cutouts, self.jobs)[0] for model in self.ensembles])

    @property
    def why_not_calibrate(self) -> str | None:
        """Why the test rows' scores may not calibrate, even if their labels may."""
        start = self.plan.start
        if self.sample.cutouts.images.shape[-1] < WIDTH:
            return "narrow cutouts give only rough scores"
        seen = model_folder.trained_on(start, self.sample.cutouts) if start else None
        if seen is not None and seen.mean() > 0.01:
            return (
                "the test set lacks the rows that the starting model trained on. Run `hetdex-cnn calibrate`"
            )
        return None

    def describe(self) -> dict[str, Any]:
        """The training's part of ``model.json``."""
        plan = self.plan
        group = group_of(self.sample.label, self.sample.sn)
        return {
            "data": {
                "rows": len(group),
                "groups": count_groups(group, self.sure),
                "dropped": self.sample.dropped,
                "labels": self.sample.labels.meaning,
                "chosen_by_eye": not self.sample.labels.may_calibrate.any(),
                "sha256": fingerprint(self.sample.cutouts.detectid, self.examples),
            },
            "recipe": {
                **dataclasses.asdict(plan.recipe),
                "seed": int(plan.seed),
                "seeds": int(plan.seeds),
                "device": str(plan.device),
            },
            "started_from": plan.start and plan.start.facts,
            "split": {
                "test": count_groups(group[self.fold_of_row == 0], self.sure),
                "folds": [_count_rows(fold, group, self.sure) for fold in self.folds],
            },
            "curves": [_by_name(fold.curves, self.sure) for fold in self.fitted[: len(self.folds)]],
            "familiar": fit_limits(self.examples.pixels[:, 0]),
            **self._metrics(),
            **self._tuning(),
        }

    def _metrics(self) -> dict[str, Any]:
        """The paper's Table 6 on the test set and, for several seeds, its spread between them.

        Repeats give only the first seed's ``loss``, beside that of one score for all rows.
        """
        if not self.sure:
            scores = {"constant": np.full(len(self.test.index), 0.5), "model": self.test_scores[0]}
            return {"loss": compare_losses(scores, self.test_evidence, self.test)}
        tables = [table6(self.test.label == 1, score, self.test.sn) for score in self.test_scores]
        thresholds = {regime: row["threshold"] for regime, row in tables[0].items()}
        spread = {"intervals": intervals(tables)} if len(tables) > 1 else {}
        return {"metrics": tables[0], "thresholds": thresholds, **spread}

    def _tuning(self) -> dict[str, Any]:
        if self.plan.start is None:
            return {}
        start, score = self.plan.start, self.test_scores[0]
        return {"tuning": compare_with_start(start, self.test, self.test_evidence, score, self.jobs)}

    def write(self, folder: Path, card: dict[str, Any]) -> None:
        """The model with that card, its split, and any other seeds."""
        model, *other_seeds = self.ensembles
        model_folder.write_model(folder, dataclasses.replace(model, card=card))
        model_folder.write_split(folder, self.sample.cutouts, self.fold_of_row, self.plan.start)
        for number, other in enumerate(other_seeds, start=2):
            model_folder.write_folds(folder / model_folder.SEEDS / f"seed{number:04d}", other.networks)
        if other_seeds:
            scatter = {
                "detectid": self.test.cutouts.detectid,
                "mean": self.test_scores.mean(axis=0),
                "std": self.test_scores.std(axis=0, ddof=1),
            }
            write_table(scatter, folder / model_folder.SCATTER)


def _count_rows(fold: Fold, group: Array, sure: bool) -> dict[str, dict[str, int]]:
    parts = {
        "train": fold.training[fold.flips == 0],
        "augmented": fold.training,
        "validation": fold.validation,
    }
    return {name: count_groups(group[rows], sure) for name, rows in parts.items()}


def _by_name(curves: Array, sure: bool) -> dict[str, list[float]]:
    columns = zip(Epoch._fields, curves.T, strict=True)
    return {
        name: [float(f"{value:.5g}") for value in column]
        for name, column in columns
        if sure or "accuracy" not in name
    }


def _prepared(plan: Plan, sample: Sample) -> tuple[Sample, Examples]:
    """The rows that the network can read, and what it reads of them."""
    prepare = plan.untrained.prepare
    parts = [prepare(sample.cutouts[part]) for part in blocks(len(sample.index), 4096)]
    pixels, extras = map(np.concatenate, zip(*parts, strict=True))
    del parts
    finite = np.isfinite(pixels).all(axis=(1, 2, 3)) & np.isfinite(extras).all(axis=1)
    if not finite.all():
        warn(f"{np.count_nonzero(~finite):,} cutouts cannot be standardised, and are left out")
        sample, pixels, extras = sample[finite], pixels[finite], extras[finite]
    evidence = sample.label
    if sample.labels.kind == "repeats":
        evidence = fit_repeats(sample.labels, sample.index, sample.columns).evidence
    return sample, Examples(pixels, extras, evidence.astype(np.float32))


def run_training(
    plan: Plan, sample: Sample, checkpoints: FinishedWork, jobs: int | None, progress: Progress
) -> Training:
    """Split the sample, and fit every seed's folds."""
    sample, examples = _prepared(plan, sample)
    group = group_of(sample.label, sample.sn)
    if sample.labels.kind == "repeats":
        fold_of_row = split_visits(sample.visit_group, plan.recipe, plan.seed)
    else:
        fold_of_row = split(group, plan.recipe, plan.seed)
    if plan.start and (seen := known_to(plan.start, sample)) is not None:
        fold_of_row[seen & (fold_of_row == 0)] = 1  # rows that the starting weights know are no test
    folds = plan.folds(fold_of_row, group)
    fitted = fit_all(plan, examples, folds, checkpoints, jobs, progress)
    return Training(plan, sample, examples, fold_of_row, folds, fitted, jobs)
