"""What a model takes from its processor's question encoder, for many questions, through the cache."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..models.choices import ChoiceMasks
from ..processing.grounder import Grounder
from ..processing.processor import MCANProcessor
from ..processing.question_encoder import BATCH_SIZE, padded_states
from .cache import cache_for, digest_of, fill
from .joining import Questions
from .question_states import question_states, state_key
from .store import ArrayStore

Examples = Sequence[Mapping[str, Any]]


class QuestionInputs(Protocol):
    def __call__(self, examples: Examples, words: int) -> dict[str, np.ndarray]:
        """Inputs of `forward`, for a batch that is padded to so many words."""


def question_inputs(processor: MCANProcessor, *parts: Questions) -> QuestionInputs | None:
    """For the questions of all the parts. Whatever the cache lacks is computed now."""
    if (reader := processor.question_encoder) is None:
        return None
    # Each of these opens the same store, and so the last sees what the others added.
    states = [question_states(reader, part.asked, part.sources) for part in parts][-1]
    if not isinstance(reader, Grounder):
        return CachedStates(states)
    return CachedScores(reader, [answer_scores(reader, processor.answers, part) for part in parts][-1], states)


@dataclass
class CachedStates:
    states: ArrayStore

    def __call__(self, examples: Examples, words: int) -> dict[str, np.ndarray]:
        states = [self.states[state_key(one["image_id"], one["question"])] for one in examples]
        return {"text_feats": padded_states(states, words)}


@dataclass
class CachedScores:
    """For a stored ensemble."""

    grounder: Grounder
    scores: ArrayStore
    states: ArrayStore

    def __call__(self, examples: Examples, words: int) -> dict[str, np.ndarray]:
        states = [self.states[state_key(one["image_id"], one["question"])] for one in examples]
        return {"grounded_feats": self.grounder.with_state(scores_of(self.scores, examples), states)}


def score_key(picture: str, question: str, choices: Sequence[str] | None) -> str:
    return json.dumps([picture, question, choices or None])


def scores_of(scores: ArrayStore, examples: Examples) -> np.ndarray:
    """(examples, answers)."""
    return np.concatenate([scores[score_key(one["image_id"], one["question"], one.get("choices"))] for one in examples])


def answer_scores(grounder: Grounder, answers: Sequence[str], questions: Questions) -> ArrayStore:
    """Each question's (1, answers) log-probabilities, by `score_key`."""
    decoded = f"{grounder.prefixes} prefixes" if grounder.whole_answers else "first tokens"
    identity = f"{grounder.identity} on answers {digest_of(json.dumps(answers).encode())}, {decoded}"
    store = cache_for(identity, ArrayStore, grounder)
    states = question_states(grounder, questions.asked, questions.sources)
    masks = ChoiceMasks(answers)

    def score(pending: list[str]) -> Iterator[np.ndarray]:
        for start in range(0, len(pending), BATCH_SIZE):
            asked = [json.loads(key) for key in pending[start : start + BATCH_SIZE]]
            own = [states[state_key(picture, question)] for picture, question, _ in asked]
            yield from grounder.score(own, answers, masks([choices for *_, choices in asked]))[:, None]

    keys = map(score_key, questions.columns["image_id"], questions.columns["question"], questions.choices)
    pending = sorted(dict.fromkeys(key for key in keys if key not in store), key=len)
    fill(store, pending, score, "answers' scores", grounder.device)
    return store
