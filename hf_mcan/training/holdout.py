"""Splits off questions to score on, by image or by group, so that nothing of theirs is trained on."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..evaluation.calibration import MIN_QUESTIONS
from ..features.joining import Questions
from ..support.errors import InputError

MOST_HELD_OUT = 5000


class Fold(NamedTuple):
    training: Questions
    validation: Questions | None


def hold_out(questions: Questions, share: float, group_by: str | None, most_folds: int = 1) -> list[Fold]:
    """Folds that each hold out another part, until enough is held out to judge by. They ignore the run's seed."""
    groups = questions.columns["image_id"] if group_by is None else _groups(questions, group_by)
    folds: list[Fold] = []
    scored = 0
    for held in _parts(Counter(groups), min(share * len(questions), MOST_HELD_OUT)):
        training, held_out = (
            [row for row, group in enumerate(groups) if (group in held) == side] for side in (False, True)
        )
        folds.append(Fold(questions.select(training), questions.select(held_out)))
        if (scored := scored + len(held_out)) >= MIN_QUESTIONS or len(folds) == most_folds:
            break
    return folds or [Fold(questions, None)]


def _parts(sizes: Counter[str], wanted: float) -> Iterator[set[str]]:
    """Sets of groups with about `wanted` questions. A group that is most of the data is in none."""
    order, total = list(sizes), sizes.total()
    random.Random(0).shuffle(order)
    held: set[str] = set()
    size = 0
    for group in order if wanted > 0 else []:
        if 2 * sizes[group] <= total:
            held.add(group)
            size += sizes[group]
            if size >= wanted or len(held) == len(order) - 1:
                yield held
                held, size = set(), 0
    if held:
        yield held


def _groups(questions: Questions, column: str) -> list[str]:
    groups = questions.columns.get("group", [None])
    if None in groups:
        raise InputError(f"--group-by needs a column {column!r} with a value in every row.")
    return [group.casefold() for group in groups]
