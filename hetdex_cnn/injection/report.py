"""The report on a selection function: its curves, and what ignoring them does to a luminosity function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.drawing import BLUE, GREEN, GREY, ORANGE, Section, finish, own_style, panels, write_page
from hetdex_cnn.forced.closure import RATIOS, Closure, describe
from hetdex_cnn.injection.function import VARIABLES, Completeness
from hetdex_cnn.injection.selection import MeasuredSelection
from hetdex_cnn.instrument.limits import survey_completeness
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.survey.sky import luminosity

_LABELS = {
    "brightness": "true flux / local flux limit",
    "wave": "wavelength (Å)",
    "linewidth": "true line width, sigma (Å)",
    "seeing": "seeing (arcsec)",
}
#: Ranges of wavelength, and of flux over the limit, that get a curve each.
_WAVE_RANGES = ((3500, 3900), (3900, 4700), (4700, 5500))
_FLUX_RANGES = ((0, 1), (1, 1.6), (1.6, np.inf))
_COLOURS = (BLUE, GREEN, ORANGE)
#: A Schechter function like that of Lyman-alpha emitters: its slope, L* in erg/s and phi* per Mpc³.
_SLOPE, _KNEE, _DENSITY = -1.65, 5e42, 1e-3
_LOG_LUMINOSITY = np.arange(42.0, 43.65, 0.05)
#: A luminosity is shown if the survey detects this share of its lines.
_LEAST_DETECTED = 0.1
_TYPICAL_WIDTH = 3.3  # Å
_MOST_RANDOMS = 3000


def _mean_curve(function: Completeness, lines: Mapping[str, Array], name: str, grid: Array) -> Array:
    """The function and its error, (2, grid), along one variable, averaged over the lines' others."""
    some = {key: lines[key][:300, None] for key in VARIABLES} | {name: grid}
    arguments = (some["brightness"], 1.0, some["wave"], some["linewidth"], some["seeing"])
    return np.array([function(*arguments).mean(axis=0), function.error(*arguments).mean(axis=0)])


