"""Makes the best answer's score say how often it is right, and measures how well it does."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.layers import bent

MIN_QUESTIONS, MAX_QUESTIONS = 200, 5000
BINS = 10
# A search over a bounded grid cannot diverge, as an optimiser does when every answer is right.
SCALES, SHIFTS, KNEES = np.geomspace(1 / 8, 8, 49).tolist(), torch.linspace(-4, 4, 33), np.linspace(0, 3, 13).tolist()
KNEE_COST = 1  # the log-likelihood that one more parameter must gain (Akaike)


@torch.no_grad()
def fit_calibration(logits: Tensor, correct: Tensor, sigmoid: bool) -> tuple[float, float, float | None]:
    """The scale, shift and knee of the logits that best predict `correct`. None of them changes any answer."""
    best = logits.amax(1)

    def with_best_shift(scale: float, knee: float | None) -> tuple[float, tuple[float, float, float | None]]:
        shifts = SHIFTS if sigmoid else torch.zeros(1)  # a softmax ignores a shift
        top = best * scale + shifts[:, None]  # (shifts, questions)
        scores = bent(top, knee).sigmoid() if sigmoid else (top - (logits * scale).logsumexp(1)).exp()
        losses = F.binary_cross_entropy(scores.clamp(1e-4, 1 - 1e-4), correct.expand_as(scores), reduction="none")
        loss, row = losses.sum(1).min(0)
        return loss.item() + KNEE_COST * (knee is not None), (scale, shifts[row].item(), knee)

    knees = [None, *KNEES] if sigmoid else [None]
    tried = (with_best_shift(scale, knee) for knee in knees for scale in SCALES)
    return min(tried, key=lambda one: one[0])[1]


def calibration_bins(confidence: np.ndarray, scores: np.ndarray) -> list[dict[str, Any]]:
    """For ten equal ranges of confidence: the questions in it, and their mean confidence and accuracy in percent."""
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return [
        {
            "questions": int((inside := bins == index).sum()),
            "confidence": round(100 * float(confidence[inside].mean()), 2),
            "accuracy": round(100 * float(scores[inside].mean()), 2),
        }
        for index in np.unique(bins)
    ]


def calibration_error(bins: list[dict[str, Any]]) -> float:
    """The expected gap between confidence and accuracy, in points."""
    gaps = [abs(one["confidence"] - one["accuracy"]) for one in bins]
    return round(float(np.average(gaps, weights=[one["questions"] for one in bins])), 2)


def threshold_texts(rows: list[dict[str, float]]) -> list[str]:
    """With as many digits as tell them apart, and rounded down, so that each still lets its own questions through."""
    for digits in range(3, 12):
        texts = [f"{math.floor(row['threshold'] * 10**digits) / 10**digits:.{digits}f}" for row in rows]
        if len(set(texts)) == len(rows):
            break
    return texts
