"""Which candidates a person should look at, and the page on which they give their verdicts."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from hetdex_cnn.core.aliases import Array, Ids, Input, PathLike, Progress, no_progress
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import InputError, OutputError
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.outputs import new_file
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.status import SCORE, Summary
from hetdex_cnn.cutouts.inputs import Rows, Selection, select
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.model.ensemble import ModelLike
from hetdex_cnn.scoring.run import choose_model, score_targets
from hetdex_cnn.tableio.overwrite import check_output
from hetdex_cnn.vetting.card import Card
from hetdex_cnn.vetting.page import write_review_page
from hetdex_cnn.vetting.reader import (
    can_have_pixels,
    is_list_of_ids,
    is_unknown,
    not_found,
    optional_model,
    read_cards,
    require_some_known,
    stored_scores,
)

WAYS = ("doubtful", "range", "list", "random")
#: About an hour's work.
USUAL_NUMBER = 300
#: A page of this many takes about 70 MB.
MOST_CANDIDATES = 5000
#: In a condition, the columns that say how a candidate looks to a model or to people.
_OPINIONS = re.compile(r"cnn|dee_|p_conf|plya|vis_class|\blabel\b", re.IGNORECASE)


@dataclass(frozen=True)
class Picking:
    """One of the `WAYS` to pick, with its settings."""

    way: str
    n: int | None
    between: tuple[float, float] | None
    threshold: float

    def __post_init__(self) -> None:
        if self.way not in WAYS:
            raise InputError(f"`pick=` is one of {', '.join(WAYS)}, not {self.way!r}.")
        if self.n is not None and not (
            isinstance(self.n, int | np.integer) and 1 <= self.n <= MOST_CANDIDATES
        ):
            raise InputError(f"A page holds 1 to {MOST_CANDIDATES:,} candidates, not {self.n}. Make several.")
        if (self.way == "range") != (self.between is not None):
            raise InputError('`between=` and `pick="range"` go together, and with no other way to pick.')
        if self.between is not None and not (
            len(self.between) == 2 and 0 <= self.between[0] <= self.between[1] <= 1
        ):
            raise InputError(f"`between=` takes a lowest and a highest score of 0 to 1, not {self.between}.")
        if not 0 <= self.threshold <= 1:
            raise InputError(f"`threshold=` is a score of 0 to 1, not {self.threshold}.")

    @property
    def needs_scores(self) -> bool:
        return self.way in ("doubtful", "range")

    def by_score(self, score: Array, rng: np.random.Generator) -> Array:
        """Rows with the most doubtful first; or, for a range, a random sample of it by rising score."""
        rows = np.flatnonzero(np.isfinite(score))
        if len(rows) == 0:
            raise InputError(f"None of the {len(score):,} candidates has a score to be picked by.")
        if self.between is None:
            return rows[
                np.argsort(np.abs(score[rows] - self.threshold), kind="stable")[: self.n or USUAL_NUMBER]
            ]
        low, high = np.array(self.between, np.float32)  # the scores' own precision
        rows = rows[(score[rows].astype(np.float32) >= low) & (score[rows].astype(np.float32) <= high)]
        if len(rows) == 0:
            raise InputError(f"None of the {len(score):,} candidates has a score of {low:g} to {high:g}.")
        rows = rows[self._sample(len(rows), rng)]
        return rows[np.argsort(score[rows], kind="stable")]

    def without_scores(self, candidates: int, rng: np.random.Generator) -> Array:
        """The rows of a list or of a random sample, in the input's order."""
        if self.way == "random":
            return self._sample(candidates, rng)
        if self.n is None and candidates > MOST_CANDIDATES:
            raise InputError(
                f"The list has {candidates:,} candidates, and a page holds {MOST_CANDIDATES:,}. Split it."
            )
        return np.arange(min(candidates, self.n or candidates))

    def _sample(self, candidates: int, rng: np.random.Generator) -> Array:
        return np.sort(rng.choice(candidates, min(candidates, self.n or USUAL_NUMBER), replace=False))

    def recorded_as(self, selection: Selection, is_list: bool) -> str:
        """What the labels say of how their rows were picked.

        Only "random" labels may calibrate. So a random sample of somebody's list, or of rows chosen by
        their score, is recorded as the list or the range that it comes from.
        """
        if self.way != "random":
            return self.way
        if is_list:
            return "list"
        return "range" if _OPINIONS.search(selection.where or "") else "random"

    def describe(self, picked: int, candidates: int) -> str:
        """A sentence for the reviewer."""
        of_all = f"{picked:,} of {candidates:,} candidates"
        if self.between is not None:
            return f"{of_all}, with scores of {self.between[0]:g} to {self.between[1]:g}."
        return {
            "doubtful": f"The most doubtful {of_all}: those whose scores lie nearest {self.threshold:g}.",
            "list": f"{of_all} in a list.",
            "random": f"{of_all}, drawn at random.",
        }[self.way]


@dataclass(frozen=True)
class ReviewPage:
    """A page that `review` has written.

    Attributes
    ----------
    path : Path
    cards : list of Card
        Its candidates, in its order.
    picked_by : str
        What its labels will record: ``doubtful``, ``range``, ``list`` or ``random``.
    about : str
        A sentence on how the candidates were picked.
    """

    path: Path
    cards: list[Card]
    picked_by: str
    about: str

    def __repr__(self) -> str:
        return f"<ReviewPage {self.path}: {self.about}>"