def _binned(ax: Any, x: Array, y: Array, colour: str, bins: int = 7) -> None:
    """The means of ``y``, with their errors, in bins of ``x`` that hold equal numbers."""
    for rows in np.array_split(np.argsort(x), int(np.clip(len(x) // 25, 1, bins))):
        error = y[rows].std() / np.sqrt(len(rows))
        ax.errorbar(
            np.median(x[rows]), y[rows].mean(), error, fmt="o", markersize=3, color=colour, linewidth=1
        )


def _flux_axis(ax: Any) -> None:
    ax.set_xscale("log")
    ax.set_xticks([0.5, 1, 2, 4], ["0.5", "1", "2", "4"])
    ax.minorticks_off()


def curves_figure(measured: MeasuredSelection) -> Figure:
    """The function along each variable, with the trials as points."""
    function = measured.function
    shuffled = np.random.default_rng(0).permutation(len(measured.kept))
    lines = {name: values[measured.detected][shuffled] for name, values in measured.lines.items()}
    figure, axes = panels(2, 2, height=6.5, sharey=True)
    for ax, name in zip(axes.ravel(), VARIABLES, strict=True):
        by, ranges = ("wave", _WAVE_RANGES) if name == "brightness" else ("brightness", _FLUX_RANGES)
        for (low, high), colour in zip(ranges, _COLOURS, strict=True):
            rows = (lines[by] >= low) & (lines[by] < high)
            if rows.sum() < 10:
                continue
            grid = np.geomspace(*function.kept_curve.ranges[name], 300 if name == "wave" else 40)
            mean, error = _mean_curve(
                function, {key: values[rows] for key, values in lines.items()}, name, grid
            )
            label = f"{low} to {high} Å" if by == "wave" else _flux_label(low, high)
            ax.plot(grid, mean, color=colour, label=label)
            ax.fill_between(grid, mean - error, mean + error, color=colour, alpha=0.2, linewidth=0)
            _binned(
                ax,
                lines[name][rows],
                measured.kept[shuffled][rows],
                colour,
                min(7, len(np.unique(lines[name]))),
            )
        ylabel = "share of detected lines kept" if measured.is_cut else "mean weight of detected lines"
        finish(ax, _LABELS[name], ylabel, legend="best" if name in VARIABLES[:2] else None)
        ax.set_ylim(0, 1.03)
    _flux_axis(axes[0, 0])
    return figure


def _flux_label(low: float, high: float) -> str:
    if not low:
        return "below the flux limit"
    return f"{low:g} to {high:g} times it" if np.isfinite(high) else f"over {low:g} times it"


def detection_figure(measured: MeasuredSelection) -> Figure:
    """The share of the trials that was detected, beside hetdex_api's model."""
    lines = measured.lines
    figure, ax = panels(1, 1, width=6)
    grid = np.geomspace(lines["brightness"].min(), lines["brightness"].max(), 80)
    ax.plot(grid, survey_completeness(grid), color=GREY, label="hetdex_api's model")
    for (low, high), colour in zip(_WAVE_RANGES, _COLOURS, strict=True):
        rows = (lines["wave"] >= low) & (lines["wave"] < high)
        _binned(ax, lines["brightness"][rows], 1.0 * measured.detected[rows], colour, 14)
        ax.plot([], [], "o", markersize=3, color=colour, label=f"{low} to {high} Å")
    _flux_axis(ax)
    finish(ax, _LABELS["brightness"], "share of trial lines detected")
    return figure


def recovered_share(measured: MeasuredSelection, low: float, high: float) -> Array:
    """At each of `_LOG_LUMINOSITY`: the luminosity function that ignores the selection, over the true one.

    The trials between two wavelengths serve as the random catalog. NaN where too few lines are detected.
    """
    lines, function = measured.lines, measured.function
    rows = np.flatnonzero((lines["wave"] >= low) & (lines["wave"] < high))[
        :: 1 + len(lines["wave"]) // _MOST_RANDOMS
    ]
    wave, seeing = lines["wave"][rows].astype(float), lines["seeing"][rows]
    flux = 1e-17 * 10 ** _LOG_LUMINOSITY[:, None] / luminosity(wave, 1.0)
    f50 = 1e-17 * function.f50(lines["noise"][rows], wave, _TYPICAL_WIDTH)
    detected = survey_completeness(flux / f50)
    kept = detected * function(flux, f50, wave, _TYPICAL_WIDTH, seeing)
    return np.where(detected.mean(axis=1) > _LEAST_DETECTED, kept.sum(axis=1) / detected.sum(axis=1), np.nan)


def _redshifts(low: float, high: float) -> str:
    return "z = {:.1f} to {:.1f}".format(*redshift(np.array([low, high])))


def luminosity_figure(shares: Sequence[Array]) -> Figure:
    """A Schechter function as it is, and as it would be measured without this correction."""
    figure, (counts, ratio) = panels(1, 2)
    x = 10**_LOG_LUMINOSITY / _KNEE
    true = np.log(10) * _DENSITY * x ** (1 + _SLOPE) * np.exp(-x)
    counts.semilogy(_LOG_LUMINOSITY, true, color="black", label="true")
    for waves, share, colour in zip(_WAVE_RANGES, shares, _COLOURS, strict=True):
        counts.semilogy(_LOG_LUMINOSITY, true * share, color=colour, label=_redshifts(*waves))
        ratio.plot(_LOG_LUMINOSITY, share, color=colour)
    ratio.axhline(1, color="black", linewidth=1)
    ratio.set_ylim(0, 1.05)
    finish(counts, "log luminosity (erg/s)", "lines per Mpc³ and dex")
    finish(ratio, "log luminosity (erg/s)", "measured / true")
    return figure


def _cuts_section(function: Completeness) -> Section:
    rows = [[name, "yes"] for name in function.applied] + [[name, "no"] for name in function.left_out]
    text = (
        "A detected line that fails one of the release's cuts counts as lost. The cuts on what a planted "
        "line lacks are not in the function, and what they lose must be allowed for separately."
    )
    return Section("The release's other cuts", text, tables=[[["cut", "in the function"], *rows]])


def _closure_section(closures: Sequence[Closure]) -> Section:
    rows = [
        [
            closure["release"],
            f"{part['wave_min']} to {part['wave_max']}",
            part["rows"],
            *(part[name] for name in RATIOS),
        ]
        for closure in closures
        for part in closure["by_wavelength"]
    ]
    text = (
        "Our copy of the pipeline was run on the catalog's own detections before any line was planted. The "
        "table gives the median of the stored value over ours. Only the offset in S/N is applied to the "
        "trials. "
    )
    header = ["release", "wavelength (Å)", "detections", "S/N", *RATIOS[1:]]
    return Section(
        "Closure test", text + " ".join(f"The {describe(c)}." for c in closures), tables=[[header, *rows]]
    )


@own_style()
def write_completeness_report(
    folder: Path,
    measured: MeasuredSelection,
    closures: Sequence[Closure],
    record: Mapping[str, Any],
    notes: Sequence[str],
) -> None:
    """``report.html`` and ``figures/``."""
    function = measured.function
    brightness = np.array([0.7, 1, 1.5, 2, 3])
    values = [["wavelength (Å)", *(f"{x:g} × limit" for x in brightness)]]
    for wave in (3700, 4500, 5300):
        pairs = zip(function(brightness, 1, wave), function.error(brightness, 1, wave), strict=True)
        values.append([str(wave), *(f"{value:.3f} ± {error:.3f}" for value, error in pairs)])
    shares = [recovered_share(measured, *waves) for waves in _WAVE_RANGES]
    sections = [
        Section(
            "The selection function",
            f"Of {len(measured.detected):,} planted lines, {len(measured.kept):,} were detected at S/N "
            f"{function.sn_cut:g} or more. The function is {function.cut} among those. Lines and bands are "
            "the fit and its standard error, averaged over the other variables; points are the trials. The "
            f"table is for a sigma of 3 Å and {function.seeing:.1f}″ seeing; ± is one standard error. "
            f"Multiply the function into hetdex_api's return_completeness.",
            {"selection": curves_figure(measured)},
            [values],
        ),
        *([_cuts_section(function)] if function.applied else []),
        Section(
            "What ignoring it does to a luminosity function",
            f"A Schechter function of slope {_SLOPE}, as it would be measured from the real lines of this "
            "selection with hetdex_api's completeness alone. The ratio does not depend on the function "
            f"chosen. Each curve begins where the survey detects {_LEAST_DETECTED:.0%} of the lines.",
            {"luminosity_function": luminosity_figure(shares)},
        ),
        Section(
            "Detection",
            "The share of the planted lines that the search and the catalog's cuts found, before any "
            "score. It tests hetdex_api's model of completeness on these shots, and is not part of the "
            "function above.",
            {"detection": detection_figure(measured)},
        ),
        _closure_section(closures),
    ]
    write_page(folder, "Completeness", function.answer, record, notes, sections)
