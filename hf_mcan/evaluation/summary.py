"""From a model's answers to the figures that `evaluate` reports. All are in percent."""

import math
import random
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..answering.predictor import Predictor
from ..features.joining import Questions
from ..models.abstention import INPUTS
from ..models.answers import label_key
from ..questions.answers import normalize_answer
from ..questions.references import References
from .calibration import MIN_QUESTIONS, calibration_bins, calibration_error
from .scores import DEFAULT_VARIANT, metric_name, question_score

COVERAGES = (10, 25, 50, 75, 90, 100)
RESAMPLES = 1000
NUMBER = re.compile(r"\d*\.?\d+")

Scores = dict[str, Any]  # by the keys that docs/your-own-data.md lists


@dataclass
class Outcome:
    """For each question: the best answer, the model's score for it, and what that answer earns.

    `open_confidence` is what a threshold goes by. It differs from `confidence` only among choices.
    `unfamiliar` names the input that is unlike the training data, if one is.
    """

    answers: list[str]
    confidence: np.ndarray
    scores: np.ndarray
    open_confidence: np.ndarray
    unfamiliar: np.ndarray

    @property
    def is_familiar(self) -> np.ndarray:
        return ~self.unfamiliar.astype(bool)

    def select(self, rows: list[int]) -> Self:
        columns = (self.confidence, self.scores, self.open_confidence, self.unfamiliar)
        return type(self)([self.answers[row] for row in rows], *(column[rows] for column in columns))

    @classmethod
    def of(cls, predictor: Predictor, questions: Questions, variant: str = DEFAULT_VARIANT) -> Self:
        best = [answers[0] for answers in predictor.answers(questions)]
        pairs = zip(best, references_of(questions), strict=True)
        scores = [question_score(one.answer, references, variant) for one, references in pairs]
        answers, confidence, open_confidence, unfamiliar = zip(*best, strict=True)
        columns = np.array(confidence), np.array(scores), np.array(open_confidence), np.array(unfamiliar, object)
        return cls(list(answers), *columns)


def percent(values: ArrayLike) -> float:
    return round(100 * float(np.asarray(values).mean()), 2)


def references_of(questions: Questions) -> list[References]:
    """A teacher's scores are for teaching. To agree with it is to give its best answer."""
    pairs = zip(questions.columns["answers"], questions.teachers, strict=True)
    return [answers if teacher is None else References(answers[:1]) for answers, teacher in pairs]


def judged_rows(questions: Questions) -> list[int]:
    """Those that people answered or, with none, all."""
    return (~questions.is_taught).nonzero()[0].tolist() or list(range(len(questions)))


def commonest_answer(references: list[References], variant: str = DEFAULT_VARIANT) -> tuple[str, float]:
    """And what always giving it scores."""
    [(commonest, _)] = Counter(label_key(answers.consensus()) for answers in references).most_common(1)
    return commonest, percent([question_score(commonest, answers, variant) for answers in references])


def summarize(predictor: Predictor, questions: Questions, outcome: Outcome, variant: str = DEFAULT_VARIANT) -> Scores:
    """Only people's answers count as accuracy. With none, it is None and the other figures are of `agreement`."""
    is_taught = questions.is_taught
    if not is_taught.any():
        return _summary(predictor, questions, outcome, variant)
    rows = judged_rows(questions)
    scores = _summary(predictor, questions.select(rows), outcome.select(rows), variant)
    scores |= {"agreement": percent(outcome.scores[is_taught]), "teacher_questions": int(is_taught.sum())}
    if is_taught.all():
        scores["accuracy"] = None
        scores["cautions"].append(
            "No person has answered these questions, so how often the model is right is not known."
        )
    return scores


def _summary(predictor: Predictor, questions: Questions, outcome: Outcome, variant: str) -> Scores:
    references = references_of(questions)
    covered = predictor.covers(questions)
    commonest, floor = commonest_answer(references, variant)
    bins = calibration_bins(outcome.confidence, outcome.scores)
    shuffled = None if predictor.processor.needs_pictures else shuffle_pictures(questions)  # it would double the work
    scores = {
        "accuracy": percent(outcome.scores),
        "questions": len(questions),
        "pictures": len(set(questions.columns["image_id"])),
        "commonest_answer": commonest,
        "commonest_answer_accuracy": floor,
        "metric": metric_name(references, variant),
        "interval_95": interval_over_groups(outcome.scores, questions.groups()),
        "answers_covered": sum(covered),
        "answer_coverage": percent(covered),
        "shuffled_accuracy": None if shuffled is None else percent(Outcome.of(predictor, shuffled, variant).scores),
        "by_answer_type": by_type(answer_types(questions), outcome.scores),
        "by_question_type": by_type(questions.columns.get("question_type"), outcome.scores),
        "calibration_error": calibration_error(bins),
        "calibration": bins,
        "accuracy_at_coverage": accuracy_at_coverage(outcome),
    }
    if predictor.model.familiarity is not None:
        scores["unfamiliar"] = {name: percent(outcome.unfamiliar == name) for name in INPUTS}
    offered = [len(own) for own in questions.choices if own]
    if offered:
        scores["by_chance"] = percent([1 / count for count in offered])
    return scores | {"cautions": cautions(scores)}


