"""When a model gives no answer: its input is unfamiliar, or its score is under a threshold."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, Self, TypedDict

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .layers import ModelInputError

INPUTS = ("picture", "question")  # the columns of `unfamiliarity`
OTHER_QUESTIONS = "others"  # the key of the threshold that questions without their own share
CONFIDENCE = 90  # percent, with which a promised precision holds
LOW_SCORE = "low score"
NO_PROMISE = "no promise for this question"


class Answer(TypedDict):
    score: float
    answer: str
    unfamiliar: NotRequired[str]


class Answers(list[Answer]):
    """A question's answers, best first. If there are none, `withheld` says why."""

    def __init__(self, answers: Iterable[Answer] = (), withheld: str | None = None) -> None:
        super().__init__(answers)
        self.withheld = withheld


class Ranked(NamedTuple):
    answer: str
    score: float  # a question's choices share 1
    confidence: float  # the score against every answer that the model knows, which is low if no choice fits
    unfamiliar: str | None = None  # "picture" or "question"

    def as_dict(self) -> Answer:
        answer: Answer = {"score": self.score, "answer": self.answer}
        if self.unfamiliar:
            answer["unfamiliar"] = self.unfamiliar
        return answer


class Ellipsoids(nn.Module):
    """Where the training data's vectors lie, with one ellipsoid for each time that the model was trained.

    A vector is centred and divided by `radii`. Its parts along `axes`, where the data vary most, then count for less.
    """

    centres: Tensor
    radii: Tensor
    axes: Tensor

    def __init__(self, count: int, rank: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(count, width))
        self.register_buffer("radii", torch.ones(count, width))
        self.register_buffer("axes", torch.zeros(count, rank, width))

    def forward(self, vectors: Tensor) -> Tensor:
        """(batch,): the Mahalanobis distance to the nearest ellipsoid, which is 1 on its surface."""
        offsets = (vectors[:, None] - self.centres.float()) / self.radii.float()  # (batch, count, width)
        along_axes = (offsets[:, :, None] * self.axes.float()).sum(3)  # (batch, count, rank)
        squares = offsets.square().sum(2) - along_axes.square().sum(2)
        return (squares.amin(1).clamp(min=0) / offsets.shape[2]).sqrt()


class Familiarity(nn.Module):
    def __init__(self, pictures: Ellipsoids, questions: Ellipsoids) -> None:
        super().__init__()
        self.pictures = pictures
        self.questions = questions

    @property
    def shapes(self) -> list[list[int]]:
        return [list(self.pictures.axes.shape), list(self.questions.axes.shape)]

    def forward(self, mean_region: Tensor, mean_word: Tensor) -> Tensor:
        """(batch, 2): above 1 where the picture, or the question, is unlike the training data."""
        return torch.stack([self.pictures(mean_region), self.questions(mean_word)], 1)


def unfamiliar_inputs(unfamiliarity: Tensor) -> list[str | None]:
    """The picture comes first, since a question encoder that reads a strange picture gives strange states too."""
    rows = (zip(INPUTS, row, strict=True) for row in unfamiliarity.tolist())
    return [next((name for name, distance in row if not distance <= 1), None) for row in rows]


def question_key(question: str) -> str:
    """What a question's own threshold is saved under, so that a model quotes no question."""
    text = " ".join(question.casefold().split()).rstrip("?. ")
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


@torch.no_grad()
def weights_checksum(model: nn.Module) -> float:
    return sum(float(weight.float().abs().sum()) for weight in model.parameters())


def promise_of(model: PreTrainedModel) -> dict | None:
    """The config's `promise`, unless the weights have changed since it was made."""
    promise = model.config.promise
    is_current = promise and math.isclose(promise["weights"], weights_checksum(model), rel_tol=1e-6)
    return promise if is_current else None


def promised_row(promise: Mapping | None, precision: float) -> dict:
    """The promise's row for the least precision that is at least this one."""
    if not 1 < precision < 100:
        raise ModelInputError(f"A precision is a percentage between 1 and 100, such as 95, and not {precision}.")
    if promise is None:
        raise ModelInputError(
            "This model promises no precision, because its present weights were not scored on people's answers about "
            "new pictures. Fine-tune it with `hf-mcan train`, and give such answers as --eval if it holds none out."
        )
    rows = [row for row in promise["rows"] if row["precision"] >= precision]
    if not rows:
        raise ModelInputError(f"The highest precision that can be promised is {promise['rows'][-1]['precision']}%.")
    return rows[0]


def shortfall(row: Mapping, held_out: int) -> str | None:
    """Why a row of a promise has no threshold at all, if it has none."""
    if any(threshold is not None for threshold in row["thresholds"].values()):
        return None
    verdict = f"The model's {held_out:,} held-out questions do not support a precision of {row['precision']}%."
    if row["more_labels"] is None:
        return f"{verdict} Even its surest answers are wrong too often. Train it on more labels, or ask for less."
    return f"{verdict} It needs about {row['more_labels']:,} more labelled questions to score on, as `train --eval`."


@dataclass(frozen=True)
class Thresholds:
    """The least score at which an answer is given.

    Args:
        least: For every question. With None, and no promise, every answer is given.
        promised: By `question_key`. None stands for a question that is never answered.
    """

    least: float | None = None
    promised: Mapping[str, float | None] | None = None

    @classmethod
    def of(cls, model: PreTrainedModel, threshold: float | None = None, precision: float | None = None) -> Self:
        if precision is None:
            return cls(threshold)
        row = promised_row(promise_of(model), precision)
        problem = shortfall(row, model.config.promise["questions"])
        if problem:
            raise ModelInputError(problem)
        return cls(threshold, row["thresholds"])

    @property
    def withholds(self) -> bool:
        return self.least is not None or self.promised is not None

    def apply(self, ranked: Sequence[Ranked], question: str) -> Answers:
        if not self.withholds:
            return Answers(one.as_dict() for one in ranked)
        if ranked[0].unfamiliar:
            return Answers(withheld=f"unfamiliar {ranked[0].unfamiliar}")
        promised = self.promised or {OTHER_QUESTIONS: 0}
        own = promised.get(question_key(question), promised[OTHER_QUESTIONS])
        if own is None:
            return Answers(withheld=NO_PROMISE)
        given = [one.as_dict() for one in ranked if one.confidence >= max(own, self.least or 0)]
        return Answers(given, None if given else LOW_SCORE)
