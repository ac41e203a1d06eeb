"""The commands for catalog managers: score a whole survey, release it, and measure what a cut keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

import hetdex_cnn
from hetdex_cnn.cli import console, options


@click.command("annotate", cls=options.TakesTables)
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@options.together(options.model, options.selection, options.add(), options.scores)
@click.option("--remove", is_flag=True, help="Take our columns out again.")
@click.option("--recover", is_flag=True, help="Only clear what a killed run left, also on another host.")
@click.option("--lock/--no-lock", default=True, help="--no-lock is for file systems that have no locks.")
@options.together(options.jobs, options.device, options.scheduler, options.common)
def annotate(paths: tuple[str, ...], **given: Any) -> None:
    """Add cnn_score and cnn_status to detection files or catalogs, in place.

    FILE is a detection file; or a catalog, in FITS or as /SourceCatalog in HDF5, whose ids are looked up
    under --root.

    Rows that have no score yet are scored, so running it again resumes. Nothing else in the file changes,
    even if the run is killed. Scores from another model need --overwrite.
    """
    with console.progress_bar("tables" if given["scores"] else "rows") as progress:
        summary = hetdex_cnn.annotate(paths, progress=progress, **given)
    console.conclude(summary, "scored", paths[0] if len(paths) == 1 else f"{len(paths)} files")


def _say_expectation(made: Mapping[str, Any]) -> None:
    key = "purity" if made["purity"] else "agreement"
    whole = made[key]["expected"][0]
    if whole["completeness"] is not None:
        low, high = whole["completeness_interval"]
        console.say(f"  completeness {whole['completeness']:.3f} (95% interval {low:.3f} to {high:.3f})")
    if (public := made[key]["public_cut"]) and public[key] is not None:
        low, high = public[f"{key}_interval"]
        console.say(
            f"  a cut at p_cnn 0.5 instead passes {public['selected']:,}, at {public[key]:.3f} (95% "
            f"interval {low:.3f} to {high:.3f}). cnn_pass.txt carries this release's cut"
        )
    console.say(
        f"  dilution with weights {made['weights']['dilution']:.3f} ± "
        f"{made['weights']['dilution_error']:.3f} (one standard error); a power spectrum takes its square"
    )
    densities = made["weights"]["effective_density"]
    console.say(
        f"  effective density: {', '.join(f'{value:.2f} with {use}' for use, value in densities.items())}"
    )


@click.command("release", cls=options.TakesTables)
@click.argument("catalog")
@options.together(options.output("DIR", "The release's folder."), options.scores, options.files)
@options.labels(help="Calibrate on these, such as the table of `remeasure`.")
@click.option("--previous", metavar="DIR", help="An earlier release: reuse its scores, and list the changes.")
@options.where
@options.several("--keep", metavar="NAME...", help="Further columns of the catalog to carry over.")
@options.threshold(help="The lowest passing value.  [default: 0.5]")
@click.option("--purity", type=float, help="Choose the threshold that aims at this goal, such as 0.9.")
@click.option("--each-slice", is_flag=True, help="Meet that goal in each of four slices of redshift.")
@click.option(
    "--cut-on",
    type=click.Choice(["p_cnn", "cnn_prob"]),
    help="The column that the threshold is on.  [default: cnn_prob with --purity, else p_cnn]",
)
@click.option("--min-dee-mean", type=float, help="Also reject rows below this dee_mean, such as 0.2.")
@click.option("--min-p-conf", type=float, help="Also reject rows below this p_conf, such as 0.5.")
@click.option(
    "--n-ifu", type=int, metavar="N", help="IFU observations behind the catalog, for the LAE density."
)
@options.together(options.model, options.jobs, options.device, options.scheduler, options.common)
def release(**given: Any) -> None:
    """Make a release: catalog, score tables and survey report.

    With --root, --shots or --cutouts, each line that has no score is scored, and a killed run resumes.
    """
    with console.progress_bar("rows") as progress:
        made = hetdex_cnn.make_release(progress=progress, **given)
    console.say(f"{given['output']}: {made['answer']}")
    for cut in made["cuts"]:
        console.say(f"  {cut['rows']:>10,}  {cut['cut']}{'' if cut['applied'] else ' (not applied)'}")
    console.say(f"  {made['passed']:>10,}  {made['rule']}")
    if changes := made["changes"]:
        console.say(f"  against {changes['against']}: {changes['gained']:,} gained, {changes['lost']:,} lost")
        for way, reasons in changes.get("reasons", {}).items():
            for why, count in reasons.items():
                console.say(f"  {count:>10,}  {way}: {why}")
    if made["weights"]:
        _say_expectation(made)
    console.say(f"Open {given['output']}/report.html")
    console.exit_if_missing(made["missing"])


@click.command("remeasure")
@options.together(options.source, options.output("TABLE", "The table to write."), options.selection)
@options.together(options.jobs, options.scheduler, options.common)
def remeasure(**given: Any) -> None:
    """Measure candidates again on the survey's other nights.

    A false line has no flux there. The table serves as --labels, so that a purity, or a better model, needs
    no label by eye.
    """
    with console.progress_bar("shots") as progress:
        table = hetdex_cnn.remeasure(progress=progress, **given)
    console.say(f"{given['output']}: {len(table):,} rows, for --labels")
    console.exit_if_missing(table.meta["missing"])


@click.command("calibrate", cls=options.TakesTables)
@options.optional_source
@options.labels(help="The table of `remeasure`; detectid with label or dee_prob; or a team's file.")
@options.together(options.output("MODEL", "The new model's folder."), options.model, options.scores)
@click.option("--complete", is_flag=True, help="The labels are a complete follow-up of a random sample.")
@options.catalog(help="A catalog of the same rows, if INPUT is none.")
@options.together(options.team_classes, options.selection, options.jobs, options.device, options.common)
def calibrate(**given: Any) -> None:
    """Copy a model, calibrated so that it can give probabilities.

    The sample must not have been chosen by eye, as that of `label` is. Use repeats, a follow-up, a random
    sample that the team has vetted, or all voted sources with their dee_prob. With --scores, finished scores
    are calibrated, and no pixels or weights are needed.
    """
    with console.progress_bar("rows") as progress:
        calibration = hetdex_cnn.calibrate(progress=progress, **given).card["calibration"]
    console.say(f"{given['output']}: calibrated on {calibration['made_of']}; see reliability.png")
    console.say(f"  conditional on {', '.join(['the score', *calibration['measurements']])}")


@click.command("inject")
@options.together(options.source, options.output("OUT.h5", "The file to write."))
@click.option(
    "-n", "--n", "n", default=10_000, show_default=True, help="Trial lines in all.", type=int, metavar="N"
)
@options.together(options.seed, options.selection, options.jobs, options.scheduler, options.common)
def inject(cutouts: str | None, **given: Any) -> None:
    """Plant trial lines in the survey's own pixels.

    The lines go into the shots of INPUT's rows, in memory, and are searched for as the pipeline would.
    INPUT is a detection file, or a catalog or list of detectids. The output serves `completeness`.
    """
    with console.progress_bar("trials") as progress:
        summary = hetdex_cnn.inject(
            selection=hetdex_cnn.Selection(cutouts=cutouts), progress=progress, **given
        )
    console.conclude(summary, "detected", given["output"])


@click.command("completeness")
@click.argument("injected", metavar="INJECTED")
@options.together(options.output("DIR", "The folder for completeness.fits and report.html."), options.model)
@options.threshold(help="The cut keeps this cnn_score or more.")
@click.option("--release", metavar="DIR", help="Take the cuts of this release.")
@click.option("--weights", is_flag=True, help="Give the mean of cnn_prob.  [default if there is no cut]")
@click.option(
    "--sn-cut",
    type=float,
    default=4.8,
    show_default=True,
    metavar="S/N",
    help="The lowest S/N of a detection.",
)
@options.together(options.jobs, options.device, options.common)
def completeness(**given: Any) -> None:
    """Measure what share of the real lines a cut keeps.

    INJECTED is a file from `inject`. The result is a function of a line's true flux over the local limit,
    its wavelength and width, and the seeing. In Python, hetdex_cnn.load_completeness(DIR) loads it.
    """
    with console.progress_bar("trials") as progress:
        function = hetdex_cnn.completeness(progress=progress, **given)
    console.say(f"{given['output']}: {function.answer}")
    console.say("  with one standard error:")
    for brightness in (0.7, 1, 1.5, 2, 3):
        value, error = function(brightness, 1, 4500), function.error(brightness, 1, 4500)
        console.say(f"  {value:.3f} ± {error:.3f}  at {brightness:g} times the flux limit")


#: In the order of ``--help``.
COMMANDS = [annotate, release, remeasure, calibrate, inject, completeness]
