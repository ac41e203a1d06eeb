"""Training labels from votes, other surveys' catalogs and the team's verdicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike, TableLike
from hetdex_cnn.core.arrays import drop_by_reason, match, take
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.labels import counterparts
from hetdex_cnn.labels.tables import BY_EYE, REPEAT_SN
from hetdex_cnn.labels.team import (
    PICKED_BY,
    RANDOM,
    UNKNOWN_PICK,
    Classes,
    TeamLabels,
    meaning_of,
    open_team,
    read_team,
)
from hetdex_cnn.labels.votes import read_dee_prob
from hetdex_cnn.survey.catalog import Catalog, open_catalog, read_catalog
from hetdex_cnn.survey.constants import SN_LIMIT, regimes
from hetdex_cnn.tableio.overwrite import check_table_output
from hetdex_cnn.tableio.read import each_table
from hetdex_cnn.tableio.write import write_table

if TYPE_CHECKING:
    from astropy.table import Table


KEEP_AT, THROW_BACK_AT = np.float32(0.7), np.float32(0.1)


@dataclass
class Decision:
    """Masks over a catalog's rows: the real, the false, and those that each rule labels."""

    real: Array
    false: Array
    reasons: dict[str, Array]

    def explain(self, rows: Array) -> Array:
        """For each of ``rows``, the names of its reasons, joined by +."""
        bits = np.column_stack([mask[rows] for mask in self.reasons.values()]) @ (
            1 << np.arange(len(self.reasons))
        )
        distinct, which = np.unique(bits, return_inverse=True)
        texts = ["+".join(name for i, name in enumerate(self.reasons) if code >> i & 1) for code in distinct]
        return np.array(texts)[which]


def candidates(catalog: Catalog, where: str | None) -> tuple[Array, dict[str, int]]:
    """The mask of the rows that can be labelled, and how many are left out by each rule in turn."""
    flag_best = catalog.get("flag_best")
    rules = {
        "outside `where=`": ~catalog.table.meets(where) if where else np.zeros(len(catalog), bool),
        "AGN": catalog.is_agn,
        "not an LAE candidate": ~catalog.is_type("lae") & ("source_type" in catalog.columns),
        f"no S/N of {SN_LIMIT} or more": ~(catalog.require("sn") >= np.float32(SN_LIMIT)),
        "flag_best not 1": (flag_best != 1) & ~np.isnan(flag_best).all(),
    }
    eligible, left_out = drop_by_reason(rules)
    eligible, repeats = drop_by_reason({"repeated id": ~catalog.first_of_each_id(eligible)}, eligible)
    return eligible, left_out | repeats


def decide(eligible: Array, confirmed: dict[str, Array], dee_prob: Array, team: Array | None) -> Decision:
    """Weigh the evidence. A counterpart or a repeat outranks the team, and the team the volunteers.

    ``confirmed`` holds a mask for each kind of counterpart. ``dee_prob``, and the ``team``'s 1 or 0, are NaN
    where there is no verdict.
    """
    is_confirmed = np.logical_or.reduce(list(confirmed.values()))
    team_real = np.zeros_like(eligible) if team is None else team == 1
    team_false = np.zeros_like(eligible) if team is None else (team == 0) & ~is_confirmed
    keep = (dee_prob >= KEEP_AT) & ~team_false
    throwback = (dee_prob <= THROW_BACK_AT) & ~is_confirmed & ~team_real
    reasons = {**confirmed, "keep": keep, "throwback": throwback}
    if team is not None:
        reasons["team"] = team_real | team_false
    return Decision(
        real=eligible & (is_confirmed | team_real | keep),
        false=eligible & (team_false | throwback),
        reasons={name: eligible & mask for name, mask in reasons.items()},
    )


Tables = TableLike | Sequence[TableLike] | None
_NAMEABLE = ("ra", "dec", "z", "center", "fwhm")


