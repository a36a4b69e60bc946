"""Measures how well the best answer's score says how often it is right."""

import math

import numpy as np

MIN_QUESTIONS = 200  # to choose a threshold from
BINS = 10


def calibration_bins(confidence: np.ndarray, scores: np.ndarray) -> list[dict[str, float]]:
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


def calibration_error(bins: list[dict[str, float]]) -> float:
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
