"""What a power spectrum gets from a catalog, with a cut or with weights."""

from __future__ import annotations

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.stats.purity import running_purity


def effective_density(weight: Array, real: Array) -> float:
    """(Σ weight over real rows)² / (Σ weight² × the number of real rows).

    It is the density of a perfect catalog with the same shot noise, as a share of that of all the real
    rows. ``real`` is each row's label, or its probability. A cut is a weight of 0 or 1.
    """
    weight, real = np.asarray(weight, float), np.asarray(real, float)
    noise = (weight @ weight) * real.sum()
    return float((weight @ real) ** 2 / noise) if noise else 0.0


def best_cut(ranked_by: Array, real: Array) -> tuple[float, float]:
    """The threshold on ``ranked_by`` with the highest `effective_density`, and that density."""
    thresholds, count, purity = running_purity(ranked_by, real)
    density = count * purity**2 / max(real.sum(dtype=float), 1e-30)
    best = int(np.argmax(density))
    return float(thresholds[best]), float(density[best])
