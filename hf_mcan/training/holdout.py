"""Which questions train a model and which are held out to score it."""

import random
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..evaluation.calibration import MIN_QUESTIONS
from ..evaluation.summary import judged_rows
from ..features.joining import Fold, Questions
from ..questions.teacher_labels import SAMPLE
from ..support.errors import InputError
from ..support.runtime import logger

MOST_HELD_OUT = 5000
SHARE_OF_FEW = 1 / 3  # of people's answers among a teacher's many, where each fit is long

MOST_REPEATS = 20


def hold_out(questions: Questions, share: float, group_by: str | None = None, most_folds: int = 1) -> list[Fold]:
    """Folds that each hold out another part, until enough is held out to judge by. They ignore the run's seed.

    Beside a teacher's rows, only people's count, and those that `review` drew at random are preferred.
    """
    if group_by is not None and None in questions.columns.get("group", [None]):
        raise InputError(f"--group-by needs a column {group_by!r} with a value in every row.")
    groups = questions.groups()
    judged = judged_rows(questions)
    sizes = Counter(groups[row] for row in judged)
    if share and 2 * len(judged) < len(questions):
        share = max(share, SHARE_OF_FEW)
    parts = _parts(sizes, min(share * len(judged), MOST_HELD_OUT))
    marks = questions.columns.get("review")
    sample = {groups[row] for row in judged if marks and marks[row] == SAMPLE}
    if share and sample and sample != set(groups):
        parts = iter([sample])
    folds: list[Fold] = []
    scored = 0
    for held in parts:
        training, held_out = (
            [row for row, group in enumerate(groups) if (group in held) == side] for side in (False, True)
        )
        folds.append(Fold(questions.select(training), questions.select(held_out)))
        scored = scored + sum(sizes[group] for group in held)
        if scored >= MIN_QUESTIONS or len(folds) == most_folds:
            break
    return folds or [Fold(questions, None)]


def _parts(sizes: Counter[int], wanted: float) -> Iterator[set[int]]:
    """Sets of groups with about `wanted` questions. A group that is most of the data is in none."""
    order = list(sizes)
    total = sizes.total()
    random.Random(0).shuffle(order)
    held: set[int] = set()
    size = 0
    for group in order if wanted > 0 else []:
        if 2 * sizes[group] <= total:
            held.add(group)
            size += sizes[group]
            if size >= wanted or len(held) == len(order) - 1:
                yield held
                held = set()
                size = 0
    if held:
        yield held


def without_overruled(questions: Questions) -> Questions:
    """Leave out a teacher's answer to a question that a person has answered."""
    is_taught = questions.is_taught
    if not is_taught.any():
        return questions
    kept = ~(is_taught & np.isin(questions.text_hashes, questions.text_hashes[~is_taught]))
    logger.info(f"{(is_taught & kept).sum():,} answers are model-labelled, and {(~is_taught).sum():,} are people's.")
    return questions.select(kept.nonzero()[0].tolist())


def people_alone(questions: Questions) -> Questions:
    return questions.select((~questions.is_taught).nonzero()[0].tolist())


def with_people_repeated(questions: Questions) -> Questions:
    """So that they weigh about as much as the teacher's rows."""
    people = (~questions.is_taught).nonzero()[0].tolist()
    repeats = min(len(questions) // len(people) - 2, MOST_REPEATS) if people else 0
    return questions.select([*range(len(questions)), *people * repeats]) if repeats > 0 else questions
