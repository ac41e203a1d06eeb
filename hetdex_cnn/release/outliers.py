"""Shots and amplifiers whose scores stand out."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtri

from hetdex_cnn.core.aliases import Array

FEWEST_ROWS, MOST_LISTED = 5, 25
#: The chance that a survey with nothing amiss lists any group.
_FALSE_ALARM = 0.05
#: The least gap in the mean score that is listed. Among very many rows, even a trifling one is beyond chance.
LEAST_GAP = 0.05


def standing_out(keys: dict[str, Array], score: Array, sn: Array) -> list[dict[str, Any]]:
    """The groups, by ``keys``, whose mean score is furthest from that of other rows of the same S/N."""
    import pandas

    frame = pandas.DataFrame({name: pandas.factorize(values)[0] for name, values in keys.items()})
    frame["score"], frame["row"] = score.astype(float), np.arange(len(score))
    frame["expected"] = frame.groupby(np.digitize(sn, [5.0, 5.2, 5.5, 6, 7, 10]))["score"].transform("mean")
    frame = frame[np.isfinite(score)]
    scatter = (frame["score"] - frame["expected"]).std()
    summaries = {
        "rows": ("score", "size"),
        "score": ("score", "mean"),
        "expected": ("expected", "mean"),
        "row": ("row", "first"),
    }
    table = frame.groupby(list(keys)).agg(**summaries)
    table = table[table["rows"] >= FEWEST_ROWS]
    if len(table) < 2 or not scatter > 0:
        return []
    gap, chance = table["score"] - table["expected"], scatter**2 / table["rows"]
    # Groups differ by more than chance, through the weather. The typical excess is not news.
    excess = max(0.0, ((gap - gap.median()) ** 2 / 0.455 - chance).median())
    table["sigma"] = (gap - gap.median()) / np.sqrt(chance + excess)
    is_beyond_chance = table["sigma"].abs() > -ndtri(_FALSE_ALARM / 2 / len(table))
    table = table[is_beyond_chance & (gap.abs() >= LEAST_GAP)]
    table = table.iloc[np.argsort(-table["sigma"].abs().to_numpy())[:MOST_LISTED]]
    listed = []
    for record in table.to_dict("records"):
        row = record.pop("row")
        names = {name: values[row].item() for name, values in keys.items()}
        listed.append(
            {name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in names.items()}
            | record
        )
    return listed
