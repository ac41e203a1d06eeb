"""Labelled rows with their pixels or their scores: the one join of labels to an input's rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.calibration.sample import COLUMNS
from hetdex_cnn.core.aliases import Array, Input, Progress, TableLike, no_progress
from hetdex_cnn.core.arrays import first_few, match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import is_path, user_path
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.provenance import model_facts, require_same_sky, settings_of
from hetdex_cnn.core.status import MEANINGS, SCORE, UNSCORED, count_bits, usable
from hetdex_cnn.cutouts.batch import Cutouts, Request
from hetdex_cnn.cutouts.inputs import Selection, select
from hetdex_cnn.cutouts.stream import RunOptions, gather
from hetdex_cnn.cutouts.targets import Targets, overlaid
from hetdex_cnn.cutouts.tasks import require_full_width, require_pixels
from hetdex_cnn.labels.tables import Labels
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.folder import folds_of, other_seeds, trained_on
from hetdex_cnn.model.locate import load_model, model_behind
from hetdex_cnn.scoring.tables import read_scores
from hetdex_cnn.survey.catalog import Catalog, read_catalog
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.survey.detections import DetectionFile, require_some
from hetdex_cnn.survey.selection import CUT_COLUMNS

#: What the detection pipeline measures of a line, and a random forest may use.
FOREST_COLUMNS = (
    "sn",
    "chi2",
    "chi2fib",
    "wave",
    "flux",
    "flux_noise_1sigma",
    "linewidth",
    "continuum",
    "apcor",
    "weight",
)


_NUMBERS = tuple(dict.fromkeys([*COLUMNS, *FOREST_COLUMNS, "plya_classification"]))


@dataclass
class Sample:
    """Usable cutouts, row for row with their labels. Index it as an array to get some of them."""

    cutouts: Cutouts
    labels: Labels
    #: For each cutout, its place in the arrays of ``labels``.
    index: Array
    #: Their shots and measurements; NaN where unknown.
    columns: dict[str, Array]
    #: How many labelled rows had no usable cutout, by cause.
    dropped: dict[str, int]

    @property
    def label(self) -> Array:
        return self.labels.label[self.index]

    @property
    def row(self) -> Array:
        """Each cutout's row in the label table."""
        return self.labels.row[self.index]

    @property
    def visit_group(self) -> Array:
        """For repeats: the table's visit groups or shots, else the input's shots."""
        if (group := self.labels.visit_group) is not None:
            return group[self.index]
        if "shotid" not in self.columns or not np.all(self.columns["shotid"] > 0):
            raise InputError(f"{self.labels.table.origin} needs visit_group or shotid, to hold rows out by.")
        return self.columns["shotid"]

    @property
    def sn(self) -> Array:
        return self.columns["sn"]

    @property
    def redshift(self) -> Array:
        """That of Lyman-alpha at the line's wavelength."""
        return redshift(self.columns["wave"])

    def __getitem__(self, rows: Any) -> Sample:
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Sample(self.cutouts[rows], self.labels, self.index[rows], columns, self.dropped)


@contextmanager
def labelled_rows(
    source: Input, labels: Labels, selection: Selection, catalog: Catalog | None = None
) -> Iterator[Targets]:
    """The selected rows of an input that have a label. Their files are open until the block ends.

    A number in their columns is the label table's, else that of ``catalog``, else the input's.
    """
    wanted = selection.ids()
    detectid = labels.detectid if wanted is None else np.intersect1d(labels.detectid, wanted)
    with select(source, dataclasses.replace(selection, detectid=detectid), _NUMBERS) as targets:
        if absent := np.count_nonzero(targets.row < 0):
            tell(f"{absent:,} labelled rows are not in {targets.sources.listing.name}, and are left out")
        targets = targets[targets.row >= 0]
        if len(targets) == 0:
            raise InputError("No labelled row is in the selection.")
        tables = [read_catalog(labels.table, ()), *([] if catalog is None else [catalog])]
        yield overlaid(targets, tables)


def _count_unusable(cutouts: Cutouts) -> dict[str, int]:
    """The rows without a usable cutout, by cause. They get a warning; or, if they are all, a refusal."""
    unusable = ~usable(cutouts.status)
    counts = {MEANINGS[bit]: n for bit, n in count_bits(cutouts.status[unusable] & UNSCORED).items()}
    causes = "; ".join(f"{n:,} {cause}" for cause, n in counts.items())
    if unusable.all():
        raise InputError(f"No labelled row has a usable cutout: {causes}.")
    if unusable.any():
        ids = first_few(cutouts.detectid[unusable])
        warn(f"labelled rows without a usable cutout are left out ({causes}): {ids}")
    return counts


