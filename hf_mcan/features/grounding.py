"""A grounder's scores for many questions, computed once and cached."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from ..models.choices import ChoiceMasks
from ..processing.grounder import BATCH_SIZE, Grounder
from ..processing.processor import NEEDS_PICTURES, MCANProcessor
from ..support.errors import InputError
from ..support.runtime import agreed
from .cache import cache_for, digest_of, fill
from .encoding import pixels_of
from .joining import Questions
from .store import ArrayStore

Grounded = Callable[[str], np.ndarray]  # from a question's `score_key` to its (1, width) `grounded_feats`


def score_key(picture: str, question: str, choices: Any) -> str:
    return json.dumps([picture, question, choices or None])


def score_keys(questions: Questions) -> Iterator[str]:
    return map(score_key, questions.columns["image_id"], questions.columns["question"], questions.choices)


def state_key(picture: str, question: str, *_: Any) -> str:
    return f"{picture}\n{question}"


def grounder_scores(processor: MCANProcessor, questions: Questions) -> Grounded | None:
    if (grounder := processor.grounder) is None:
        return None
    answers = digest_of(json.dumps(processor.answers).encode()) + ", first tokens" * (not grounder.whole_answers)
    store = cache_for(f"{grounder.identity} on answers {answers}", ArrayStore)
    rows = {key: row for row, key in enumerate(score_keys(questions)) if key not in store}
    states = question_states(
        grounder, questions if grounder.gives_state else questions.select(agreed([*rows.values()]))
    )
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


def states_identity(grounder: Grounder) -> str:
    return f"question states by {grounder.identity}"


def question_states(grounder: Grounder, questions: Questions) -> ArrayStore:
    """By `state_key`. They are most of the work, and serve any list of answers."""
    store = cache_for(states_identity(grounder), ArrayStore)
    pending: dict[str, list[str]] = {}
    asked = zip(questions.columns["image_id"], questions.columns["question"], strict=True)
    for picture, question in dict.fromkeys(asked):
        if state_key(picture, question) not in store:
            pending.setdefault(picture, []).append(question)
    if pending.keys() - questions.sources.keys():
        raise InputError(NEEDS_PICTURES)

    def encode(keys: list[str]) -> Iterator[np.ndarray]:
        pairs = (key.split("\n", 1) for key in keys)
        pictures = ((picture, [text for _, text in own]) for picture, own in groupby(pairs, lambda pair: pair[0]))
        # One picture's few questions would spend most of their time fetching the weights.
        for count, alike in groupby(pictures, lambda one: len(one[1])):
            while batch := dict(islice(alike, max(1, min(grounder.batch_size, BATCH_SIZE // count)))):
                pixels = [pixels_of(questions.sources[picture], grounder) for picture in batch]
                yield from grounder.encode_questions(pixels, [text for own in batch.values() for text in own])

    by_length = sorted(pending.items(), key=lambda one: (len(one[1]), max(map(len, one[1]))))
    keys = (state_key(picture, text) for picture, own in by_length for text in own)
    fill(store, keys, encode, "questions", grounder.device)
    return store
