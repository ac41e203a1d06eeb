"""The sentence or two with which an evaluation begins."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE
from hetdex_cnn.training.metrics import ERRORS_TO_COUNT


def _percent(share: float, interval: list[float], explained: bool = True) -> str:
    low, high = interval
    return f"{share:.1%} ({'95% interval ' if explained else ''}{low:.1%} to {high:.1%})"


def _rows(metrics: Mapping[str, Any], n: int) -> str:
    return f"{n:,} {'simulated ' if metrics['simulated'] else ''}rows"


def _contest(metrics: Mapping[str, Any], n: int, measure: str, digits: int) -> str:
    """How the best model stands against the next. ``measure`` is "AUC is higher" or "loss is lower"."""
    best, leads = metrics["best"], metrics["lead"]
    if any(lead["combined"] is None for lead in leads.values()):
        return f"These {_rows(metrics, n)} are too few, or too alike, to tell which model is better."
    rival = min(leads, key=lambda name: leads[name]["combined"][0])
    lead, error = leads[rival]["combined"]
    amount = f"{lead:.{digits}f} ± {error:.{digits}f} (paired standard error)"
    if lead <= ERRORS_TO_COUNT * error:
        return (
            f"These {_rows(metrics, n)} do not tell {best} from {rival}: "
            f"the former's {measure} by only {amount}."
        )
    if len(leads) > 1:
        rival = f"the next of the {len(leads) + 1} models, {rival},"
    return f"{best} is better than {rival} on {_rows(metrics, n)}: its {measure} by {amount}."


def _at_threshold(table: Mapping[str, Any]) -> str:
    """What the threshold of all S/N together gives, as far as there are rows to show it."""
    row, intervals = table["combined"], table["errors"]["combined"]
    if row["precision"] is None or row["n_passing"] < FEWEST_FOR_A_RATE:
        return "Too few rows pass a threshold to give a precision."
    text = (
        f"At a threshold of {row['threshold']:.3f}, {_percent(row['precision'], intervals['precision'])} "
        f"of the {row['n_passing']:,} rows that pass are labelled real"
    )
    if row["recall"] is not None and row["n_real"] >= FEWEST_FOR_A_RATE:
        text += f", and {_percent(row['recall'], intervals['recall'], False)} of the real rows pass"
    return text + "."


def answer_on_labels(metrics: Mapping[str, Any]) -> str:
    """The answer of an evaluation against labels of real and false."""
    row, models = metrics["combined"], metrics["models"]
    if metrics["cut_at"] is not None and len(models) > 1:
        return (
            f"These {_rows(metrics, row['n'])} look cut on a score, so they cannot show how many real lines "
            "a model loses, nor which is better."
        )
    if metrics["cut_at"] is not None:
        return (
            f"{_at_threshold(metrics)} These {_rows(metrics, row['n'])} look cut on the score, so they "
            "cannot show how many real lines are lost."
        )
    if min(row["n_real"], row["n"] - row["n_real"]) < FEWEST_FOR_A_RATE:
        return (
            f"Of these {_rows(metrics, row['n'])}, {row['n_real']:,} are labelled real. It takes "
            f"{FEWEST_FOR_A_RATE} of each class to say how well a model sorts them."
        )
    if len(models) > 1:
        aucs = ", ".join(f"{table['combined']['auc']:.3f} for {name}" for name, table in models.items())
        return f"{_contest(metrics, row['n'], 'AUC is higher', 3)} The AUC is {aucs}."
    low, high = metrics["errors"]["combined"]["auc"]
    return (
        f"The AUC of {next(iter(models))} on {_rows(metrics, row['n'])} is {row['auc']:.3f} (95% interval "
        f"{low:.3f} to {high:.3f}), where guessing gives 0.5. {_at_threshold(metrics)}"
    )


def answer_on_repeats(metrics: Mapping[str, Any]) -> str:
    """The answer of an evaluation against repeats: the purity of about the better half of the rows."""
    n, name = metrics["n"], metrics.get("best") or next(iter(metrics["purity"]))
    contest = f"{_contest(metrics, n, 'loss is lower', 4)} " if "best" in metrics else ""
    known = [cut for cut in metrics["purity"][name] if cut["purity"] is not None]
    if not known:
        return f"{contest}The repeats of these {_rows(metrics, n)} give no purity."
    half, most = min(known, key=lambda cut: abs(cut["kept"] - n / 2)), known[-1]
    return (
        f"{contest}By their repeats, the best {half['kept']:,} of {_rows(metrics, n)}, as ranked by {name}, "
        f"are {_percent(half['purity'], half['purity_interval'])} pure, against {most['purity']:.1%} for "
        f"{'all' if most['kept'] == n else 'the best'} {most['kept']:,}."
    )