def make_labels(
    catalog: TableLike | None = None,
    output: PathLike | None = None,
    *,
    votes: TableLike | None = None,
    specz: Tables = None,
    photoz: Tables = None,
    narrowband: Tables = None,
    repeats: Tables = None,
    team: Tables = None,
    real_classes: Classes = None,
    false_classes: Classes = None,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
    overwrite: bool = False,
) -> Table:
    """Label a catalog's candidates as real or false, by the rules of Mukae et al. and the team's verdicts.

    Parameters
    ----------
    catalog : table or path, optional
        A source catalog or a detection file. With only ``team`` it may be left out. If it has
        ``flag_best``, only the rows where that is 1 are labelled.
    output : path, optional
        A table to write.
    votes : table, optional
        ``detectid`` and ``dee_prob``. The default is the catalog's own ``dee_prob``, if it has one.
    specz, photoz : table or list of tables, optional
        ``ra``, ``dec`` and ``z``, under these names or their archives'.
    narrowband : table or list of tables, optional
        ``ra``, ``dec``, ``center`` and ``fwhm`` (Å); or ``(table, center, fwhm)``.
    repeats : table or list of tables, optional
        The ids of vetted repeat detections.
    team : table or list of tables, optional
        Files from the ELiXer widgets or from `review`. Each id gets the verdict of most of its reviewers.
        A reviewer whose own verdicts on an id differ has no say on it, and a warning tells of that.
    real_classes, false_classes : list of int, optional
        What ``vis_class`` means, if the files are not from today's ``cls`` widget.
    columns : dict, optional
        Other names for ``ra``, ``dec``, ``z``, ``center`` or ``fwhm``, such as ``{"z": "Z_BEST"}``. Each
        holds for the tables of counterparts that have such a column.
    where : str, optional
        A condition on the catalog's columns.
    overwrite : bool
        Replace ``output`` if it exists.

    Returns
    -------
    astropy.table.Table
        ``detectid``, ``label``, ``sn``, ``reason`` and ``chosen_by_eye`` of the rows that are decided; with
        ``team``, also ``picked_by`` and ``n_reviewers``. ``meta["counts"]`` holds the paper's Tables 2 and 3,
        as (all, low S/N) for each reason, and ``meta["left_out"]`` counts the other rows. With ``team``,
        ``meta["team"]`` holds each reviewer's rows and each pair's agreement.

    Examples
    --------
    >>> labels = hetdex_cnn.make_labels(
    ...     "demo/source_catalog.fits", specz="demo/specz.fits", team="demo/team_labels.txt"
    ... )
    >>> sorted(set(labels["label"].tolist()))
    [0, 1]
    """
    from astropy.table import Table

    evidence = {
        "narrowband": narrowband,
        "specz": specz,
        "photoz": photoz,
        "repeats": repeats,
        "votes": votes,
    }
    sources = [counterparts.split_filter(one)[0] for one in each_table(narrowband)]
    sources += [one for given in (specz, photoz, repeats, team, votes) for one in each_table(given)]
    target = None if output is None else check_table_output(output, overwrite, [catalog, *sources])
    team_files = open_team(team)
    meaning = meaning_of(real_classes, false_classes)
    verdicts = read_team(team_files, meaning) if team_files else None

    if catalog is not None:
        lines = read_catalog(catalog, ["ra", "dec", "wave", "sn", "source_type", "agn_flag", "flag_best"])
        eligible, left_out = candidates(lines, where)
    elif verdicts is not None and len(sources) == len(each_table(team)) and where is None:
        lines = Catalog(team_files[0], {"detectid": verdicts.detectid})
        eligible, left_out = np.ones(len(lines), bool), {}
    else:
        raise InputError("Labels need a catalog, unless they come from `team=` alone.")
    if votes is None and catalog is not None and lines.table.find("dee_prob"):
        votes = lines.table
    elif not sources:
        raise InputError(
            "Labels need one of `votes=`, `team=`, `specz=`, `photoz=`, `narrowband=` and `repeats=`."
        )

    confirmed = _confirmed(lines, evidence, columns or {})
    decision = decide(eligible, confirmed, _dee_prob(lines, votes), _team_label(lines, verdicts))
    rows = np.flatnonzero(decision.real | decision.false)
    if len(rows) == 0:
        raise InputError(f"No rule labels any of the {eligible.sum():,} candidates in {lines.table.origin}.")
    options = {"catalog": catalog, **evidence, "team": team, "columns": columns, "where": where}
    options |= {"real_classes": real_classes, "false_classes": false_classes}
    simulated = any(table.meta.get("simulated") for table in (lines.table, *team_files))
    table = Table(_columns(lines, decision, verdicts, rows), meta=provenance(options, simulated=simulated))
    if target:
        write_table(table, target)
    table.meta["counts"] = _counts(decision, regimes(lines.get("sn"))["low"])
    table.meta["left_out"] = {**left_out, "undecided": int(eligible.sum()) - len(rows)}
    if verdicts is not None:
        tied = int(np.count_nonzero(np.isnan(verdicts.label) & (verdicts.n_reviewers > 0)))
        table.meta["team"] = {"reviewers": verdicts.reviewers, "pairs": verdicts.pairs, "tied": tied}
    return table


