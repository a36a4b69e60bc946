"""Makes the best answer's score say how often it is right, and measures how well it does."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

MIN_QUESTIONS, MAX_QUESTIONS = 200, 5000
BINS = 10


def fit_calibration(logits: Tensor, correct: Tensor, sigmoid: bool) -> tuple[float, float]:
    """The scale and shift of the logits that best predict `correct`. Neither changes any answer."""
    best = logits.amax(1)

    def loss(scale: float, shift: float) -> float:
        log_score = F.logsigmoid(best * scale + shift) if sigmoid else best * scale - (logits * scale).logsumexp(1)
        return F.binary_cross_entropy(log_score.exp().clamp(1e-4, 1 - 1e-4), correct).item()

    # A search over a bounded grid cannot diverge, as an optimiser does when every answer is right.
    scales = np.geomspace(1 / 8, 8, 49)
    shifts = np.linspace(-4, 4, 33) if sigmoid else [0.0]  # a softmax ignores a shift
    with torch.no_grad():
        return min(((float(scale), float(shift)) for scale in scales for shift in shifts), key=lambda pair: loss(*pair))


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