def load_sample(
    targets: Targets, labels: Labels, request: Request, jobs: int | None, progress: Progress = no_progress
) -> Sample:
    """The cutouts of `labelled_rows`, less those that are not usable."""
    index = match(targets.detectid, labels.detectid)
    columns = dict(targets.columns)
    cutouts = dataclasses.replace(gather(targets, request, jobs, None, progress), sn=columns["sn"])
    sample = Sample(cutouts, labels, index, columns, _count_unusable(cutouts))
    if sample.dropped:
        sample = sample[usable(cutouts.status)]
    if without_sn := np.count_nonzero(np.isnan(sample.sn)):
        warn(f"{without_sn:,} labelled rows have no S/N, so they belong to neither regime")
    return sample


@dataclass
class Scored:
    """Labelled rows, and the scores of those that no model trained on."""

    labels: Labels
    #: For each row: its place in the arrays of ``labels``; its catalog columns; whether it has scores.
    index: Array
    columns: dict[str, Array]
    held_out: Array
    #: By model, (seeds, held-out rows).
    scores: dict[str, Array]
    #: The provenance of the first model's scores; that model, if it is at hand; the held-out rows' pixels.
    made_by: dict[str, Any]
    model: Model | None
    cutouts: Cutouts | None
    #: Tables that describe these rows among others, the best first.
    catalogs: list[Catalog]
    #: The input, if it is a detection file.
    detection_file: Path | None
    #: Whether it is known which rows each model trained on.
    split_known: bool
    #: For each row, its fold in the first model's training, as `folds_of` gives it.
    fold: Array | None

    @property
    def score(self) -> Array:
        """The first model's."""
        return next(iter(self.scores.values()))[0]

    def whole_catalog(self) -> dict[str, Array]:
        """Some columns of all the rows that these were taken from, if the input or a catalog has them."""
        if self.catalogs:
            return self.catalogs[0].columns
        if self.detection_file:
            return read_catalog(self.detection_file, ["sn", "wave", "flux", "linewidth"]).columns
        return {}

    @property
    def held_out_columns(self) -> dict[str, Array]:
        return {name: values[self.held_out] for name, values in self.columns.items()}


def _catalogs(targets: Targets, named: Catalog | None) -> list[Catalog]:
    """The catalog that the user named, and the input if it is a table."""
    own = targets.sources.catalog
    return ([] if named is None else [named]) + ([] if own is None else [_with_cuts(own.table)])


def _with_cuts(table: TableLike) -> Catalog:
    return read_catalog(table, [*_NUMBERS, *CUT_COLUMNS])


def _detection_file(targets: Targets) -> Path | None:
    listing = targets.sources.listing
    return listing.path if isinstance(listing, DetectionFile) else None


def _known(columns: Mapping[str, Array]) -> dict[str, Array]:
    """The columns that have some value; ``sn`` always."""
    return {name: values for name, values in columns.items() if name == "sn" or np.isfinite(values).any()}


def _warn_of_unknown_split(name: str) -> None:
    warn(f"the rows that {name} trained on are unknown; any that are here flatter the result")


def _without_pixels(detectid: Array) -> Cutouts:
    return Cutouts(detectid, np.zeros((len(detectid), 0, 0)), np.zeros(len(detectid), np.int32))


def known_to(model: Model, sample: Sample) -> Array | None:
    """The rows that the model trained on; None if that is not known.

    For repeats, also their partners in a visit group: one's repeat was measured in the other's pixels.
    """
    seen, labels = trained_on(model, sample.cutouts), sample.labels
    if seen is None or labels.kind != "repeats":
        return seen
    used = sample.visit_group[seen]
    # A partner may lie outside the selection. Then only its id can tell, and simulations share their ids.
    if labels.visit_group is not None and not (sample.cutouts.simulated or model.card.get("simulated")):
        used = labels.visit_group[trained_on(model, _without_pixels(labels.detectid))]
    return np.isin(sample.visit_group, used)


def _not_trained_on(models: Sequence[Model], sample: Sample) -> tuple[Array, bool]:
    """The rows that are not `known_to` any model, and whether that can be told of every model."""
    splits = [known_to(model, sample) for model in models]
    partners = " (or share a visit group with one that was)" if sample.labels.kind == "repeats" else ""
    seen = np.zeros(len(sample.index), bool)
    for model, rows in zip(models, splits, strict=True):
        if rows is None:
            _warn_of_unknown_split(model.name)
        else:
            seen |= rows
    if seen.all():
        raise InputError(f"All {len(seen):,} labelled rows were trained on{partners}, so none is left.")
    if seen.any():
        tell(f"{seen.sum():,} rows that were trained on{partners} are left out")
    return ~seen, all(rows is not None for rows in splits)


