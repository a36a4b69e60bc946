"""Which answers a model gets, and their soft targets."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

from ..models.labels import label_key
from .references import References, Votes

OPEN_ENDED = 0.15


def is_open_ended(answers: Sequence[str], choices: Sequence[Any]) -> bool:
    """Whether many new questions will have an answer that these do not, by Good and Turing's estimate."""
    counts = Counter(label_key(answer) for answer, own in zip(answers, choices, strict=True) if not own)
    return sum(count == 1 for count in counts.values()) > OPEN_ENDED * (len(answers) + 1)


class AnswerList:
    """A model's answers, in the order of its logits."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names: list[str] = []
        self._indices: dict[Any, dict[str, int]] = {References.key: {}, Votes.key: {}}
        for name in names:
            self._append(name)

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(config.id2label[index] for index in range(config.num_labels))

    def _append(self, name: str) -> None:
        index, normal_form = len(self.names), Votes.key(name)
        self.names.append(name)
        self._indices[References.key].setdefault(References.key(name), index)
        if name == normal_form or normal_form not in self._indices[Votes.key]:
            self._indices[Votes.key][normal_form] = index

    def extend(self, questions: Iterable[References], min_count: int = 1) -> None:
        """Add the new answers, commonest first, each in its commonest spelling.

        Above 1, `min_count` counts votes only where they are the consensus, as the paper does.
        """
        spellings: Counter[tuple[str, Any]] = Counter()
        for references in questions:
            counted = [references.consensus()] if min_count > 1 and isinstance(references, Votes) else references
            spellings.update((answer, references.key) for answer in dict.fromkeys(counted))
        counts: Counter[str] = Counter()
        for (answer, key), count in spellings.items():
            counts[key(answer)] += count
        for answer, key in sorted(spellings, key=lambda one: (-counts[one[1](one[0])], -spellings[one], one[0])):
            if counts[key(answer)] >= min_count and key(answer) not in self._indices[key]:
                self._append(answer)

    def targets(self, answers: Sequence[str], shares: bool = False) -> dict[int, float]:
        """By index, what each known answer earns, or with `shares` its share of the references' weight."""
        references = References.of(answers)
        indices, weights = self._indices[references.key], references.weights()
        totals: dict[int, float] = {}
        for answer, weight in zip(references, weights, strict=True):
            if (index := indices.get(references.key(answer))) is not None:
                totals[index] = totals.get(index, 0) + weight
        if shares:
            return {index: total / (sum(weights) or 1) for index, total in totals.items()}
        return {index: references.credit(total) for index, total in totals.items()}
