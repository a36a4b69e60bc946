"""What every teacher is."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image

KEPT_ANSWERS = 3

Answers = dict[str, float | None]  # the best first, each with its score if there is one; empty if there is no answer


class Asked(NamedTuple):
    question: str
    choices: tuple[str, ...] | None


class Teacher:
    at_once = 1  # pictures

    def answer(self, picture: Image.Image, asked: Sequence[Asked]) -> Iterable[Answers]:
        """All of one picture's questions."""
        raise NotImplementedError


def best_of(scores: dict[str, float]) -> Answers:
    return {answer: round(scores[answer], 4) for answer in sorted(scores, key=lambda one: -scores[one])[:KEPT_ANSWERS]}


def chat_prompt(asked: Asked) -> str:
    how = f"exactly one of: {'; '.join(asked.choices)}" if asked.choices else "a single word or a short phrase"
    return f"{asked.question}\nAnswer with {how}."


def as_label(reply: str) -> str:
    """A chat model's "Red." is "red", and its "MRI" stays."""
    text = reply.strip().partition("\n")[0].strip(' *"').removesuffix(".")
    return text.lower() if text == text.capitalize() and text[1:2].islower() else text
