"""A grounder's scores for many questions, computed once and cached."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..models.choices import ChoiceMasks
from ..processing.grounder import BATCH_SIZE, Grounder
from ..processing.processor import MCANProcessor
from ..support.runtime import agreed
from .cache import cache_for, digest_of, fill
from .joining import Questions
from .question_states import question_states, state_key
from .store import ArrayStore

Grounded = Callable[[str], np.ndarray]  # from a question's `score_key` to its (1, width) `grounded_feats`


def score_key(picture: str, question: str, choices: Any) -> str:
    return json.dumps([picture, question, choices or None])


def score_keys(questions: Questions) -> Iterator[str]:
    return map(score_key, questions.columns["image_id"], questions.columns["question"], questions.choices)


def grounder_scores(processor: MCANProcessor, questions: Questions) -> Grounded | None:
    if (grounder := processor.grounder) is None:
        return None
    answers = digest_of(json.dumps(processor.answers).encode())
    decoded = f"{grounder.prefixes} prefixes" if grounder.whole_answers else "first tokens"
    store = cache_for(f"{grounder.identity} on answers {answers}, {decoded}", ArrayStore, grounder)
    rows = {key: row for row, key in enumerate(score_keys(questions)) if key not in store}
    needed = questions if grounder.gives_state else questions.select(agreed([*rows.values()]))
    states = question_states(grounder, needed.asked, needed.sources)
    masks = ChoiceMasks(processor.answers)

    def score(pending: list[str]) -> Iterator[np.ndarray]:
        for start in range(0, len(pending), BATCH_SIZE):
            asked = [json.loads(key) for key in pending[start : start + BATCH_SIZE]]
            own = [states[state_key(*one)] for one in asked]
            yield from grounder.score(own, processor.answers, masks([one[2] for one in asked]))[:, None]

    fill(store, sorted(rows, key=len), score, "answers' scores", grounder.device)
    return partial(_with_state, grounder, store, states) if grounder.gives_state else store.__getitem__


def _with_state(grounder: Grounder, scores: ArrayStore, states: ArrayStore, key: str) -> np.ndarray:
    return grounder.with_state(scores[key], [states[state_key(*json.loads(key))]])
