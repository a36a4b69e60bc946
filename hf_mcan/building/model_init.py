"""Makes a fresh model for each fit of a run, and readies it for training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

from ..answering.predictor import Predictor
from ..features.joining import Fold, Questions
from ..models.answer_head import VQAForAnswering
from ..planning.settings import ModelSettings
from ..processing.processor import MCANProcessor
from ..questions.answer_list import AnswerList
from ..questions.references import References

SAMPLED_QUESTIONS = 2000
MOST_ANSWERS = 10_000
SHARES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)  # of the tuned weights

Weights = dict[str, Tensor]


class Fit(NamedTuple):
    """A trained model, and the weights that it started from. A model from random weights has none to blend with."""

    predictor: Predictor
    start: Weights | None

    @property
    def shares(self) -> Sequence[float]:
        return SHARES if self.start else SHARES[-1:]


def trainable_weights(model: VQAForAnswering) -> Weights:
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


@dataclass
class ModelInit:
    """A run fits several times, so `create` makes a fresh model for the questions to train on."""

    create: Callable[[Questions], VQAForAnswering]
    processor: MCANProcessor
    known_answers: int = 0  # so many are those of the model that is started from
    text_states: Mapping | None = None

    def start(self, fold: Fold, seed: int, device: torch.device) -> Predictor:
        """An untrained model. An answer that only the held-out questions gave must not help to score them."""
        transformers.set_seed(seed)
        model = self.create(fold.training).to(device)
        counts = AnswerList.of(model.config).counts(fold.training.columns["answers"]) if fold.validation else []
        barred = [index for index, count in enumerate(counts) if not count and index >= self.known_answers]
        return Predictor(model, self.processor, self.text_states, barred * (len(barred) < len(counts)))

    def ready_to_train(self, predictor: Predictor) -> Fit:
        return Fit(predictor, trainable_weights(predictor.model) if self.known_answers else None)


def add_answers_of(answers: AnswerList, questions: Questions, settings: ModelSettings) -> None:
    answers.extend(questions.columns["answers"], settings.min_answer_count or 1, MOST_ANSWERS)
    answers.extend(map(References, filter(None, questions.columns.get("choices", []))))