def _confirmed(lines: Catalog, evidence: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Array]:
    """For each kind of counterpart, the mask of the lines that one confirms."""
    if odd := [name for name in columns if name not in _NAMEABLE]:
        raise InputError(f"`columns=` can name {', '.join(_NAMEABLE)}; not {odd[0]}.")
    confirmed = {kind: np.zeros(len(lines), bool) for kind in ("narrowband", "specz", "photoz", "repeat")}
    bands = [counterparts.split_filter(one) for one in each_table(evidence["narrowband"])]
    sources = {"narrowband": [source for source, _ in bands]}
    sources |= {kind: each_table(evidence[kind]) for kind in counterparts.TOLERANCES}
    tables = {
        kind: [counterparts.open_counterparts(one, columns) for one in some] for kind, some in sources.items()
    }
    for theirs in columns.values():
        if not any(table.find(theirs) for some in tables.values() for table in some):
            raise InputError(f"No table of counterparts has the column {theirs}, which `columns=` names.")
    for table, (_, band) in zip(tables["narrowband"], bands, strict=True):
        confirmed["narrowband"] |= counterparts.confirmed_by_narrow_band(lines, table, band)
    for kind in counterparts.TOLERANCES:
        for table in tables[kind]:
            confirmed[kind] |= counterparts.confirmed_by_redshift(lines, table, kind)
    for source in each_table(evidence["repeats"]):
        table = open_catalog(source)
        if table.find(REPEAT_SN) or ("package_version" in table.meta and table.hint()):
            raise InputError(f"{table.origin} is no list of repeats that someone has vetted.{table.hint()}")
        confirmed["repeat"] |= np.isin(lines.columns["detectid"], table.ids())
    return confirmed


def _dee_prob(lines: Catalog, votes: TableLike | None) -> Array:
    if votes is None:
        return np.full(len(lines), np.nan, np.float32)
    dee_prob, unknown = read_dee_prob(open_catalog(votes), lines.columns["detectid"])
    if unknown:
        warn(f"{unknown:,} voted ids are not in {lines.table.origin}")
    return dee_prob


def _team_label(lines: Catalog, verdicts: TeamLabels | None) -> Array | None:
    if verdicts is None:
        return None
    if unknown := np.count_nonzero(match(verdicts.detectid, lines.columns["detectid"]) < 0):
        warn(f"{unknown:,} reviewed ids are not in {lines.table.origin}")
    return take(verdicts.label, match(lines.columns["detectid"], verdicts.detectid))


def _columns(
    lines: Catalog, decision: Decision, verdicts: TeamLabels | None, rows: Array
) -> dict[str, Array]:
    columns = {"detectid": lines.columns["detectid"][rows], "label": decision.real[rows].astype(np.int16)}
    if "sn" in lines.columns:
        columns["sn"] = lines.columns["sn"][rows]
    columns |= {"reason": decision.explain(rows), BY_EYE: np.ones(len(rows), np.int16)}
    if verdicts is not None:
        at = match(columns["detectid"], verdicts.detectid)
        columns[PICKED_BY] = take(verdicts.picked_by, at, UNKNOWN_PICK)
        columns["n_reviewers"] = take(verdicts.n_reviewers, at, 0)
        # The rules pass over the unclear candidates. Only a random sample was not chosen for its looks.
        columns[BY_EYE][columns[PICKED_BY] == RANDOM] = 0
    return columns


def _counts(decision: Decision, low_sn: Array) -> dict[str, list[int]]:
    masks = {**decision.reasons, "likely real": decision.real, "unlikely real": decision.false}
    return {name: [int(mask.sum()), int((mask & low_sn).sum())] for name, mask in masks.items()}
