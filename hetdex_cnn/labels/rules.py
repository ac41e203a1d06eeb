"""How the evidence on each candidate becomes a label: Mukae et al., section III.1, and the team's eye."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.survey.catalog import Catalog
from hetdex_cnn.survey.constants import SN_LIMIT
from hetdex_cnn.util.arrays import drop_by_reason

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
    rules = {
        "outside `where=`": ~catalog.table.meets(where) if where else np.zeros(len(catalog), bool),
        "AGN": catalog.is_agn,
        "not an LAE candidate": ~catalog.is_type("lae") & ("source_type" in catalog.columns),
        f"no S/N of {SN_LIMIT} or more": ~(catalog.require("sn") >= np.float32(SN_LIMIT)),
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
