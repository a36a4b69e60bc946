"""Records, from whatever layout, to the columns of examples."""

import json
from collections.abc import Callable
from typing import Any

from ..models.answers import label_key
from ..processing.pictures import decoded_picture
from ..processing.processor import MAX_QUESTION_CHARACTERS
from ..support.errors import InputError
from .cells import SPREADSHEET_ERRORS, as_answers, as_scores, as_text, parsed
from .choices import KEYS, as_choices, read_keys
from .columns import POSITION_NAMES, USUAL_NAMES, Plan, name_key
from .readers.source import Embedded, Records, Source
from .references import References
from .teacher_labels import as_taught

ROLES = tuple(USUAL_NAMES)


def tabulate(
    records: Records, source: Source, annotations: dict, embed: Callable[[bytes], Any] = bytes
) -> dict[str, list]:
    """A list for each role, and one for each of the user's other columns. Notes on `source` how it was read."""
    table: dict[str, list] = {role: [] for role in ROLES}
    plans: dict[tuple, tuple[Plan, dict[str, str]]] = {}
    for row, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{source.name}, row {row}: expected a record with a question, not {str(record)[:80]}.")
        names = tuple(record)
        if names not in plans:
            plan = source.columns.assign(list(names), f"{source.name}, row {row}," if plans else source.name)
            used = [*plan.roles.values(), *plan.choice_columns]
            plans[names] = plan, (others := {_free_name(name): name for name in names if name and name not in used})
            table |= {name: [None] * len(source.rows) for name in others if name not in table}
            source.roles |= plan.roles | ({"choices": ", ".join(plan.choice_columns)} if plan.choice_columns else {})
        plan, others = plans[names]
        cells = {role: record[column] for role, column in plan.roles.items()}
        if plan.choice_columns:
            cells["choices"] = [record[column] for column in plan.choice_columns]
        try:
            example = _example(cells, annotations)
        except ValueError as error:
            raise InputError(f"{source.name}, row {row}: {error}.") from error
        if isinstance(example["image"], bytes):
            example["image"] = embed(example["image"])
        for name, column in others.items():
            example[name] = _as_kept(record[column])
        for name, column_cells in table.items():
            column_cells.append(example.get(name))
        source.rows.append(row)
    if not plans:
        raise InputError(f"{source.name} has no questions.")
    if any(table["choices"]):
        _resolve_choices(table, source, next(plan for plan, _ in plans.values()))
    return table


def _free_name(name: str) -> str:
    """A column may have the name of a role that another column was given."""
    return f"original_{name}" if name in ROLES else name


def _as_kept(cell: object) -> str | None:
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else as_text(cell)


def _example(cells: dict[str, Any], annotations: dict) -> dict[str, Any]:
    answer = cells.pop("answer", None)
    answers = cells.pop("answers", None)
    scores = cells.pop("answer_scores", None)
    image = cells.pop("image", None)
    choices = cells.pop("choices", None)
    taught = cells.pop("teacher_answers", None)
    example: dict[str, Any] = {role: as_text(cell) for role, cell in cells.items()}
    example["image"] = _image(image)
    example["choices"] = as_choices(choices) if choices else None
    question_id = example.get("question_id")
    found = annotations.get((question_id, example.get("image_id"))) or annotations.get((question_id, None))
    if found:
        answer = found.get("multiple_choice_answer", found.get("answer"))
        answers = found.get("answers", answers)
        example |= {role: as_text(found[role]) for role in ("answer_type", "question_type") if role in found}
    single, single_scores = as_answers(answer, may_be_list=False)
    answers, own_scores = as_answers(answers, may_be_list=True) if answers is not None else ([], None)
    answers, scores = (answers, own_scores or scores) if answers else (single, single_scores or scores)
    if example["question"] is None:
        raise ValueError("the question is empty")
    if not (example["image"] or example.get("image_id")):
        raise ValueError("the image is empty")
    if len(example["question"]) > MAX_QUESTION_CHARACTERS:
        raise ValueError(f"the question is over the limit of {MAX_QUESTION_CHARACTERS:,} characters")
    errors = SPREADSHEET_ERRORS.intersection((example["question"], *answers))
    if errors:
        raise ValueError(f"{errors.pop()} is a spreadsheet's error. Correct the cell, or empty it")
    example["answers"] = answers
    example["answer_scores"] = as_scores(scores, len(answers)) if scores and answers else None
    if len(single) == 1 or not answers:
        example["answer"] = single[0] if single else None
    else:
        example["answer"] = References.of(answers, example["answer_scores"]).consensus()
    return as_taught(example, taught) if example.get("labelled_by") or taught else example


def _image(cell: Any) -> Any:
    """A name, the picture's own bytes, or its row in a data set."""
    if isinstance(cell, str) and cell.startswith(("['", '["')):
        cell = parsed(cell)
    if isinstance(cell, list):
        if len(cell) > 1:
            raise ValueError(f"it has {len(cell)} pictures, and a model reads one. Leave such rows out, or join them")
        cell = cell[0] if cell else None
    if isinstance(cell, dict) and cell.keys() & {"bytes", "path", "url"}:
        cell = cell.get("bytes") or cell.get("path") or cell.get("url")
    if isinstance(cell, bytes | Embedded):
        return cell
    text = as_text(cell)
    return text and (decoded_picture(text) or text)


def _resolve_choices(table: dict[str, list], source: Source, plan: Plan) -> None:
    """Turn each key into its choice's text."""
    keyed = {
        place: (key, choices)
        for place, (key, choices) in enumerate(zip(table["answer"], table["choices"], strict=True))
        if key is not None and any(choices or ())
    }
    if keyed:
        is_position = name_key(source.roles.get("answer", "")) in POSITION_NAMES
        kinds = [source.choice_key] if source.choice_key else ["from-0", "from-1"] if is_position else list(KEYS)
        kinds = ["text"] if "teacher_answers" in source.roles and not source.choice_key else kinds
        numbers = [int(column[-1]) for column in plan.choice_columns[:1] if column[-1] in "01"]
        first = numbers[0] if numbers else None if plan.choice_columns else 0
        numbered = [(source.rows[place], *one) for place, one in keyed.items()]
        source.choice_key, answers = read_keys(numbered, kinds, first, source.name)
        for place, answer in zip(keyed, answers, strict=True):
            table["answer"][place] = answer
            if source.choice_key != "text" and len(table["answers"][place]) > 1 and "answers" not in source.roles:
                raise InputError(f"{source.name}, row {source.rows[place]}: write several right choices as their text.")
            if source.choice_key != "text" or len(table["answers"][place]) == 1 and not table["answer_scores"][place]:
                table["answers"][place] = [answer]
                table["answer_scores"][place] = None
    table["choices"] = [
        list({label_key(one): one for one in row or () if one}.values()) or None for row in table["choices"]
    ]
