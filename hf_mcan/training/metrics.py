"""`compute_metrics` for a user's own `Trainer`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..answering.collator import VQACollator
from ..evaluation.summary import percent
from ..features.joining import Questions
from ..questions.answers import ANNOTATORS, agreement_score
from ..questions.references import Votes
from ..support.errors import InputError


class Accuracy:
    """Takes logits or the best answers' indices, whole or a batch at a time, as `Trainer`'s options give them."""

    def __init__(self, collator: VQACollator, asked: Sequence[Questions]) -> None:
        self.collator = collator
        self.asked = asked
        self.earned: list[float] = []

    def __call__(self, prediction: Any, compute_result: bool = True) -> dict[str, float]:
        predictions, labels = prediction.predictions, prediction.label_ids
        if not isinstance(labels, list):
            predictions, labels = [predictions], [labels]
        for batch in zip(predictions, labels, strict=True):
            self.earned += self._earned(*map(_as_array, batch))
        if not compute_result:
            return {}
        earned, self.earned = self.earned, []
        return {"accuracy": percent(earned)}

    def _earned(self, predictions: np.ndarray, labels: np.ndarray) -> list[float]:
        earned = labels[np.arange(len(labels)), _best_answers(predictions, labels)]
        if not self.collator.vote_shares:
            return earned.tolist()
        if isinstance(self.asked[-1].columns["answers"][0], Votes):
            return [agreement_score(round(ANNOTATORS * share)) for share in earned]
        return (earned / labels.max(1).clip(min=1e-9)).tolist()


def _as_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).cpu().numpy()


def _best_answers(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if predictions.dtype.kind in "iu" and predictions.size == len(labels):
        return predictions.reshape(-1)
    if predictions.shape == labels.shape and predictions.dtype.kind == "f":
        return predictions.argmax(1)
    raise InputError(
        "`preprocess_logits_for_metrics` must give a score for every answer, or the index of each question's best "
        f"answer. It gave {predictions.dtype} of shape {predictions.shape}."
    )
