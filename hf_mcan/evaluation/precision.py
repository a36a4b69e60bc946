"""Thresholds at which held-out answers support a precision, by Learn then Test (Angelopoulos et al. 2021).

Each candidate threshold has the hypothesis "the answers above it are right less often than promised", which a binomial
test may reject. The candidates are tested in a fixed sequence, each laxer than the one before, until one is not
rejected. The last rejected one is the threshold.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, Self

import numpy as np
import torch

from ..models.abstention import CONFIDENCE, OTHER_QUESTIONS, question_key

PRECISIONS = (50, 60, 70, 75, 80, 85, *range(90, 100), 99.5, 99.9)
RISK = 1 - CONFIDENCE / 100
FEWEST_FOR_ITS_OWN = 30  # held-out answers to a question, and more at a high precision
STEP = 1.04  # each candidate answers so many times more questions than the one before
GROWTHS = 1.2 ** np.arange(1, 40)  # of the held-out questions, which are tried in order to say how many are lacking


class HeldOut(NamedTuple):
    """For each held-out question: the model's score, what its answer earned, its picture's group, and its key."""

    confidence: np.ndarray
    earned: np.ndarray
    groups: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, confidence: np.ndarray, earned: np.ndarray, groups: Sequence[int], questions: Sequence[str]) -> Self:
        owners = np.unique(groups, return_inverse=True)[1]
        return cls(confidence, earned, owners, np.array(list(map(question_key, questions))))

    def select(self, is_kept: np.ndarray) -> Self:
        return type(self)(*(column[is_kept] for column in self))


class Candidate(NamedTuple):
    """`trials` and `errors` are those of as many independent questions as would vary as much."""

    threshold: float
    answered: int
    trials: float
    errors: float
    doubt: float  # the error rate that the scores themselves foretell


def promised_rows(held_out: HeldOut) -> list[dict]:
    """For each precision, its `thresholds` by question and, if there are none, the `more_labels` that it would take."""
    counts = Counter(held_out.keys.tolist())
    recurring = [key for key, count in counts.items() if count >= FEWEST_FOR_ITS_OWN]
    by_question = {key: _candidates(held_out.select(held_out.keys == key)) for key in recurring}
    rows = []
    for precision in PRECISIONS:
        share = precision / 100
        own = {key: by_question[key] for key in recurring if counts[key] >= _fewest_answers(share)}
        own[OTHER_QUESTIONS] = _candidates(held_out.select(~np.isin(held_out.keys, list(own))))
        thresholds = {key: _threshold(candidates, share) for key, candidates in own.items()}
        more_labels = None
        if all(threshold is None for threshold in thresholds.values()):
            growth = _growth_needed(list(own.values()), share)
            more_labels = growth and math.ceil((growth - 1) * len(held_out.keys))
        rows.append({"precision": precision, "thresholds": thresholds, "more_labels": more_labels})
    return rows


def _candidates(held_out: HeldOut) -> list[Candidate]:
    """From the strictest threshold to the one that answers everything."""
    total = len(held_out.earned)
    if not total:
        return []
    descending = np.sort(held_out.confidence)[::-1]
    counts = np.ceil(total / STEP ** np.arange(math.log(total, STEP) + 1)).astype(int)
    candidates = []
    for threshold in np.unique(descending[counts - 1])[::-1]:
        answered = held_out.select(held_out.confidence >= threshold)
        errors = 1 - answered.earned
        effect = _design_effect(errors, answered.groups)
        doubt = 1 - float(answered.confidence.mean())
        candidates.append(Candidate(float(threshold), len(errors), len(errors) / effect, errors.sum() / effect, doubt))
    return candidates


def _design_effect(errors: np.ndarray, groups: np.ndarray) -> float:
    """Questions about one picture go wrong together, which makes their error rate vary so many times more (Kish)."""
    rate = errors.mean()
    if not 0 < rate < 1:
        return 1.0
    by_group = np.bincount(groups, errors - rate)
    return max(1.0, float(np.square(by_group).sum() / (len(errors) * rate * (1 - rate))))


def _fewest_answers(precision: float) -> float:
    """Twice the answers that would support the precision if none were wrong."""
    return 2 * math.log(RISK) / math.log(precision)


def _threshold(candidates: list[Candidate], precision: float, growth: float = 1) -> float | None:
    """The sequence starts where the scores foretell the clearest rejection, which does not depend on the labels."""

    def foretold_margin(candidate: Candidate) -> float:
        return (1 - precision - candidate.doubt) * math.sqrt(candidate.answered)

    def is_rejected(candidate: Candidate) -> bool:
        return _p_value(growth * candidate.trials, growth * candidate.errors, precision) <= RISK

    if not candidates:
        return None
    large = [one for one in candidates if growth * one.answered >= _fewest_answers(precision)] or candidates[-1:]
    start = large.index(max(large, key=foretold_margin))
    rejected = list(takewhile(is_rejected, large[start:]))
    return rejected[-1].threshold if rejected else None


def _p_value(trials: float, errors: float, precision: float) -> float:
    """The chance of so few errors, if the answers were right exactly as often as promised.

    A fraction of an error lies between the two whole counts beside it.
    """
    count = math.floor(trials + 1e-9)
    outcomes = torch.arange(min(math.ceil(errors), count) + 1, dtype=torch.float64)
    law = torch.distributions.Binomial(count, torch.tensor(1 - precision, dtype=torch.float64))
    return float(np.interp(errors, outcomes, law.log_prob(outcomes).exp().cumsum(0)))


def _growth_needed(questions: list[list[Candidate]], precision: float) -> float | None:
    """How many times more held-out questions would give some threshold, if they fared as these did."""
    hopeful = [own for own in questions if any(one.errors < (1 - precision) * one.trials for one in own)]
    for growth in GROWTHS.tolist() if hopeful else []:
        if any(_threshold(own, precision, growth) is not None for own in hopeful):
            return growth
    return None