def score_pixels(
    source: Input,
    labels: Labels,
    selection: Selection,
    names: Sequence[ModelLike | None],
    catalog: TableLike | None,
    how: RunOptions,
    *,
    to_calibrate: bool,
) -> Scored:
    """Score the labelled rows with each model and, unless it is ``to_calibrate``, with its other seeds."""
    named = None if catalog is None else _with_cuts(catalog)
    with labelled_rows(source, labels, selection, named) as targets:
        require_pixels(targets)
        if to_calibrate:
            require_full_width(targets)
        models = [load_model(name, device=how.device, simulated=targets.simulated) for name in names]
        request = max((model.request for model in models), key=lambda request: request.needs_fibers)
        sample = load_sample(targets, labels, request, how.jobs, how.progress)
    held_out, split_known = _not_trained_on(models, sample)
    cutouts, scores = sample.cutouts if held_out.all() else sample.cutouts[held_out], {}
    for number, model in enumerate(models, start=1):
        is_namesake = [other.name for other in models].count(model.name) > 1
        seeds = [model] if to_calibrate else [model, *other_seeds(model)]
        name = f"{model.name} ({number})" if is_namesake else model.name
        scores[name] = np.array([seed.predict(cutouts, how.jobs)[0] for seed in seeds])
    scorable = np.all([np.isfinite(values[0]) for values in scores.values()], axis=0)
    held_out[held_out] = scorable
    return Scored(
        labels=labels,
        index=sample.index,
        columns=_known(sample.columns),
        held_out=held_out,
        scores={name: values[:, scorable] for name, values in scores.items()},
        made_by={**models[0].facts, "simulated": cutouts.simulated, "simulation": cutouts.simulation},
        model=models[0],
        cutouts=cutouts if scorable.all() else cutouts[scorable],
        catalogs=_catalogs(targets, named),
        detection_file=_detection_file(targets),
        split_known=split_known,
        fold=folds_of(models[0], sample.cutouts),
    )


def _own_table(scores: Any, labels: Labels) -> Input:
    """The input, if the user named none: the score table if there is just one, else the labels."""
    tables = scores if isinstance(scores, list | tuple) else [scores]
    is_single = len(tables) == 1 and not (is_path(tables[0]) and user_path(tables[0]).is_dir())
    return tables[0] if is_single else labels.table


def take_scores(
    source: Input,
    labels: Labels,
    selection: Selection,
    scores: Any,
    name: ModelLike | None,
    catalog: TableLike | None,
) -> Scored:
    """Take the labelled rows' scores from finished tables. ``name`` is the model that made them, if given."""
    table = next((table for table in read_scores(scores) if SCORE in table.columns), None)
    if table is None:
        raise InputError("`scores=` names no table with a CNN score.")
    require_some(match(labels.detectid, table.detectid) >= 0, labels.detectid, "the score tables")
    named = None if catalog is None else _with_cuts(catalog)
    with labelled_rows(
        _own_table(scores, labels) if source is None else source, labels, selection, named
    ) as targets:
        simulated = bool(targets.sources.listing.simulated or labels.table.meta.get("simulated"))
        settings = (
            targets.origin["simulation"] or settings_of(table.provenance) or settings_of(labels.table.meta)
        )
    require_same_sky(
        "These scores", bool(table.provenance.get("simulated")), targets.sources.listing.name, simulated
    )
    score = table.for_ids(targets.detectid)[SCORE]
    scored = np.isfinite(score)
    if not scored.any():
        raise InputError(f"None of the {len(score):,} labelled rows has a score.")
    made_by = {**model_facts(table.provenance), "simulated": simulated, "simulation": settings}
    model = None if name is None else model_behind(made_by, name, simulated)

    fold = None
    index, columns = match(targets.detectid[scored], labels.detectid), _known(targets[scored].columns)
    # Without pixels only the ids can tell which rows were trained on, and simulations share their ids.
    if model is not None and not (simulated or model.card.get("simulated")):
        no_pixels = _without_pixels(targets.detectid[scored])
        held_out, split_known = _not_trained_on([model], Sample(no_pixels, labels, index, columns, {}))
        fold = folds_of(model, no_pixels)
    else:
        held_out, split_known = np.ones(scored.sum(), bool), False
        _warn_of_unknown_split("the model")
    if not scored.all():
        warn(f"{np.count_nonzero(~scored):,} labelled rows have no score, and are left out")
    return Scored(
        labels=labels,
        index=index,
        columns=columns,
        held_out=held_out,
        scores={model.name if model else "the given scores": score[scored][held_out][None]},
        made_by=made_by,
        model=model,
        cutouts=None,
        catalogs=_catalogs(targets, named),
        detection_file=_detection_file(targets),
        split_known=split_known,
        fold=fold,
    )
