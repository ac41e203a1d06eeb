"""A simulated survey as a folder: the limits on its size, and everything that it holds."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from astropy.table import Table

from hetdex_cnn.core.aliases import Array, Progress
from hetdex_cnn.core.arrays import end_to_end
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.synthetic import files, records
from hetdex_cnn.synthetic.ancillary import write_tables
from hetdex_cnn.synthetic.plan import CUTOUTS_PER_SHOT, Observed, Plan
from hetdex_cnn.synthetic.shot import Conditions
from hetdex_cnn.synthetic.sparse import FIELD_SIDE
from hetdex_cnn.tableio.write import write_table

#: The most IFUs on disk and in a shot, the most that are searched in memory, and the most cutouts.
MOST_WRITTEN, MOST_IN_A_SHOT, MOST_SEARCHED, MOST_CUTOUTS = 300, 78, 30_000, 5_000_000
#: The real catalog has this many candidates to an IFU. The quick sampler packs ours far more densely.
CANDIDATES_PER_IFU = 3.8
PLANTED_TABLE, MANIFEST = "planted.fits", "simulation.json"


class Counts(NamedTuple):
    candidates: int
    real: int
    n_ifu: int


def checked_plan(
    seed: int, conditions: Conditions, shots: int, ifus: int, sparse: bool, cutouts: int | None
) -> Plan:
    """The plan of a survey, unless it is past the limits or is not expected to yield a candidate."""
    _require_whole("seed", seed, 0, 2**63 - 1)
    _require_whole("shots", shots, 1, MOST_WRITTEN)
    _require_whole("ifus", ifus, 1, MOST_IN_A_SHOT)
    if cutouts is not None:
        _require_whole("cutouts", cutouts, 1, MOST_CUTOUTS)
    if not sparse:
        if ifus != 1 or conditions.density != 1:
            raise InputError("`ifus=` and `density=` describe a sparse survey: also pass `sparse=True`.")
        return Plan(
            seed, conditions, math.ceil(cutouts / CUTOUTS_PER_SHOT) if cutouts else shots, cutouts=cutouts
        )

    plan = Plan(seed, conditions, MOST_SEARCHED // ifus if cutouts else shots, ifus, sparse, cutouts)
    if cutouts is None and shots * ifus > MOST_WRITTEN:
        raise InputError(
            f"{shots * ifus:,} IFUs of 230 MB are over the limit of {MOST_WRITTEN}. With `cutouts=`, the "
            "frames stay in memory."
        )
    expected = plan.expected_per_ifu() * plan.shots * ifus
    more = "Raise `density=` or `noise_excess=`"
    if cutouts is not None and 2 * cutouts > expected:
        raise InputError(
            f"A blind search of {MOST_SEARCHED:,} IFUs, which is the limit, is sure of only about "
            f"{expected / 2:,.0f} candidates. {more}, or ask for fewer `cutouts=`."
        )
    if expected < 0.5:
        raise InputError(f"These settings yield {expected:.2g} candidates on average. {more}, or `shots=`.")
    return plan


def _require_whole(name: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        raise InputError(f"`{name}=` must be a whole number from {least} to {most:,}, not {value!r}.")


class _Ledger:
    """Passes a survey's IFUs on to its files, and keeps their rows of the tables that are written last."""

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self.plan = plan
        self.progress = progress
        self.detections: list[dict[str, Array]] = []
        self.planted: list[dict[str, Array]] = []

    def noting(self, survey: Iterable[Observed]) -> Iterator[Observed]:
        wanted, count = self.plan.cutouts, 0
        for observed in survey:
            if wanted:
                observed = observed.first(wanted - count)
            count += len(observed.rows)
            self.detections.append(records.detection_records(observed))
            if self.plan.sparse:
                self.planted.append(records.planted_records(observed))
            yield observed
            if wanted:
                self.progress(count, wanted)
            else:
                self.progress(len(self.detections), self.plan.shots * self.plan.ifus)
            if count == wanted:
                return


def _stacked(parts: list[dict[str, Array]]) -> Table:
    return Table(end_to_end(parts))


def write_survey(
    folder: Path, plan: Plan, record: Mapping[str, Any], cores: int, progress: Progress
) -> Counts:
    """Observe the ``plan`` into an empty folder. ``record`` is the provenance."""
    ledger = _Ledger(plan, progress)
    survey = ledger.noting(plan.observations(cores))
    if plan.cutouts:
        files.write_cutouts(folder, survey, plan.cutouts, record)
    else:
        files.write_releases(folder, survey, record)

    candidates = _stacked(ledger.detections)
    write_tables(folder, candidates, dict(record), plan.stream(4))
    n_ifu = max(1, round(len(candidates) / CANDIDATES_PER_IFU))
    manifest = dict(record)
    if plan.sparse:
        n_ifu = len(ledger.detections)
        manifest["planted_arcsec2"] = n_ifu * FIELD_SIDE**2
        write_table(_stacked(ledger.planted), folder / PLANTED_TABLE, dict(record))
    counts = Counts(len(candidates), int(candidates["label"].sum()), n_ifu)
    (folder / MANIFEST).write_text(json.dumps(manifest | counts._asdict(), indent=1))
    return counts
