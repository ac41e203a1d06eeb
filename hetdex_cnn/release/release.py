"""`make_release`: from a catalog to its scores, their calibration, and the release's folder."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table

from hetdex_cnn.calibration.calibrate import write_calibrated
from hetdex_cnn.calibration.labelled import take_scores
from hetdex_cnn.calibration.probability import calibration_for
from hetdex_cnn.core.aliases import PathLike, Progress, TableLike, no_progress
from hetdex_cnn.core.errors import InputError, ModelError
from hetdex_cnn.core.notes import collecting
from hetdex_cnn.core.provenance import model_facts, provenance
from hetdex_cnn.core.resume import FinishedWork
from hetdex_cnn.core.status import PROBABILITY, SCORE, STATUS, Status
from hetdex_cnn.cutouts.inputs import Selection
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.labels.tables import Labels, read_labels
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.locate import load_model, model_behind
from hetdex_cnn.release import products
from hetdex_cnn.release.assembly import Release, assemble, with_advice
from hetdex_cnn.release.passing import P_CNN, Criteria
from hetdex_cnn.release.previous import Previous
from hetdex_cnn.release.report import OPTIONAL_FIGURES, write_survey_report
from hetdex_cnn.release.scores import gather_scores
from hetdex_cnn.scoring.tables import CatalogScores
from hetdex_cnn.survey.catalog import Catalog, read_catalog
from hetdex_cnn.survey.selection import select_candidates
from hetdex_cnn.tableio.overwrite import OutputFolder
from hetdex_cnn.tableio.write import write_table

_FILES = [
    products.SUMMARY,
    products.CATALOG,
    products.SHOTS,
    products.SCORES,
    products.CHANGES,
    products.PASS_TABLE,
    f"{products.MODEL}/**/*",
    *products.JOINABLE,
    *OPTIONAL_FIGURES,
]


def make_release(
    catalog: TableLike,
    output: PathLike,
    *,
    scores: TableLike | list[TableLike] | None = None,
    root: PathLike | None = None,
    shots: PathLike | None = None,
    cutouts: PathLike | None = None,
    labels: TableLike | None = None,
    previous: PathLike | None = None,
    where: str | None = None,
    keep: str | Iterable[str] | None = None,
    threshold: float | None = None,
    purity: float | None = None,
    each_slice: bool = False,
    cut_on: str | None = None,
    min_dee_mean: float | None = None,
    min_p_conf: float | None = None,
    n_ifu: int | None = None,
    model: ModelLike | None = None,
    overwrite: bool = False,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Write a release folder, whole or not at all.

    If the model behind the scores is calibrated, the release also has ``cnn_prob``, and the purity and
    completeness of the rows that pass.

    Parameters
    ----------
    catalog
        A source catalog, the public catalog's ``detinfo`` table, or an annotated detection file.
    output
        The release's folder.
    scores
        Tables from `score` and `dee_table`, or a folder of them. Without them, the catalog's own scores
        are used.
    root, shots, cutouts
        Where the pixels lie, as in `Selection`. With any of them, each line that has no score of the model is
        scored, and a killed run resumes. Without them nothing is scored.
    labels
        Calibrate on these, as `calibrate` would. The calibrated model is kept in the release's ``model``.
    previous
        An earlier release. Its scores are reused if the model is the same, and the sources that were gained
        and lost are listed. Its ``model``, if it has one, is the default.
    where
        A condition on the catalog's columns, which the rows must meet besides the paper's cuts.
    keep
        Further columns of the catalog to carry over.
    threshold
        The lowest value that passes; 0.5 unless ``purity`` is given.
    purity
        Choose the threshold that is expected to meet this goal with the most sources. It needs a calibrated
        model. The result's ``goal_is_met`` is False if the purity's interval leaves that open.
    each_slice
        Meet that goal in each of four slices of redshift, with a threshold for each.
    cut_on
        The column that the threshold is on: ``"p_cnn"`` or ``"cnn_prob"``. With ``purity`` the default is the
        probability, which keeps more lines, and keeps shallow shots purer.
    min_dee_mean, min_p_conf
        Also reject the rows below these. A row with no such value is not cut.
    n_ifu
        The number of IFU observations behind the catalog, for the density of LAEs.
    model
        The model to score with; or the calibrated one that made the scores, or a calibration of them.
    overwrite
        Replace an earlier release in ``output``.
    device, jobs, scheduler, progress
        As for `score`.

    Returns
    -------
    dict
        What ``release.json`` holds. ``missing`` names the files for want of which a selected line has no
        score.

    Examples
    --------
    >>> made = hetdex_cnn.make_release("demo/source_catalog.fits", "pure_release", root="demo", purity=0.8)
    >>> made["purity"]["expected"][0]["purity"] >= 0.8
    True
    """
    files = Selection(root=root, shots=shots, cutouts=cutouts)
    folder = OutputFolder(output, overwrite, _FILES, inputs=[catalog, scores, model, labels, previous, files])
    criteria = Criteria(
        threshold,
        purity,
        each_slice,
        cut_on or (P_CNN if purity is None else PROBABILITY),
        min_dee_mean,
        min_p_conf,
    )
    if n_ifu is not None and n_ifu < 1:
        raise InputError(f"`n_ifu=` must be 1 or more, not {n_ifu}.")
    names = [keep] if isinstance(keep, str) else list(keep or ())
    options = {"catalog": catalog, "scores": scores, "where": where, "keep": names or None, **vars(criteria)}
    options |= {"n_ifu": n_ifu, "model": model, "labels": labels, "previous": previous}
    options |= {"root": root, "shots": shots, "cutouts": cutouts}
    saved = FinishedWork(folder.path)

    def check(rows: Catalog, chosen: Model, made_by: Mapping[str, Any]) -> None:
        """Refuse, before the slow work, what would be refused after it."""
        select_candidates(rows, where)
        products.carried_names(rows, names)
        if criteria.needs_probabilities and labels is None:
            try:
                calibration_for(chosen, made_by)
            except ModelError as error:
                raise with_advice(error) from error

    with collecting() as notes:
        rows = read_catalog(catalog)
        sample = None if labels is None else read_labels(labels, soft=True).for_calibration()
        earlier = None if previous is None else Previous(previous, rows)
        inherited = earlier.model if earlier and model is None else None
        how = RunOptions(device, jobs, scheduler, progress, saved)
        joined, missing = gather_scores(rows, scores, earlier, model or inherited, files, how, check)
        with folder.writing() as partial:
            model = model or inherited
            if sample is not None:
                sampled = dataclasses.replace(files, cutouts=None, where=where)
                model = _calibrated(partial / products.MODEL, rows, joined, sample, sampled, model, options)
            elif inherited and inherited.folder:
                shutil.copytree(inherited.folder, partial / products.MODEL)
            release = assemble(
                rows,
                joined,
                criteria,
                previous=earlier,
                where=where,
                keep=names,
                model=model,
                n_ifu=n_ifu,
                options=options,
            )
            del rows, joined, earlier  # the writing needs their memory
            if not np.any(release.table[STATUS] & Status.NO_SHOT.value):
                missing = []
            release.summary |= {"missing": missing, "notes": notes}
            _write(partial, release, n_ifu)
    if not missing:
        saved.discard()
    return release.summary


