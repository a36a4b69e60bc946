"""Training on a teacher's answers beside people's."""

import numpy as np

from ..features.joining import Questions
from ..support.runtime import logger

MOST_REPEATS = 20


def without_overruled(questions: Questions) -> Questions:
    """Leave out a teacher's answer to a question that a person has answered."""
    if not (is_taught := questions.is_taught).any():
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
