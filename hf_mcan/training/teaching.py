"""The labels and the loss of a model that learns a teacher's scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..answering.collator import Example
from ..features.answer_scores import score_key
from ..features.store import ArrayStore
from ..models.answer_head import VQAForAnswering
from ..models.answers import AnswerRows, label_key

IMPOSSIBLE = -1e4  # a log-probability


def scores_of(scores: ArrayStore, example: Example) -> np.ndarray:
    """(answers,)."""
    return scores[score_key(example["image_id"], example["question"])][0]


@dataclass
class Teaching:
    """
    Args:
        targets: The teacher's log-probabilities of the answers: the model's, and then the `unlisted` ones.
        places: The index among those of each answer's key. An example that has an answer is taught that one.
    """

    targets: ArrayStore
    places: Mapping[str, int]
    unlisted: AnswerRows
    temperatures: Sequence[float]

    @cached_property
    def width(self) -> int:
        return max(self.places.values()) + 1

    def labelled(self, collate: Callable, examples: Sequence[Example]) -> dict[str, Tensor]:
        labels = np.full((len(examples), self.width), IMPOSSIBLE, np.float16)
        for row, one in zip(labels, examples, strict=True):
            if one["answers"]:
                row[self.places[label_key(one["answers"][0])]] = 0
            else:
                row[:] = scores_of(self.targets, one)
        return collate(examples) | {"labels": torch.from_numpy(labels)}

    def loss(self, model: VQAForAnswering, inputs: dict[str, Tensor]) -> Tensor:
        teacher = inputs["labels"].float()
        logits = model(**inputs | {"labels": None}, extra_answers=self.unlisted).logits.float()
        losses = [F.cross_entropy(logits / one, (teacher / one).softmax(1)) for one in self.temperatures]
        return torch.stack(losses).sum()
