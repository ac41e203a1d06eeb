"""The commands for people who train models or work with volunteers."""

from __future__ import annotations

import functools
from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("votes")
@click.argument("export")
@options.table_output
@click.option(
    "--workflow", metavar="NAME|ID", help="The workflow to count.  [default: Dark Energy Explorers' own]"
)
@click.option("--task", metavar="KEY", help="The verdict's task, such as T1.  [default: the one with --keep]")
@click.option("--id-key", metavar="KEY", help="The key of subject_data that holds the detectid.")
@options.several("--keep", metavar="ANSWER", help="An answer that keeps.  [default: Keep this Galaxy]")
@options.several("--throwback", metavar="ANSWER", help="An answer that rejects.  [default: the only other]")
@click.option(
    "--min-votes",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    metavar="N",
    help="The fewest votes for a dee_prob.",
)
@click.option("--unfinished", is_flag=True, help="Also list sources with fewer votes, with no dee_prob.")
@options.common
def votes(**given: Any) -> None:
    """Count dee_prob from a Zooniverse classification export.

    --keep and --throwback may be repeated.
    """
    from hetdex_cnn.labels.votes import count

    columns, _, tally = count(**given)
    n_votes = columns["n_votes"][columns["n_votes"] >= given["min_votes"]]
    console.say(f"{given['output']}: {len(n_votes):,} sources, from {n_votes.sum():,} votes")
    if unfinished := len(columns["n_votes"]) - len(n_votes):
        console.say(f"  {unfinished:>10,}  more sources are listed with no dee_prob")
    for answer, n in tally.answers.items():
        console.say(f"  {n:>10,}  answered {answer!r}: {tally.meanings[answer]}")
    for reason, n in tally.dropped.items():
        console.say(f"  {n:>10,}  votes dropped: {reason}")


@click.command("dee", cls=options.TakesTables)
@options.source
@options.votes(required=True)
@options.table_output
@click.option(
    "--spectra",
    metavar="FILE",
    help="The public release's hetdex_sc2_spec file, in place of detection files.",
)
@click.option("--map", metavar="PATH", help="Keep the map here; if it exists, use it without refitting.")
@click.option("--report", metavar="DIR", help="Also write the figures, and the sources to vote on next.")
@options.team(help="The team's verdicts, to check the cut against.")
@options.team_classes
@options.together(options.seed, options.selection, options.jobs, options.common)
def dee(**given: Any) -> None:
    """Spread volunteers' votes over a catalog, as dee_mean."""
    with console.progress_bar("steps") as progress:
        table = hetdex_cnn.dee_table(progress=progress, **given)
    summary = table.meta["summary"]
    console.say(summary["answer"])
    console.say(f"{given['output']}: {len(table):,} rows")
    for one in summary["bins"]:
        auc = "undefined"
        if one["auc"] is not None:
            auc = f"{one['auc']:.3f}, where chance gives 0.5 +/- {one['auc_error']:.3f} (1 sigma)"
        console.say(f"  {one['name']}: {one['rows']:,} sources, {one['voted']:,} voted; held-out AUC {auc}")
    for row in (summary["team"] or []) + (summary["team_dee_prob"] or []):
        if row["inspected"]:
            paper = "" if row["paper"] is None else f" (House et al.: {row['paper']:.0%})"
            console.say(
                f"  {row['sources']}: the team calls {row['false']:.0%} of the {row['inspected']:,} "
                f"inspected false{paper}"
            )
    if given["report"]:
        console.say(f"Open {given['report']}/report.html")


