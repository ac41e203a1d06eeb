"""From labelled cutouts to a model folder."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hetdex_cnn.aliases import Array, PathLike, Progress, no_progress
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.errors import InputError, ModelError
from hetdex_cnn.labels.tables import Labels, read_labels
from hetdex_cnn.model import folder as stored
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.familiarity import fit_limits
from hetdex_cnn.model.inference import torch_device
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.model.networks import ARCHITECTURES, Network, Shape
from hetdex_cnn.provenance import provenance
from hetdex_cnn.stats.calibration import FEWEST, fit_calibration
from hetdex_cnn.stats.metrics import intervals, table6
from hetdex_cnn.tableio.write import write_table
from hetdex_cnn.training.fitting import CURVES, Examples, Fit, Fold
from hetdex_cnn.training.recipe import Recipe, configure
from hetdex_cnn.training.sample import Sample, labelled_candidates, load_sample
from hetdex_cnn.training.schedule import take_turns
from hetdex_cnn.training.splits import add_flips, count_groups, group_of, split
from hetdex_cnn.util.outputs import new_folder
from hetdex_cnn.util.resume import FinishedWork, fingerprint
from hetdex_cnn.util.workers import allowed_cores
from hetdex_cnn.workflows.outputs import check_output

log = logging.getLogger(__name__)

MOST_SEEDS = 1000
#: Workers take as long to start as this many examples take to train on.
_WORTH_WORKERS = 40_000


@dataclass
class _Plan:
    arch: str
    recipe: Recipe
    shape: Shape
    seed: int
    seeds: int
    start: Model | None
    device: torch.device

    def folds(self, fold: Array, group: Array) -> list[Fold]:
        out = []
        for k in range(1, self.recipe.folds + 1):
            rows = np.flatnonzero((fold > 0) & (fold != k))
            flips = np.zeros(len(rows), int)
            if self.recipe.augment == "flips":
                rows, flips = add_flips(rows, group, np.random.default_rng([self.seed, k]))
            out.append(Fold(rows, flips, np.flatnonzero(fold == k)))
        return out

    def begin(self, number: int, folds: list[Fold]) -> Fit:
        """Fits are numbered fold after fold, then seed after seed."""
        weights = (
            self.start.networks[number % len(folds) % len(self.start.networks)].state_dict()
            if self.start
            else None
        )
        seed = [self.seed, number]
        network = stored.build(
            self.arch, self.shape, weights, int(np.random.default_rng(seed).integers(2**62))
        )
        return Fit(network, folds[number % len(folds)], self.recipe, seed, self.device)


def _fit_all(
    plan: _Plan,
    examples: Examples,
    folds: list[Fold],
    kept: FinishedWork,
    jobs: int | None,
    progress: Progress,
) -> tuple[list[Network], list[Array]]:
    """Every seed's folds and their curves."""
    start = plan.start.sha256 if plan.start else None
    key = fingerprint(
        examples, plan.arch, plan.recipe, plan.shape, plan.seed, start, [(f.training, f.flips) for f in folds]
    )
    done = {number: kept.get((key, number)) for number in range(plan.seeds * len(folds))}
    todo, most = [number for number, found in done.items() if found is None], plan.recipe.max_epochs
    if len(todo) < len(done):
        log.info("%s of %s folds were finished by an earlier run", len(done) - len(todo), len(done))
    worth_it = jobs is not None or len(todo) * len(folds[0].training) * most > _WORTH_WORKERS
    workers = max(1, min(allowed_cores(jobs), len(todo))) if worth_it and plan.device.type == "cpu" else 1
    epochs = dict.fromkeys(todo, 0)
    for number, fit in take_turns(todo, lambda number: plan.begin(number, folds), examples, workers):
        epochs[number] = most if fit.finished else len(fit.curves)
        progress(sum(epochs.values()), most * len(todo))
        if fit.finished:
            weights = {name: tensor.numpy() for name, tensor in fit.best.state_dict().items()}
            done[number] = found = {"curves": np.array(fit.curves), **weights}
            kept.put((key, number), found)
    results = [found for found in done.values() if found]
    curves = [found.pop("curves") for found in results]
    return [stored.build(plan.arch, plan.shape, found) for found in results], curves


def _assess(
    models: list[Model], test: Sample, labels: Labels, folder: Path, jobs: int | None
) -> dict[str, Any]:
    """What the test set says of the first seed's model, and of the scatter between seeds."""
    from astropy.table import Table

    scores = np.array([model.predict(test.cutouts, jobs)[0] for model in models])
    tables = [table6(test.label == 1, score, test.sn) for score in scores]
    card: dict[str, Any] = {
        "metrics": tables[0],
        "thresholds": {r: m["threshold"] for r, m in tables[0].items()},
    }
    if len(models) > 1:
        card["intervals"] = intervals(tables)
        columns = {
            "detectid": test.cutouts.detectid,
            "mean": scores.mean(axis=0),
            "std": scores.std(axis=0, ddof=1),
        }
        write_table(Table(columns), folder / stored.SCATTER)
    card["calibration"] = (
        None if labels.by_eye else fit_calibration(scores[0], test.label, test.sn, test.redshift)
    )
    if card["calibration"] is None:
        cause = (
            "its labels were chosen by eye" if labels.by_eye else f"it needs {FEWEST} test rows of each class"
        )
        log.info("the model has no calibration for --add prob: %s", cause)
    return card


