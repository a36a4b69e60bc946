"""A pretrained VQA model's score of each answer to many questions, computed once and cached."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from ..models.answers import ChoiceMasks
from ..processing.grounder import Grounder
from ..processing.question_encoder import BATCH_SIZE
from .cache import cache_for, digest_of, fill
from .joining import Questions
from .question_states import question_states, state_key
from .store import ArrayStore


def score_key(picture: str, question: str, offered: Tensor | None = None) -> str:
    """`offered` marks the answers that are the question's choices."""
    indices = None if offered is None or offered.all() else offered.nonzero()[:, 0].tolist()
    return json.dumps([picture, question, indices])


def scores_identity(grounder: Grounder, answers: Sequence[str]) -> str:
    decoded = f"{grounder.prefixes} prefixes" if grounder.whole_answers else "first tokens"
    return f"{grounder.identity} on answers {digest_of(json.dumps(answers).encode())}, {decoded}"


def answer_scores(grounder: Grounder, answers: Sequence[str], questions: Questions) -> ArrayStore:
    """Each question's (1, answers) log-probabilities, by `score_key`."""
    store = cache_for(scores_identity(grounder, answers), ArrayStore, grounder)
    states = question_states(grounder, questions.asked, questions.sources)
    masks = ChoiceMasks(answers)
    asked = {
        score_key(picture, question, masks([choices])[0] if choices else None): (state_key(picture, question), choices)
        for (picture, question), choices in zip(questions.asked, questions.choices, strict=True)
    }

    def score(pending: list[str]) -> Iterator[np.ndarray]:
        for start in range(0, len(pending), BATCH_SIZE):
            keys, choices = zip(*map(asked.__getitem__, pending[start : start + BATCH_SIZE]), strict=True)
            yield from grounder.score([states[key] for key in keys], answers, masks(choices))[:, None]

    fill(store, sorted((key for key in asked if key not in store), key=len), score, "answers' scores", grounder.device)
    return store