def _as_mapping(
    example: str, context: click.Context, option: click.Option, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter(f"write each as {option.metavar}, such as {example}")
    split = (pair.split("=", 1) for pair in pairs)
    return {key.strip().lower(): value.strip() for key, value in split} or None


@click.command("label", cls=options.TakesTables)
@click.argument("catalog", required=False)
@options.table_output
@options.votes()
@options.several("--specz", metavar="TABLE", help="ra, dec and a spectroscopic z.")
@options.several("--photoz", metavar="TABLE", help="ra, dec and a photometric z.")
@options.several(
    "--narrowband", metavar="TABLE[:CENTER:FWHM]", help="ra, dec, and the filter's center and fwhm in Å."
)
@options.several("--repeats", metavar="TABLE", help="The ids of vetted repeat detections.")
@options.team(help="Verdicts from an ELiXer widget, or from `review`.")
@options.team_classes
@click.option(
    "--columns",
    "--column",
    multiple=True,
    callback=functools.partial(_as_mapping, "z=Z_BEST"),
    metavar="OURS=THEIRS",
    help="The counterparts' name for ra, dec, z, center or fwhm.",
)
@options.together(options.where, options.common)
def label(**given: Any) -> None:
    """Make training labels from votes, other catalogs and the team.

    Every source of labels but --votes may be repeated, and --team takes a wildcard. With only --team, the
    catalog may be left out.
    """
    table = hetdex_cnn.make_labels(**given)
    console.say(f"{given['output']}: {len(table):,} labels")
    console.say(f"  {'':<14}{'all':>9}{'low S/N':>9}")
    for reason, (total, low) in table.meta["counts"].items():
        console.say(f"  {reason:<14}{total:>9,}{f'{low:,}' if 'sn' in table.colnames else '-':>9}")
    console.say("left out: " + "; ".join(f"{n:,} {reason}" for reason, n in table.meta["left_out"].items()))
    if "team" in table.meta:
        _say_agreement(table.meta["team"])


def _say_agreement(team: dict[str, Any]) -> None:
    console.say("reviewed: " + "; ".join(f"{n:,} by {name}" for name, n in team["reviewers"].items()))
    for pair in team["pairs"]:
        kappa = "" if pair["kappa"] is None else f" (Cohen's kappa {pair['kappa']:.2f})"
        who = " and ".join(pair["reviewers"])
        console.say(f"  {who} agree on {pair['agreement']:.0%} of {pair['rows']:,} shared verdicts{kappa}")
    if len(team["reviewers"]) > 1 and not team["pairs"]:
        console.say("  no two reviewers decided the same row, so their agreement is unknown")
    if team["tied"]:
        console.say(
            f"  {team['tied']:,} rows are tied between real and false, and get no label from the team"
        )


@click.command("train")
@options.together(options.source, options.required_labels, options.output("MODEL", "The model's folder."))
@click.option("--arch", metavar="paper|fibers", help="The network.  [default: paper]")
@click.option("--recipe", metavar="paper|tuned", help="The recipe.  [default: paper; tuned for fibers]")
@click.option(
    "--set",
    "settings",
    multiple=True,
    callback=functools.partial(_as_mapping, "dropout=0"),
    metavar="KEY=VALUE",
    help="A setting of either.",
)
@click.option("--max-epochs", type=int, metavar="N", help="The most epochs for a fold.")
@options.seed
@click.option(
    "--seeds", type=int, default=1, metavar="N", help="Train N times on the same split, for intervals."
)
@click.option("--init", "--model", "init", metavar="NAME|DIR", help="Start from this model's weights.")
@options.together(options.team_classes, options.selection, options.jobs, options.device, options.common)
def train(**given: Any) -> None:
    """Train a model on labelled cutouts."""
    with console.progress_bar("epochs") as progress:
        model = hetdex_cnn.train(progress=progress, **given)
    console.say(f"{given['output']}: trained on {model.card['data']['rows']:,} rows, less this test set:")
    if "loss" in model.card:
        _say_change("loss", model.card["loss"], constant="constant score", model="this model")
    else:
        console.say_metrics(model.card["metrics"])
    if tuning := model.card.get("tuning"):
        title = "loss" if "loss" in tuning else "AUC"
        _say_change(title, tuning[title.lower()], start="starting model", tuned="tuned model")


def _say_change(title: str, table: dict[str, dict[str, Any]], **headings: str) -> None:
    """Two classifiers side by side in each regime of S/N. ``headings`` are by their keys in the table."""
    headings["change"] = "change"
    digits = 4 if title == "loss" else 3
    console.say(f"{title:<9}{'n':>10}" + "".join(f"{heading:>20}" for heading in headings.values()))
    for regime, row in table.items():
        cells = [
            "-" if row[name] is None else f"{row[name][0]:{sign}.{digits}f} +/- {row[name][1]:.{digits}f}"
            for name, sign in zip(headings, ("", "", "+"), strict=True)
        ]
        console.say(f"{regime:<9}{row['n']:>10}" + "".join(f"{cell:>20}" for cell in cells))
    console.say("+/- is one standard error from the test rows; that of the change is paired")


@click.command("evaluate", cls=options.TakesTables)
@options.optional_source
@options.together(options.required_labels, options.output("DIR", "The report's folder."), options.scores)
@options.several("--model", metavar="NAME|DIR", help="The model. Repeat it to compare several.")
@options.threshold(help="The lowest passing score.  [default: that of best F1]")
@options.catalog(help="Catalog columns, for figure 4, ELiXer and a random forest.")
@click.option("--confirmed", metavar="TABLE", help="Ids that are all real, whose recovery is reported.")
@options.add(metavar="uncertainty", help="Also draw the paper's figure C.1.")
@options.together(options.team_classes, options.selection, options.jobs, options.device, options.common)
def evaluate(**given: Any) -> None:
    """Measure models against labels: metrics.json and report.html.

    With --scores, finished scores are measured, and no pixels are needed. The table of `remeasure` gives
    each model's purity against the rows kept.
    """
    with console.progress_bar("rows") as progress:
        metrics = hetdex_cnn.evaluate(progress=progress, **given)
    console.say(metrics["answer"])
    if "purity" in metrics:
        _say_purity(metrics["purity"])
    else:
        for name, table in metrics["models"].items():
            console.say(name)
            console.say_metrics(table)
    console.say(f"Open {given['output']}/report.html")


def _say_purity(purity: dict[str, list[dict[str, Any]]]) -> None:
    for name, cuts in purity.items():
        console.say(name)
        console.say(
            f"{'rows kept':>11}{'threshold':>11}{'purity (95% interval)':>25}{'floor +/- standard error':>27}"
        )
        for cut in cuts:
            estimate = "-"
            if cut["purity"] is not None:
                estimate = "{:.3f} ({:.3f} to {:.3f})".format(cut["purity"], *cut["purity_interval"])
            floor = f"{cut['floor']:.3f} +/- {cut['floor_error']:.3f}"
            console.say(f"{cut['kept']:>11,}{cut['threshold']:>11.3f}{estimate:>25}{floor:>27}")


#: In the order of ``--help``.
COMMANDS = [votes, dee, label, train, evaluate]
