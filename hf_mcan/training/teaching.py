"""Training on a teacher's answers beside people's."""

import numpy as np

from ..features.joining import Questions
from ..questions.answer_list import is_open_ended
from ..saving.history import public_names
from ..support.runtime import logger

MOST_REPEATS = 20
ENOUGH_ALONE = 100  # people's open answers, from which a grounder's own rows were measured to do harm


def without_overruled(questions: Questions) -> Questions:
    """Leave out a teacher's answer to a question that a person has answered."""
    if not (is_taught := questions.is_taught).any():
        return questions
    kept = ~(is_taught & np.isin(questions.text_hashes, questions.text_hashes[~is_taught]))
    logger.info(f"{(is_taught & kept).sum():,} answers are model-labelled, and {(~is_taught).sum():,} are people's.")
    return questions.select(kept.nonzero()[0].tolist())


def warn_if_taught_by(grounder: str, questions: Questions) -> None:
    """The model has its grounder's knowledge already, so those rows only hold it to the grounder's habits."""
    if not (own := list(questions.teachers).count(name := public_names(grounder)[0])):
        return
    people = questions.select((~questions.is_taught).nonzero()[0].tolist())
    if len(people) >= ENOUGH_ALONE and is_open_ended(people.columns["answer"], people.choices):
        logger.warning(
            f"{own:,} answers come from {name}, which is also this model's grounder. "
            f"It is likely to do better on the {len(people):,} that people gave, without them."
        )


def with_people_repeated(questions: Questions) -> Questions:
    """So that they weigh about as much as the teacher's rows."""
    people = (~questions.is_taught).nonzero()[0].tolist()
    repeats = min(len(questions) // len(people) - 2, MOST_REPEATS) if people else 0
    return questions.select([*range(len(questions)), *people * repeats]) if repeats > 0 else questions
