"""Splits off questions to score on, by image or by group, so that nothing of theirs is trained on."""

import random
from collections import Counter

from ..features.joining import Questions
from ..support.errors import InputError

MOST_HELD_OUT = 5000


def hold_out(questions: Questions, share: float, group_by: str | None) -> tuple[Questions, Questions | None]:
    """The part to train on, and the part held out. The split does not depend on the run's seed."""
    groups = questions.columns["image_id"] if group_by is None else _groups(questions, group_by)
    sizes = Counter(groups)
    order = list(sizes)
    random.Random(0).shuffle(order)
    wanted = min(share * len(questions), MOST_HELD_OUT)
    held: set[str] = set()
    for group in order:
        if wanted <= 0:
            break
        if 2 * sizes[group] <= len(questions) and len(held) < len(order) - 1:
            held.add(group)
            wanted -= sizes[group]
    if not held:
        return questions, None
    training, held_out = (
        [row for row, group in enumerate(groups) if (group in held) == side] for side in (False, True)
    )
    return questions.select(training), questions.select(held_out)


def _groups(questions: Questions, column: str) -> list[str]:
    groups = questions.columns.get("group", [None])
    if None in groups:
        raise InputError(f"--group-by needs a column {column!r} with a value in every row.")
    return [group.casefold() for group in groups]
