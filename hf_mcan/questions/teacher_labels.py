"""Rows that a model labelled."""

from contextlib import suppress
from typing import Any

from ..models.answers import label_key
from ..support.table_files import flat
from .cells import as_answers, as_scores

MODEL = "model:"  # in `labelled_by`, before the teacher's name
PERSON = "person"
SAMPLE = "sample"  # in `review`: drawn at random, and so fit to score on
WITHHELD = "withheld"  # the column in which `predict` says why it gave no answer


def teacher_of(labelled_by: str | None) -> str | None:
    return labelled_by[len(MODEL) :].strip() if labelled_by and labelled_by.casefold().startswith(MODEL) else None


def answer_cell(answer: str) -> str:
    """A text that would be read as a list is written as a list of that one text."""
    with suppress(ValueError):
        if list(map(label_key, as_answers(answer, may_be_list=False)[0])) == [label_key(answer)]:
            return answer
    return flat([answer])


def taught_cells(answers: dict[str, float | None], teacher: str) -> dict[str, str | None]:
    """How a table holds a model's answers, of which the best is first. With none, it is free for a person's."""
    if not answers:
        return dict.fromkeys(("answer", "labelled_by", "teacher_answers"))
    listed = flat([one if score is None else {"answer": one, "score": score} for one, score in answers.items()])
    return {"answer": answer_cell(next(iter(answers))), "labelled_by": MODEL + teacher, "teacher_answers": listed}


def as_taught(example: dict[str, Any], cell: Any) -> dict[str, Any]:
    """`cell` has the teacher's best answers with their scores. An answer that is no longer the best is a person's."""
    answers, scores = as_answers(cell, may_be_list=True)
    example["teacher_answers"] = flat(cell) or None
    if answers and example["answer"] and teacher_of(example.get("labelled_by")) is not None:
        if label_key(example["answer"]) != label_key(answers[0]):
            example["labelled_by"] = PERSON
        elif scores:
            example["answers"] = answers
            example["answer_scores"] = as_scores(scores, len(answers))
    return example
