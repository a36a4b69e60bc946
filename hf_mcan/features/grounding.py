"""A grounder's scores for many questions, computed once and cached."""

import json
from collections.abc import Iterator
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


def score_key(picture: str, question: str, choices: Any) -> str:
    return json.dumps([picture, question, choices or None])


def score_keys(questions: Questions) -> Iterator[str]:
    return map(score_key, questions.columns["image_id"], questions.columns["question"], questions.choices)


def grounder_scores(processor: MCANProcessor, questions: Questions) -> ArrayStore | None:
    """The (1, answers) log-probabilities of each question, under its `score_key`. None without a grounder."""
    if (grounder := processor.grounder) is None:
        return None
    answers = digest_of(json.dumps(processor.answers).encode()) + ", first tokens" * (not grounder.whole_answers)
    store = cache_for(f"{grounder.identity} on answers {answers}", ArrayStore)
    rows = {key: row for row, key in enumerate(score_keys(questions)) if key not in store}
    states = _question_states(grounder, questions.select(agreed(list(rows.values()))))
    masks = ChoiceMasks(processor.answers)

    def score(pending: list[str]) -> Iterator[np.ndarray]:
        for start in range(0, len(pending), BATCH_SIZE):
            asked = [json.loads(key) for key in pending[start : start + BATCH_SIZE]]
            own = [states[f"{picture}\n{question}"] for picture, question, _ in asked]
            yield from grounder.score(own, processor.answers, masks([one[2] for one in asked]))[:, None]

    fill(store, sorted(rows, key=len), score, "answers' scores", grounder.device)
    return store


def _question_states(grounder: Grounder, questions: Questions) -> ArrayStore:
    """They are most of the work, and serve any list of answers."""
    store = cache_for(f"question states by {grounder.identity}", ArrayStore)
    pending: dict[str, list[str]] = {}
    for picture, question in dict.fromkeys(
        zip(questions.columns["image_id"], questions.columns["question"], strict=True)
    ):
        if f"{picture}\n{question}" not in store:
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
    fill(
        store,
        (f"{picture}\n{text}" for picture, own in by_length for text in own),
        encode,
        "questions",
        grounder.device,
    )
    return store
