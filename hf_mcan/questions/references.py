"""A question's right answers. Their kind is decided here, once, and says how they are compared, taught and scored."""

from collections.abc import Iterable, Sequence
from typing import Self

from ..models.answers import label_key
from .answers import ANNOTATORS, agreement_score, normalize_answer


class References(tuple[str, ...]):
    """One answer, or several that are each fully right."""

    __slots__ = ()
    key = staticmethod(label_key)  # answers with one key are the same

    @staticmethod
    def of(answers: Sequence[str], scores: Sequence[float] | None = None) -> "References":
        if isinstance(answers, References):
            return answers
        if scores:
            return Scored(answers, scores)
        return Votes(answers) if len(answers) == ANNOTATORS else References(answers)

    def weights(self) -> Sequence[float]:
        return [1] * len(self)

    def credit(self, weight: float) -> float:
        """What an answer earns, from the total weight of the references that it matches."""
        return min(float(weight), 1.0)

    def consensus(self) -> str:
        """The commonest answer, and of equals the first."""
        if 2 * self.count(self[0]) >= len(self):  # as it usually is, which saves counting the rest
            return self[0]
        return max(dict.fromkeys(self), key=self.count)


class Votes(References):
    """Ten annotators' answers, as in the VQA benchmarks."""

    __slots__ = ()
    key = staticmethod(normalize_answer)

    def credit(self, weight: float) -> float:
        return agreement_score(int(weight))


class Scored(References):
    """Answers that each come with what they earn."""

    scores: Sequence[float]

    def __new__(cls, answers: Iterable[str], scores: Sequence[float] = ()) -> Self:
        self = super().__new__(cls, answers)
        self.scores = tuple(scores)
        return self

    def weights(self) -> Sequence[float]:
        return self.scores

    def consensus(self) -> str:
        return self[self.scores.index(max(self.scores))]


def have_one_answer(questions: Sequence[References]) -> bool:
    """Whether the answers exclude each other, as all but a stray few do outside the benchmarks with ten votes."""
    return sum(sum(one.weights()) > 1.01 for one in questions) <= 0.05 * len(questions)
