"""Records, from whatever layout, to the columns of examples."""

import json
from typing import Any

from ..processing.processor import MAX_QUESTION_CHARACTERS
from ..support.errors import InputError
from .columns import USUAL_NAMES, as_answers, as_scores, as_text
from .references import References
from .source import Records, Source

ROLES = tuple(USUAL_NAMES)


def tabulate(records: Records, source: Source, annotations: dict) -> dict[str, list]:
    """A list for each role, and one for each of the user's other columns."""
    table: dict[str, list] = {role: [] for role in ROLES}
    plans: dict[tuple, tuple[dict[str, str], dict[str, str]]] = {}
    count = 0
    for count, (row, record) in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InputError(f"{source.name}, row {row}: expected a record with a question, not {str(record)[:80]}.")
        if (names := tuple(record)) not in plans:
            roles = source.columns.assign(list(names), f"{source.name}, row {row}," if plans else source.name)
            others = {_free_name(name): name for name in names if name and name not in roles.values()}
            plans[names] = roles, others
            table |= {name: [None] * (count - 1) for name in others if name not in table}
        roles, others = plans[names]
        try:
            example = _example({role: record[column] for role, column in roles.items()}, annotations)
        except ValueError as error:
            raise InputError(f"{source.name}, row {row}: {error}.") from error
        for name, column in others.items():
            example[name] = _as_kept(record[column])
        for name, cells in table.items():
            cells.append(example.get(name))
    if not count:
        raise InputError(f"{source.name} has no questions.")
    return table


def _free_name(name: str) -> str:
    """A column may have the name of a role that another column was given."""
    return f"original_{name}" if name in ROLES else name


def _as_kept(cell: Any) -> str | None:
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else as_text(cell)


def _example(cells: dict[str, Any], annotations: dict) -> dict[str, Any]:
    answer, answers, scores = cells.pop("answer", None), cells.pop("answers", None), cells.pop("answer_scores", None)
    example: dict[str, Any] = {role: as_text(cell) for role, cell in cells.items()}
    question_id = example.get("question_id")
    if found := annotations.get((question_id, example.get("image_id"))) or annotations.get((question_id, None)):
        answer, answers = found.get("multiple_choice_answer", found.get("answer")), found.get("answers", answers)
        example |= {role: as_text(found[role]) for role in ("answer_type", "question_type") if role in found}
    if isinstance(answer, dict) and not answer.keys() & {"answer", "text"}:  # each answer with its score
        answers, scores, answer = list(answer), list(answer.values()), None
    single = as_answers(answer, may_be_list=False)
    answers = as_answers(answers, may_be_list=True) or single
    if example["question"] is None:
        raise ValueError("the question is empty")
    if not (example.get("image") or example.get("image_id")):
        raise ValueError("the image is empty")
    if len(example["question"]) > MAX_QUESTION_CHARACTERS:
        raise ValueError(f"the question is over the limit of {MAX_QUESTION_CHARACTERS:,} characters")
    example["answers"], example["answer_scores"] = answers, as_scores(scores, len(answers)) if scores else None
    if len(single) == 1 or not answers:
        example["answer"] = single[0] if single else None
    else:
        example["answer"] = References.of(answers, example["answer_scores"]).consensus()
    return example