def _each_once(targets: Targets) -> Targets:
    """The targets without repeats and unknown ids, on which nobody could give a verdict."""
    if len(targets) == 0:
        raise InputError("No candidate is in the selection.")
    require_some_known(targets)
    unknown = is_unknown(targets)
    if unknown.any():
        ids = first_few(targets.detectid[unknown], 20)
        warn(f"{unknown.sum()} ids are left out, as they are {not_found(targets)}: {ids}")
    first = np.sort(np.unique(targets.detectid, return_index=True)[1])
    first = first[~unknown[first]]
    return targets if len(first) == len(targets) else targets[first]


def _viewable(targets: Targets) -> Targets:
    """Less the rows of a catalog that are in no detection file, or not among the given cutouts."""
    if not can_have_pixels(targets):
        return targets
    has_pixels = targets.has_pixels
    return targets[has_pixels] if has_pixels.any() and not has_pixels.all() else targets


def _own_scores(targets: Targets) -> Array:
    """The input's stored scores; where it has none at all, its published ones."""
    scores = stored_scores(targets)
    return scores["stored_score" if np.isfinite(scores["stored_score"]).any() else "published_score"]


def _scores_to_pick_by(
    targets: Targets, model: ModelLike | None, jobs: int | None, progress: Progress
) -> Array:
    """The input's own scores, unless it has none or a model is named."""
    if model is None and np.isfinite(score := _own_scores(targets)).any():
        tell(f"picking by the stored scores of {np.isfinite(score).sum():,} of {len(score):,} rows")
        return score
    options = RunOptions(jobs=jobs, progress=progress)
    return score_targets(targets, choose_model(targets, model, None), (), options, Summary())[SCORE]


def review(
    source: Input,
    output: PathLike,
    model: ModelLike | None = None,
    *,
    n: int | None = None,
    pick: str | None = None,
    between: tuple[float, float] | None = None,
    threshold: float = 0.5,
    shuffle: bool = True,
    show_scores: bool = False,
    maps: bool = False,
    reviewer: str | None = None,
    seed: int = 0,
    detectid: Ids = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> ReviewPage:
    """Write a page for vetting candidates: one HTML file, which needs no server and no network.

    Parameters
    ----------
    source
        What holds or lists the candidates.
    output
        The page, ending in ``.html``.
    model
        As for `load_model`. Unless one is named, the input's own scores serve where it has them.
    n
        How many candidates, up to 5,000. The default is 300, or all of a list.
    pick
        ``"doubtful"``: the scores nearest ``threshold``. ``"range"``: a random sample of the scores
        ``between`` two values. ``"list"``: the selected rows. ``"random"``: a random sample of them, whose
        labels alone may calibrate. The default is a range if ``between`` is given, a list for ids, and
        else the doubtful ones.
    between
        The lowest and highest score of a range.
    threshold
        The score at which a candidate is most doubtful.
    shuffle
        Whether to show the candidates in random order.
    show_scores
        Whether to show each score before the verdict too.
    maps
        Whether to add Grad-CAM++ maps, which are hidden whenever the score is.
    reviewer
        The reviewer's name. By default the page asks for it.
    seed
        The same seed gives the same sample and order.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`.
    overwrite
        Replace the page if it exists.
    jobs
        The cores to use. The default is all that are allowed.
    progress
        Called with the rows scored and their total.

    Returns
    -------
    ReviewPage

    Examples
    --------
    >>> page = hetdex_cnn.review("demo/hdr3/detect/detect_hdr3.h5", "twenty_doubtful.html", n=20)
    >>> len(page.cards), page.picked_by
    (20, 'doubtful')
    """
    selection = Selection.of(detectid, rows)
    path = check_output(output, overwrite, inputs=[source, selection])
    if path.suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"The page's name must end in .html, for a browser to open it: {output} does not.")
    picking = Picking(pick or ("doubtful" if between is None else "range"), n, between, threshold)
    rng = np.random.default_rng(seed)
    with select(source, selection, spectra=True) as selected:
        is_list = selection.detectid is not None or is_list_of_ids(selected)
        if is_list and pick is None and between is None:
            picking = replace(picking, way="list")
        candidates = _each_once(selected)
        if picking.way != "list":
            candidates = _viewable(candidates)
        if picking.needs_scores:
            picks = picking.by_score(_scores_to_pick_by(candidates, model, jobs, progress), rng)
        else:
            picks = picking.without_scores(len(candidates), rng)
        picked = candidates[rng.permutation(picks) if shuffle else picks]
        scores_anew = model is not None or maps or np.isnan(_own_scores(picked)).any()
        chosen = optional_model(model, picked.simulated) if scores_anew else None
        cards = read_cards(picked, chosen, maps=maps, jobs=jobs)
    if all(card.image is None and card.spectrum is None for card in cards):
        raise InputError(f"No picked candidate has a cutout or a spectrum to look at ({cards[0].status}).")

    about = picking.describe(len(cards), len(candidates))
    page = ReviewPage(path, cards, picking.recorded_as(selection, is_list), about)
    options = {
        "source": source,
        "pick": picking.way,
        "n": n,
        "between": between,
        "seed": seed,
        **vars(selection),
    }
    with new_file(path) as partial:
        write_review_page(
            partial,
            cards,
            name=path.stem,
            picked_by=page.picked_by,
            about=about,
            show_scores=show_scores,
            reviewer=reviewer,
            provenance=provenance(options, simulated=cards[0].simulated) | (chosen.facts if chosen else {}),
        )
    return page
