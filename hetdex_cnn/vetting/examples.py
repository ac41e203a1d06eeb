"""The vetting page's guide: what a real line looks like, and each kind of false one.

The examples are simulated. Their pixels are stored, by ``python -m benchmarks.vetting_examples``, so that
writing a page does not wait for the simulator.
"""

from __future__ import annotations

from importlib import resources
from typing import NamedTuple

import numpy as np

from hetdex_cnn.vetting.card import Card

FILE = resources.files("hetdex_cnn.vetting") / "templates" / "examples.npz"
#: The fields of a `Card` that the file holds, each with a row for every example.
ARRAYS = ("image", "fibers", "weights", "spectrum", "spectrum_err")
NUMBERS = ("wave", "flux", "linewidth", "sn")


class Example(NamedTuple):
    """One kind of candidate."""

    #: What the simulator calls it.
    family: str
    title: str
    #: The verdict that it deserves.
    verdict: str
    signs: str
    #: Whether it is among the few that stand above the card until the first verdict.
    at_a_glance: bool = False


EXAMPLES = (
    Example(
        "lae",
        "Bright line",
        "certain",
        "A round blob under the pointer, in several fibres, and strongest in those of high weight.",
        at_a_glance=True,
    ),
    Example(
        "lae",
        "Faint line",
        "likely real",
        "The same blob in the sum, with a little of it in each fibre. Many are fainter still.",
        at_a_glance=True,
    ),
    Example("oii", "Nearby galaxy", "nearby galaxy", "A real line, on a faint band of continuum."),
    Example(
        "noise",
        "Noise",
        "noise or maybe",
        "A ragged peak at low S/N. Many cannot be told from a faint line: then say maybe.",
        at_a_glance=True,
    ),
    Example("cosmic", "Cosmic ray", "artifact", "A sharp speck or short track in one fibre alone."),
    Example(
        "cosmic_masked",
        "Masked cosmic ray",
        "artifact",
        "A speck in one fibre, beside the flat grey block where the rest of it was masked.",
    ),
    Example(
        "hot_pixel",
        "Hot pixel",
        "artifact",
        "One dark pixel, at the same place in each exposure. It is easy to miss.",
    ),
    Example(
        "hot_column",
        "Hot column",
        "artifact",
        "A thin stripe from top to bottom, where a line would fade.",
        at_a_glance=True,
    ),
    Example("charge_trap", "Charge trap", "artifact", "A broad trail up the columns, with sharp sides."),
    Example(
        "flat_defect", "Flat-field defect", "artifact", "A patch of stronger noise, both dark and light."
    ),
    Example(
        "sky_residual",
        "Sky line",
        "artifact",
        "At a sky line's wavelength, and alike in all fibres whatever their weight. Often beside a dip.",
    ),
    Example("interference", "Interference", "artifact", "Fine upright ripples all across the fibres."),
    Example("bad_amplifier", "Bad amplifier", "artifact", "Blotchy, noisy fibres, often with masked blocks."),
    Example(
        "edge",
        "End of the spectrum",
        "noise",
        "A noise peak near 3500 or 5500 Å, where the detector ends in flat grey.",
    ),
    Example(
        "continuum",
        "Continuum",
        "star or nearby galaxy",
        "A band from left to right. The line is only a bump in the spectrum of a bright source.",
        at_a_glance=True,
    ),
    Example(
        "meteor",
        "Meteor",
        "star or meteor",
        "Shaped like a line, but bright in the fibres of one exposure and absent from the others.",
    ),
)


def example_cards() -> list[Card]:
    """The card of each of the `EXAMPLES`."""
    with FILE.open("rb") as file:
        stored = dict(np.load(file))
    stored |= {name: stored[name].tolist() for name in NUMBERS}
    return [
        Card(None, simulated=True, **{name: stored[name][row] for name in (*ARRAYS, *NUMBERS)})
        for row in range(len(EXAMPLES))
    ]