def cautions(scores: Scores) -> list[str]:
    """Why the accuracy may not mean what it seems to."""
    low, high = scores["interval_95"]
    found = []
    if scores["questions"] < MIN_QUESTIONS:
        found.append(
            f"The score rests on only {scores['questions']} questions about {scores['pictures']} pictures: the true "
            f"figure may be anywhere from {low:.0f}% to {high:.0f}%, and no threshold can be chosen from them."
        )
    if low <= scores["commonest_answer_accuracy"]:
        found.append(
            f"Always answering {scores['commonest_answer'][:40]!r} scores {scores['commonest_answer_accuracy']:.1f}%, "
            "and the model is not clearly better."
        )
    return found


def interval_over_groups(scores: np.ndarray, groups: list[int]) -> list[float]:
    """Wilson's interval, for as many independent questions as would vary as much as resampling the groups does."""
    owners = np.unique(groups, return_inverse=True)[1]
    earned = np.bincount(owners, scores)
    asked = np.bincount(owners)
    mean = float(scores.mean())
    if len(asked) == 1 or np.ptp(scores) == 0:  # resampling shows nothing here, so each group counts as one trial
        return wilson_interval(mean, len(asked))
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(asked), size=len(asked)) for _ in range(RESAMPLES))
    variance = float(np.var([earned[draw].sum() / asked[draw].sum() for draw in draws]))
    return wilson_interval(mean, min(len(scores), mean * (1 - mean) / variance) if variance > 0 else len(scores))


def answer_types(questions: Questions) -> list[str | None]:
    """The data's own, or else VQA's three, told from each question's answer."""
    if "answer_type" in questions.columns:
        return questions.columns["answer_type"]
    answers = (normalize_answer(references.consensus()) for references in questions.columns["answers"])
    return ["yes/no" if one in ("yes", "no") else "number" if NUMBER.fullmatch(one) else "other" for one in answers]


def wilson_interval(mean: float, count: float, z: float = 1.96) -> list[float]:
    centre = mean + z**2 / (2 * count)
    spread = z * math.sqrt(mean * (1 - mean) / count + (z / count) ** 2 / 4)
    return [percent(max(centre + side, 0) / (1 + z**2 / count)) for side in (-spread, spread)]


def shuffle_pictures(questions: Questions) -> Questions | None:
    """The same questions, each about another of their pictures."""
    keys = list(dict.fromkeys(questions.columns["image_id"]))
    random.Random(0).shuffle(keys)
    other = dict(zip(keys, keys[1:] + keys[:1], strict=True))
    return questions.with_images([other[key] for key in questions.columns["image_id"]]) if len(keys) > 1 else None


def by_type(types: list[str | None] | None, scores: np.ndarray) -> dict[str, dict[str, float]]:
    spelling: dict[str, str] = {}
    for name, _ in Counter(filter(None, types or [])).most_common():
        spelling.setdefault(label_key(name), name)
    groups: dict[str, list[float]] = {name: [] for name in spelling.values()}
    for kind, score in zip(types or [], scores, strict=False):
        if kind:
            groups[spelling[label_key(kind)]].append(score)
    return {name: {"accuracy": percent(group), "questions": len(group)} for name, group in groups.items()}


def accuracy_at_coverage(outcome: Outcome) -> list[dict[str, float]]:
    """If only answers that score at least `threshold` are given: the share answered, and their accuracy."""
    descending = np.sort(outcome.open_confidence[outcome.is_familiar])[::-1]
    counts = [math.ceil(len(descending) * share / 100) for share in COVERAGES]
    rows = []
    for threshold in dict.fromkeys(float(descending[count - 1]) for count in counts if count):
        kept = outcome.is_familiar & (outcome.open_confidence >= threshold)
        rows.append({"coverage": percent(kept), "accuracy": percent(outcome.scores[kept]), "threshold": threshold})
    return rows


def question_results(
    questions: Questions, answers: list[str], scores: np.ndarray | list[float]
) -> list[dict[str, Any]]:
    """A record for each question, with its id as `predict` gives it."""
    ids = questions.columns.get("question_id") or questions.columns["row"]
    cells = zip(
        ids, questions.columns["question"], questions.columns["answer"], answers, map(float, scores), strict=True
    )
    return [dict(zip(("question_id", "question", "answer", "prediction", "earned"), one, strict=True)) for one in cells]
