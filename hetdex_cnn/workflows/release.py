"""A catalog release."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from hetdex_cnn.aliases import PathLike, TableLike
from hetdex_cnn.column_names import PROBABILITY
from hetdex_cnn.errors import InputError
from hetdex_cnn.release import products
from hetdex_cnn.release.assembly import assemble
from hetdex_cnn.release.passing import P_CNN, Criteria
from hetdex_cnn.report.survey import OPTIONAL_FIGURES, write_survey_report
from hetdex_cnn.survey.catalog import read_catalog
from hetdex_cnn.tableio.write import write_table
from hetdex_cnn.workflows.outputs import OutputFolder

if TYPE_CHECKING:
    from hetdex_cnn.model.ensemble import ModelLike


def make_release(
    catalog: TableLike,
    output: PathLike,
    *,
    scores: TableLike | list[TableLike] | None = None,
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
        The calibrated model that made the scores, if they do not name it, or a calibration of them.
    overwrite
        Replace an earlier release in ``output``.

    Returns
    -------
    dict
        What ``release.json`` holds.

    Examples
    --------
    >>> scores = hetdex_cnn.score("demo/source_catalog.fits", root="demo")
    >>> made = hetdex_cnn.make_release("demo/source_catalog.fits", "pure_release", scores=scores, purity=0.8)
    >>> made["purity"]["expected"][0]["purity"] >= 0.8
    True
    """
    files = ["release.json", products.CATALOG, products.SHOTS, *products.JOINABLE, *OPTIONAL_FIGURES]
    folder = OutputFolder(output, overwrite, files, inputs=[catalog, scores, model])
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
    release = assemble(
        read_catalog(catalog),
        criteria,
        scores=scores,
        where=where,
        keep=names,
        model=model,
        n_ifu=n_ifu,
        options={**options, "n_ifu": n_ifu, "model": model},
    )
    with folder.writing() as partial:
        products.write_joinable(partial, release.joinable)
        products.write_catalog(partial, release.table)
        if release.shots:
            write_table(release.shots, partial / products.SHOTS, release.table.meta)
        products.write_readme(partial, release.table, release.summary)
        write_survey_report(partial, release.table, release.summary, n_ifu)
        (partial / "release.json").write_text(json.dumps(release.summary, indent=1, allow_nan=False))
        products.write_checksums(partial)
    return release.summary