def _calibrated(
    folder: Path,
    catalog: Catalog,
    joined: CatalogScores,
    labels: Labels,
    selection: Selection,
    model: ModelLike | None,
    options: dict[str, Any],
) -> Model:
    """Calibrate the scores into a new folder. It holds their model's weights too, if those are at hand."""
    made_by = joined.made_by
    if model is None:
        with contextlib.suppress(ModelError):
            model = model_behind(made_by, None, made_by["simulated"])
    rows = catalog.rows_of(labels.detectid)
    rows = rows[rows >= 0]
    if not len(rows):
        raise InputError(f"None of the ids of {labels.table.origin} is in {catalog.name}.")
    columns = {"detectid": catalog.detectid, SCORE: joined.columns[SCORE], STATUS: joined.columns[STATUS]}
    record = provenance(
        {}, simulated=made_by["simulated"], simulation=made_by["simulation"], **model_facts(made_by)
    )
    scores = Table({name: values[rows] for name, values in columns.items()}, meta=record)
    folder.mkdir()
    write_calibrated(
        folder, take_scores(catalog, labels, selection, scores, model, None), selection.where, options
    )
    return dataclasses.replace(load_model(folder), name=record["model"])


def _write(folder: Path, release: Release, n_ifu: int | None) -> None:
    while release.tables:
        name, columns = release.tables.popitem()
        # A mark of simulation in a text table would enter the collaboration's catalog as a column.
        write_table(columns, folder / name, release.table.meta if name.endswith(".fits") else None)
    products.write_catalog(folder, release.table)
    products.write_readme(folder, release.table, release.summary)
    write_survey_report(folder, release.table, release.summary, n_ifu)
    (folder / products.SUMMARY).write_text(json.dumps(release.summary, indent=1, allow_nan=False))
    products.write_checksums(folder)
