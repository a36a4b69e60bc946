"""Records that each hold several questions about one picture."""

import re
from collections.abc import Iterator

from ..cells import parsed
from ..columns import Columns, name_key
from .source import Records

_NUMBERED = re.compile(r"(?:(q|question)|a|answer)(\d\d?)")  # as in Label Studio's template for VQA


def is_numbered(name: str) -> bool:
    return bool(_NUMBERED.fullmatch(name_key(name)))


def numbered(row: int, shared: dict, parts: list[dict], columns: Columns) -> Iterator[tuple[int, dict]]:
    """An id that several questions share gets the number of each."""
    ids = columns.match(shared).get("question_id", []) if len(parts) > 1 else []
    for number, part in enumerate(parts, 1):
        yield row, shared | {name: f"{shared[name]}-{number}" for name in ids} | part


def unnested(records: Records, columns: Columns) -> Records:
    """A list of questions beside lists of as many answers, a list of records that each have one, or q1, a1, q2."""
    question_columns: dict[tuple, str | None] = {}
    for row, record in records:
        if not isinstance(record, dict):
            yield row, record
            continue
        names = tuple(record)
        if names not in question_columns:
            question_columns[names] = columns.match(names).get("question", [None])[0]
        question = question_columns[names]
        if question is not None and isinstance(cell := record[question], str) and cell.startswith(("['", '["')):
            record = {name: parsed(one) if str(one).startswith("[") else one for name, one in record.items()}
        if question is None or isinstance(record[question], list):
            yield from _parts_of(row, record, question, columns)
        else:
            yield row, record


def _parts_of(row: int, record: dict, question: str | None, columns: Columns) -> Iterator[tuple[int, dict]]:
    lists = {name: cell for name, cell in record.items() if isinstance(cell, list) and cell}
    inner = [name for name, cell in lists.items() if isinstance(cell[0], dict) and "question" in columns.match(cell[0])]
    if inner:
        lists = {inner[0]: []}
        parts = record[inner[0]]
    elif question in lists:
        roles = [name for names in columns.match(record).values() for name in names]
        uneven = [name for name in roles if name in lists and len(lists[name]) != len(lists[question])]
        if uneven:
            raise ValueError(f"row {row} has {len(lists[question])} questions and {len(lists[uneven[0]])} {uneven[0]}.")
        lists = {name: cell for name, cell in lists.items() if len(cell) == len(lists[question])}
        parts = [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    else:
        lists = {name: [] for name in record if is_numbered(name)}
        parts = _numbered_pairs(row, record, list(lists), columns)
        lists, parts = (lists, parts) if parts else ({}, [{}])
    return numbered(row, {name: cell for name, cell in record.items() if name not in lists}, parts, columns)


def _numbered_pairs(row: int, record: dict, names: list[str], columns: Columns) -> list[dict]:
    questions = {}
    answers = {}
    for name in names:
        is_question, number = _NUMBERED.findall(name_key(name))[0]
        if not is_question:
            answers[number] = record[name]
        elif record[name]:
            questions[number] = record[name]
    unnumbered = columns.match(record).get("answer")
    if unnumbered and not answers:
        answer = record[unnumbered[0]]
        if len(questions) > 1 and answer not in (None, ""):
            raise ValueError(
                f"row {row} has {len(questions)} questions and one answer. Number the answer, as answer1 for q1."
            )
        answers = dict.fromkeys(questions, answer)
    return [{"question": question, "answer": answers.get(number)} for number, question in questions.items()]
