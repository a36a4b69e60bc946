"""Which rows a person sees first: withheld ones, a random sample to score on, and then those most in doubt."""

import random
from itertools import zip_longest

from ..models.answers import label_key
from ..questions.cells import as_answers
from ..questions.teacher_labels import SAMPLE, WITHHELD

SAMPLE_SHARE = 0.1
MOST_SAMPLED = 200


def teacher_answers(row: dict) -> list[str]:
    return as_answers(row.get("teacher_answers"), may_be_list=True)[0]


def teacher_score(row: dict) -> float | None:
    try:
        score = float(row.get("score") or "")
    except ValueError:
        return None
    return score if 0 <= score <= 1 else None


def scoring_sample(rows: list[dict]) -> set[int]:
    """The rows of whole pictures, since scoring holds out whole pictures.

    A table has one sample, however it is sorted or edited: the pictures that it marks count first, and the draw only
    makes up the number.
    """
    by_picture: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        by_picture.setdefault(row["image"], []).append(number)
    marked = {row["image"] for row in rows if row.get("review") == SAMPLE}
    sample = {number for picture in marked for number in by_picture[picture]}
    pictures = sorted(by_picture)
    random.Random(0).shuffle(pictures)
    size = min(SAMPLE_SHARE * len(rows), MOST_SAMPLED)
    for picture in pictures[:-1]:  # one is left to train on
        if len(sample) < size:
            sample.update(by_picture[picture])
    return sample


def review_order(rows: list[dict], numbers: list[int], sample: set[int]) -> list[int]:
    """What `predict` withheld, the sample, and then the least sure row of each of the teacher's answers in turn."""
    withheld = [number for number in numbers if rows[number].get(WITHHELD)]
    numbers = [number for number in numbers if not rows[number].get(WITHHELD)]
    sampled = sorted((number for number in numbers if number in sample), key=lambda one: rows[one]["image"])
    by_answer: dict[str, list[int]] = {}
    for number in sorted(numbers, key=lambda one: teacher_score(rows[one]) or 0):
        if number not in sample:
            best = next(iter(teacher_answers(rows[number])), "")
            by_answer.setdefault(label_key(best), []).append(number)
    doubted = [number for turn in zip_longest(*by_answer.values()) for number in turn if number is not None]
    return withheld + sampled + doubted
