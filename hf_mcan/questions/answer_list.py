"""Which answers a model gets, and their soft targets."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..models.configuration_vqa import VQAConfig
from .references import References, Votes


def common_answers() -> list[str]:
    """The answers that occur over eight times in VQA v2 (Goyal et al., CVPR 2017; CC BY 4.0)."""
    return Path(__file__).with_name("vqa-v2-answers.txt").read_text(encoding="utf-8").splitlines()


class AnswerList:
    """A model's answers, in the order of its logits."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names: list[str] = []
        self._indices: dict[object, dict[str, int]] = {References.key: {}, Votes.key: {}}
        for name in names:
            self._append(name)

    @classmethod
    def of(cls, config: VQAConfig) -> Self:
        return cls(config.answers)

    def _append(self, name: str) -> None:
        index = len(self.names)
        normal_form = Votes.key(name)
        self.names.append(name)
        self._indices[References.key].setdefault(References.key(name), index)
        if name == normal_form or normal_form not in self._indices[Votes.key]:
            self._indices[Votes.key][normal_form] = index

    def extend(self, questions: Iterable[References], min_count: int = 1, most: float = math.inf) -> None:
        """Add up to `most` new answers, commonest first, each in its commonest spelling.

        Above 1, `min_count` counts votes only where they are the consensus, as the paper does.
        """
        spellings: Counter[tuple[str, Any]] = Counter()
        for references in questions:
            counted = [references.consensus()] if min_count > 1 and isinstance(references, Votes) else references
            spellings.update((answer, references.key) for answer in dict.fromkeys(counted))
        counts: Counter[str] = Counter()
        for (answer, key), count in spellings.items():
            counts[key(answer)] += count
        most += len(self.names)
        for answer, key in sorted(spellings, key=lambda one: (-counts[one[1](one[0])], -spellings[one], one[0])):
            if counts[key(answer)] >= min_count and key(answer) not in self._indices[key] and len(self.names) < most:
                self._append(answer)

    def targets(self, answers: Sequence[str], shares: bool = False) -> dict[int, float]:
        """By index, what each known answer earns, or with `shares` its share of the references' weight."""
        references = References.of(answers)
        indices = self._indices[references.key]
        weights = references.weights()
        totals: dict[int, float] = {}
        for answer, weight in zip(references, weights, strict=True):
            index = indices.get(references.key(answer))
            if index is not None:
                totals[index] = totals.get(index, 0) + weight
        if shares:
            return {index: total / (sum(weights) or 1) for index, total in totals.items()}
        return {index: references.credit(total) for index, total in totals.items()}

    def dense_targets(self, questions: Sequence[Sequence[str]], shares: bool = False) -> np.ndarray:
        """(questions, answers)."""
        table = np.zeros((len(questions), len(self.names)), np.float32)
        for row, answers in zip(table, questions, strict=True):
            for index, target in self.targets(answers, shares).items():
                row[index] = target
        return table

    def counts(self, questions: Iterable[References]) -> list[float]:
        """How many of the questions have each answer. One with several shares itself among them."""
        counts = [0.0] * len(self.names)
        for references in questions:
            for index, share in self.targets(references, shares=True).items():
                counts[index] += share
        return counts
