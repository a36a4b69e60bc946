"""How the VQA benchmarks compare and credit answers."""

import re
from functools import lru_cache
from pathlib import Path

from ..support.files import read_json

ANNOTATORS = 10
PAPER_MIN_COUNT = 9

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_COUNTING = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
NUMBERS = {word: str(value) for value, word in enumerate(_COUNTING)} | {"none": "0"}
_CONTRACTIONS = read_json(Path(__file__).with_name("contractions.json"))["contractions"]
_MOST_FULL_STOPS = 32  # the official evaluator passes a regex flag as the count


@lru_cache(maxsize=2**19)
def normalize_marks(answer: str) -> str:
    """The punctuation step of the official VQA evaluator."""
    has_thousands = re.search(r"\d,\d", answer)
    table = {
        ord(m): "" if has_thousands or f"{m} " in answer or f" {m}" in answer else " " for m in _MARKS if m in answer
    }
    return re.sub(r"\.(?!\d)", "", answer.translate(table), count=_MOST_FULL_STOPS)


@lru_cache(maxsize=2**19)
def normalize_answer(answer: str) -> str:
    """The official VQA evaluator's punctuation and word steps. They damage custom labels: B+ and B- become b."""
    words = (NUMBERS.get(word, word) for word in normalize_marks(answer).lower().split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in ("a", "an", "the"))


def agreement_score(matches: int, references: int = ANNOTATORS) -> float:
    """Leave each reference out in turn, and average min(1, matches among the rest / 3)."""
    return (matches * min(3, max(matches - 1, 0)) + (references - matches) * min(3, matches)) / (3 * references)
