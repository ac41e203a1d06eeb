"""From an export's rows to each source's votes: which workflow, which question, and which answers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import drop_by_reason, first_few, run_starts
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.labels.export import NO_ID, UNREADABLE, Ballot, Export, Question

#: What a ballot says of its source.
_THROWN_BACK, _KEPT, _OTHER_ANSWER, _OTHER_QUESTION, _NO_ANSWER = range(5)

WORKFLOW = "Fishing for Signal in a Sea of Noise"
KEEP, THROWBACK = "Keep this Galaxy", "Throwback"


@dataclass
class Tally:
    """The votes on each source, by rising id."""

    detectid: Array
    n_votes: Array
    n_keep: Array
    #: How often each answer was given to the verdict's question, before any vote was dropped.
    answers: dict[str, int]
    #: What each of these answers was taken for: "keep", "throwback" or "dropped".
    meanings: dict[str, str]
    #: The rows that count for nothing, by reason.
    dropped: dict[str, int]


def tally(
    export: Export, workflow: str | None, task: str | None, keep: Sequence[str], throwback: Sequence[str]
) -> Tally:
    """Count each volunteer's first vote on each source. ``throwback`` may be empty."""
    in_workflow = _rows_of_workflow(export, workflow)
    readable = in_workflow & (export.ballot >= 0)
    times = np.bincount(export.ballot[readable], minlength=len(export.ballots)).tolist()
    cast = {ballot: n for ballot, n in zip(export.ballots, times, strict=True) if n}
    if not any(cast):
        cause = f"{in_workflow.sum():,} rows, of which none has an answer" if len(in_workflow) else "no rows"
        raise InputError(f"The export holds no vote: it has {cause}.")
    questions = _verdict_questions(cast, task, keep, throwback)
    answers = _count_answers(cast, questions)
    meanings = _meanings(answers, keep, throwback)
    verdicts = [_verdict(ballot, questions, meanings) for ballot in export.ballots]
    verdict = np.array([*verdicts, _NO_ANSWER])[export.ballot]
    counted, dropped = drop_by_reason(
        {
            "another workflow": ~in_workflow,
            "unreadable": (export.ballot == UNREADABLE) | (export.detectid == UNREADABLE),
            "no answer": verdict == _NO_ANSWER,
            "answers only to other questions": verdict == _OTHER_QUESTION,
            "no detectid": export.detectid == NO_ID,
            "another answer": verdict == _OTHER_ANSWER,
        }
    )
    if not counted.any():
        causes = ", ".join(f"{n:,} {reason}" for reason, n in dropped.items())
        raise InputError(
            f"The export has no usable vote ({causes}). `id_key=` names the key of the detectid."
        )
    rows = _first_votes(export, np.flatnonzero(counted))
    if repeated := int(counted.sum()) - len(rows):
        dropped["repeated"] = repeated
    starts = run_starts(export.detectid[rows])
    n_votes = np.diff(starts, append=len(rows))
    n_keep = np.add.reduceat(verdict[rows], starts)
    return Tally(export.detectid[rows[starts]], n_votes, n_keep, answers, meanings, dropped)


def _rows_of_workflow(export: Export, workflow: str | None) -> Array:
    """The rows of the named workflow; by default, of Dark Energy Explorers' own, or else of the only one."""
    wanted = " ".join((workflow or WORKFLOW).lower().split())
    present = [export.workflows[i] for i in np.unique(export.workflow)]
    chosen = [(name, number) for name, number in present if wanted in (name.lower(), number)]
    if not chosen and (workflow is not None or len({name or number for name, number in present} - {""}) > 1):
        names = [f"{name!r} (id {number})" for name, number in sorted(present)]
        raise InputError(f"Name one of the export's workflows with `workflow=`: {first_few(names, 9)}.")
    return np.isin(export.workflow, [export.workflows.index(pair) for pair in chosen or present])


def _verdict_questions(
    cast: Mapping[Ballot, int], task: str | None, keep: Sequence[str], throwback: Sequence[str]
) -> set[Question]:
    """The question that asks for the verdict, in each form that the workflow's versions gave it."""
    asked = {question for ballot in cast for question, _ in ballot}
    if task is not None:
        questions = {question for question in asked if task in question}
        if not questions:
            raise InputError(f"The export has no task {task}. Its tasks are: {_describe(cast, asked)}.")
    else:
        telling = {*keep, *throwback} | ({THROWBACK} if list(keep) == [KEEP] else set())
        questions = {question for ballot in cast for question, answer in ballot if answer in telling}
        if not questions:
            raise InputError(f"Say with `keep=` which answers keep a source: {_describe(cast, asked)}.")
        # One with the same key or wording is another version, unless both were asked at once.
        beside = {q for ballot in cast if any(q in questions for q, _ in ballot) for q, _ in ballot}
        shared = {part for question in questions for part in question if part}
        questions |= {question for question in asked - beside if shared & set(question)}
    if any(len({question for question, _ in ballot} & questions) > 1 for ballot in cast):
        raise InputError(f"Say with `task=` which question gives the verdict: {_describe(cast, questions)}.")
    return questions


def _count_answers(cast: Mapping[Ballot, int], questions: Collection[Question]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for ballot, n in cast.items():
        for question, answer in ballot:
            if question in questions:
                counts[answer] += n
    return dict(counts.most_common())


def _listed(answers: Mapping[str, int]) -> str:
    return first_few([f"{answer[:80]!r} ({n:,})" for answer, n in answers.items()], 12)


def _describe(cast: Mapping[Ballot, int], questions: Collection[Question]) -> str:
    described = [
        f"{question.task} {question.wording[:60]!r} has {_listed(_count_answers(cast, [question]))}"
        for question in sorted(questions)[:9]
    ]
    return "; ".join(described)


def _meanings(answers: Mapping[str, int], keep: Sequence[str], throwback: Sequence[str]) -> dict[str, str]:
    """What each answer means. Where just one does not keep, it is the throwback."""
    is_unanimous = list(answers) == [THROWBACK] and list(keep) == [KEEP]
    for option, named in (("keep", keep), ("throwback", throwback)):
        if (unseen := [answer for answer in named if answer not in answers]) and not is_unanimous:
            raise InputError(
                f"Nobody answered {unseen[0]!r}. Give `{option}=` some of these, exactly: {_listed(answers)}."
            )
    others = {answer: n for answer, n in answers.items() if answer not in keep}
    if not throwback and len(others) > 1:
        raise InputError(
            f"{len(others)} answers do not keep a source: {_listed(others)}. Name those that throw it "
            "back with `throwback=`, and any others that keep it with `keep=`. The rest will be dropped."
        )
    meanings = dict.fromkeys(throwback or others, "throwback") | dict.fromkeys(keep, "keep")
    return {answer: meanings.get(answer, "dropped") for answer in answers}


def _verdict(ballot: Ballot, questions: Collection[Question], meanings: Mapping[str, str]) -> int:
    answers = [answer for question, answer in ballot if question in questions]
    if not answers:
        return _OTHER_QUESTION if ballot else _NO_ANSWER
    return {"keep": _KEPT, "throwback": _THROWN_BACK}.get(meanings.get(answers[-1], ""), _OTHER_ANSWER)


def _first_votes(export: Export, rows: Array) -> Array:
    """Of ``rows``, each volunteer's first on each source, by rising id."""
    rows = rows[np.lexsort((export.volunteer[rows], export.detectid[rows]))]
    return rows[np.r_[True, (np.diff(export.detectid[rows]) != 0) | (np.diff(export.volunteer[rows]) != 0)]]
