"""Rows that a model labelled."""

import json
from typing import Any

from ..models.labels import label_key
from .cells import as_answers, as_scores

MODEL, PERSON = "model:", "person"  # in `labelled_by`; the teacher's name follows the first
SAMPLE = "sample"  # in `review`: drawn at random, and so fit to score on


def teacher_of(labelled_by: str | None) -> str | None:
    return labelled_by[len(MODEL) :].strip() if labelled_by and labelled_by.casefold().startswith(MODEL) else None


def as_taught(example: dict[str, Any], cell: Any) -> dict[str, Any]:
    """`cell` has the teacher's best answers with their scores. An answer that is no longer the best is a person's."""
    answers, scores = as_answers(cell, may_be_list=True)
    example["teacher_answers"] = json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell or None
    if answers and example["answer"] and teacher_of(example.get("labelled_by")) is not None:
        if label_key(example["answer"]) != label_key(answers[0]):
            example["labelled_by"] = PERSON
        elif scores:
            example["answers"], example["answer_scores"] = answers, as_scores(scores, len(answers))
    return example
