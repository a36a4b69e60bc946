"""What a cell means."""

import ast
import json
import math
import re
from typing import Any

from .references import References, Votes

SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"}
# What pandas writes for a list or a dict of texts. [1, 2] may be one answer, such as a box.
_WRITTEN_OUT = re.compile(r"""\[\s*['"{].*\]|\[\s*\]|\{\s*['"].*\d\s*\}""", re.DOTALL)


def as_text(value: Any) -> str | None:
    """A cell without its outer spaces, or None if it is empty."""
    if isinstance(value, str):
        return value.strip() or None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"expected text, not {str(value)[:80]}")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def as_answers(value: Any, may_be_list: bool) -> tuple[list[str], list | None]:
    """The references in a cell and any scores: one, a list of texts or records, or a dict from answer to score."""
    if isinstance(value, str) and (text := value.strip())[:1] in ("[", "{"):
        value = parsed(text) if _WRITTEN_OUT.fullmatch(text) or (may_be_list and text[0] == "[") else text
    if isinstance(value, dict):
        if not (named := [key for key in ("answer", "text") if key in value]) or _are_scores(value):
            return [str(answer).strip() for answer in value], list(value.values())
        value = value[named[0]]
    if not isinstance(value, list):
        return [] if (one := as_text(value)) is None else [one], None
    texts = [one.strip() if isinstance(one, str) else _answer_in(one) for one in value]
    if value and all(isinstance(one, dict) and "score" in one for one in value):
        return texts, [one["score"] for one in value]
    # An annotator's empty answer still counts as one of ten.
    return texts if isinstance(References.of(texts), Votes) and any(texts) else [text for text in texts if text], None


def _are_scores(cell: dict) -> bool:
    """For a cell that has the key "answer" or "text", which may be answers themselves."""
    return len(cell) > 1 and all(re.fullmatch(r"0|1|[01]\.\d+", str(value)) for value in cell.values())


def as_scores(value: Any, answers: int) -> list[float]:
    cells = parsed(value.strip()) if isinstance(value, str) and "[" in value else value
    scores = [float(as_text(cell) or "nan") for cell in (cells if isinstance(cells, list) else [cells])]
    if len(scores) != answers or not all(0 <= score <= 1 for score in scores):
        raise ValueError(f"{answers} answers need as many scores from 0 to 1, not {str(value)[:80]}")
    return scores


def _answer_in(item: Any) -> str:
    return as_text(item.get("answer", item) if isinstance(item, dict) else item) or ""


def parsed(text: str) -> Any:
    """A list or a dict that is written out in a text cell, as JSON or as Python prints it."""
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except ValueError:
        pass
    try:
        # Python would join NumPy's ['a' 'b'] into one answer.
        if not re.search(r"""['"]\s+['"]""", text):
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        pass
    raise ValueError(f'cannot read the list {text[:80]}. Write it as ["a", "b"]')
