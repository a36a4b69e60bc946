"""When two answers are the same, which answers a model gets, and their soft targets."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from ..support.files import read_json

ANNOTATORS = 10
PAPER_MIN_COUNT = 9

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_COUNTING = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_NUMBERS = {word: str(value) for value, word in enumerate(_COUNTING)} | {"none": "0"}
_CONTRACTIONS = read_json(Path(__file__).with_name("contractions.json"))["contractions"]
_MOST_FULL_STOPS = 32  # the official evaluator passes a regex flag as the count


def label_key(answer: str) -> str:
    """Labels are the same if they differ only in letter case and outer spaces."""
    return answer.strip().casefold()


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
    words = (_NUMBERS.get(word, word) for word in normalize_marks(answer).lower().split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in ("a", "an", "the"))


def agreement_score(matches: int, references: int = ANNOTATORS) -> float:
    """Leave each reference out in turn, and average min(1, matches among the rest / 3)."""
    return (matches * min(3, max(matches - 1, 0)) + (references - matches) * min(3, matches)) / (3 * references)


class AnswerList:
    """A model's answers, in the order of its logits."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names: list[str] = []
        self._by_label: dict[str, int] = {}
        self._by_normal_form: dict[str, int] = {}
        for name in names:
            self._append(name)

    def _append(self, name: str) -> None:
        index, normal_form = len(self.names), normalize_answer(name)
        self.names.append(name)
        self._by_label.setdefault(label_key(name), index)
        if name == normal_form or normal_form not in self._by_normal_form:
            self._by_normal_form[normal_form] = index

    def find(self, answer: str, voted: bool) -> int | None:
        """`voted` says that the answer is one of ten, which are compared in their normal form."""
        return self._by_normal_form.get(normalize_answer(answer)) if voted else self._by_label.get(label_key(answer))

    def extend(self, references: Iterable[Sequence[str]], min_count: int = 1) -> None:
        """Add the new answers, commonest first, each in its commonest spelling.

        Above 1, `min_count` counts only the questions where an answer is the consensus, as the paper does.
        """
        spellings: Counter[tuple[str, bool]] = Counter()
        for answers in references:
            voted = len(answers) == ANNOTATORS
            counted = [consensus(answers)] if voted and min_count > 1 else dict.fromkeys(answers)
            spellings.update((answer, voted) for answer in counted)
        counts: Counter[str] = Counter()
        for spelling, count in spellings.items():
            counts[_merged(*spelling)] += count
        for answer, voted in sorted(spellings, key=lambda one: (-counts[_merged(*one)], -spellings[one], one)):
            if counts[_merged(answer, voted)] >= min_count and self.find(answer, voted) is None:
                self._append(answer)

    def targets(self, answers: Sequence[str], shares: bool = False) -> dict[int, float]:
        """Soft targets by index. Ten answers give the VQA score, or with `shares` their share of the votes."""
        voted = len(answers) == ANNOTATORS
        votes: dict[int, int] = {}
        for answer in answers:
            if (index := self.find(answer, voted)) is not None:
                votes[index] = votes.get(index, 0) + 1
        if shares:
            return {index: count / len(answers) for index, count in votes.items()}
        return {index: agreement_score(count) if voted else 1.0 for index, count in votes.items()}


def _merged(answer: str, voted: bool) -> str:
    return normalize_answer(answer) if voted else label_key(answer)


def consensus(answers: Sequence[str]) -> str:
    """The commonest answer, and of equals the first."""
    if 2 * answers.count(answers[0]) >= len(answers):  # as it usually is, which saves counting the rest
        return answers[0]
    return max(dict.fromkeys(answers), key=answers.count)