def _plan(arch: str | None, recipe: str | None, settings: Mapping[str, Any], init: Any, **rest: Any) -> _Plan:
    start = None if init is None else load_model(init)
    arch = arch or (start.card.get("arch") if start else None) or "paper"
    if arch not in ARCHITECTURES:
        raise InputError(f"There is no architecture {arch!r}; there are {' and '.join(ARCHITECTURES)}.")
    if not (0 <= rest["seed"] < 2**32 and 1 <= rest["seeds"] <= MOST_SEEDS):
        raise InputError(f"Give a seed of 0 to {2**32 - 1}, and 1 to {MOST_SEEDS:,} seeds.")
    named = recipe or ("paper" if arch == "paper" else "tuned")
    chosen, shape = configure(named, settings, start.networks[0].shape if start else Shape())
    if start:
        try:
            stored.build(arch, shape, start.networks[0].state_dict())
        except RuntimeError as error:
            raise ModelError(
                f"The weights of {start.name} do not fit this {arch} network: {shape}."
            ) from error
    return _Plan(arch, chosen, shape, start=start, **rest)


def train(
    source: Any,
    labels: Any,
    output: PathLike,
    *,
    arch: str | None = None,
    recipe: str | None = None,
    settings: Mapping[str, Any] | None = None,
    max_epochs: int | None = None,
    seed: int = 0,
    seeds: int = 1,
    init: Any = None,
    device: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **selection: Any,
) -> Model:
    """Train an ensemble, write its folder, and return it. A killed run's finished folds are reused.

    Parameters
    ----------
    labels
        A table of ``detectid``, ``label`` (1 or 0) and, if ``source`` lacks it, ``sn``.
    arch
        ``"paper"`` (the default) or ``"fibers"``.
    recipe
        ``"paper"`` or ``"tuned"``. The default is the first for the paper's network, else the second.
    settings
        Fields of `Recipe`, and the network's ``dropout``, ``slope``, ``channels``, ``hidden``,
        ``kernel1`` and ``kernel2``.
    seeds
        Train this many ensembles on the same split, for intervals. The first is the model.
    init
        A model whose weights to start from.
    device
        The default is a GPU if there is one.
    """
    path = check_output(output, overwrite, folder=True, inputs=[source])
    kept = FinishedWork(path)
    settings = {**(settings or {}), **({} if max_epochs is None else {"max_epochs": max_epochs})}
    runs_on = torch_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    plan = _plan(arch, recipe, settings, init, seed=seed, seeds=seeds, device=runs_on)
    known = read_labels(labels)
    if len(np.unique(known.label)) == 1:
        raise InputError(f"{known.table.origin} has one class only: every label is {known.label[0]:g}.")
    untrained = Model(path.name, [stored.build(plan.arch, plan.shape)])
    with labelled_candidates(source, known, Selection(**selection)) as candidates:
        sample = load_sample(candidates, known, untrained.request, jobs)
    inputs = untrained.prepare(sample.cutouts)
    finite = np.isfinite(inputs.pixels).all(axis=(1, 2, 3)) & np.isfinite(inputs.facts).all(axis=1)
    if not finite.all():
        log.warning("%s cutouts cannot be standardised, and are left out", f"{np.count_nonzero(~finite):,}")
        sample = sample[finite]
    examples, group = (
        Examples(inputs.pixels[finite], inputs.facts[finite], sample.label),
        group_of(sample.label, sample.sn),
    )
    fold = split(group, plan.recipe, seed)
    if plan.start and (seen := stored.trained_on(plan.start, sample.cutouts)) is not None:
        fold[seen & (fold == 0)] = 1  # no test for a model whose starting weights know them
    folds = plan.folds(fold, group)
    networks, curves = _fit_all(plan, examples, folds, kept, jobs, progress)
    models = [Model(path.name, networks[i : i + len(folds)]) for i in range(0, len(networks), len(folds))]

    options = {"source": source, "labels": labels, "init": plan.start and plan.start.name, **selection}
    card = {
        **provenance(options, simulated=sample.cutouts.simulated),
        "data": {
            "rows": len(group),
            "groups": count_groups(group),
            "dropped": sample.dropped,
            "chosen_by_eye": known.by_eye,
            "sha256": fingerprint(sample.cutouts.detectid, examples),
        },
        "recipe": {**dataclasses.asdict(plan.recipe), "seed": seed, "seeds": seeds, "device": str(runs_on)},
        "started_from": plan.start and plan.start.facts,
        "split": {"test": count_groups(group[fold == 0]), "folds": [_count(one, group) for one in folds]},
        "curves": [
            {n: [float(f"{x:.5g}") for x in column] for n, column in zip(CURVES, rows.T, strict=True)}
            for rows in curves[: len(folds)]
        ],
        "familiar": fit_limits(examples.pixels[:, 0]),
    }
    with new_folder(path, stored.CONTENTS) as partial:
        card |= _assess(models, sample[fold == 0], known, partial, jobs)
        stored.write_model(partial, dataclasses.replace(models[0], card=card))
        stored.write_split(partial, sample.cutouts, fold, plan.start)
        for number, model in enumerate(models[1:], start=2):
            stored.write_folds(partial / stored.SEEDS / f"seed{number:04d}", model.networks)
    kept.discard()
    return load_model(path)


def _count(fold: Fold, group: Array) -> dict[str, dict[str, int]]:
    parts = {
        "train": fold.training[fold.flips == 0],
        "augmented": fold.training,
        "validation": fold.validation,
    }
    return {name: count_groups(group[rows]) for name, rows in parts.items()}
